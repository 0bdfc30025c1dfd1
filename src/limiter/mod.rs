//! The one request path.

mod backlog;
mod count;
mod denials;
mod judge;
mod plan;
mod upkeep;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

use metrics::Histogram;
use tokio::sync::Semaphore;

use self::backlog::Backlog;
use self::denials::Denials;
use self::plan::Plan;
use crate::model::{Algorithm, Clock, Decision, Request};
use crate::source::{Active, LiveRules};
use crate::store::{MemoryStore, Store};

/// Calls that leaky buckets may hold at once. Past it, a call that would be held is denied.
pub const MAX_HELD: usize = 2048;

#[derive(Clone, Debug)]
pub struct Settings {
    pub store_timeout: Duration,
    pub max_counters: usize,
    /// Every rule is in shadow mode.
    pub shadow: bool,
    /// For a descriptor that brings its own limit.
    pub default_algorithm: Algorithm,
    pub near_limit_ratio: f32,
    pub clock: Clock,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            store_timeout: Duration::from_millis(250),
            max_counters: 1_000_000,
            shadow: false,
            default_algorithm: Algorithm::SlidingWindow,
            near_limit_ratio: 0.8,
            clock: Clock::system(),
        }
    }
}

/// What the workers of one process have in common.
pub struct Shared {
    pub rules: Arc<LiveRules>,
    /// The store itself where there is no Redis, and otherwise the one for `on_store_failure: local`.
    pub memory: Arc<MemoryStore>,
    settings: Settings,
    denials: Denials,
    backlog: Backlog,
    replica_id: u64,
    replicas: AtomicU32,
    held: Semaphore,
}

impl Shared {
    pub fn new(rules: Arc<LiveRules>, settings: Settings) -> Arc<Self> {
        Arc::new(Self {
            rules,
            memory: Arc::new(MemoryStore::new(settings.max_counters, settings.clock.clone())),
            settings,
            denials: Denials::default(),
            backlog: Backlog::default(),
            replica_id: rand::random(),
            replicas: AtomicU32::new(1),
            held: Semaphore::new(MAX_HELD),
        })
    }
}

/// One worker's limiter.
pub struct Limiter {
    pub shared: Arc<Shared>,
    pub store: Store,
    duration: Histogram,
}

impl Limiter {
    pub fn new(shared: Arc<Shared>, store: Store) -> Arc<Self> {
        Arc::new(Self { shared, store, duration: metrics::histogram!("weir_call_duration_seconds") })
    }

    /// Always answers, and within the request's budget.
    pub async fn decide(&self, request: &Request) -> Decision {
        let Shared { rules, settings, held, .. } = &*self.shared;
        let active = rules.active();
        let Some(mut plan) = Plan::new(&active.rules, request, settings) else {
            return judge::too_large(&active.rules, request.descriptors.len());
        };
        let budget = request.budget().unwrap_or(Duration::MAX);
        let _place = plan.bound_delay(budget, held);

        let counts = self.count(&plan, request.received + budget.min(settings.store_timeout)).await;
        let (decision, hold) = judge::judge(&plan, &counts);
        self.record(&active, &plan, &decision);
        self.duration.record(request.received.elapsed());

        if !hold.is_zero() {
            let left = budget.saturating_sub(request.received.elapsed());
            tokio::time::sleep_until((Instant::now() + hold.min(left)).into()).await;
        }
        decision
    }

    /// The answer to a call that is too large even to decode.
    pub fn refuse_as_too_large(&self) -> Decision {
        judge::too_large(&self.shared.rules.active().rules, 0)
    }

    fn record(&self, active: &Active, plan: &Plan, decision: &Decision) {
        for (item, status) in plan.items.iter().zip(&decision.statuses).filter(|(item, _)| !item.returns_lease) {
            active.meters.of(item.found.rule).counts.record(status, self.shared.settings.near_limit_ratio);
        }
    }
}
