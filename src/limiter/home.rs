//! Which Redis a counter lives in, and how this process stands with it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::Limiter;
use super::backlog::Backlog;
use crate::model::{Limit, Millis, Unit};
use crate::store::redis::{Redis, RedisStore};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Main,
    /// Takes the eventual limits.
    Global,
    /// Takes the limits whose window is a second.
    PerSecond,
}

/// One for each Redis in the process.
pub struct Ledger {
    purpose: Purpose,
    redis: Arc<Redis>,
    pub(super) backlog: Backlog,
    pub(super) replicas: AtomicU32,
    pub(super) round_trip_micros: AtomicU64,
    /// When the oldest hit now being written was admitted, or 0.
    pub(super) writing_since: AtomicU64,
}

/// One worker's way to one Redis.
#[derive(Clone)]
pub struct Home {
    pub ledger: Arc<Ledger>,
    pub store: RedisStore,
}

impl Ledger {
    pub(super) fn new(purpose: Purpose, redis: Arc<Redis>) -> Self {
        Self {
            purpose,
            redis,
            backlog: Backlog::default(),
            replicas: 1.into(),
            round_trip_micros: 0.into(),
            writing_since: 0.into(),
        }
    }

    pub fn replicas(&self) -> u32 {
        self.replicas.load(Relaxed)
    }

    pub fn round_trip(&self) -> Duration {
        Duration::from_micros(self.round_trip_micros.load(Relaxed))
    }

    /// Groups of hits that Redis is yet to be told of.
    pub fn backlog_entries(&self) -> usize {
        self.backlog.entries()
    }

    /// The age of the oldest such hit.
    pub fn lag(&self) -> Millis {
        let writing = Some(self.writing_since.load(Relaxed)).filter(|since| *since > 0);
        let oldest = self.backlog.oldest().into_iter().chain(writing).min();
        oldest.map_or(0, |oldest| {
            self.redis.settings.clock.now().saturating_sub(oldest)
        })
    }
}

impl Home {
    pub(super) fn new(ledger: &Arc<Ledger>) -> Self {
        Self {
            ledger: ledger.clone(),
            store: RedisStore::new(ledger.redis.clone()),
        }
    }
}

impl Limiter {
    pub fn homes(&self) -> impl Iterator<Item = &Home> {
        self.homes.iter()
    }

    pub(super) fn home_of(&self, limit: &Limit) -> &Home {
        &self.homes[home_index(&self.homes, limit)]
    }
}

pub(super) fn home_index(homes: &[Home], limit: &Limit) -> usize {
    let serving = |purpose| homes.iter().position(|home| home.ledger.purpose == purpose);
    let global = limit.eventual.then(|| serving(Purpose::Global)).flatten();
    global
        .or_else(|| serving(Purpose::PerSecond).filter(|_| limit.window == Unit::Second.into()))
        .unwrap_or(0)
}
