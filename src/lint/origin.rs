//! Where a filter's inputs come from: the client, or Envoy.

use regex::Regex;

use super::message::Message;
use super::routes::Route;
use super::survey::{Filter, Listener};

/// Filters that may set or demand any header, by logic that cannot be read here.
const OPAQUE: [&str; 9] = [
    ".ExtAuthz",
    ".Lua",
    ".Wasm",
    ".ExternalProcessor",
    ".HeaderMutation",
    ".ApiKeyAuth",
    ".BasicAuth",
    ".OAuth2",
    ".RBAC",
];

/// Where the filter gets a header from.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Origin {
    Client,
    /// Perhaps an earlier filter.
    Unknown,
    /// Envoy, if the client has a credential.
    Verified,
    /// Envoy, for every request that gets this far.
    Required,
}

/// One filter, as one route's requests reach it.
#[derive(Clone, Copy)]
pub struct Position<'a> {
    pub listener: &'a Listener<'a>,
    pub filter: &'a Filter<'a>,
    pub route: &'a Route<'a>,
}

impl Origin {
    pub fn why_forged(header: &str) -> String {
        format!(
            "a client can send any {header:?}: drop it early, and set it in an authentication filter"
        )
    }
}

impl<'a> Position<'a> {
    pub fn earlier_filters(self) -> impl Iterator<Item = &'a Filter<'a>> {
        // Patches say nothing sure of their order.
        let is_earlier = move |filter: &&Filter| {
            self.listener.manager.is_none() || filter.config != self.filter.config
        };
        self.listener.filters.iter().take_while(is_earlier)
    }

    pub fn origin(self, header: &str) -> Origin {
        let is_named = |name: &Message| {
            name.as_text()
                .is_some_and(|name| name.eq_ignore_ascii_case(header))
        };
        let names_it = |holder: Message, field| {
            holder
                .find(field)
                .iter()
                .flat_map(|names| names.items())
                .any(|name| is_named(&name))
        };
        let mut origin = Origin::Client;
        for filter in self.earlier_filters() {
            let config = filter.config;
            if filter.kind.ends_with(".JwtAuthentication") {
                let claims = config.find("claim_to_headers");
                if claims.iter().any(|claims| names_it(*claims, "header_name"))
                    || names_it(config, "forward_payload_header")
                {
                    return if demands_token(config) {
                        Origin::Required
                    } else {
                        Origin::Verified
                    };
                }
            } else if OPAQUE.iter().any(|kind| filter.kind.ends_with(kind)) {
                origin = Origin::Unknown;
            }
        }
        let Some(manager) = self.listener.manager else {
            return origin;
        };
        let mutations = manager.get("early_header_mutation_extensions");
        let is_dropped = mutations.is_some_and(|mutations| {
            names_it(mutations, "remove") || removes_on_match(mutations, header)
        }) || self.route.table.is_some_and(|table| {
            table
                .list("internal_only_headers")
                .any(|name| is_named(&name))
        });
        if is_dropped { Origin::Verified } else { origin }
    }
}

impl Listener<'_> {
    /// Why the client's address cannot be believed, if so.
    pub fn forged_address(&self) -> Option<&'static str> {
        let manager = self.manager?;
        let is_safe = manager.is_set("use_remote_address")
            || manager.number("xff_num_trusted_hops") > Some(0.0)
            || manager.has("original_ip_detection_extensions");
        (!is_safe).then_some("a client can choose this address through X-Forwarded-For: set `use_remote_address: true`")
    }
}

fn removes_on_match(mutations: Message, header: &str) -> bool {
    mutations.find("key_matcher").into_iter().any(|matcher| {
        let pattern = matcher
            .get("safe_regex")
            .and_then(|regex| regex.text("regex"));
        let regex = pattern.and_then(|pattern| Regex::new(&format!("^(?:{pattern})$")).ok());
        regex.is_some_and(|regex| regex.is_match(header))
            || matcher.text("exact") == Some(header)
            || matcher
                .text("prefix")
                .is_some_and(|prefix| header.starts_with(prefix))
    })
}

pub fn demands_token(config: Message) -> bool {
    let is_lenient = ["allow_missing", "allow_missing_or_failed"]
        .iter()
        .any(|name| !config.find(name).is_empty());
    !is_lenient && (config.has("rules") || config.has("requirement_map"))
}
