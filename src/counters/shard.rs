//! The keys of one shard, side by side, so that a sweep can go round them by position.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use crate::model::CounterKey;

/// A shard that grows or is swept stops its calls, so each is kept to about this many keys.
pub(super) const SHARD_SIZE: usize = 3300;
/// With room for the unevenness of hashing.
const FULL_CAPACITY: usize = SHARD_SIZE * 9 / 8;
const FEW: usize = 16;

pub(super) struct Shard<V> {
    entries: Vec<(CounterKey, V)>,
    /// Positions in `entries`.
    index: HashTable<u32>,
    hasher: RandomState,
    hand: usize,
}

impl<V> Shard<V> {
    /// What a key takes, with its place in the index and spare capacity.
    pub const SLOT_BYTES: usize = size_of::<(CounterKey, V)>() * 5 / 4 + 24;

    pub fn new() -> Self {
        Self {
            entries: Vec::new(),
            index: HashTable::new(),
            hasher: RandomState::default(),
            hand: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.entries.iter().map(|(_, value)| value)
    }

    pub fn get_mut(&mut self, key: CounterKey) -> Option<&mut V> {
        let is_key = |position: &u32| self.entries[*position as usize].0 == key;
        let position = *self.index.find(self.hasher.hash_one(key), is_key)?;
        Some(&mut self.entries[position as usize].1)
    }

    /// The key must not be here yet.
    pub fn insert(&mut self, key: CounterKey, value: V) {
        let len = self.len();
        // Memory takes no room until it is written to. If shards doubled instead, they would all
        // do so at once, and the old copies would add half to the peak.
        if len >= FEW && len == self.entries.capacity() {
            self.entries.reserve(FULL_CAPACITY.saturating_sub(len));
        }
        self.entries.push((key, value));
        let rehash = |position: &u32| self.hasher.hash_one(self.entries[*position as usize].0);
        self.index
            .insert_unique(self.hasher.hash_one(key), len as u32, rehash);
    }

    /// The last key takes its position.
    pub fn remove(&mut self, key: CounterKey) -> Option<V> {
        let is_key = |position: &u32| self.entries[*position as usize].0 == key;
        let found = self.index.find_entry(self.hasher.hash_one(key), is_key);
        let (position, _) = found.ok()?.remove();
        let (_, value) = self.entries.swap_remove(position as usize);
        if let Some((moved, _)) = self.entries.get(position as usize) {
            let was_last = |old: &u32| *old as usize == self.entries.len();
            let old = self.index.find_mut(self.hasher.hash_one(moved), was_last);
            *old.expect("every key is in the index") = position;
        }
        Some(value)
    }

    /// Makes the next `len` calls of `advance` give each key once.
    pub fn rewind(&mut self) {
        self.hand = 0;
    }

    /// Goes round downwards, so that a removal moves a key that has been visited, and skips none.
    pub fn advance(&mut self) -> Option<(CounterKey, &mut V)> {
        let last = self.len().checked_sub(1)?;
        self.hand = self.hand.min(self.len()).checked_sub(1).unwrap_or(last);
        let (key, value) = &mut self.entries[self.hand];
        Some((*key, value))
    }

    /// Gives memory back once most of the keys have gone.
    pub fn shrink(&mut self) {
        if self.len() < self.index.capacity() / 4 {
            self.entries.shrink_to(self.len() * 2);
            let rehash = |position: &u32| self.hasher.hash_one(self.entries[*position as usize].0);
            self.index.shrink_to_fit(rehash);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn it_holds_what_a_map_would_and_a_round_shows_each_key_once() {
        let random = &mut SmallRng::seed_from_u64(0);
        let (mut shard, mut map) = (Shard::new(), HashMap::new());
        for keys in [5, 5000, 40, 1000] {
            for value in 0..keys {
                let key = CounterKey(random.random());
                shard.insert(key, value);
                map.insert(key, value);
            }
            let mut unseen = map.clone();
            shard.rewind();
            for _ in 0..shard.len() {
                let (key, value) = shard.advance().unwrap();
                assert_eq!(unseen.remove(&key), Some(*value));
                if random.random_bool(0.9) {
                    assert_eq!(shard.remove(key), map.remove(&key));
                    assert_eq!(shard.get_mut(key), None);
                }
            }
            assert!(unseen.is_empty());
            shard.shrink();
            for (key, value) in &mut map {
                assert_eq!(shard.get_mut(*key), Some(value));
            }
        }
    }
}
