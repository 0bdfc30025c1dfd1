//! A concurrency limit without Redis. This replica keeps the slots that it had, and gets a share
//! of those that were free.
//!
//! Envoy may return a lease to any replica. Where it does, a replica can see grants and never a
//! release, just as if every request were still under way. So it then frees slots by time.

use super::estimate::Assessment;
use super::mirror::Mirror;
use super::pending::Pending;
use super::unsent::Unsent;
use super::{Mode, Now, Terms};
use crate::algorithm::Counter;
use crate::counters::lease_returns::Durations;
use crate::model::{Action, Check, Lease, Limit, Millis, Reading, Standing};

/// A release may come this long after the same client's next request, or seem to by another clock.
const MAX_LAG: Millis = 50;

pub(super) struct SlotEstimate {
    /// This replica's leases.
    pub held: Counter,
    pub weight: f32,
    allowance: u64,
    /// On this replica's clock.
    mirrored_at: Millis,
    pub history: SlotHistory,
}

/// What one key's requests have been like. Its times are on this replica's clock.
#[derive(Clone, Copy, Default)]
pub(super) struct SlotHistory {
    granted_at: Millis,
    /// When it was last seen with two at once.
    overlapped_at: Option<Millis>,
    durations: Option<Durations>,
}

impl SlotHistory {
    pub fn note(&mut self, check: &Check, reading: &Reading, now: Millis) {
        if reading.is_charged() {
            self.granted_at = now;
        }
        if let Action::Release { lease } = check.action
            && let Some(duration) = Lease::age(lease, check.limit.window, now)
        {
            self.durations = Some(Durations::with(self.durations, duration));
            if now - duration < self.granted_at && self.granted_at + MAX_LAG < now {
                self.overlapped_at = Some(now);
            }
        }
    }

    /// Redis, unlike an estimate, sees every release.
    pub fn note_reply(&mut self, check: &Check, reading: &Reading, now: Millis) {
        self.note(check, reading, now);
        let in_flight = check.limit.amount.saturating_sub(reading.remaining);
        if check.demand().is_some() && (in_flight > 1 || !reading.fits()) {
            self.overlapped_at = Some(now);
        }
    }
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
        let allowance = allowance.saturating_sub(pending.in_flight);
        for deferred in &pending.unsent.actions {
            held.apply(limit, deferred.action, time);
        }
        let mirrored_at = now
            .local
            .saturating_sub(time.saturating_sub(mirror.read_at(limit)));
        Self {
            held,
            weight,
            allowance: allowance.min(limit.amount),
            mirrored_at,
            history: SlotHistory {
                overlapped_at: (taken > 1).then_some(mirrored_at),
                ..SlotHistory::default()
            },
        }
    }

    pub fn inherit(&mut self, history: SlotHistory) {
        let overlapped_at = history.overlapped_at.max(self.history.overlapped_at);
        self.history = SlotHistory {
            overlapped_at,
            ..history
        };
    }

    pub fn assess(
        &mut self,
        check: &Check,
        terms: &Terms,
        unsent: &mut Unsent,
        now: Now,
    ) -> Assessment {
        if let Some(duration) = self.presumed_duration(terms, now.local) {
            self.free_older_than(duration, &check.limit, terms, unsent, now);
        }
        let own = self.at_share(check, terms);
        let reading = self.held.assess(&own, now.on_server());
        let is_share = own.limit.amount < check.limit.amount || terms.may_miss_releases();
        Assessment {
            reading,
            is_only_presumed: reading.standing == Standing::Over && is_share,
        }
    }

    pub fn settle(&mut self, check: &Check, terms: &Terms, reading: &mut Reading, now: Now) {
        let own = self.at_share(check, terms);
        self.held.settle(&own, reading, terms.may_admit());
        self.history.note(check, reading, now.local);
    }

    /// After how long a slot is taken to be free, with no release seen.
    fn presumed_duration(&self, terms: &Terms, now: Millis) -> Option<Millis> {
        if !terms.may_miss_releases() {
            return None;
        }
        let Some(Durations { shortest, usual }) =
            self.history.durations.or(terms.returns.durations)
        else {
            // With nothing to go by, a new call is taken as proof that the last has ended.
            let is_guessing = self.history.overlapped_at.is_none() && terms.mode != Mode::Slow;
            return is_guessing.then_some(0);
        };
        let is_recent = |at: Millis| now < at + 4 * usual as Millis + MAX_LAG;
        if !self.history.overlapped_at.is_some_and(is_recent) {
            // So soon that one request at a time always passes.
            Some((shortest / 2.0) as Millis)
        } else if terms.mode == Mode::Slow {
            // Redis will say.
            None
        } else {
            Some(usual as Millis)
        }
    }

    fn free_older_than(
        &mut self,
        duration: Millis,
        limit: &Limit,
        terms: &Terms,
        unsent: &mut Unsent,
        now: Now,
    ) {
        let is_old = |lease: &u64| {
            Lease::age(*lease, limit.window, now.local).is_none_or(|age| age >= duration)
        };
        let ended: Vec<u64> = self.held.leases().take_while(is_old).collect();
        for &lease in &ended {
            self.held
                .apply(limit, Action::Release { lease }, now.on_server());
        }
        if terms.mode.expects_replies() {
            return;
        }
        if !ended.is_empty() {
            unsent.cancel_slots(|lease| is_old(&lease));
        }
        // The slots that the mirror showed have all changed hands by now.
        if self.mirrored_at + duration <= now.local {
            self.allowance = limit.amount.div_ceil(terms.replicas.into());
        }
    }

    fn at_share(&self, check: &Check, terms: &Terms) -> Check {
        let mut amount = self.allowance;
        if terms.mode != Mode::Slow && terms.replicas > 1 {
            // The slots that others held may all be free by now.
            amount = amount.max(1).min(check.limit.amount);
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
