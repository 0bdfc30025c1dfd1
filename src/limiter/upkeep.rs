//! The limiter's work between calls: writing the backlog to Redis, and counting replicas.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use super::{Limiter, Shared};
use crate::model::{Check, Unanswered, fingerprint};
use crate::store::Store;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// A replica that died without a word is counted for this many heartbeats.
const MISSED_BEATS: u32 = 5;
/// Small, so that live calls get their turns in between.
const CHUNK: usize = 64;

impl Shared {
    pub fn replicas(&self) -> u32 {
        self.replicas.load(Ordering::Relaxed)
    }

    pub fn backlog_entries(&self) -> usize {
        self.backlog.entries()
    }

    /// Sends checks that no caller waits for. Each runs at most once: one that certainly did not
    /// run joins the backlog, and one in doubt is dropped.
    pub(super) async fn deliver(self: Arc<Self>, store: Store, checks: Vec<Check>) {
        let made = self.settings.clock.now();
        for chunk in checks.chunks(CHUNK) {
            let answers = store.decide(chunk, Instant::now() + self.settings.store_timeout.max(HEARTBEAT)).await;
            for (check, answer) in chunk.iter().zip(answers) {
                match answer {
                    Ok(_) => {}
                    Err(Unanswered::NotRun) => self.backlog.add(*check, made),
                    Err(Unanswered::InDoubt) => metrics::counter!("weir_backlog_dropped_total").increment(1),
                }
            }
        }
    }
}

impl Limiter {
    /// For every worker, so that whichever reaches Redis first tells it what it missed. Never returns.
    pub async fn keep_writing_back(self: Arc<Self>) {
        let Store::Redis(redis) = &self.store else { return };
        loop {
            let _ = timeout(HEARTBEAT / 4, redis.redis().health.improved()).await;
            if redis.is_connected() {
                self.write_back().await;
            }
        }
    }

    pub async fn write_back(&self) {
        let checks = self.shared.backlog.take(self.shared.settings.clock.now());
        self.shared.clone().deliver(self.store.clone(), checks).await;
    }

    /// For one worker. Never returns.
    pub async fn keep_counting_replicas(self: Arc<Self>) {
        // The most of the last few, since after an outage the first replica back finds itself alone.
        let mut recent = VecDeque::new();
        loop {
            let count = self.sign_roster(HEARTBEAT * MISSED_BEATS).await;
            if let Some(count) = count {
                recent.push_front(count);
                recent.truncate(3);
                self.shared.replicas.store(recent.iter().copied().fold(1, u32::max), Ordering::Relaxed);
            }
            sleep(if count.is_some() { HEARTBEAT } else { HEARTBEAT / 10 }).await;
        }
    }

    pub async fn leave_roster(&self) {
        self.sign_roster(Duration::ZERO).await;
    }

    /// Services that share a Redis but not their domains are not each other's replicas.
    async fn sign_roster(&self, stay: Duration) -> Option<u32> {
        let Store::Redis(redis) = &self.store else { return None };
        let active = self.shared.rules.active();
        let domains: Vec<_> = active.rules.domains().iter().map(|domain| &*domain.name).collect();
        redis.sign_roster(&fingerprint(domains.join("\n").as_bytes()), self.shared.replica_id, stay).await
    }
}
