//! What a check does to a counter, whatever its algorithm. A store first `assess`es every check
//! of a call and then `settle`s each, which makes the call all or nothing.

use super::bucket::Bucket;
use super::concurrency::Concurrency;
use super::fixed_window::FixedWindow;
use super::sliding_window::SlidingWindow;
use super::{Credit, Hit, Tally};
use crate::model::{
    Action, Algorithm, Charge, Charging, Check, Limit, Millis, Penalty, Reading, Standing, Unmarked,
};

#[derive(Clone, Debug)]
pub struct Counter {
    usage: AnyTally,
    /// Boxed, since few counters have any.
    flags: Option<Box<Flags>>,
}

#[derive(Clone, Debug)]
enum AnyTally {
    Sliding(SlidingWindow),
    Fixed(FixedWindow),
    Bucket(Bucket),
    Concurrency(Concurrency),
}

#[derive(Clone, Debug, Default)]
struct Flags {
    /// `None` until a call that may be a report, so that most counters keep no account.
    credit: Option<Credit>,
    penalty: PenaltyState,
}

#[derive(Clone, Debug, Default)]
struct PenaltyState {
    blocked_until: Millis,
    strikes: SlidingWindow,
}

impl Counter {
    pub fn new(algorithm: Algorithm) -> Self {
        let usage = match algorithm {
            Algorithm::SlidingWindow => AnyTally::Sliding(Default::default()),
            Algorithm::FixedWindow => AnyTally::Fixed(Default::default()),
            Algorithm::TokenBucket { .. } | Algorithm::LeakyBucket { .. } => {
                AnyTally::Bucket(Default::default())
            }
            Algorithm::Concurrency => AnyTally::Concurrency(Default::default()),
        };
        Self { usage, flags: None }
    }

    /// Does the check fit? Charges nothing.
    pub fn assess(&mut self, check: &Check, now: Millis) -> Reading {
        let mut reading = Reading {
            at: now,
            ..Reading::default()
        };
        self.tally().advance(&check.limit, now);
        self.advance_credit(&check.limit, now);
        if let Some(cost) = check.demand() {
            reading.wait = self.wait(&check.limit, cost, now);
            if self.block_left(&check.limit, now) > 0 {
                reading.standing = Standing::Blocked;
            } else if reading.wait > check.limit.max_delay() {
                reading.standing = Standing::Over;
            }
        }
        reading
    }

    /// Carries out the check, now that the whole call is `admitted` or not, and completes its reading.
    pub fn settle(&mut self, check: &Check, reading: &mut Reading, admitted: bool) {
        let (limit, now) = (&check.limit, reading.at);
        let passed = admitted && reading.fits();
        if let Action::Spend {
            cost,
            charging,
            lease,
        } = check.action
        {
            let is_report = match charging {
                Charging::Unmarked(kind) => self.offer(limit, cost, kind, passed, now),
                Charging::IfAdmitted | Charging::Always => false,
            };
            if charging == Charging::Always || is_report {
                reading.charge = Charge::Regardless;
            } else if passed {
                reading.charge = Charge::IfAdmitted;
            }
            if reading.is_charged() {
                self.tally().add(
                    limit,
                    Hit {
                        cost,
                        at: now,
                        lease,
                    },
                    now,
                );
            }
        } else if !matches!(check.action, Action::Watch { .. }) || passed {
            reading.missed = !self.change(limit, check.action, now);
        }
        if let Some(penalty) = limit.penalty
            && reading.standing == Standing::Over
            && !matches!(check.action, Action::Peek { .. })
        {
            reading.standing = self.strike(limit, penalty, 1, now);
        }
        if !passed && let Some(cost) = check.demand() {
            // A charge or a block may just have pushed the retry back.
            reading.wait = self.wait(limit, cost, now);
        }
        self.read_remaining(limit, reading);
    }

    /// Carries out any action but `Spend`, where no reading is wanted.
    pub fn apply(&mut self, limit: &Limit, action: Action, now: Millis) {
        self.tally().advance(limit, now);
        self.change(limit, action, now);
    }

    /// Fills in `remaining` and `reset`.
    pub fn read_remaining(&mut self, limit: &Limit, reading: &mut Reading) {
        let now = reading.at;
        let remaining = if self.block_left(limit, now) > 0 {
            0
        } else {
            self.tally().remaining(limit)
        };
        reading.remaining = remaining;
        if reading.remaining < limit.capacity() {
            reading.reset = self.wait(limit, remaining + 1, now);
        }
    }

