//! Series for single values, where rules ask for them with `detailed_metric` or `value_to_metric`.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use foldhash::quality::RandomState;

use super::Counts;
use crate::model::{Descriptor, Status, printable};
use crate::rules::{Match, Selector};
use crate::sharded::Sharded;

/// Past this many, a rule's further values share the series `(other)`.
const MAX_SERIES: usize = 2000;

#[derive(Default)]
pub struct Details {
    series: Sharded<HashMap<u64, Series>, 64>,
    count: AtomicUsize,
    hasher: RandomState,
}

struct Series {
    detail: Arc<Detail>,
    is_idle: bool,
}

pub struct Detail {
    pub domain: Arc<str>,
    pub rule: Arc<str>,
    /// Each key, with its value where that is in the series.
    pub entries: Vec<(String, Option<String>)>,
    pub counts: Counts,
}

impl Details {
    pub(super) fn record(
        &self,
        found: &Match,
        descriptor: &Descriptor,
        status: &Status,
        near: f32,
    ) {
        let entries = || {
            found
                .path
                .iter()
                .zip(found.entries(descriptor))
                .map(|(node, entry)| match &node.selector {
                    Selector::Exact(value) => (&node.key, Some(value.as_bytes())),
                    _ if !node.shares_counter()
                        && (node.value_to_metric || found.rule.effect.detailed_metric) =>
                    {
                        (&node.key, Some(&entry.value[..]))
                    }
                    Selector::Glob(glob) => (&node.key, Some(glob.as_bytes())),
                    _ => (&node.key, None),
                })
        };
        let mut hasher = self.hasher.build_hasher();
        (&found.rule.domain, &found.rule.label).hash(&mut hasher);
        let overflow = hasher.finish();
        for entry in entries() {
            entry.hash(&mut hasher);
        }
        let detail = |entries| Detail {
            domain: found.rule.domain.clone(),
            rule: found.rule.label.clone(),
            entries,
            counts: Counts::default(),
        };
        let shown = |(key, value): (&Arc<str>, Option<&[u8]>)| {
            (printable(key.as_bytes()), value.map(printable))
        };
        let own = || detail(entries().map(shown).collect());
        let other = || detail(vec![("(other)".into(), None)]);
        // Even the overflow series are bounded.
        let detail = self
            .find(hasher.finish(), MAX_SERIES, own)
            .or_else(|| self.find(overflow, 2 * MAX_SERIES, other));
        if let Some(detail) = detail {
            detail.counts.record(status, descriptor.hits, near);
        }
    }

    /// A series that is not there is started, unless there are `most` already.
    fn find(&self, hash: u64, most: usize, start: impl FnOnce() -> Detail) -> Option<Arc<Detail>> {
        let mut shard = self.series.lock(hash);
        if !shard.contains_key(&hash) {
            let one_more = |count| (count < most).then_some(count + 1);
            self.count.fetch_update(Relaxed, Relaxed, one_more).ok()?;
        }
        let series = shard.entry(hash).or_insert_with(|| Series {
            detail: start().into(),
            is_idle: false,
        });
        series.is_idle = false;
        Some(series.detail.clone())
    }

    /// Drops the series that have not been used since the last time.
    pub(super) fn drop_idle(&self) {
        for mut shard in self.series.lock_each() {
            let idle = shard.extract_if(|_, series| std::mem::replace(&mut series.is_idle, true));
            self.count.fetch_sub(idle.count(), Relaxed);
        }
    }

    pub fn all(&self) -> Vec<Arc<Detail>> {
        let mut all = Vec::new();
        for shard in self.series.lock_each() {
            all.extend(shard.values().map(|series| series.detail.clone()));
        }
        all
    }
}

impl Detail {
    pub fn joined(&self, within: &str, between: &str) -> String {
        let entry = |(key, value): &(String, Option<String>)| {
            value
                .iter()
                .fold(key.clone(), |key, value| key + within + value)
        };
        self.entries
            .iter()
            .map(entry)
            .collect::<Vec<_>>()
            .join(between)
    }
}
