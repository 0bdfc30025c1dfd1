//! What is known: a counter as Redis last showed it, in outline.

use super::outline::{Outline, PARTS, narrow};
use crate::algorithm::{Counter, Credit, Hit};
use crate::counters::redis::Snapshot;
use crate::model::{Action, Algorithm, Limit, Millis, Reading, Unmarked};

#[derive(Default)]
pub(super) struct Mirror {
    /// On Redis's clock, like every time here. 0 if Redis has never shown the counter.
    shown_at: Millis,
    outline: Outline,
    /// The hits that readings have told of since the snapshot.
    tail: u32,
    /// From `shown_at` to the last of those readings.
    tail_ticks: u32,
    extras: Option<Box<Extras>>,
}

/// What few counters have.
#[derive(Clone, Default, PartialEq)]
struct Extras {
    /// It was made from a reading, and has no true times.
    is_rough: bool,
    running_total: u32,
    credit: Option<Credit>,
    blocked_until: Millis,
    leases: Box<[Hit]>,
}

/// A millisecond, unless the window is too long for that.
fn tick(limit: &Limit) -> Millis {
    (limit.window.millis() >> 32) + 1
}

impl Mirror {
    pub fn new(limit: &Limit, snapshot: Snapshot, at: Millis) -> Self {
        let mut extras = Extras {
            running_total: snapshot.running_total,
            credit: snapshot.credit,
            blocked_until: snapshot.blocked_until,
            ..Extras::default()
        };
        let mut hits = snapshot.hits;
        if limit.algorithm == Algorithm::Concurrency {
            extras.leases = std::mem::take(&mut hits).into();
        }
        Self::of_hits(limit, hits, at, extras)
    }

    /// For a counter with almost nothing used.
    pub fn rough(limit: &Limit, reading: &Reading) -> Self {
        let used = used_in(limit, reading).filter(|used| *used > 0);
        let hits = used.map(|used| Hit::new(used, reading.at));
        let extras = Extras {
            is_rough: true,
            ..Extras::default()
        };
        Self::of_hits(limit, hits.into_iter().collect(), reading.at, extras)
    }

    fn of_hits(limit: &Limit, hits: Vec<Hit>, shown_at: Millis, extras: Extras) -> Self {
        Self {
            shown_at,
            outline: Outline::new(&hits, shown_at, tick(limit)),
            tail: 0,
            tail_ticks: 0,
            extras: (extras != Extras::default()).then(|| Box::new(extras)),
        }
    }

    /// Takes in hits that Redis has, or should have, but has not shown.
    pub fn add(&mut self, limit: &Limit, more: impl IntoIterator<Item = Hit>) {
        // An outline of an outline would claim later times than Redis has, and restoring it would
        // add those hits a second time.
        if limit.algorithm == Algorithm::SlidingWindow && self.shown_at > 0 {
            for hit in more {
                self.extend_tail(limit, hit);
            }
            return self.distrust();
        }
        let mut hits: Vec<_> = self.hits(limit).chain(more).collect();
        hits.sort_by_key(|hit| hit.at);
        let Some(latest) = hits.last() else { return };
        let at = self.shown_at.max(latest.at);
        hits.retain(|hit| end_of(limit, hit) > at);
        let extras = self.extras.take().map(|extras| *extras).unwrap_or_default();
        *self = Self::of_hits(
            limit,
            hits,
            at,
            Extras {
                is_rough: true,
                ..extras
            },
        );
    }

    /// Whether a sliding window can do without a snapshot for one more call. A reading does not
    /// show the other replicas' hits where they took the places of expired ones, so those must be few.
    pub fn can_follow(
        &self,
        limit: &Limit,
        cost: u64,
        weight: impl FnOnce() -> f32,
        now: Millis,
    ) -> bool {
        const MOST_UNSEEN: f32 = 1.0 / 32.0;
        let tail = u64::from(self.tail) + cost;
        limit.algorithm == Algorithm::SlidingWindow
            && self.extras.is_none()
            && now.saturating_sub(self.shown_at) < limit.window.millis() / PARTS
            && tail * PARTS <= limit.amount
            && tail as f32 * (weight() - 1.0) <= limit.amount as f32 * MOST_UNSEEN
    }

    /// Takes in a reading that came with no snapshot.
    pub fn follow(&mut self, limit: &Limit, reading: &Reading, charged: u64) {
        if limit.algorithm == Algorithm::SlidingWindow && self.shown_at > 0 {
            let growth = limit
                .amount
                .saturating_sub(reading.remaining)
                .saturating_sub(self.outline.total());
            self.extend_tail(limit, Hit::new(charged, reading.at));
            self.tail = self.tail.max(narrow(growth));
        }
    }