    /// The hits that count as of the last check, overdraft included.
    pub fn used(&mut self, limit: &Limit) -> u64 {
        self.tally().used(limit, 0)
    }

    /// For a calendar quota, the total of the period before.
    pub fn previous(&self) -> u64 {
        match &self.usage {
            AnyTally::Fixed(tally) => tally.previous,
            _ => 0,
        }
    }

    /// It is kept only for that total.
    pub fn is_history(&self, now: Millis) -> bool {
        matches!(&self.usage, AnyTally::Fixed(tally) if tally.end <= now) && self.flags.is_none()
    }

    /// For a bucket, the one hit that stands for its level.
    pub fn level_as_hit(&self, limit: &Limit) -> Option<Hit> {
        match &self.usage {
            AnyTally::Bucket(bucket) => Some(bucket.as_hit(limit)),
            _ => None,
        }
    }

    /// The ids that hold slots, oldest first.
    pub fn leases(&self) -> impl DoubleEndedIterator<Item = u64> {
        let leases = match &self.usage {
            AnyTally::Concurrency(tally) => tally.leases.iter(),
            _ => Default::default(),
        };
        leases.map(|(_, id)| *id)
    }

    pub fn credit(&self) -> Option<Credit> {
        self.flags.as_ref()?.credit
    }

    pub fn set_credit(&mut self, credit: Credit) {
        self.flags.get_or_insert_default().credit = Some(credit);
    }

    /// The moment from which this counter is as good as a new one.
    pub fn expiry(&mut self, limit: &Limit) -> Millis {
        let mut expiry = self.tally().expiry(limit);
        if let Some(flags) = &self.flags {
            expiry = expiry
                .max(flags.credit.map_or(0, |credit| credit.until))
                .max(flags.penalty.blocked_until)
                .max(flags.penalty.strikes.expiry(limit));
        }
        expiry
    }

    pub fn heap_bytes(&self) -> usize {
        let usage = match &self.usage {
            AnyTally::Sliding(tally) => tally.heap_bytes(),
            AnyTally::Concurrency(tally) => tally.leases.capacity() * size_of::<(Millis, u64)>(),
            AnyTally::Fixed(_) | AnyTally::Bucket(_) => 0,
        };
        match &self.flags {
            Some(flags) => usage + size_of::<Flags>() + flags.penalty.strikes.heap_bytes(),
            None => usage,
        }
    }

    /// Gives up precision for memory. Places may then free late, but never early.
    pub fn compact(&mut self) {
        if let AnyTally::Sliding(tally) = &mut self.usage {
            tally.compact();
        }
        if let Some(flags) = &mut self.flags {
            flags.penalty.strikes.compact();
        }
    }

    /// Returns false if the action found nothing to act on.
    fn change(&mut self, limit: &Limit, action: Action, now: Millis) -> bool {
        let past = |cost, at: Millis| Hit::new(cost, at.min(now));
        let slot = |lease| Hit {
            cost: 1,
            at: now,
            lease,
        };
        match action {
            Action::Spend { .. } | Action::Peek { .. } => {}
            Action::Watch { .. } => self.admit(limit, 0, 1, Unmarked::CHECK, now),
            Action::Admit { cost, calls, kind } => self.admit(limit, cost, calls, kind, now),
            Action::Refund { cost, at } => {
                self.tally()
                    .remove(limit, past(cost, at.unwrap_or(now)), now)
            }
            Action::Report { cost, weight, .. }
                if !self.offer(
                    limit,
                    cost,
                    Unmarked {
                        weight,
                        may_be_report: true,
                    },
                    false,
                    now,
                ) =>
            {
                return false;
            }
            Action::Record { cost, at } | Action::Report { cost, at, .. } => {
                self.tally().add(limit, past(cost, at), now)
            }
            Action::Restore { cost, at, since } => {
                let missing = cost.saturating_sub(self.tally().used(limit, since));
                if missing > 0 {
                    self.tally().add(limit, past(missing, at), now);
                }
            }
            Action::Penalize {
                strikes,
                blocked_until,
            } => self.penalize(limit, strikes, blocked_until, now),
            Action::Occupy { lease } if self.holds(lease) => {}
            Action::Occupy { lease } => self.tally().add(limit, slot(lease), now),
            Action::Release { lease } if !self.holds(lease) => return false,
            Action::Release { lease } => self.tally().remove(limit, slot(lease), now),
            Action::Reset => {
                match &mut self.usage {
                    AnyTally::Fixed(tally) => (tally.used, self.flags) = (0, None),
                    _ => *self = Self::new(limit.algorithm),
                }
                self.tally().advance(limit, now);
            }
        }
        true
    }

