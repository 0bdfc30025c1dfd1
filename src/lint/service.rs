//! How Envoy calls Weir, and what it does when that fails.

use std::time::Duration;

use super::message::Message;
use super::survey::Survey;
use crate::finding::{Finding, Id};

/// Below this, Envoy's own work on a burst uses it up.
const SAFE_TIMEOUT: Duration = Duration::from_secs(1);
/// Envoy's default for a circuit breaker, and the most streams that one connection should bring.
const DEFAULT_LIMIT: f64 = 1024.0;

/// One that is not in the files may come from a control plane.
pub fn check_cluster(survey: &Survey, service: Option<Message>) -> Option<Finding> {
    let name = service?.path(&["envoy_grpc", "cluster_name"])?;
    let Some(cluster) = survey.clusters.get(name) else {
        let is_sure = survey.has_all_clusters && survey.patches.is_empty();
        return is_sure.then(|| {
            Id::UnknownCluster.error(
                name.location(),
                "there is no such cluster, so every call fails",
            )
        });
    };
    let has = |name| !cluster.find(name).is_empty();
    if !has("http2_protocol_options") && !has("auto_config") {
        let message =
            "Weir's cluster is not HTTP/2, so every call fails: give it `http2_protocol_options`";
        return Some(Id::Http1Cluster.error(cluster.location(), message));
    }
    let mut thresholds = cluster
        .get("circuit_breakers")
        .into_iter()
        .flat_map(|all| all.list("thresholds"));
    let usual =
        thresholds.find(|limits| limits.choice("priority", &["DEFAULT", "HIGH"]) == "DEFAULT");
    let is_raised = |name| usual.and_then(|limits| limits.number(name)) > Some(DEFAULT_LIMIT);
    let message = "calls fail past 1,024 at once: raise `max_requests` and `max_pending_requests` in this cluster's `circuit_breakers`";
    (!is_raised("max_requests") || !is_raised("max_pending_requests"))
        .then(|| Id::CircuitBreakers.note(cluster.location(), message))
}

pub fn check_rate_limit(config: Message) -> Vec<Finding> {
    let mut findings = Vec::from_iter(short_timeout(config, Duration::from_millis(20)));
    let denies = config.get("failure_mode_deny_percent").map(is_whole);
    if !denies.unwrap_or(config.is_set("failure_mode_deny")) {
        findings.push(fails_open(config, "`failure_mode_deny: true`"));
    }
    findings.extend(not_enforced(config));
    if let Some(kind) = config.text("request_type").filter(|kind| *kind != "both") {
        let message =
            format!("only {kind:?} requests are limited, and Envoy tells them by their address");
        findings.push(Id::NotEnforced.note(config.location(), message));
    }
    findings
}

pub fn check_ext_authz(config: Message) -> Vec<Finding> {
    let service = config.get("grpc_service").unwrap_or(config);
    let mut findings = Vec::from_iter(short_timeout(service, Duration::from_millis(200)));
    if config.is_set("failure_mode_allow") {
        findings.push(fails_open(config, "`failure_mode_allow: false`"));
    }
    findings.extend(not_enforced(config));
    findings
}

fn fails_open(config: Message, cure: &str) -> Finding {
    let message =
        format!("whatever makes a call fail, a burst included, lets its request pass: set {cure}");
    Id::FailsOpen.note(config.location(), message)
}

fn short_timeout(holder: Message, default: Duration) -> Option<Finding> {
    let timeout = holder.duration("timeout").unwrap_or(default);
    let message = format!(
        "Envoy's own work on a burst can use up a timeout of {timeout:?}: set 5s, and send `weir-store-timeout`"
    );
    (!timeout.is_zero() && timeout < SAFE_TIMEOUT)
        .then(|| Id::ShortTimeout.note(holder.get("timeout").unwrap_or(holder).location(), message))
}

fn not_enforced(config: Message) -> Option<Finding> {
    let mut fractions = ["filter_enabled", "filter_enforced"].into_iter();
    fractions.find_map(|name| {
        let fraction = config.get(name).filter(|fraction| !is_whole(*fraction))?;
        let is_off = fraction
            .find("numerator")
            .iter()
            .all(|count| count.as_text() == Some("0"));
        if is_off && name == "filter_enabled" {
            return Some(Id::NotEnforced.error(
                fraction.location(),
                "`filter_enabled` is 0 %, so the filter never calls Weir",
            ));
        }
        let message =
            format!("`{name}` is under 100 %, so the other requests pass whatever the rules say");
        Some(Id::NotEnforced.note(fraction.location(), message))
    })
}

fn is_whole(fraction: Message) -> bool {
    let fraction = fraction.get("default_value").unwrap_or(fraction);
    let whole = match fraction.choice("denominator", &["HUNDRED", "TEN_THOUSAND", "MILLION"]) {
        "HUNDRED" => 1e2,
        "TEN_THOUSAND" => 1e4,
        _ => 1e6,
    };
    fraction.number("numerator") >= Some(whole)
}

pub fn burst_limits(manager: Message) -> Option<Finding> {
    let streams = manager
        .get("http2_protocol_options")
        .and_then(|options| options.number("max_concurrent_streams"));
    let is_bounded = streams.is_some_and(|streams| streams <= DEFAULT_LIMIT)
        && manager
            .number("max_request_headers_kb")
            .is_some_and(|size| size <= 32.0);
    let message = "one connection can bring enough work to time out others' calls: set `max_concurrent_streams: 1024` and `max_request_headers_kb: 32`";
    (!is_bounded).then(|| Id::BurstLimits.note(manager.location(), message))
}

pub fn duplicate_headers(config: Message, weir_sends_them: bool) -> Vec<Finding> {
    let mut findings = Vec::new();
    let field = "enable_x_ratelimit_headers";
    if weir_sends_them && config.choice(field, &["OFF", "DRAFT_VERSION_03"]) != "OFF" {
        let message = "clients get each X-RateLimit header twice: remove this, or run Weir with `--headers none`";
        findings.push(
            Id::DuplicateHeaders.error(config.get(field).unwrap_or(config).location(), message),
        );
    }
    for added in config.list("response_headers_to_add") {
        let name = added
            .get("header")
            .and_then(|header| header.text("key"))
            .unwrap_or_default();
        let actions = [
            "APPEND_IF_EXISTS_OR_ADD",
            "ADD_IF_ABSENT",
            "OVERWRITE_IF_EXISTS_OR_ADD",
            "OVERWRITE_IF_EXISTS",
        ];
        let appends = added.choice("append_action", &actions) == actions[0]
            && added.flag("append") != Some(false);
        if name.eq_ignore_ascii_case("retry-after") && appends {
            let message =
                "clients get Retry-After twice: remove this, or set `append_action: ADD_IF_ABSENT`";
            findings.push(Id::DuplicateHeaders.error(added.location(), message));
        }
    }
    findings
}
