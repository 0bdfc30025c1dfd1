//! Envoy's ext_authz.

use bytes::Bytes;
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::answer::{self, AnswerStyle, header};
use crate::authz::{ACCOUNT_HEADER, AuthzRequest, Caller, HttpRequest, PLAN_HEADER, Pair};
use crate::model::{Decision, Verdict};
use crate::proto::authz::check_response::HttpResponse;
use crate::proto::authz::denied_http_response::HttpStatus;
use crate::proto::authz::{CheckRequest, CheckResponse, DeniedHttpResponse, OkHttpResponse};
use crate::proto::core::header_value_option::HeaderAppendAction;
use crate::proto::core::{HeaderValue, HeaderValueOption};
use crate::proto::rpc::Status;
use crate::proto::wire::each_text;

pub const SERVICE: &str = "envoy.service.auth.v3.Authorization";
pub const PATH: &str = "/envoy.service.auth.v3.Authorization/Check";
pub const REQUEST: &str = "envoy.service.auth.v3.CheckRequest";

/// Envoy does not check a header's value, and an account may come from a token.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// The error is for a message that Envoy cannot have sent.
pub fn request(message: &CheckRequest) -> Result<HttpRequest<'_>, &'static str> {
    let attributes = message
        .attributes
        .as_ref()
        .ok_or("the request has no attributes")?;
    let peer = attributes
        .source
        .as_ref()
        .and_then(|peer| peer.address.as_ref()?.socket_address.as_ref());
    let mut request = HttpRequest {
        peer: peer.map_or(&[], |peer| &peer.address),
        headers: Vec::with_capacity(32),
        context: attributes
            .context_extensions
            .iter()
            .map(|entry| (&entry.key[..], &entry.value[..]))
            .collect(),
        metadata: attributes
            .metadata_context
            .as_ref()
            .map(|metadata| &metadata.filter_metadata),
        ..HttpRequest::default()
    };
    let http = attributes
        .request
        .as_ref()
        .map_or(&[][..], |request| &request.http);
    read_http(http, &mut request).ok_or("the HTTP request is malformed")?;
    Ok(request)
}

/// The numbers are those of `HttpRequest` and `HeaderValue` in `proto/`.
fn read_http<'a>(http: &'a [u8], request: &mut HttpRequest<'a>) -> Option<()> {
    each_text(http, |number, text| {
        match number {
            2 => request.method = text,
            3 => request.headers.push(read_header(text)?),
            4 => request.path = text,
            5 => request.host = text,
            // This is where they are with `encode_raw_headers`.
            13 => each_text(text, |_, header| {
                read_header(header).map(|header| request.headers.push(header))
            })?,
            _ => {}
        }
        Some(())
    })
}

fn read_header(header: &[u8]) -> Option<Pair<'_>> {
    let mut pair = Pair::default();
    each_text(header, |number, text| {
        *if number == 1 {
            &mut pair.0
        } else {
            &mut pair.1
        } = text;
        Some(())
    })?;
    Some(pair)
}

pub fn response(
    decision: &Decision,
    authz: Option<AuthzRequest>,
    style: &AnswerStyle,
) -> CheckResponse {
    let mut headers = answer::headers(decision, style);
    let response = match (decision.denial(), authz) {
        (None, Some(authz)) => allow(authz, headers),
        (None, None) => misconfigured(),
        (Some(refusal), _) => {
            let status = match refusal.verdict {
                Verdict::Unauthenticated => 401,
                Verdict::Unavailable => 503,
                Verdict::OverLimit | Verdict::Blocked | Verdict::TooLarge => 429,
            };
            headers.extend((status == 401).then(|| header("www-authenticate", "Bearer")));
            headers.extend(
                style
                    .has_body
                    .then(|| header("content-type", "application/json")),
            );
            deny(status, headers, style.body(refusal))
        }
    };
    CheckResponse {
        dynamic_metadata: answer::dynamic_metadata(decision),
        ..response
    }
}

fn overwriting(headers: impl IntoIterator<Item = HeaderValue>) -> Vec<HeaderValueOption> {
    let append_action = HeaderAppendAction::OverwriteIfExistsOrAdd.into();
    headers
        .into_iter()
        .map(|header| HeaderValueOption {
            header: Some(header),
            append_action,
        })
        .collect()
}

fn allow(authz: AuthzRequest, for_client: Vec<HeaderValue>) -> CheckResponse {
    let identity = if let Caller::Known(identity) = &authz.caller {
        Some(identity)
    } else {
        None
    };
    let (mut for_upstream, mut headers_to_remove) = (Vec::with_capacity(2), authz.hidden_headers);
    let (account, plan) = (
        identity.map(|identity| &identity.account),
        identity.and_then(|identity| identity.plan.as_ref()),
    );
    for (name, value) in [(ACCOUNT_HEADER, account), (PLAN_HEADER, plan)] {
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
    let denied = DeniedHttpResponse {
        status: Some(HttpStatus { code }),
        headers: overwriting(headers),
        body,
    };
    // This code alone decides.
    let status = Status {
        code: tonic::Code::PermissionDenied.into(),
        message: Bytes::new(),
    };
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
