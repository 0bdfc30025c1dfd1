//! What one replica knows of the demand on one pool, and the level that follows from it.
//!
//! A member wants what it has used, plus what it was refused. Its counter gives the first, for all
//! replicas together. Replicas tell each other only the second.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::level::{Want, fill};
use crate::model::{Algorithm, Limit, Millis};

/// The rest are taken to want only what they have, which the pool's own counter shows.
const MAX_MEMBERS: usize = 1024;
const MAX_CLAIMS: usize = 64;
/// How long a refused slot still counts as wanted.
const SLOT_MEMORY: Millis = 5000;
/// The level is found again after this part of the window, or of the capacity.
const STEPS: u64 = 64;
const LONGEST_STEP: Millis = 50;
const READ_INTERVAL: Millis = 1000;

/// What one call showed.
pub struct Sighting {
    pub member: u64,
    pub weight: u32,
    pub cost: u64,
    pub used: u64,
    /// It may have used more than its share now lets the counter show.
    pub is_full: bool,
    pub pool_used: u64,
    pub refusal: Option<RefusedBy>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum RefusedBy {
    Share,
    /// What is left is kept for members below their share.
    Headroom,
    Pool,
}

/// One member's demand.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Claim {
    member: u64,
    weight: u32,
    used: f32,
    refused: f32,
}

#[derive(Default)]
struct Member {
    weight: u32,
    used: f64,
    /// A slow average of that.
    usual: f64,
    known_since: Millis,
    seen_at: Millis,
    /// In this half of the memory, and in the last.
    refused: [f64; 2],
    held_until: Millis,
}

pub struct Demand {
    limit: Limit,
    members: HashMap<u64, Member>,
    /// By replica, each with when it was heard.
    others: HashMap<u64, (Millis, Vec<Claim>)>,
    heard_at: Millis,
    replicas: u32,
    pool_used: u64,
    read_at: Millis,
    last_call: Millis,
    half_began: Millis,
    /// The share of a member of weight 1. `None` while there is room for everyone.
    level: Option<f64>,
    /// When there last was.
    short_since: Millis,
    leveled_at: Millis,
    /// Since then.
    calls: usize,
    cost: u64,
}

impl Demand {
    pub fn new(limit: Limit) -> Self {
        Self {
            limit,
            members: HashMap::default(),
            others: HashMap::default(),
            heard_at: 0,
            replicas: 1,
            pool_used: 0,
            read_at: 0,
            last_call: 0,
            half_began: 0,
            level: None,
            short_since: 0,
            leveled_at: 0,
            calls: 0,
            cost: 0,
        }
    }

    fn has_slots(&self) -> bool {
        self.limit.algorithm == Algorithm::Concurrency
    }

    /// How long a call goes on counting as demand.
    fn memory(&self) -> Millis {
        let window = self.limit.window.millis();
        if self.has_slots() {
            window.min(SLOT_MEMORY)
        } else {
            window
        }
    }

    /// From 1 for what is news, to 0 for what is forgotten.
    fn freshness(&self, age: Millis) -> f64 {
        (1.0 - age as f64 / self.memory() as f64).max(0.0)
    }

    /// What shares add up to. The rest takes the swings of the members below their share.
    fn aim(&self) -> u64 {
        let percent = if self.has_slots() { 94 } else { 95 };
        (self.limit.amount * percent / 100).max((self.limit.amount * 9).div_ceil(10))
    }

    pub fn is_idle(&self, now: Millis) -> bool {
        self.last_call + self.limit.window.millis() <= now
    }

    /// The pool's limit, if no call has lately shown its use.
    pub fn due_reading(&self, now: Millis) -> Option<Limit> {
        (self.read_at + READ_INTERVAL <= now).then_some(self.limit)
    }

    pub fn take_reading(&mut self, remaining: u64, now: Millis) {
        (self.pool_used, self.read_at) = (self.limit.amount.saturating_sub(remaining), now);
    }

    pub fn used(&self, now: Millis) -> u64 {
        if self.is_idle(now) { 0 } else { self.pool_used }
    }

    pub fn held(&self, now: Millis) -> usize {
        self.members
            .values()
            .filter(|member| now < member.held_until)
            .count()
    }

