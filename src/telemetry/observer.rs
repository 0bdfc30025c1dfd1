//! Hears of every decision, and passes it to whatever is switched on.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use foldhash::quality::RandomState;
use opentelemetry::KeyValue;
use serde::Serialize;

use super::decided::{Decided, Observed};
use super::{Audit, Details, Meters, TopKeys, Traces};
use crate::model::{Decision, Outcome, Request};
use crate::rules::printable;

const DEFAULT_NEAR_LIMIT: f32 = 0.8;

#[derive(Default)]
pub struct Observer {
    pub audit: Option<Audit>,
    pub traces: Option<Traces>,
    /// The used part of a limit from which a call counts as near it.
    pub near_limit: Option<f32>,
    /// Every rule is in shadow mode.
    pub shadow: bool,
    pub most_active: TopKeys,
    pub most_denied: TopKeys,
    /// By their keys, since the values are only shown as fingerprints.
    pub unmatched: TopKeys,
    pub details: Details,
    pub hasher: RandomState,
}

impl Observer {
    /// Whether anything will read `Request::origin`.
    pub fn wants_origin(&self) -> bool {
        self.audit.is_some() || self.traces.is_some()
    }

    pub fn record(&self, meters: &Meters, call: &Decided) {
        for observed in call.descriptors() {
            self.count(meters, &observed);
            self.rank(call.request, &observed);
        }
        if let Some(audit) = &self.audit {
            audit.write_call(call, self.shadow);
        }
        if let Some(traces) = &self.traces {
            traces.record(call.request, || {
                span_attributes(call.request, call.decision)
            });
        }
    }

    /// For what happens outside a call: a change of rules, or a reset.
    pub fn event(&self, event: &str, fields: impl Serialize) {
        if let Some(audit) = &self.audit {
            audit.write(event, fields);
        }
    }

    fn count(
        &self,
        meters: &Meters,
        &Observed {
            descriptor,
            found,
            status,
            ..
        }: &Observed,
    ) {
        let near = self.near_limit.unwrap_or(DEFAULT_NEAR_LIMIT);
        meters
            .of(found.rule)
            .counts
            .record(status, descriptor.hits, near);
        if found.has_details() {
            self.details.record(found, descriptor, status, near);
        }
    }

    fn rank(&self, request: &Request, observed: &Observed) {
        let mut hasher = self.hasher.build_hasher();
        request.domain.hash(&mut hasher);
        let label = || observed.label(request);
        if observed.status.outcome == Outcome::Unmatched {
            for entry in &observed.descriptor.entries {
                entry.key.hash(&mut hasher);
            }
            for node in &observed.found.path {
                node.selector.hash(&mut hasher);
            }
            return self.unmatched.record(hasher.finish(), label);
        }
        observed
            .found
            .entries(observed.descriptor)
            .hash(&mut hasher);
        self.most_active.record(hasher.finish(), label);
        if observed.is_refused() {
            self.most_denied.record(hasher.finish(), label);
        }
    }

    /// Never returns.
    pub async fn keep_forgetting(self: Arc<Self>) {
        for minute in 1u64.. {
            tokio::time::sleep(Duration::from_secs(60)).await;
            self.most_active.start_period();
            self.most_denied.start_period();
            if minute.is_multiple_of(10) {
                self.unmatched.start_period();
            }
            if minute.is_multiple_of(60) {
                self.details.drop_idle();
            }
        }
    }

    pub async fn flush(&self) {
        if let Some(audit) = &self.audit {
            audit.flush().await;
        }
        if let Some(traces) = &self.traces {
            traces.flush().await;
        }
    }
}

fn span_attributes(request: &Request, decision: &Decision) -> Vec<KeyValue> {
    let mut attributes = vec![
        KeyValue::new("weir.domain", printable(&request.domain)),
        KeyValue::new("weir.descriptors", request.descriptors.len() as i64),
        KeyValue::new(
            "weir.verdict",
            decision
                .denial()
                .map_or("allowed", |refusal| refusal.verdict.name()),
        ),
    ];
    let outcome = decision.statuses.iter().map(|status| status.outcome).max();
    attributes.extend(outcome.map(|outcome| KeyValue::new("weir.outcome", outcome.name())));
    attributes.extend(
        decision
            .refusal
            .as_ref()
            .map(|refusal| KeyValue::new("weir.rule", refusal.rule.clone())),
    );
    attributes
}
