//! Telling Redis what it has missed: one write for each key, paced so that calls keep their turn.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep_until, timeout};

use super::entry::{Entry, Now, Write};
use super::on_redis::{Location, RedisCounters};
use super::redis::{CheckGroup, Sent, ServerMap};
use crate::model::{CounterKey, Lease, Millis};

const TICK: Duration = Duration::from_millis(100);
/// Checks in one wave of writes to a near Redis, which is about a millisecond of its time.
const WAVE: usize = 256;
/// A distant one gets up to this many times as much, or its round trip would set the pace.
const MAX_WAVES_AT_ONCE: usize = 16;
const STEPS_PER_SECOND: u32 = 20;
/// The sweep goes round in this many steps, unless the table is small.
const STEPS_PER_SWEEP: usize = 80;
const LEAST_KEYS_PER_STEP: usize = 1024;
/// Looks for evicted counters in one step of the sweep. A server that is evicting has trouble enough.
const EVICTION_LOOKS: usize = 128;
/// Looks a second at idle keys, to learn of other replicas' hits, refunds and deletions. They
/// share one script, so that a thousand replicas cost Redis little.
const IDLE_LOOKS: usize = 16;

/// What Redis is yet to be told of.
#[derive(Default)]
pub struct Backlog {
    pub keys: usize,
    /// The age of the oldest hit.
    pub lag: Millis,
}

/// How many more keys the sweep may ask Redis about.
struct Looks {
    evicted: usize,
    idle: usize,
}

/// A write that is in its server's queue.
struct Writing {
    location: Location,
    write: Write,
    sent: Sent,
}

impl RedisCounters {
    /// Queues the key's write now, so that it runs before whatever this thread sends next.
    pub fn write_ahead(self: &Arc<Self>, at: Location) {
        if let Some(writing) = self.start_write(at) {
            self.spawn(self.clone().finish_write(writing));
        }
    }

    pub async fn write_urgent(self: Arc<Self>) {
        let locations = std::mem::take(&mut *self.due_now.lock());
        let writes = locations.into_iter().filter_map(|at| self.start_write(at));
        join_all(writes.map(|writing| self.clone().finish_write(writing))).await;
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
            let distance = client.distance();
            let size = WAVE * (distance.as_millis() as usize / 2).clamp(1, MAX_WAVES_AT_ONCE);
            let wave = self.start_wave(backend, &mut keys, size);
            let writes = join_all(
                wave.into_iter()
                    .map(|writing| self.clone().finish_write(writing)),
            );
            let (done, finished) = tokio::sync::oneshot::channel();
            self.spawn(async move { drop((writes.await, done.send(()))) });
            // One frozen server must not hold up the writes to the others.
            let _ = timeout(TICK + 2 * distance, finished).await;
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
            let at = Location { backend, key };
            if servers.get(key).is_none() {
                self.update(at, self.now(at), Entry::postpone);
            } else if let Some(writing) = self.start_write(at) {
                work += writing.write.checks.len();
                wave.push(writing);
            }
        }
        wave
    }

    fn start_write(self: &Arc<Self>, at: Location) -> Option<Writing> {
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

    /// Drops expired keys, and finds those that a server must be told of. It goes round at once
    /// when a server comes back or is replaced.
    async fn keep_sweeping(&self) {
        let table = &self.replica.table;
        let mut shards = (0..table.shard_count()).cycle();
        let mut servers = self.server_maps();
        let mut steps = (0..STEPS_PER_SECOND).cycle();
        loop {
            tokio::time::sleep(Duration::from_secs(1) / STEPS_PER_SECOND).await;
            let before = std::mem::replace(&mut servers, self.server_maps());
            let has_news = servers
                .iter()
                .zip(&before)
                .any(|(now, before)| now.has_new_servers(before));
            let keys = if has_news {
                usize::MAX
            } else {
                (table.len() / STEPS_PER_SWEEP).max(LEAST_KEYS_PER_STEP)
            };
            let idle = if steps.next() == Some(0) {
                IDLE_LOOKS
            } else {
                0
            };
            let mut looks = Looks {
                evicted: EVICTION_LOOKS,
                idle,
            };
            let mut swept = 0;
            for shard in shards.by_ref().take(table.shard_count()) {
                let visited = self.sweep_shard(shard, &servers, &mut looks);
                swept += visited;
                if swept >= keys {
                    break;
                }
                if visited > 64 {
                    yield_now().await;
                }
            }
        }
    }

    /// Returns how many keys it visited.
    fn sweep_shard(&self, shard: usize, servers: &[ServerMap], looks: &mut Looks) -> usize {
        let replica = &self.replica;
        let local = replica.settings.clock.now();
        // Long enough for every key to have its turn.
        let idle = (replica.table.len() / IDLE_LOOKS + 1) as Millis * 1000;
        let mut visited = 0;
        replica
            .table
            .lock_shard(shard)
            .sweep_all(local, |key, entry| {
                visited += 1;
                let at = replica.locate(key, entry.limit());
                let Some(server) = servers[at.backend].get(key) else {
                    return;
                };
                let now = Now { local, server };
                if looks.evicted > 0 && entry.may_be_evicted(now) {
                    looks.evicted -= 1;
                    entry.look_again(now);
                } else if looks.idle > 0 && entry.is_idle_for(idle, now) {
                    looks.idle -= 1;
                    entry.look_again(now);
                }
                if entry.take_overdue(now) {
                    replica.backends[at.backend].due_soon.push(key);
                }
            });
        visited
    }

    fn server_maps(&self) -> Vec<ServerMap> {
        self.clients
            .iter()
            .map(|client| client.server_map())
            .collect()
    }
}
