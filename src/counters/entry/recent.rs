//! What Redis has just said of a key in a denied call. It answers a flood of the same call.

use crate::model::{Action, Algorithm, Charging, Check, Millis, Reading, Standing};

/// A refund on another replica may lift a denial, so Redis is asked again after this long.
pub(super) const RECHECK: Millis = 500;

/// Its times are on this replica's clock.
pub(super) struct RecentReading {
    cost: u64,
    standing: Standing,
    remaining: u64,
    turn_at: Millis,
    reset_at: Millis,
    fresh_until: Millis,
    /// How far the store's clock is ahead.
    skew: i64,
}

/// 0 for a `Watch`. No other action's reading is kept.
fn cost_of(check: &Check) -> Option<u64> {
    match check.action {
        Action::Spend { cost, charging, .. } if charging != Charging::Always => Some(cost),
        Action::Watch { .. } => Some(0),
        _ => None,
    }
}

/// For how long the same check would read the same, in a call that is denied.
pub(super) fn freshness(check: &Check, reading: &Reading) -> Millis {
    // A slot may be released at any moment.
    if reading.is_charged()
        || cost_of(check).is_none()
        || check.limit.algorithm == Algorithm::Concurrency
    {
        return 0;
    }
    match reading.standing {
        // Each such denial is a strike, which Redis must see.
        Standing::Over if check.limit.penalty.is_some() => 0,
        Standing::Over | Standing::Blocked => reading.retry_after(&check.limit).min(RECHECK),
        Standing::Fits => RECHECK,
    }
}

impl RecentReading {
    pub fn new(check: &Check, reading: &Reading, fresh_until: Millis, now: Millis) -> Self {
        Self {
            cost: cost_of(check).unwrap_or(0),
            standing: reading.standing,
            remaining: reading.remaining,
            turn_at: now + reading.wait,
            reset_at: now + reading.reset,
            fresh_until,
            skew: reading.at as i64 - now as i64,
        }
    }

    pub fn is_stale(&self, now: Millis) -> bool {
        self.fresh_until <= now
    }

    pub fn recall(&self, check: &Check, now: Millis) -> Option<Reading> {
        let applies = !self.is_stale(now) && cost_of(check) == Some(self.cost);
        applies.then(|| Reading {
            standing: self.standing,
            remaining: self.remaining,
            wait: self.turn_at.saturating_sub(now),
            reset: self.reset_at.saturating_sub(now),
            at: now.saturating_add_signed(self.skew),
            ..Reading::default()
        })
    }
}
