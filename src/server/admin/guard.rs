//! Loopback is not enough: any web page that an operator opens can aim a request at it.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use base64::prelude::*;
use http::header::{CACHE_CONTROL, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use http::uri::Authority;
use http::{HeaderValue, StatusCode};
use sha2::{Digest, Sha256};

use crate::net::Address;
use crate::server::site::error_response;

pub struct Guard {
    /// Hashed, so that comparing takes the same time however much of a guess is right.
    token: Option<[u8; 32]>,
    is_local: bool,
}

impl Guard {
    pub fn new(address: &Address, token: Option<&str>) -> anyhow::Result<Self> {
        let token = token.map(str::trim).filter(|token| !token.is_empty());
        anyhow::ensure!(
            address.is_local() || token.is_some(),
            "--admin {address} is beyond loopback, so it needs --admin-token"
        );
        Ok(Self {
            token: token.map(|token| Sha256::digest(token).0),
            is_local: address.is_local(),
        })
    }

    fn refusal(&self, request: &Request) -> Option<(StatusCode, &'static str)> {
        let header = |name| {
            request
                .headers()
                .get(name)
                .map(|value| value.to_str().unwrap_or("?"))
        };
        let host = header("host").unwrap_or_default();
        // A foreign name that resolves to loopback would make a stranger's page same-origin.
        if self.is_local && !is_loopback(host) {
            return Some((
                StatusCode::FORBIDDEN,
                "the Host must be localhost or a loopback address",
            ));
        }
        let follows_link =
            request.uri().path() == "/" && header("sec-fetch-dest") == Some("document");
        let is_foreign_site =
            header("sec-fetch-site").is_some_and(|site| !matches!(site, "same-origin" | "none"));
        let is_foreign_origin = header("origin").is_some_and(|origin| {
            origin
                .split_once("://")
                .is_none_or(|(_, name)| name != host)
        });
        if is_foreign_site && !follows_link || is_foreign_origin {
            return Some((StatusCode::FORBIDDEN, "cross-site requests are refused"));
        }
        let shown = header("authorization")
            .and_then(secret)
            .map(|secret| Sha256::digest(secret).0);
        (self.token.is_some() && shown != self.token).then_some((
            StatusCode::UNAUTHORIZED,
            "the admin token is missing or wrong",
        ))
    }
}

fn is_loopback(host: &str) -> bool {
    let Ok(authority) = host.parse::<Authority>() else {
        return false;
    };
    let name = authority.host().trim_matches(['[', ']']);
    name.eq_ignore_ascii_case("localhost")
        || name
            .parse()
            .is_ok_and(|address: IpAddr| address.is_loopback())
}

/// A bearer token or, from a browser, the password under any user name.
fn secret(authorization: &str) -> Option<Vec<u8>> {
    let (scheme, credential) = authorization.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(credential.into());
    }
    BASE64_STANDARD
        .decode(credential)
        .ok()?
        .splitn(2, |byte| *byte == b':')
        .nth(1)
        .map(Vec::from)
}

pub(super) async fn check(
    State(guard): State<Arc<Guard>>,
    request: Request,
    next: Next,
) -> Response {
    let mut response = match guard.refusal(&request) {
        Some((status, reason)) => error_response(status, reason),
        None => next.run(request).await,
    };
    if response.status() == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(
            WWW_AUTHENTICATE,
            HeaderValue::from_static("Basic realm=\"Weir\""),
        );
    }
    response
        .headers_mut()
        .insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
        .headers_mut()
        .insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
