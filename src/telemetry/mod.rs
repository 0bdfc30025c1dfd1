//! What Weir tells its operators.

mod audit;
mod caller;
mod decided;
mod denials;
mod details;
mod lines;
pub mod logs;
mod meters;
mod observer;
mod otlp;
mod prometheus;
mod top;
pub mod totals;
mod traces;
pub mod trail;

pub use audit::{Audit, AuditScope};
pub use caller::Sought;
pub use decided::Decided;
pub use denials::{Denials, Denied, MINUTES};
pub use details::Details;
pub use meters::{Counts, Meters, RuleMeter};
pub use observer::Observer;
pub use prometheus::Prometheus;
pub use top::{Label, Ranked, TopKeys};
pub use traces::{TraceSettings, Traces};
