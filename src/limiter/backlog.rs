//! What Redis has missed, kept until it can be told.

use indexmap::IndexMap;
use parking_lot::Mutex;

use crate::model::{Action, Algorithm, Check, CounterKey, Limit, MAX_COST, Millis};

/// About 15 MB. A key takes at most 65 entries however busy it is.
const MAX_ENTRIES: usize = 100_000;

#[derive(Default)]
pub(super) struct Backlog(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// Roughly oldest first, which is how a counter takes them most cheaply.
    entries: IndexMap<(CounterKey, Slot), Entry, foldhash::fast::RandomState>,
    next_purge: Millis,
}

#[derive(PartialEq, Eq, Hash)]
enum Slot {
    /// A 64th of the window.
    Hits(u64),
    Refund(Option<Millis>),
    Release(u64),
}

struct Entry {
    limit: Limit,
    cost: u64,
    at: Millis,
}

impl Entry {
    fn matters(&self, now: Millis) -> bool {
        // A bucket may take longer than its window to drain.
        let windows = self.limit.capacity().div_ceil(self.limit.amount.max(1)).max(1);
        now < self.at + self.limit.window.millis().saturating_mul(windows.into())
    }
}

impl Backlog {
    pub fn add(&self, check: Check, now: Millis) {
        let hits = |cost, at: Millis| (Slot::Hits(at / check.limit.window.grain()), cost, at);
        let (slot, cost, at) = match check.action {
            // A lease taken in an outage is short, and stays local.
            Action::Spend { .. } if check.limit.algorithm == Algorithm::Concurrency => return,
            Action::Spend { cost, .. } => hits(cost, now),
            Action::Record { cost, age } => hits(cost, now.saturating_sub(age)),
            Action::Refund { cost, at } => (Slot::Refund(at), cost, now),
            Action::Release { lease } => (Slot::Release(lease), 0, now),
            Action::Watch | Action::Peek | Action::Reset => return,
        };
        let mut table = self.0.lock();
        if table.entries.len() >= MAX_ENTRIES && now >= table.next_purge {
            table.entries.retain(|_, entry| entry.matters(now));
            table.next_purge = now + 1000;
        }
        let has_room = table.entries.len() < MAX_ENTRIES;
        match table.entries.entry((check.key, slot)) {
            indexmap::map::Entry::Occupied(mut known) => {
                let entry = known.get_mut();
                (entry.cost, entry.at) = ((entry.cost + cost).min(MAX_COST), entry.at.max(at));
            }
            indexmap::map::Entry::Vacant(place) if has_room => {
                place.insert(Entry { limit: check.limit, cost, at });
            }
            indexmap::map::Entry::Vacant(_) => metrics::counter!("weir_backlog_dropped_total").increment(1),
        }
    }

    /// Empties the backlog into checks whose ages are as of `now`.
    pub fn take(&self, now: Millis) -> Vec<Check> {
        let entries = std::mem::take(&mut self.0.lock().entries);
        let check = |((key, slot), Entry { limit, cost, at })| {
            let action = match slot {
                Slot::Hits(_) => Action::Record { cost, age: now.saturating_sub(at) },
                Slot::Refund(at) => Action::Refund { cost, at },
                Slot::Release(lease) => Action::Release { lease },
            };
            Check::upkeep(key, limit, action)
        };
        entries.into_iter().filter(|(_, entry)| entry.matters(now)).map(check).collect()
    }

    pub fn entries(&self) -> usize {
        self.0.lock().entries.len()
    }
}
