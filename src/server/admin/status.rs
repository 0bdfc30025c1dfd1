use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use crate::limiter::{Limiter, Top};
use crate::telemetry::RuleMeter;

const SHOWN_OVERRIDES: usize = 50;

pub(super) async fn status(State(limiter): State<Arc<Limiter>>) -> Json<Value> {
    let top = limiter.top(&[]).await;
    let (active, (override_count, overrides)) =
        (limiter.rules.active(), limiter.overrides(SHOWN_OVERRIDES));
    let shown = active
        .meters
        .all()
        .filter(|meter| meter.is_shown() || top.rules.contains_key(&meter.name()));
    Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "redis": top.redis,
        "shadow": limiter.observer.shadow,
        "rules_version": active.rules.version,
        "reload_error": limiter.rules.error().map(|problems| problems.to_string()),
        "rules": shown.map(|meter| rule(meter, &top)).collect::<Vec<_>>(),
        "pools": limiter.pools(),
        "overrides": overrides,
        "override_count": override_count,
        "top": top,
    }))
}

fn rule(meter: &RuleMeter, top: &Top) -> Value {
    let ([domain, label], written) = (
        meter.labels(),
        meter.rule.as_ref().filter(|rule| rule.is_written()),
    );
    let [allowed, shadow, denied] = top.rules.get(&meter.name()).copied().unwrap_or_default();
    json!({
        "domain": domain,
        "rule": label,
        "path": written.map(|rule| &rule.path),
        "place": written.map(|rule| rule.location.to_string()),
        "limits": written.map(|rule| rule.describe()),
        "allowed": allowed,
        "shadow": shadow,
        "denied": denied,
    })
}
