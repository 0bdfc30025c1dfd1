//! Leases, each holding one slot until it is released by its id or one window has passed.

use std::collections::VecDeque;

use super::{Hit, Tally};
use crate::model::{Limit, Millis};

#[derive(Clone, Debug, Default)]
pub struct Concurrency {
    /// Time granted and id, oldest first.
    pub leases: VecDeque<(Millis, u64)>,
}

impl Tally for Concurrency {
    fn advance(&mut self, limit: &Limit, now: Millis) {
        let expired = self
            .leases
            .partition_point(|(at, _)| at + limit.window.millis() <= now);
        self.leases.drain(..expired);
    }

    fn wait(&self, limit: &Limit, cost: u64, now: Millis) -> Millis {
        let last_in_the_way =
            (self.leases.len() + cost as usize).checked_sub(limit.amount as usize + 1);
        last_in_the_way.map_or(0, |index| {
            self.leases[index].0 + limit.window.millis() - now
        })
    }

    fn add(&mut self, _: &Limit, hit: Hit, now: Millis) {
        self.leases.push_back((now, hit.lease));
    }

    fn remove(&mut self, _: &Limit, hit: Hit, _: Millis) {
        if let Some(index) = self.leases.iter().position(|&(_, id)| id == hit.lease) {
            self.leases.remove(index);
        }
    }

    fn remaining(&self, limit: &Limit) -> u64 {
        limit.amount.saturating_sub(self.leases.len() as u64)
    }

    fn used(&self, _: &Limit, _: Millis) -> u64 {
        self.leases.len() as u64
    }

    fn expiry(&self, limit: &Limit) -> Millis {
        self.leases
            .back()
            .map_or(0, |(at, _)| at + limit.window.millis())
    }
}
