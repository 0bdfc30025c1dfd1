//! What Redis has not heard of. This is the only record of it.

use std::mem::discriminant;

use super::Now;
use crate::algorithm::{Hit, WATCH};
use crate::model::{Action, Algorithm, Few, Limit, MAX_COST, Millis};

/// Above the most slots that a limit can have, each of which may be released in an outage.
const MAX_ACTIONS: usize = 16_384;
/// Calls that may be reports have costs of their own, and seldom merge.
const MAX_GUESSES: usize = 64;
/// Keeps one write to about a millisecond of Redis's time. The rest go in the next.
const ACTIONS_IN_A_WRITE: usize = 256;
/// A release or report may have overtaken the write that it belongs after. It is sent again
/// after this long, then twice as long, and so on.
const FIRST_RETRY: Millis = 100;
const RETRIES: u8 = 5;

/// Its times are on this replica's clock, except those within an `Action`.
#[derive(Default)]
pub(super) struct Unsent {
    /// Oldest first, and at most one in each 64th of the window.
    pub hits: Few<Hit>,
    pub actions: Vec<Deferred>,
}

#[derive(Clone, Copy)]
pub(super) struct Deferred {
    pub action: Action,
    made_at: Millis,
    due_at: Millis,
    misses: u8,
}

impl Deferred {
    pub fn new(action: Action, due_at: Millis) -> Self {
        Self {
            action,
            made_at: due_at,
            due_at,
            misses: 0,
        }
    }

    pub fn after_a_miss(self, now: Millis) -> Option<Self> {
        let due_at = now + (FIRST_RETRY << self.misses);
        (self.misses < RETRIES).then_some(Self {
            due_at,
            misses: self.misses + 1,
            ..self
        })
    }

    pub fn is_safe_to_repeat(&self) -> bool {
        matches!(
            self.action,
            Action::Occupy { .. } | Action::Release { .. } | Action::Peek { .. }
        )
    }

    /// Returns false if the two must stay apart.
    fn absorb(&mut self, other: &Self, limit: &Limit) -> bool {
        match (&mut self.action, other.action) {
            (
                Action::Admit { cost, calls, kind },
                Action::Admit {
                    cost: other_cost,
                    calls: more,
                    kind: other_kind,
                },
            ) if (*cost, *kind) == (other_cost, other_kind) => {
                *calls = calls.saturating_add(more);
                self.made_at = other.made_at;
            }
            (Action::Peek { .. }, Action::Peek { .. }) if self.due_at == other.due_at => {}
            (
                Action::Refund { cost, at: Some(at) },
                Action::Refund {
                    cost: more,
                    at: Some(other_at),
                },
            ) if share_a_slot(limit, *at, other_at) => {
                *cost = (*cost + more).min(MAX_COST);
                *at = other_at.max(*at);
            }
            (
                Action::Penalize {
                    strikes,
                    blocked_until,
                },
                Action::Penalize {
                    strikes: more,
                    blocked_until: until,
                },
            ) => {
                // A block uses up the strikes before it.
                *strikes = if until > 0 { 0 } else { *strikes + more };
                *blocked_until = until.max(*blocked_until);
            }
            _ => return false,
        }
        true
    }

    fn is_outdated(&self, limit: &Limit, now: Millis) -> bool {
        let lifetime = match self.action {
            Action::Admit { cost: 0, .. } => WATCH,
            Action::Penalize {
                blocked_until: 1.., ..
            } => limit.window.millis() + limit.penalty.map_or(0, |penalty| penalty.block),
            _ => limit.retention(),
        };
        self.made_at.saturating_add(lifetime) <= now
    }
}

/// Whether hits at these two of Redis's times may be kept as one.
fn share_a_slot(limit: &Limit, first: Millis, second: Millis) -> bool {
    match limit.algorithm {
        Algorithm::SlidingWindow => first / limit.window.grain() == second / limit.window.grain(),
        Algorithm::FixedWindow => limit.period(first).contains(&second),
        _ => true,
    }
}

impl Unsent {
    pub fn is_empty(&self) -> bool {
        self.hits.is_empty() && self.actions.is_empty()
    }

    pub fn has_any_due(&self, now: Millis) -> bool {
        !self.hits.is_empty() || self.actions.iter().any(|deferred| deferred.due_at <= now)
    }

    /// The cost of the hits alone.
    pub fn cost(&self) -> u64 {
        self.hits.iter().map(|hit| hit.cost).sum()
    }

    /// By how much it will change the usage that Redis shows.
    pub fn net_cost(&self) -> i64 {
        let mut net = self.cost() as i64;
        for deferred in &self.actions {
            match deferred.action {
                Action::Occupy { .. } => net += 1,
                Action::Release { .. } if deferred.misses == 0 => net -= 1,
                Action::Refund { cost, .. } => net -= cost as i64,
                _ => {}
            }
        }
        net
    }

    /// When the oldest was made. A retry has been written once, and a look writes nothing.
    pub fn oldest(&self) -> Option<Millis> {
        let is_owed =
            |deferred: &&Deferred| deferred.misses == 0 && deferred.action != Action::PEEK;
        let action = self
            .actions
            .iter()
            .find(is_owed)
            .map(|deferred| deferred.made_at);
        self.hits
            .first()
            .map(|hit| hit.at)
            .into_iter()
            .chain(action)
            .min()
    }

    pub fn add_hit(&mut self, limit: &Limit, hit: Hit, now: Now) {
        let next = self.hits.partition_point(|known| known.at <= hit.at);
        if let Some(known) = self.hits[..next].last_mut()
            && share_a_slot(limit, now.server.time(known.at), now.server.time(hit.at))
        {
            *known = Hit::new((known.cost + hit.cost).min(MAX_COST), hit.at);
            return;
        }
        self.hits.insert(next, hit);
    }

