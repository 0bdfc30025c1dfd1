//! Finds the overrides that a descriptor meets, in a time that does not grow with their number.

use std::cmp::Reverse;
use std::sync::Arc;

use arc_swap::ArcSwap;
use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::{EntryHash, Override};
use crate::model::{Entry, Few, Millis};

/// A change copies only the shards that it touches.
const SHARDS: usize = 256;

/// Each override is listed under one of its entries.
type Shard = HashMap<EntryHash, Few<Arc<Override>>>;

/// Calls read it with no lock. Only one thread at a time may change it.
#[derive(Debug)]
pub struct Table {
    /// Those that any override has named. No other entry needs to be hashed.
    keys: ArcSwap<HashSet<Box<[u8]>>>,
    shards: Box<[ArcSwap<Shard>]>,
}

impl Default for Table {
    fn default() -> Self {
        let empty = Arc::new(Shard::default());
        Self {
            keys: ArcSwap::default(),
            shards: (0..SHARDS).map(|_| ArcSwap::new(empty.clone())).collect(),
        }
    }
}

fn shard_of(hash: EntryHash) -> usize {
    hash.short() as usize % SHARDS
}

impl Table {
    pub fn find(
        &self,
        domain: &str,
        entries: &[Entry],
        now: impl Fn() -> Millis,
    ) -> Few<Arc<Override>> {
        let keys = self.keys.load();
        if keys.is_empty() {
            return Few::new();
        }
        let named = entries.iter().filter(|entry| keys.contains(&entry.key[..]));
        let hashes: SmallVec<[_; 4]> = named
            .map(|entry| EntryHash::new(&entry.key, &entry.value))
            .collect();
        self.find_hashed(domain, &hashes, now)
    }

    /// Weakest first: more entries win, then the one that ends sooner, and then the lower amount.
    pub fn find_hashed(
        &self,
        domain: &str,
        hashes: &[EntryHash],
        now: impl Fn() -> Millis,
    ) -> Few<Arc<Override>> {
        let mut found = Few::new();
        for hash in hashes {
            let shard = self.shards[shard_of(*hash)].load();
            for each in shard.get(hash).into_iter().flatten() {
                let is_met = each.conditions.len() == 1 || each.is_met_by(hashes);
                if is_met && *each.domain == *domain && each.is_in_force(now()) {
                    found.push(each.clone());
                }
            }
        }
        if found.len() > 1 {
            found.sort_by_cached_key(|each| {
                (
                    each.conditions.len(),
                    Reverse((each.until.unwrap_or(Millis::MAX), each.change.amount)),
                    each.id(),
                )
            });
            found.dedup_by(|a, b| Arc::ptr_eq(a, b));
        }
        found
    }

    /// Those that have run out may be among them.
    pub fn all(&self) -> Vec<Arc<Override>> {
        let mut all = Vec::new();
        for shard in &self.shards {
            all.extend(shard.load().values().flatten().cloned());
        }
        all
    }

    /// `removed` must be the very ones that were added.
    pub fn update(&self, removed: &[Arc<Override>], added: &[Arc<Override>]) {
        let mut copies = HashMap::<usize, Shard>::default();
        for each in added {
            // Many may share one entry, such as a plan.
            let hashes = each.conditions.iter().map(|condition| condition.hash);
            let listed =
                |hash: &EntryHash| self.copy(&mut copies, *hash).get(hash).map_or(0, Few::len);
            if let Some(hash) = hashes.min_by_key(listed) {
                self.copy(&mut copies, hash)
                    .entry(hash)
                    .or_default()
                    .push(each.clone());
            }
        }
        for each in removed {
            for hash in each.conditions.iter().map(|condition| condition.hash) {
                let shard = self.copy(&mut copies, hash);
                if let Some(listed) = shard.get_mut(&hash) {
                    listed.retain(|other| !Arc::ptr_eq(other, each));
                    if listed.is_empty() {
                        shard.remove(&hash);
                    }
                }
            }
        }
        for (index, shard) in copies {
            self.shards[index].store(Arc::new(shard));
        }

        let known = self.keys.load();
        let keys = added
            .iter()
            .flat_map(|each| &each.conditions)
            .map(|condition| condition.key.as_bytes());
        let mut new = keys
            .filter(|key| !known.contains(*key))
            .map(Box::from)
            .peekable();
        if new.peek().is_some() {
            self.keys
                .store(Arc::new(known.iter().cloned().chain(new).collect()));
        } else if !removed.is_empty() && self.shards.iter().all(|shard| shard.load().is_empty()) {
            self.keys.store(Arc::default());
        }
    }

    fn copy<'a>(&self, copies: &'a mut HashMap<usize, Shard>, hash: EntryHash) -> &'a mut Shard {
        let index = shard_of(hash);
        copies
            .entry(index)
            .or_insert_with(|| Shard::clone(&self.shards[index].load()))
    }
}
