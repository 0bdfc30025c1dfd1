//! envoyproxy/ratelimit's read-only pages, each on a port of its own.

use std::fmt::Write;
use std::sync::Arc;

use axum::Router;
use axum::routing::get;

use super::stats::Stats;
use crate::limiter::Limiter;
use crate::model::Role;
use crate::rules::Level;
use crate::telemetry::Prometheus;

#[derive(Clone)]
pub struct StatsPages {
    pub limiter: Arc<Limiter>,
    pub prometheus: Prometheus,
}

impl StatsPages {
    pub fn stats(&self) -> Stats {
        let active = self.limiter.rules.active();
        Stats::new(
            &active.rules,
            &active.meters,
            &self.limiter.observer.details,
        )
    }

    pub fn metrics_router(self, path: &str) -> Router {
        Router::new().route(
            path,
            get(async move || self.stats().render(&self.prometheus)),
        )
    }

    pub fn debug_router(self) -> Router {
        let limiter = self.limiter.clone();
        let rules = async move || {
            let mut page = String::new();
            for domain in limiter.rules.active().rules.domains() {
                dump(&mut page, &domain.name, &domain.root);
            }
            page
        };
        let stats = async move || {
            self.stats()
                .counters
                .iter()
                .map(|(name, value)| format!("{name}: {value}\n"))
                .collect::<String>()
        };
        Router::new()
            .route(
                "/",
                get(async || "/rlconfig: the rules in force\n/stats: the counters\n"),
            )
            .route("/rlconfig", get(rules))
            .route("/stats", get(stats))
    }
}

fn dump(page: &mut String, parent: &str, level: &Level) {
    for node in &level.nodes {
        let name = node.dotted_name(parent);
        for rule in node.rule.iter().flat_map(|rule| &rule.effect.limits) {
            let (unit, amount) = (
                rule.limit.window.to_string().to_uppercase(),
                rule.limit.amount,
            );
            let (shadow, quota) = (rule.role == Role::Shadow, rule.role == Role::Quota);
            let _ = writeln!(
                page,
                "{name}: unit={unit} requests_per_unit={amount}, shadow_mode: {shadow}, quota_mode: {quota}"
            );
        }
        if node.rule.as_ref().is_some_and(|rule| rule.effect.unlimited) {
            let _ = writeln!(
                page,
                "{name}: unit=UNKNOWN requests_per_unit=0, shadow_mode: false, quota_mode: false"
            );
        }
        if let Some(children) = &node.children {
            dump(page, &name, children);
        }
    }
}
