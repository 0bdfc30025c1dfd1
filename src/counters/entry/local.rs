//! Deciding a check without Redis. An eventual limit's allowance, a slow Redis and an outage all
//! read the same estimate, and differ only in how much they presume of the other replicas.

use super::estimate::{Assessment, Estimate};
use super::pending::{Outage, Pending};
use super::rate::RateEstimate;
use super::recent::RECHECK;
use super::unsent::Deferred;
use super::{Debt, Due, Entry, Mode, Now, Terms};
use crate::model::{
    Action, Algorithm, Charging, Check, FailurePolicy, Limit, Millis, Penalty, Reading, Standing,
    Unit, Unmarked,
};

/// When only this replica's share is spent, the same call may pass on another, or once Redis answers.
const RETRY_WHEN_SHARE_IS_SPENT: Millis = Unit::Second.millis();
/// A mirror that is older than this is refreshed as soon as enough hits rest on it, and not at the next sync.
const STALE: Millis = Unit::Second.millis();

impl Entry {
    /// `None` if the caller should ask Redis (in `Mode::Allowance`) or wait (with `may_wait`).
    pub fn decide_locally(
        &mut self,
        check: &Check,
        terms: &Terms,
        now: Now,
    ) -> Option<(Reading, Debt)> {
        let is_new = self.expires_at == 0;
        self.adopt(check);
        if terms.mode == Mode::Allowance && !self.has_caught_up() {
            return None;
        }
        let mut estimate = self.take_estimate(terms, now);
        if let (Estimate::Slots(estimate), Some(history)) = (&mut estimate, self.aside.slots()) {
            estimate.inherit(history);
        }
        let decided = self.decide_on(&mut estimate, check, terms, now);
        if let Estimate::Slots(estimate) = &estimate {
            self.aside.set_slots(estimate.history);
        }
        let weight = estimate.weight();
        let pending = self.pending.get_or_insert_default();
        pending.estimate = Some(estimate);
        let (mut reading, action) = decided?;

        if let Action::Spend { cost, .. } = check.action
            && reading.is_charged()
        {
            pending.in_flight += cost;
            pending.charged_at = now.local;
            self.share.note_call(cost);
            reading.created = is_new;
        }
        let mut debt = Debt {
            is_charged: reading.is_charged(),
            action,
            due: Due::Never,
        };
        debt.due = self.when_to_write(&debt, reading.remaining, weight, terms.mode, now);
        if !debt.is_empty() {
            self.aside.forget_recent();
            self.keep_until(now.local + self.idle_lifetime());
        }
        if terms.mode == Mode::Outage && (!is_new || !debt.is_empty()) {
            self.note_outage(&debt, weight, now);
        }
        Some((reading, debt))
    }

    /// The reading, and what Redis must be told beside any charge.
    fn decide_on(
        &mut self,
        estimate: &mut Estimate,
        check: &Check,
        terms: &Terms,
        now: Now,
    ) -> Option<(Reading, Option<Action>)> {
        if let (Mode::Allowance, Estimate::Rate(estimate)) = (terms.mode, &mut *estimate)
            && !estimate.has_room_for_all(check, now.on_server())
        {
            return None;
        }
        let unsent = &mut self.pending.get_or_insert_default().unsent;
        let Assessment {
            mut reading,
            is_only_presumed,
        } = estimate.assess(check, terms, unsent, now);
        if !reading.fits() && terms.mode.expects_replies() {
            self.refresh(is_only_presumed, now);
            if is_only_presumed && terms.may_wait && !terms.is_denied {
                return None;
            }
        }
        let mut check = *check;
        if is_only_presumed || terms.policy != FailurePolicy::Local {
            // A penalty is for denials that the caller has surely earned.
            check.limit.penalty = None;
        }
        if terms.policy == FailurePolicy::Allow {
            reading.standing = Standing::Fits;
        }
        let assessed = reading;
        let unsent = &self.pending.get_or_insert_default().unsent;
        estimate.settle(&check, terms, &mut reading, unsent, now);
        if is_only_presumed {
            reading.wait = assessed
                .wait
                .min(check.limit.max_delay() + RETRY_WHEN_SHARE_IS_SPENT);
        }

        let action = match check.action {
            Action::Peek { .. } => None,
            _ if let (Standing::Over, Some(penalty)) = (assessed.standing, check.limit.penalty) => {
                Some(strike(penalty, &reading))
            }
            Action::Watch { .. } if reading.fits() && terms.may_admit() => {
                Some(admit(0, Unmarked::CHECK))
            }
            Action::Watch { .. } => None,
            Action::Spend {
                cost,
                charging: Charging::Unmarked(kind),
                ..
            } => {
                if reading.is_charged() {
                    estimate.keeps_credit().then_some(admit(cost, kind))
                } else {
                    // Only Redis or another replica may know of its credit.
                    let (weight, at) = (kind.weight, reading.at);
                    let may_be_report =
                        kind.may_be_report && cost > weight.into() && !terms.is_denied;
                    (may_be_report && self.is_mirror_stale(now)).then_some(Action::Report {
                        cost,
                        at,
                        weight,
                    })
                }
            }
            Action::Spend { .. } => None,
            other => Some(other),
        };
        Some((reading, action))
    }

