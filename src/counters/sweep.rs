//! Going round the table, to drop what has expired and to find what Redis must be asked or told.

use std::time::Duration;

use tokio::task::yield_now;

use super::entry::Now;
use super::on_redis::RedisCounters;
use super::redis::ServerMap;
use crate::model::Millis;

const STEPS_PER_SECOND: u32 = 20;

/// The sweep goes round in this many steps, unless the table is small.
const STEPS_PER_SWEEP: usize = 80;

const LEAST_KEYS_PER_STEP: usize = 1024;

/// Looks for evicted counters in one step of the sweep. A server that is evicting has trouble enough.
const EVICTION_LOOKS: usize = 128;

/// Looks a second at idle keys, to learn of other replicas' hits, refunds and deletions. They
/// share one script, so that a thousand replicas cost Redis little.
const IDLE_LOOKS: usize = 16;

/// How many more keys the sweep may ask Redis about.
struct Looks {
    evicted: usize,
    idle: usize,
}

impl RedisCounters {
    /// Drops expired keys, and finds those that a server must be told of. It goes round at once
    /// when a server comes back or is replaced.
    pub async fn keep_sweeping(&self) {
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
