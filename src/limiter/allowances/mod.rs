//! Eventual limits: what this replica may spend of each counter before Redis hears of it.
//!
//! Its hits that Redis has not confirmed never pass its share of what it last knew to remain.
//! The shares add up to half of that, so no window holds more than one and a half limits.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};

use super::denials::RECHECK;
use crate::algorithm::WATCH;
use crate::model::{Action, Charge, Check, CounterKey, Limit, Millis, Reading, Standing, Unit};

const SHARDS: usize = 256;
/// Word of a counter that is older than this is refreshed at its next use, and not at the next sync.
const STALE: Millis = 1000;

pub(super) struct Allowances {
    shards: Box<[Mutex<HashMap<CounterKey, Account>>]>,
    shard_capacity: usize,
    hand: AtomicUsize,
}

#[derive(Default)]
struct Account {
    capacity: u32,
    /// As of Redis's time `read_at`.
    remaining: u32,
    read_at: Millis,
    unconfirmed: u64,
    // The rest are times on this replica's clock.
    /// Or 0, where that is not known.
    grows_at: Millis,
    spent_at: Millis,
    asked_at: Millis,
    watched_until: Millis,
    expiry: Millis,
}

/// How things stand for one call.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub replicas: u32,
    /// Set if the caller's deadline is too short for it.
    pub missed_round_trip: Option<Millis>,
    pub now: Millis,
}

pub(super) struct Grant {
    pub reading: Reading,
    /// Redis should hear of this counter at once.
    pub is_urgent: bool,
}

impl Allowances {
    pub fn new(max_accounts: usize) -> Self {
        let shards = (0..SHARDS).map(|_| Mutex::default()).collect();
        Self {
            shards,
            shard_capacity: max_accounts.div_ceil(SHARDS),
            hand: 0.into(),
        }
    }

    fn shard(&self, key: CounterKey) -> MutexGuard<'_, HashMap<CounterKey, Account>> {
        self.shards[usize::from(key.0[1])].lock()
    }

    /// `None` if Redis must be asked.
    pub fn spend(&self, check: &Check, terms: Terms) -> Option<Grant> {
        let (demand, capacity) = (check.demand()?, check.limit.capacity());
        let mut shard = self.shard(check.key);
        if shard.len() >= self.shard_capacity && !shard.contains_key(&check.key) {
            return None;
        }
        let account = shard.entry(check.key).or_insert_with(|| Account {
            capacity,
            remaining: capacity,
            ..Account::default()
        });
        if account.capacity != capacity {
            account
                .doubt(capacity.saturating_sub(account.capacity.saturating_sub(account.remaining)));
            account.capacity = capacity;
        }
        account.spend(check, demand, terms)
    }

    /// The call that `spend` charged was denied after all.
    pub fn give_back(&self, check: &Check) {
        self.update(check, |account| {
            account.unconfirmed = account
                .unconfirmed
                .saturating_sub(check.demand().unwrap_or(0))
        });
    }

    /// The check was admitted by a failure policy, and is in the backlog.
    pub fn owe(&self, check: &Check, now: Millis) {
        if let Action::Spend { cost, .. } = check.action {
            self.update(check, |account| {
                (account.unconfirmed, account.spent_at) = (account.unconfirmed + cost, now)
            });
        }
    }

    /// The check has had its trip to Redis, and came back with this reading or with none.
    pub fn learn(&self, check: &Check, reading: Option<&Reading>, now: Millis) {
        self.update(check, |account| {
            if let Action::Record { cost, .. } = check.action {
                account.unconfirmed = account.unconfirmed.saturating_sub(cost);
            }
            match reading {
                // Replies on different connections may overtake each other.
                Some(reading)
                    if reading.at < account.read_at && account.read_at - reading.at < STALE => {}
                Some(reading) => {
                    let is_tie = reading.at == account.read_at
                        && !matches!(check.action, Action::Refund { .. } | Action::Reset);
                    account.remaining = if is_tie {
                        account.remaining.min(reading.remaining)
                    } else {
                        reading.remaining
                    };
                    account.read_at = reading.at;
                    account.grows_at = if reading.reset > 0 {
                        now + reading.reset
                    } else {
                        0
                    };
                }
                None => account.doubt(0),
            }
            account.keep(&check.limit, now);
        });
    }

    fn update(&self, check: &Check, change: impl FnOnce(&mut Account)) {
        if check.limit.eventual {
            self.shard(check.key).get_mut(&check.key).map(change);
        }
    }

    /// Looks at a few shards each time.
    pub fn evict_idle(&self, now: Millis) {
        for _ in 0..SHARDS / 32 {
            let mut shard = self.shards[self.hand.fetch_add(1, Relaxed) % SHARDS].lock();
            shard.retain(|_, account| account.expiry > now);
            let length = shard.len();
            shard.shrink_to(2 * length);
        }
    }

    pub fn accounts(&self) -> usize {
        self.shards.iter().map(|shard| shard.lock().len()).sum()
    }
}

