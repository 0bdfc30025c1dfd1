//! Counting. There is one operation, `decide`, in memory or on Redis, and one table of keys.

mod backend;
mod call;
mod commands;
mod counter_table;
mod entry;
mod heartbeat;
mod inspect;
mod lease_returns;
mod leases;
mod memory;
mod messages;
mod on_redis;
mod overflow;
pub mod redis;
mod resets;
mod roster;
mod secret;
mod shard;
mod sweep;
mod table;
mod write_back;

#[cfg(feature = "fuzzing")]
pub mod fuzzing;
#[cfg(any(test, feature = "fuzzing"))]
#[allow(dead_code, reason = "each of its two users reads only some fields")]
mod scratch_redis;
#[cfg(test)]
mod twin_tests;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::Instant;

pub use self::backend::{BackendKind, BackendStatus};
use self::commands::CommandStore;
pub use self::commands::MAX_DURATION;
use self::counter_table::CounterTable;
pub use self::inspect::Inspected;
pub use self::memory::MemoryCounters;
use self::on_redis::RedisCounters;
use self::overflow::Overflow;
use self::redis::RedisSettings;
pub use self::roster::Domains;
pub use self::secret::SharedSecret;
use self::table::{Budget, Evict};
pub use self::write_back::Backlog;
use crate::model::{Action, Check, Clock, Count, FailurePolicy, Few, Millis, admits};

/// What `max_counters` allows for each, on average. A counter with one hit takes half of it.
const BYTES_PER_COUNTER: usize = 256;

/// How to count, wherever that is.
#[derive(Clone)]
pub struct CounterSettings {
    /// How often the hits of eventual limits are written.
    pub sync_interval: Duration,
    /// Sets the budget of memory too.
    pub max_counters: usize,
    /// Its one Envoy has no other replica to return a lease to.
    pub is_sidecar: bool,
    pub clock: Clock,
    /// Random.
    pub replica_id: u64,
    pub secret: Arc<SharedSecret>,
}

impl CounterSettings {
    /// For the table of keys, and for the overflow.
    fn budgets(&self) -> (Budget, Budget) {
        /// The overflow's part of the whole.
        const PART: usize = 16;
        /// A tiny table is held to its count of keys alone.
        const LEAST_BYTES: usize = 1 << 20;
        let bytes = self
            .max_counters
            .saturating_mul(BYTES_PER_COUNTER)
            .max(LEAST_BYTES);
        let overflow = Budget {
            keys: bytes / PART / BYTES_PER_COUNTER,
            bytes: bytes / PART,
        };
        (
            Budget {
                keys: self.max_counters,
                bytes: bytes - overflow.bytes,
            },
            overflow,
        )
    }
}

/// Checks that are decided together, all or nothing.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub domain: &'a [u8],
    pub checks: &'a [Check],
    /// One for each check.
    pub policies: &'a [FailurePolicy],
    /// Whatever the checks say.
    pub is_denied: bool,
}

/// One thread's way to the counters.
pub struct Counters {
    store: Store,
    settings: CounterSettings,
    next_lease: AtomicU64,
    commands: Arc<CommandStore>,
    /// For those that this thread has put to the other replicas.
    questions: Semaphore,
}

enum Store {
    Memory(Arc<MemoryCounters>),
    Redis(Arc<RedisCounters>),
}

impl Counters {
    /// With no backend, counters are in memory. The first backend is the main one.
    pub async fn start(
        settings: CounterSettings,
        backends: Vec<(BackendKind, RedisSettings)>,
    ) -> Self {
        let store = if backends.is_empty() {
            let (own, shared) = settings.budgets();
            Store::Memory(Arc::new(MemoryCounters {
                table: CounterTable::new(own, Evict::PartlyUsed, settings.clock.clone()),
                overflow: Overflow::new(shared, settings.clock.clone()),
            }))
        } else {
            Store::Redis(RedisCounters::start(settings.clone(), backends).await)
        };
        Self::new(store, settings, Arc::default())
    }

