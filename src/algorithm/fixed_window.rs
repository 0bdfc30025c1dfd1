//! A count that starts again on the clock, or on the UTC calendar.

use super::{Hit, Tally};
use crate::model::{Limit, Millis};

#[derive(Clone, Debug, Default)]
pub struct FixedWindow {
    used: u64,
    end: Millis,
}

impl Tally for FixedWindow {
    fn advance(&mut self, limit: &Limit, now: Millis) {
        if self.end <= now {
            *self = Self {
                used: 0,
                end: limit.window.period_end(now),
            };
        }
    }

    fn wait(&self, limit: &Limit, cost: u64, now: Millis) -> Millis {
        if self.used.saturating_add(cost) <= limit.amount.into() {
            0
        } else {
            self.end - now
        }
    }

    fn add(&mut self, limit: &Limit, hit: Hit, now: Millis) {
        if self.covers(limit, hit, now) {
            self.used = self.used.saturating_add(hit.cost);
        }
    }

    fn remove(&mut self, limit: &Limit, hit: Hit, now: Millis) {
        if self.covers(limit, hit, now) {
            self.used = self.used.saturating_sub(hit.cost);
        }
    }

    fn remaining(&self, limit: &Limit) -> u64 {
        u64::from(limit.amount).saturating_sub(self.used)
    }

    fn used(&self, _: &Limit, _: Millis) -> u64 {
        self.used
    }

    fn expiry(&self, _: &Limit) -> Millis {
        if self.used == 0 { 0 } else { self.end }
    }
}

impl FixedWindow {
    fn covers(&self, limit: &Limit, hit: Hit, now: Millis) -> bool {
        hit.at == now || limit.window.period_end(hit.at) == self.end
    }
}
