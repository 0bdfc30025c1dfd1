//! Rule files: read into documents, compiled into one immutable `Rules`, and matched.

mod compile;
mod document;
mod fields;
mod limits;
mod matcher;
mod patterns;
mod problem;
mod rule;
pub mod schema;
pub mod yaml;

pub use compile::compile;
pub use document::Sheet;
pub use fields::nearest;
pub use matcher::{Domain, Level, Match, Node, Rules, printable};
pub use patterns::parse_network;
pub use problem::{Place, Problem, Problems};
pub use rule::{Effect, Rule, RuleLimit, Selector};

/// Compiles one YAML text.
pub fn from_text(name: &str, text: &str) -> Result<Rules, Problems> {
    compile(&[Sheet::parse(name, text.as_bytes()).into()])
}