    fn holds(&self, lease: u64) -> bool {
        self.leases().any(|id| id == lease)
    }

    fn advance_credit(&mut self, limit: &Limit, now: Millis) {
        let Some(mut credit) = self.credit() else {
            return;
        };
        credit.advance(now);
        let is_as_new = credit.cost > 0 && self.used(limit) == 0;
        self.flags.get_or_insert_default().credit = (!is_as_new).then_some(credit);
    }

    /// It starts at a check with cost 0, or at a call of several hits.
    fn account(&mut self, limit: &Limit, cost: u64, weight: u32) -> Option<&mut Credit> {
        if self.credit().is_none() {
            if cost == 0 {
                self.set_credit(Credit::NONE_LEFT);
            } else if cost > weight.into() {
                let used = self.used(limit);
                self.set_credit(Credit::for_usage(used, cost, weight));
            }
        }
        self.flags.as_mut()?.credit.as_mut()
    }

    fn admit(&mut self, limit: &Limit, cost: u64, calls: u16, kind: Unmarked, now: Millis) {
        if let Some(credit) = self.account(limit, cost, kind.weight) {
            credit.admit(cost, calls, kind.may_be_report, now);
        }
    }

    /// Returns whether the call is taken for a report.
    fn offer(
        &mut self,
        limit: &Limit,
        cost: u64,
        kind: Unmarked,
        passed: bool,
        now: Millis,
    ) -> bool {
        let Some(credit) = self.account(limit, cost, kind.weight) else {
            return false;
        };
        let is_report = kind.may_be_report && credit.covers(cost);
        if is_report || passed {
            credit.admit(cost, 1, kind.may_be_report, now);
        }
        is_report
    }

    fn wait(&mut self, limit: &Limit, cost: u64, now: Millis) -> Millis {
        let turn = if cost > limit.capacity() {
            // Its turn never comes. One window is the least misleading time to give.
            limit.max_delay() + limit.window.millis()
        } else {
            self.tally().wait(limit, cost, now)
        };
        match self.block_left(limit, now) {
            0 => turn,
            block => turn.max(limit.max_delay() + block),
        }
    }

    /// Shortening or removing a penalty in the rules shortens or lifts its blocks.
    fn block_left(&mut self, limit: &Limit, now: Millis) -> Millis {
        let (Some(flags), Some(penalty)) = (&mut self.flags, limit.penalty) else {
            return 0;
        };
        let state = &mut flags.penalty;
        state.blocked_until = state.blocked_until.min(now + penalty.block);
        state.blocked_until.saturating_sub(now)
    }

    fn penalize(&mut self, limit: &Limit, strikes: u64, blocked_until: Millis, now: Millis) {
        let Some(penalty) = limit.penalty else { return };
        let state = &mut self.flags.get_or_insert_default().penalty;
        state.blocked_until = state.blocked_until.max(blocked_until);
        if self.block_left(limit, now) == 0 && strikes > 0 {
            self.strike(limit, penalty, strikes, now);
        }
    }

    fn strike(&mut self, limit: &Limit, penalty: Penalty, count: u64, now: Millis) -> Standing {
        let tolerance = Limit::new(Algorithm::SlidingWindow, penalty.after.into(), limit.window);
        let state = &mut self.flags.get_or_insert_default().penalty;
        state.strikes.advance(&tolerance, now);
        state.strikes.add(&tolerance, Hit::new(count, now), now);
        if state.strikes.remaining(&tolerance) > 0 {
            return Standing::Over;
        }
        state.strikes = SlidingWindow::default();
        state.blocked_until = now + penalty.block;
        Standing::Blocked
    }

    fn tally(&mut self) -> &mut dyn Tally {
        match &mut self.usage {
            AnyTally::Sliding(tally) => tally,
            AnyTally::Fixed(tally) => tally,
            AnyTally::Bucket(tally) => tally,
            AnyTally::Concurrency(tally) => tally,
        }
    }
}
