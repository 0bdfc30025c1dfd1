//! What returned leases show: whether Envoy sends each back to the replica that granted it, and
//! how long requests take.

use crate::model::Millis;

/// It takes this many of a replica's own leases in a row to outweigh one of another's.
const STRANGER: i32 = 32;

#[derive(Clone, Copy, Default)]
pub struct LeaseReturns {
    /// Above 0 while they come back here.
    score: i32,
    pub durations: Option<Durations>,
}

impl LeaseReturns {
    pub fn note(&mut self, is_own: bool, duration: Option<Millis>) {
        self.score = if is_own {
            (self.score + 1).min(1)
        } else {
            -STRANGER
        };
        if let Some(duration) = duration {
            self.durations = Some(Durations::with(self.durations, duration));
        }
    }

    pub fn come_back_here(&self) -> bool {
        self.score > 0
    }
}

/// Of recent requests, in milliseconds.
#[derive(Clone, Copy)]
pub struct Durations {
    pub shortest: f32,
    pub usual: f32,
}

impl Durations {
    pub fn with(known: Option<Self>, duration: Millis) -> Self {
        let duration = duration as f32;
        let Some(Self { shortest, usual }) = known else {
            return Self {
                shortest: duration,
                usual: duration,
            };
        };
        Self {
            // It creeps up, or one odd request would count for ever.
            shortest: duration.min(shortest + (duration - shortest) / 256.0),
            usual: usual + (duration - usual) / 8.0,
        }
    }
}
