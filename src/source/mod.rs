//! Where rules come from. Each source yields sheets, and one reloader compiles and swaps them.

mod files;
mod live;
mod watch;

pub use files::Files;
pub use live::{Active, LiveRules};
pub use watch::FileWatch;

use std::sync::Arc;

use crate::rules::Sheet;

/// All that one source holds at one moment.
pub type Snapshot = Vec<Arc<Sheet>>;
