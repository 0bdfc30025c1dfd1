//! A table of whole counters, as the memory store and the overflow keep them.

use super::Inspected;
use super::table::{Budget, Evict, ShardGuard, Table, Value, Worth, fullness};
use crate::algorithm::Counter;
use crate::model::{Check, Clock, Few, Millis, Reading, admits};

/// Whole counters, decided all or nothing.
pub(super) struct CounterTable {
    table: Table<StoredCounter>,
    evict: Evict,
    clock: Clock,
}

struct StoredCounter {
    counter: Counter,
    expiry: Millis,
    /// As of the last time that it was asked.
    fullness: u16,
}

impl CounterTable {
    pub fn new(budget: Budget, evict: Evict, clock: Clock) -> Self {
        Self {
            table: Table::new(budget),
            evict,
            clock,
        }
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn set_aside(&self, bytes: usize) {
        self.table.set_aside(bytes);
    }

    /// A check has no reading if it fits, but there is no room for its counter.
    pub fn decide(&self, checks: &[Check]) -> Few<Option<Reading>> {
        self.decide_call(checks, false)
    }

    pub fn inspect(&self, check: &Check) -> Option<Inspected> {
        let reading = self.decide(&[*check])[0]?;
        let mut shard = self.table.lock(check.key);
        let totals = |stored: &mut StoredCounter| {
            (stored.counter.used(&check.limit), stored.counter.previous())
        };
        let (used, previous) = shard.get_mut(check.key).map(totals).unwrap_or_default();
        Some(Inspected {
            reading,
            used,
            previous,
        })
    }

    pub fn decide_call(&self, checks: &[Check], is_denied: bool) -> Few<Option<Reading>> {
        let mut indexes: Few<usize> = checks
            .iter()
            .map(|check| self.table.shard_index(check.key))
            .collect();
        indexes.sort_unstable();
        indexes.dedup();
        let mut shards: Few<_> = indexes
            .iter()
            .map(|index| self.table.lock_shard(*index))
            .collect();
        let shard_of = |check: &Check| {
            indexes.partition_point(|index| *index < self.table.shard_index(check.key))
        };
        let now = self.clock.now();

        let mut readings = Few::<Reading>::with_capacity(checks.len());
        for check in checks {
            readings.push(match shards[shard_of(check)].get_mut(check.key) {
                Some(stored) => stored.counter.assess(check, now),
                None => Counter::new(check.limit.algorithm).assess(check, now),
            });
        }
        let admitted = !is_denied
            && admits(
                checks
                    .iter()
                    .zip(&readings)
                    .map(|(check, reading)| (check.role, reading.fits())),
            );
        let mut settled = Few::with_capacity(checks.len());
        for (check, reading) in checks.iter().zip(readings) {
            settled.push(self.settle(&mut shards[shard_of(check)], check, reading, admitted));
        }
        settled
    }

    /// Takes back what `check` was charged at the time `at`.
    pub fn undo(&self, check: &Check, at: Millis) {
        if let Some(action) = check.undo(at) {
            self.decide(&[Check::upkeep(check.key, check.limit, action)]);
        }
    }

    fn settle(
        &self,
        shard: &mut ShardGuard<StoredCounter>,
        check: &Check,
        reading: Reading,
        admitted: bool,
    ) -> Option<Reading> {
        let now = reading.at;
        let settle = |stored: &mut StoredCounter| stored.settle(check, reading, admitted);
        if let Ok(reading) = shard.update(check.key, now, settle) {
            return Some(reading);
        }
        let mut stored = StoredCounter {
            counter: Counter::new(check.limit.algorithm),
            expiry: 0,
            fullness: 0,
        };
        stored.counter.assess(check, now);
        let reading = stored.settle(check, reading, admitted);
        // A denial stands even if it cannot be kept.
        let is_lost = stored.expiry > now && !shard.insert(check.key, stored, self.evict, now);
        if is_lost && reading.fits() {
            None
        } else {
            Some(reading)
        }
    }
}

impl StoredCounter {
    fn settle(&mut self, check: &Check, mut reading: Reading, admitted: bool) -> Reading {
        let had_expired = self.expiry <= reading.at;
        self.counter.settle(check, &mut reading, admitted);
        self.expiry = self.counter.expiry(&check.limit);
        reading.created = had_expired && self.expiry > reading.at;
        if check.demand().is_some() {
            let remaining = if reading.fits() { reading.remaining } else { 0 };
            self.fullness = fullness(remaining, check.limit.capacity());
        }
        reading
    }
}

impl Value for StoredCounter {
    fn heap_bytes(&self) -> usize {
        self.counter.heap_bytes()
    }

    fn expire(&mut self, now: Millis) -> bool {
        self.expiry > now
    }

    fn worth(&self, now: Millis) -> Worth {
        match self.fullness {
            _ if self.counter.is_history(now) => Worth::PartlyUsed(0),
            u16::MAX => Worth::Spent { until: self.expiry },
            part => Worth::PartlyUsed(part),
        }
    }

    fn compact(&mut self) {
        self.counter.compact();
    }
}
