//! The servers that a benchmark starts, each on free loopback ports and stopped when dropped.

pub mod process;
mod proxy;
mod redis;
mod rules;
mod service;

pub use self::redis::{Redis, Sentinel};
pub use proxy::Proxy;
pub use rules::{Algorithm, Limit};
pub use service::{Metrics, Program, Service};
