//! Rule files: read into documents, compiled into one immutable `Rules`, and matched.

mod authz;
mod compile;
mod defaults;
mod document;
mod explain;
pub mod format;
mod intent;
mod level;
mod limits;
mod matcher;
mod networks;
mod normalize;
mod overrides;
mod patterns;
mod pools;
mod reach;
mod rule;
mod rule_file;
pub mod schema;

pub use crate::problem::{Location, Problem, Problems};
pub use crate::yaml::nearest;
pub use authz::{ANONYMOUS_NAME, Attribute, Authz, Identity, JwtClaims, Source};
pub use compile::compile;
pub use defaults::Defaults;
pub use explain::{Explanation, LimitSummary, suggest};
pub use level::Level;
pub use limits::safe_name;
pub use matcher::{Commands, Domain, Match, Node, Rules, printable};
pub use networks::parse_network;
pub use normalize::{Form, Forms, SUBSCRIBER_PREFIX, resolved_path};
pub use overrides::parse_time;
pub use pools::{Pool, Pooling};
pub use reach::EntryShape;
pub use rule::{Effect, Replacement, Rule, RuleLimit, Selector};
pub use rule_file::RuleFile;