    pub fn level(&mut self, limit: Limit, now: Millis) -> Option<f64> {
        let step = (self.memory() / STEPS).clamp(1, LONGEST_STEP);
        // A burst must not outrun the level, nor finding it cost more than the calls.
        let is_overtaken =
            self.cost > self.limit.amount / STEPS && self.calls > self.members.len() / 8;
        if limit != self.limit || is_overtaken || self.leveled_at + step <= now {
            (self.limit, self.leveled_at, self.calls, self.cost) = (limit, now, 0, 0);
            self.forget(now);
            if self.level.is_none() {
                self.short_since = now;
            }
            self.level = self.find_level(now);
        }
        self.level
    }

    fn exact_share(&self, id: u64, weight: u32) -> u64 {
        // Members round up or down by their ids, so that the fractions are not all lost.
        let rounding = (id >> 40) as f64 / f64::from(1 << 24);
        let share = self.level.map_or(u64::MAX, |level| {
            (level * f64::from(weight) + rounding) as u64
        });
        share.min(self.aim())
    }

    /// Calls come at random, so a steady member may pass its share by chance, as far as chance goes.
    pub fn share(&self, id: u64, weight: u32) -> u64 {
        let share = self.exact_share(id, weight);
        let is_steady = |member: &Member| member.total_refused() == 0.0 && !member.is_surging();
        if self.level.is_some() && self.members.get(&id).is_some_and(is_steady) {
            return self.aim().min(share + 2 * share.isqrt());
        }
        share
    }

    /// What must stay free after this member's call. What is lent cannot be taken back, so a smaller
    /// share comes too late for a quiet member who arrives to find the pool full.
    pub fn headroom(&self, id: u64, now: Millis) -> u64 {
        let is_kept_out = |member: &Member| {
            let (used, share) = (member.used as u64, self.exact_share(id, member.weight));
            let is_early = now < self.short_since + self.memory() / 4;
            let came_just_before = self
                .short_since
                .checked_sub(member.known_since)
                .is_some_and(|lead| lead < self.memory() / 4);
            let has_brought_shortage = is_early && came_just_before && 8 * used >= share;
            let wants_more = member.is_surging() || member.total_refused() >= share as f64;
            let is_pressing =
                now < member.held_until || has_brought_shortage || wants_more && 2 * used >= share;
            // On a rate, a spent share is enough to hold it, and that denial needs no trip to Redis.
            is_pressing && (self.has_slots() || used < share)
        };
        let is_kept_out = self.level.is_some() && self.members.get(&id).is_some_and(is_kept_out);
        if is_kept_out {
            self.limit.amount - self.aim()
        } else {
            0
        }
    }

    pub fn note(&mut self, seen: &Sighting, now: Millis) {
        (self.pool_used, self.read_at, self.last_call) = (seen.pool_used, now, now);
        (self.calls, self.cost) = (self.calls + 1, self.cost.saturating_add(seen.cost));
        if self.members.len() >= MAX_MEMBERS && !self.members.contains_key(&seen.member) {
            return;
        }
        let (memory, share, has_slots) = (
            self.memory(),
            self.exact_share(seen.member, seen.weight),
            self.has_slots(),
        );
        let member = self.members.entry(seen.member).or_insert_with(|| Member {
            known_since: now,
            ..Member::default()
        });
        let age = now.saturating_sub(member.seen_at) as f64 / memory as f64;
        member.usual += (member.used - member.usual) * (2.0 * age).min(1.0);
        let earlier = member.used * (1.0 - age);
        member.used = if seen.is_full && !has_slots {
            earlier.max(seen.used as f64)
        } else {
            seen.used as f64
        };
        (member.weight, member.seen_at) = (seen.weight, now);
        if seen.refusal.is_some() {
            member.refused[0] += seen.cost as f64;
        }
        let had_nothing = seen.used <= if seen.refusal.is_some() { 0 } else { seen.cost };
        if seen.refusal == Some(RefusedBy::Share) {
            member.held_until = now + memory;
        } else if had_nothing && share > 2 * seen.cost {
            member.held_until = 0;
        }
    }

    fn forget(&mut self, now: Millis) {
        let memory = self.memory();
        self.members
            .retain(|_, member| now < member.seen_at + memory);
        let halves = now.saturating_sub(self.half_began) / memory.div_ceil(2);
        if halves > 0 {
            self.half_began = now;
            for member in self.members.values_mut() {
                member.refused = [0.0, if halves == 1 { member.refused[0] } else { 0.0 }];
            }
        }
        if self.members.len() >= MAX_MEMBERS {
            let mut claims = self.own_claims(now);
            claims.select_nth_unstable_by(MAX_MEMBERS / 2, Claim::greatest_first);
            for Claim { member, .. } in &claims[MAX_MEMBERS / 2..] {
                self.members.remove(member);
            }
        }
    }

