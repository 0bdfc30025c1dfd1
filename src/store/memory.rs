//! Counters in this process, up to a cap.

use indexmap::IndexMap;
use parking_lot::Mutex;

use crate::algorithm::Counter;
use crate::model::{Answer, Check, Clock, CounterKey, Few, Millis, Reading, Unanswered, admits};
use crate::telemetry::Throttle;

/// A table that grows stops every call, so each is kept to about this size, which is just short
/// of a doubling.
const SHARD_SIZE: usize = 3300;
/// How many counters an eviction compares.
const EVICTION_SAMPLE: usize = 16;
const AT_LIMIT: u16 = u16::MAX;

pub struct MemoryStore {
    /// One lock, which makes a call all or nothing. It is held for a fraction of a microsecond.
    table: Mutex<Table>,
    clock: Clock,
}

struct Table {
    shards: Box<[Shard]>,
    /// How many more counters there is room for.
    room: usize,
}

#[derive(Default)]
struct Shard {
    slots: IndexMap<CounterKey, Slot, foldhash::fast::RandomState>,
    /// Sweeps round `slots`, dropping the expired.
    hand: usize,
}

struct Slot {
    counter: Counter,
    expiry: Millis,
    /// The part of its limit that was used when it was last asked, out of `AT_LIMIT`.
    fullness: u16,
}

impl MemoryStore {
    pub fn new(max_counters: usize, clock: Clock) -> Self {
        let shards = (0..max_counters.div_ceil(SHARD_SIZE).max(1))
            .map(|_| Shard::default())
            .collect();
        Self {
            table: Mutex::new(Table {
                shards,
                room: max_counters,
            }),
            clock,
        }
    }

    /// A check goes unanswered only when the store is full of counters at their limit.
    pub fn decide(&self, checks: &[Check]) -> Few<Answer> {
        let Table { shards, room } = &mut *self.table.lock();
        let now = self.clock.now();
        let assess = |check: &Check| match shard_of(shards, check.key).slots.get_mut(&check.key) {
            Some(slot) => slot.counter.assess(check, now),
            None => Counter::new(check.limit.algorithm).assess(check, now),
        };
        let readings: Few<Reading> = checks.iter().map(assess).collect();
        let admitted = admits(
            checks
                .iter()
                .zip(&readings)
                .map(|(check, reading)| (check.role, reading.fits())),
        );
        let settle = |(check, reading): (&Check, Reading)| {
            shard_of(shards, check.key).settle(check, reading, admitted, room)
        };
        checks.iter().zip(readings).map(settle).collect()
    }

    pub fn counters(&self) -> usize {
        self.table
            .lock()
            .shards
            .iter()
            .map(|shard| shard.slots.len())
            .sum()
    }
}

fn shard_of(shards: &mut [Shard], key: CounterKey) -> &mut Shard {
    &mut shards[u128::from_le_bytes(key.0) as u32 as usize % shards.len()]
}

impl Shard {
    fn settle(
        &mut self,
        check: &Check,
        mut reading: Reading,
        admitted: bool,
        room: &mut usize,
    ) -> Answer {
        let now = reading.at;
        if let Some(slot) = self.slots.get_mut(&check.key) {
            let had_expired = slot.expiry <= now;
            slot.settle(check, &mut reading, admitted);
            reading.created = had_expired && slot.expiry > now;
            return Ok(reading);
        }
        let mut slot = Slot {
            counter: Counter::new(check.limit.algorithm),
            expiry: 0,
            fullness: 0,
        };
        slot.counter.assess(check, now);
        slot.settle(check, &mut reading, admitted);
        if slot.expiry > now {
            // A denial stands even if it cannot be kept.
            if !self.make_room(now, room) {
                return if reading.fits() {
                    Err(Unanswered::NotRun)
                } else {
                    Ok(reading)
                };
            }
            self.slots.insert(check.key, slot);
            *room -= 1;
            reading.created = true;
        }
        Ok(reading)
    }

    fn make_room(&mut self, now: Millis, room: &mut usize) -> bool {
        // Two steps for each new counter keep the sweep ahead of the growth.
        self.sweep(2, now, room);
        if *room > 0 {
            return true;
        }
        let emptiest = self.sweep(EVICTION_SAMPLE, now, room);
        if *room > 0 {
            return true;
        }
        static FULL: Throttle = Throttle::new();
        if FULL.is_due() {
            tracing::warn!(
                "the memory store is full, and drops its least used counters: raise --max-counters"
            );
        }
        metrics::counter!("weir_evicted_counters_total").increment(1);
        *room += usize::from(
            emptiest
                .and_then(|key| self.slots.swap_remove(&key))
                .is_some(),
        );
        *room > 0
    }

    /// Moves the hand on. Returns the emptiest counter that it passed, unless all were at their limit.
    fn sweep(&mut self, steps: usize, now: Millis, room: &mut usize) -> Option<CounterKey> {
        let (mut emptiest, mut least) = (None, AT_LIMIT);
        for _ in 0..steps.min(self.slots.len()) {
            self.hand = (self.hand + 1) % self.slots.len();
            let (key, slot) = self.slots.get_index(self.hand)?;
            if slot.expiry <= now {
                self.slots.swap_remove_index(self.hand);
                *room += 1;
            } else if slot.fullness < least {
                (emptiest, least) = (Some(*key), slot.fullness);
            }
        }
        emptiest
    }
}

impl Slot {
    fn settle(&mut self, check: &Check, reading: &mut Reading, admitted: bool) {
        self.counter.settle(check, reading, admitted);
        self.expiry = self.counter.expiry(&check.limit);
        if check.demand().is_some() {
            let left = if reading.fits() {
                u64::from(reading.remaining) * u64::from(AT_LIMIT)
            } else {
                0
            };
            self.fullness = AT_LIMIT - left.div_ceil(check.limit.capacity().max(1).into()) as u16;
        }
    }
}
