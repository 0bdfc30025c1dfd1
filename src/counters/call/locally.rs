//! The parts of a call that are decided without Redis.

use super::{Part, Progress, Step};
use crate::counters::entry::{Entry, Mode, Terms};
use crate::counters::redis::Outlook;
use crate::counters::table::Evict;
use crate::model::{Algorithm, Count, FailurePolicy, Reading, Role};

impl Progress<'_> {
    /// Leaves the part undecided if Redis should be asked.
    pub(super) fn try_without_redis(&mut self, index: usize) {
        let part = &self.parts[index];
        if let Some(reading) = part.advice.recent
            && (self.is_denied || !reading.fits())
        {
            return self.set(index, Step::Done, Count::Stored(reading));
        }
        let Some(mode) = part.local_mode() else {
            return;
        };
        if mode == Mode::CatchingUp && part.advice.must_write {
            self.counters.write_ahead(part.location);
        }
        let terms = Terms {
            may_wait: part.check.role != Role::Shadow,
            ..self.terms(index, mode)
        };
        if self.decide_locally(index, terms) {
            return;
        }
        let part = &mut self.parts[index];
        match mode {
            // Other calls may have added unsent hits since the advice.
            Mode::Allowance => part.advice.must_write = true,
            _ => part.step = Step::Waiting,
        }
    }

    /// For a part that Redis has not answered. `mode` holds unless it has fallen silent.
    pub(super) fn fall_back(&mut self, index: usize, mut mode: Mode) {
        self.look_again(index);
        if !self.parts[index].outlook.is_answering() {
            mode = Mode::Outage;
        }
        self.decide_locally(index, self.terms(index, mode));
    }

    /// For a part whose reply does not stand. Redis is up, so no failure policy applies.
    pub(super) fn overrule(&mut self, index: usize) {
        let policy = FailurePolicy::Local;
        self.decide_locally(
            index,
            Terms {
                policy,
                ..self.terms(index, Mode::Slow)
            },
        );
    }

    fn terms(&self, index: usize, mode: Mode) -> Terms {
        let (part, replica) = (&self.parts[index], &self.counters.replica);
        Terms {
            mode,
            policy: if part.is_as_usual(mode) {
                FailurePolicy::Local
            } else {
                part.policy
            },
            is_denied: self.is_denied,
            may_wait: false,
            replicas: replica.replicas_of(part.location, self.domain),
            replica_id: replica.settings.replica_id,
            returns: match part.check.limit.algorithm {
                Algorithm::Concurrency => replica.lease_returns.get(),
                _ => Default::default(),
            },
        }
    }

    /// Returns false if the part is still undecided.
    fn decide_locally(&mut self, index: usize, terms: Terms) -> bool {
        let Part { check, now, .. } = self.parts[index];
        let evict = match terms.mode {
            Mode::Outage => Evict::PartlyUsed,
            _ => Evict::EvenSpent,
        };
        let decide = |entry: &mut Entry| entry.decide_locally(check, &terms, now);
        let (step, reading) = match self.counters.upsert(check, evict, now, decide) {
            Ok(None) | Err(None) => return false,
            Ok(Some((reading, debt))) => (Step::ByEntry { debt, reading }, Some(reading)),
            // From here on, the table has no room for the key.
            Err(_) if terms.mode == Mode::Allowance => return false,
            Err(Some((reading, debt))) if !debt.is_charged => (Step::Done, Some(reading)),
            Err(_) => self.overflow(index, &terms),
        };
        let count = match (terms.policy, reading) {
            (FailurePolicy::Allow, _) if check.demand().is_some() => Count::FailedOpen,
            (FailurePolicy::Deny, _) if check.demand().is_some() => Count::FailedClosed,
            (_, Some(reading)) if self.parts[index].is_as_usual(terms.mode) => {
                Count::Stored(reading)
            }
            (_, Some(reading)) => Count::Local(reading),
            (_, None) => Count::FailedClosed,
        };
        self.set(index, step, count);
        true
    }

    fn overflow(&self, index: usize, terms: &Terms) -> (Step, Option<Reading>) {
        metrics::counter!("weir_backlog_dropped_total").increment(1);
        if terms.policy != FailurePolicy::Local {
            return (Step::Done, None);
        }
        let (overflow, replicas) = (&self.counters.replica.overflow, terms.replicas);
        let reading = overflow.decide(self.parts[index].check, replicas);
        (Step::ByOverflow { replicas }, reading)
    }
}

impl Part<'_> {
    /// `None` if Redis is to be asked.
    fn local_mode(&self) -> Option<Mode> {
        let is_local = self.policy == FailurePolicy::Local;
        let is_eventual = self.check.limit.eventual && self.check.demand().is_some();
        match self.outlook {
            Outlook::Down => Some(Mode::Outage),
            Outlook::Silent if is_local => Some(Mode::Outage),
            _ if self.advice.is_catching_up && is_local => Some(Mode::CatchingUp),
            Outlook::Slow if is_local || is_eventual => Some(Mode::Slow),
            _ if is_eventual => Some(Mode::Allowance),
            _ => None,
        }
    }

    /// Memory is where an eventual limit is meant to be decided, for as long as Redis answers.
    fn is_as_usual(&self, mode: Mode) -> bool {
        self.check.limit.eventual && mode.expects_replies()
    }
}
