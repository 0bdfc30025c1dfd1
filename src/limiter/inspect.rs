//! For operators: explain, look up or reset one descriptor.

use std::time::{Duration, Instant};

use serde_json::json;

use super::Limiter;
use crate::model::{Action, Check, Descriptor, Reading, whole_seconds};
use crate::rules::Explanation;
use crate::store::redis::Wait;

const PATIENCE: Duration = Duration::from_secs(5);

impl Limiter {
    /// With an action, does it to each of the descriptor's counters. `None` if Redis does not answer.
    pub async fn inspect(
        &self,
        domain: &str,
        descriptor: &Descriptor,
        action: Option<Action>,
    ) -> Option<Explanation> {
        let (mut explanation, checks) =
            self.shared.rules.active().rules.explain(domain, descriptor);
        let Some(action) = action else {
            return Some(explanation);
        };
        for (check, limit) in checks.into_iter().zip(&mut explanation.limits) {
            let reading = self.act(Check { action, ..check }).await?;
            (limit.remaining, limit.reset_seconds) =
                (Some(reading.remaining), Some(whole_seconds(reading.reset)));
        }
        if action == Action::Reset && explanation.matched {
            let Explanation {
                domain,
                descriptor,
                rule,
                ..
            } = &explanation;
            tracing::info!(domain, descriptor, "usage reset");
            self.shared.observer.event(
                "reset",
                json!({"domain": domain, "descriptor": descriptor, "rule": rule.as_ref().map(|rule| &rule.path)}),
            );
        }
        Some(explanation)
    }

    async fn act(&self, check: Check) -> Option<Reading> {
        let shared = &self.shared;
        let in_memory = shared.memory.decide(&[check])[0];
        if self.homes.is_empty() {
            return in_memory.ok();
        }
        let home = self.home_of(&check.limit);
        let now = shared.settings.clock.now();
        shared
            .clone()
            .deliver(home.clone(), home.ledger.backlog.take(check.key, now))
            .await;
        let reading = home
            .store
            .decide(&[check], &Wait::until(Instant::now() + PATIENCE))
            .await[0]
            .ok()?;
        shared.allowances.learn(&check, Some(&reading), now);
        if check.action == Action::Reset {
            shared.denials.forget(check.key);
        }
        Some(reading)
    }
}
