//! What every HTTP port has in common.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::json;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::ServiceExt;

use super::budget::{BODY_TIMEOUT, Budget, Claim};
use super::unary::MAX_MESSAGE_BYTES;
use crate::engine::Undecided;
use crate::net::{Listener, Seat, Stream};

/// Longer than a scrape interval, so that Prometheus keeps its connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_HEAD_BYTES: usize = 32 << 10;

/// Serves until `draining`, and then finishes the requests in flight.
pub async fn serve_http(listener: Listener, router: Router, draining: CancellationToken) {
    let connections = TaskTracker::new();
    while let Some(accepted) = draining.run_until_cancelled(listener.accept()).await {
        let Ok((stream, seat)) = accepted.attach() else {
            continue;
        };
        let (router, draining) = (router.clone(), draining.clone());
        connections.spawn(async move {
            tokio::select! {
                () = serve_connection(stream, &seat, router, draining) => {}
                () = seat.evicted() => {}
            }
        });
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

async fn serve_connection(
    stream: Stream,
    seat: &Seat,
    router: Router,
    draining: CancellationToken,
) {
    let service = service_fn(|request| {
        seat.note_use();
        router.clone().oneshot(request)
    });
    let connection = hyper::server::conn::http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    let mut connection = std::pin::pin!(connection);
    if draining
        .run_until_cancelled(&mut connection)
        .await
        .is_none()
    {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}

/// A layer that reads the whole body first, in time and within the budget.
pub(super) async fn buffer_body(
    State(budget): State<Arc<Budget>>,
    request: Request,
    next: Next,
) -> Response {
    let mut claim = budget.empty_claim();
    let (head, body) = request.into_parts();
    match timeout(BODY_TIMEOUT, read_body(body, &mut claim)).await {
        Ok(Ok(body)) => next.run(Request::from_parts(head, body.into())).await,
        Ok(Err(refusal)) => refusal,
        Err(_) => refuse(
            Undecided::Overloaded,
            StatusCode::REQUEST_TIMEOUT,
            "the body took too long",
        ),
    }
}

async fn read_body(body: Body, claim: &mut Claim<'_>) -> Result<Vec<u8>, Response> {
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| error_response(StatusCode::BAD_REQUEST, error))?;
        if bytes.len() + chunk.len() > MAX_MESSAGE_BYTES {
            return Err(refuse(
                Undecided::TooLarge,
                StatusCode::PAYLOAD_TOO_LARGE,
                "the body is over 4 MiB",
            ));
        }
        let before = bytes.capacity();
        bytes.extend_from_slice(&chunk);
        if claim.grow(bytes.capacity() - before).is_err() {
            let message = "too many large bodies are being read";
            return Err(refuse(
                Undecided::Overloaded,
                StatusCode::SERVICE_UNAVAILABLE,
                message,
            ));
        }
    }
    Ok(bytes)
}

fn refuse(reason: Undecided, status: StatusCode, message: &str) -> Response {
    metrics::counter!(reason.metric()).increment(1);
    error_response(status, message)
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
