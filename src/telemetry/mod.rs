//! What Weir tells its operators.

pub mod logs;
mod meters;
mod prometheus;
mod throttle;

pub use meters::{Counts, Meters, RuleMeter};
pub use prometheus::Prometheus;
pub use throttle::Throttle;
