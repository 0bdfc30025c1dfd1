//! The one table of keys: sharded, held to a budget, and swept a little at a time.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};

use super::shard::{SHARD_SIZE, Shard};
use crate::model::{CounterKey, Millis};

const MAX_SHARDS: usize = 4096;
/// How many keys an eviction compares.
const EVICTION_SAMPLE: usize = 16;

/// What a table holds for each key.
pub(super) trait Value {
    fn heap_bytes(&self) -> usize;

    /// Drops the parts that have run out. Returns false if nothing is left.
    fn expire(&mut self, now: Millis) -> bool;

    fn worth(&self, now: Millis) -> Worth;

    /// Gives up precision for memory.
    fn compact(&mut self);
}

/// What would be lost with a key. The least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Worth {
    /// Out of `u16::MAX`.
    PartlyUsed(u16),
    Spent {
        until: Millis,
    },
    /// This is the only record of some hits.
    Unsent,
}

/// Which live keys may make way for a new one.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Evict {
    Nothing,
    PartlyUsed,
    /// Only while Redis answers, and so still has whatever is forgotten here.
    EvenSpent,
}

impl Evict {
    fn allows(self, worth: Worth) -> bool {
        match worth {
            Worth::PartlyUsed(_) => self != Self::Nothing,
            Worth::Spent { .. } => self == Self::EvenSpent,
            Worth::Unsent => false,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Budget {
    pub keys: usize,
    pub bytes: usize,
}

pub(super) struct Table<V> {
    shards: Box<[Mutex<Shard<V>>]>,
    budget: Budget,
    keys: AtomicUsize,
    bytes: AtomicUsize,
    /// Bytes of the budget that something else has taken.
    aside: AtomicUsize,
}

pub(super) struct ShardGuard<'t, V> {
    table: &'t Table<V>,
    shard: MutexGuard<'t, Shard<V>>,
}

impl<V: Value> Table<V> {
    pub fn new(budget: Budget) -> Self {
        let count = budget.keys.div_ceil(SHARD_SIZE).clamp(1, MAX_SHARDS);
        Self {
            shards: (0..count).map(|_| Mutex::new(Shard::new())).collect(),
            budget,
            keys: 0.into(),
            bytes: 0.into(),
            aside: 0.into(),
        }
    }

    pub fn len(&self) -> usize {
        self.keys.load(Relaxed)
    }

    /// The keys keep a quarter of the budget, whatever is asked for.
    pub fn set_aside(&self, bytes: usize) {
        self.aside
            .store(bytes.min(self.budget.bytes / 4 * 3), Relaxed);
    }

    pub fn shard_count(&self) -> usize {
        self.shards.len()
    }

    pub fn shard_index(&self, key: CounterKey) -> usize {
        u128::from_be_bytes(key.0) as u32 as usize % self.shards.len()
    }

    /// Whoever holds several must take them in the order of their indexes.
    pub fn lock_shard(&self, index: usize) -> ShardGuard<'_, V> {
        ShardGuard {
            table: self,
            shard: self.shards[index].lock(),
        }
    }

    pub fn lock(&self, key: CounterKey) -> ShardGuard<'_, V> {
        self.lock_shard(self.shard_index(key))
    }

    fn has_room(&self, keys: usize, bytes: usize) -> bool {
        self.len() + keys <= self.budget.keys
            && self.bytes.load(Relaxed) + self.aside.load(Relaxed) + bytes <= self.budget.bytes
    }

    fn is_half_empty(&self) -> bool {
        self.has_room(self.budget.keys / 2, self.budget.bytes / 2)
    }

    /// Runs `change`, and accounts for any change in size. Returns whether the value grew.
    fn measure<R>(&self, value: &mut V, change: impl FnOnce(&mut V) -> R) -> (R, bool) {
        let before = value.heap_bytes();
        let result = change(value);
        let after = value.heap_bytes();
        if after != before {
            self.bytes.fetch_add(after.wrapping_sub(before), Relaxed);
        }
        (result, after > before)
    }
}

