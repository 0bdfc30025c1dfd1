//! Settings that Envoy accepts, and that quietly let clients round a limit.

use super::Listener;
use super::actions::{Template, is_set};
use crate::rules::yaml::Node;
use crate::server::HeaderStyle;

type Finding = (u32, String);

/// `limited` are the descriptors that can match a limit, and `rejecting` those that can match a `reject`.
pub fn find(
    listener: &Listener,
    limited: &[&Template],
    rejecting: &[&Template],
    headers: HeaderStyle,
) -> Vec<Finding> {
    let mut findings: Vec<_> = listener
        .filters
        .iter()
        .flat_map(|filter| duplicate_headers(filter, headers))
        .collect();
    for template in &listener.templates {
        if let Some(hits) = template
            .node
            .get("hits_addend")
            .filter(|_| !template.reads_hits())
        {
            let message = "Envoy ignores `hits_addend` here: move these `rate_limits` into RateLimitPerRoute, under `typed_per_filter_config`";
            findings.push((hits.line, message.into()));
        }
    }
    for template in limited {
        let mut siblings = limited
            .iter()
            .filter(|other| std::ptr::eq(other.holder, template.holder));
        let has_fallback = siblings.any(|other| counts_every_address(other));
        for (kind, action) in template.actions() {
            let is_required = header_of(kind, action)
                .is_some_and(|name| rejecting.iter().any(|other| looks_only_at(other, &name)));
            let traps = [
                skippable(kind, action).filter(|_| !has_fallback && !is_required),
                forgeable(kind, action, listener.manager),
                path(kind, action, listener.manager),
            ];
            findings.extend(
                traps
                    .into_iter()
                    .flatten()
                    .map(|message| (action.line, message)),
            );
        }
    }
    findings
}

/// In lower case.
fn header_of(kind: &str, action: &Node) -> Option<String> {
    Some(
        action
            .get("header_name")
            .filter(|_| kind == "request_headers")?
            .text()?
            .to_lowercase(),
    )
}

fn is_address(kind: &str) -> bool {
    matches!(kind, "remote_address" | "masked_remote_address")
}

fn counts_every_address(template: &Template) -> bool {
    let needs_header = |(kind, action): (&str, &Node)| {
        skippable(kind, action).is_some() && !is_set(action, "skip_if_absent")
    };
    template.actions().any(|(kind, _)| is_address(kind)) && !template.actions().any(needs_header)
}

fn looks_only_at(template: &Template, header: &str) -> bool {
    template.actions().all(|(_, action)| {
        let matchers = action.get("headers").map(Node::items);
        matches!(matchers, Some([only]) if only.get("name").and_then(Node::text) == Some(header))
    })
}

fn skippable(kind: &str, action: &Node) -> Option<String> {
    let name = header_of(kind, action).filter(|name| !name.starts_with(':'))?;
    Some(format!(
        "a request without {name:?} skips this limit, and none by `remote_address` takes its place"
    ))
}

fn forgeable(kind: &str, action: &Node, manager: Option<&Node>) -> Option<String> {
    if let Some(name @ ("x-forwarded-for" | "x-real-ip")) = header_of(kind, action).as_deref() {
        return Some(format!(
            "a client can put any address in {name:?}: use the `remote_address` action"
        ));
    }
    let manager = manager.filter(|_| is_address(kind))?;
    let has_hops = manager
        .get("xff_num_trusted_hops")
        .and_then(Node::text)
        .is_some_and(|hops| hops != "0");
    let is_safe = is_set(manager, "use_remote_address")
        || has_hops
        || manager.get("original_ip_detection_extensions").is_some();
    (!is_safe)
        .then(|| "a client can choose this address through X-Forwarded-For: set `use_remote_address: true`".into())
}

fn path(kind: &str, action: &Node, manager: Option<&Node>) -> Option<String> {
    let is_exact = |matcher: &Node| {
        matcher
            .get("exact_match")
            .or_else(|| matcher.get("string_match")?.get("exact"))
            .is_some()
    };
    let matchers = action.get("headers").into_iter().flat_map(Node::items);
    let on_path: Vec<_> = matchers
        .filter(|matcher| matcher.get("name").and_then(Node::text) == Some(":path"))
        .collect();
    let expression = action
        .get("typed_config")
        .and_then(|config| config.get("text")?.text());
    let is_raw = expression.is_some_and(|text| {
        text.trim() == "request.path"
            || text.trim().ends_with(":path']")
            || text.trim().ends_with(":path\"]")
    });
    if is_raw
        || header_of(kind, action).as_deref() == Some(":path")
        || on_path.iter().any(|matcher| is_exact(matcher))
    {
        return Some(
            "`:path` includes the query, so `?x=1` gets round this limit: use an expr action with `request.url_path`"
                .into(),
        );
    }
    let manager = manager
        .filter(|_| !on_path.is_empty() || expression.is_some_and(|text| text.contains("path")))?;
    (!is_set(manager, "normalize_path") || !is_set(manager, "merge_slashes"))
        .then(|| "`//login` and `/x/../login` get round this limit: set `normalize_path` and `merge_slashes`".into())
}

fn duplicate_headers(filter: &Node, style: HeaderStyle) -> Vec<Finding> {
    let is_on = |node: &&Node| node.flag() != Some(false) && style == HeaderStyle::XRatelimit;
    let drafted = filter.get("enable_x_ratelimit_headers").filter(is_on).map(|node| {
        (node.line, "clients get each X-RateLimit header twice: remove this, or run Weir with `--headers none`".into())
    });
    let added = filter
        .get("response_headers_to_add")
        .into_iter()
        .flat_map(Node::items)
        .filter(|added| {
            let name = added
                .get("header")
                .and_then(|header| header.get("key")?.text())
                .unwrap_or_default();
            name.eq_ignore_ascii_case("retry-after")
                && added
                    .get("append_action")
                    .and_then(Node::text)
                    .is_none_or(|action| action.starts_with("APPEND"))
        });
    let added = added.map(|added| {
        (
            added.line,
            "clients get Retry-After twice: remove this, or set `append_action: ADD_IF_ABSENT`"
                .into(),
        )
    });
    added.chain(drafted).collect()
}
