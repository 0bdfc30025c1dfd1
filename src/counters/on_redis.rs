//! Counters in Redis: what the threads share, and the one way in which they change an entry.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::backend::{Backend, backend_for};
use super::entry::{Due, Entry, Now};
use super::lease_returns::SharedLeaseReturns;
use super::overflow::Overflow;
use super::redis::{Redis, RedisClient, RedisSettings};
use super::table::{Evict, Table, Value};
use super::{BackendKind, BackendStatus, CounterSettings};
use crate::background;
use crate::model::{Check, CounterKey, Lease, Limit, Millis};

/// One thread's part.
pub(super) struct RedisCounters {
    pub replica: Arc<Replica>,
    /// One for each backend.
    pub clients: Vec<RedisClient>,
    /// Writes and late replies that no caller waits for.
    pub tasks: TaskTracker,
    /// Keys to write as soon as the calls at hand have had their turn.
    pub due_now: Mutex<Vec<KeyAt>>,
    /// How many such writes are under way.
    pub urgent_writes: AtomicUsize,
}

/// What every thread shares.
pub(super) struct Replica {
    pub settings: CounterSettings,
    pub backends: Vec<Backend>,
    pub table: Table<Entry>,
    pub overflow: Overflow,
    pub lease_returns: SharedLeaseReturns,
}

/// Where a counter lives.
#[derive(Clone, Copy)]
pub(super) struct KeyAt {
    pub backend: usize,
    pub key: CounterKey,
}

impl Replica {
    pub fn locate(&self, key: CounterKey, limit: &Limit) -> KeyAt {
        KeyAt {
            backend: backend_for(&self.backends, limit),
            key,
        }
    }

    pub fn replicas_of(&self, at: KeyAt, domain: &[u8]) -> u32 {
        self.backends[at.backend].replicas.load().sharing(domain)
    }

    pub fn note_returned_lease(&self, lease: u64, limit: &Limit, now: Millis) {
        let is_own = Lease::is_from(lease, self.settings.replica_id);
        self.lease_returns
            .note(is_own, Lease::age(lease, limit.window, now));
    }
}

impl RedisCounters {
    pub async fn start(
        settings: CounterSettings,
        backends: Vec<(BackendKind, RedisSettings)>,
    ) -> Arc<Self> {
        let start = async |(kind, redis)| {
            Backend::new(kind, Redis::start(redis, settings.clock.clone()).await)
        };
        let backends = join_all(backends.into_iter().map(start)).await;
        let (own, shared) = settings.budgets();
        Self::connect(Arc::new(Replica {
            backends,
            table: Table::new(own),
            overflow: Overflow::new(shared, settings.clock.clone()),
            lease_returns: SharedLeaseReturns::new(settings.is_sidecar),
            settings,
        }))
    }

    pub fn for_this_thread(&self) -> Arc<Self> {
        Self::connect(self.replica.clone())
    }

    fn connect(replica: Arc<Replica>) -> Arc<Self> {
        let clients = replica
            .backends
            .iter()
            .map(|backend| RedisClient::new(backend.redis.clone()))
            .collect();
        Arc::new(Self {
            replica,
            clients,
            tasks: TaskTracker::new(),
            due_now: Mutex::default(),
            urgent_writes: AtomicUsize::default(),
        })
    }

    pub fn statuses(&self) -> Vec<BackendStatus> {
        self.replica.backends.iter().map(Backend::status).collect()
    }

    pub fn now(&self, at: KeyAt) -> Now {
        Now {
            local: self.replica.settings.clock.now(),
            server: self.clients[at.backend].server_state(at.key),
        }
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks
            .spawn(background::essential("writing to Redis", task));
    }

    /// Looks at the key's entry, if it has one.
    pub fn view<R>(&self, key: CounterKey, look: impl FnOnce(&Entry) -> R) -> Option<R> {
        self.replica
            .table
            .lock(key)
            .get_mut(key)
            .map(|entry| look(entry))
    }

    /// Applies a transition to the key's entry, if it has one.
    pub fn update<R>(
        self: &Arc<Self>,
        at: KeyAt,
        now: Now,
        transition: impl FnOnce(&mut Entry) -> R,
    ) -> Option<R> {
        let change = |entry: &mut Entry| (transition(entry), entry.schedule(now.local));
        let (result, due) = self
            .replica
            .table
            .lock(at.key)
            .update(at.key, now.local, change)
            .ok()?;
        self.arrange_write(at, due);
        Some(result)
    }

    /// As `update`, but starts an entry where there is none. The error has the result of a
    /// transition whose entry found no room.
    pub fn upsert<R>(
        self: &Arc<Self>,
        check: &Check,
        evict: Evict,
        now: Now,
        transition: impl FnOnce(&mut Entry) -> R,
    ) -> Result<R, R> {
        let at = self.replica.locate(check.key, &check.limit);
        let change = |entry: &mut Entry| (transition(entry), entry.schedule(now.local));
        let mut shard = self.replica.table.lock(at.key);
        let (result, due) = match shard.update(at.key, now.local, change) {
            Ok(changed) => changed,
            Err(change) => {
                let mut entry = Entry::new(&check.limit);
                let (result, due) = change(&mut entry);
                if entry.expire(now.local) && !shard.insert(at.key, entry, evict, now.local) {
                    return Err(result);
                }
                (result, due)
            }
        };
        drop(shard);
        self.arrange_write(at, due);
        Ok(result)
    }

    fn arrange_write(self: &Arc<Self>, at: KeyAt, due: Option<Due>) {
        let backend = &self.replica.backends[at.backend];
        match due {
            None | Some(Due::Never) => {}
            Some(Due::AtNextSync) => backend.due_at_sync.push(at.key),
            Some(Due::Soon) => backend.due_soon.push(at.key),
            Some(Due::Now) => {
                let mut due_now = self.due_now.lock();
                if due_now.is_empty() {
                    self.spawn(self.clone().write_urgent());
                }
                due_now.push(at);
            }
        }
    }

    /// A counter has shrunk. Finds out whether it was reset, or its server has evicted keys. If
    /// Redis does not say, the evidence at hand decides.
    pub async fn gather_evidence(self: &Arc<Self>, at: KeyAt) {
        let server = self.clients[at.backend].check_server(at.key, Instant::now());
        let _ = tokio::join!(server, self.hear_of_resets(at.backend));
    }
}
