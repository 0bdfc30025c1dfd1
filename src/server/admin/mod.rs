//! The admin port: the status page, and the calls that it and the command line make.

mod guard;
mod status;

use std::sync::{Arc, LazyLock};

use axum::extract::{DefaultBodyLimit, State};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use base64::prelude::*;
use http::StatusCode;
use http::header::CONTENT_SECURITY_POLICY;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use guard::Guard;
pub use status::Top;

use super::Budget;
use super::site::{buffer_body, error_response, json_response};
use crate::limiter::Limiter;
use crate::model::Descriptor;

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

/// In a POST's body, so that a value stays out of access logs.
#[derive(Serialize, Deserialize)]
pub struct InspectRequest {
    pub domain: String,
    /// `key=value,key=value`
    pub descriptor: String,
}

#[derive(Clone, Copy)]
enum Command {
    Explain,
    Usage,
    Reset,
}

pub fn admin_router(limiter: Arc<Limiter>, guard: Guard, budget: Arc<Budget>) -> Router {
    let about = |command| post(move |limiter, request| answer(limiter, request, command));
    Router::new()
        .route(
            "/",
            get(async || {
                ([(CONTENT_SECURITY_POLICY, POLICY.as_str())], Html(PAGE)).into_response()
            }),
        )
        .route("/api/status", get(status::status))
        .route("/api/top", get(status::top))
        .route("/api/explain", about(Command::Explain))
        .route("/api/usage", about(Command::Usage))
        .route("/api/reset", about(Command::Reset))
        .layer(DefaultBodyLimit::max(1 << 20))
        .route_layer(middleware::from_fn_with_state(budget, buffer_body))
        .layer(middleware::from_fn_with_state(
            Arc::new(guard),
            guard::check,
        ))
        .with_state(limiter)
}

async fn answer(
    State(limiter): State<Arc<Limiter>>,
    Json(request): Json<InspectRequest>,
    command: Command,
) -> Response {
    let descriptor: Descriptor = match request.descriptor.parse() {
        Ok(descriptor) => descriptor,
        Err(error) => return error_response(StatusCode::BAD_REQUEST, error),
    };
    let explanation = match command {
        Command::Explain => Some(limiter.explain(&request.domain, &descriptor)),
        Command::Usage => limiter.usage(&request.domain, &descriptor).await,
        Command::Reset => limiter.reset(&request.domain, &descriptor).await,
    };
    match explanation {
        Some(explanation) => json_response(StatusCode::OK, &explanation),
        None => error_response(StatusCode::SERVICE_UNAVAILABLE, "Redis did not answer"),
    }
}
