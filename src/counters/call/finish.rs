//! Once the verdict is known: taking back a denied call's charges, and noting what Redis is owed.

use std::sync::Arc;

use super::{Part, Progress, Step};
use crate::counters::entry::{Debt, Entry};
use crate::counters::on_redis::RedisCounters;
use crate::counters::table::Evict;
use crate::model::{Charge, Count, Few, admits};

impl Progress<'_> {
    pub(super) fn finish(&mut self) -> Few<Count> {
        let counters = self.counters;
        let fits = |part: &Part| (part.check.role, part.count.fits());
        if self.is_denied || !admits(self.parts.iter().map(fits)) {
            for part in &mut self.parts {
                part.take_back(counters);
            }
        }
        for exchange in self.late.drain(..) {
            let mut debts = Few::new();
            for &index in &exchange.parts {
                debts.push(self.parts[index].take_debt());
            }
            counters.spawn(exchange.take_late_replies(counters.clone(), debts));
        }
        for part in &mut self.parts {
            let debt = part.take_debt();
            let owe = |entry: &mut Entry| entry.owe(part.check, &debt, part.now);
            if !debt.is_empty()
                && counters
                    .upsert(part.check, Evict::PartlyUsed, part.now, owe)
                    .is_err()
            {
                metrics::counter!("weir_backlog_dropped_total").increment(1);
            }
        }
        self.parts.iter().map(|part| part.count).collect()
    }
}

impl Part<'_> {
    /// The call is denied, so it costs this counter nothing.
    fn take_back(&mut self, counters: &Arc<RedisCounters>) {
        let (check, now) = (self.check, self.now);
        let reading = match (self.step, self.count) {
            (Step::ByEntry { reading, .. }, _)
            | (_, Count::Stored(reading) | Count::Local(reading)) => reading,
            _ => return,
        };
        if reading.charge != Charge::IfAdmitted {
            return;
        }
        match &mut self.step {
            Step::ByRedis => {
                let refund = |entry: &mut Entry| entry.refund(check, &reading, now);
                let _ = counters.upsert(check, Evict::EvenSpent, now, refund);
            }
            Step::ByEntry { debt, .. } => {
                let take_back = |entry: &mut Entry| entry.take_back(check, debt, now);
                counters.update(self.location, now, take_back);
            }
            Step::ByOverflow { replicas } => {
                counters.replica.overflow.undo(check, *replicas, reading.at);
            }
            Step::Later | Step::Undecided | Step::Waiting | Step::Done => {}
        }
        if let Count::Stored(reading) | Count::Local(reading) = &mut self.count {
            reading.take_back(check);
        }
    }

    fn take_debt(&mut self) -> Debt {
        match &mut self.step {
            Step::ByEntry { debt, .. } => std::mem::take(debt),
            _ => Debt::default(),
        }
    }
}
