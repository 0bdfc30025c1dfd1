//! Gets every check counted: from memory of a denial, by the store, or by its failure policy.

use std::sync::atomic::Ordering;
use std::time::Instant;

use super::Limiter;
use super::plan::Plan;
use crate::model::{Action, Answer, Charge, Check, FailurePolicy, Few, Reading, Role, Unanswered, admits};
use crate::store::Store;

#[derive(Clone, Copy, Debug)]
pub(super) enum Count {
    Stored(Reading),
    Local(Reading),
    FailedOpen,
    FailedClosed,
}

impl Count {
    pub fn reading(&self) -> Option<&Reading> {
        match self {
            Self::Stored(reading) | Self::Local(reading) => Some(reading),
            Self::FailedOpen | Self::FailedClosed => None,
        }
    }

    pub fn fits(&self) -> bool {
        self.reading().map_or(matches!(self, Self::FailedOpen), Reading::fits)
    }
}

impl Plan<'_> {
    pub fn is_admitted(&self, counts: &[Count]) -> bool {
        !self.is_rejected() && admits(self.checks.iter().zip(counts).map(|(check, count)| (check.role, count.fits())))
    }
}

impl Limiter {
    pub(super) async fn count(&self, plan: &Plan<'_>, deadline: Instant) -> Few<Count> {
        let (checks, shared) = (&plan.checks[..], &*self.shared);
        if let Store::Memory(memory) = &self.store {
            let answers = memory.decide(checks).into_iter().zip(&plan.policies);
            return answers.map(|(answer, policy)| answer.map_or(without_store(*policy), Count::Stored)).collect();
        }
        let asked = shared.settings.clock.now();
        if let Some(readings) = shared.denials.recall(checks, asked) {
            return readings.into_iter().map(Count::Stored).collect();
        }

        let answers = self.store.decide(checks, deadline).await;
        let count = |((answer, check), policy): ((&Answer, _), &FailurePolicy)| match answer {
            Ok(reading) => Count::Stored(*reading),
            Err(_) => self.fall_back(check, *policy),
        };
        let mut counts: Few<_> = answers.iter().zip(checks).zip(&plan.policies).map(count).collect();
        let admitted = plan.is_admitted(&counts);
        if !admitted {
            self.give_back(checks, &mut counts);
        }

        let now = shared.settings.clock.now();
        for ((check, count), answer) in checks.iter().zip(&counts).zip(&answers) {
            match (count, answer) {
                (Count::Stored(reading), _) => shared.denials.learn(check, reading, admitted, asked, now),
                (_, Err(Unanswered::NotRun)) if is_owed(check, count, admitted) => shared.backlog.add(*check, now),
                _ => {}
            }
        }
        counts
    }

    fn fall_back(&self, check: &Check, policy: FailurePolicy) -> Count {
        let shared = &*self.shared;
        if check.demand().is_none() {
            shared.denials.forget(check.key);
        } else if policy != FailurePolicy::Local {
            return without_store(policy);
        } else if let Some(reading) = shared.denials.still_exhausted(check, shared.settings.clock.now()) {
            return Count::Local(reading);
        }
        match shared.memory.decide(&[self.local_share(check)])[0] {
            Ok(reading) => Count::Local(reading),
            Err(_) => Count::FailedOpen,
        }
    }

    fn local_share(&self, check: &Check) -> Check {
        let limit = check.limit.share(self.shared.replicas.load(Ordering::Relaxed), check.demand().unwrap_or(1));
        Check { limit, role: Role::Enforced, ..*check }
    }

    /// A call that was decided in pieces, by shards or by policy, is all or nothing too.
    fn give_back(&self, checks: &[Check], counts: &mut [Count]) {
        let mut refunds = Vec::new();
        for (check, count) in checks.iter().zip(counts) {
            let is_local = matches!(count, Count::Local(_));
            let (Count::Stored(reading) | Count::Local(reading)) = count else { continue };
            let Some(undo) = check.undo(reading) else { continue };
            if is_local {
                self.shared.memory.decide(&[self.local_share(&undo)]);
            } else {
                refunds.push(undo);
            }
            let remaining = u64::from(reading.remaining) + check.demand().unwrap_or(0);
            *reading = Reading {
                charge: Charge::Nothing,
                remaining: remaining.min(check.limit.capacity().into()) as u32,
                ..*reading
            };
        }
        if !refunds.is_empty() {
            tokio::spawn(self.shared.clone().deliver(self.store.clone(), refunds));
        }
    }
}

fn without_store(policy: FailurePolicy) -> Count {
    if policy == FailurePolicy::Deny { Count::FailedClosed } else { Count::FailedOpen }
}

/// Whether Redis, which never saw this check, must be told of it.
fn is_owed(check: &Check, count: &Count, admitted: bool) -> bool {
    match check.action {
        Action::Spend { always, .. } => {
            always || count.reading().map_or(admitted && count.fits(), |reading| reading.charge != Charge::Nothing)
        }
        Action::Refund { .. } | Action::Release { .. } => true,
        _ => false,
    }
}
