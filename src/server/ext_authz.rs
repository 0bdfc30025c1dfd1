//! Envoy's ext_authz.

use std::borrow::Cow;

use envoy_types::pb::envoy::config::core::v3::header_value_option::HeaderAppendAction;
use envoy_types::pb::envoy::config::core::v3::{HeaderValue, HeaderValueOption};
use envoy_types::pb::envoy::service::auth::v3::check_response::HttpResponse;
use envoy_types::pb::envoy::service::auth::v3::{
    CheckResponse, DeniedHttpResponse, OkHttpResponse,
};
use envoy_types::pb::envoy::r#type::v3::HttpStatus;
use envoy_types::pb::google::rpc::Status;
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::answer::{self, AnswerStyle, Header, header};
use crate::authz::{ACCOUNT_HEADER, AuthzRequest, Caller, HttpRequest, PLAN_HEADER, Pair};
use crate::model::{Decision, Few, Verdict};
use crate::proto::authz::CheckRequest;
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
                Verdict::OverLimit | Verdict::OverShare | Verdict::Blocked | Verdict::TooLarge => {
                    429
                }
            };
            headers.extend((status == 401).then(|| header("www-authenticate", "Bearer")));
            headers.extend(
                style
                    .has_body
                    .then(|| header("content-type", "application/json")),
            );
            deny(status, headers, &style.body(refusal))
        }
    };
    CheckResponse {
        dynamic_metadata: answer::dynamic_metadata(decision),
        ..response
    }
}

fn overwriting(headers: impl IntoIterator<Item = Header>) -> Vec<HeaderValueOption> {
    let append_action = HeaderAppendAction::OverwriteIfExistsOrAdd.into();
    headers
        .into_iter()
        .map(|Header { name, value }| HeaderValueOption {
            header: Some(HeaderValue {
                key: name.into(),
                value,
                raw_value: Vec::new(),
            }),
            append_action,
            ..Default::default()
        })
        .collect()
}

fn allow(authz: AuthzRequest, for_client: impl IntoIterator<Item = Header>) -> CheckResponse {
    let identity = if let Caller::Known(identity) = &authz.caller {
        Some(identity)
    } else {
        None
    };
    let hidden = authz.hidden_headers.iter().map(|name| text(name));
    let (mut for_upstream, mut headers_to_remove) = (Few::new(), hidden.collect::<Vec<_>>());
    let (account, plan) = (
        identity.map(|identity| &identity.account),
        identity.and_then(|identity| identity.plan.as_ref()),
    );
    for (name, value) in [(ACCOUNT_HEADER, account), (PLAN_HEADER, plan)] {
        match value {
            Some(value) => {
                for_upstream.push(header(name, Cow::from(percent_encode(value, ESCAPED))))
            }
            None => headers_to_remove.push(name.into()),
        }
    }
    let ok = OkHttpResponse {
        headers: overwriting(for_upstream),
        headers_to_remove,
        response_headers_to_add: overwriting(for_client),
        ..Default::default()
    };
    CheckResponse {
        status: Some(Status::default()),
        http_response: Some(HttpResponse::OkResponse(ok)),
        dynamic_metadata: None,
    }
}

/// For what is ASCII in any case.
fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

fn deny(code: i32, headers: impl IntoIterator<Item = Header>, body: &[u8]) -> CheckResponse {
    let denied = DeniedHttpResponse {
        status: Some(HttpStatus { code }),
        headers: overwriting(headers),
        body: text(body),
    };
    // This code alone decides.
    let status = Status {
        code: tonic::Code::PermissionDenied.into(),
        ..Status::default()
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
        [header("content-type", "application/json")],
        br#"{"error":"Authorization is not set up for this route"}"#,
    )
}
