use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use super::allowances::Allowances;
use super::denials::Denials;
use super::home::{Ledger, Purpose};
use crate::model::{Clock, Role};
use crate::source::LiveRules;
use crate::store::MemoryStore;
use crate::store::redis::Redis;
use crate::telemetry::Observer;

/// Calls that leaky buckets may hold at once. Past it, a call that would be held is denied.
pub const MAX_HELD: usize = 2048;

#[derive(Clone, Debug)]
pub struct Settings {
    pub store_timeout: Duration,
    pub sync_interval: Duration,
    pub max_counters: usize,
    /// No limit is stricter than this.
    pub role: Role,
    pub clock: Clock,
}

/// What the workers of one process have in common.
pub struct Shared {
    pub rules: Arc<LiveRules>,
    pub observer: Arc<Observer>,
    /// The store itself where there is no Redis, and otherwise the one for `on_store_failure: local`.
    pub memory: MemoryStore,
    pub(super) settings: Settings,
    pub(super) ledgers: Vec<Arc<Ledger>>,
    pub(super) denials: Denials,
    pub(super) allowances: Allowances,
    pub(super) replica_id: u64,
    pub(super) held: Semaphore,
}

impl Shared {
    /// If there is any Redis, the main one comes first.
    pub fn new(
        rules: Arc<LiveRules>,
        observer: Arc<Observer>,
        redis: Vec<(Purpose, Arc<Redis>)>,
        settings: Settings,
    ) -> Arc<Self> {
        Arc::new(Self {
            rules,
            observer,
            memory: MemoryStore::new(settings.max_counters, settings.clock.clone()),
            ledgers: redis
                .into_iter()
                .map(|(purpose, redis)| Arc::new(Ledger::new(purpose, redis)))
                .collect(),
            denials: Denials::default(),
            allowances: Allowances::new(settings.max_counters),
            replica_id: rand::random(),
            held: Semaphore::new(MAX_HELD),
            settings,
        })
    }

    /// Those in the memory store, and those of eventual limits.
    pub fn counters_in_memory(&self) -> usize {
        self.memory.counters() + self.allowances.accounts()
    }
}
