//! Nothing on the wire marks a call that reports a cost after the response. One that does not fit
//! must be recorded, while an ordinary call that does not fit must cost nothing. So each admitted
//! call earns a credit, and a dearer call that may be a report takes one and is recorded.

use crate::model::{Millis, Unit};

/// How long the credit of a check with cost 0 lasts. Any other lasts as long as the usage does.
pub const WATCH: Millis = 15 * Unit::Minute.millis();
/// A cost and a time share one stored field. This is above any cost, and long past as a time.
const EARLIEST_TIME: u64 = 1 << 40;
/// So that a cost fits that field, all greater ones count as this.
const DEAREST: u64 = 1 << 32;

/// Admitted calls of at most this cost, whose reports may still come.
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

    /// For a counter that has kept no account, at a call of this cost. Usage below it is taken for
    /// calls of one hit. More is likelier to come from calls that were marked, or from before an upgrade.
    pub(super) fn for_usage(used: u64, cost: u64, weight: u32) -> Self {
        let calls = if used < cost {
            used / u64::from(weight)
        } else {
            0
        };
        Self {
            calls: calls.try_into().unwrap_or(u16::MAX),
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
        self.calls > 0 && cost.min(DEAREST) > self.cost
    }

    /// Dearer calls that may be reports each take a credit, and any other call earns one.
    pub(super) fn admit(&mut self, cost: u64, mut calls: u16, may_be_reports: bool, now: Millis) {
        let cost = cost.min(DEAREST);
        if may_be_reports && cost > self.cost {
            let taken = calls.min(self.calls);
            self.calls -= taken;
            calls -= taken;
        }
        if calls > 0 {
            // Far dearer calls were themselves reports, most likely, and their credits end here.
            if self.calls == 0 || self.cost > 2 * cost + 2 {
                (self.calls, self.cost) = (0, 0);
            }
            self.calls = self.calls.saturating_add(calls);
            self.cost = self.cost.max(cost);
            self.until = if self.cost == 0 { now + WATCH } else { 0 };
        }
        self.advance(now);
    }
}
