//! Weir's counts under envoyproxy/ratelimit's names, so that its dashboards keep working. They are
//! worked out at export, and cost a call nothing.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::LazyLock;

use metrics::counter;
use regex_automata::meta::Regex;

use crate::model::{Outcome, printable};
use crate::rules::{Domain, Node, Rules, Selector};
use crate::telemetry::totals::{CALL_DURATIONS, MALFORMED_CALLS, RELOAD_ERRORS, RELOADS};
use crate::telemetry::{Counts, Details, Meters, Prometheus};

const RULE_STATS: &str = "ratelimit.service.rate_limit";
pub(super) const METHOD_STATS: &str = "ratelimit_server.ShouldRateLimit";

/// Totals, by their dotted names.
pub struct Stats {
    pub counters: BTreeMap<String, u64>,
    pub calls: u64,
    pub seconds: f64,
}

impl Stats {
    pub fn new(rules: &Rules, meters: &Meters, details: &Details) -> Self {
        let (calls, seconds) = (CALL_DURATIONS.count(), CALL_DURATIONS.seconds());
        let counters = [
            (
                format!("{METHOD_STATS}.total_requests"),
                calls + MALFORMED_CALLS.get(),
            ),
            (
                "ratelimit.service.config_load_success".into(),
                RELOADS.get() + u64::from(rules.written().next().is_some()),
            ),
            (
                "ratelimit.service.config_load_error".into(),
                RELOAD_ERRORS.get(),
            ),
            (
                "ratelimit.service.call.should_rate_limit.service_error".into(),
                MALFORMED_CALLS.get(),
            ),
            (
                "ratelimit.service.call.should_rate_limit.redis_error".into(),
                meters
                    .all()
                    .map(|meter| meter.counts.descriptors(&Outcome::WITHOUT_STORE))
                    .sum(),
            ),
        ];
        let mut stats = Self {
            counters: counters.into(),
            calls,
            seconds,
        };
        for domain in rules.domains() {
            stats.add_domain(domain, meters);
        }
        for detail in details.all() {
            stats.add_rule(
                &format!("{}.{}", detail.domain, detail.joined("_", ".")),
                &detail.counts,
            );
        }
        stats
    }

    /// Rules with series for their values are counted there alone.
    fn add_domain(&mut self, domain: &Domain, meters: &Meters) {
        domain.root.walk(&mut |path, node| {
            let Some(rule) = &node.rule else { return };
            let has_details =
                rule.effect.detailed_metric || path.iter().any(|node| node.value_to_metric);
            let meter = meters.of(rule);
            if !has_details && !rule.effect.limits.is_empty() && meter.rule.is_some() {
                self.add_rule(&dotted_name(domain, path), &meter.counts);
            }
        });
    }

    fn add_rule(&mut self, name: &str, counts: &Counts) {
        let (within, shadow) = (
            counts.hits(&Outcome::PASSING),
            counts.hits(&[Outcome::Shadow]),
        );
        let over = counts.hits(&Outcome::DENYING) + shadow;
        let stats = [
            ("total_hits", within + over),
            ("within_limit", within),
            ("over_limit", over),
            ("near_limit", counts.near_limit()),
            ("shadow_mode", shadow),
        ];
        let name = sanitise(name);
        for (stat, value) in stats {
            *self
                .counters
                .entry(format!("{RULE_STATS}.{name}.{stat}"))
                .or_default() += value;
        }
    }

    /// As that project's default mapping turns them into Prometheus metrics.
    pub fn render(&self, prometheus: &Prometheus) -> String {
        let durations = prometheus.render_durations(
            "ratelimit_service_response_time_seconds",
            Some(r#"grpc_method="ShouldRateLimit""#),
        );
        prometheus.render_only(|| {
            for (name, value) in &self.counters {
                publish(name, *value);
            }
        }) + &durations
    }
}

fn publish(name: &str, value: u64) {
    let parts: Vec<_> = name.split('.').collect();
    let (name, labels) = match parts[..] {
        [_, _, "rate_limit", ref path @ .., stat] => (
            format!("rate_limit_{stat}"),
            ["domain", "key1", "key2"]
                .into_iter()
                .zip(path.iter().copied())
                .collect(),
        ),
        [_, _, "call", _, kind] => ("should_rate_limit_error".into(), vec![("err_type", kind)]),
        ["ratelimit_server", method, stat] => (stat.into(), vec![("grpc_method", method)]),
        _ => (parts[parts.len() - 1].into(), Vec::new()),
    };
    let labels: Vec<_> = labels
        .into_iter()
        .map(|(label, value)| (label, value.to_owned()))
        .collect();
    counter!(format!("ratelimit_service_{name}"), &labels).increment(value);
}

/// `:` and `|` would break a statsd line, and the dots of an IPv4 address would add levels.
fn sanitise(name: &str) -> String {
    static ADDRESS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[0-9]{1,3}(\.[0-9]{1,3}){3}").expect("a valid regex"));
    let mut name = name
        .split('.')
        .map(|part| printable(part.as_bytes()))
        .collect::<Vec<_>>()
        .join(".")
        .replace([':', '|'], "_");
    for range in ADDRESS.find_iter(&name.clone()).map(|found| found.range()) {
        if name[range.clone()].parse::<Ipv4Addr>().is_ok() {
            name.replace_range(range.clone(), &name[range].replace('.', "_"));
        }
    }
    name
}

/// As envoyproxy/ratelimit names a rule.
pub fn dotted_name(domain: &Domain, path: &[&Node]) -> String {
    let step = |node: &&Node| match &node.selector {
        Selector::Exact(value) | Selector::Glob(value) => format!(".{}_{value}", node.key),
        other => format!(".{}{other}", node.key),
    };
    format!(
        "{}{}",
        domain.name,
        String::from_iter(path.iter().map(step))
    )
}
