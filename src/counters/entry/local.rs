//! Deciding a check without Redis. An eventual limit's allowance, a slow Redis and an outage all
//! read the same estimate, and differ only in how much they presume of the other replicas.

use super::estimate::RateEstimate;
use super::recent::RECHECK;
use super::slots::SlotEstimate;
use super::unsent::Deferred;
use super::{Assessment, Due, Entry, Now, Outage, Pending};
use crate::algorithm::Hit;
use crate::model::{
    Action, Algorithm, Charge, Check, FailurePolicy, Limit, Millis, Reading, Standing, Unit,
};

/// When only this replica's share is spent, the same call may pass on another, or once Redis answers.
const RETRY_WHEN_SHARE_IS_SPENT: Millis = Unit::Second.millis();
/// A mirror that is older than this is refreshed at its next use, and not at the next sync.
const STALE: Millis = Unit::Second.millis();

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// An eventual limit, whose caller can wait for Redis once the allowance is gone.
    Allowance,
    /// Redis answers, but not in time for this call.
    Slow,
    /// Redis was asked, and has not answered in time. It may be slow, or gone.
    TimedOut,
    Outage,
    /// Redis is back, and the other replicas may still be writing to it.
    CatchingUp,
}

impl Mode {
    pub fn expects_replies(self) -> bool {
        matches!(self, Self::Allowance | Self::Slow | Self::TimedOut)
    }
}

/// How things stand for one check.
#[derive(Clone, Copy)]
pub struct Terms {
    pub mode: Mode,
    pub policy: FailurePolicy,
    /// Another check has denied the call.
    pub is_denied: bool,
    /// There is still time for a write's reply to bring a new share.
    pub may_wait: bool,
    pub replicas: u32,
    pub replica_id: u64,
    /// Envoy returns each lease to the replica that granted it.
    pub leases_come_back: bool,
}

impl Terms {
    pub(super) fn may_miss_releases(&self) -> bool {
        self.replicas > 1 && !self.leases_come_back && self.mode != Mode::Slow
    }
}

pub struct LocalDecision {
    pub reading: Reading,
    pub debt: Debt,
}

/// What Redis must be told of a local decision, unless it has decided the same check itself.
#[derive(Clone, Copy, Default)]
pub struct Debt {
    /// The check's cost is in flight.
    pub is_charged: bool,
    action: Option<Action>,
    due: Due,
}

impl Debt {
    pub fn is_empty(&self) -> bool {
        !self.is_charged && self.action.is_none()
    }
}

pub(super) enum Estimate {
    Rate(RateEstimate),
    Slots(SlotEstimate),
}

impl Estimate {
    pub fn weight(&self) -> f32 {
        match self {
            Self::Rate(estimate) => estimate.weight,
            Self::Slots(estimate) => estimate.weight,
        }
    }

    pub fn heap_bytes(&self) -> usize {
        match self {
            Self::Rate(estimate) => estimate.counter.heap_bytes(),
            Self::Slots(estimate) => estimate.held.heap_bytes(),
        }
    }

    /// Releases change a count of slots in ways that nothing unsent records.
    pub fn outlasts_unsent(&self, outage: Outage) -> bool {
        matches!(self, Self::Slots(_)) && outage == Outage::Ongoing
    }

    fn assess(&mut self, check: &Check, terms: &Terms, now: Millis) -> Assessment {
        match self {
            Self::Rate(estimate) => estimate.assess(check, terms.mode, now),
            Self::Slots(estimate) => estimate.assess(check, terms, now),
        }
    }

    fn settle(&mut self, check: &Check, terms: &Terms, reading: &mut Reading, admitted: bool) {
        match self {
            Self::Rate(estimate) => estimate.settle(check, reading, admitted),
            Self::Slots(estimate) => estimate.settle(check, terms, reading, admitted),
        }
    }
}

