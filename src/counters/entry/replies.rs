//! Taking what Redis answers to a call, in time or late.

use super::estimate::Estimate;
use super::mirror::Mirror;
use super::pending::Outage;
use super::recent::{RECHECK, RecentReading, freshness};
use super::unsent::Deferred;
use super::{Debt, Due, Entry, Now, Restore};
use crate::algorithm::Hit;
use crate::counters::redis::{Reply, Shown, Unanswered};
use crate::counters::table::fullness;
use crate::model::{Action, Algorithm, Charge, Check, Millis, Reading, Unit};

/// After an outage, the other replicas reconnect and write what they admitted within this time.
pub(super) const CATCH_UP: Millis = 400;
/// Replies on different connections may overtake each other. More than this is a clock that stepped back.
const MAX_REORDERING: Millis = 1000;

fn charge_of(check: &Check, reading: &Reading) -> u64 {
    if reading.is_charged() {
        check.demand().unwrap_or(0)
    } else {
        0
    }
}

impl Entry {
    /// Whether a reply is reason enough to start an entry.
    pub fn is_worth_keeping(check: &Check, reply: &Reply) -> bool {
        matches!(reply.shown, Shown::Counter(_))
            || reply.reading.missed
            || freshness(check, &reply.reading) > 0
    }

    /// Whether Redis has lost the counter, or someone has deleted it.
    pub fn is_missing_from(&self, check: &Check, reading: &Reading) -> bool {
        let may_lower = matches!(
            check.action,
            Action::Refund { .. } | Action::Release { .. } | Action::Reset
        );
        !may_lower
            && self
                .mirror
                .is_missing_from(&check.limit, reading, charge_of(check, reading))
    }

    /// Takes a reply that came in time. Returns false if Redis decided without knowing all that is
    /// known here, so that the check must be decided again locally.
    pub fn take_reply(&mut self, check: &Check, reply: Reply, asked_at: Millis, now: Now) -> bool {
        let reading = reply.reading;
        let is_informed = self.take_reading(check, reply, now);
        let unconfirmed = self.pending.as_ref().map_or(0, |pending| {
            pending.unsent.net_cost() + pending.in_flight as i64
        });
        let has_room =
            reading.charge != Charge::IfAdmitted || reading.remaining as i64 >= unconfirmed;
        let stands = has_room && (is_informed || reading.charge == Charge::Regardless);
        if !stands {
            self.refund(check, &reading, now);
        }
        let fresh_for = freshness(check, &reading);
        if stands && fresh_for > 0 {
            let fresh_until = asked_at + fresh_for;
            self.aside
                .set_recent(RecentReading::new(check, &reading, fresh_until, now.local));
            self.keep_until(fresh_until);
        }
        stands
    }

    /// Squares a local decision with what became of the same check in Redis.
    pub fn take_late_reply(
        &mut self,
        check: &Check,
        debt: &Debt,
        outcome: Result<Reply, Unanswered>,
        now: Now,
    ) {
        let cost = check.demand().unwrap_or(0);
        match outcome {
            Err(Unanswered::NotRun) => self.owe(check, debt, now),
            Err(Unanswered::InDoubt) => {
                self.owe_what_can_be_repeated(debt, now);
                if self.holds_slot_of(check) {
                    self.owe_charge(check, debt, now);
                } else if let Some(release @ Action::Release { .. }) = check.undo(now.on_server())
                    && !debt.is_charged
                {
                    // Redis may have granted a slot to a call that was denied here.
                    self.defer(Deferred::new(release, now.local), Due::Soon, now);
                } else if let Action::Record { cost, at } = check.action {
                    self.raise_mirror([Hit::new(cost, at)]);
                } else if debt.is_charged {
                    self.land(cost);
                    self.raise_mirror([Hit::new(cost, now.on_server())]);
                }
            }
            Ok(reply) => {
                let reading = reply.reading;
                self.take_reading(check, reply, now);
                match (debt.is_charged, reading.is_charged()) {
                    (true, true) => self.land(cost),
                    (true, false) => self.owe_charge(check, debt, now),
                    (false, _) => self.refund(check, &reading, now),
                }
            }
        }
    }

    /// Gives back what Redis charged for a call that is denied after all.
    pub fn refund(&mut self, check: &Check, reading: &Reading, now: Now) {
        if let (Charge::IfAdmitted, Some(undo)) = (reading.charge, check.undo(reading.at)) {
            self.defer(Deferred::new(undo, now.local), Due::Now, now);
            self.drop_estimate();
        }
    }

    /// Returns false if Redis has lost the counter.
    fn take_reading(&mut self, check: &Check, reply: Reply, now: Now) -> bool {
        let Reply { reading, shown } = reply;
        self.adopt(check);
        self.aside.forget_recent();
        if check.limit.algorithm == Algorithm::Concurrency {
            let mut history = self.aside.slots().unwrap_or_default();
            history.note_reply(check, &reading, now.local);
            self.aside.set_slots(history);
        }
        if let Action::Release { lease } = check.action {
            self.take_release(lease, reading.missed, now);
            return true;
        }
        let charged = charge_of(check, &reading);
        let is_missing = self.is_missing_from(check, &reading);
        if is_missing && self.has_evidence_of_loss(now) {
            self.raise_mirror(
                reading
                    .is_charged()
                    .then_some(Hit::new(charged, reading.at)),
            );
            self.drop_estimate();
            return false;
        }
        if charged > 0 {
            self.share.note_call(charged);
            self.share.confirm(charged);
        } else if !reading.fits() {
            self.share.note_denial();
        }
        if is_missing && matches!(shown, Shown::Skipped) {
            self.mirror.distrust();
        }
        self.learn(&reading, shown, charged, now);
        true
    }

