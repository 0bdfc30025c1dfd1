//! Counters that live in this process alone.

use super::counter_table::CounterTable;
use super::overflow::Overflow;
use super::table::{Budget, Evict};
use crate::model::{Action, Charge, Check, Clock, Count, Few};

/// The store where there is no Redis.
pub struct MemoryCounters {
    pub(super) table: CounterTable,
    pub(super) overflow: Overflow,
}

impl MemoryCounters {
    /// For a virtual clock, where no key may be lost.
    pub fn unbounded(clock: Clock) -> Self {
        let budget = Budget {
            keys: usize::MAX / 2,
            bytes: usize::MAX / 2,
        };
        Self {
            table: CounterTable::new(budget, Evict::Nothing, clock.clone()),
            overflow: Overflow::new(Budget { keys: 1, ..budget }, clock),
        }
    }

    pub fn decide(&self, checks: &[Check], is_denied: bool) -> Few<Count> {
        let readings = self.table.decide_call(checks, is_denied);
        let mut counts = Few::with_capacity(checks.len());
        let mut has_overflowed = false;
        for (check, reading) in checks.iter().zip(&readings) {
            has_overflowed |= reading.is_none();
            counts.push(match reading {
                Some(reading) => Count::Stored(*reading),
                None => self
                    .overflow
                    .decide(check, 1)
                    .map_or(Count::FailedClosed, Count::Stored),
            });
            if let Action::Release { .. } = check.action {
                self.overflow.release(check);
            }
        }
        if has_overflowed && (is_denied || !super::is_admitted(checks, &counts)) {
            for ((check, count), own) in checks.iter().zip(&mut counts).zip(&readings) {
                self.take_back(check, count, own.is_some());
            }
        }
        counts
    }

    fn take_back(&self, check: &Check, count: &mut Count, has_own_counter: bool) {
        let Count::Stored(reading) = count else {
            return;
        };
        if reading.charge != Charge::IfAdmitted {
            return;
        }
        if has_own_counter {
            self.table.undo(check, reading.at);
        } else {
            self.overflow.undo(check, 1, reading.at);
        }
        reading.take_back(check);
    }
}
