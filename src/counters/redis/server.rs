//! What each server says of itself: the evidence that it has lost counters, and its time.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicI64, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use anyhow::Result;
use foldhash::HashMap;
use parking_lot::Mutex;
use redis::RedisError;
use redis::aio::MultiplexedConnection;
use tokio::time::Instant;

use super::Redis;
use super::batch::is_unserved_slot;
use super::connect::Node;
use super::wire::{key_name, small_script};
use crate::model::{Clock, CounterKey, Millis};

const SCRIPT: &str = concat!(
    include_str!("lua/clock.lua"),
    include_str!("lua/server.lua")
);

/// A server as it was last seen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ServerState {
    /// Changes with a restart, and when another server takes over.
    pub id: u32,
    /// Changes when keys have been evicted.
    pub evictions: u32,
    /// Its clock, less this replica's.
    pub clock_offset: i64,
}

impl ServerState {
    /// What its clock shows when this replica's shows `local`.
    pub fn time(&self, local: Millis) -> Millis {
        local.saturating_add_signed(self.clock_offset)
    }
}

/// How a Redis makes room.
#[derive(Clone, Debug, Default)]
pub struct Eviction {
    /// `maxmemory-policy`, if any server says. Where they differ, one that evicts.
    pub policy: Option<String>,
    /// Since this process first asked, of every client's keys.
    pub keys: u64,
}

/// The servers of one Redis, which every thread's queues share.
pub(super) struct Servers {
    known: Mutex<HashMap<Node, Weak<Server>>>,
    clock: Clock,
    clock_offset: AtomicI64,
    evicted_keys: AtomicU64,
}

pub(super) struct Server {
    pub node: Node,
    id: AtomicU32,
    evictions: AtomicU32,
    eviction_policy: Mutex<String>,
    lost_connections: AtomicU32,
    /// Held during a check, so that callers who want one at the same time share it.
    pub checked_at: tokio::sync::Mutex<Option<Instant>>,
}

impl Servers {
    pub fn new(clock: Clock) -> Self {
        Self {
            known: Mutex::default(),
            clock,
            clock_offset: 0.into(),
            evicted_keys: 0.into(),
        }
    }

    pub fn get(&self, node: Node) -> Arc<Server> {
        let mut known = self.known.lock();
        known.retain(|_, server| server.strong_count() > 0);
        if let Some(server) = known.get(&node).and_then(Weak::upgrade) {
            return server;
        }
        let server = Arc::new(Server {
            node: node.clone(),
            id: 0.into(),
            evictions: 0.into(),
            eviction_policy: Mutex::default(),
            lost_connections: 0.into(),
            checked_at: Default::default(),
        });
        known.insert(node, Arc::downgrade(&server));
        server
    }

    pub fn time(&self) -> Millis {
        self.state(None).time(self.clock.now())
    }

    pub fn eviction(&self) -> Eviction {
        let servers: Vec<_> = self
            .known
            .lock()
            .values()
            .filter_map(Weak::upgrade)
            .collect();
        let policies = servers
            .iter()
            .map(|server| server.eviction_policy.lock().clone());
        let said = policies.filter(|policy| !policy.is_empty());
        Eviction {
            policy: said.min_by_key(|policy| policy == "noeviction"),
            keys: self.evicted_keys.load(Relaxed),
        }
    }

    pub fn state(&self, server: Option<&Server>) -> ServerState {
        ServerState {
            id: server.map_or(0, |server| server.id.load(Relaxed)),
            evictions: server.map_or(0, |server| server.evictions.load(Relaxed)),
            clock_offset: self.clock_offset.load(Relaxed),
        }
    }
}

impl Server {
    pub fn note_lost_connection(&self) {
        self.lost_connections.fetch_add(1, Relaxed);
    }

    /// `key` is one that this server holds.
    pub async fn check(
        &self,
        redis: &Redis,
        mut connection: MultiplexedConnection,
        key: CounterKey,
    ) -> Result<()> {
        let servers = &redis.servers;
        let script = small_script(
            &redis.settings,
            SCRIPT,
            &key_name(&redis.settings.prefix, key),
            &[],
        );
        let asked = servers.clock.now();
        let (time, run_id, evictions, policy): (i64, String, u64, String) =
            match script.query_async(&mut connection).await {
                Ok(answer) => answer,
                Err(error) if is_elsewhere(&error) => return Ok(()),
                Err(error) => return Err(error.into()),
            };
        let answered = servers.clock.now();

        // It read its clock at some moment between the two, so the offset moves only when it must.
        let offset = servers.clock_offset.load(Relaxed);
        let (least, most) = (time - answered as i64 - 1, time - asked as i64 + 1);
        servers
            .clock_offset
            .store(offset.max(least).min(most), Relaxed);

        // Where the run id is hidden or is one shard's of several, any break may have been a restart.
        let is_proxy = redis
            .topology
            .borrow()
            .as_ref()
            .is_some_and(|topology| topology.is_proxy());
        let breaks = if run_id.is_empty() || is_proxy {
            self.lost_connections.load(Relaxed)
        } else {
            0
        };
        let id = foldhash::quality::FixedState::default().hash_one((&self.node, run_id, breaks));
        let is_same_server = self.id.swap(id as u32, Relaxed) == id as u32;
        let before = self.evictions.swap(evictions as u32, Relaxed);
        if is_same_server {
            let evicted = (evictions as u32).saturating_sub(before);
            servers.evicted_keys.fetch_add(evicted.into(), Relaxed);
        }
        *self.eviction_policy.lock() = policy;
        Ok(())
    }
}

/// A node that is still importing its first slot, for one, holds no key to ask with.
fn is_elsewhere(error: &RedisError) -> bool {
    let code = error.code().unwrap_or_default();
    matches!(code, "MOVED" | "ASK") || is_unserved_slot(code, error.detail().unwrap_or_default())
}
