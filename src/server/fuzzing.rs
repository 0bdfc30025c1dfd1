//! The fuzz targets' ways into the decoders.

use futures_util::FutureExt;
use prost::Message;
use tokio::io::AsyncReadExt;

use super::authority::AuthorityMask;
use super::unary::MAX_PARTS;
use super::{AnswerStyle, HeaderStyle, HttpAnswer, ext_authz, json, rls};
use crate::model::{Decision, Request};
use crate::proto::authz::CheckRequest;
use crate::proto::rls::RateLimitRequest;
use crate::proto::{self, wire::has_at_most};
use crate::rules::Rules;

const STYLE: AnswerStyle = AnswerStyle {
    headers: HeaderStyle::Ietf,
    header_names: None,
    has_body: true,
    echoes: true,
    as_ratelimit: false,
};

/// In each API that can decode it.
pub fn answer_request(input: &[u8], rules: &Rules, decide: impl Fn(&Request) -> Decision) {
    for kind in [rls::REQUEST, ext_authz::REQUEST] {
        has_at_most(MAX_PARTS, input, &proto::message(kind));
    }
    let from_grpc = RateLimitRequest::decode(input).ok().and_then(|message| {
        let mut request = Request::new("", Vec::new());
        rls::read(message, &mut request).ok().map(|()| request)
    });
    for request in from_grpc
        .into_iter()
        .chain(json::parse(input).ok().flatten())
    {
        let answer = rls::response(Some(&request), &decide(&request), &STYLE);
        for header in answer.response_headers_to_add {
            assert!(http::HeaderValue::try_from(header.value).is_ok());
        }
    }
    if let Ok(message) = CheckRequest::decode(input)
        && let Ok(http) = ext_authz::request(&message)
        && let Ok(mut authz) = http.to_authz_request(rules)
    {
        let descriptors = std::mem::take(&mut authz.descriptors);
        let decision = decide(&Request::new(authz.domain.to_string(), descriptors));
        ext_authz::response(HttpAnswer::new(&decision, Some(authz), &STYLE));
    }
}

/// No byte is lost or added, and it does not matter where the input is cut.
pub fn authority_mask(input: &[u8]) {
    let Some((cut, frames)) = input.split_first() else {
        return;
    };
    let input = [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", frames].concat();
    let masked = |cut: usize| {
        let (first, second) = input.split_at(cut.min(input.len()));
        let (mut mask, mut output) = (AuthorityMask::new(first.chain(second)), Vec::new());
        // It waits only to give other tasks a turn.
        while mask.read_to_end(&mut output).now_or_never().is_none() {}
        output
    };
    let whole = masked(0);
    assert_eq!(whole.len(), input.len());
    assert_eq!(masked(usize::from(*cut)), whole);
}
