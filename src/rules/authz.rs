//! The `authz:` block: who is calling, and which descriptors to build, for ext_authz and the module.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use ipnet::IpNet;

use super::{
    Defaults, Domain, EntryShape, Identity, Location, Problem, Rule, format, nearest, parse_network,
};
use crate::finding::{Finding, Id};
use crate::yaml::{Field, Report};

/// An anonymous caller's plan, and the start of its account.
pub const ANONYMOUS_NAME: &str = "anonymous";

#[derive(Debug)]
pub struct Authz {
    pub settings: Arc<AuthzSettings>,
    /// By the SHA-256 of the key.
    pub keys: HashMap<[u8; 32], Identity>,
    /// Its descriptors can reach a limit that holds something until the stream ends.
    pub takes_leases: bool,
}

#[derive(Debug)]
pub struct AuthzSettings {
    pub location: Location,
    /// In lower case.
    pub key_header: Bytes,
    pub jwt: Option<JwtClaims>,
    pub allow_anonymous: bool,
    pub trusted_proxies: Vec<IpNet>,
    pub descriptors: Vec<Vec<Attribute>>,
    may_take_leases: bool,
}

#[derive(Debug)]
pub struct JwtClaims {
    pub payload_in_metadata: String,
    pub account: String,
    pub plan: Option<String>,
}

/// One entry of a descriptor.
#[derive(Debug)]
pub struct Attribute {
    pub key: Bytes,
    pub source: Source,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    RemoteAddress,
    Method,
    Host,
    Path,
    KeyId,
    Account,
    Plan,
    Header,
    Context,
}

const ATTRIBUTES: [(&str, Source); 7] = [
    ("remote_address", Source::RemoteAddress),
    ("method", Source::Method),
    ("host", Source::Host),
    ("path", Source::Path),
    ("key_id", Source::KeyId),
    ("account", Source::Account),
    ("plan", Source::Plan),
];

/// What one document adds. Keys may be spread over many, and all else stands in one.
#[derive(Debug)]
pub(super) struct AuthzPart {
    settings: Option<Arc<AuthzSettings>>,
    keys: Vec<(Location, [u8; 32], Identity)>,
}

fn uses(attributes: &[Attribute], source: Source) -> bool {
    attributes
        .iter()
        .any(|attribute| attribute.source == source)
}

impl AuthzSettings {
    pub(super) fn builds_paths(&self) -> bool {
        let mut descriptors = self.descriptors.iter();
        descriptors.any(|attributes| uses(attributes, Source::Path))
    }

    pub fn shapes(&self) -> impl Iterator<Item = Vec<EntryShape>> {
        let shape =
            |attribute: &Attribute| EntryShape::any(String::from_utf8_lossy(&attribute.key));
        self.descriptors
            .iter()
            .map(move |attributes| attributes.iter().map(shape).collect())
    }

    /// Whether a descriptor that tells one anonymous caller from another reaches a limit.
    fn limits_anonymous(&self, domain: &Domain, account: &str) -> bool {
        let is_sent = |attributes: &[Attribute]| {
            !uses(attributes, Source::KeyId)
                && (uses(attributes, Source::RemoteAddress) || uses(attributes, Source::Account))
        };
        let shape = |attribute: &Attribute| {
            let value = match attribute.source {
                Source::Plan => Some(ANONYMOUS_NAME.into()),
                Source::Account => Some(account.into()),
                _ => None,
            };
            EntryShape {
                value,
                ..EntryShape::any(String::from_utf8_lossy(&attribute.key))
            }
        };
        let sent = self
            .descriptors
            .iter()
            .filter(|attributes| is_sent(attributes));
        sent.flat_map(|attributes| domain.reach(&Vec::from_iter(attributes.iter().map(shape))))
            .any(|rule| !rule.effect.limits.is_empty() || rule.effect.unlimited)
    }

    fn leaves_anonymous_unlimited(&self, domain: &Domain) -> bool {
        self.allow_anonymous
            && !self.limits_anonymous(domain, &format!("{ANONYMOUS_NAME}:192.0.2.1"))
    }

