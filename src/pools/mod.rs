//! Fair pools. A pool and each of its members are ordinary counters, decided with the rest of the
//! call. All that is done here is to set each member's amount beforehand, from recent demand.

mod demand;
mod level;

use foldhash::HashMap;
use serde::Serialize;

pub use self::demand::Claim;
use self::demand::{Demand, RefusedBy, Sighting};
use crate::engine::{Part, Plan};
use crate::model::{Action, Check, Count, CounterKey, Few, Millis, Role};
use crate::rules::Pool;
use crate::sharded::Sharded;

/// By the key of each pool's counter.
#[derive(Default)]
pub struct Pools(Sharded<HashMap<CounterKey, Demand>, 64>);

/// One member's checks in a call, by their places in the plan.
pub struct Membership {
    share: usize,
    whole: usize,
    headroom: Option<usize>,
    weight: u32,
}

/// As this replica last saw it.
#[derive(Serialize)]
pub struct PoolStatus {
    pub domain: String,
    pub name: String,
    pub limit: String,
    pub capacity: u64,
    pub used: u64,
    /// Of a member of weight 1. `None` while there is room for everyone.
    pub share: Option<f64>,
    /// How many members have lately been refused for their share.
    pub held: usize,
}

impl Pools {
    fn with<R>(&self, pool: &Pool, look: impl FnOnce(&mut Demand) -> R) -> R {
        look(
            self.0
                .lock(pool.key.short())
                .entry(pool.key)
                .or_insert_with(|| Demand::new(pool.limit)),
        )
    }

    fn if_known(&self, pool: CounterKey, change: impl FnOnce(&mut Demand)) {
        if let Some(demand) = self.0.lock(pool.short()).get_mut(&pool) {
            change(demand);
        }
    }

    /// Holds each member in the plan to its present share.
    pub fn share_out(&self, plan: &mut Plan, now: impl Fn() -> Millis) -> Few<Membership> {
        let mut memberships = Few::new();
        // Backwards, since a part may be added.
        for index in (0..plan.parts.len()).rev() {
            let part = &plan.parts[index];
            let Some((written, pool)) = part
                .written
                .and_then(|written| Some((written, written.pool()?)))
            else {
                continue;
            };
            let Some(weight) = plan.items[part.item].found.weight(written) else {
                continue;
            };
            let (share, whole, now) = (part.check, plan.parts[index + 1].check, now());
            let check = &mut plan.checks[share];
            let member = check.key.short();
            let (amount, headroom) = self.with(pool, |demand| {
                demand.level(pool.limit, now);
                (demand.share(member, weight), demand.headroom(member, now))
            });
            // However small its share, a member who has nothing may ask for one call.
            let cost = check.demand().unwrap_or(0);
            check.limit.amount = amount.max(cost.min(pool.limit.amount));
            let is_spend = matches!(check.action, Action::Spend { .. });
            let headroom = (headroom > 0 && is_spend).then(|| {
                let check = plan.checks.len();
                plan.checks.push(Check {
                    action: Action::Peek {
                        room: (headroom + cost).min(pool.limit.amount),
                    },
                    ..plan.checks[whole]
                });
                plan.policies.push(plan.policies[whole]);
                plan.parts.insert(
                    index + 2,
                    Part {
                        check,
                        cost: 0,
                        ..plan.parts[index].clone()
                    },
                );
                check
            });
            memberships.push(Membership {
                share,
                whole,
                headroom,
                weight,
            });
        }
        memberships
    }

    /// Learns from the counts. Returns the checks that take back what a call was charged although
    /// its pool refused it, as happens in shadow mode.
    pub fn observe(
        &self,
        memberships: &[Membership],
        checks: &[Check],
        counts: &[Count],
        now: impl Fn() -> Millis,
    ) -> Few<Check> {
        let mut undoings = Few::new();
        for membership in memberships {
            let refusal = membership.refusal(counts);
            if let Some(sighting) = membership.sighting(checks, counts) {
                self.if_known(checks[membership.whole].key, |demand| {
                    demand.note(&sighting, now())
                });
            }
            for index in [membership.share, membership.whole]
                .into_iter()
                .filter(|_| refusal.is_some())
            {
                let charged = counts[index]
                    .reading()
                    .filter(|reading| reading.is_charged());
                let check = &checks[index];
                let undoing = charged.and_then(|reading| check.undo(reading.at));
                let undoing = undoing.map(|action| Check::upkeep(check.key, check.limit, action));
                undoings.extend(undoing.filter(|undoing| !undoings.contains(undoing)));
            }
        }
        undoings
    }

