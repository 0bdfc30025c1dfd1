use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::counters::MemoryCounters;
use crate::engine::{self, Plan, PlanSettings, leases};
use crate::model::{Algorithm, Check, Clock, Count, Decision, Few, Lease, Millis, Role, StreamEnd};
use crate::pools::Pools;

/// One store, with no Redis and no deadlines.
pub struct Simulator {
    pub settings: PlanSettings,
    counters: MemoryCounters,
    pools: Pools,
    time: Arc<AtomicU64>,
    leases: AtomicU64,
}

impl Simulator {
    pub fn new(default_algorithm: Algorithm, strictest_role: Role) -> Self {
        let time = Arc::new(AtomicU64::new(0));
        let read = time.clone();
        Self {
            settings: PlanSettings {
                strictest_role,
                default_algorithm,
                as_ratelimit: false,
            },
            counters: MemoryCounters::unbounded(Clock::Injected(Arc::new(move || {
                read.load(Relaxed)
            }))),
            time,
            pools: Pools::default(),
            leases: 1.into(),
        }
    }

    pub fn now(&self) -> Millis {
        self.time.load(Relaxed)
    }

    /// It never goes back.
    pub fn advance_to(&self, time: Millis) {
        self.time.store(time.max(self.now()), Relaxed);
    }

    pub fn new_lease(&self) -> u64 {
        self.leases.fetch_add(1, Relaxed)
    }

    pub fn decide(&self, plan: &mut Plan) -> (Decision, Few<Count>) {
        let memberships = self.pools.share_out(plan, || self.now());
        let counts = self.counters.decide(&plan.checks, plan.is_blocked);
        let undoings = self
            .pools
            .observe(&memberships, &plan.checks, &counts, || self.now());
        if !undoings.is_empty() {
            self.apply(&undoings);
        }
        let (mut decision, _) = engine::judge(plan, &counts);
        if decision.denial().is_none() {
            decision.lease = leases::grant(plan, &counts, &undoings, || self.now()).map(Box::new);
        }
        (decision, counts)
    }

    /// What the end of its stream does to the counters.
    pub fn endings(&self, lease: &Lease, end: StreamEnd) -> Few<Check> {
        leases::releases(lease)
            .chain(leases::settlements(lease, end, self.now()))
            .collect()
    }

    pub fn end_stream(&self, lease: &Lease, end: StreamEnd) {
        self.apply(&self.endings(lease, end));
    }

    pub fn apply(&self, checks: &[Check]) {
        self.counters.decide(checks, false);
    }
}
