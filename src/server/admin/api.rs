//! The calls of the admin API. Values travel in a POST's body, so that they stay out of access logs.

use std::iter::once;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::extract::rejection::JsonRejection;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use serde::{Deserialize, Serialize};

use crate::limiter::{Changed, Limiter, Order, Refused, Resetting, Top, parse_entries};
use crate::model::Descriptor;
use crate::rules::Explanation;
use crate::server::site::error_response;

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InspectRequest {
    pub domain: String,
    /// `key=value,key=value`
    pub descriptor: String,
    /// For a reset: only the limit of this name, or every one.
    pub limit: Option<String>,
    #[serde(default)]
    pub all: bool,
}

#[derive(Serialize, Deserialize)]
pub struct TopRequest {
    pub descriptor: String,
}

pub(super) struct Failure(StatusCode, String);

type Weir = State<Arc<Limiter>>;
type Body<T> = Result<Json<T>, JsonRejection>;
type Answer<T> = Result<Json<T>, Failure>;

impl From<Refused> for Failure {
    fn from(refused: Refused) -> Self {
        match refused {
            Refused::Invalid(message) => Self(StatusCode::BAD_REQUEST, message),
            Refused::NotFound(message) => Self(StatusCode::NOT_FOUND, message),
            Refused::Unavailable(message) => Self(StatusCode::SERVICE_UNAVAILABLE, message),
        }
    }
}

impl From<JsonRejection> for Failure {
    fn from(rejection: JsonRejection) -> Self {
        Self(rejection.status(), rejection.body_text())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        error_response(self.0, self.1)
    }
}

fn parse(descriptor: &str) -> Result<Descriptor, Refused> {
    descriptor.parse().map_err(Refused::Invalid)
}

pub(super) async fn explain(weir: Weir, body: Body<InspectRequest>) -> Answer<Explanation> {
    let Json(asked) = body?;
    Ok(Json(
        weir.explain(&asked.domain, &parse(&asked.descriptor)?),
    ))
}

pub(super) async fn usage(weir: Weir, body: Body<InspectRequest>) -> Answer<Explanation> {
    let Json(asked) = body?;
    Ok(Json(
        weir.usage(&asked.domain, &parse(&asked.descriptor)?)
            .await?,
    ))
}

pub(super) async fn reset(State(weir): Weir, body: Body<InspectRequest>) -> Answer<Explanation> {
    let Json(InspectRequest {
        domain,
        descriptor,
        limit,
        all,
    }) = body?;
    let which = match (limit, all) {
        (None, false) => Resetting::AllButQuotas,
        (None, true) => Resetting::All,
        (Some(name), false) => Resetting::Named(name),
        (Some(_), true) => {
            return Err(Refused::Invalid("give `limit` or `all`, not both".into()).into());
        }
    };
    to_its_end(async move { weir.reset(&domain, &parse(&descriptor)?, which).await }).await
}

pub(super) async fn top(weir: Weir) -> Json<Top> {
    Json(weir.top(&[]).await)
}

pub(super) async fn top_of_caller(weir: Weir, body: Body<TopRequest>) -> Answer<Top> {
    Ok(Json(weir.top(&parse_entries(&body?.descriptor)?).await))
}

/// The array is written as it is sent. Whole, it would take more memory than the overrides do.
pub(super) async fn overrides(weir: Weir) -> Result<Response, Failure> {
    let all = weir.all_overrides().await?;
    let items = all.into_iter().enumerate().map(|(index, each)| {
        let comma = if index == 0 { "" } else { "," };
        serde_json::to_string(&each.summary()).map(|item| format!("{comma}{item}"))
    });
    let array = once(Ok("[".into()))
        .chain(items)
        .chain(once(Ok("]".into())));
    let body = axum::body::Body::from_stream(stream::iter(array));
    Ok(([(CONTENT_TYPE, "application/json")], body).into_response())
}

pub(super) async fn set_override(State(weir): Weir, body: Body<Order>) -> Answer<Vec<Changed>> {
    let Json(order) = body?;
    to_its_end(async move { Ok(vec![weir.set_override(&order).await?]) }).await
}

pub(super) async fn block(State(weir): Weir, body: Body<Order>) -> Answer<Vec<Changed>> {
    let Json(order) = body?;
    to_its_end(async move { Ok(vec![weir.block(&order).await?]) }).await
}

pub(super) async fn lift(State(weir): Weir, body: Body<Order>) -> Answer<Vec<Changed>> {
    let Json(order) = body?;
    to_its_end(async move { weir.lift(&order).await }).await
}

/// A client that hangs up must not leave a change without its audit line.
async fn to_its_end<T: Send + 'static>(
    change: impl Future<Output = Result<T, Refused>> + Send + 'static,
) -> Answer<T> {
    match tokio::spawn(change).await {
        Ok(outcome) => Ok(Json(outcome?)),
        Err(error) => Err(Failure(
            StatusCode::INTERNAL_SERVER_ERROR,
            error.to_string(),
        )),
    }
}
