//! What Weir tells its operators.

mod audit;
mod details;
mod lines;
pub mod logs;
mod meters;
mod observer;
mod prometheus;
mod top;
mod traces;

pub use audit::{Audit, AuditScope};
pub use details::Details;
pub use meters::{Counts, Meters, RuleMeter};
pub use observer::{Observed, Observer};
pub use prometheus::Prometheus;
pub use top::{Label, Ranked, TopKeys};
pub use traces::{TraceSettings, Traces};