impl Entry {
    /// `None` if the caller should ask Redis (in `Mode::Allowance`) or wait (with `may_wait`).
    pub fn decide_locally(
        &mut self,
        check: &Check,
        terms: &Terms,
        now: Now,
    ) -> Option<LocalDecision> {
        let is_new = self.expires_at == 0;
        self.adopt(check);
        let time = now.on_server();
        if terms.mode == Mode::Allowance && !self.is_outage_over(now) {
            return None;
        }
        let estimate = self.estimate(terms, now);
        if let (Mode::Allowance, Estimate::Rate(estimate)) = (terms.mode, &mut *estimate)
            && !estimate.has_room_for_all(check, time)
        {
            return None;
        }
        let assessment = estimate.assess(check, terms, time);
        if !assessment.reading.fits() && terms.mode.expects_replies() {
            self.refresh(assessment.is_only_presumed, now);
            if assessment.is_only_presumed && terms.may_wait && !terms.is_denied {
                return None;
            }
        }
        let mut decision = self.carry_out(check, terms, assessment, now);
        decision.reading.created = is_new && decision.reading.is_charged();
        decision.debt.due = self.when_to_write(&decision, terms, now);
        if !decision.debt.is_empty() {
            self.recent = None;
            self.keep_until(now.local + self.idle_lifetime());
            if let (Mode::Outage, Some(pending)) = (terms.mode, &mut self.pending) {
                pending.outage = Outage::Ongoing;
            }
        }
        // Or the key would be forgotten while it is in use, and its share with it.
        if terms.mode == Mode::Outage && (!is_new || !decision.debt.is_empty()) {
            self.keep_until(now.local.saturating_add(check.limit.retention()));
        }
        Some(decision)
    }

