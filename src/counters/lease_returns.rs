//! What returned leases show: whether Envoy sends each back to the replica that granted it, and
//! how long requests take.

use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering::Relaxed};

use crate::model::Millis;

/// It takes this many of a replica's own leases in a row to outweigh one of another's.
const STRANGER: i32 = 32;

#[derive(Clone, Copy, Default)]
pub struct LeaseReturns {
    /// Above 0 while they come back here.
    score: i32,
    pub durations: Option<Durations>,
}

/// With no lock. Of two durations that are noted at once, one may be lost, which an average can bear.
#[derive(Default)]
pub struct SharedLeaseReturns {
    score: AtomicI32,
    has_durations: AtomicBool,
    shortest: AtomicU32,
    usual: AtomicU32,
}

impl SharedLeaseReturns {
    /// `come_back_here` is what is assumed until the first one returns.
    pub fn new(come_back_here: bool) -> Self {
        Self {
            score: i32::from(come_back_here).into(),
            ..Self::default()
        }
    }

    pub fn note(&self, is_own: bool, duration: Option<Millis>) {
        let scored = |score: i32| {
            if is_own {
                (score + 1).min(1)
            } else {
                -STRANGER
            }
        };
        self.score.update(Relaxed, Relaxed, scored);
        if let Some(duration) = duration {
            let durations = Durations::with(self.get().durations, duration);
            self.shortest.store(durations.shortest.to_bits(), Relaxed);
            self.usual.store(durations.usual.to_bits(), Relaxed);
            self.has_durations.store(true, Relaxed);
        }
    }

    pub fn get(&self) -> LeaseReturns {
        let [shortest, usual] =
            [&self.shortest, &self.usual].map(|bits| f32::from_bits(bits.load(Relaxed)));
        LeaseReturns {
            score: self.score.load(Relaxed),
            durations: self
                .has_durations
                .load(Relaxed)
                .then_some(Durations { shortest, usual }),
        }
    }
}

impl LeaseReturns {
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
