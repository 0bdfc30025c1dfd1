//! Who was denied in the last hour, and by which limit, in fixed memory. A newcomer who finds its
//! bucket full takes the place of whoever there was denied least.

use serde::{Deserialize, Serialize};

use super::caller::Caller;
use super::{Label, Sought};
use crate::model::{Millis, Unit};
use crate::overrides::Condition;
use crate::sharded::Sharded;

/// Full, they take about 1.4 MB.
const BUCKETS: usize = 256;
const WAYS: usize = 8;
pub const MINUTES: u64 = 60;

#[derive(Default)]
pub struct Denials(Sharded<Vec<Row>, BUCKETS>);

struct Row {
    hash: u64,
    last: Millis,
    /// A ring, which ends at the minute of `last`.
    by_minute: [u32; MINUTES as usize],
    caller: Caller,
    cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cause {
    /// The limit's name and amount, or what else refused the call.
    pub limit: String,
    pub verdict: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    /// The calls passed, since the limit is in shadow mode.
    pub shadow: bool,
    /// The limit is that of another descriptor in the call.
    pub is_indirect: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Denied {
    /// Among very many callers it may be too low, never too high.
    pub count: u64,
    pub seconds_ago: u64,
    #[serde(flatten)]
    pub label: Label,
    #[serde(flatten)]
    pub cause: Cause,
}

fn minute_of(time: Millis) -> u64 {
    time / Unit::Minute.millis()
}

impl Row {
    fn add(&mut self, now: Millis) {
        let (then, last) = (minute_of(self.last), self.last.max(now));
        for minute in (then + 1..=minute_of(last)).take(MINUTES as usize) {
            self.by_minute[(minute % MINUTES) as usize] = 0;
        }
        let count = &mut self.by_minute[(minute_of(last) % MINUTES) as usize];
        (*count, self.last) = (count.saturating_add(1), last);
    }

    /// In so many minutes, the present one included.
    fn count(&self, minutes: u64, now: Millis) -> u64 {
        let first = (minute_of(now.max(self.last)) + 1).saturating_sub(minutes);
        let counts = (first..=minute_of(self.last))
            .map(|minute| self.by_minute[(minute % MINUTES) as usize]);
        counts.map(u64::from).sum()
    }
}

impl Denials {
    pub(super) fn record(
        &self,
        hash: u64,
        now: Millis,
        describe: impl FnOnce() -> (Caller, Cause),
    ) {
        let mut rows = self.0.lock(hash);
        if let Some(row) = rows.iter_mut().find(|row| row.hash == hash) {
            return row.add(now);
        }
        if rows.len() == WAYS {
            let worth = |index: &usize| (rows[*index].count(MINUTES, now), rows[*index].last);
            let least = (0..WAYS).min_by_key(worth).unwrap_or(0);
            rows.swap_remove(least);
        }
        let (caller, cause) = describe();
        let mut row = Row {
            hash,
            last: now,
            by_minute: [0; _],
            caller,
            cause,
        };
        row.add(now);
        rows.push(row);
    }

    /// Those of the last minutes whose descriptors have these entries, in no order.
    pub fn of(&self, entries: &[Sought], minutes: u64, now: Millis) -> Vec<Denied> {
        let mut denials = Vec::new();
        for bucket in self.0.lock_each() {
            for row in bucket.iter() {
                let count = row.count(minutes, now);
                if count > 0
                    && entries
                        .iter()
                        .all(|sought| row.caller.find(sought).is_some())
                {
                    let seconds_ago = now.saturating_sub(row.last) / 1000;
                    denials.push(Denied {
                        count,
                        seconds_ago,
                        label: row.caller.label(),
                        cause: row.cause.clone(),
                    });
                }
            }
        }
        denials
    }

    pub fn find_entry(&self, sought: &Sought) -> Option<Condition> {
        self.0.lock_each().find_map(|bucket| {
            bucket
                .iter()
                .find_map(|row| row.caller.find(sought).cloned())
        })
    }
}
