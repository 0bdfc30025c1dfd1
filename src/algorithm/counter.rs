//! What a check does to a counter, whatever its algorithm. A store first `assess`es every check
//! of a call and then `settle`s each, which makes the call all or nothing.

use super::bucket::Bucket;
use super::concurrency::Concurrency;
use super::fixed_window::FixedWindow;
use super::sliding_window::SlidingWindow;
use super::{Hit, Tally};
use crate::model::{
    Action, Algorithm, Charge, Check, Limit, Millis, Penalty, Reading, Standing, Unit,
};

/// How long after a check with cost 0 the response's true cost may still be reported.
pub const WATCH: Millis = Unit::Hour.millis();

#[derive(Clone, Debug)]
pub struct Counter {
    usage: AnyTally,
    /// Boxed, since few counters have any.
    marks: Option<Box<Marks>>,
}

#[derive(Clone, Debug)]
enum AnyTally {
    Sliding(SlidingWindow),
    Fixed(FixedWindow),
    Bucket(Bucket),
    Concurrency(Concurrency),
}

#[derive(Clone, Debug, Default)]
struct Marks {
    watched_until: Millis,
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
        Self { usage, marks: None }
    }

    /// Does the check fit? Charges nothing.
    pub fn assess(&mut self, check: &Check, now: Millis) -> Reading {
        let mut reading = Reading {
            at: now,
            ..Reading::default()
        };
        self.tally().advance(&check.limit, now);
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
        let hit = |cost, at, lease| Hit { cost, at, lease };
        let passed = admitted && reading.fits();
        match check.action {
            Action::Spend {
                cost,
                always,
                lease,
            } => {
                if always
                    || self
                        .marks
                        .as_ref()
                        .is_some_and(|marks| marks.watched_until > now)
                {
                    reading.charge = Charge::Regardless;
                } else if passed {
                    reading.charge = Charge::IfAdmitted;
                }
                if reading.charge != Charge::Nothing {
                    self.tally().add(limit, hit(cost, now, lease), now);
                }
            }
            Action::Watch => self.marks.get_or_insert_default().watched_until = now + WATCH,
            Action::Refund { cost, at } => {
                self.tally()
                    .remove(limit, hit(cost, at.unwrap_or(now).min(now), 0), now)
            }
            Action::Record { cost, age } => {
                self.tally()
                    .add(limit, hit(cost, now.saturating_sub(age), 0), now)
            }
            Action::Release { lease } => self.tally().remove(limit, hit(0, now, lease), now),
            Action::Reset => {
                *self = Self::new(limit.algorithm);
                self.tally().advance(limit, now);
            }
            Action::Peek => {}
        }
        if let Some(penalty) = limit.penalty
            && reading.standing == Standing::Over
            && check.action != Action::Peek
        {
            reading.standing = self.strike(limit, penalty, now);
        }
        if !passed && let Some(cost) = check.demand() {
            // A charge or a block may just have pushed the retry back.
            reading.wait = self.wait(limit, cost, now);
        }
        let remaining = if self.block_left(limit, now) > 0 {
            0
        } else {
            self.tally().remaining(limit)
        };
        reading.remaining = remaining as u32;
        if reading.remaining < limit.capacity() {
            reading.reset = self.wait(limit, remaining + 1, now);
        }
    }

    /// The moment from which this counter is as good as a new one.
    pub fn expiry(&mut self, limit: &Limit) -> Millis {
        let marks = self.marks.as_ref();
        let marks = marks.map_or(0, |marks| {
            marks
                .watched_until
                .max(marks.blocked_until)
                .max(marks.strikes.expiry(limit))
        });
        self.tally().expiry(limit).max(marks)
    }

    fn wait(&mut self, limit: &Limit, cost: u64, now: Millis) -> Millis {
        let turn = if cost > limit.capacity().into() {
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
        let (Some(marks), Some(penalty)) = (&mut self.marks, limit.penalty) else {
            return 0;
        };
        marks.blocked_until = marks.blocked_until.min(now + penalty.block);
        marks.blocked_until.saturating_sub(now)
    }

    fn strike(&mut self, limit: &Limit, penalty: Penalty, now: Millis) -> Standing {
        let tolerance = Limit::new(Algorithm::SlidingWindow, penalty.after, limit.window);
        let marks = self.marks.get_or_insert_default();
        marks.strikes.advance(&tolerance, now);
        marks.strikes.add(
            &tolerance,
            Hit {
                cost: 1,
                at: now,
                lease: 0,
            },
            now,
        );
        if marks.strikes.remaining(&tolerance) > 0 {
            return Standing::Over;
        }
        marks.strikes = SlidingWindow::default();
        marks.blocked_until = now + penalty.block;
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