    /// Format 1 takes a rule for the account `anonymous` as a limit for them, so that is no problem.
    pub(super) fn note(&self, domain: &Domain) -> Option<Finding> {
        let message = "no rule limits anonymous callers: their accounts are `anonymous:ADDRESS`, so write `anonymous:*`";
        self.leaves_anonymous_unlimited(domain)
            .then(|| Id::NoEffect.note(self.location.clone(), message))
    }

    pub(super) fn rules_with_leases<'d>(
        &self,
        domain: &'d Domain,
    ) -> impl Iterator<Item = &'d Rule> {
        let reached = self.shapes().flat_map(|shape| domain.reach(&shape));
        reached.filter(|rule| rule.needs_lease())
    }

    /// What cannot work, given the domain's rules.
    pub(super) fn check(&self, domain: &Domain) -> Vec<Problem> {
        let message = format!(
            "`concurrency`, `reserve`, `refund_on` and `reset_on` cannot work with `authz` (at {}), which has no call to release a slot or settle a charge. If these rules are for the Envoy module, add --for-module",
            self.location
        );
        let problem = |rule: &Rule| Problem {
            location: rule.location.clone(),
            message: message.clone(),
        };
        let mut problems = Vec::new();
        if !self.may_take_leases {
            problems.extend(self.rules_with_leases(domain).map(problem));
        }
        if self.leaves_anonymous_unlimited(domain) && !self.limits_anonymous(domain, ANONYMOUS_NAME)
        {
            let message = "no rule limits anonymous callers by address: add `[remote_address]` to `descriptors`, and a rule for it".into();
            problems.push(Problem {
                location: self.location.clone(),
                message,
            });
        }
        problems
    }
}

impl AuthzPart {
    pub fn check(written: &format::Authz, report: &Report, defaults: Defaults) -> Self {
        let api_keys = written.api_keys.value.as_ref();
        let keys = api_keys.iter().flat_map(|api_keys| api_keys.keys.items());
        let has_only_keys = api_keys.is_some_and(|api_keys| !api_keys.header.is_given())
            && written.descriptors.is_absent()
            && written.jwt.is_absent()
            && written.anonymous.is_absent()
            && written.trusted_proxies.is_absent();
        Self {
            keys: keys
                .filter_map(|(line, key)| check_key(key, line, report))
                .collect(),
            settings: if has_only_keys {
                None
            } else {
                check_settings(written, report, defaults).map(Arc::new)
            },
        }
    }

    pub fn join<'a>(
        parts: impl Iterator<Item = &'a Self> + Clone,
        problems: &mut Vec<Problem>,
    ) -> Option<Authz> {
        let mut complain = |location: &Location, message: String| {
            problems.push(Problem {
                location: location.clone(),
                message,
            })
        };
        let mut keys = HashMap::default();
        for (location, hash, identity) in parts.clone().flat_map(|part| &part.keys) {
            if keys.insert(*hash, identity.clone()).is_some() {
                complain(location, "this `sha256` is listed twice".into());
            }
        }
        let mut all_settings = parts.clone().filter_map(|part| part.settings.as_ref());
        let Some(settings) = all_settings.next() else {
            let (location, ..) = parts.clone().flat_map(|part| &part.keys).next()?;
            complain(
                location,
                "this domain has keys, but its `authz` has no `descriptors`".into(),
            );
            return None;
        };
        for other in all_settings {
            complain(
                &other.location,
                format!(
                    "this domain's `authz` is set at {}: others may only add keys",
                    settings.location
                ),
            );
        }
        if settings
            .descriptors
            .iter()
            .any(|attributes| uses(attributes, Source::KeyId) && !uses(attributes, Source::Account))
        {
            let mut owners = HashMap::default();
            for (location, _, identity) in parts.clone().flat_map(|part| &part.keys) {
                if owners
                    .insert(identity.key_id(), identity.account())
                    .is_some_and(|other| other != identity.account())
                {
                    complain(location, "another account has a key with this `id`, and they would share a counter: use [account, key_id]".into());
                }
            }
        }
        Some(Authz {
            settings: settings.clone(),
            keys,
            takes_leases: false,
        })
    }
}

