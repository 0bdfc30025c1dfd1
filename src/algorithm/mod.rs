//! The counting arithmetic: pure, with time passed in. `counters/redis/lua/` is its twin.

mod bucket;
mod concurrency;
mod counter;
mod credit;
mod fixed_window;
mod sliding_window;

pub use bucket::level_as_hit;
pub use counter::Counter;
pub use credit::{Credit, WATCH};

use crate::model::{Limit, Millis};

/// Usage to add or to take back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hit {
    pub cost: u64,
    /// Never later than now.
    pub at: Millis,
    pub lease: u64,
}

impl Hit {
    pub fn new(cost: u64, at: Millis) -> Self {
        Self { cost, at, lease: 0 }
    }
}

/// One way to count. Every method but `advance` may assume that it has just been called.
trait Tally {
    /// Forgets whatever has run out by `now`.
    fn advance(&mut self, limit: &Limit, now: Millis);

    /// The time until the turn of `cost`, which is within the limit's capacity.
    fn wait(&self, limit: &Limit, cost: u64, now: Millis) -> Millis;

    fn add(&mut self, limit: &Limit, hit: Hit, now: Millis);

    fn remove(&mut self, limit: &Limit, hit: Hit, now: Millis);

    fn remaining(&self, limit: &Limit) -> u64;

    /// The hits that count, overdraft included. A tally that keeps their times leaves out those
    /// up to `since`.
    fn used(&self, limit: &Limit, since: Millis) -> u64;

    /// The moment from which this tally is as good as a new one.
    fn expiry(&self, limit: &Limit) -> Millis;
}
