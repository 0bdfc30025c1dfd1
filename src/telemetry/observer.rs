//! Hears of every decision, and passes it to whatever is switched on.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use foldhash::quality::RandomState;
use opentelemetry::KeyValue;
use serde::Serialize;

use super::{Audit, AuditScope, Details, Label, Meters, TopKeys, Traces};
use crate::model::{Decision, Descriptor, Outcome, Request, Role, Secret, Status};
use crate::rules::{Match, printable};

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

/// One descriptor of a call.
pub struct Observed<'a, 'r> {
    pub descriptor: &'a Descriptor,
    pub found: &'a Match<'r>,
    pub status: &'a Status,
    /// Few calls need it.
    pub secret: &'a ArcSwap<Secret>,
}

#[derive(Serialize)]
struct AuditedDecision<'a> {
    #[serde(flatten)]
    label: Label,
    verdict: &'a str,
    outcome: &'a str,
    mode: &'a str,
    rules_version: &'a str,
    request_id: Option<&'a str>,
}

impl Observed<'_, '_> {
    fn label(&self, request: &Request) -> Label {
        let (rule, descriptor) = (
            self.found.rule.label.to_string(),
            self.found
                .display(self.descriptor, Some(&self.secret.load())),
        );
        Label {
            domain: printable(&request.domain),
            rule,
            descriptor,
        }
    }

    fn is_refused(&self) -> bool {
        self.status.outcome >= Outcome::Shadow
    }
}

impl Observer {
    /// Whether anything will read `Request::origin`.
    pub fn wants_origin(&self) -> bool {
        self.audit.is_some() || self.traces.is_some()
    }

    pub fn record<'a, 'r: 'a>(
        &self,
        meters: &Meters,
        request: &Request,
        decision: &Decision,
        descriptors: impl Iterator<Item = Observed<'a, 'r>>,
    ) {
        for observed in descriptors {
            self.count(meters, &observed);
            self.rank(request, &observed);
            if let Some(audit) = self
                .audit
                .as_ref()
                .filter(|audit| audit.scope == AuditScope::All || observed.is_refused())
            {
                audit.write(
                    "decision",
                    self.audited(request, decision, &observed, &meters.rules_version),
                );
            }
        }
        if let Some(traces) = &self.traces {
            traces.record(request, || span_attributes(request, decision));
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

    fn audited<'a>(
        &self,
        request: &'a Request,
        decision: &Decision,
        observed: &Observed,
        version: &'a str,
    ) -> AuditedDecision<'a> {
        let (outcome, limits) = (observed.status.outcome, &observed.found.rule.effect.limits);
        let only_shadows =
            !limits.is_empty() && limits.iter().all(|limit| limit.role == Role::Shadow);
        let refusal = decision
            .refusal
            .as_ref()
            .filter(|refusal| refusal.shadow == (outcome == Outcome::Shadow));
        AuditedDecision {
            label: observed.label(request),
            verdict: if observed.is_refused() {
                refusal.map_or("over_limit", |refusal| refusal.verdict.name())
            } else {
                "allowed"
            },
            outcome: outcome.name(),
            mode: if self.shadow || only_shadows || outcome == Outcome::Shadow {
                Role::Shadow
            } else {
                Role::Enforced
            }
            .name(),
            rules_version: version,
            request_id: request.id(),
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
