//! The HTTP port: probes, metrics, and the rate limit API in JSON.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use prost_reflect::DynamicMessage;
use serde_json::json;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::unary::MAX_MESSAGE_BYTES;
use super::{AnswerStyle, Readiness, rls};
use crate::limiter::Limiter;
use crate::model::{Origin, Request};
use crate::net::Listener;
use crate::proto;
use crate::telemetry::Prometheus;

pub struct Http {
    pub limiter: Arc<Limiter>,
    pub readiness: Readiness,
    pub prometheus: Prometheus,
    pub style: AnswerStyle,
}

impl Http {
    pub fn router(self) -> Router {
        Router::new()
            .route("/healthcheck", get(async || "OK\n"))
            .route("/ready", get(ready))
            .route("/metrics", get(metrics))
            .route("/json", post(decide))
            .layer(DefaultBodyLimit::max(MAX_MESSAGE_BYTES))
            .with_state(Arc::new(self))
    }
}

/// Serves until `draining`, and then finishes the requests in flight.
pub async fn serve_http(listener: Listener, router: Router, draining: CancellationToken) {
    let connections = TaskTracker::new();
    while let Some(accepted) = draining.run_until_cancelled(listener.accept()).await {
        let Ok((stream, permit)) = accepted.attach() else {
            continue;
        };
        let (service, draining) = (TowerToHyperService::new(router.clone()), draining.clone());
        connections.spawn(async move {
            let mut builder = hyper::server::conn::http1::Builder::new();
            // Longer than a scrape interval, so that Prometheus keeps its connection.
            builder
                .timer(TokioTimer::new())
                .header_read_timeout(Duration::from_secs(120));
            let mut connection =
                std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
            if draining
                .run_until_cancelled(&mut connection)
                .await
                .is_none()
            {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
            drop(permit);
        });
    }
    connections.close();
    connections.wait().await;
}

pub(super) fn json_response(status: StatusCode, body: &impl serde::Serialize) -> Response {
    match serde_json::to_string(body) {
        Ok(text) => (status, [(CONTENT_TYPE, "application/json")], text + "\n").into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

pub(super) fn error_response(status: StatusCode, error: impl ToString) -> Response {
    json_response(status, &json!({"error": error.to_string()}))
}

async fn ready(State(http): State<Arc<Http>>) -> (StatusCode, &'static str) {
    if http.readiness.is_ready() {
        (StatusCode::OK, "OK\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "shutting down\n")
    }
}

async fn metrics(State(http): State<Arc<Http>>) -> impl IntoResponse {
    let page =
        tokio::task::spawn_blocking(move || http.prometheus.render(|| publish(&http.limiter)))
            .await;
    (
        [(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")],
        page.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR),
    )
}

fn publish(limiter: &Limiter) {
    let active = limiter.rules.active();
    active.meters.publish();
    let version = [("version", active.rules.version.to_string())];
    Prometheus::gauge(
        "weir_rules_info",
        "1, labelled with the version of the rules in force.",
        &version,
        1.0,
    );
    limiter.observer.details.publish();
    let (backends, backlog) = (limiter.counters().backends(), limiter.counters().backlog());
    let is_up = backends.iter().all(|backend| backend.failure.is_none());
    let replicas = backends.iter().map(|backend| backend.replicas).max();
    let gauges = [
        (
            "weir_rules_stale",
            "1 while the latest change to the rules stands refused.",
            limiter.rules.error().is_some().into(),
        ),
        (
            "weir_store_up",
            "1 while every Redis server answers, or there is none.",
            is_up.into(),
        ),
        (
            "weir_replicas",
            "Replicas that share each limit.",
            replicas.unwrap_or(1).into(),
        ),
        (
            "weir_backlog_entries",
            "Keys with hits that Redis is yet to be told of.",
            backlog.keys as f64,
        ),
        (
            "weir_sync_lag_seconds",
            "The age of the oldest such hit.",
            backlog.lag as f64 / 1000.0,
        ),
        (
            "weir_memory_counters",
            "Counters held in this process.",
            limiter.counters().key_count() as f64,
        ),
    ];
    for (name, help, value) in gauges {
        Prometheus::gauge(name, help, &[], value);
    }
}

async fn decide(State(http): State<Arc<Http>>, headers: HeaderMap, body: Bytes) -> Response {
    let origin = Some(Origin::read(|name| {
        headers.get(name).map(http::HeaderValue::as_bytes)
    }));
    let request = match parse(&body) {
        Ok(request) => Request { origin, ..request },
        Err(error) => return error_response(StatusCode::BAD_REQUEST, error),
    };
    // A task of its own, since this one is dropped if the client hangs up.
    let limiter = http.limiter.clone();
    let decided = tokio::spawn(async move { (limiter.decide(&request).await, request) }).await;
    let (decision, request) = match decided {
        Ok(decided) => decided,
        Err(error) => return error_response(StatusCode::INTERNAL_SERVER_ERROR, error),
    };
    let answer = rls::response(Some(&request), &decision, &http.style);
    let mut message = DynamicMessage::new(proto::message(
        "envoy.service.ratelimit.v3.RateLimitResponse",
    ));
    if let Err(error) = message.transcode_from(&answer) {
        return error_response(StatusCode::INTERNAL_SERVER_ERROR, error);
    }
    let status = if decision.denial().is_some() {
        StatusCode::TOO_MANY_REQUESTS
    } else {
        StatusCode::OK
    };
    let mut response = json_response(status, &message);
    for header in answer.response_headers_to_add {
        if let (Ok(name), Ok(value)) = (
            http::HeaderName::from_bytes(&header.key),
            http::HeaderValue::from_maybe_shared(header.value),
        ) {
            response.headers_mut().insert(name, value);
        }
    }
    response
}

fn parse(body: &[u8]) -> anyhow::Result<Request> {
    let mut json = serde_json::Deserializer::from_slice(body);
    let message = DynamicMessage::deserialize(
        proto::message("envoy.service.ratelimit.v3.RateLimitRequest"),
        &mut json,
    )?;
    json.end()?;
    let mut request = Request::new("", Vec::new());
    rls::read(message.transcode_to()?, &mut request).map_err(anyhow::Error::msg)?;
    Ok(request)
}
