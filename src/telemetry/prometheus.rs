//! The `/metrics` page.

use std::time::Duration;

use metrics::{counter, describe_counter, describe_gauge, describe_histogram};
use metrics_exporter_prometheus::formatting::sanitize_label_value;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};

use super::totals::{BUCKET_MICROS, CALL_DURATIONS, in_braces};
use super::{Details, Meters};
use crate::model::Outcome;

const SIZES: [f64; 9] = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0];

/// The series of this many rules start at zero. With more, a scrape would be mostly zeros.
const SHOWN_UNUSED: usize = 200;

/// Start at zero, so that `increase()` sees the first one.
const EVENTS: [(&str, &str); 14] = [
    (
        "weir_oversized_calls_total",
        "Calls that were refused for their size.",
    ),
    (
        "weir_shed_calls_total",
        "Calls that were refused for want of memory, or whose body came too slowly.",
    ),
    (
        "weir_evicted_connections_total",
        "Idle connections that were closed to make room for new ones.",
    ),
    (
        "weir_log_dropped_total",
        "Log lines that standard error could not take.",
    ),
    (
        "weir_malformed_calls_total",
        "Calls that got an error, for having no domain or descriptors, not decoding, or coming before the rules.",
    ),
    (
        "weir_audit_dropped_total",
        "Lines that the audit log could not take.",
    ),
    (
        "weir_unauthenticated_total",
        "ext_authz calls refused for a missing or wrong credential.",
    ),
    (
        "weir_redis_errors_total",
        "Failed trips and connection attempts to Redis.",
    ),
    (
        "weir_corrupt_counters_total",
        "Counters in Redis that were garbage, and were reset.",
    ),
    (
        "weir_evicted_counters_total",
        "Keys that were dropped to make room for new ones.",
    ),
    (
        "weir_overflowed_checks_total",
        "Checks that found no room for their key, and were counted on a shared counter.",
    ),
    (
        "weir_backlog_dropped_total",
        "Hits and other changes that may never have reached Redis.",
    ),
    (
        "weir_reloads_total",
        "Changes to the rules that took effect.",
    ),
    (
        "weir_reload_errors_total",
        "Changes to the rules that were refused.",
    ),
];

#[derive(Clone)]
pub struct Prometheus {
    handle: PrometheusHandle,
    region: Option<String>,
}

impl Prometheus {
    /// Once in a process, before any metric handle is made.
    pub fn install(region: Option<String>) -> anyhow::Result<Self> {
        let builder = builder(&region)
            .set_buckets(&BUCKET_MICROS.map(|micros| micros as f64 / 1e6))?
            .set_buckets_for_metric(Matcher::Suffix("_size".into()), &SIZES)?;
        let handle = builder.install_recorder()?;
        for (name, help) in EVENTS {
            describe_counter!(name, help);
            counter!(name).absolute(0);
        }
        describe_histogram!(
            "weir_redis_duration_seconds",
            "The round trip of one batch."
        );
        describe_histogram!("weir_redis_batch_size", "Calls in one batch.");
        Ok(Self { handle, region })
    }

    /// Never returns. Histogram samples pile up until this folds them in.
    pub fn upkeep(&self) -> impl Future<Output = ()> + use<> {
        let handle = self.handle.clone();
        async move {
            loop {
                tokio::time::sleep(Duration::from_millis(250)).await;
                handle.run_upkeep();
            }
        }
    }

    /// Whatever `publish` records is on this page only. The exporter never forgets a series, so
    /// those that come and go with the rules are recorded afresh for each scrape.
    pub fn render(&self, publish: impl FnOnce()) -> String {
        self.handle.render()
            + &self.render_durations("weir_call_duration_seconds", None)
            + &self.render_only(publish)
    }

    /// Those of calls. `label` is `name="value"`.
    pub fn render_durations(&self, name: &str, label: Option<&str>) -> String {
        let labels: Vec<_> = label
            .map(String::from)
            .into_iter()
            .chain(self.labels())
            .collect();
        CALL_DURATIONS.render(name, &labels)
    }

    fn labels(&self) -> Vec<String> {
        let label = |region: &String| format!("region=\"{}\"", sanitize_label_value(region));
        self.region.iter().map(label).collect()
    }

    /// With the process's metrics, but none of Weir's.
    pub fn render_only(&self, publish: impl FnOnce()) -> String {
        let page = builder(&self.region).build_recorder();
        metrics::with_local_recorder(&page, publish);
        page.handle().render() + &process_metrics(&in_braces(&self.labels()))
    }

