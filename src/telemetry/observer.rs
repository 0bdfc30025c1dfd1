//! Hears of every decision, and passes it to whatever is switched on.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use foldhash::quality::RandomState;
use opentelemetry::KeyValue;
use serde::Serialize;

use super::decided::{Decided, Observed};
use super::denials::Cause;
use super::{Audit, Denials, Details, Meters, TopKeys, Traces};
use crate::model::{Outcome, Request, printable};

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
    pub denials: Denials,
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
            let caller = self.rank(call.request, &observed);
            if call.decision.refusal.is_some() {
                self.note_denial(call, &observed, caller);
            }
        }
        if let Some(audit) = &self.audit {
            audit.write_call(call, self.shadow);
        }
        if let Some(traces) = &self.traces {
            traces.record(call.request, || span_attributes(call));
        }
    }

    /// An audit line for what happens outside a call.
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

    /// Returns what stands for the caller, if it had to be worked out.
    fn rank(&self, request: &Request, observed: &Observed) -> Option<u64> {
        let label = || observed.caller(request);
        if observed.status.outcome == Outcome::Unmatched {
            let mut hasher = self.hasher.build_hasher();
            request.domain.hash(&mut hasher);
            for entry in &observed.descriptor.entries {
                entry.key.hash(&mut hasher);
            }
            for node in &observed.found.path {
                node.selector.hash(&mut hasher);
            }
            self.unmatched.record(hasher.finish(), label);
            return None;
        }
        let caller = self.hash_of_caller(request, observed);
        self.most_active.record(caller, label);
        Some(caller)
    }

    fn hash_of_caller(&self, request: &Request, observed: &Observed) -> u64 {
        self.hasher
            .hash_one((&request.domain, observed.found.entries(observed.descriptor)))
    }

    /// A caller may be denied by a limit that does not name it, so every descriptor of the call is noted.
    fn note_denial(&self, call: &Decided, observed: &Observed, caller: Option<u64>) {
        let statuses = &call.decision.statuses;
        let gravest = || {
            (0..statuses.len()).max_by_key(|index| {
                (
                    statuses[*index].outcome,
                    statuses[*index].objection.map(|(_, verdict)| verdict),
                )
            })
        };
        let is_denied = call.decision.denial().is_some();
        let is_direct = observed.status.outcome.denies() || !is_denied && observed.is_refused();
        let cause = if is_direct {
            Some(observed.index)
        } else {
            gravest()
        };
        let Some(objection) = cause.and_then(|index| call.objection(index)) else {
            return;
        };
        // A quota that is over denies nothing while another has room.
        if !is_denied && observed.status.outcome.denies() {
            return;
        }
        let limit = objection
            .part
            .map(|part| (part.name, part.limit.amount, part.limit.window));
        let caller = caller.unwrap_or_else(|| self.hash_of_caller(call.request, observed));
        let hash =
            self.hasher
                .hash_one((caller, limit, objection.verdict as u8, is_denied, is_direct));
        self.denials
            .record(hash, call.clock.at(call.request.received), || {
                let cause = Cause {
                    limit: objection.in_words(),
                    verdict: objection.verdict.name().into(),
                    pool: objection
                        .part
                        .and_then(|part| Some(part.written?.pool()?.name.to_string())),
                    shadow: !is_denied,
                    is_indirect: !is_direct,
                };
                (observed.caller(call.request), cause)
            });
    }

    /// Never returns.
    pub async fn keep_forgetting(self: Arc<Self>) {
        for minute in 1u64.. {
            tokio::time::sleep(Duration::from_secs(60)).await;
            self.most_active.start_period();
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

fn span_attributes(
    &Decided {
        request,
        decision,
        fallback,
        ..
    }: &Decided,
) -> Vec<KeyValue> {
    let denial = decision.denial().or(fallback);
    let mut attributes = vec![
        KeyValue::new("weir.domain", printable(&request.domain)),
        KeyValue::new("weir.descriptors", request.descriptors.len() as i64),
        KeyValue::new(
            "weir.verdict",
            denial.map_or("allowed", |refusal| refusal.verdict.name()),
        ),
    ];
    let outcome = decision.statuses.iter().map(|status| status.outcome).max();
    attributes.extend(outcome.map(|outcome| KeyValue::new("weir.outcome", outcome.name())));
    attributes.extend(
        denial
            .or(decision.refusal.as_ref())
            .map(|refusal| KeyValue::new("weir.rule", refusal.rule.clone())),
    );
    attributes
}
