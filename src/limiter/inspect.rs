//! For operators: explain, look up or reset one descriptor.

use serde_json::json;

use super::{Limiter, Refused};
use crate::counters::Inspected;
use crate::model::{Action, Check, Descriptor, whole_seconds};
use crate::rules::{Explanation, LimitSummary, suggest};
use crate::telemetry::trail;

/// Which of a descriptor's limits.
pub enum Resetting {
    /// A quota of a day or longer may be what a customer is billed for.
    AllButQuotas,
    Named(String),
    All,
}

impl Limiter {
    pub fn explain(&self, domain: &str, descriptor: &Descriptor) -> Explanation {
        self.explain_with_checks(domain, descriptor).0
    }

    /// With what is used and left of each limit.
    pub async fn usage(
        &self,
        domain: &str,
        descriptor: &Descriptor,
    ) -> Result<Explanation, Refused> {
        Ok(self.look_up(domain, descriptor).await?.0)
    }

    /// Forgets the usage and any penalty, on every replica.
    pub async fn reset(
        &self,
        domain: &str,
        descriptor: &Descriptor,
        which: Resetting,
    ) -> Result<Explanation, Refused> {
        let (mut explanation, checks) = self.look_up(domain, descriptor).await?;
        if !explanation.matched {
            return Ok(explanation);
        }
        if let Resetting::Named(name) = &which {
            let names: Vec<_> = explanation
                .limits
                .iter()
                .filter_map(|limit| limit.name.as_deref())
                .collect();
            if !names.contains(&&**name) {
                let hint = suggest(name, names);
                return Err(Refused::Invalid(format!(
                    "no limit of this rule has the name {name:?}: {hint}"
                )));
            }
        }
        let is_meant = |(limit, check): &(&mut LimitSummary, Check)| match &which {
            // It is everyone's.
            _ if limit.is_whole_pool => false,
            Resetting::AllButQuotas => !check.limit.is_quota(),
            Resetting::Named(name) => limit.name.as_ref() == Some(name),
            Resetting::All => true,
        };
        let resets = checks.into_iter().map(|check| Check {
            action: Action::Reset,
            ..check
        });
        let (limits, resets): (Vec<_>, Vec<_>) = explanation
            .limits
            .iter_mut()
            .zip(resets)
            .filter(is_meant)
            .unzip();
        let mut counters = Vec::new();
        for ((limit, check), inspected) in limits
            .into_iter()
            .zip(&resets)
            .zip(self.inspect(&resets).await?)
        {
            limit.used_before_reset = limit.used;
            counters.push(trail::Counter::new(&check.limit, limit.used.unwrap_or(0)));
            fill(limit, check, inspected);
        }
        if !counters.is_empty() {
            self.record_reset(domain, descriptor, &explanation.limits, &counters);
        }
        Ok(explanation)
    }

    fn record_reset(
        &self,
        domain: &str,
        asked: &Descriptor,
        limits: &[LimitSummary],
        counters: &[trail::Counter],
    ) {
        let (rules, secret) = (&self.rules.active().rules, self.counters.secret().load());
        let known = rules.domain(domain.as_bytes());
        let found = self.with_commands(|commands| rules.find_overridden(known, asked, commands));
        let descriptor = found.display(asked, &secret);
        tracing::info!(domain, descriptor, "usage reset");
        let Some(audit) = &self.observer.audit else {
            return;
        };
        let before = limits.iter().filter_map(|each| {
            Some(json!({"name": each.name, "limit": each.limit, "used": each.used_before_reset?}))
        });
        let fields = json!({
            "domain": domain,
            "descriptor": descriptor,
            "rule": found.rule.path,
            "before": before.collect::<Vec<_>>(),
            "at": audit.not_before_latest(self.counters.now()),
            "entries": trail::entries(known, &found, asked, &secret),
            "counters": counters,
        });
        audit.write("reset", fields);
    }

    fn explain_with_checks(
        &self,
        domain: &str,
        descriptor: &Descriptor,
    ) -> (Explanation, Vec<Check>) {
        self.with_commands(|commands| {
            self.rules.active().rules.explain_with(
                domain,
                descriptor,
                commands,
                Some(&self.counters.secret().load()),
            )
        })
    }

    async fn look_up(
        &self,
        domain: &str,
        descriptor: &Descriptor,
    ) -> Result<(Explanation, Vec<Check>), Refused> {
        Refused::if_fingerprinted(descriptor)?;
        let (mut explanation, mut checks) = self.explain_with_checks(domain, descriptor);
        for (limit, check) in explanation.limits.iter_mut().zip(&mut checks) {
            if let (Some(pool), Some(weight)) = (&limit.pool, limit.weight) {
                check.limit.amount =
                    self.pools
                        .share_of(pool, check.key, weight, self.counters.now());
                limit.capacity = check.limit.amount;
                limit.limit += &format!(", now {}", limit.capacity);
            }
        }
        for ((limit, check), inspected) in explanation
            .limits
            .iter_mut()
            .zip(&checks)
            .zip(self.inspect(&checks).await?)
        {
            fill(limit, check, inspected);
        }
        Ok((explanation, checks))
    }

    async fn inspect(&self, checks: &[Check]) -> Result<Vec<Inspected>, Refused> {
        self.counters
            .inspect(checks)
            .await
            .ok_or_else(|| Refused::Unavailable("Redis did not answer".into()))
    }
}

fn fill(
    limit: &mut LimitSummary,
    check: &Check,
    Inspected {
        reading,
        used,
        previous,
    }: Inspected,
) {
    limit.used = Some(used);
    limit.remaining = Some(reading.remaining);
    limit.reset_seconds = Some(whole_seconds(reading.reset));
    limit.last_period = check.limit.is_calendar_quota().then_some(previous);
}
