//! Weir's interfaces. They translate, and leave every decision to the limiter.

mod admin;
mod answer;
mod authority;
mod budget;
mod ext_authz;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod gauges;
mod grpc;
mod http;
mod http_answer;
mod json;
mod rls;
mod site;
mod standard;
mod unary;
mod workers;

pub use admin::{Guard, InspectRequest, TopRequest, admin_router};
pub use answer::{AnswerStyle, Header, HeaderStyle, Headers};
pub use budget::Budget;
pub use grpc::Grpc;
pub use http::Http;
pub use http_answer::{HttpAction, HttpAnswer, HttpRefusal};
pub use json::JsonApi;
pub use site::serve_http;
pub use standard::{Readiness, StandardServices};
pub use workers::Workers;
