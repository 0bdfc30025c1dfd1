//! For operators: explain, look up or reset one descriptor.

use serde_json::json;

use super::Limiter;
use crate::model::{Action, Check, Descriptor, whole_seconds};
use crate::rules::Explanation;
use crate::telemetry::trail;

impl Limiter {
    pub fn explain(&self, domain: &str, descriptor: &Descriptor) -> Explanation {
        self.explain_with_checks(domain, descriptor).0
    }

    /// With what is left of each limit. `None` if Redis does not answer.
    pub async fn usage(&self, domain: &str, descriptor: &Descriptor) -> Option<Explanation> {
        self.inspect(domain, descriptor, Action::PEEK).await
    }

    /// Forgets the usage and any penalty, on every replica. `None` if Redis does not answer.
    pub async fn reset(&self, domain: &str, asked: &Descriptor) -> Option<Explanation> {
        let explanation = self.inspect(domain, asked, Action::Reset).await?;
        if explanation.matched {
            let Explanation {
                domain,
                descriptor,
                rule,
                ..
            } = &explanation;
            let rule = rule.as_ref().map(|rule| &rule.path);
            tracing::info!(domain, descriptor, "usage reset");
            if let Some(audit) = &self.observer.audit {
                let (rules, secret) = (&self.rules.active().rules, self.counters.secret().load());
                let known = rules.domain(domain.as_bytes());
                let found = rules.find(known, asked);
                let fields = json!({
                    "domain": domain,
                    "descriptor": descriptor,
                    "rule": rule,
                    "at": audit.not_before_latest(self.counters.now()),
                    "entries": trail::entries(known, &found, asked, &secret),
                });
                audit.write("reset", fields);
            }
        }
        Some(explanation)
    }

    fn explain_with_checks(
        &self,
        domain: &str,
        descriptor: &Descriptor,
    ) -> (Explanation, Vec<Check>) {
        let secret = self.counters.secret().load();
        self.rules
            .active()
            .rules
            .explain(domain, descriptor, Some(&secret))
    }

    async fn inspect(
        &self,
        domain: &str,
        descriptor: &Descriptor,
        action: Action,
    ) -> Option<Explanation> {
        let (mut explanation, checks) = self.explain_with_checks(domain, descriptor);
        let checks: Vec<_> = checks
            .into_iter()
            .map(|check| Check { action, ..check })
            .collect();
        let readings = self.counters.inspect(&checks).await?;
        for (limit, reading) in explanation.limits.iter_mut().zip(readings) {
            limit.remaining = Some(reading.remaining);
            limit.reset_seconds = Some(whole_seconds(reading.reset));
        }
        Some(explanation)
    }
}
