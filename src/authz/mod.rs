//! For ext_authz: from an HTTP request to who is calling, and to its descriptors.

mod address;
mod identity;
mod path;

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use prost_types::Struct;

pub use identity::Caller;

use crate::model::{Descriptor, Entry};
use crate::rules::{ANONYMOUS_NAME, Attribute, Authz, Domain, Rules, Source};

/// What Envoy tells of a request.
#[derive(Debug, Default)]
pub struct HttpRequest<'a> {
    /// The TCP peer's address.
    pub peer: &'a [u8],
    pub method: &'a [u8],
    pub host: &'a [u8],
    pub path: &'a [u8],
    /// Names are in lower case, and may repeat.
    pub headers: Vec<Pair<'a>>,
    /// The route's context extensions.
    pub context: Vec<Pair<'a>>,
    /// What Envoy's filters have verified, by filter. No client can write here.
    pub metadata: Option<&'a HashMap<String, Struct>>,
}

/// A name and a value.
pub type Pair<'a> = (&'a [u8], &'a [u8]);

fn first<'a>(pairs: &[Pair<'a>], name: &[u8]) -> Option<&'a [u8]> {
    pairs
        .iter()
        .find(|(known, _)| *known == name)
        .map(|(_, value)| *value)
}

pub struct AuthzRequest {
    pub domain: Arc<str>,
    pub caller: Caller,
    /// Without those that need an identity, if the caller has none.
    pub descriptors: Vec<Descriptor>,
    /// The headers that carry an API key, which the upstream must not see.
    pub secret_headers: Vec<Bytes>,
}

impl<'a> HttpRequest<'a> {
    pub fn header(&self, name: &[u8]) -> Option<&'a [u8]> {
        first(&self.headers, name)
    }

    /// The error says why no domain's `authz` applies.
    pub fn to_authz_request(&self, rules: &Rules) -> Result<AuthzRequest, String> {
        let (domain, authz) = self.domain(rules)?;
        let (caller, secret_headers) = identity::identify(self, authz);
        let entry = |attribute: &Attribute| {
            Some(Entry {
                key: attribute.key.clone(),
                value: self.value(attribute, &caller, authz)?,
            })
        };
        let descriptors = authz.settings.descriptors.iter().filter_map(|attributes| {
            Some(Descriptor {
                entries: attributes.iter().map(entry).collect::<Option<_>>()?,
                ..Descriptor::default()
            })
        });
        Ok(AuthzRequest {
            domain: domain.name.clone(),
            descriptors: descriptors.collect(),
            caller,
            secret_headers,
        })
    }

    fn domain<'r>(&self, rules: &'r Rules) -> Result<(&'r Domain, &'r Authz), String> {
        let name = match (first(&self.context, b"domain"), &rules.authz_domains[..]) {
            (Some(name), _) => name,
            (None, [only]) => only.as_bytes(),
            (None, []) => return Err("no domain has an `authz` block".into()),
            (None, _) => {
                return Err(
                    "several domains have `authz`, and the route has no context extension `domain`"
                        .into(),
                );
            }
        };
        let shown = || String::from_utf8_lossy(name);
        let domain = rules
            .domain(name)
            .ok_or_else(|| rules.why_no_domain(&shown()))?;
        Ok((
            domain,
            domain
                .authz
                .as_ref()
                .ok_or_else(|| format!("the domain {:?} has no `authz` block", shown()))?,
        ))
    }

    /// `None` leaves the descriptor out. Nothing that a client controls can do that.
    fn value(&self, attribute: &Attribute, caller: &Caller, authz: &Authz) -> Option<Bytes> {
        let address = || address::client(self, &authz.settings.trusted_proxies);
        match (attribute.source, caller) {
            (Source::RemoteAddress, _) => Some(address().into()),
            (Source::Method, _) => Some(Bytes::copy_from_slice(self.method)),
            (Source::Host, _) => Some(path::normal_host(self.host)),
            (Source::Path, _) => Some(path::normal_path(self.path)),
            (Source::Header, _) => Some(Bytes::copy_from_slice(
                self.header(&attribute.key).unwrap_or_default(),
            )),
            (Source::Context, _) => {
                first(&self.context, &attribute.key).map(Bytes::copy_from_slice)
            }
            (Source::KeyId, Caller::Known(identity)) => identity.key_id.clone(),
            (Source::Account, Caller::Known(identity)) => Some(identity.account.clone()),
            (Source::Plan, Caller::Known(identity)) => {
                Some(identity.plan.clone().unwrap_or_default())
            }
            // So that leaving out the key is no way round a limit for each account.
            (Source::Account, Caller::Anonymous) => {
                Some(format!("{ANONYMOUS_NAME}:{}", address()).into())
            }
            (Source::Plan, Caller::Anonymous) => Some(ANONYMOUS_NAME.into()),
            (Source::KeyId | Source::Account | Source::Plan, _) => None,
        }
    }
}
