//! One Redis, and how this process stands with it.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::redis::{Eviction, Redis};
use super::roster::ReplicaCounts;
use crate::model::{CounterKey, Limit, Millis, Unit};

/// Which limits a Redis takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BackendKind {
    Main,
    /// The eventual limits.
    Global,
    /// The limits whose window is a second.
    PerSecond,
}

pub(super) struct Backend {
    pub kind: BackendKind,
    pub redis: Arc<Redis>,
    pub replicas: ArcSwap<ReplicaCounts>,
    /// Keys to write at the next tick, and at the next sync.
    pub due_soon: DueKeys,
    pub due_at_sync: DueKeys,
    /// The stamp of the last reset that this replica has heard of.
    pub last_reset: Mutex<Millis>,
}

/// Calls add to it with no lock.
pub(super) struct DueKeys(Sender<CounterKey>, Mutex<Receiver<CounterKey>>);

impl DueKeys {
    fn new() -> Self {
        let (sender, receiver) = channel();
        Self(sender, receiver.into())
    }

    pub fn push(&self, key: CounterKey) {
        let _ = self.0.send(key);
    }

    pub fn take(&self) -> Vec<CounterKey> {
        self.1.lock().try_iter().collect()
    }
}

/// For the status page and metrics.
#[derive(Serialize, Deserialize)]
pub struct BackendStatus {
    /// Its URL, without credentials.
    pub name: String,
    /// Why some of its servers are down, if any are.
    pub failure: Option<String>,
    /// Why it has never answered, if Weir's settings are to blame.
    pub mistake: Option<String>,
    pub eviction_policy: Option<String>,
    pub evicted_keys: u64,
    /// The most that share any one domain with this one.
    pub replicas: u32,
}

impl Backend {
    pub fn new(kind: BackendKind, redis: Arc<Redis>) -> Self {
        Self {
            kind,
            redis,
            replicas: ArcSwap::default(),
            due_soon: DueKeys::new(),
            due_at_sync: DueKeys::new(),
            last_reset: Mutex::default(),
        }
    }

    pub fn status(&self) -> BackendStatus {
        let Eviction { policy, keys } = self.redis.eviction();
        BackendStatus {
            mistake: self.redis.health.mistake(),
            eviction_policy: policy,
            evicted_keys: keys,
            name: self.redis.settings.url.to_string(),
            failure: self.redis.health.failure(),
            replicas: self.replicas.load().most(),
        }
    }
}

/// The index of the backend that has a limit's counters.
pub(super) fn backend_for(backends: &[Backend], limit: &Limit) -> usize {
    let find = |kind| backends.iter().position(|backend| backend.kind == kind);
    if limit.eventual
        && let Some(global) = find(BackendKind::Global)
    {
        return global;
    }
    if limit.window == Unit::Second.into()
        && let Some(per_second) = find(BackendKind::PerSecond)
    {
        return per_second;
    }
    0
}
