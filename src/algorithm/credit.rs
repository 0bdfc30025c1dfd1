//! Nothing on the wire marks a call that reports a cost after the response. One that does not fit
//! must be recorded, while an ordinary call that does not fit must cost nothing. So each admitted
//! call earns a credit, and a dearer call that may be a report takes one and is recorded.

use crate::model::{Millis, Unit};

/// How long the credit of a check with cost 0 lasts. Any other lasts as long as the usage does.
pub const WATCH: Millis = 15 * Unit::Minute.millis();
/// A cost and a time share one stored field. This is above any cost, and long past as a time.
const EARLIEST_TIME: u64 = 1 << 40;

/// Admitted calls of one cost, whose reports may still come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Credit {
    pub calls: u16,
    pub cost: u64,
    /// Only where the cost is 0.
    pub until: Millis,
}

impl Credit {
    pub(super) const NONE_LEFT: Self = Self {
        calls: 0,
        cost: 1,
        until: 0,
    };

    /// For a counter that has kept no account, since all its calls had one hit of this weight.
    pub(super) fn for_usage(used: u64, weight: u32) -> Self {
        let calls = (used / u64::from(weight)).try_into().unwrap_or(u16::MAX);
        Self {
            calls,
            cost: weight.into(),
            until: 0,
        }
    }

    pub fn from_stored(cost_or_time: u64, calls: u16) -> Option<Self> {
        match cost_or_time {
            0 => None,
            cost @ ..EARLIEST_TIME => Some(Self {
                calls,
                cost,
                until: 0,
            }),
            until => Some(Self {
                calls,
                cost: 0,
                until,
            }),
        }
    }

    pub(super) fn advance(&mut self, now: Millis) {
        if self.cost == 0 && (self.until <= now || self.calls == 0) {
            *self = Self::NONE_LEFT;
        }
    }

    pub(super) fn covers(&self, cost: u64) -> bool {
        self.calls > 0 && cost > self.cost
    }

    /// Dearer calls each take a credit. The others earn one, and a cheaper one ends those before it.
    pub(super) fn admit(&mut self, cost: u64, mut calls: u16, now: Millis) {
        if cost > self.cost {
            let taken = calls.min(self.calls);
            self.calls -= taken;
            calls -= taken;
        }
        if calls > 0 {
            let earlier = if cost == self.cost { self.calls } else { 0 };
            let until = if cost == 0 { now + WATCH } else { 0 };
            *self = Self {
                calls: calls.saturating_add(earlier),
                cost,
                until,
            };
        }
        self.advance(now);
    }
}
