//! A concurrency limit without Redis. This replica keeps the slots that it had, and gets a share
//! of those that were free.
//!
//! Envoy may return a lease to any replica. Where it does, a replica can see grants and never a
//! release, just as if every request were still under way. So it then counts a stranger's release
//! against its own slots, and denies only a key that has been seen with two requests at once.

use super::estimate::Assessment;
use super::mirror::Mirror;
use super::pending::Pending;
use super::unsent::Unsent;
use super::{Mode, Now, Terms};
use crate::algorithm::Counter;
use crate::model::{Action, Check, Lease, Limit, Millis, Reading, Standing};

pub(super) struct SlotEstimate {
    /// This replica's leases.
    pub held: Counter,
    allowance: u32,
    /// Releases that came when it held nothing.
    credit: u32,
    has_overlapped: bool,
    pub weight: f32,
}

impl SlotEstimate {
    pub fn new(
        limit: &Limit,
        mirror: &Mirror,
        pending: &Pending,
        weight: f32,
        terms: &Terms,
        now: Now,
    ) -> Self {
        let time = now.on_server();
        let mut held = Counter::new(limit.algorithm);
        let mut taken = 0;
        for hit in mirror.leases() {
            if hit.at + limit.window.millis() > time {
                taken += 1;
                if terms.replicas == 1 || Lease::is_from(hit.lease, terms.replica_id) {
                    held.apply(limit, Action::Occupy { lease: hit.lease }, hit.at);
                }
            }
        }
        mirror.copy_flags(&mut held, limit, time);
        let free = limit.amount.saturating_sub(taken);
        let allowance = held.used(limit) + (free as f32 / weight).ceil() as u64;
        for deferred in &pending.unsent.actions {
            held.apply(limit, deferred.action, time);
        }
        Self {
            held,
            allowance: allowance
                .saturating_sub(pending.in_flight)
                .min(limit.amount.into()) as u32,
            credit: 0,
            has_overlapped: taken > 1,
            weight,
        }
    }

    /// Whether a new call is taken as proof that the last one has ended.
    fn is_one_at_a_time(&self, terms: &Terms) -> bool {
        terms.may_miss_releases() && !self.has_overlapped
    }

    pub fn assess(&mut self, check: &Check, terms: &Terms, now: Millis) -> Assessment {
        let own = self.at_share(check, terms);
        let reading = self.held.assess(&own, now);
        let is_share = own.limit.amount < check.limit.amount || terms.may_miss_releases();
        Assessment {
            reading,
            is_only_presumed: reading.standing == Standing::Over && is_share,
        }
    }

    pub fn settle(
        &mut self,
        check: &Check,
        terms: &Terms,
        reading: &mut Reading,
        unsent: &mut Unsent,
    ) {
        // A slot that is taken to have ended need not be written.
        match check.action {
            Action::Release { lease } => {
                if let Some(other) = self.release(&check.limit, lease, terms, reading.at) {
                    unsent.cancel_slots(|id| id == other);
                }
            }
            Action::Spend { .. }
                if terms.mode == Mode::Outage
                    && terms.may_admit()
                    && self.is_one_at_a_time(terms) =>
            {
                unsent.cancel_slots(|_| true);
            }
            _ => {}
        }
        let own = self.at_share(check, terms);
        self.held.settle(&own, reading, terms.may_admit());
        reading.remaining = reading.remaining.min(check.limit.amount.saturating_sub(1));
    }

    /// Returns any other lease that it takes to have ended in this one's stead.
    fn release(&mut self, limit: &Limit, lease: u64, terms: &Terms, now: Millis) -> Option<u64> {
        self.held.apply(limit, Action::Peek, now);
        let newest = self.held.leases().next_back();
        self.has_overlapped |=
            Lease::is_from(lease, terms.replica_id) && newest.is_some_and(|newest| newest != lease);
        if self.held.leases().any(|id| id == lease) || !terms.may_miss_releases() {
            self.held.apply(limit, Action::Release { lease }, now);
            return None;
        }
        let oldest = self.held.leases().next();
        match oldest {
            Some(lease) => self.held.apply(limit, Action::Release { lease }, now),
            None => self.credit = self.credit.saturating_add(1),
        }
        oldest
    }

    fn at_share(&mut self, check: &Check, terms: &Terms) -> Check {
        let mut amount = self.allowance.saturating_add(self.credit);
        if terms.mode != Mode::Slow && terms.replicas > 1 {
            // The slots that others held may all be free by now.
            amount = amount.max(1);
        }
        if self.is_one_at_a_time(terms) {
            amount = amount.max(self.held.used(&check.limit) as u32 + 1);
        }
        if check.limit.amount == 0 {
            amount = 0;
        }
        Check {
            limit: Limit {
                amount,
                ..check.limit
            },
            ..*check
        }
    }
}
