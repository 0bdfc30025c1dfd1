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
    read_token: Option<[u8; 32]>,
    is_local: bool,
}

/// Marks a request that may change things.
#[derive(Clone)]
struct MayChange;

impl Guard {
    pub fn new(
        address: &Address,
        token: Option<&str>,
        read_token: Option<&str>,
    ) -> anyhow::Result<Self> {
        let hash = |token: Option<&str>| {
            token
                .map(str::trim)
                .filter(|token| !token.is_empty())
                .map(|token| Sha256::digest(token).0)
        };
        let (token, read_token) = (hash(token), hash(read_token));
        anyhow::ensure!(
            address.is_local() || token.is_some(),
            "--admin {address} is beyond loopback, so it needs --admin-token"
        );
        // Or its holder could change things by leaving it out.
        anyhow::ensure!(
            read_token.is_none() || token.is_some() && token != read_token,
            "--admin-read-token needs an --admin-token, and another one"
        );
        Ok(Self {
            token,
            read_token,
            is_local: address.is_local(),
        })
    }

    fn admit(&self, request: &Request) -> Result<Option<MayChange>, (StatusCode, &'static str)> {
        let header = |name| {
            request
                .headers()
                .get(name)
                .map(|value| value.to_str().unwrap_or("?"))
        };
        let host = header("host").unwrap_or_default();
        // A foreign name that resolves to loopback would make a stranger's page same-origin.
        if self.is_local && !is_loopback(host) {
            return Err((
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
            return Err((StatusCode::FORBIDDEN, "cross-site requests are refused"));
        }
        let shown = header("authorization")
            .and_then(secret)
            .map(|secret| Sha256::digest(secret).0);
        if self.token.is_none() || shown == self.token {
            Ok(Some(MayChange))
        } else if shown.is_some() && shown == self.read_token {
            Ok(None)
        } else {
            Err((
                StatusCode::UNAUTHORIZED,
                "the admin token is missing or wrong",
            ))
        }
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
    mut request: Request,
    next: Next,
) -> Response {
    let mut response = match guard.admit(&request) {
        Err((status, reason)) => error_response(status, reason),
        Ok(access) => {
            if let Some(may_change) = access {
                request.extensions_mut().insert(may_change);
            }
            next.run(request).await
        }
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

pub(super) async fn refuse_readers(request: Request, next: Next) -> Response {
    match request.extensions().get::<MayChange>() {
        Some(_) => next.run(request).await,
        None => error_response(StatusCode::FORBIDDEN, "this token can only read"),
    }
}
