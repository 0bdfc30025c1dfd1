//! What becomes of a local decision once its call has ended.

use super::unsent::Deferred;
use super::{Due, Entry, Now};
use crate::algorithm::Hit;
use crate::model::{Action, Algorithm, Check};

/// What Redis must be told of a local decision, unless it has decided the same check itself.
#[derive(Clone, Copy, Default)]
pub struct Debt {
    /// The check's cost is in flight.
    pub is_charged: bool,
    pub(super) action: Option<Action>,
    pub(super) due: Due,
}

impl Debt {
    pub fn is_empty(&self) -> bool {
        !self.is_charged && self.action.is_none()
    }
}

impl Entry {
    /// The call was denied by another of its checks.
    pub fn take_back(&mut self, check: &Check, debt: &mut Debt, now: Now) {
        let (Some(pending), Some(cost)) = (&mut self.pending, check.demand()) else {
            return;
        };
        pending.in_flight = pending.in_flight.saturating_sub(cost);
        debt.is_charged = false;
        if let Some(estimate) = &mut pending.estimate {
            estimate.take_back(check, now.on_server());
        }
    }

    /// Redis has not decided the check, and will not.
    pub fn owe(&mut self, check: &Check, debt: &Debt, now: Now) {
        if let Some(action) = debt.action {
            self.defer(Deferred::new(action, now.local), debt.due, now);
        }
        self.owe_charge(check, debt, now);
    }

    pub(super) fn owe_charge(&mut self, check: &Check, debt: &Debt, now: Now) {
        let (Action::Spend { cost, lease, .. }, true) = (check.action, debt.is_charged) else {
            return;
        };
        let pending = self.pending.get_or_insert_default();
        pending.in_flight = pending.in_flight.saturating_sub(cost);
        pending.due = pending.due.max(debt.due);
        if self.limit.algorithm == Algorithm::Concurrency {
            self.defer(
                Deferred::new(Action::Occupy { lease }, now.local),
                debt.due,
                now,
            );
        } else {
            pending
                .unsent
                .add_hit(&self.limit, Hit::new(cost, now.local), now);
        }
    }

    /// Nobody knows whether Redis has run the check.
    pub(super) fn owe_what_can_be_repeated(&mut self, debt: &Debt, now: Now) {
        let deferred = debt.action.map(|action| Deferred::new(action, now.local));
        if let Some(deferred) = deferred.filter(Deferred::is_safe_to_repeat) {
            self.defer(deferred, Due::Soon, now);
        }
    }
}
