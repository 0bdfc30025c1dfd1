//! Counters for the keys that a full table cannot hold. Several keys share each, so such a key may
//! be denied early, but is never unlimited.

use std::hash::BuildHasher;

use super::counter_table::CounterTable;
use super::table::{Budget, Evict};
use crate::model::{Action, Algorithm, Charging, Check, Clock, CounterKey, Millis, Reading, Role};
use crate::throttle::Throttle;

/// So many different limits can each fill all their counters.
const LIMITS: usize = 4;

pub(super) struct Overflow {
    table: CounterTable,
    counters_per_limit: u64,
    /// Random, so that a client cannot choose whose counter it shares.
    hasher: foldhash::quality::RandomState,
}

impl Overflow {
    pub fn new(budget: Budget, clock: Clock) -> Self {
        Self {
            table: CounterTable::new(budget, Evict::Nothing, clock),
            counters_per_limit: budget.keys.div_ceil(LIMITS) as u64,
            hasher: Default::default(),
        }
    }

    /// At the share of one of `replicas`. `None` if even this table is full.
    pub fn decide(&self, check: &Check, replicas: u32) -> Option<Reading> {
        static FULL: Throttle = Throttle::new();
        if FULL.is_due() {
            tracing::warn!(
                "the table of counters is full, so new keys share counters: raise --max-counters"
            );
        }
        metrics::counter!("weir_overflowed_checks_total").increment(1);
        self.table.decide(&[self.shared(check, replicas)])[0]
    }

    pub fn undo(&self, check: &Check, replicas: u32, at: Millis) {
        self.table.undo(&self.shared(check, replicas), at);
    }

    /// A lease does not say which table granted it.
    pub fn release(&self, check: &Check) {
        if self.table.len() > 0 {
            self.table.decide(&[self.shared(check, 1)]);
        }
    }

    fn shared(&self, check: &Check, replicas: u32) -> Check {
        let mut shared = Check {
            role: Role::Enforced,
            ..*check
        };
        // One key's penalty or credit must not fall on the others.
        shared.limit.penalty = None;
        let limit = &mut shared.limit;
        if let Action::Spend { charging, .. } = &mut shared.action
            && *charging != Charging::Always
        {
            *charging = Charging::IfAdmitted;
        }
        let mut capacity = limit.capacity();
        match &mut shared.action {
            &mut Action::Watch { room } => shared.action = Action::Peek { room },
            _ if limit.algorithm == Algorithm::Concurrency => {
                limit.amount = limit.amount.div_ceil(replicas.into());
                // A lease does not know the amount.
                capacity = 0;
            }
            Action::Spend { cost, .. } => {
                *cost = cost
                    .saturating_mul(replicas.into())
                    .min(capacity)
                    .max(*cost);
            }
            _ => {}
        }
        let slot = self.hasher.hash_one(check.key) % self.counters_per_limit;
        let hash = self
            .hasher
            .hash_one((slot, limit.algorithm.code(), limit.window, capacity));
        shared.key = CounterKey(u128::from(hash).to_be_bytes());
        shared
    }
}