    /// The same counters, with connections of their own on the current runtime.
    pub fn for_this_thread(&self) -> Self {
        let store = match &self.store {
            Store::Memory(memory) => Store::Memory(memory.clone()),
            Store::Redis(redis) => Store::Redis(redis.for_this_thread()),
        };
        Self::new(store, self.settings.clone(), self.commands.clone())
    }

    fn new(store: Store, settings: CounterSettings, commands: Arc<CommandStore>) -> Self {
        // At random, so that threads seldom use the same numbers at the same time.
        let next_lease = AtomicU64::new(rand::random());
        Self {
            store,
            settings,
            next_lease,
            commands,
            questions: Semaphore::new(messages::MAX_QUESTIONS),
        }
    }

    /// One count for each check, by the deadline. The future must be run to its end.
    pub async fn decide(&self, call: Call<'_>, deadline: Instant) -> Few<Count> {
        match &self.store {
            _ if call.checks.is_empty() => Few::new(),
            Store::Memory(memory) => memory.decide(call.checks, call.is_denied),
            Store::Redis(redis) => redis.decide(call, deadline).await,
        }
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.settings.clock
    }

    pub(crate) fn now(&self) -> Millis {
        self.settings.clock.now()
    }

    pub(crate) fn secret(&self) -> &SharedSecret {
        &self.settings.secret
    }

    /// Before the first call, so that its lease and fingerprints mean the same on every replica.
    pub async fn agree_on_secret(&self) {
        if let Store::Redis(redis) = &self.store {
            redis.agree_on_secret().await;
        }
    }

    /// For operators: peeks at counters or resets them. `None` if Redis does not answer.
    pub async fn inspect(&self, checks: &[Check]) -> Option<Vec<Inspected>> {
        match &self.store {
            Store::Memory(memory) => checks
                .iter()
                .map(|check| memory.table.inspect(check))
                .collect(),
            Store::Redis(redis) => {
                let readings = redis.ask_directly(checks).await?;
                if checks.iter().any(|check| check.action == Action::Reset) {
                    redis.announce_resets(checks).await?;
                }
                Some(readings)
            }
        }
    }

    /// The work between calls, for one thread of the process. It never ends.
    pub async fn run_upkeep(&self, domains: impl Fn() -> Domains + Sync) {
        match &self.store {
            Store::Memory(_) => self.keep_following_commands().await,
            Store::Redis(redis) => {
                tokio::join!(
                    redis.keep_writing(),
                    redis.keep_beating(&domains),
                    redis.keep_agreeing_on_secret(),
                    self.keep_following_commands()
                );
            }
        }
    }

    /// Waits for what this thread has sent in the background.
    pub async fn finish_writes(&self) {
        if let Store::Redis(redis) = &self.store {
            redis.tasks.close();
            redis.tasks.wait().await;
        }
    }

    /// After the process's last call: writes what is unsent, and stops counting as a replica.
    pub async fn leave(&self, domains: Domains) {
        if let Store::Redis(redis) = &self.store {
            tokio::join!(redis.write_everything(), redis.leave_rosters(&domains));
            self.finish_writes().await;
        }
    }

    /// How many keys this process holds.
    pub fn key_count(&self) -> usize {
        match &self.store {
            Store::Memory(memory) => memory.table.len(),
            Store::Redis(redis) => redis.replica.table.len(),
        }
    }

    /// Takes this much from the budget for keys, in place of what was taken before.
    fn set_aside(&self, bytes: usize) {
        match &self.store {
            Store::Memory(memory) => memory.table.set_aside(bytes),
            Store::Redis(redis) => redis.replica.table.set_aside(bytes),
        }
    }

    pub fn backends(&self) -> Vec<BackendStatus> {
        match &self.store {
            Store::Memory(_) => Vec::new(),
            Store::Redis(redis) => redis.statuses(),
        }
    }

    /// It looks at every key.
    pub fn backlog(&self) -> Backlog {
        match &self.store {
            Store::Memory(_) => Backlog::default(),
            Store::Redis(redis) => redis.backlog(),
        }
    }
}

fn is_admitted(checks: &[Check], counts: &[Count]) -> bool {
    admits(
        checks
            .iter()
            .zip(counts)
            .map(|(check, count)| (check.role, count.fits())),
    )
}