    fn own_claims(&self, now: Millis) -> Vec<Claim> {
        let claim = |(id, member): (&u64, &Member)| {
            let fresh = self.freshness(now.saturating_sub(member.seen_at));
            Claim {
                member: *id,
                weight: member.weight,
                used: (member.used * fresh) as f32,
                refused: (member.total_refused() * fresh) as f32,
            }
        };
        self.members.iter().map(claim).collect()
    }

    fn all_claims(&self, now: Millis) -> Vec<Claim> {
        let mut claims = self.own_claims(now);
        for (heard_at, reported) in self.others.values() {
            let fresh = self.freshness(self.heard_at - heard_at) as f32;
            claims.extend(reported.iter().map(|claim| Claim {
                used: claim.used * fresh,
                refused: claim.refused * fresh,
                ..*claim
            }));
        }
        if !self.others.is_empty() {
            claims.sort_by_key(|claim| claim.member);
            claims.dedup_by(|next, kept| {
                if next.member == kept.member {
                    (kept.used, kept.refused) =
                        (kept.used.max(next.used), kept.refused + next.refused);
                }
                next.member == kept.member
            });
        }
        claims
    }

    fn find_level(&self, now: Millis) -> Option<f64> {
        let claims = self.all_claims(now);
        let used_by = |is_refused| -> f64 {
            claims
                .iter()
                .filter(|claim| claim.is_refused() == is_refused)
                .map(|claim| f64::from(claim.used))
                .sum()
        };
        // A member's slots are read just after it took one, so only the pool's counter has their sum.
        let others = (self.used(now) as f64 - used_by(true)).max(0.0);
        let known = used_by(false);
        let scale = if self.has_slots() {
            (others / known).min(1.0)
        } else {
            1.0
        };
        let unknown = (others - known).max(0.0);
        let want = |claim: &Claim| Want {
            amount: f64::from(claim.used + claim.refused)
                * if claim.is_refused() { 1.0 } else { scale },
            weight: claim.weight.into(),
        };
        let mut wants: Vec<_> = claims.iter().map(want).collect();

        let mut room = self.aim() as f64;
        if self.has_slots() {
            // A freed slot waits for its member's next call. The headroom makes up for the excess.
            room += self.limit.amount as f64 / 50.0
                + claims.iter().filter(|claim| claim.is_refused()).count() as f64 / 2.0;
        }
        // Those whom this replica does not know cannot have a right to more than an even split.
        let weight: f64 = wants.iter().map(|want| want.weight).sum();
        let least = room / (weight.max(1.0) * f64::from(self.replicas));
        fill(room - unknown, &mut wants).map(|level| level.max(least))
    }

    /// What the other replicas should know, or `None` while the pool is far from full.
    pub fn report(&self, now: Millis) -> Option<Vec<Claim>> {
        let mut claims = self.own_claims(now);
        claims.retain(Claim::is_refused);
        claims.sort_unstable_by(Claim::greatest_first);
        claims.truncate(MAX_CLAIMS);
        (!claims.is_empty() || !self.others.is_empty() || 2 * self.used(now) > self.limit.amount)
            .then_some(claims)
    }

    /// While Redis is down nothing is heard, and the last reports stand.
    pub fn hear(&mut self, reports: Vec<(u64, Vec<Claim>)>, replicas: u32, now: Millis) {
        (self.heard_at, self.replicas) = (now, replicas);
        self.others.extend(
            reports
                .into_iter()
                .map(|(replica, claims)| (replica, (now, claims))),
        );
        let memory = self.memory();
        self.others
            .retain(|_, (heard_at, _)| now < *heard_at + memory);
    }
}

impl Member {
    fn total_refused(&self) -> f64 {
        self.refused[0] + self.refused[1]
    }

    fn is_surging(&self) -> bool {
        self.used >= 2.0 * self.usual + 3.0
    }
}

impl Claim {
    fn is_refused(&self) -> bool {
        self.refused > 0.0
    }

    fn greatest_first(a: &Self, b: &Self) -> std::cmp::Ordering {
        (b.used + b.refused).total_cmp(&(a.used + a.refused))
    }
}
