//! Weir's interfaces. They translate, and leave every decision to the limiter.

mod answer;
mod authority;
mod grpc;
mod http;
mod proto;
mod rls;
mod standard;
mod workers;

pub use answer::HeaderStyle;
pub use grpc::Grpc;
pub use http::{Http, serve_http};
pub use standard::{Readiness, StandardServices};
pub use workers::Workers;
