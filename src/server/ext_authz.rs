//! Envoy's ext_authz.

use bytes::Bytes;
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::answer::{self, AnswerStyle, header};
use crate::authz::{Caller, HttpRequest, Visit};
use crate::model::{Decision, Entry, Verdict};
use crate::proto::authz::check_response::HttpResponse;
use crate::proto::authz::denied_http_response::HttpStatus;
use crate::proto::authz::{CheckRequest, CheckResponse, DeniedHttpResponse, OkHttpResponse};
use crate::proto::core::header_value_option::HeaderAppendAction;
use crate::proto::core::{HeaderValue, HeaderValueOption};
use crate::proto::rpc::Status;

pub const SERVICE: &str = "envoy.service.auth.v3.Authorization";
pub const PATH: &str = "/envoy.service.auth.v3.Authorization/Check";

/// Envoy does not check a header's value, and an account may come from a token.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

pub fn request(message: CheckRequest) -> HttpRequest {
    let attributes = message.attributes.unwrap_or_default();
    let http = attributes.request.and_then(|request| request.http).unwrap_or_default();
    let mut headers: Vec<_> =
        http.headers.into_iter().map(|header| Entry { key: header.key, value: header.value }).collect();
    // This is where they are with `encode_raw_headers`.
    headers.extend(
        http.header_map
            .into_iter()
            .flat_map(|map| map.headers)
            .map(|header| Entry { key: header.key, value: header.raw_value }),
    );
    HttpRequest {
        peer: attributes.source.and_then(|peer| peer.address?.socket_address).unwrap_or_default().address,
        method: http.method,
        host: http.host,
        path: http.path,
        headers,
        context: attributes
            .context_extensions
            .into_iter()
            .map(|entry| Entry { key: entry.key, value: entry.value })
            .collect(),
        metadata: attributes.metadata_context.unwrap_or_default().filter_metadata,
    }
}

pub fn response(decision: &Decision, visit: Option<Visit>, style: &AnswerStyle) -> CheckResponse {
    let mut headers = answer::headers(decision, style);
    let response = match (decision.denial(), visit) {
        (None, Some(visit)) => allow(visit, headers),
        (None, None) => misconfigured(),
        (Some(refusal), _) => {
            let status = match refusal.verdict {
                Verdict::Unauthenticated => 401,
                Verdict::Unavailable => 503,
                Verdict::OverLimit | Verdict::Blocked | Verdict::TooLarge => 429,
            };
            headers.extend((status == 401).then(|| header("www-authenticate", "Bearer")));
            deny(status, headers, style.body(refusal))
        }
    };
    CheckResponse { dynamic_metadata: answer::dynamic_metadata(decision), ..response }
}

fn overwriting(headers: impl IntoIterator<Item = HeaderValue>) -> Vec<HeaderValueOption> {
    let append_action = HeaderAppendAction::OverwriteIfExistsOrAdd.into();
    headers.into_iter().map(|header| HeaderValueOption { header: Some(header), append_action }).collect()
}

fn allow(visit: Visit, for_client: Vec<HeaderValue>) -> CheckResponse {
    let identity = if let Caller::Known(identity) = &visit.caller { Some(identity) } else { None };
    let (mut for_upstream, mut headers_to_remove) = (Vec::with_capacity(2), visit.secret_headers);
    let (account, plan) =
        (identity.map(|identity| &identity.account), identity.and_then(|identity| identity.plan.as_ref()));
    for (name, value) in [("x-weir-account", account), ("x-weir-plan", plan)] {
        match value {
            Some(value) => for_upstream.push(header(name, escape(value))),
            None => headers_to_remove.push(name.into()),
        }
    }
    let ok = OkHttpResponse {
        headers: overwriting(for_upstream),
        headers_to_remove,
        response_headers_to_add: overwriting(for_client),
    };
    CheckResponse {
        status: Some(Status::default()),
        http_response: Some(HttpResponse::OkResponse(ok)),
        dynamic_metadata: None,
    }
}

fn escape(value: &Bytes) -> Bytes {
    match percent_encode(value, ESCAPED).into() {
        std::borrow::Cow::Borrowed(same) if same.len() == value.len() => value.clone(),
        escaped => escaped.into_owned().into(),
    }
}

fn deny(code: i32, headers: Vec<HeaderValue>, body: Bytes) -> CheckResponse {
    let denied = DeniedHttpResponse { status: Some(HttpStatus { code }), headers: overwriting(headers), body };
    // This code alone decides.
    let status = Status { code: tonic::Code::PermissionDenied.into(), message: Bytes::new() };
    CheckResponse {
        status: Some(status),
        http_response: Some(HttpResponse::DeniedResponse(denied)),
        dynamic_metadata: None,
    }
}

fn misconfigured() -> CheckResponse {
    deny(
        403,
        vec![header("content-type", "application/json")],
        r#"{"error":"Authorization is not set up for this route"}"#.into(),
    )
}
