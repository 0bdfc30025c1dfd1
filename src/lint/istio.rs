//! Istio's `EnvoyFilter` patches that cannot do what they are meant to.

use super::message::Message;
use crate::finding::{Finding, Id};

/// Istio finds the router by its present name, and a filter after it never runs.
pub fn misplaced_filter(patch: Message) -> Option<Finding> {
    let next_to = patch.path(&[
        "match",
        "listener",
        "filter_chain",
        "filter",
        "sub_filter",
        "name",
    ])?;
    let message = match (next_to.as_text()?, patch.get("patch")?.text("operation")?) {
        ("envoy.router", _) => {
            "Istio has no filter of this name, so this adds none: write `envoy.filters.http.router`"
        }
        ("envoy.filters.http.router", "INSERT_AFTER") => {
            "no filter runs after the router: use INSERT_BEFORE"
        }
        _ => return None,
    };
    (!patch.find("rate_limit_service").is_empty())
        .then(|| Id::NeverCalls.error(next_to.location(), message))
}

/// Istio compares these names exactly, and a virtual host's has its port.
pub fn patches_nothing(patch: Message) -> Option<Finding> {
    let host = patch.path(&["match", "route_configuration", "vhost"])?;
    let is_wildcard = |name: &Message| {
        name.as_text()
            .is_some_and(|name| name.contains('*') && !name.contains(':'))
    };
    let name = [host.get("name"), host.path(&["route", "name"])]
        .into_iter()
        .flatten()
        .find(is_wildcard)?;
    let message = "Istio takes no wildcard here, so this patches nothing: leave `name` out, or write it whole, as in `*:80`";
    (!patch.find("rate_limits").is_empty())
        .then(|| Id::IgnoredActions.error(name.location(), message))
}
