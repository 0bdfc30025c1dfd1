//! Envoy's ext_authz.

use envoy_types::pb::envoy::config::core::v3::header_value_option::HeaderAppendAction;
use envoy_types::pb::envoy::config::core::v3::{HeaderValue, HeaderValueOption};
use envoy_types::pb::envoy::service::auth::v3::check_response::HttpResponse;
use envoy_types::pb::envoy::service::auth::v3::{
    CheckResponse, DeniedHttpResponse, OkHttpResponse,
};
use envoy_types::pb::envoy::r#type::v3::HttpStatus;
use envoy_types::pb::google::rpc::Status;
use tonic::Code;

use super::answer::{Header, Headers};
use super::{HttpAction, HttpAnswer, HttpRefusal};
use crate::authz::{HttpRequest, Pair};
use crate::proto::authz::CheckRequest;
use crate::proto::wire::each_text;

pub const SERVICE: &str = "envoy.service.auth.v3.Authorization";
pub const PATH: &str = "/envoy.service.auth.v3.Authorization/Check";
pub const REQUEST: &str = "envoy.service.auth.v3.CheckRequest";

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

pub fn response(answer: HttpAnswer) -> CheckResponse {
    let for_client = overwriting(answer.headers);
    // This code alone decides.
    let (code, response) = match answer.action {
        HttpAction::Forward { set, remove } => {
            let ok = OkHttpResponse {
                headers: overwriting(set),
                headers_to_remove: remove.iter().map(|name| text(name)).collect(),
                response_headers_to_add: for_client,
                ..Default::default()
            };
            (Code::Ok, HttpResponse::OkResponse(ok))
        }
        HttpAction::Refuse(HttpRefusal { status, body }) => {
            let denied = DeniedHttpResponse {
                status: Some(HttpStatus {
                    code: status.into(),
                }),
                headers: for_client,
                body: text(&body),
            };
            (Code::PermissionDenied, HttpResponse::DeniedResponse(denied))
        }
    };
    CheckResponse {
        status: Some(Status {
            code: code.into(),
            ..Status::default()
        }),
        http_response: Some(response),
        dynamic_metadata: answer.metadata,
    }
}

fn overwriting(headers: Headers) -> Vec<HeaderValueOption> {
    let option = |Header { name, value }| HeaderValueOption {
        header: Some(HeaderValue {
            key: name.into(),
            value,
            raw_value: Vec::new(),
        }),
        append_action: HeaderAppendAction::OverwriteIfExistsOrAdd.into(),
        ..Default::default()
    };
    headers.into_iter().map(option).collect()
}

/// For what is ASCII in any case.
fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}
