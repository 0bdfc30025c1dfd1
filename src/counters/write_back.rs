//! Telling Redis what it has missed: one write for each key, paced so that calls keep their turn.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep_until, timeout};

use super::entry::{Entry, Write};
use super::on_redis::{KeyAt, RedisCounters};
use super::redis::{CheckGroup, Sent};
use crate::model::{CounterKey, Lease, Millis};

const TICK: Duration = Duration::from_millis(100);
/// Checks in one wave of writes to a near Redis, which is about a millisecond of its time.
const WAVE: usize = 256;
/// Urgent writes under way to a near Redis, from which on only those that cannot wait are sent. A
/// write costs more than a call, so one for each hit would keep an overloaded Redis slow.
const CROWD: usize = 64;

/// What Redis is yet to be told of.
#[derive(Default)]
pub struct Backlog {
    pub keys: usize,
    /// The age of the oldest hit.
    pub lag: Millis,
}

/// A write that is in its server's queue.
struct Writing {
    location: KeyAt,
    write: Write,
    sent: Sent,
}

impl RedisCounters {
    /// Queues the key's write now, so that it runs before whatever this thread sends next.
    pub fn write_ahead(self: &Arc<Self>, at: KeyAt) {
        if let Some(writing) = self.start_write(at) {
            self.spawn(self.clone().finish_write(writing));
        }
    }

    pub async fn write_urgent(self: Arc<Self>) {
        let locations = std::mem::take(&mut *self.due_now.lock());
        let mut writes = Vec::new();
        for at in locations {
            if self.is_crowded(at.backend) && self.put_off(at) {
                continue;
            }
            if let Some(writing) = self.start_write(at) {
                self.urgent_writes.fetch_add(1, Relaxed);
                writes.push(self.clone().finish_write(writing));
            }
        }
        let finished = join_all(writes).await.len();
        self.urgent_writes.fetch_sub(finished, Relaxed);
    }

    /// Never returns.
    pub async fn keep_writing(self: &Arc<Self>) {
        let writers = (0..self.clients.len()).map(|backend| self.keep_writing_to(backend));
        tokio::join!(join_all(writers), self.keep_sweeping());
    }

    pub async fn write_everything(self: &Arc<Self>) {
        let replica = &self.replica;
        for shard in 0..replica.table.shard_count() {
            replica.table.lock_shard(shard).sweep_all(
                replica.settings.clock.now(),
                |key, entry| {
                    if entry.owed_since().is_some() {
                        let at = replica.locate(key, entry.limit());
                        replica.backends[at.backend].due_soon.push(key);
                    }
                },
            );
        }
        join_all((0..self.clients.len()).map(|backend| self.write_due(backend, false))).await;
    }

    pub fn backlog(&self) -> Backlog {
        let (table, now) = (&self.replica.table, self.replica.settings.clock.now());
        let mut backlog = Backlog::default();
        for shard in 0..table.shard_count() {
            for since in table
                .lock_shard(shard)
                .values()
                .filter_map(Entry::owed_since)
            {
                backlog.keys += 1;
                backlog.lag = backlog.lag.max(now.saturating_sub(since));
            }
        }
        backlog
    }

    fn is_crowded(&self, backend: usize) -> bool {
        let writes = self.urgent_writes.load(Relaxed);
        // The first test spares most writes the look at every server.
        writes >= CROWD && writes >= CROWD * self.clients[backend].work_per_trip()
    }

    /// Returns whether the key's write is left to a wave.
    fn put_off(self: &Arc<Self>, at: KeyAt) -> bool {
        let replicas = self.replica.backends[at.backend].replicas.load().most();
        self.update(at, self.now(at), |entry| entry.put_off(replicas)) == Some(true)
    }

    async fn keep_writing_to(self: &Arc<Self>, backend: usize) {
        let sync_interval = self.replica.settings.sync_interval;
        let mut next_sync = Instant::now() + sync_interval;
        loop {
            let started = Instant::now();
            let is_sync = next_sync <= started;
            if is_sync {
                next_sync = started + sync_interval;
            }
            self.write_due(backend, is_sync).await;
            sleep_until(next_sync.min(started + TICK)).await;
        }
    }

    async fn write_due(self: &Arc<Self>, backend: usize, is_sync: bool) {
        let (client, queues) = (&self.clients[backend], &self.replica.backends[backend]);
        let mut keys = queues.due_soon.take();
        if is_sync {
            keys.extend(queues.due_at_sync.take());
        }
        let mut keys = keys.into_iter();
        while keys.len() > 0 {
            let size = WAVE * client.work_per_trip();
            let wave = self.start_wave(backend, &mut keys, size);
            let writes = join_all(
                wave.into_iter()
                    .map(|writing| self.clone().finish_write(writing)),
            );
            let (done, finished) = tokio::sync::oneshot::channel();
            self.spawn(async move { drop((writes.await, done.send(()))) });
            // One frozen server must not hold up the writes to the others.
            let _ = timeout(TICK + 2 * client.distance(), finished).await;
        }
    }

    fn start_wave(
        self: &Arc<Self>,
        backend: usize,
        keys: &mut impl Iterator<Item = CounterKey>,
        size: usize,
    ) -> Vec<Writing> {
        let servers = self.clients[backend].server_map();
        let (mut wave, mut work) = (Vec::new(), 0);
        while work < size
            && let Some(key) = keys.next()
        {
            let at = KeyAt { backend, key };
            if servers.get(key).is_none() {
                self.update(at, self.now(at), Entry::postpone);
            } else if let Some(writing) = self.start_write(at) {
                work += writing.write.checks.len();
                wave.push(writing);
            }
        }
        wave
    }

    fn start_write(self: &Arc<Self>, at: KeyAt) -> Option<Writing> {
        let (replica, now) = (&self.replica, self.now(at));
        // Any other may have been released where this replica could not see.
        let is_surely_held = |lease| {
            let sees_releases = replica.lease_returns.get().come_back_here()
                || replica.backends[at.backend].replicas.load().most() == 1;
            sees_releases && Lease::is_from(lease, replica.settings.replica_id)
        };
        let write = self.update(at, now, |entry| {
            entry.hand_over(at.key, is_surely_held, now)
        })??;
        let sent = self.clients[at.backend].send(CheckGroup::new(write.checks.clone()));
        Some(Writing {
            location: at,
            write,
            sent,
        })
    }

    async fn finish_write(self: Arc<Self>, writing: Writing) {
        let Writing {
            location,
            write,
            mut sent,
        } = writing;
        let outcome = sent.replies().await;
        if let Ok(replies) = &outcome
            && self.view(location.key, |entry| {
                entry.is_missing_after(&write, replies)
            }) == Some(true)
        {
            Box::pin(self.gather_evidence(location)).await;
        }
        let now = self.now(location);
        let lost = self.update(location, now, |entry| {
            entry.take_outcome(write, outcome, now)
        });
        if let Some(lost @ 1..) = lost {
            metrics::counter!("weir_backlog_dropped_total").increment(lost as u64);
        }
    }
}
