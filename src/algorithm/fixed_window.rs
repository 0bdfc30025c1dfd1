//! A count that starts again on the clock, or on the calendar.

use super::{Hit, Tally};
use crate::model::{Calendar, Limit, MAX_COST, Millis};

#[derive(Clone, Debug, Default)]
pub struct FixedWindow {
    pub(super) used: u64,
    /// The total of the period before, for a calendar quota.
    pub(super) previous: u64,
    pub(super) end: Millis,
    /// The one that gave `end`. Another moves it, and keeps the usage.
    calendar: Calendar,
}

impl Tally for FixedWindow {
    fn advance(&mut self, limit: &Limit, now: Millis) {
        if now < self.end && self.calendar == limit.calendar {
            return;
        }
        let period = limit.period(now);
        if self.end <= now {
            let follows = limit.is_calendar_quota() && self.end == period.start;
            self.previous = if follows { self.used } else { 0 };
            self.used = 0;
        }
        (self.end, self.calendar) = (period.end, limit.calendar);
    }

    fn wait(&self, limit: &Limit, cost: u64, now: Millis) -> Millis {
        if self.used + cost <= limit.amount {
            0
        } else {
            self.end - now
        }
    }

    fn add(&mut self, limit: &Limit, hit: Hit, now: Millis) {
        if covers(limit, hit, now) {
            self.used = self.used.saturating_add(hit.cost).min(MAX_COST);
        }
    }

    fn remove(&mut self, limit: &Limit, hit: Hit, now: Millis) {
        if covers(limit, hit, now) {
            self.used = self.used.saturating_sub(hit.cost);
        }
    }

    fn remaining(&self, limit: &Limit) -> u64 {
        limit.amount.saturating_sub(self.used)
    }

    fn used(&self, _: &Limit, _: Millis) -> u64 {
        self.used
    }

    fn expiry(&self, limit: &Limit) -> Millis {
        match (self.used, self.previous) {
            (0, 0) => 0,
            // A period may be longer than its window, by a day in 30 or an hour in 24.
            (1.., _) if limit.is_calendar_quota() => self.end + limit.window.millis() / 16 * 17,
            _ => self.end,
        }
    }
}

fn covers(limit: &Limit, hit: Hit, now: Millis) -> bool {
    hit.at == now || hit.at >= limit.period(now).start
}
