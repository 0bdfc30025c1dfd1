//! A provider of models that knows nothing of limits. The request's `mock` field says how it behaves.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

pub const CHAT: &str = "/v1/chat/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
/// Of every call. Anthropic counts part of it apart, as cached.
pub const INPUT: u64 = 10;

pub fn provider() -> Router {
    Router::new().route("/v1/{*api}", post(answer))
}

async fn answer(uri: Uri, headers: HeaderMap, Json(request): Json<Value>) -> Response {
    let mock = &request["mock"];
    if let Some(status) = mock["status"].as_u64() {
        return StatusCode::from_u16(status as u16).unwrap().into_response();
    }
    if mock["thinks"] == true {
        std::future::pending().await
    }
    let accepts_gzip = headers
        .get("accept-encoding")
        .is_some_and(|value| value != "identity");
    if accepts_gzip || mock["compresses"] == true {
        let headers = [
            ("content-type", "application/json"),
            ("content-encoding", "gzip"),
        ];
        return (headers, b"\x1f\x8b\x08\0".as_slice()).into_response();
    }
    let output = mock["output"].as_u64().unwrap_or(20);
    let usage = |output: u64| match uri.path() {
        CHAT => json!({"prompt_tokens": INPUT, "completion_tokens": output}),
        RESPONSES => json!({"input_tokens": INPUT, "output_tokens": output}),
        _ => json!({
            "input_tokens": INPUT - 5, "cache_read_input_tokens": 3, "cache_creation_input_tokens": 2, "output_tokens": output,
        }),
    };
    if request["stream"] != true {
        return Json(json!({"usage": usage(output)})).into_response();
    }
    let mut events = match uri.path() {
        CHAT if request["stream_options"]["include_usage"] != true => {
            vec![json!({"choices": []}); 2]
        }
        CHAT => vec![
            json!({"usage": null}),
            json!({"usage": usage(1)}),
            json!({"usage": usage(output)}),
            json!({"usage": null}),
        ],
        RESPONSES => vec![
            json!({"response": {"usage": null}}),
            json!({"delta": "a"}),
            json!({"response": {"output": "a".repeat(100_000), "usage": usage(output)}}),
        ],
        _ => vec![
            json!({"message": {"usage": usage(1)}}),
            json!({"usage": {"output_tokens": output / 2}}),
            json!({"delta": {"stop_reason": "end_turn"}, "usage": {"input_tokens": null, "output_tokens": output}}),
        ],
    };
    let stalls = mock["stalls"] == true;
    if stalls {
        events.truncate(2);
    }
    let mut lines: Vec<_> = events
        .iter()
        .map(|event| format!("data: {event}\n\n"))
        .collect();
    if uri.path() == CHAT && !stalls {
        lines.push("data: [DONE]\n\n".into());
    }
    let never_ends = stalls || mock["lingers"] == true;
    let lines = stream::iter(lines).map(Ok::<_, Infallible>);
    let body = lines.chain(stream::pending().take(never_ends.into()));
    (
        [("content-type", "text/event-stream; charset=utf-8")],
        Body::from_stream(body),
    )
        .into_response()
}
