//! Handing over what is unsent, in one write for the key, and taking that write's outcome.

use std::sync::Arc;

use super::pending::{Outage, Queued};
use super::replies::CATCH_UP;
use super::unsent::{Deferred, Unsent};
use super::{Due, Entry, Now, Restore};
use crate::algorithm::Hit;
use crate::counters::redis::{Reply, Unanswered};
use crate::model::{Action, Algorithm, Check, CounterKey, Few, Millis, Reading};

/// A sliding window takes a hit far more cheaply at its end, and merges this much anyway.
const RECENT_ENOUGH: Millis = 1000;
/// Redis takes a time in the future for the present.
const WHEN_WRITTEN: Millis = Millis::MAX;

pub struct Write {
    /// What restores the mirror, then the actions, then the hits.
    pub checks: Arc<[Check]>,
    restoring: usize,
    taken: Unsent,
}

impl Write {
    /// Whether a counter that has shrunk after it needs explaining.
    fn expects_the_mirror(&self) -> bool {
        let lowers = |deferred: &Deferred| matches!(deferred.action, Action::Refund { .. });
        self.restoring == 0 && !self.taken.actions.iter().any(lowers)
    }

    fn recorded(&self, now: Millis) -> impl Iterator<Item = Hit> {
        self.checks
            .iter()
            .filter_map(move |check| match check.action {
                Action::Record { cost, at } => Some(Hit::new(cost, at.min(now))),
                _ => None,
            })
    }
}

impl Entry {
    /// `own_leases` picks the slots that are sure to be still in use, for restoring them.
    pub fn hand_over(
        &mut self,
        key: CounterKey,
        own_leases: impl Fn(u64) -> bool,
        now: Now,
    ) -> Option<Write> {
        let mut actions = Vec::new();
        if self.must_restore(now) {
            actions = self.restoring_actions(own_leases, now);
            self.restore = if actions.is_empty() {
                Restore::Unneeded
            } else {
                Restore::Sent
            };
            self.server_id = now.server.id;
        }
        let restoring = actions.len();
        let pending = self.pending.get_or_insert_default();
        pending.drain_unsent_bucket(&self.limit, now);
        if pending.outage == Outage::Ongoing && pending.is_catching_up(now.local) {
            // Another replica may have made the charge, and must write it first.
            pending.unsent.delay_refunds(now.local + CATCH_UP);
        }
        let taken = pending.unsent.take_due(now.local);
        pending.queued = Queued::No;
        pending.due = if pending.unsent.is_empty() {
            Due::Never
        } else {
            Due::Soon
        };
        if taken.is_empty() && restoring == 0 {
            return None;
        }
        pending.in_flight += cost_in_flight(&taken);
        pending.writes_in_flight += 1;
        pending.writing_since = pending.writing_since.or(taken.oldest());

        actions.extend(taken.actions.iter().map(|deferred| deferred.action));
        self.add_records(&taken, &mut actions, now);
        if actions.is_empty() {
            actions.push(Action::PEEK);
        }
        let check = |action| Check::upkeep(key, *self.limit, action);
        Some(Write {
            checks: actions.into_iter().map(check).collect(),
            restoring,
            taken,
        })
    }

    /// Returns how many of its actions may never have reached Redis.
    pub fn take_outcome(
        &mut self,
        mut write: Write,
        outcome: Result<Few<Reply>, Unanswered>,
        now: Now,
    ) -> usize {
        let pending = self.pending.get_or_insert_default();
        pending.in_flight = pending
            .in_flight
            .saturating_sub(cost_in_flight(&write.taken));
        pending.writes_in_flight = pending.writes_in_flight.saturating_sub(1);
        if pending.writes_in_flight == 0 {
            pending.writing_since = None;
        }
        let reason = match outcome {
            Ok(replies) => {
                self.confirm(&write, replies, now);
                return 0;
            }
            Err(reason) => reason,
        };
        let mut lost = 0;
        if reason == Unanswered::InDoubt {
            // To send the hits again could count them twice, but to raise the counter to them cannot.
            if !std::mem::take(&mut write.taken.hits).is_empty() {
                self.raise_mirror(write.recorded(now.on_server()));
            }
            lost = write
                .taken
                .actions
                .extract_if(.., |deferred| !deferred.is_safe_to_repeat())
                .count();
        }
        if write.restoring > 0 {
            self.want_restore();
        }
        let pending = self.pending.get_or_insert_default();
        pending.unsent.put_back(&self.limit, write.taken, now);
        pending.due = Due::Soon;
        lost
    }

    /// Lets an urgent write wait, if it has only hits, and too few to mislead the other replicas.
    /// Returns whether it did.
    pub fn put_off(&mut self, replicas: u32) -> bool {
        /// All replicas together may hold back this part of the limit, or one hit each.
        const PART_OF_LIMIT: u64 = 32;
        let most = (self.limit.capacity() / PART_OF_LIMIT / u64::from(replicas)).max(1);
        let Some(pending) = &mut self.pending else {
            return false;
        };
        let can_wait = self.restore == Restore::Unneeded
            && pending.unsent.actions.is_empty()
            && pending.unsent.cost() <= most;
        if can_wait {
            (pending.due, pending.queued) = (Due::Soon, Queued::No);
        }
        can_wait
    }

    /// Its server is not answering. The sweep finds it again once that changes.
    pub fn postpone(&mut self) {
        if let Some(pending) = &mut self.pending {
            (pending.due, pending.queued) = (Due::Soon, Queued::Postponed);
        }
    }

