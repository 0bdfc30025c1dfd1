//! Rule files: read into documents, compiled into one immutable `Rules`, and matched.

mod authz;
mod compile;
mod document;
mod explain;
mod fields;
mod limits;
mod matcher;
mod patterns;
mod problem;
mod reach;
mod rule;
pub mod schema;
pub mod yaml;

pub use authz::{ANONYMOUS_NAME, Attribute, Authz, Identity, JwtClaims, Source};
pub use compile::compile;
pub use document::RuleFile;
pub use explain::{Explanation, LimitSummary};
pub use fields::nearest;
pub use matcher::{Domain, Level, Match, Node, Rules, printable};
pub use patterns::parse_network;
pub use problem::{Location, Problem, Problems};
pub use reach::EntryShape;
pub use rule::{Effect, Rule, RuleLimit, Selector};
