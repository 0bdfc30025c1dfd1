//! What Redis last said of the keys in denied calls. It keeps a flood away from Redis, and an
//! exhausted key denied through an outage.

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::model::{Algorithm, Charge, Check, CounterKey, Few, Millis, Reading, Standing, admits};

/// A refund or reset on another replica may lift a denial, so Redis is asked again after this long.
pub(super) const RECHECK: Millis = 500;
const MAX_KEYS: usize = 50_000;

#[derive(Default)]
pub(super) struct Denials(Mutex<Table>);

#[derive(Default)]
struct Table {
    notes: HashMap<CounterKey, Note>,
    next_purge: Millis,
}

struct Note {
    check: Check,
    reading: Reading,
    learned: Millis,
    /// Until then, the same check would read the same.
    fresh_until: Millis,
}

impl Note {
    fn aged(&self, now: Millis) -> Reading {
        let age = now.saturating_sub(self.learned);
        let (wait, reset) = (
            self.reading.wait.saturating_sub(age),
            self.reading.reset.saturating_sub(age),
        );
        Reading {
            wait,
            reset,
            charge: Charge::Nothing,
            created: false,
            ..self.reading
        }
    }

    fn is_worth_keeping(&self, now: Millis) -> bool {
        let reading = self.aged(now);
        now < self.fresh_until
            || !reading.fits() && reading.wait > 0
            || reading.remaining == 0 && reading.reset > 0
    }
}

impl Denials {
    /// The readings of a call that is known to be denied. Every check must be known: an unknown one
    /// might have the longer wait.
    pub fn recall(&self, checks: &[Check], now: Millis) -> Option<Few<Reading>> {
        let table = self.0.lock();
        let recall = |check: &Check| {
            let note = table.notes.get(&check.key)?;
            (now < note.fresh_until && note.check == *check).then(|| note.aged(now))
        };
        let readings: Few<_> = checks.iter().map(recall).collect::<Option<_>>()?;
        (!admits(
            checks
                .iter()
                .zip(&readings)
                .map(|(check, reading)| (check.role, reading.fits())),
        ))
        .then_some(readings)
    }

    /// For an outage: the denial that this check is sure to meet.
    pub fn still_exhausted(&self, check: &Check, now: Millis) -> Option<Reading> {
        let table = self.0.lock();
        let note = table
            .notes
            .get(&check.key)
            .filter(|note| note.check.limit == check.limit)?;
        let reading = note.aged(now);
        if !reading.fits()
            && check.demand() >= note.check.demand()
            && reading.retry_after(&check.limit) > 0
        {
            return Some(reading);
        }
        let standing = if reading.fits() {
            Standing::Over
        } else {
            reading.standing
        };
        let reading = Reading {
            standing,
            wait: reading.reset,
            ..reading
        };
        (reading.remaining == 0 && reading.retry_after(&check.limit) > 0).then_some(reading)
    }

    /// Redis read the counter at some moment between `asked` and `now`.
    pub fn learn(
        &self,
        check: &Check,
        reading: &Reading,
        admitted: bool,
        asked: Millis,
        now: Millis,
    ) {
        // A slot may be released at any moment.
        if check.limit.algorithm == Algorithm::Concurrency {
            return;
        }
        if check.demand().is_none() {
            return self.forget(check.key);
        }
        let fresh_for = match reading.standing {
            // Repeating these changes the counter, so Redis must see each.
            _ if reading.charge == Charge::Regardless => 0,
            Standing::Over if check.limit.penalty.is_some() => 0,
            Standing::Over | Standing::Blocked => reading.retry_after(&check.limit).min(RECHECK),
            Standing::Fits if check.demand() > Some(reading.remaining.into()) => 0,
            Standing::Fits => RECHECK,
        };
        let note = Note {
            check: *check,
            reading: *reading,
            learned: now,
            fresh_until: asked + fresh_for,
        };
        let mut table = self.0.lock();
        if let Some(known) = table.notes.get_mut(&check.key) {
            *known = note;
        } else if (!admitted || reading.remaining == 0) && table.has_room(now) {
            table.notes.insert(check.key, note);
        }
    }

    pub fn forget(&self, key: CounterKey) {
        self.0.lock().notes.remove(&key);
    }
}

impl Table {
    fn has_room(&mut self, now: Millis) -> bool {
        if now >= self.next_purge {
            self.notes.retain(|_, note| note.is_worth_keeping(now));
            self.next_purge = now + 2 * RECHECK;
        }
        self.notes.len() < MAX_KEYS
    }
}
