//! The one request path: plan, count, judge, record.

mod authorize;
mod fleet;
mod holds;
mod inspect;
mod leases;
mod lifecycle;
mod order;
mod overrides;
mod pools;
mod refused;

use std::cell::LazyCell;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use self::holds::Holds;
use crate::counters::{Call, Counters};
use crate::engine::{self, PlanSettings, Undecided};
use crate::model::{Decision, Refusal, Request};
use crate::pools::Pools;
use crate::rules::Commands;
use crate::source::{Active, LiveRules};
use crate::telemetry::totals::CALL_DURATIONS;
use crate::telemetry::{Decided, Observer};

pub use self::fleet::Top;
pub use self::inspect::Resetting;
pub use self::lifecycle::LimiterSettings;
pub use self::order::{Order, parse_entries};
pub use self::overrides::Changed;
pub use self::refused::Refused;

/// Decides calls. Each thread has its own, and they all count together.
pub struct Limiter {
    pub(crate) rules: Arc<LiveRules>,
    pub(crate) observer: Arc<Observer>,
    counters: Counters,
    pools: Arc<Pools>,
    planning: PlanSettings,
    store_timeout: Duration,
    holds: Arc<Holds>,
}

impl Limiter {
    /// Always answers, and within the request's budget. The future must be run to its end.
    pub async fn decide(&self, request: &Request) -> Decision {
        self.decide_by(&self.rules.active(), request, None).await
    }

    /// `fallback` is what the caller will refuse the call with, if no limit does.
    async fn decide_by(
        &self,
        active: &Active,
        request: &Request,
        fallback: Option<&Refusal>,
    ) -> Decision {
        let new_lease = || self.counters.new_lease_id();
        let planned = self.with_commands(|commands| {
            engine::plan(&active.rules, commands, request, self.planning, new_lease)
        });
        let Some(mut plan) = planned else {
            return self.refuse(Undecided::TooLarge, request.descriptors.len());
        };
        let received = Instant::from_std(request.received);
        let budget = request.budget().unwrap_or(Duration::MAX);
        // Envoy stops waiting at its deadline, so no leaky bucket may hold a call past that.
        let permit = plan.may_hold().then(|| self.holds.try_take()).flatten();
        plan.limit_hold(permit.as_ref().map_or(Duration::ZERO, |_| budget));

        let wait = request.store_timeout.unwrap_or(budget).min(budget);
        let deadline = received + wait.min(self.store_timeout);
        for (lease, end) in std::mem::take(&mut plan.returned) {
            Box::pin(self.take_back(&request.domain, lease, end, deadline)).await;
        }
        let memberships = self.pools.share_out(&mut plan, || self.counters.now());
        let call = Call {
            domain: &request.domain,
            checks: &plan.checks,
            policies: &plan.policies,
            is_denied: plan.is_blocked,
        };
        let counts = self.counters.decide(call, deadline).await;
        let undoings = self
            .pools
            .observe(&memberships, &plan.checks, &counts, || self.counters.now());
        let (mut decision, hold) = engine::judge(&plan, &counts);
        if decision.denial().is_none() {
            decision.lease = self.grant(&plan, &counts, &undoings);
        }
        if !undoings.is_empty() {
            self.counters
                .apply_later(request.domain.clone(), undoings, Duration::ZERO);
        }
        let decided = Decided {
            request,
            plan: &plan,
            counts: &counts,
            decision: &decision,
            fallback,
            secret: &self.counters.secret().current,
            clock: self.counters.clock(),
        };
        self.observer.record(&active.meters, &decided);
        CALL_DURATIONS.record(request.received.elapsed());

        if !hold.is_zero() {
            Box::pin(sleep_until(
                received + budget.min(received.elapsed() + hold),
            ))
            .await;
        }
        decision
    }

    fn with_commands<R>(&self, look: impl FnOnce(Commands) -> R) -> R {
        let now = LazyCell::new(|| self.counters.shared_time());
        look(Commands {
            table: Some(self.counters.overrides()),
            now: &|| *now,
        })
    }

    pub(crate) fn refuse(&self, reason: Undecided, descriptors: usize) -> Decision {
        metrics::counter!(reason.metric()).increment(1);
        engine::refuse(&self.rules.active().rules, reason, descriptors)
    }
}
