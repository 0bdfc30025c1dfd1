//! The `/metrics` page.

use std::time::Duration;

use metrics::{counter, describe_counter, describe_gauge, describe_histogram};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};

use super::{Meters, RuleMeter};
use crate::model::Outcome;

const SECONDS: [f64; 12] = [0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.25, 1.0];
const SIZES: [f64; 9] = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0];

const DECIDED: [Outcome; 7] = [
    Outcome::Allowed,
    Outcome::Denied,
    Outcome::Shadow,
    Outcome::LocalAllowed,
    Outcome::LocalDenied,
    Outcome::FailedOpen,
    Outcome::FailedClosed,
];

/// Start at zero, so that `increase()` sees the first one.
const EVENTS: [(&str, &str); 6] = [
    ("weir_redis_errors_total", "Failed trips and connection attempts to Redis."),
    ("weir_corrupt_counters_total", "Counters in Redis that were garbage, and were reset."),
    ("weir_evicted_counters_total", "New counters that found the memory store full."),
    ("weir_backlog_dropped_total", "Entries of the outage backlog that may never have reached Redis."),
    ("weir_reloads_total", "Changes to the rules that took effect."),
    ("weir_reload_errors_total", "Changes to the rules that were refused."),
];

pub struct Prometheus {
    handle: PrometheusHandle,
    region: Option<String>,
}

impl Prometheus {
    /// Once in a process, before any metric handle is made.
    pub fn install(region: Option<String>) -> anyhow::Result<Self> {
        let builder =
            builder(&region).set_buckets(&SECONDS)?.set_buckets_for_metric(Matcher::Suffix("_size".into()), &SIZES)?;
        let handle = builder.install_recorder()?;
        for (name, help) in EVENTS {
            describe_counter!(name, help);
            counter!(name).absolute(0);
        }
        describe_histogram!("weir_call_duration_seconds", "From a call's arrival to its decision, without any hold.");
        describe_histogram!("weir_redis_duration_seconds", "The round trip of one batch.");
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
        let page = builder(&self.region).build_recorder();
        metrics::with_local_recorder(&page, publish);
        self.handle.render() + &page.handle().render()
    }

    /// For use within `render`.
    pub fn gauge(name: &'static str, help: &'static str, labels: &[(&'static str, String)], value: f64) {
        describe_gauge!(name, help);
        metrics::gauge!(name, labels).set(value);
    }
}

fn builder(region: &Option<String>) -> PrometheusBuilder {
    region.iter().fold(PrometheusBuilder::new(), |builder, region| builder.add_global_label("region", region))
}

impl Meters {
    /// For use within `Prometheus::render`.
    pub fn publish(&self) {
        describe_counter!("weir_decisions_total", "Descriptors decided, by what their own rule made of them.");
        describe_counter!("weir_unmatched_total", "Descriptors that matched no rule, and so were allowed.");
        describe_counter!("weir_cost_total", "Cost charged.");
        describe_counter!("weir_near_limit_total", "Descriptors allowed with most of their limit used.");
        describe_counter!("weir_new_counters_total", "Counters started. A surge shows churn of keys or addresses.");
        for RuleMeter { domain, rule, counts } in self.all() {
            let unmatched = counts.outcome(Outcome::Unmatched);
            if unmatched > 0 || &**rule == "(unmatched)" {
                counter!("weir_unmatched_total", "domain" => domain.clone()).absolute(unmatched);
            }
            let is_used = DECIDED.iter().any(|outcome| counts.outcome(*outcome) > 0);
            if !is_used && matches!(&**rule, "(unmatched)" | "(override)") {
                continue;
            }
            for outcome in DECIDED {
                counter!("weir_decisions_total", "domain" => domain.clone(), "rule" => rule.clone(), "outcome" => outcome.name())
                    .absolute(counts.outcome(outcome));
            }
            let totals = [
                ("weir_cost_total", counts.cost()),
                ("weir_near_limit_total", counts.near_limit()),
                ("weir_new_counters_total", counts.new_counters()),
            ];
            for (name, total) in totals {
                counter!(name, "domain" => domain.clone(), "rule" => rule.clone()).absolute(total);
            }
        }
    }
}
