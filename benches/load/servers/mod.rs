//! The servers that a benchmark starts, each on free loopback ports and stopped when dropped.

mod envoy;
mod http;
mod metrics;
pub mod process;
mod proxy;
mod redis;
mod rules;
mod service;
mod store;

pub use self::redis::{Redis, Sentinel};
pub use envoy::{Envoy, Limiter};
pub use proxy::Proxy;
pub use rules::{Algorithm, HEAVY_LENGTH, Limit, Sharing};
pub use service::{Program, Service};
pub use store::{Store, StoreKind};