    pub fn defer(&mut self, limit: &Limit, mut deferred: Deferred, now: Now) {
        match deferred.action {
            Action::Refund { cost, at: None } => {
                let left = self.cancel_hits(cost);
                // The most that there is stands for all, however much of it was here.
                let cost = if cost == MAX_COST { cost } else { left };
                if cost == 0 {
                    return;
                }
                deferred.action = Action::Refund {
                    cost,
                    at: Some(now.on_server()),
                };
            }
            Action::Refund { cost, at: Some(at) } => {
                let cost = self.cancel_hit_at(limit, Hit::new(cost, at), now);
                if cost == 0 {
                    return;
                }
                deferred.action = Action::Refund { cost, at: Some(at) };
            }
            Action::Record { cost, at } => {
                let age = now.on_server().saturating_sub(at);
                return self.add_hit(limit, Hit::new(cost, now.local.saturating_sub(age)), now);
            }
            Action::Release { lease } if self.cancel_slots(|id| id == lease) => return,
            _ => {}
        }
        // Kinds alternate, so the last few are worth a look.
        for known in self.actions.iter_mut().rev().take(4) {
            if discriminant(&known.action) == discriminant(&deferred.action)
                && known.absorb(&deferred, limit)
            {
                return;
            }
        }
        let is_guess = matches!(
            deferred.action,
            Action::Report { .. } | Action::Admit { cost: 1.., .. }
        );
        if is_guess && self.actions.len() >= MAX_GUESSES {
            return;
        }
        if self.actions.len() >= MAX_ACTIONS {
            self.actions.drain(..MAX_ACTIONS / 4);
        }
        if self.actions.is_empty() {
            self.actions.reserve_exact(1);
        }
        self.actions.push(deferred);
    }

    /// Returns whether any of these leases was still unsent.
    pub fn cancel_slots(&mut self, has_ended: impl Fn(u64) -> bool) -> bool {
        let before = self.actions.len();
        self.actions.retain(
            |deferred| !matches!(deferred.action, Action::Occupy { lease } if has_ended(lease)),
        );
        self.actions.len() < before
    }

    /// Takes out what goes in the next write.
    pub fn take_due(&mut self, now: Millis) -> Self {
        let due = self
            .actions
            .extract_if(.., |deferred| deferred.due_at <= now);
        let actions = due.take(ACTIONS_IN_A_WRITE).collect();
        Self {
            hits: std::mem::take(&mut self.hits),
            actions,
        }
    }

    /// Not one of everything, which would then take the hits that came after it.
    pub fn delay_refunds(&mut self, until: Millis) {
        for deferred in &mut self.actions {
            if let Action::Refund {
                cost: ..MAX_COST, ..
            } = deferred.action
            {
                deferred.due_at = deferred.due_at.max(until);
            }
        }
    }

    /// Undoes `take_due`.
    pub fn put_back(&mut self, limit: &Limit, taken: Self, now: Now) {
        for hit in taken.hits {
            self.add_hit(limit, hit, now);
        }
        self.actions.splice(..0, taken.actions);
    }

    /// Drops what no longer counts.
    pub fn expire(&mut self, limit: &Limit, now: Millis) {
        let expired = self
            .hits
            .partition_point(|hit| hit.at.saturating_add(limit.retention()) <= now);
        self.hits.drain(..expired);
        if self
            .actions
            .first()
            .is_some_and(|oldest| oldest.is_outdated(limit, now))
            || self.actions.len() <= 4
        {
            self.actions
                .retain(|deferred| !deferred.is_outdated(limit, now));
        }
    }

    /// For a reset at that time.
    pub fn forget_until(&mut self, time: Millis) {
        self.hits.retain(|hit| hit.at > time);
        self.actions.retain(|deferred| deferred.made_at > time);
    }

    /// Merges the hits into a few, each at the time of its latest.
    pub fn compact(&mut self) {
        const FEW: usize = 4;
        if self.hits.len() > FEW {
            let merge =
                |run: &[Hit]| Hit::new(run.iter().map(|hit| hit.cost).sum(), run[run.len() - 1].at);
            self.hits = self
                .hits
                .chunks(self.hits.len().div_ceil(FEW))
                .map(merge)
                .collect();
        }
    }

    pub fn heap_bytes(&self) -> usize {
        let hits = if self.hits.spilled() {
            self.hits.capacity()
        } else {
            0
        };
        hits * size_of::<Hit>() + self.actions.capacity() * size_of::<Deferred>()
    }

    /// For a hit at one of Redis's times. Returns what is left of its cost.
    fn cancel_hit_at(&mut self, limit: &Limit, hit: Hit, now: Now) -> u64 {
        let holds = |known: &Hit| share_a_slot(limit, now.server.time(known.at), hit.at);
        let Some(index) = self.hits.iter().rposition(holds) else {
            return hit.cost;
        };
        let taken = hit.cost.min(self.hits[index].cost);
        self.hits[index].cost -= taken;
        if self.hits[index].cost == 0 {
            self.hits.remove(index);
        }
        hit.cost - taken
    }

    /// Latest first. Returns what is left of `cost`.
    fn cancel_hits(&mut self, mut cost: u64) -> u64 {
        while cost > 0
            && let Some(latest) = self.hits.last_mut()
        {
            let taken = cost.min(latest.cost);
            latest.cost -= taken;
            cost -= taken;
            if latest.cost == 0 {
                self.hits.pop();
            }
        }
        cost
    }
}
