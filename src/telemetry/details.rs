//! Series for single values, where rules ask for them with `detailed_metric` or `value_to_metric`.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::Counts;
use crate::model::{Descriptor, Status};
use crate::rules::{Match, Selector, printable};

/// Past this many, a rule's further values share the series `(other)`.
const MAX_SERIES: usize = 2000;

#[derive(Default)]
pub struct Details(Mutex<HashMap<u64, Series>>);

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
        let mut table = self.0.lock();
        let mut hasher = table.hasher().build_hasher();
        (&found.rule.domain, &found.rule.label).hash(&mut hasher);
        let overflow = hasher.finish();
        for entry in entries() {
            entry.hash(&mut hasher);
        }
        let own = hasher.finish();
        let has_room = table.len() < MAX_SERIES || table.contains_key(&own);
        // Even the overflow series are bounded.
        if !has_room && table.len() >= 2 * MAX_SERIES && !table.contains_key(&overflow) {
            return;
        }
        let series = table
            .entry(if has_room { own } else { overflow })
            .or_insert_with(|| {
                let shown =
                    entries().map(|(key, value)| (printable(key.as_bytes()), value.map(printable)));
                let entries = if has_room {
                    shown.collect()
                } else {
                    vec![("(other)".into(), None)]
                };
                let (domain, rule) = (found.rule.domain.clone(), found.rule.label.clone());
                Series {
                    detail: Arc::new(Detail {
                        domain,
                        rule,
                        entries,
                        counts: Counts::default(),
                    }),
                    is_idle: false,
                }
            });
        series.is_idle = false;
        series.detail.counts.record(status, descriptor.hits, near);
    }

    /// Drops the series that have not been used since the last time.
    pub(super) fn drop_idle(&self) {
        self.0
            .lock()
            .retain(|_, series| !std::mem::replace(&mut series.is_idle, true));
    }

    pub fn all(&self) -> Vec<Arc<Detail>> {
        self.0
            .lock()
            .values()
            .map(|series| series.detail.clone())
            .collect()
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