    /// Builds one if there is none for this weight.
    fn take_estimate(&mut self, terms: &Terms, now: Now) -> Estimate {
        let weight = self.weight(terms);
        let pending = self.pending.get_or_insert_default();
        match pending.estimate.take() {
            // It has hits that are in neither the mirror nor the unsent, so it must be kept.
            Some(mut estimate) if pending.outage != Outage::None => {
                if let Estimate::Rate(estimate) = &mut estimate {
                    estimate.weight = weight;
                }
                estimate
            }
            Some(estimate) if estimate.weight() == weight => estimate,
            _ => {
                let mut estimate =
                    Estimate::new(&self.limit, &self.mirror, pending, weight, terms, now);
                if let (Estimate::Rate(estimate), Mode::Outage) = (&mut estimate, terms.mode) {
                    self.presume_unseen(estimate, terms, now);
                }
                estimate
            }
        }
    }

    /// The other replicas went on admitting between this one's last look and the outage.
    fn presume_unseen(&self, estimate: &mut RateEstimate, terms: &Terms, now: Now) {
        let time = now.on_server();
        if self.limit.is_bucket() && self.share.is_absent(terms.replicas) {
            return estimate.presume_full(&self.limit, time);
        }
        if let Algorithm::LeakyBucket { .. } = self.limit.algorithm {
            // It has no store of free places to hand out twice.
            return;
        }
        // From this replica's first hit on, the weight stands for the others.
        let first_hit = self
            .pending
            .as_deref()
            .and_then(Pending::first_unconfirmed_hit);
        let until = first_hit.map_or(time, |at| now.server.time(at));
        let unseen = until.saturating_sub(self.mirror.read_at(&self.limit));
        let cost = self.share.hits_elsewhere(unseen, estimate.weight);
        estimate.presume_unseen(&self.limit, cost, time);
    }

    fn note_outage(&mut self, debt: &Debt, weight: f32, now: Now) {
        // Or the key would be forgotten while it is in use, and its share with it.
        self.keep_until(now.local.saturating_add(self.limit.retention()));
        let pending = self.pending.get_or_insert_default();
        pending.outage = Outage::Ongoing;
        // A replica that only denies has nothing to write, but must still wait for the others to.
        if weight > 1.0 && debt.is_empty() && pending.unsent.is_empty() {
            self.defer(Deferred::new(Action::PEEK, now.local), Due::Soon, now);
        }
    }

    /// While replies are coming, each brings a new share of what is left, before the other
    /// replicas' hits have all landed. So each share must then be smaller.
    fn weight(&self, terms: &Terms) -> f32 {
        let Limit {
            algorithm,
            eventual,
            ..
        } = *self.limit;
        let replicas = terms.replicas as f32;
        let unseen = match self
            .pending
            .as_ref()
            .and_then(|pending| pending.estimate.as_ref())
        {
            Some(Estimate::Rate(estimate)) => estimate.unseen,
            _ => 0,
        };
        let measured = self.share.weight(&self.limit, terms.replicas, unseen);
        if !terms.mode.expects_replies() || !self.has_caught_up() {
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

    fn when_to_write(&self, debt: &Debt, remaining: u64, weight: f32, mode: Mode, now: Now) -> Due {
        let Some(pending) = &self.pending else {
            return Due::Never;
        };
        let unconfirmed = (pending.unsent.cost() + pending.in_flight) as f32 * weight;
        let matters = debt.action.is_some() || unconfirmed * 64.0 >= remaining as f32;
        let is_first_in_a_while =
            self.limit.eventual && self.is_mirror_stale(now) && pending.writes_in_flight == 0;
        match mode {
            Mode::Outage => Due::Soon,
            _ if is_first_in_a_while && matters => Due::Now,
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
            self.defer(Deferred::new(Action::PEEK, now.local), Due::Now, now);
        }
    }

    /// Whether Redis has shown the counter since all replicas wrote what they admitted in an outage.
    pub(super) fn has_caught_up(&self) -> bool {
        self.pending
            .as_ref()
            .is_none_or(|pending| pending.outage == Outage::None)
    }

    fn is_mirror_stale(&self, now: Now) -> bool {
        self.mirror.read_at(&self.limit) + STALE <= now.on_server()
    }
}

fn admit(cost: u64, kind: Unmarked) -> Action {
    Action::Admit {
        cost,
        calls: 1,
        kind,
    }
}

fn strike(penalty: Penalty, reading: &Reading) -> Action {
    match reading.standing {
        Standing::Blocked => Action::Penalize {
            strikes: 0,
            blocked_until: reading.at + penalty.block,
        },
        _ => Action::Penalize {
            strikes: 1,
            blocked_until: 0,
        },
    }
}
