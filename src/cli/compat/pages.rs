//! envoyproxy/ratelimit's read-only pages, each on a port of its own.

use std::fmt::Write;
use std::sync::Arc;

use axum::Router;
use axum::routing::{MethodRouter, get};
use http::StatusCode;

use super::stats::{Stats, dotted_name};
use crate::background;
use crate::limiter::Limiter;
use crate::model::Role;
use crate::rules::{Rule, RuleLimit};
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
            self.page(|pages| pages.stats().render(&pages.prometheus)),
        )
    }

    pub fn debug_router(self) -> Router {
        Router::new()
            .route(
                "/",
                get(async || "/rlconfig: the rules in force\n/stats: the counters\n"),
            )
            .route("/rlconfig", self.clone().page(Self::list_rules))
            .route("/stats", self.page(Self::list_counters))
    }

    fn page(self, make: fn(&Self) -> String) -> MethodRouter {
        get(async move || {
            let page = background::render(move || make(&self)).await;
            page.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
        })
    }

    fn list_counters(&self) -> String {
        let counters = self.stats().counters.into_iter();
        counters
            .map(|(name, value)| format!("{name}: {value}\n"))
            .collect()
    }

    fn list_rules(&self) -> String {
        let mut page = String::new();
        for domain in self.limiter.rules.active().rules.domains() {
            domain.root.walk(&mut |path, node| {
                if let Some(rule) = &node.rule {
                    write_rule(&mut page, &dotted_name(domain, path), rule);
                }
            });
        }
        page
    }
}

fn write_rule(page: &mut String, name: &str, rule: &Rule) {
    let mut write = |unit: &str, amount: u64, role: Role| {
        let (shadow, quota) = (role == Role::Shadow, role == Role::Quota);
        let _ = writeln!(
            page,
            "{name}: unit={unit} requests_per_unit={amount}, shadow_mode: {shadow}, quota_mode: {quota}"
        );
    };
    for RuleLimit { limit, role, .. } in &rule.effect.limits {
        write(
            &limit.window.to_string().to_uppercase(),
            limit.amount,
            *role,
        );
    }
    if rule.effect.unlimited {
        write("UNKNOWN", 0, Role::Enforced);
    }
}
