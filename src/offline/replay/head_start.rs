//! A log begins with counters already in use. Each line says how much, so the replay starts from there.

use crate::model::{Action, Algorithm, Limit, Millis};
use crate::telemetry::trail::Counter;

/// What a sliding window had before the log began. When each hit leaves it shows only in later lines.
#[derive(Clone, Copy)]
pub struct HeadStart {
    left: u64,
    charged_since: u64,
}

/// For a counter's first call, what to add before it.
pub fn begin(
    limit: &Limit,
    logged: &Counter,
    began: Millis,
    now: Millis,
) -> Option<(Action, Option<HeadStart>)> {
    let cost = logged.used.saturating_sub(logged.charged);
    // A calendar month can be longer than its window.
    if cost == 0 || now >= began + limit.retention() * 32 / 30 {
        return None;
    }
    match limit.algorithm {
        Algorithm::SlidingWindow => {
            let head_start = HeadStart {
                left: cost,
                charged_since: logged.charged,
            };
            Some((
                Action::Record {
                    cost,
                    at: began.saturating_sub(1),
                },
                Some(head_start),
            ))
        }
        Algorithm::FixedWindow | Algorithm::TokenBucket { .. } => {
            Some((Action::Record { cost, at: now }, None))
        }
        Algorithm::LeakyBucket { .. } | Algorithm::Concurrency => None,
    }
}

impl HeadStart {
    /// For a later call, what has left the window since.
    pub fn shrink(&mut self, logged: &Counter, began: Millis) -> Option<Action> {
        self.charged_since = self.charged_since.saturating_add(logged.charged);
        let left = logged
            .used
            .saturating_sub(self.charged_since)
            .min(self.left);
        let gone = std::mem::replace(&mut self.left, left) - left;
        (gone > 0).then_some(Action::Refund {
            cost: gone,
            at: Some(began.saturating_sub(1)),
        })
    }
}
