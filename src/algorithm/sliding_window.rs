//! A running total and a short log of hits. Each leaves one window after its time.

use std::collections::VecDeque;

use super::{Hit, Tally};
use crate::model::{Limit, Millis};

/// Up to this limit, each millisecond has its own entry and the window is exact. Above it, hits
/// in one 64th of the window merge and take the latest time, which can only delay a release.
const EXACT: usize = 128;

#[derive(Clone, Debug, Default)]
pub struct SlidingWindow {
    total: u64,
    /// Oldest first.
    log: VecDeque<(Millis, u32)>,
}

impl SlidingWindow {
    pub fn heap_bytes(&self) -> usize {
        self.log.capacity() * size_of::<(Millis, u32)>()
    }

    /// Merges neighbours until few are left. Each takes the later time, so no place frees early.
    pub fn compact(&mut self) {
        const FEW: usize = 8;
        if self.log.capacity() <= FEW {
            return;
        }
        let run = self.log.len().div_ceil(FEW / 2).max(1);
        let mut merged = VecDeque::with_capacity(FEW / 2);
        for entries in self.log.make_contiguous().chunks(run) {
            let counts = entries.iter().map(|(_, count)| *count);
            merged.push_back((
                entries[entries.len() - 1].0,
                counts.fold(0, u32::saturating_add),
            ));
        }
        self.total = merged.iter().map(|(_, count)| u64::from(*count)).sum();
        self.log = merged;
    }
}

impl Tally for SlidingWindow {
    fn advance(&mut self, limit: &Limit, now: Millis) {
        while let Some(&(at, count)) = self.log.front()
            && at + limit.window.millis() <= now
        {
            self.total -= u64::from(count);
            self.log.pop_front();
        }
    }

    fn wait(&self, limit: &Limit, cost: u64, now: Millis) -> Millis {
        let mut excess = (self.total + cost).saturating_sub(limit.amount);
        let mut free_at = now;
        for &(at, count) in &self.log {
            if excess == 0 {
                break;
            }
            excess = excess.saturating_sub(count.into());
            free_at = at + limit.window.millis();
        }
        free_at - now
    }

    fn add(&mut self, limit: &Limit, hit: Hit, now: Millis) {
        if hit.at + limit.window.millis() <= now {
            return;
        }
        // A log grows past its limit when denied calls are charged, so its length counts too.
        let coarse = limit.amount as usize > EXACT || self.log.len() >= EXACT;
        let grain = if coarse { limit.window.grain() } else { 1 };
        let next = self
            .log
            .iter()
            .rposition(|&(at, _)| at <= hit.at)
            .map_or(0, |index| index + 1);
        let shares_slot = |&index: &usize| {
            self.log
                .get(index)
                .is_some_and(|(at, _)| at / grain == hit.at / grain)
        };
        let index = [next.wrapping_sub(1), next]
            .into_iter()
            .find(shares_slot)
            .unwrap_or_else(|| {
                if self.log.is_empty() {
                    // Most counters never see a second hit.
                    self.log.reserve_exact(1);
                }
                self.log.insert(next, (hit.at, 0));
                next
            });
        let (at, count) = &mut self.log[index];
        let added = hit.cost.min((u32::MAX - *count).into());
        *at = hit.at.max(*at);
        *count += added as u32;
        self.total += added;
    }

    /// Starts at the entry that holds the hit: to take from a later one would free a place early.
    fn remove(&mut self, limit: &Limit, hit: Hit, now: Millis) {
        if hit.at + limit.window.millis() <= now {
            return;
        }
        let holder = self.log.partition_point(|&(at, _)| at < hit.at);
        let mut owed = hit.cost;
        for (_, count) in self.log.iter_mut().take(holder + 1).rev() {
            let taken = owed.min((*count).into());
            *count -= taken as u32;
            self.total -= taken;
            owed -= taken;
        }
        self.log.retain(|&(_, count)| count > 0);
    }

    fn remaining(&self, limit: &Limit) -> u64 {
        limit.amount.saturating_sub(self.total)
    }

    fn used(&self, _: &Limit, since: Millis) -> u64 {
        let earlier = self.log.iter().take_while(|(at, _)| *at <= since);
        self.total - earlier.map(|(_, count)| u64::from(*count)).sum::<u64>()
    }

    fn expiry(&self, limit: &Limit) -> Millis {
        self.log
            .back()
            .map_or(0, |(at, _)| at + limit.window.millis())
    }
}
