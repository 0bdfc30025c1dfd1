//! The engine on a virtual clock, for `weir test` and `weir replay`.

pub mod replay;
mod simulator;
pub mod timeline;

#[cfg(feature = "fuzzing")]
pub use simulator::Simulator;
