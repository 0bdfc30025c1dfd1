use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::limiter::Limiter;
use crate::model::Outcome;
use crate::telemetry::{Observer, Ranked, RuleMeter};

const RANKED: usize = 20;

/// As this replica has seen them.
#[derive(Serialize, Deserialize)]
pub struct Top {
    pub most_denied: Vec<Ranked>,
    pub most_active: Vec<Ranked>,
    pub unmatched: Vec<Ranked>,
}

impl From<&Observer> for Top {
    fn from(observer: &Observer) -> Self {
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
        }
    }
}

pub(super) async fn top(State(limiter): State<Arc<Limiter>>) -> Json<Top> {
    Json(Top::from(&*limiter.observer))
}

pub(super) async fn status(State(limiter): State<Arc<Limiter>>) -> Json<Value> {
    let active = limiter.rules.active();
    let stores = limiter.counters().backends().into_iter().map(|backend| {
        json!({"name": backend.name, "failure": backend.failure, "replicas": backend.replicas})
    });
    Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "redis": stores.collect::<Vec<_>>(),
        "shadow": limiter.observer.shadow,
        "rules_version": active.rules.version,
        "reload_error": limiter.rules.error().map(|problems| problems.to_string()),
        "rules": active.meters.all().filter(|meter| meter.is_shown()).map(rule).collect::<Vec<_>>(),
        "top": Top::from(&*limiter.observer),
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
