//! `POST /json`: the rate limit API in proto3's JSON.

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{MethodRouter, post};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use prost_reflect::DynamicMessage;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::budget::Budget;
use super::site::{buffer_body, error_response, json_response};
use super::unary::{MAX_PARTS, Metadata};
use super::{AnswerStyle, rls};
use crate::engine::Undecided;
use crate::limiter::Limiter;
use crate::model::{Decision, Origin, Request};
use crate::proto;

pub struct JsonApi {
    pub is_on: bool,
    pub limiter: Arc<Limiter>,
    pub style: AnswerStyle,
    pub budget: Arc<Budget>,
}

impl JsonApi {
    pub(super) fn route(self) -> MethodRouter {
        let (is_on, budget) = (self.is_on, self.budget.clone());
        post(answer)
            .with_state(Arc::new(self))
            .layer(DefaultBodyLimit::disable())
            .route_layer(middleware::from_fn_with_state(budget, buffer_body))
            .route_layer(middleware::from_fn_with_state(is_on, guard))
    }
}

async fn guard(State(is_on): State<bool>, request: axum::extract::Request, next: Next) -> Response {
    if !is_on {
        let reason = "/json can spend any allowance, so beyond loopback it needs --http-json";
        return error_response(StatusCode::FORBIDDEN, reason);
    }
    // A browser names the page behind every POST, and this port serves no page.
    let headers = request.headers();
    let is_from_a_page = headers.contains_key("origin")
        || headers
            .get("sec-fetch-site")
            .is_some_and(|site| site != "none");
    if is_from_a_page {
        return error_response(StatusCode::FORBIDDEN, "cross-site requests are refused");
    }
    next.run(request).await
}

async fn answer(State(api): State<Arc<JsonApi>>, headers: HeaderMap, body: Bytes) -> Response {
    let origin = Origin::read(|name| headers.get(name).map(HeaderValue::as_bytes));
    let request = match parse(&body) {
        Ok(Some(request)) => Request {
            origin: Some(origin),
            is_marked: Metadata::read(&headers).is_marked,
            ..request
        },
        Ok(None) => return api.respond(None, &api.limiter.refuse(Undecided::TooLarge, 0)),
        Err(error) => return error_response(StatusCode::BAD_REQUEST, error),
    };
    if api.style.as_ratelimit && !api.limiter.rules.have_arrived() {
        return error_response(StatusCode::INTERNAL_SERVER_ERROR, rls::NO_RULES_YET);
    }
    // A task of its own, since this one is dropped if the client hangs up.
    let answered = tokio::spawn(async move {
        let mut claim = api.budget.empty_claim();
        match rls::reserve_for(&request, &mut claim) {
            Ok(()) => api.respond(Some(&request), &api.limiter.decide(&request).await),
            Err(_) => api.respond(None, &api.limiter.refuse(Undecided::Overloaded, 0)),
        }
    });
    let failed = |error| error_response(StatusCode::INTERNAL_SERVER_ERROR, error);
    answered.await.unwrap_or_else(failed)
}

impl JsonApi {
    fn respond(&self, request: Option<&Request>, decision: &Decision) -> Response {
        let answer = rls::response(request, decision, &self.style);
        let kind = proto::message("envoy.service.ratelimit.v3.RateLimitResponse");
        let mut message = DynamicMessage::new(kind);
        if let Err(error) = message.transcode_from(&answer) {
            return error_response(StatusCode::INTERNAL_SERVER_ERROR, error);
        }
        let status = match decision.denial() {
            Some(_) => StatusCode::TOO_MANY_REQUESTS,
            None => StatusCode::OK,
        };
        let mut response = json_response(status, &message);
        for header in answer.response_headers_to_add {
            let name = HeaderName::from_bytes(&header.key);
            if let (Ok(name), Ok(value)) = (name, HeaderValue::try_from(header.value)) {
                response.headers_mut().insert(name, value);
            }
        }
        response
    }
}

/// `None` if it has too many parts.
pub(super) fn parse(body: &[u8]) -> anyhow::Result<Option<Request>> {
    if body.len() > MAX_PARTS && has_too_many_parts(body)? {
        return Ok(None);
    }
    let mut json = serde_json::Deserializer::from_slice(body);
    let message = DynamicMessage::deserialize(proto::message(rls::REQUEST), &mut json)?;
    json.end()?;
    let mut request = Request::new("", Vec::new());
    rls::read(message.transcode_to()?, &mut request).map_err(anyhow::Error::msg)?;
    Ok(Some(request))
}

/// It only counts: a list of `IgnoredAny` takes no memory.
fn has_too_many_parts(body: &[u8]) -> serde_json::Result<bool> {
    #[derive(Deserialize)]
    struct Call<D> {
        descriptors: Option<Vec<D>>,
    }
    #[derive(Deserialize)]
    struct Descriptor {
        entries: Option<Vec<IgnoredAny>>,
    }
    let call: Call<IgnoredAny> = serde_json::from_slice(body)?;
    if call.descriptors.unwrap_or_default().len() > Request::MAX_DESCRIPTORS {
        return Ok(true);
    }
    let call: Call<Descriptor> = serde_json::from_slice(body)?;
    let mut parts = 0;
    for descriptor in call.descriptors.unwrap_or_default() {
        parts += 1 + descriptor.entries.unwrap_or_default().len();
    }
    Ok(parts > MAX_PARTS)
}