    fn extend_tail(&mut self, limit: &Limit, hit: Hit) {
        let ticks = hit.at.saturating_sub(self.shown_at).div_ceil(tick(limit));
        self.tail = self.tail.saturating_add(narrow(hit.cost));
        self.tail_ticks = self.tail_ticks.max(narrow(ticks));
    }

    /// Makes `can_follow` false until the next snapshot.
    pub fn distrust(&mut self) {
        self.extras.get_or_insert_default().is_rough = true;
    }

    pub fn remove_lease(&mut self, lease: u64) {
        if let Some(extras) = &mut self.extras {
            let others = extras.leases.iter().filter(|hit| hit.lease != lease);
            extras.leases = others.copied().collect();
        }
    }

    pub fn shown_at(&self) -> Millis {
        self.shown_at
    }

    pub fn read_at(&self, limit: &Limit) -> Millis {
        self.shown_at + u64::from(self.tail_ticks) * tick(limit)
    }

    pub fn is_empty(&self) -> bool {
        self.outline.total() == 0
            && self.tail == 0
            && self.leases().is_empty()
            && self.flagged_until() == 0
    }

    /// The end of its credit or block.
    pub fn flagged_until(&self) -> Millis {
        self.extras.as_ref().map_or(0, |extras| {
            extras
                .credit
                .map_or(0, |credit| credit.until)
                .max(extras.blocked_until)
        })
    }

    pub fn leases(&self) -> &[Hit] {
        self.extras.as_ref().map_or(&[], |extras| &extras.leases)
    }

    pub fn heap_bytes(&self) -> usize {
        let extras = self.extras.as_ref().map_or(0, |_| size_of::<Extras>());
        extras + size_of_val(self.leases())
    }

    /// As it would stand at `now` with no further hit, and without its leases.
    pub fn to_counter(&self, limit: &Limit, now: Millis) -> Counter {
        let mut counter = Counter::new(limit.algorithm);
        for Hit { cost, at, .. } in self.hits(limit) {
            counter.apply(limit, Action::Record { cost, at }, at.min(now));
        }
        self.copy_flags(&mut counter, limit, now);
        counter
    }

    /// Gives a counter this one's credit and block, and brings it up to `now`.
    pub fn copy_flags(&self, counter: &mut Counter, limit: &Limit, now: Millis) {
        counter.apply(limit, Action::PEEK, now);
        let Some(extras) = &self.extras else { return };
        if let Some(credit) = extras.credit {
            counter.set_credit(credit);
        }
        if extras.blocked_until > now {
            counter.apply(limit, block(extras), now);
        }
    }

    /// The hits from all replicas between this look and the next, if that can be told.
    pub fn hits_until(&self, limit: &Limit, next: &Snapshot, reading: &Reading) -> Option<u64> {
        let extras = self.extras.as_deref();
        if self.shown_at == 0 || extras.is_some_and(|extras| extras.is_rough) {
            return None;
        }
        let total: u64 = next.hits.iter().map(|hit| hit.cost).sum();
        match limit.algorithm {
            Algorithm::Concurrency => None,
            Algorithm::TokenBucket { .. } | Algorithm::LeakyBucket { .. } => {
                // It starts again when the key expires.
                let before = extras
                    .filter(|_| !reading.created)
                    .map_or(0, |extras| extras.running_total);
                Some(
                    next.running_total
                        .checked_sub(before)
                        .unwrap_or(next.running_total)
                        .into(),
                )
            }
            Algorithm::FixedWindow => {
                Some(total.saturating_sub(self.window_usage(limit, reading.at)))
            }
            Algorithm::SlidingWindow => {
                // New hits may have taken the places of expired ones, or have been dated back.
                let before = self
                    .window_usage(limit, reading.at)
                    .saturating_sub(self.tail.into());
                let growth = total.saturating_sub(before);
                let live = |hit: &Hit| hit.at + limit.window.millis() > reading.at;
                let Some(last) = self
                    .outline
                    .last_hit(self.shown_at, tick(limit))
                    .filter(live)
                else {
                    return Some(total);
                };
                let newer = next
                    .hits
                    .iter()
                    .rev()
                    .take_while(|hit| hit.at + tick(limit) > last.at);
                let since_last: u64 = newer.map(|hit| hit.cost).sum();
                Some(since_last.saturating_sub(last.cost).max(growth))
            }
        }
    }

