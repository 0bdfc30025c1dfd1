//! The limiter's work between calls: writing the backlog to Redis, and counting replicas.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::home::home_index;
use super::{Home, Limiter, Shared};
use crate::model::{Action, Algorithm, Check, Unanswered, fingerprint};
use crate::store::redis::Wait;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// A replica that died without a word is counted for this many heartbeats.
const MISSED_BEATS: u32 = 5;
/// Checks in one job, and in one wave of jobs. Live calls get their turns between waves.
const CHUNK: usize = 64;
const WAVE: usize = 2048;

/// A sliding window takes a hit far more cheaply at its end, and merges that much anyway.
fn with_age_rounded(check: &Check) -> Check {
    match (check.action, check.limit.algorithm) {
        (Action::Record { cost, age }, Algorithm::SlidingWindow)
            if age <= check.limit.window.grain().min(1000) =>
        {
            Check {
                action: Action::Record { cost, age: 0 },
                ..*check
            }
        }
        _ => *check,
    }
}

impl Shared {
    /// Sends checks that no caller waits for. Each runs at most once: one that certainly did not
    /// run joins the backlog, and one in doubt is dropped.
    pub(super) async fn deliver(self: Arc<Self>, home: Home, checks: Vec<Check>) {
        let made = self.settings.clock.now();
        for wave in checks.chunks(WAVE) {
            let wait = Wait::until(Instant::now() + self.settings.store_timeout.max(HEARTBEAT));
            let rounded: Vec<_> = wave.iter().map(with_age_rounded).collect();
            let answers = join_all(
                rounded
                    .chunks(CHUNK)
                    .map(|chunk| home.store.decide(chunk, &wait)),
            )
            .await;
            let now = self.settings.clock.now();
            for (check, answer) in wave.iter().zip(answers.into_iter().flatten()) {
                match answer {
                    Ok(reading) => self.allowances.learn(check, Some(&reading), now),
                    Err(Unanswered::NotRun) => home.ledger.backlog.add(check, made),
                    Err(Unanswered::InDoubt) => {
                        self.allowances.learn(check, None, now);
                        metrics::counter!("weir_backlog_dropped_total").increment(1);
                    }
                }
            }
        }
    }

    async fn write_back(self: Arc<Self>, home: Home) {
        let Some(oldest) = home
            .ledger
            .backlog
            .oldest()
            .filter(|_| home.store.is_connected())
        else {
            return;
        };
        home.ledger.writing_since.store(oldest, Relaxed);
        self.clone()
            .deliver(
                home.clone(),
                home.ledger.backlog.take_all(self.settings.clock.now()),
            )
            .await;
        home.ledger.writing_since.store(0, Relaxed);
    }
}

impl Limiter {
    pub(super) fn send(&self, home: &Home, checks: Vec<Check>) {
        self.errands
            .spawn(self.shared.clone().deliver(home.clone(), checks));
    }

    /// The checks must all have one home.
    pub(super) fn send_when_known(
        &self,
        checks: impl Future<Output = Vec<Check>> + Send + 'static,
    ) {
        let (shared, homes) = (self.shared.clone(), self.homes.clone());
        self.errands.spawn(async move {
            let checks = checks.await;
            let Some(first) = checks.first() else { return };
            shared
                .deliver(homes[home_index(&homes, &first.limit)].clone(), checks)
                .await;
        });
    }

    /// For every worker, so that whichever is first to reach Redis after an outage tells it what
    /// it missed before deciding anything. Never returns.
    pub async fn write_back_after_outages(self: Arc<Self>) {
        let follow = async |home: &Home| loop {
            home.store.redis().health.connected().await;
            self.errands
                .spawn(self.shared.clone().write_back(home.clone()));
        };
        join_all(self.homes.iter().map(follow)).await;
    }

    /// For one worker. Never returns.
    pub async fn keep_in_sync(self: Arc<Self>) {
        let sync = async |home: &Home| loop {
            let writing = self
                .errands
                .spawn(self.shared.clone().write_back(home.clone()));
            sleep(self.shared.settings.sync_interval).await;
            let _ = writing.await;
            self.shared
                .allowances
                .evict_idle(self.shared.settings.clock.now());
        };
        join_all(
            self.homes
                .iter()
                .map(|home| async { tokio::join!(sync(home), self.keep_counting_replicas(home)) }),
        )
        .await;
    }

    async fn keep_counting_replicas(&self, home: &Home) {
        // The most of the last few, since after an outage the first replica back finds itself alone.
        let mut recent = VecDeque::new();
        loop {
            let started = Instant::now();
            let Some(count) = self.sign_roster(home, HEARTBEAT * MISSED_BEATS).await else {
                sleep(HEARTBEAT / 20).await;
                continue;
            };
            recent.push_front((count, started.elapsed()));
            recent.truncate(3);
            home.ledger.replicas.store(
                recent.iter().map(|(count, _)| *count).fold(1, u32::max),
                Relaxed,
            );
            let round_trip = recent
                .iter()
                .map(|(_, time)| *time)
                .min()
                .unwrap_or_default();
            home.ledger
                .round_trip_micros
                .store(round_trip.as_micros() as u64, Relaxed);
            sleep(HEARTBEAT).await;
        }
    }

    /// After this worker's last call: sees its hits into Redis, if that can be done in time.
    pub async fn finish(&self) {
        for home in &self.homes {
            self.errands
                .spawn(self.shared.clone().write_back(home.clone()));
        }
        self.errands.close();
        let _ = timeout(2 * HEARTBEAT, self.errands.wait()).await;
    }

    pub async fn leave(&self) {
        let leave = async |home: &Home| {
            home.store.redis().health.close();
            self.sign_roster(home, Duration::ZERO).await
        };
        join_all(self.homes.iter().map(leave)).await;
    }

    /// Services that share a Redis but not their domains are not each other's replicas.
    async fn sign_roster(&self, home: &Home, stay: Duration) -> Option<u32> {
        let group = fingerprint(&self.shared.rules.active().rules.domains_digest);
        home.store
            .sign_roster(&group, self.shared.replica_id, stay)
            .await
    }
}
