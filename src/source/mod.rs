//! Where rules come from. Each source yields rule files, and one reloader compiles and swaps them.

mod etcd;
mod files;
mod listing;
mod live;
mod remote;
mod resolve;
mod watch;
mod xds;
mod xds_rules;

use std::sync::Arc;

pub use etcd::Etcd;
pub use files::Files;
pub use listing::{RulePath, Selection};
pub use live::{Active, LiveRules, SourceHandle};
pub use remote::Remote;
pub use watch::FileWatch;
pub use xds::Xds;

use crate::rules::RuleFile;

/// Rule files that take effect together or not at all: all the files, one etcd key, or one xDS response.
#[derive(Clone)]
pub struct Bundle {
    pub name: Arc<str>,
    pub rule_files: Arc<[Arc<RuleFile>]>,
}

impl Bundle {
    pub fn new(name: &str, rule_files: impl IntoIterator<Item = Arc<RuleFile>>) -> Self {
        Self {
            name: name.into(),
            rule_files: rule_files.into_iter().collect(),
        }
    }
}