    /// For use within `render`.
    pub fn gauge(
        name: &'static str,
        help: &'static str,
        labels: &[(&'static str, String)],
        value: f64,
    ) {
        describe_gauge!(name, help);
        metrics::gauge!(name, labels).set(value);
    }
}

fn builder(region: &Option<String>) -> PrometheusBuilder {
    region
        .iter()
        .fold(PrometheusBuilder::new(), |builder, region| {
            builder.add_global_label("region", region)
        })
}

impl Meters {
    /// For use within `Prometheus::render`.
    pub fn publish(&self) {
        describe_counter!(
            "weir_decisions_total",
            "Descriptors decided, by what their own rule made of them."
        );
        describe_counter!(
            "weir_unmatched_total",
            "Descriptors that matched no rule, and so were allowed."
        );
        describe_counter!("weir_cost_total", "Cost charged.");
        describe_counter!(
            "weir_near_limit_total",
            "Descriptors allowed with most of their limit used."
        );
        describe_counter!(
            "weir_new_counters_total",
            "Counters started. A surge shows churn of keys or addresses."
        );
        // Several rules may have one name, so their counts are added up.
        for (index, meter) in self.all().enumerate() {
            let ([domain, rule], counts) = (meter.labels(), &meter.counts);
            let unmatched = counts.descriptors(&[Outcome::Unmatched]);
            if unmatched > 0 || meter.rule.is_some() {
                counter!("weir_unmatched_total", "domain" => domain.clone()).increment(unmatched);
            }
            if !meter.is_shown()
                || index >= SHOWN_UNUSED && counts.descriptors(&Outcome::DECIDED) == 0
            {
                continue;
            }
            for outcome in Outcome::DECIDED {
                let count = counts.descriptors(&[outcome]);
                let labels = [
                    ("domain", domain.clone()),
                    ("rule", rule.clone()),
                    ("outcome", outcome.name().into()),
                ];
                if count > 0 || index < SHOWN_UNUSED {
                    counter!("weir_decisions_total", &labels).increment(count);
                }
            }
            let totals = [
                ("weir_cost_total", counts.cost()),
                ("weir_near_limit_total", counts.near_limit()),
                ("weir_new_counters_total", counts.new_counters()),
            ];
            for (name, total) in totals {
                counter!(name, "domain" => domain.clone(), "rule" => rule.clone()).increment(total);
            }
        }
    }
}

impl Details {
    /// For use within `Prometheus::render`.
    pub fn publish(&self) {
        describe_counter!(
            "weir_detailed_decisions_total",
            "Descriptors decided, by value, where the rules ask for that."
        );
        describe_counter!(
            "weir_detailed_cost_total",
            "Cost charged, by value, where the rules ask for that."
        );
        for detail in self.all() {
            let labels = [
                ("domain", detail.domain.to_string()),
                ("rule", detail.rule.to_string()),
                ("descriptor", detail.joined("=", ",")),
            ];
            counter!("weir_detailed_cost_total", &labels).increment(detail.counts.cost());
            for outcome in Outcome::DECIDED {
                let count = detail.counts.descriptors(&[outcome]);
                if count > 0 || matches!(outcome, Outcome::Allowed | Outcome::Denied) {
                    let labels = [&labels[..], &[("outcome", outcome.name().to_owned())]].concat();
                    counter!("weir_detailed_decisions_total", &labels).increment(count);
                }
            }
        }
    }
}

/// Written by hand, because the exporter's counters are whole numbers and CPU seconds are not.
fn process_metrics(labels: &str) -> String {
    let process = metrics_process::collector::collect();
    let whole = |value: Option<u64>| value.map(|value| value as f64);
    let metrics = [
        (
            "process_cpu_seconds_total",
            "counter",
            "User and system CPU time.",
            process.cpu_seconds_total,
        ),
        (
            "process_resident_memory_bytes",
            "gauge",
            "Resident memory.",
            whole(process.resident_memory_bytes),
        ),
        (
            "process_virtual_memory_bytes",
            "gauge",
            "Virtual memory.",
            whole(process.virtual_memory_bytes),
        ),
        (
            "process_open_fds",
            "gauge",
            "Open file descriptors.",
            whole(process.open_fds),
        ),
        (
            "process_start_time_seconds",
            "gauge",
            "When the process started.",
            whole(process.start_time_seconds),
        ),
    ];
    let line = |(name, kind, help, value): (_, _, _, Option<f64>)| {
        Some(format!(
            "# HELP {name} {help}\n# TYPE {name} {kind}\n{name}{labels} {}\n",
            value?
        ))
    };
    metrics.into_iter().filter_map(line).collect()
}