fn check_key(
    key: &format::ApiKey,
    line: u32,
    report: &Report,
) -> Option<(Location, [u8; 32], Identity)> {
    let digits = report.need(&key.sha256, "key", "sha256");
    let account = report.need(&key.account, "key", "account");
    let mut hash = [0; 32];
    if hex::decode_to_slice(digits?.trim(), &mut hash).is_err() {
        // It may be the key itself, so it is not quoted.
        let message = "`sha256` must be 64 hex digits: `weir keygen` makes a key and this line";
        return report.none(key.sha256.line, message);
    }
    let id = key
        .id
        .value
        .map_or_else(|| hex::encode(&hash[..6]), String::from);
    let plan = key.plan.value.map(str::as_bytes);
    let identity = Identity::new(account?.as_bytes(), plan, Some(id.as_bytes()));
    Some((report.location(line), hash, identity))
}

fn check_settings(
    written: &format::Authz,
    report: &Report,
    defaults: Defaults,
) -> Option<AuthzSettings> {
    let jwt = written.jwt.value.as_ref().and_then(|jwt| {
        Some(JwtClaims {
            payload_in_metadata: jwt.payload_in_metadata.value.unwrap_or("jwt").into(),
            account: (*report.need(&jwt.account, "jwt block", "account")?).into(),
            plan: jwt.plan.value.map(String::from),
        })
    });
    let trusted_proxies = report.parse_each(&written.trusted_proxies, parse_network);
    let header = written
        .api_keys
        .value
        .as_ref()
        .and_then(|keys| keys.header.value);
    let key_header = header_name(header.unwrap_or("x-api-key"))
        .or_else(|| report.none(written.api_keys.line, "`header` is not a header's name"));
    let check = |entry: &Field<format::Attribute>| match attribute(entry.value.as_ref()?) {
        Ok(attribute) => Some(attribute),
        Err(message) => report.none(entry.line, message),
    };
    let templates = report.need(&written.descriptors, "authz block", "descriptors")?;
    let descriptors = templates
        .0
        .iter()
        .map(|entries| entries.iter().filter_map(check).collect());
    Some(AuthzSettings {
        location: report.location(written.descriptors.line),
        descriptors: descriptors.collect(),
        key_header: key_header?,
        jwt,
        allow_anonymous: written.anonymous.value == Some(format::Anonymous::Allow),
        trusted_proxies,
        may_take_leases: defaults.for_module,
    })
}

fn header_name(text: &str) -> Option<Bytes> {
    http::HeaderName::try_from(text.trim())
        .ok()
        .map(|name| name.as_str().to_owned().into())
}

fn attribute(written: &format::Attribute) -> Result<Attribute, String> {
    let (text, named) = match written {
        format::Attribute::Text(text) => (*text, text.split_once(':')),
        format::Attribute::Map(map) => {
            let only = map.iter().next().filter(|_| map.len() == 1);
            ("", only.map(|(kind, name)| (*kind, *name)))
        }
    };
    match (named, ATTRIBUTES.iter().find(|(name, _)| *name == text)) {
        (Some(("header", name)), _) => Ok(Attribute {
            key: header_name(name).ok_or_else(|| format!("{name:?} is not a header's name"))?,
            source: Source::Header,
        }),
        (Some(("context", name)), _) => Ok(Attribute {
            key: name.trim().to_owned().into(),
            source: Source::Context,
        }),
        (_, Some(&(name, source))) => Ok(Attribute {
            key: name.into(),
            source,
        }),
        _ => {
            let names = ATTRIBUTES.map(|(name, _)| name);
            Err(match nearest(text, names) {
                Some(meant) => format!("unknown entry {text:?}: did you mean `{meant}`?"),
                None => format!(
                    "unknown entry {text:?}: choose from {}, header:NAME, context:NAME",
                    names.join(", ")
                ),
            })
        }
    }
}