impl<V: Value> ShardGuard<'_, V> {
    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.shard.values()
    }

    /// For what does not change the value's size.
    pub fn get_mut(&mut self, key: CounterKey) -> Option<&mut V> {
        self.shard.get_mut(key)
    }

    /// Gives `change` back if the key is not here.
    pub fn update<R, F: FnOnce(&mut V) -> R>(
        &mut self,
        key: CounterKey,
        now: Millis,
        change: F,
    ) -> Result<R, F> {
        let table = self.table;
        let Some(value) = self.get_mut(key) else {
            return Err(change);
        };
        let (result, has_grown) = table.measure(value, change);
        if has_grown && !table.has_room(0, 0) {
            table.measure(value, V::compact);
            self.sweep(2, now, |_, _| {});
        }
        Ok(result)
    }

    /// For a key that is not here. Returns false if there is no room.
    pub fn insert(&mut self, key: CounterKey, value: V, evict: Evict, now: Millis) -> bool {
        let bytes = Shard::<V>::SLOT_BYTES + value.heap_bytes();
        // Two steps for each new key keep the sweep ahead of the growth. They miss the cache, so
        // while Redis answers and half the budget is free, the upkeep's own sweep will do.
        if evict != Evict::EvenSpent || !self.table.is_half_empty() {
            self.sweep(2, now, |_, _| {});
        }
        // The new key may be larger than the one that goes.
        for _ in 0..4 {
            if self.table.has_room(1, bytes) || !self.evict_one(evict, now) {
                break;
            }
        }
        if !self.table.has_room(1, bytes) {
            return false;
        }
        self.shard.insert(key, value);
        self.table.keys.fetch_add(1, Relaxed);
        self.table.bytes.fetch_add(bytes, Relaxed);
        true
    }

    /// Goes once round the shard, and shows `visit` each key that is still live.
    pub fn sweep_all(&mut self, now: Millis, visit: impl FnMut(CounterKey, &mut V)) {
        self.shard.rewind();
        self.sweep(usize::MAX, now, visit);
        self.shard.shrink();
    }

    fn sweep(&mut self, steps: usize, now: Millis, mut visit: impl FnMut(CounterKey, &mut V)) {
        let table = self.table;
        for _ in 0..steps.min(self.shard.len()) {
            let Some((key, value)) = self.shard.advance() else {
                return;
            };
            let (is_live, _) = table.measure(value, |value| {
                let is_live = value.expire(now);
                if is_live {
                    visit(key, value);
                }
                is_live
            });
            if !is_live {
                self.remove(key);
            }
        }
    }

    /// Returns whether there is more room now.
    fn evict_one(&mut self, evict: Evict, now: Millis) -> bool {
        let before = self.shard.len();
        let mut candidates = Vec::with_capacity(EVICTION_SAMPLE);
        self.sweep(EVICTION_SAMPLE, now, |key, value| {
            let worth = value.worth(now);
            if evict.allows(worth) {
                candidates.push((worth, key));
            }
        });
        if self.shard.len() < before {
            return true;
        }
        // Among only a few candidates, busy keys would evict each other at every call, and so
        // never be counted.
        if evict != Evict::EvenSpent && candidates.len() < EVICTION_SAMPLE / 2 {
            return false;
        }
        let Some((_, key)) = candidates.into_iter().min() else {
            return false;
        };
        self.remove(key);
        metrics::counter!("weir_evicted_counters_total").increment(1);
        true
    }

    fn remove(&mut self, key: CounterKey) {
        if let Some(value) = self.shard.remove(key) {
            self.table.keys.fetch_sub(1, Relaxed);
            self.table
                .bytes
                .fetch_sub(Shard::<V>::SLOT_BYTES + value.heap_bytes(), Relaxed);
        }
    }
}

/// How much of `capacity` is used, out of `u16::MAX`.
pub(super) fn fullness(remaining: u64, capacity: u64) -> u16 {
    let left = (u128::from(remaining) * u128::from(u16::MAX)).div_ceil(capacity.max(1).into());
    u16::MAX.saturating_sub(left as u16)
}
