//! One call on Redis. Each check is answered from a recent reading, by Redis, or by this replica.
//! A call that is split between those, or between servers, is still all or nothing.

mod exchange;
mod finish;
mod locally;
mod rounds;

use std::sync::Arc;

use tokio::time::{Instant, sleep_until};

use self::exchange::Exchange;
use super::Call;
use super::entry::{Advice, Debt, Mode, Now};
use super::on_redis::{KeyAt, RedisCounters};
use super::redis::{Outlook, RedisClient};
use crate::model::{Action, Check, Count, FailurePolicy, Few, Millis, Reading, Role, admits};

/// One check on its way to a count.
struct Part<'a> {
    check: &'a Check,
    policy: FailurePolicy,
    location: KeyAt,
    outlook: Outlook,
    now: Now,
    advice: Advice,
    step: Step,
    count: Count,
}

#[derive(Clone, Copy)]
enum Step {
    /// It belongs to the second round.
    Later,
    Undecided,
    /// For a new share of the limit.
    Waiting,
    /// It has charged nothing, and owes nothing.
    Done,
    ByRedis,
    ByEntry {
        debt: Debt,
        reading: Reading,
    },
    ByOverflow {
        replicas: u32,
    },
}

/// One call on its way to its counts.
struct Progress<'a> {
    counters: &'a Arc<RedisCounters>,
    domain: &'a [u8],
    deadline: Instant,
    asked_at: Millis,
    parts: Few<Part<'a>>,
    /// Each Redis can decide any keys together.
    is_atomic: bool,
    is_denied: bool,
    /// Those that were sent, and not answered in time.
    late: Vec<Exchange>,
}

impl RedisCounters {
    pub async fn decide(self: &Arc<Self>, call: Call<'_>, deadline: Instant) -> Few<Count> {
        let mut progress = Progress::new(self, call, deadline);
        if let Some(counts) = progress.recall_denial() {
            return counts;
        }
        let has_second_round = progress.hold_back_bystanders();
        progress.decide_round().await;
        if has_second_round {
            progress.begin_second_round();
            Box::pin(progress.decide_round()).await;
        }
        progress.finish()
    }
}

impl<'a> Progress<'a> {
    fn new(counters: &'a Arc<RedisCounters>, call: Call<'a>, deadline: Instant) -> Self {
        let replica = &counters.replica;
        let started = Instant::now();
        let asked_at = replica.settings.clock.at(started.into_std());
        let mut parts = Few::<Part>::with_capacity(call.checks.len());
        let is_atomic = counters.clients.iter().all(RedisClient::is_atomic);
        for (check, policy) in call.checks.iter().zip(call.policies) {
            if let Action::Release { lease } = check.action {
                replica.note_returned_lease(lease, &check.limit, asked_at);
                replica.overflow.release(check);
            }
            let location = replica.locate(check.key, &check.limit);
            let (outlook, server) = match parts.last() {
                // An atomic Redis has one server.
                Some(last) if is_atomic && last.location.backend == location.backend => {
                    (last.outlook, last.now.server)
                }
                _ => counters.clients[location.backend].outlook(check.key, started, deadline),
            };
            let now = Now {
                local: asked_at,
                server,
            };
            let replicas = || replica.replicas_of(location, call.domain);
            let advice = counters
                .view(check.key, |entry| entry.advise(check, replicas, now))
                .unwrap_or_default();
            let (step, count) = (Step::Undecided, Count::FailedOpen);
            parts.push(Part {
                check,
                policy: *policy,
                location,
                outlook,
                now,
                advice,
                step,
                count,
            });
        }
        Self {
            counters,
            domain: call.domain,
            deadline,
            asked_at,
            parts,
            is_atomic,
            is_denied: call.is_denied,
            late: Vec::new(),
        }
    }

    /// Every check must be known, since an unknown one might have the longer wait.
    fn recall_denial(&self) -> Option<Few<Count>> {
        let recalled = self
            .parts
            .iter()
            .map(|part| part.advice.recent.map(Count::Stored));
        let counts: Few<_> = recalled.collect::<Option<_>>()?;
        let roles = self.parts.iter().map(|part| part.check.role);
        (self.is_denied || !admits(roles.zip(counts.iter().map(Count::fits)))).then_some(counts)
    }

    /// Whether one script decides the whole call.
    fn is_whole(&self) -> bool {
        let Some(first) = self.parts.first() else {
            return true;
        };
        let goes_with_first = |part: &Part| {
            part.location.backend == first.location.backend
                && part.outlook == Outlook::Prompt
                && !part.check.limit.eventual
                && !part.advice.is_catching_up
        };
        self.is_atomic && self.parts.iter().all(goes_with_first)
    }

    async fn decide_round(&mut self) {
        if !self.is_whole() {
            for index in 0..self.parts.len() {
                if let Step::Undecided = self.parts[index].step {
                    self.try_without_redis(index);
                }
            }
        }
        for exchange in self.send() {
            self.await_replies(exchange).await;
        }
        for index in 0..self.parts.len() {
            if let Step::Waiting = self.parts[index].step {
                if !self.is_denied {
                    Box::pin(sleep_until(self.deadline)).await;
                }
                self.fall_back(index, Mode::Slow);
            }
        }
    }

    /// Brings a part's time and outlook up to date.
    fn look_again(&mut self, index: usize) {
        let part = &mut self.parts[index];
        let client = &self.counters.clients[part.location.backend];
        (part.outlook, part.now.server) =
            client.outlook(part.check.key, Instant::now(), self.deadline);
        part.now.local = self.counters.replica.settings.clock.now();
    }

    fn set(&mut self, index: usize, step: Step, count: Count) {
        let part = &mut self.parts[index];
        (part.step, part.count) = (step, count);
        self.is_denied |= part.check.role == Role::Enforced && !count.fits();
    }
}
