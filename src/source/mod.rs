//! Where rules come from. Each source yields sheets, and one reloader compiles and swaps them.

mod etcd;
mod files;
mod live;
mod remote;
mod watch;
mod xds;

use std::sync::Arc;

pub use etcd::Etcd;
pub use files::Files;
pub use live::{Active, Feed, LiveRules};
pub use remote::Remote;
pub use watch::FileWatch;
pub use xds::Xds;

use crate::rules::Sheet;

/// Sheets that take effect together or not at all: all the files, one etcd key, or one xDS response.
#[derive(Clone)]
pub struct Bundle {
    pub name: Arc<str>,
    pub sheets: Arc<[Arc<Sheet>]>,
}

impl Bundle {
    pub fn new(name: &str, sheets: impl IntoIterator<Item = Arc<Sheet>>) -> Self {
        Self {
            name: name.into(),
            sheets: sheets.into_iter().collect(),
        }
    }
}