    fn holds_slot_of(&self, check: &Check) -> bool {
        let estimate = self
            .pending
            .as_ref()
            .and_then(|pending| pending.estimate.as_ref());
        match (estimate, check.action) {
            (Some(Estimate::Slots(estimate)), Action::Spend { lease, .. }) => {
                estimate.held.leases().any(|id| id == lease)
            }
            _ => false,
        }
    }

    fn take_release(&mut self, lease: u64, has_missed: bool, now: Now) {
        self.mirror.remove_lease(lease);
        let release = Deferred::new(Action::Release { lease }, now.local);
        if let Some(retry) = release.after_a_miss(now.local).filter(|_| has_missed) {
            self.defer(retry, Due::Soon, now);
        }
        match self
            .pending
            .as_mut()
            .and_then(|pending| pending.estimate.as_mut())
        {
            Some(Estimate::Slots(estimate)) => {
                estimate
                    .held
                    .apply(&self.limit, release.action, now.on_server())
            }
            Some(Estimate::Rate(_)) | None => {}
        }
    }

    /// Without evidence, a counter that has shrunk was refunded, reset or deleted, and that stands.
    pub(super) fn has_evidence_of_loss(&self, now: Now) -> bool {
        self.restore != Restore::Unneeded
            || self.server_id != now.server.id
            || self.evictions != now.server.evictions as u16
    }

    /// Redis should have the mirror and these hits, and is to be raised to that.
    pub(super) fn raise_mirror(&mut self, hits: impl IntoIterator<Item = Hit>) {
        // A slot that Redis may have released since must not be taken again.
        if self.limit.algorithm != Algorithm::Concurrency {
            self.mirror.add(&self.limit, hits);
            self.want_restore();
        }
    }

    pub(super) fn land(&mut self, cost: u64) {
        if let Some(pending) = &mut self.pending {
            pending.in_flight = pending.in_flight.saturating_sub(cost);
        }
    }

    /// Makes the mirror what Redis has shown.
    pub(super) fn learn(&mut self, reading: &Reading, shown: Shown, charged: u64, now: Now) {
        let is_overtaken = (1..MAX_REORDERING)
            .contains(&self.mirror.read_at(&self.limit).saturating_sub(reading.at));
        if is_overtaken || self.restore == Restore::Due {
            return;
        }
        let remaining = if reading.fits() { reading.remaining } else { 0 };
        let had_room = self.fullness < u8::MAX;
        self.fullness = (fullness(remaining, self.limit.capacity()) / 257) as u8;
        let is_complete = self.has_caught_up();
        match shown {
            Shown::Skipped => {
                self.mirror.follow(&self.limit, reading, charged);
                return self.keep_until(now.local.saturating_add(self.limit.retention()));
            }
            Shown::Nothing => {
                self.share.observe(None, is_complete);
                self.mirror = Mirror::rough(&self.limit, reading);
                self.keep_until(now.local + self.idle_lifetime());
            }
            Shown::Counter(snapshot) => {
                let new_hits = self.mirror.hits_until(&self.limit, &snapshot, reading);
                if let Some(hits) = new_hits.filter(|_| had_room && is_complete) {
                    let span = reading.at.saturating_sub(self.mirror.shown_at());
                    self.share.note_pace(hits, span);
                }
                self.share.observe(new_hits, is_complete);
                self.mirror = Mirror::new(&self.limit, *snapshot, reading.at);
                // A little over, since a calendar month can be longer than its window.
                let lifetime = self
                    .limit
                    .retention()
                    .saturating_add(self.limit.window.millis() / 8);
                self.expires_at = now.local.saturating_add(
                    lifetime.max(self.mirror.flagged_until().saturating_sub(reading.at)),
                );
            }
        }
        (self.server_id, self.evictions) = (now.server.id, now.server.evictions as u16);
        self.catch_up(now);
    }

    /// How long a key with almost nothing used is kept.
    pub(super) fn idle_lifetime(&self) -> Millis {
        // Each return of an eventual key that was forgotten costs a write of its own.
        let most = if self.limit.eventual {
            Unit::Minute.millis()
        } else {
            RECHECK
        };
        self.limit.retention().min(most)
    }

    /// Until the other replicas have written, the estimate knows more than Redis does.
    fn catch_up(&mut self, now: Now) {
        let Some(pending) = &mut self.pending else {
            return;
        };
        pending.drain_unsent_bucket(&self.limit, now);
        if !pending.is_catching_up(now.local) {
            (pending.estimate, pending.outage) = (None, Outage::None);
            return;
        }
        if let Some(Estimate::Rate(estimate)) = &mut pending.estimate {
            estimate.raise_to(&self.limit, &self.mirror, now.on_server());
        }
        if pending.outage == Outage::Ongoing {
            let until = now.local + CATCH_UP;
            pending.outage = Outage::CatchingUp { until };
            self.defer(Deferred::new(Action::PEEK, until), Due::Soon, now);
        }
    }

    fn drop_estimate(&mut self) {
        if let Some(pending) = self
            .pending
            .as_mut()
            .filter(|pending| pending.outage == Outage::None)
        {
            pending.estimate = None;
        }
    }
}
