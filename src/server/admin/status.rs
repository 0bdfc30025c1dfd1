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
    Json(Top::from(&*limiter.shared.observer))
}

pub(super) async fn status(State(limiter): State<Arc<Limiter>>) -> Json<Value> {
    let (shared, active) = (&limiter.shared, limiter.shared.rules.active());
    let stores = limiter.homes().map(|home| {
        let (redis, replicas) = (home.store.redis(), home.ledger.replicas());
        json!({"name": redis.settings.url.to_string(), "failure": redis.health.failure(), "replicas": replicas})
    });
    Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "redis": stores.collect::<Vec<_>>(),
        "shadow": shared.observer.shadow,
        "rules_version": active.rules.version,
        "reload_error": shared.rules.error().map(|problems| problems.to_string()),
        "rules": active.meters.all().filter(|meter| meter.is_shown()).map(rule).collect::<Vec<_>>(),
        "top": Top::from(&*shared.observer),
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
