//! From a request to its checks, and from their counts to the decision. Nothing here waits, does
//! I/O or reads a clock.

mod action;
mod judge;
pub mod leases;
mod plan;

pub use judge::{BLOCKED, Undecided, judge, refuse};
pub use plan::{Part, Plan, PlanSettings, plan, plan_with};