impl Account {
    fn spend(
        &mut self,
        check: &Check,
        demand: u64,
        Terms {
            replicas,
            missed_round_trip,
            now,
        }: Terms,
    ) -> Option<Grant> {
        if now >= self.spent_at.saturating_add(check.limit.retention()) {
            self.unconfirmed = 0;
        }
        self.keep(&check.limit, now);
        if missed_round_trip.is_some()
            && (self.remaining, self.unconfirmed) == (0, 0)
            && (1..=now).contains(&self.grows_at)
        {
            // The caller was told to come back now, and cannot wait to hear that it may.
            self.doubt(1);
        }
        let remaining = u64::from(self.remaining);
        // A caller who cannot wait would never see the last few places, so the share is at least one call.
        let least = if missed_round_trip.is_some() {
            demand.min(remaining)
        } else {
            0
        };
        let fits = self.unconfirmed + demand <= (remaining / (2 * u64::from(replicas))).max(least);
        let mut reading = Reading {
            reset: self.grows_at.saturating_sub(now),
            at: now,
            ..Reading::default()
        };
        let mut ask_after = STALE;
        if !fits {
            let round_trip = missed_round_trip?;
            let wait = if remaining < demand {
                reading.reset.max(round_trip)
            } else {
                round_trip
            };
            (reading.standing, reading.wait, ask_after) =
                (Standing::Over, wait.max(1), wait.min(RECHECK));
        }
        match check.action {
            Action::Spend { always, .. } if always || self.watched_until > now => {
                reading.charge = Charge::Regardless
            }
            Action::Spend { .. } if fits => reading.charge = Charge::IfAdmitted,
            Action::Watch => self.watched_until = now + WATCH,
            _ => {}
        }
        if reading.charge != Charge::Nothing {
            (self.unconfirmed, self.spent_at) = (self.unconfirmed + demand, now);
        }
        reading.remaining = remaining.saturating_sub(self.unconfirmed) as u32;
        reading.created = (self.asked_at, self.read_at) == (0, 0);
        let is_urgent = now >= self.asked_at + ask_after;
        if is_urgent {
            self.asked_at = now;
        }
        Some(Grant { reading, is_urgent })
    }

    /// Takes a guess at what remains, and asks Redis at the next use.
    fn doubt(&mut self, remaining: u32) {
        (self.remaining, self.grows_at, self.asked_at) = (remaining, 0, 0);
    }

    /// A forgotten counter is taken to be unused, so one that is much used is kept for as long as that lasts.
    fn keep(&mut self, limit: &Limit, now: Millis) {
        let is_much_used = u64::from(self.remaining).saturating_sub(self.unconfirmed)
            < u64::from(self.capacity / 2);
        let idle = if is_much_used {
            limit.retention()
        } else {
            limit.retention().min(Unit::Minute.millis())
        };
        self.expiry = now.saturating_add(idle).max(self.watched_until);
    }
}

#[cfg(test)]
mod simulation;
