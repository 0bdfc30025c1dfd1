//! Inputs that a client can spell in another way, to get a fresh counter or none.

use super::message::Message;
use super::template::{Action, Input};
use super::{CallSite, Sent};
use crate::finding::{Finding, Id};
use crate::rules::Form;

const UNMERGED: &str =
    "`//login` and `/x/../login` get round this limit: set `normalize_path` and `merge_slashes`";

pub fn check(site: &CallSite) -> Vec<Finding> {
    let mut findings = Vec::new();
    for sent in site.limited() {
        for action in &sent.template.actions {
            findings.extend(of_value(site, sent, action));
            findings.extend(
                action
                    .matchers()
                    .filter_map(|(name, matcher)| of_matcher(site, &name, matcher)),
            );
        }
    }
    findings.extend(of_route(site));
    findings
}

impl CallSite<'_> {
    /// A patch cannot show that it does not.
    fn resolves_paths(&self) -> bool {
        let resolves =
            |manager: Message| manager.is_set("normalize_path") && manager.is_set("merge_slashes");
        self.listener.manager.is_none_or(resolves)
    }

    fn strips_ports(&self) -> bool {
        self.listener
            .manager
            .is_none_or(|manager| manager.is_set("strip_any_host_port"))
    }
}

fn of_value(site: &CallSite, sent: &Sent, action: &Action) -> Option<Finding> {
    let (key, location) = (action.key(), action.settings.location());
    let form = sent.domain.forms.of(key.as_bytes());
    let cure = |form: &str| format!("set `normalize: {{{key}: {form}}}` in the rules");
    match &action.input {
        _ if form == Form::Path => None,
        Input::Header(name) if name == ":path" => {
            let message = format!(
                "`:path` includes the query, so `?x=1` gets round this limit: {}",
                cure("path")
            );
            Some(Id::RawPath.error(location, message))
        }
        Input::Path if !site.resolves_paths() => Some(Id::PathSpelling.error(location, UNMERGED)),
        Input::Path => {
            let message = format!(
                "`/LOGIN`, `/login/` and `/login;a` count apart from `/login`: {}",
                cure("path")
            );
            Some(Id::PathSpelling.note(location, message))
        }
        Input::Header(name)
            if name == ":authority" && (form != Form::Case || !site.strips_ports()) =>
        {
            let message = format!(
                "a host with a port, or in upper case, gets round this limit: set `strip_any_host_port: true`, and {}",
                cure("case")
            );
            Some(Id::HostSpelling.error(location, message))
        }
        Input::Address if key == "remote_address" && form != Form::Address => {
            let message = format!(
                "one IPv6 subscriber has endless addresses: {}",
                cure("address")
            );
            Some(Id::AddressSpelling.note(location, message))
        }
        Input::Address
            if key != "remote_address"
                && action
                    .settings
                    .number("v6_prefix_mask_len")
                    .is_none_or(|bits| bits > 64.0) =>
        {
            let message = "one IPv6 subscriber has endless addresses: set `v6_prefix_mask_len: 64`";
            Some(Id::AddressSpelling.note(location, message))
        }
        Input::Metadata | Input::Query(_) if form == Form::None && counts_failures(sent) => {
            let message = format!("`Ann` and `ann` each get their own tries: {}", cure("case"));
            Some(Id::NameSpelling.note(location, message))
        }
        _ => None,
    }
}

fn counts_failures(sent: &Sent) -> bool {
    let limits = sent.rules.iter().flat_map(|rule| &rule.effect.limits);
    limits
        .filter_map(|limit| limit.settlement.as_ref())
        .any(|terms| !terms.reset_on.is_empty())
}

fn of_matcher(site: &CallSite, name: &str, matcher: Message) -> Option<Finding> {
    let text = matcher.get("string_match");
    let is = |kind: &str| {
        matcher.has(&format!("{kind}_match")) || text.is_some_and(|text| text.has(kind))
    };
    let ignores_case = text.is_some_and(|text| text.is_set("ignore_case"));
    let location = matcher.location();
    match name {
        ":path" if is("exact") || is("suffix") => {
            let message = "`:path` includes the query, so `?x=1` gets round this limit: send `request.url_path` with an expr action, and match it in the rules";
            Some(Id::RawPath.error(location, message))
        }
        ":path" if !site.resolves_paths() => Some(Id::PathSpelling.error(location, UNMERGED)),
        ":path" if is("prefix") && !ignores_case => Some(Id::PathSpelling.note(
            location,
            "the path in upper case gets round this limit: set `ignore_case: true`",
        )),
        ":authority" if (is("exact") || is("suffix")) && !(ignores_case && site.strips_ports()) => {
            let message = "a host with a port, or in upper case, gets round this limit: set `strip_any_host_port` and `ignore_case`";
            Some(Id::HostSpelling.error(location, message))
        }
        _ => None,
    }
}

/// Another spelling takes a later route, and that route's limits.
fn of_route(site: &CallSite) -> Option<Finding> {
    let route = site.route.route?;
    let matcher = route.get("match")?;
    let path = ["path", "prefix", "path_separated_prefix"]
        .iter()
        .find_map(|kind| matcher.text(kind))?;
    let has_own_limits = site.limited().next().is_some()
        && site
            .call
            .lists
            .iter()
            .any(|list| route.find("rate_limits").contains(list));
    let is_last = site.route.host?.get("routes")?.0.items().last() == Some(route.0);
    let is_safe = site.resolves_paths() && matcher.flag("case_sensitive") == Some(false);
    let message = "this path in upper case, or after `//`, takes a later route: set `case_sensitive: false`, `normalize_path` and `merge_slashes`";
    (has_own_limits && path != "/" && !is_last && !is_safe)
        .then(|| Id::PathSpelling.note(matcher.location(), message))
}
