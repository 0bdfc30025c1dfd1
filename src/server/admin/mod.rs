//! The admin port: the status page, and the calls that it and the command line make.

mod api;
mod guard;
mod status;

use std::sync::{Arc, LazyLock};

use axum::extract::DefaultBodyLimit;
use axum::response::Html;
use axum::routing::{get, post};
use axum::{Router, middleware};
use base64::prelude::*;
use http::header::CONTENT_SECURITY_POLICY;
use sha2::{Digest, Sha256};

pub use api::{InspectRequest, TopRequest};
pub use guard::Guard;

use super::Budget;
use super::site::buffer_body;
use crate::limiter::Limiter;

const PAGE: &str = include_str!("page.html");

/// Only the page's own script may run, whatever a descriptor holds.
static POLICY: LazyLock<String> = LazyLock::new(|| {
    let script = PAGE
        .split_once("<script>")
        .and_then(|(_, rest)| rest.split_once("</script>"))
        .unwrap_or_default()
        .0;
    let hash = BASE64_STANDARD.encode(Sha256::digest(script));
    format!(
        "default-src 'none'; script-src 'sha256-{hash}'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'; frame-ancestors 'none'"
    )
});

pub fn admin_router(limiter: Arc<Limiter>, guard: Guard, budget: Arc<Budget>) -> Router {
    let page = async || ([(CONTENT_SECURITY_POLICY, POLICY.as_str())], Html(PAGE));
    let changing = Router::new()
        .route("/api/reset", post(api::reset))
        .route("/api/override", post(api::set_override))
        .route("/api/block", post(api::block))
        .route("/api/lift", post(api::lift))
        .route_layer(middleware::from_fn(guard::refuse_readers));
    Router::new()
        .route("/", get(page))
        .route("/api/status", get(status::status))
        .route("/api/top", get(api::top).post(api::top_of_caller))
        .route("/api/overrides", get(api::overrides))
        .route("/api/explain", post(api::explain))
        .route("/api/usage", post(api::usage))
        .merge(changing)
        .layer(DefaultBodyLimit::max(1 << 20))
        .route_layer(middleware::from_fn_with_state(budget, buffer_body))
        .layer(middleware::from_fn_with_state(
            Arc::new(guard),
            guard::check,
        ))
        .with_state(limiter)
}
