//! What commands have said: for each override, the latest word. Replicas may hear them in any
//! order, and any number of times, and end up with the same.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::{Override, OverrideId, Table};
use crate::model::Millis;

/// What has run out stays in the log for this long, so that no replica takes it for lost.
const GRACE: Millis = 5000;

/// One command, as it is stored.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    /// Of two for one override, the greater stands.
    stamp: u64,
    /// It outlasts whatever it replaced, which a replica that was cut off could bring back.
    kept_until: Millis,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_lifted: bool,
    #[serde(rename = "override")]
    subject: Arc<Override>,
}

impl Record {
    /// About what it takes of a replica's memory, with its places in the ledger and the table.
    fn bytes(&self) -> usize {
        let conditions = self.subject.conditions.iter();
        let conditions: usize = conditions.map(|each| 80 + each.key.len()).sum();
        340 + conditions + self.subject.reason.as_deref().map_or(0, str::len)
    }
}

struct Held {
    record: Record,
    /// In the shared log, if it is known to be there.
    position: Option<u64>,
}

#[derive(Default)]
pub struct Ledger {
    held: HashMap<OverrideId, Held>,
    /// Of domains and limits. Each is kept once, which keeps it in the cache too.
    names: HashSet<Arc<str>>,
    bytes: usize,
    next_expiry: Millis,
    /// The positions of records that no longer matter, and from when each may be deleted.
    obsolete: Vec<(Millis, u64)>,
    /// Since the last `publish`.
    added: Vec<Arc<Override>>,
    removed: Vec<Arc<Override>>,
}

impl Ledger {
    pub fn len(&self) -> usize {
        self.held.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn has(&self, subject: &Override) -> bool {
        self.held.contains_key(&subject.id())
    }

    /// The record that would set this override, or lift it.
    pub fn draft(&self, subject: Arc<Override>, is_lifted: bool, now: Millis) -> Record {
        let earlier = self.held.get(&subject.id()).map(|held| &held.record);
        // Two replicas may write in one millisecond.
        let stamp = now * 1000 + rand::random_range(0..1000);
        Record {
            stamp: stamp.max(earlier.map_or(0, |earlier| earlier.stamp + 1)),
            kept_until: subject
                .until
                .max(earlier.map(|earlier| earlier.kept_until))
                .unwrap_or(now),
            is_lifted,
            subject,
        }
    }

    pub fn take(&mut self, mut record: Record, position: Option<u64>) {
        let subject = Arc::make_mut(&mut record.subject);
        for name in [&mut subject.domain].into_iter().chain(&mut subject.limit) {
            self.names.insert(name.clone());
            *name = self.names.get(name).unwrap_or(name).clone();
        }
        let id = record.subject.id();
        match self.held.get_mut(&id) {
            Some(held) if held.record.stamp == record.stamp => held.position = position,
            Some(held) if held.record.stamp > record.stamp => {
                self.obsolete.extend(position.map(|position| (0, position)));
            }
            _ => {
                self.bytes += record.bytes();
                self.next_expiry = self.next_expiry.min(record.kept_until);
                self.added
                    .extend((!record.is_lifted).then(|| record.subject.clone()));
                if let Some(replaced) = self.held.insert(id, Held { record, position }) {
                    self.discard(replaced, 0);
                }
            }
        }
    }

    fn discard(&mut self, Held { record, position }: Held, deletable_at: Millis) {
        self.bytes -= record.bytes();
        self.obsolete
            .extend(position.map(|position| (deletable_at, position)));
        self.removed
            .extend((!record.is_lifted).then_some(record.subject));
    }

    pub fn expire(&mut self, now: Millis) {
        if now < self.next_expiry {
            return;
        }
        let expired: Vec<_> = self
            .held
            .extract_if(|_, held| held.record.kept_until <= now)
            .collect();
        for (_, held) in expired {
            let deletable_at = held.record.kept_until + GRACE;
            self.discard(held, deletable_at);
        }
        let ends = self.held.values().map(|held| held.record.kept_until);
        self.next_expiry = ends.min().unwrap_or(Millis::MAX);
    }

    /// Brings the table up to date.
    pub fn publish(&mut self, table: &Table) {
        table.update(
            &std::mem::take(&mut self.removed),
            &std::mem::take(&mut self.added),
        );
    }

    /// Positions to delete from the log.
    pub fn obsolete(&self, now: Millis) -> impl Iterator<Item = u64> {
        let due = self.obsolete.iter().filter(move |(from, _)| *from <= now);
        due.map(|(_, position)| *position)
    }

    /// The first `count` of `obsolete(now)` are gone.
    pub fn note_deleted(&mut self, now: Millis, count: usize) {
        self.obsolete
            .extract_if(.., |(from, _)| *from <= now)
            .take(count)
            .for_each(drop);
    }

    /// The log has lost records, and it is not known which.
    pub fn forget_positions(&mut self) {
        for held in self.held.values_mut() {
            held.position = None;
        }
    }

    /// Those that the log may lack.
    pub fn unplaced(&self) -> impl Iterator<Item = &Record> {
        let unplaced = self.held.values().filter(|held| held.position.is_none());
        unplaced.map(|held| &held.record)
    }
}