    /// Whether a reading, less the hits that were just `charged`, has less than this surely had.
    pub fn is_missing_from(&self, limit: &Limit, reading: &Reading, charged: u64) -> bool {
        let Some(shown) = used_in(limit, reading) else {
            return false;
        };
        let is_rough = self.extras.as_ref().is_some_and(|extras| extras.is_rough);
        let may_be_older = reading.at <= self.read_at(limit) && !reading.created && !is_rough;
        let at_most = self.outline.total() + u64::from(self.tail);
        if reading.remaining == 0 || may_be_older || shown >= at_most + charged {
            return false;
        }
        let now = reading.at.max(self.read_at(limit));
        let mut known = if limit.is_bucket() {
            // Both are rounded.
            self.to_counter(limit, now).used(limit).saturating_sub(1)
        } else {
            self.window_usage(limit, now)
        };
        if !reading.created {
            known = known.saturating_sub(self.partly_expired(limit, now));
            if is_rough {
                known /= 2;
            }
        }
        shown.saturating_sub(charged) < known
    }

    /// The size of the part that the start of a sliding window cuts through.
    fn partly_expired(&self, limit: &Limit, now: Millis) -> u64 {
        let is_live = |hit: &Hit| hit.at + limit.window.millis() > now + tick(limit);
        match self.hits(limit).enumerate().find(|(_, hit)| is_live(hit)) {
            Some((1.., hit)) => hit.cost,
            _ => 0,
        }
    }

    /// The actions that raise a counter to at least this one, its leases aside.
    pub fn restore(&self, limit: &Limit, now: Millis) -> Vec<Action> {
        let mut actions = Vec::new();
        let mut counter = self.to_counter(limit, now);
        if limit.algorithm == Algorithm::SlidingWindow {
            // Newest first, and each with all that came after it. Other replicas cut their parts
            // elsewhere, and this way none finds a gap in what another has restored.
            let hits: Vec<_> = self.hits(limit).collect();
            let mut cost = 0;
            for (index, hit) in hits.iter().enumerate().rev() {
                cost += hit.cost;
                let since = index
                    .checked_sub(1)
                    .map_or(0, |earlier| hits[earlier].at - 1);
                if hit.at + limit.window.millis() > now {
                    actions.push(Action::Restore {
                        cost,
                        at: hit.at,
                        since,
                    });
                }
            }
        } else {
            let whole = Hit::new(counter.used(limit), now);
            let Hit { cost, at, .. } = counter.level_as_hit(limit).unwrap_or(whole);
            if cost > 0 {
                actions.push(Action::Restore { cost, at, since: 0 });
            }
        }
        if let Some(extras) = &self.extras {
            actions.extend(extras.credit.map(|credit| reopen(credit, now)));
            if extras.blocked_until > now {
                actions.push(block(extras));
            }
        }
        actions
    }

    fn hits(&self, limit: &Limit) -> impl Iterator<Item = Hit> {
        let tail = Hit::new(self.tail.into(), self.read_at(limit));
        self.outline
            .hits(self.shown_at, tick(limit))
            .chain((tail.cost > 0).then_some(tail))
    }

    /// For the two windows, and far cheaper than `to_counter`.
    fn window_usage(&self, limit: &Limit, now: Millis) -> u64 {
        self.hits(limit)
            .filter(|hit| end_of(limit, hit) > now)
            .map(|hit| hit.cost)
            .sum()
    }
}

/// By then the hit has surely stopped counting.
fn end_of(limit: &Limit, hit: &Hit) -> Millis {
    match limit.algorithm {
        Algorithm::FixedWindow => limit.period(hit.at).end,
        _ => hit.at.saturating_add(limit.retention()),
    }
}

/// Every replica restores, so each brings back one credit at most.
fn reopen(credit: Credit, now: Millis) -> Action {
    Action::Admit {
        cost: 0,
        calls: (credit.until > now).into(),
        kind: Unmarked::CHECK,
    }
}

fn block(extras: &Extras) -> Action {
    Action::Penalize {
        strikes: 0,
        blocked_until: extras.blocked_until,
    }
}

/// `None` where what remains does not tell.
fn used_in(limit: &Limit, reading: &Reading) -> Option<u64> {
    match limit.algorithm {
        Algorithm::LeakyBucket { .. } | Algorithm::Concurrency => None,
        _ => Some(limit.capacity().saturating_sub(reading.remaining)),
    }
}
