use bytes::Bytes;
use envoy_types::pb::google::protobuf::Struct;
use envoy_types::pb::google::protobuf::value::Kind;
use sha2::{Digest, Sha256};

use super::HttpRequest;
use crate::rules::{Authz, Identity, JwtClaims};

const AUTHORIZATION: Bytes = Bytes::from_static(b"authorization");

#[derive(Debug, PartialEq)]
pub enum Caller {
    Known(Identity),
    Anonymous,
    /// A CORS preflight, where anonymous callers are refused.
    Preflight,
    /// The credential is wrong, or missing where one is needed.
    Refused,
}

/// The caller, and the headers that hold an API key.
pub(super) fn identify(request: &HttpRequest, authz: &Authz) -> (Caller, Vec<Bytes>) {
    let settings = &authz.settings;
    let look_up = |key: &[u8]| authz.keys.get(&Sha256::digest(key).0).cloned();
    let lines = request
        .headers
        .iter()
        .filter(|(name, _)| *name == AUTHORIZATION);
    let bearers = lines
        .flat_map(|(_, value)| value.split(|byte| *byte == b','))
        .filter_map(|value| {
            let (scheme, token) = value.trim_ascii().split_at_checked("bearer ".len())?;
            scheme
                .eq_ignore_ascii_case(b"bearer ")
                .then(|| token.trim_ascii())
        });
    let bearer = bearers.clone().next();
    let key = request
        .header(&settings.key_header)
        .filter(|key| !key.is_empty());
    let key = key.filter(|_| bearer.is_none() || settings.key_header != AUTHORIZATION);
    let by_bearer = bearer.and_then(look_up);

    let mut secret_headers = Vec::from_iter(key.map(|_| settings.key_header.clone()));
    let has_key_in_authorization =
        by_bearer.is_some() || bearers.skip(1).any(|token| look_up(token).is_some());
    secret_headers.extend(has_key_in_authorization.then_some(AUTHORIZATION));
    let claims = settings
        .jwt
        .as_ref()
        .and_then(|names| Some((verified_claims(request, names)?, names)));
    let identity = match (key, claims, bearer) {
        (Some(key), ..) => look_up(key),
        _ if !request.account.is_empty() => Some(identity_in_headers(request)),
        (None, Some((claims, names)), _) => identity_in(claims, names),
        (None, None, Some(_)) => by_bearer,
        (None, None, None) if settings.allow_anonymous => {
            return (Caller::Anonymous, secret_headers);
        }
        (None, None, None) if request.is_preflight() => return (Caller::Preflight, secret_headers),
        (None, None, None) => None,
    };
    (
        identity.map_or(Caller::Refused, Caller::Known),
        secret_headers,
    )
}

fn identity_in_headers(request: &HttpRequest) -> Identity {
    let plan = Some(request.plan).filter(|plan| !plan.is_empty());
    Identity::new(request.account, plan, None)
}

fn verified_claims<'a>(request: &HttpRequest<'a>, names: &JwtClaims) -> Option<&'a Struct> {
    inner(
        request.metadata?.get("envoy.filters.http.jwt_authn")?,
        &names.payload_in_metadata,
    )
}

fn inner<'a>(outer: &'a Struct, name: &str) -> Option<&'a Struct> {
    if let Some(Kind::StructValue(inner)) = &outer.fields.get(name)?.kind {
        Some(inner)
    } else {
        None
    }
}

fn identity_in(claims: &Struct, names: &JwtClaims) -> Option<Identity> {
    let plan = names.plan.as_ref().and_then(|name| claim(claims, name));
    Some(Identity::new(
        &claim(claims, &names.account)?,
        plan.as_deref(),
        None,
    ))
}

/// `org.id` is the claim of that name or, failing that, `id` within `org`.
fn claim(claims: &Struct, name: &str) -> Option<Bytes> {
    match claims
        .fields
        .get(name)
        .and_then(|value| value.kind.as_ref())
    {
        Some(Kind::StringValue(text)) if !text.is_empty() => Some(text.clone().into()),
        // Envoy sends numbers as doubles, so larger ones could be another account's.
        Some(Kind::NumberValue(number)) if number.abs() < 2f64.powi(53) => {
            Some(number.to_string().into())
        }
        Some(_) => None,
        None => name
            .split_once('.')
            .and_then(|(outer, rest)| claim(inner(claims, outer)?, rest)),
    }
}
