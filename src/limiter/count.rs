//! Gets every check counted: from memory of a denial, from an allowance, by Redis, or by its failure policy.

use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::join_all;

use super::allowances::{Grant, Terms};
use super::plan::Plan;
use super::{Home, Limiter};
use crate::model::{Action, Answer, Charge, Check, FailurePolicy, Few, Millis, Reading, Role, Unanswered, admits};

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

type Reply = Result<Count, Unanswered>;

impl Count {
    pub fn reading(&self) -> Option<&Reading> {
        match self {
            Self::Stored(reading) | Self::Granted { reading, .. } | Self::Local(reading) => Some(reading),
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
        if self.homes.is_empty() {
            let answers = shared.memory.decide(checks).into_iter().zip(&plan.policies);
            return answers.map(|(answer, policy)| answer.map_or(without_store(*policy), Count::Stored)).collect();
        }
        let asked = shared.settings.clock.now();
        if let Some(readings) = shared.denials.recall(checks, asked) {
            return readings.into_iter().map(Count::Stored).collect();
        }

        let replies: Few<Reply> = match &self.homes[..] {
            [only] if !checks.iter().any(|check| check.limit.eventual) => {
                only.store.decide(checks, deadline).await.into_iter().map(|answer| answer.map(Count::Stored)).collect()
            }
            _ => Box::pin(self.ask_in_pieces(checks, deadline, asked)).await,
        };
        let with_policies = replies.iter().zip(checks).zip(&plan.policies);
        let mut counts: Few<_> = with_policies
            .map(|((reply, check), policy)| reply.unwrap_or_else(|_| self.fall_back(check, *policy)))
            .collect();
        let admitted = plan.is_admitted(&counts);
        if !admitted {
            checks.iter().zip(&mut counts).for_each(|(check, count)| self.give_back(check, count));
        }

        let now = shared.settings.clock.now();
        for ((check, count), reply) in checks.iter().zip(&counts).zip(&replies) {
            self.remember(check, count, reply.err(), admitted, [asked, now]);
        }
        counts
    }

    /// Allowances answer what they can, and each Redis is asked for the rest of its own.
    async fn ask_in_pieces(&self, checks: &[Check], deadline: Instant, now: Millis) -> Few<Reply> {
        let granted = |check| {
            self.grant(check, deadline, now).map(|Grant { reading, is_urgent }| Count::Granted { reading, is_urgent })
        };
        let mut replies: Few<Reply> = checks.iter().map(|check| granted(check).ok_or(Unanswered::NotRun)).collect();
        let mut pieces = vec![Vec::new(); self.homes.len()];
        for index in (0..checks.len()).filter(|index| replies[*index].is_err()) {
            pieces[self.home_of(&checks[index].limit)].push(index);
        }
        let asking = self.homes.iter().zip(&pieces).filter(|(_, piece)| !piece.is_empty());
        let answers =
            join_all(asking.map(|(home, piece)| {
                self.ask(home, piece.iter().map(|index| checks[*index]).collect(), deadline, now)
            }));
        for (index, answer) in pieces.iter().flatten().zip(answers.await.into_iter().flatten()) {
            replies[*index] = answer.map(Count::Stored);
        }
        replies
    }

    /// In a partition, or with Redis falling behind, an eventual limit is treated like any other.
    fn grant(&self, check: &Check, deadline: Instant, now: Millis) -> Option<Grant> {
        let Home { ledger, store } = &self.homes[self.home_of(&check.limit)];
        if !check.limit.eventual || store.redis().health.is_down() || ledger.backlog.is_half_full() {
            return None;
        }
        let round_trip = ledger.round_trip();
        let missed_round_trip =
            (Instant::now() + round_trip * 3 / 2 > deadline).then_some(round_trip.as_millis() as Millis);
        self.shared.allowances.spend(check, Terms { replicas: ledger.replicas(), missed_round_trip, now })
    }

    async fn ask(&self, home: &Home, mut piece: Vec<Check>, deadline: Instant, now: Millis) -> Few<Answer> {
        // A quota in another piece may let the call pass.
        piece.iter_mut().filter(|check| check.role == Role::Quota).for_each(|check| check.role = Role::Shadow);
        // This replica's own hits go first down the same lanes, or Redis would give their places away.
        let debts = piece
            .iter()
            .filter(|check| check.limit.eventual)
            .flat_map(|check| home.ledger.backlog.take(check.key, now));
        let mut paying = Box::pin(self.shared.clone().deliver(home.clone(), debts.collect()));
        if (&mut paying).now_or_never().is_none() {
            self.errands.spawn(paying);
        }
        home.store.decide(&piece, deadline).await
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
        shared.memory.decide(&[self.local_share(check)])[0].map_or(Count::FailedOpen, Count::Local)
    }

    fn local_share(&self, check: &Check) -> Check {
        let replicas = self.homes[self.home_of(&check.limit)].ledger.replicas();
        Check { limit: check.limit.share(replicas, check.demand().unwrap_or(1)), role: Role::Enforced, ..*check }
    }

    /// A call that was decided in pieces, by shards, allowances or policies, is all or nothing too.
    fn give_back(&self, check: &Check, count: &mut Count) {
        let Some(undo) = count.reading().and_then(|reading| check.undo(reading)) else { return };
        let reading = match count {
            Count::Stored(reading) => {
                self.send(&self.homes[self.home_of(&check.limit)], vec![undo]);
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
        (reading.charge, reading.remaining) = (Charge::Nothing, remaining.min(check.limit.capacity().into()) as u32);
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
        let (shared, home) = (&*self.shared, &self.homes[self.home_of(&check.limit)]);
        match count {
            Count::Stored(reading) => {
                shared.denials.learn(check, reading, admitted, asked, now);
                shared.allowances.learn(check, Some(reading), now);
            }
            Count::Granted { is_urgent, .. } => {
                let is_owed = is_owed(check, count, admitted);
                if is_owed || *is_urgent {
                    home.ledger
                        .backlog
                        .add(&Check { action: if is_owed { check.action } else { Action::Peek }, ..*check }, now);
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
    if policy == FailurePolicy::Deny { Count::FailedClosed } else { Count::FailedOpen }
}

/// Whether Redis, which never saw this check, must be told of it.
fn is_owed(check: &Check, count: &Count, admitted: bool) -> bool {
    match check.action {
        Action::Spend { always, .. } => {
            always || count.reading().map_or(admitted && count.fits(), |reading| reading.charge != Charge::Nothing)
        }
        Action::Refund { .. } | Action::Release { .. } | Action::Watch => true,
        Action::Record { .. } | Action::Peek | Action::Reset => false,
    }
}
