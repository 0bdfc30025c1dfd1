//! The HTTP port: probes, metrics, and the rate limit API in JSON.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::get;
use http::StatusCode;
use http::header::CONTENT_TYPE;

use super::gauges::publish;
use super::{JsonApi, Readiness};
use crate::background;
use crate::limiter::Limiter;
use crate::telemetry::Prometheus;

pub struct Http {
    pub limiter: Arc<Limiter>,
    pub readiness: Readiness,
    pub prometheus: Prometheus,
}

impl Http {
    pub fn router(self, json: JsonApi) -> Router {
        Router::new()
            .route("/healthcheck", get(async || "OK\n"))
            .route("/ready", get(ready))
            .route("/metrics", get(metrics))
            .with_state(Arc::new(self))
            .route("/json", json.route())
    }
}

async fn ready(State(http): State<Arc<Http>>) -> (StatusCode, &'static str) {
    if http.readiness.is_ready() {
        (StatusCode::OK, "OK\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "shutting down\n")
    }
}

async fn metrics(State(http): State<Arc<Http>>) -> impl IntoResponse {
    let page = background::render(move || http.prometheus.render(|| publish(&http.limiter))).await;
    (
        [(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")],
        page.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR),
    )
}
