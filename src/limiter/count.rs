//! Gets every check counted: from memory of a denial, from an allowance, by Redis, or by its failure policy.

use std::time::Instant;

use super::Limiter;
use super::plan::Plan;
use crate::model::{
    Action, Charge, Check, FailurePolicy, Few, Millis, Reading, Role, Unanswered, admits,
};
use crate::store::redis::Wait;

#[derive(Clone, Copy, Debug)]
pub(super) enum Count {
    Stored(Reading),
    /// From an eventual limit's allowance.
    Granted {
        reading: Reading,
        is_urgent: bool,
    },
    /// By `on_store_failure: local`.
    Local(Reading),
    FailedOpen,
    FailedClosed,
}

pub(super) type Reply = Result<Count, Unanswered>;

impl Count {
    pub fn reading(&self) -> Option<&Reading> {
        match self {
            Self::Stored(reading) | Self::Granted { reading, .. } | Self::Local(reading) => {
                Some(reading)
            }
            Self::FailedOpen | Self::FailedClosed => None,
        }
    }

    pub fn fits(&self) -> bool {
        self.reading()
            .map_or(matches!(self, Self::FailedOpen), Reading::fits)
    }
}

impl Plan<'_> {
    pub fn is_admitted(&self, counts: &[Count]) -> bool {
        !self.is_rejected()
            && admits(
                self.checks
                    .iter()
                    .zip(counts)
                    .map(|(check, count)| (check.role, count.fits())),
            )
    }
}

impl Limiter {
    pub(super) async fn count(&self, plan: &Plan<'_>, deadline: Instant) -> Few<Count> {
        let (checks, shared) = (&plan.checks[..], &*self.shared);
        if self.homes.is_empty() {
            let answers = shared.memory.decide(checks).into_iter().zip(&plan.policies);
            let mut counts: Few<_> = answers
                .map(|(answer, policy)| answer.map_or(without_store(*policy), Count::Stored))
                .collect();
            self.settle(plan, &mut counts);
            return counts;
        }
        let asked = shared.settings.clock.now();
        if let Some(readings) = shared.denials.recall(checks, asked) {
            return readings.into_iter().map(Count::Stored).collect();
        }

        let wait = Wait::until(deadline);
        let replies: Few<Reply> = match &self.homes[..] {
            [only] if !checks.iter().any(|check| check.limit.eventual) => only
                .store
                .decide(checks, &wait)
                .await
                .into_iter()
                .map(|answer| answer.map(Count::Stored))
                .collect(),
            _ => Box::pin(self.ask_in_pieces(checks, &wait, asked)).await,
        };
        let with_policies = replies.iter().zip(checks).zip(&plan.policies);
        let mut counts: Few<_> = with_policies
            .map(|((reply, check), policy)| {
                reply.unwrap_or_else(|_| self.fall_back(check, *policy))
            })
            .collect();
        let admitted = self.settle(plan, &mut counts);
        if !admitted {
            wait.late_refunds()
                .for_each(|refunds| self.send_when_known(refunds));
        }

        let now = shared.settings.clock.now();
        for ((check, count), reply) in checks.iter().zip(&counts).zip(&replies) {
            self.remember(check, count, reply.err(), admitted, [asked, now]);
        }
        counts
    }

    fn fall_back(&self, check: &Check, policy: FailurePolicy) -> Count {
        let shared = &*self.shared;
        if check.demand().is_none() {
            shared.denials.forget(check.key);
        } else if policy != FailurePolicy::Local {
            return without_store(policy);
        } else if let Some(reading) = shared
            .denials
            .still_exhausted(check, shared.settings.clock.now())
        {
            return Count::Local(reading);
        }
        shared.memory.decide(&[self.local_share(check)])[0].map_or(Count::FailedOpen, Count::Local)
    }

    fn local_share(&self, check: &Check) -> Check {
        let replicas = self.home_of(&check.limit).ledger.replicas();
        Check {
            limit: check.limit.share(replicas, check.demand().unwrap_or(1)),
            role: Role::Enforced,
            ..*check
        }
    }

    /// Returns whether the call is admitted. One that was decided in pieces, by shards, allowances
    /// or policies, is all or nothing too.
    fn settle(&self, plan: &Plan, counts: &mut [Count]) -> bool {
        let admitted = plan.is_admitted(counts);
        if !admitted {
            plan.checks
                .iter()
                .zip(counts)
                .for_each(|(check, count)| self.give_back(check, count));
        }
        admitted
    }

    fn give_back(&self, check: &Check, count: &mut Count) {
        let Some(undo) = count.reading().and_then(|reading| check.undo(reading)) else {
            return;
        };
        let reading = match count {
            Count::Stored(reading) if self.homes.is_empty() => {
                self.shared.memory.decide(&[undo]);
                reading
            }
            Count::Stored(reading) => {
                self.send(self.home_of(&check.limit), vec![undo]);
                reading
            }
            Count::Granted { reading, .. } => {
                self.shared.allowances.give_back(check);
                reading
            }
            Count::Local(reading) => {
                self.shared.memory.decide(&[self.local_share(&undo)]);
                reading
            }
            Count::FailedOpen | Count::FailedClosed => return,
        };
        let remaining = u64::from(reading.remaining) + check.demand().unwrap_or(0);
        (reading.charge, reading.remaining) = (
            Charge::Nothing,
            remaining.min(check.limit.capacity().into()) as u32,
        );
    }

    /// Notes what Redis said, or what it must be told.
    fn remember(
        &self,
        check: &Check,
        count: &Count,
        fault: Option<Unanswered>,
        admitted: bool,
        [asked, now]: [Millis; 2],
    ) {
        let (shared, home) = (&*self.shared, self.home_of(&check.limit));
        match count {
            Count::Stored(reading) => {
                shared.denials.learn(check, reading, admitted, asked, now);
                shared.allowances.learn(check, Some(reading), now);
                if let Action::Release { .. } = check.action {
                    // The slot may have been granted while Redis was away.
                    shared.memory.decide(&[*check]);
                }
            }
            Count::Granted { is_urgent, .. } => {
                let is_owed = is_owed(check, count, admitted);
                if is_owed || *is_urgent {
                    home.ledger.backlog.add(
                        &Check {
                            action: if is_owed { check.action } else { Action::Peek },
                            ..*check
                        },
                        now,
                    );
                }
                if *is_urgent {
                    self.send(home, home.ledger.backlog.take(check.key, now));
                }
            }
            _ if fault == Some(Unanswered::NotRun) && is_owed(check, count, admitted) => {
                home.ledger.backlog.add(check, now);
                shared.allowances.owe(check, now);
            }
            _ => {}
        }
    }
}

fn without_store(policy: FailurePolicy) -> Count {
    if policy == FailurePolicy::Deny {
        Count::FailedClosed
    } else {
        Count::FailedOpen
    }
}

/// Whether Redis, which never saw this check, must be told of it.
fn is_owed(check: &Check, count: &Count, admitted: bool) -> bool {
    match check.action {
        Action::Spend { always, .. } => {
            always
                || count.reading().map_or(admitted && count.fits(), |reading| {
                    reading.charge != Charge::Nothing
                })
        }
        Action::Refund { .. } | Action::Release { .. } | Action::Watch => true,
        Action::Record { .. } | Action::Peek | Action::Reset => false,
    }
}