    /// The call was denied by another of its checks.
    pub fn take_back(&mut self, check: &Check, debt: &mut Debt, now: Now) {
        let (Some(pending), Some(cost)) = (&mut self.pending, check.demand()) else {
            return;
        };
        let time = now.on_server();
        pending.in_flight = pending.in_flight.saturating_sub(cost);
        debt.is_charged = false;
        let Some(undo) = check.undo(time) else { return };
        match &mut pending.estimate {
            Some(Estimate::Rate(estimate)) => {
                estimate.counter.apply(&self.limit, undo, time);
                estimate.unpresume(&self.limit, cost, time);
            }
            Some(Estimate::Slots(estimate)) => estimate.held.apply(&self.limit, undo, time),
            None => {}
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

    fn carry_out(
        &mut self,
        check: &Check,
        terms: &Terms,
        assessment: Assessment,
        now: Now,
    ) -> LocalDecision {
        let Assessment {
            mut reading,
            is_only_presumed,
        } = assessment;
        let assessed_wait = reading.wait;
        let was_over = reading.standing == Standing::Over;
        let is_mirror_stale = self.is_mirror_stale(now);
        let Some(Pending {
            unsent,
            in_flight,
            charged_at,
            estimate: Some(estimate),
            ..
        }) = self.pending.as_deref_mut()
        else {
            unreachable!("the estimate has just been built");
        };

        let mut effective = *check;
        if is_only_presumed || terms.policy != FailurePolicy::Local {
            // A penalty is for denials that the caller has surely earned.
            effective.limit.penalty = None;
        }
        if terms.policy == FailurePolicy::Allow {
            reading.standing = Standing::Fits;
        }
        match (&mut *estimate, check.action) {
            (Estimate::Rate(estimate), Action::Refund { cost, .. }) => {
                estimate.unpresume(&check.limit, cost.min(unsent.cost()), reading.at);
            }
            (Estimate::Slots(estimate), Action::Release { lease }) => {
                if let Some(other) = estimate.release(&self.limit, lease, terms, reading.at) {
                    unsent.cancel_slots(|id| id == other);
                }
            }
            (Estimate::Slots(estimate), Action::Spend { .. })
                if estimate.is_one_at_a_time(terms)
                    && !terms.is_denied
                    && terms.mode == Mode::Outage =>
            {
                unsent.cancel_slots(|_| true);
            }
            _ => {}
        }
        let admitted = !terms.is_denied && terms.policy != FailurePolicy::Deny;
        estimate.settle(&effective, terms, &mut reading, admitted);

        if is_only_presumed {
            reading.wait = assessed_wait.min(check.limit.max_delay() + RETRY_WHEN_SHARE_IS_SPENT);
        }
        if let Estimate::Rate(estimate) = estimate
            && terms.mode.expects_replies()
            && reading.fits()
        {
            reading.remaining = estimate
                .certain_remaining(&check.limit)
                .unwrap_or(reading.remaining);
        }
        if let (Action::Spend { cost, .. }, true) = (check.action, reading.is_charged()) {
            *in_flight += cost;
            *charged_at = now.local;
            self.share.note_call(cost);
        }

        let action = match check.action {
            Action::Peek => None,
            _ if was_over && let Some(penalty) = effective.limit.penalty => {
                Some(match reading.standing {
                    Standing::Blocked => Action::Penalize {
                        strikes: 0,
                        blocked_until: reading.at + penalty.block,
                    },
                    _ => Action::Penalize {
                        strikes: 1,
                        blocked_until: 0,
                    },
                })
            }
            // It may be a report after the response, whose watch only Redis or another replica saw.
            Action::Spend {
                cost: cost @ 2.., ..
            } if reading.charge == Charge::Nothing && !terms.is_denied && is_mirror_stale => {
                Some(Action::Report {
                    cost,
                    at: reading.at,
                })
            }
            Action::Spend { .. } => None,
            other => Some(other),
        };
        let debt = Debt {
            is_charged: reading.is_charged(),
            action,
            due: Due::Never,
        };
        LocalDecision { reading, debt }
    }

    fn estimate(&mut self, terms: &Terms, now: Now) -> &mut Estimate {
        let weight = self.weight(terms, now);
        let pending = self.pending.get_or_insert_default();
        match &mut pending.estimate {
            // It holds hits that are in neither the mirror nor the unsent, so it must be kept.
            Some(Estimate::Rate(estimate)) if !pending.outage.is_over(now.local) => {
                estimate.weight = weight
            }
            Some(estimate) if pending.outage.is_over(now.local) && estimate.weight() != weight => {
                pending.estimate = None
            }
            _ => {}
        }
        let (limit, mirror) = (&*self.limit, &self.mirror);
        let estimate = match pending.estimate.take() {
            Some(estimate) => estimate,
            None if limit.algorithm == Algorithm::Concurrency => Estimate::Slots(
                SlotEstimate::new(limit, mirror, pending, weight, terms, now),
            ),
            None => Estimate::Rate(RateEstimate::new(limit, mirror, pending, weight, now)),
        };
        pending.estimate.insert(estimate)
    }

    /// While replies are coming, each brings a new share of what is left, before the other
    /// replicas' hits have all landed. So each share must then be smaller.
    fn weight(&self, terms: &Terms, now: Now) -> f32 {
        let Limit {
            algorithm,
            eventual,
            ..
        } = *self.limit;
        let replicas = terms.replicas as f32;
        let measured = self.share.weight(&self.limit, terms.replicas);
        if !terms.mode.expects_replies() || !self.is_outage_over(now) {
            measured
        } else if terms.mode == Mode::Allowance || eventual && terms.replicas > 1 {
            // The shares add up to half of what is left, which bounds the overshoot.
            2.0 * replicas
        } else if let Algorithm::LeakyBucket { .. } = algorithm {
            // It has no store of free places to hand out twice.
            measured
        } else {
            1.0 + 2.5 * (measured - 1.0)
        }
    }

    fn when_to_write(&self, decision: &LocalDecision, terms: &Terms, now: Now) -> Due {
        let Some(pending) = &self.pending else {
            return Due::Never;
        };
        let weight = pending.estimate.as_ref().map_or(1.0, Estimate::weight);
        let unconfirmed = (pending.unsent.cost() + pending.in_flight) as f32 * weight;
        let matters = decision.debt.action.is_some()
            || unconfirmed * 64.0 >= decision.reading.remaining as f32;
        let is_first_in_a_while =
            self.limit.eventual && self.is_mirror_stale(now) && pending.writes_in_flight == 0;
        match terms.mode {
            Mode::Outage => Due::Soon,
            _ if is_first_in_a_while => Due::Now,
            Mode::Slow | Mode::TimedOut | Mode::CatchingUp if matters => Due::Now,
            _ if self.limit.eventual => Due::AtNextSync,
            _ => Due::Soon,
        }
    }

    /// A denial writes nothing, and so would bring no news.
    fn refresh(&mut self, is_urgent: bool, now: Now) {
        let age = now
            .on_server()
            .saturating_sub(self.mirror.read_at(&self.limit));
        let may_have_changed = self.limit.algorithm == Algorithm::Concurrency
            || age >= self.limit.window.grain().min(RECHECK);
        let is_asking = self
            .pending
            .as_ref()
            .is_some_and(|pending| pending.writes_in_flight > 0 || pending.due == Due::Now);
        if (is_urgent || may_have_changed) && !is_asking {
            self.defer(Deferred::new(Action::Peek, now.local), Due::Now, now);
        }
    }

    pub(super) fn is_outage_over(&self, now: Now) -> bool {
        self.pending
            .as_ref()
            .is_none_or(|pending| pending.outage.is_over(now.local))
    }

    fn is_mirror_stale(&self, now: Now) -> bool {
        self.mirror.read_at(&self.limit) + STALE <= now.on_server()
    }
}