    pub fn share_of(&self, pool: &Pool, member: CounterKey, weight: u32, now: Millis) -> u64 {
        self.with(pool, |demand| {
            demand.level(pool.limit, now);
            demand
                .share(member.short(), weight)
                .max(pool.limit.amount.min(1))
        })
    }

    pub fn status(&self, pool: &Pool, now: Millis) -> PoolStatus {
        self.with(pool, |demand| PoolStatus {
            domain: pool.domain.to_string(),
            name: pool.name.to_string(),
            limit: pool.limit.to_string(),
            capacity: pool.limit.amount,
            used: demand.used(now),
            share: demand.level(pool.limit, now),
            held: demand.held(now),
        })
    }

    /// For each pool that is in demand: its key, and what the other replicas should know.
    /// Those that are idle are forgotten.
    pub fn reports(&self, now: Millis) -> Vec<(CounterKey, Vec<Claim>)> {
        let mut reports = Vec::new();
        for mut pools in self.0.lock_each() {
            pools.retain(|_, demand| !demand.is_idle(now));
            reports.extend(
                pools
                    .iter()
                    .filter_map(|(key, demand)| Some((*key, demand.report(now)?))),
            );
        }
        reports
    }

    /// Slots end and hits leave with no call to show it.
    pub fn due_readings(&self, now: Millis) -> Vec<Check> {
        let peek = |(key, demand): (&CounterKey, &Demand)| {
            Some(Check::upkeep(*key, demand.due_reading(now)?, Action::PEEK))
        };
        let mut checks = Vec::new();
        for pools in self.0.lock_each() {
            checks.extend(pools.iter().filter_map(peek));
        }
        checks
    }

    pub fn take_reading(&self, pool: CounterKey, remaining: u64, now: Millis) {
        self.if_known(pool, |demand| demand.take_reading(remaining, now));
    }

    pub fn hear(
        &self,
        pool: CounterKey,
        reports: Vec<(u64, Vec<Claim>)>,
        replicas: u32,
        now: Millis,
    ) {
        self.if_known(pool, |demand| demand.hear(reports, replicas, now));
    }
}

impl Membership {
    fn refusal(&self, counts: &[Count]) -> Option<RefusedBy> {
        let checks = [
            (Some(self.share), RefusedBy::Share),
            (self.headroom, RefusedBy::Headroom),
            (Some(self.whole), RefusedBy::Pool),
        ];
        let refusing = checks
            .into_iter()
            .find(|(index, _)| index.is_some_and(|index| !counts[index].fits()));
        refusing.map(|(_, refusal)| refusal)
    }

    fn sighting(&self, checks: &[Check], counts: &[Count]) -> Option<Sighting> {
        let (share, whole) = (&checks[self.share], &checks[self.whole]);
        let (own, pool) = (counts[self.share].reading()?, counts[self.whole].reading()?);
        // A call that another limit denies could not have used the pool.
        let denies = |(check, count): (&Check, &Count)| {
            check.role == Role::Enforced
                && !count.fits()
                && check.key != share.key
                && check.key != whole.key
        };
        let cost = match share.action {
            Action::Spend { cost, .. }
                if cost <= whole.limit.amount && !checks.iter().zip(counts).any(denies) =>
            {
                cost
            }
            _ => 0,
        };
        Some(Sighting {
            member: share.key.short(),
            weight: self.weight,
            cost,
            used: share.limit.amount.saturating_sub(own.remaining),
            is_full: own.remaining == 0,
            pool_used: whole.limit.amount.saturating_sub(pool.remaining),
            refusal: self.refusal(counts).filter(|_| cost > 0),
        })
    }
}