    /// For the sweep, while the key's server answers: whether it has a write that must be queued.
    pub fn take_overdue(&mut self, now: Now) -> bool {
        if self.must_restore(now) && self.restore != Restore::Due {
            self.want_restore();
        }
        let Some(pending) = &mut self.pending else {
            return false;
        };
        let is_overdue =
            pending.due >= Due::Soon && !matches!(pending.queued, Queued::For(Due::Soon));
        if is_overdue {
            (pending.due, pending.queued) = (Due::Soon, Queued::For(Due::Soon));
        }
        is_overdue
    }

    /// Whether the counter may have been evicted, and is worth a look to find out.
    pub fn may_be_evicted(&self, now: Now) -> bool {
        self.evictions != now.server.evictions as u16
            && self.fullness > u8::MAX / 2
            && self.pending.is_none()
    }

    /// Whether it is in use, and this replica has heard nothing of it for that long.
    pub fn is_idle_for(&self, span: Millis, now: Now) -> bool {
        let is_in_use = self.fullness > u8::MAX / 64 && self.pending.is_none();
        is_in_use && self.mirror.read_at(&self.limit) + span <= now.on_server()
    }

    pub fn look_again(&mut self, now: Now) {
        self.defer(Deferred::new(Action::PEEK, now.local), Due::Soon, now);
    }

    pub(super) fn must_restore(&self, now: Now) -> bool {
        self.restore == Restore::Due || self.server_id != now.server.id && !self.mirror.is_empty()
    }

    pub(super) fn want_restore(&mut self) {
        self.restore = Restore::Due;
        let pending = self.pending.get_or_insert_default();
        pending.due = pending.due.max(Due::Now);
    }

    fn restoring_actions(&self, own_leases: impl Fn(u64) -> bool, now: Now) -> Vec<Action> {
        /// A script takes only so many checks.
        const MAX_LEASES: usize = 1024;
        let time = now.on_server();
        let is_held =
            |hit: &&Hit| own_leases(hit.lease) && hit.at + self.limit.window.millis() > time;
        let held = self.mirror.leases().iter().filter(is_held).take(MAX_LEASES);
        let mut actions = self.mirror.restore(&self.limit, time);
        actions.extend(held.map(|hit| Action::Occupy { lease: hit.lease }));
        actions
    }

    fn add_records(&self, taken: &Unsent, actions: &mut Vec<Action>, now: Now) {
        let limit = &self.limit;
        let recent = match limit.algorithm {
            Algorithm::SlidingWindow => limit.window.grain().min(RECENT_ENOUGH),
            _ => 0,
        };
        for hit in &taken.hits {
            let at = if hit.at + recent > now.local {
                WHEN_WRITTEN
            } else {
                now.server.time(hit.at)
            };
            actions.push(Action::Record { cost: hit.cost, at });
        }
    }

    fn confirm(&mut self, write: &Write, replies: Few<Reply>, now: Now) {
        for (deferred, reply) in write.taken.actions.iter().zip(&replies[write.restoring..]) {
            // After an outage, a slot that was in doubt may be taken again.
            let is_release = matches!(deferred.action, Action::Release { .. });
            let must_repeat = reply.reading.missed || is_release && !self.has_caught_up();
            if let Some(retry) = deferred.after_a_miss(now.local).filter(|_| must_repeat) {
                self.defer(retry, Due::Soon, now);
            }
        }
        if write.restoring > 0 && self.restore == Restore::Sent {
            self.restore = Restore::Unneeded;
        }
        let Some(reading) = last_reading(&replies) else {
            return;
        };
        if self.has_evidence_of_loss(now) && self.is_missing_after(write, &replies) {
            // A counter that is still nearly empty holds what all replicas have written since the
            // loss. A fuller one has been restored, by a replica that knew less.
            let shown = self.limit.capacity().saturating_sub(reading.remaining);
            let known = self
                .mirror
                .to_counter(&self.limit, reading.at)
                .used(&self.limit);
            if self.restore == Restore::Unneeded && shown * 4 < known {
                return self.raise_mirror([Hit::new(shown, reading.at)]);
            }
            return self.raise_mirror(write.recorded(reading.at));
        }
        let recorded = write.recorded(reading.at).map(|hit| hit.cost).sum();
        self.share.confirm(recorded);
        self.aside.forget_recent();
        if let Some(last) = replies.into_iter().next_back() {
            self.learn(&reading, last.shown, recorded, now);
        }
    }

    /// As `is_missing_from`, for a write.
    pub fn is_missing_after(&self, write: &Write, replies: &[Reply]) -> bool {
        let Some(reading) = last_reading(replies) else {
            return false;
        };
        let recorded = write.recorded(reading.at).map(|hit| hit.cost).sum();
        write.expects_the_mirror() && self.mirror.is_missing_from(&self.limit, &reading, recorded)
    }
}

fn cost_in_flight(taken: &Unsent) -> u64 {
    let is_slot = |deferred: &&Deferred| matches!(deferred.action, Action::Occupy { .. });
    taken.cost() + taken.actions.iter().filter(is_slot).count() as u64
}

/// The last check has the counter as the write left it, and the first knows whether it was there.
fn last_reading(replies: &[Reply]) -> Option<Reading> {
    let created = replies.iter().any(|reply| reply.reading.created);
    Some(Reading {
        created,
        ..replies.last()?.reading
    })
}
