//! Rule files: read into documents, compiled into one immutable `Rules`, and matched.

mod authz;
mod compile;
mod document;
mod explain;
mod fields;
mod level;
mod limits;
mod matcher;
mod networks;
mod normalize;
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
pub use level::Level;
pub use matcher::{Domain, Match, Node, Rules, printable};
pub use networks::parse_network;
pub use normalize::{Form, Forms, resolved_path};
pub use problem::{Location, Problem, Problems};
pub use reach::EntryShape;
pub use rule::{Effect, Replacement, Rule, RuleLimit, Selector};
