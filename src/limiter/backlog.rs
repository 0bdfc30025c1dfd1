//! What Redis is yet to be told: the hits of eventual limits, and those admitted in an outage.

use indexmap::IndexMap;
use parking_lot::Mutex;

use crate::model::{Action, Algorithm, Check, CounterKey, Few, Limit, MAX_COST, Millis};

/// About 20 MB at most. A key's hits take at most 65 entries in each window, however busy it is.
const MAX_ENTRIES: usize = 100_000;

#[derive(Default)]
pub(super) struct Backlog(Mutex<Table>);

#[derive(Default)]
struct Table {
    debts: IndexMap<CounterKey, Debts, foldhash::fast::RandomState>,
    entries: usize,
    oldest: Millis,
    next_purge: Millis,
}

struct Debts {
    limit: Limit,
    /// Each with the time of its last change. Hits are kept as `Record`s with no age.
    entries: Few<(Action, Millis)>,
}

impl Debts {
    fn drop_outdated(&mut self, now: Millis) {
        self.entries
            .retain(|(_, at)| now < at.saturating_add(self.limit.retention()));
    }

    /// Returns false if the action needs an entry of its own.
    fn merge(&mut self, action: Action, at: Millis) -> bool {
        let grain = self.limit.window.grain();
        // A fixed window may end within a grain.
        let period = |at: Millis| {
            (
                at / grain,
                (self.limit.algorithm == Algorithm::FixedWindow)
                    .then(|| self.limit.window.period_end(at)),
            )
        };
        // Mixed actions alternate, so the last few are worth a look.
        for (known, known_at) in self.entries.iter_mut().rev().take(4) {
            match (known, action) {
                (Action::Record { cost, .. }, Action::Record { cost: more, .. })
                    if period(*known_at) == period(at) =>
                {
                    *cost = (*cost + more).min(MAX_COST);
                }
                (
                    Action::Refund { cost, at: None },
                    Action::Refund {
                        cost: more,
                        at: None,
                    },
                ) if *known_at / grain == at / grain => {
                    *cost = (*cost + more).min(MAX_COST);
                }
                (Action::Watch, Action::Watch) | (Action::Peek, Action::Peek) => {}
                _ => continue,
            }
            *known_at = at.max(*known_at);
            return true;
        }
        false
    }

    fn into_checks(mut self, key: CounterKey, now: Millis) -> impl Iterator<Item = Check> {
        self.drop_outdated(now);
        let limit = self.limit;
        self.entries.into_iter().map(move |(mut action, at)| {
            if let Action::Record { age, .. } = &mut action {
                *age = now.saturating_sub(at);
            }
            Check::upkeep(key, limit, action)
        })
    }
}

impl Backlog {
    pub fn add(&self, check: &Check, now: Millis) {
        let (action, at) = match check.action {
            // A lease taken in an outage is short, and stays local.
            Action::Spend { .. } if check.limit.algorithm == Algorithm::Concurrency => return,
            Action::Spend { cost, .. } => (Action::Record { cost, age: 0 }, now),
            Action::Record { cost, age } => {
                (Action::Record { cost, age: 0 }, now.saturating_sub(age))
            }
            other => (other, now),
        };
        let table = &mut *self.0.lock();
        table.oldest = if table.entries == 0 {
            at
        } else {
            table.oldest.min(at)
        };
        if table
            .debts
            .get_mut(&check.key)
            .is_some_and(|debts| debts.merge(action, at))
        {
            return;
        }
        if !table.has_room(now) {
            return metrics::counter!("weir_backlog_dropped_total").increment(1);
        }
        let debts = table.debts.entry(check.key).or_insert_with(|| Debts {
            limit: check.limit,
            entries: Few::new(),
        });
        debts.entries.push((action, at));
        table.entries += 1;
    }

    /// Empties the backlog into checks whose ages are as of `now`.
    pub fn take_all(&self, now: Millis) -> Vec<Check> {
        let table = std::mem::take(&mut *self.0.lock());
        table
            .debts
            .into_iter()
            .flat_map(|(key, debts)| debts.into_checks(key, now))
            .collect()
    }

    pub fn take(&self, key: CounterKey, now: Millis) -> Vec<Check> {
        let mut table = self.0.lock();
        let Some(debts) = table.debts.swap_remove(&key) else {
            return Vec::new();
        };
        table.entries -= debts.entries.len();
        debts.into_checks(key, now).collect()
    }

    pub fn entries(&self) -> usize {
        self.0.lock().entries
    }

    pub fn is_half_full(&self) -> bool {
        self.0.lock().entries >= MAX_ENTRIES / 2
    }

    pub fn oldest(&self) -> Option<Millis> {
        let table = self.0.lock();
        (table.entries > 0).then_some(table.oldest)
    }
}

impl Table {
    fn has_room(&mut self, now: Millis) -> bool {
        if self.entries >= MAX_ENTRIES && now >= self.next_purge {
            self.debts.retain(|_, debts| {
                debts.drop_outdated(now);
                !debts.entries.is_empty()
            });
            self.entries = self.debts.values().map(|debts| debts.entries.len()).sum();
            self.next_purge = now + 1000;
        }
        self.entries < MAX_ENTRIES
    }
}
