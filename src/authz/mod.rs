//! For ext_authz and the Envoy module: from an HTTP request to who is calling, and to its descriptors.

mod address;
mod host;
mod identity;
mod upstream;

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use envoy_types::pb::google::protobuf::Struct;

pub use identity::Caller;

use crate::model::{Descriptor, Entry, Hits};
use crate::rules::{ANONYMOUS_NAME, Attribute, Authz, Domain, Form, Rules, Source, resolved_path};

/// What Envoy tells of a request.
#[derive(Clone, Debug, Default)]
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
    /// As Envoy's authentication has put them in headers. Empty where it has not.
    pub account: &'a [u8],
    pub plan: &'a [u8],
    /// The route's, for each of the descriptors.
    pub cost: Option<u64>,
    /// The front end has every header, where Envoy may keep some from ext_authz, and sees the stream end.
    pub is_in_module: bool,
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
    /// A caller who is refused has only those of its own address. A preflight spends no others.
    pub descriptors: Vec<Descriptor>,
    /// Those that the upstream must not see: an API key, and what could pass for Weir's own.
    pub hidden_headers: Vec<Bytes>,
    /// What it is told of the caller.
    pub added_headers: Vec<(&'static str, String)>,
}

impl<'a> HttpRequest<'a> {
    pub fn header(&self, name: &[u8]) -> Option<&'a [u8]> {
        first(&self.headers, name)
    }

    /// The error says why no domain's `authz` applies.
    pub fn to_authz_request(&self, rules: &Rules) -> Result<AuthzRequest, String> {
        let (domain, authz) = self.domain(rules)?;
        if authz.takes_leases && !self.is_in_module {
            return Err(format!(
                "the domain {:?} has limits that only the module can release",
                domain.name
            ));
        }
        let (caller, mut hidden_headers) = identity::identify(self, authz);
        hidden_headers.extend(self.lookalikes_of_identity());
        let added_headers = self.identity_headers(&caller, &mut hidden_headers);
        let mut descriptors = self.descriptors(domain, authz, &caller);
        // Only a servlet container takes `/a/..;/b` for `/b`. To other apps it is still under `/a`.
        if memchr::memchr(b';', self.path).is_some() && domain.forms.of(b"path") == Form::Path {
            let escaped = self
                .path
                .split(|byte| *byte == b';')
                .collect::<Vec<_>>()
                .join(&b"%3B"[..]);
            if Form::Path.apply(&escaped) != Form::Path.apply(self.path) {
                let literal = HttpRequest {
                    path: &escaped,
                    ..self.clone()
                };
                let mut others = literal.descriptors(domain, authz, &caller);
                others.retain(|other| !descriptors.contains(other));
                descriptors.append(&mut others);
            }
        }
        // Or a stranger could use up a limit that paying callers share.
        if matches!(caller, Caller::Refused | Caller::Preflight) {
            descriptors.retain_mut(|descriptor| {
                let found = rules.find(Some(domain), descriptor);
                let mut limits = found.rule.effect.limits.iter().map(Some);
                let is_own = found.is_per_address(domain, descriptor, None)
                    && limits.all(|limit| found.is_per_address(domain, descriptor, limit));
                if !is_own {
                    descriptor.hits = Hits::Spend(0);
                }
                is_own || caller == Caller::Preflight
            });
        }
        Ok(AuthzRequest {
            domain: domain.name.clone(),
            descriptors,
            caller,
            hidden_headers,
            added_headers,
        })
    }

    fn descriptors(&self, domain: &Domain, authz: &Authz, caller: &Caller) -> Vec<Descriptor> {
        let entry = |attribute: &Attribute| {
            let form = domain.forms.of(&attribute.key);
            Some(Entry {
                key: attribute.key.clone(),
                value: self.value(attribute, form, caller, authz)?,
            })
        };
        let descriptor = |attributes: &Vec<Attribute>| {
            Some(Descriptor {
                entries: attributes.iter().map(entry).collect::<Option<_>>()?,
                hits: self.cost.map_or(Hits::Unstated, Hits::Inherited),
                limit: None,
            })
        };
        authz
            .settings
            .descriptors
            .iter()
            .filter_map(descriptor)
            .collect()
    }

    /// A browser sends no credential with one.
    fn is_preflight(&self) -> bool {
        self.method == b"OPTIONS"
            && self.header(b"origin").is_some()
            && self.header(b"access-control-request-method").is_some()
    }

    fn domain<'r>(&self, rules: &'r Rules) -> Result<(&'r Domain, &'r Authz), String> {
        let name = match (first(&self.context, b"domain"), &rules.authz_domains[..]) {
            (Some(name), _) => name,
            (None, [only]) => only.as_bytes(),
            (None, []) => return Err("no domain has an `authz` block".into()),
            (None, _) => {
                return Err("several domains have `authz`, and the route names no `domain`".into());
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

    /// `None` leaves the descriptor out. Nothing that a client controls can do that. A path or an
    /// address that the rules will normalise is given as it came.
    fn value(
        &self,
        attribute: &Attribute,
        form: Form,
        caller: &Caller,
        authz: &Authz,
    ) -> Option<Bytes> {
        let address = || {
            let client = address::client(self, &authz.settings.trusted_proxies);
            client
                .map(|address| address.to_string().into_bytes())
                .unwrap_or_default()
        };
        let network = || Form::Address.apply(&address());
        match (attribute.source, caller) {
            (Source::RemoteAddress, _) if form == Form::Address => Some(address().into()),
            (Source::RemoteAddress, _) => Some(network().into()),
            (Source::Method, _) => Some(Bytes::copy_from_slice(self.method)),
            (Source::Host, _) => Some(host::normal_host(self.host)),
            (Source::Path, _) if form == Form::Path => Some(Bytes::copy_from_slice(self.path)),
            (Source::Path, _) => Some(resolved_path(self.path).into()),
            (Source::Header, _) => Some(Bytes::copy_from_slice(
                self.header(&attribute.key).unwrap_or_default(),
            )),
            (Source::Context, _) => {
                first(&self.context, &attribute.key).map(Bytes::copy_from_slice)
            }
            (Source::KeyId, Caller::Known(identity)) => {
                identity.key_id().map(Bytes::copy_from_slice)
            }
            (Source::Account, Caller::Known(identity)) => {
                Some(Bytes::copy_from_slice(identity.account()))
            }
            (Source::Plan, Caller::Known(identity)) => {
                Some(Bytes::copy_from_slice(identity.plan().unwrap_or_default()))
            }
            // So that leaving out the key is no way round a limit for each account.
            (Source::Account, Caller::Anonymous) => Some(
                [ANONYMOUS_NAME.as_bytes(), b":", &network()]
                    .concat()
                    .into(),
            ),
            (Source::Plan, Caller::Anonymous) => Some(ANONYMOUS_NAME.into()),
            (Source::KeyId | Source::Account | Source::Plan, _) => None,
        }
    }
}
