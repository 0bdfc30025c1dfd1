//! Weir's interfaces. They translate, and leave every decision to the limiter.

mod admin;
mod answer;
mod authority;
mod ext_authz;
mod grpc;
mod http;
mod rls;
mod standard;
mod unary;
mod workers;

pub use admin::{Guard, InspectRequest, Top, admin_router};
pub use answer::{AnswerStyle, HeaderStyle};
pub use grpc::Grpc;
pub use http::{Http, serve_http};
pub use standard::{Readiness, StandardServices};
pub use workers::Workers;
