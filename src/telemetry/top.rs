//! The keys seen most often, in fixed memory and constant time. Each bucket is a Misra-Gries
//! summary: a stranger who finds it full takes one from everyone, so only frequent keys last.

use serde::{Deserialize, Serialize};

use super::Sought;
use super::caller::Caller;
use crate::overrides::Condition;
use crate::sharded::Sharded;

const BUCKETS: usize = 256;
const WAYS: usize = 4;

#[derive(Default)]
pub struct TopKeys(Sharded<[Slot; WAYS], BUCKETS>);

#[derive(Default)]
struct Slot {
    hash: u64,
    weight: u64,
    current: u64,
    previous: u64,
    label: Option<Box<Caller>>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Label {
    pub domain: String,
    pub rule: String,
    pub descriptor: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Ranked {
    /// In this period and the last. Among very many keys it may be too low, never too high.
    pub count: u64,
    #[serde(flatten)]
    pub label: Label,
}

impl TopKeys {
    pub(super) fn record(&self, hash: u64, label: impl FnOnce() -> Caller) {
        let mut slots = self.0.lock(hash);
        if let Some(slot) = slots.iter_mut().find(|slot| slot.hash == hash) {
            (slot.weight, slot.current) = (slot.weight + 1, slot.current + 1);
            slot.label.get_or_insert_with(|| label().into());
        } else if let Some(slot) = slots
            .iter_mut()
            .min_by_key(|slot| (slot.weight, slot.current))
            .filter(|slot| slot.weight == 0)
        {
            // Labels are dear, so amid churn a key gets one only when it comes back.
            let label = (slot.current == 0).then(|| label().into());
            *slot = Slot {
                hash,
                weight: 1,
                current: 1,
                previous: 0,
                label,
            };
        } else {
            for slot in slots.iter_mut() {
                slot.weight -= 1;
            }
        }
    }

    pub fn find_entry(&self, sought: &Sought) -> Option<Condition> {
        let find = |slot: &Slot| slot.label.as_ref()?.find(sought).cloned();
        self.0
            .lock_each()
            .find_map(|bucket| bucket.iter().find_map(find))
    }

    pub fn start_period(&self) {
        for mut bucket in self.0.lock_each() {
            for slot in bucket.iter_mut() {
                slot.previous = std::mem::take(&mut slot.current);
                slot.weight = slot.weight.min(slot.previous);
            }
        }
    }

    pub fn ranking(&self, length: usize) -> Vec<Ranked> {
        let rank = |slot: &Slot| {
            Some(Ranked {
                count: slot.current + slot.previous,
                label: slot.label.as_ref()?.label(),
            })
        };
        let mut ranking: Vec<_> = self
            .0
            .lock_each()
            .flat_map(|bucket| bucket.each_ref().map(rank))
            .flatten()
            .collect();
        ranking.retain(|ranked| ranked.count > 0);
        ranking.sort_by(|a, b| b.count.cmp(&a.count).then_with(|| a.label.cmp(&b.label)));
        ranking.truncate(length);
        ranking
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn frequent_keys_stand_out_from_a_million_rare_ones_and_then_fade() {
        let (top, random) = (
            TopKeys::default(),
            &mut rand::rngs::SmallRng::seed_from_u64(1),
        );
        let record = |hash: u64| {
            top.record(hash, || Caller {
                domain: "".into(),
                rule: hash.to_string(),
                entries: [].into(),
            })
        };
        for call in 0..1_000_000 {
            record(random.random());
            // Both fall in one bucket.
            for (every, key) in [(100, 7), (200, 7 + BUCKETS as u64)] {
                if call % every == 0 {
                    record(key);
                }
            }
        }
        let leaders: Vec<_> = top
            .ranking(2)
            .into_iter()
            .map(|ranked| (ranked.label.rule, ranked.count))
            .collect();
        assert_eq!(leaders, [("7".into(), 10_000), ("263".into(), 5000)]);
        top.start_period();
        assert_eq!(top.ranking(1)[0].count, 10_000);
        top.start_period();
        assert!(top.ranking(1).is_empty());
    }
}
