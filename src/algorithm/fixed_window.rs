//! A count that starts again on the clock, or on the UTC calendar.

use jiff::tz::Offset;
use jiff::{Timestamp, ToSpan};

use super::{Hit, Tally};
use crate::model::{Limit, Millis, Unit, Window};

#[derive(Clone, Debug, Default)]
pub struct FixedWindow {
    used: u64,
    end: Millis,
}

impl Tally for FixedWindow {
    fn advance(&mut self, limit: &Limit, now: Millis) {
        if self.end <= now {
            *self = Self { used: 0, end: period_end(limit.window, now) };
        }
    }

    fn wait(&self, limit: &Limit, cost: u64, now: Millis) -> Millis {
        if cost <= self.remaining(limit) { 0 } else { self.end - now }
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

    fn expiry(&self, _: &Limit) -> Millis {
        if self.used == 0 { 0 } else { self.end }
    }
}

impl FixedWindow {
    fn covers(&self, limit: &Limit, hit: Hit, now: Millis) -> bool {
        hit.at == now || period_end(limit.window, hit.at) == self.end
    }
}

fn period_end(window: Window, at: Millis) -> Millis {
    if window.months() > 0 {
        return calendar_period_end(window.months(), at).expect("the clock is before the year 9999");
    }
    // The epoch was a Thursday, and weeks start on Monday.
    let shift = if window.millis() == Unit::Week.millis() { 3 * Unit::Day.millis() } else { 0 };
    at + window.millis() - (at + shift) % window.millis()
}

fn calendar_period_end(months: u8, at: Millis) -> Result<Millis, jiff::Error> {
    let today = Offset::UTC.to_datetime(Timestamp::from_millisecond(at as i64)?).date();
    let start = if months == 1 { today.first_of_month() } else { today.first_of_year() };
    let end = start.checked_add(i64::from(months).months())?;
    Ok(Offset::UTC.to_timestamp(end.into())?.as_millisecond() as Millis)
}
