//! The one request path.

mod allowances;
mod authorize;
mod backlog;
mod count;
mod denials;
mod home;
mod inspect;
mod judge;
mod pieces;
mod plan;
mod shared;
mod upkeep;

use std::sync::Arc;
use std::time::Duration;

use metrics::Histogram;
use tokio_util::task::TaskTracker;

pub use self::home::{Home, Ledger, Purpose};
use self::plan::Plan;
pub use self::shared::{MAX_HELD, Settings, Shared};
use crate::model::{Decision, Request};
use crate::source::Active;
use crate::telemetry::Observed;

/// One worker's limiter.
pub struct Limiter {
    pub shared: Arc<Shared>,
    /// One for each Redis. With none, counters are in memory.
    homes: Vec<Home>,
    /// Writes to Redis that no caller waits for.
    errands: TaskTracker,
    duration: Histogram,
}

impl Limiter {
    /// Its connections live on the current runtime.
    pub fn new(shared: Arc<Shared>) -> Arc<Self> {
        let homes = shared.ledgers.iter().map(Home::new).collect();
        let duration = metrics::histogram!("weir_call_duration_seconds");
        Arc::new(Self {
            shared,
            homes,
            errands: TaskTracker::new(),
            duration,
        })
    }

    /// Always answers, and within the request's budget.
    pub async fn decide(&self, request: &Request) -> Decision {
        self.decide_by(&self.shared.rules.active(), request).await
    }

    async fn decide_by(&self, active: &Active, request: &Request) -> Decision {
        let Shared { settings, held, .. } = &*self.shared;
        let Some(mut plan) = Plan::new(&active.rules, request, &self.shared) else {
            return judge::too_large(&active.rules, request.descriptors.len());
        };
        let budget = request.budget().unwrap_or(Duration::MAX);
        let _place = plan.bound_delay(budget, held);

        let counts = self
            .count(&plan, request.received + budget.min(settings.store_timeout))
            .await;
        let (decision, hold) = judge::judge(&plan, &counts);
        self.record(active, request, &plan, &decision);

        if !hold.is_zero() {
            Box::pin(tokio::time::sleep(
                hold.min(budget.saturating_sub(request.received.elapsed())),
            ))
            .await;
        }
        decision
    }

    fn record(&self, active: &Active, request: &Request, plan: &Plan, decision: &Decision) {
        let all = plan
            .items
            .iter()
            .zip(&request.descriptors)
            .zip(&decision.statuses);
        let asked = all.filter(|((item, _), _)| !item.returns_lease);
        let observed = asked.map(|((item, descriptor), status)| Observed {
            descriptor,
            found: &item.found,
            status,
        });
        self.shared
            .observer
            .record(&active.meters, request, decision, observed);
        self.duration.record(request.received.elapsed());
    }

    /// The answer to a call that is too large even to decode.
    pub fn refuse_as_too_large(&self) -> Decision {
        judge::too_large(&self.shared.rules.active().rules, 0)
    }
}
