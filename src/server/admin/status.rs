use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::counters::BackendStatus;
use crate::limiter::Limiter;
use crate::model::Outcome;
use crate::telemetry::{Ranked, RuleMeter};

const RANKED: usize = 20;

/// As this replica has seen them.
#[derive(Serialize, Deserialize)]
pub struct Top {
    pub most_denied: Vec<Ranked>,
    pub most_active: Vec<Ranked>,
    pub unmatched: Vec<Ranked>,
    pub redis: Vec<BackendStatus>,
}

impl From<&Limiter> for Top {
    fn from(limiter: &Limiter) -> Self {
        let observer = &limiter.observer;
        let [most_denied, most_active, unmatched] = [
            &observer.most_denied,
            &observer.most_active,
            &observer.unmatched,
        ]
        .map(|keys| keys.ranking(RANKED));
        Self {
            most_denied,
            most_active,
            unmatched,
            redis: limiter.counters().backends(),
        }
    }
}

pub(super) async fn top(State(limiter): State<Arc<Limiter>>) -> Json<Top> {
    Json(Top::from(&*limiter))
}

pub(super) async fn status(State(limiter): State<Arc<Limiter>>) -> Json<Value> {
    let active = limiter.rules.active();
    Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "redis": limiter.counters().backends(),
        "shadow": limiter.observer.shadow,
        "rules_version": active.rules.version,
        "reload_error": limiter.rules.error().map(|problems| problems.to_string()),
        "rules": active.meters.all().filter(|meter| meter.is_shown()).map(rule).collect::<Vec<_>>(),
        "top": Top::from(&*limiter),
    }))
}

fn rule(meter: &RuleMeter) -> Value {
    let ([domain, label], written) = (
        meter.labels(),
        meter.rule.as_ref().filter(|rule| rule.is_written()),
    );
    json!({
        "domain": domain,
        "rule": label,
        "path": written.map(|rule| &rule.path),
        "place": written.map(|rule| rule.location.to_string()),
        "limits": written.map(|rule| rule.describe()),
        "allowed": meter.counts.descriptors(&Outcome::PASSING),
        "shadow": meter.counts.descriptors(&[Outcome::Shadow]),
        "denied": meter.counts.descriptors(&Outcome::DENYING),
    })
}
