//! The token bucket and the leaky bucket: one level that drains at the limit's rate. A token
//! bucket admits while the level stays within `burst`; a leaky one gives a call its turn when
//! the level ahead of it has drained.

use super::{Hit, Tally};
use crate::model::{Algorithm, Limit, Millis};

#[derive(Clone, Debug, Default)]
pub struct Bucket {
    /// In hits × window, of which `amount` drain each millisecond. That keeps it a whole number,
    /// so no error builds up. It is a double because Lua's numbers are.
    level: f64,
    at: Millis,
}

/// The limit's amount, window and capacity.
fn terms(limit: &Limit) -> (f64, f64, f64) {
    (
        limit.amount as f64,
        limit.window.millis() as f64,
        limit.capacity() as f64,
    )
}

fn is_leaky(limit: &Limit) -> bool {
    matches!(limit.algorithm, Algorithm::LeakyBucket { .. })
}

/// As in a window, an overdraft is forgiven one window later.
fn ceiling(limit: &Limit, queue: Millis) -> f64 {
    let (amount, window, capacity) = terms(limit);
    (capacity + amount) * window + queue as f64 * amount
}

/// The one hit that, of whole cost, would have drained to `level` by `now`.
pub fn level_as_hit(limit: &Limit, level: f64, now: Millis) -> Hit {
    let (amount, window, _) = terms(limit);
    let cost = (level / window).ceil();
    let age = if amount > 0.0 {
        (cost * window - level) / amount
    } else {
        0.0
    };
    Hit::new(cost as u64, now.saturating_sub(age as Millis))
}

impl Bucket {
    pub fn as_hit(&self, limit: &Limit) -> Hit {
        level_as_hit(limit, self.level, self.at)
    }
}

impl Tally for Bucket {
    fn advance(&mut self, limit: &Limit, now: Millis) {
        let drained = now.saturating_sub(self.at) as f64 * limit.amount as f64;
        // The limit may have been lowered. Other callers may wait longer than this one.
        let ceiling = ceiling(limit, if is_leaky(limit) { Limit::MAX_DELAY } else { 0 });
        *self = Self {
            level: (self.level - drained).clamp(0.0, ceiling),
            at: now,
        };
    }

    fn wait(&self, limit: &Limit, cost: u64, _: Millis) -> Millis {
        let (amount, window, capacity) = terms(limit);
        let room = if is_leaky(limit) {
            0.0
        } else {
            (capacity - cost as f64) * window
        };
        ((self.level - room).max(0.0) / amount).ceil() as Millis
    }

    fn add(&mut self, limit: &Limit, hit: Hit, now: Millis) {
        let (amount, window, _) = terms(limit);
        // A late hit has drained only if nothing else was draining.
        let idle = if self.level > 0.0 { 0 } else { now - hit.at };
        let undrained = (hit.cost as f64 * window - idle as f64 * amount).max(0.0);
        self.level =
            (self.level + undrained).min(ceiling(limit, limit.max_delay()).max(self.level));
    }

    fn remove(&mut self, limit: &Limit, hit: Hit, _: Millis) {
        self.level = (self.level - hit.cost as f64 * limit.window.millis() as f64).max(0.0);
    }

    fn remaining(&self, limit: &Limit) -> u64 {
        let (amount, window, capacity) = terms(limit);
        let room = if is_leaky(limit) {
            limit.max_delay() as f64 * amount + window
        } else {
            capacity * window
        };
        ((room - self.level) / window).floor().clamp(0.0, capacity) as u64
    }

    fn used(&self, limit: &Limit, _: Millis) -> u64 {
        (self.level / limit.window.millis() as f64).ceil() as u64
    }

    fn expiry(&self, limit: &Limit) -> Millis {
        self.at + (self.level / limit.amount.max(1) as f64).ceil() as Millis
    }
}
