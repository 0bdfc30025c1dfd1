//! From a request to the checks that a store must decide.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::Shared;
use crate::model::{
    Action, Algorithm, Check, Descriptor, FailurePolicy, Few, Hits, Lease, Limit, MAX_COST, Millis,
    Request, Role,
};
use crate::rules::{Match, RuleLimit, Rules};

/// A Lua function takes at most 8,000 values, and the script needs three for each check of a batch.
const MAX_CHECKS: usize = 2048;

pub(super) struct Plan<'r> {
    pub rules: &'r Rules,
    /// One for each descriptor.
    pub items: Few<Item<'r>>,
    /// One for each limit that applies, in the order of the descriptors.
    pub parts: Few<Part<'r>>,
    pub checks: Few<Check>,
    /// One for each check.
    pub policies: Few<FailurePolicy>,
}

pub(super) struct Item<'r> {
    pub found: Match<'r>,
    pub reject: Option<Role>,
    pub returns_lease: bool,
}

pub(super) struct Part<'r> {
    pub item: usize,
    /// Parts that spend from one counter share a check.
    pub check: usize,
    pub name: Option<&'r Arc<str>>,
    /// As the rule has it.
    pub limit: Limit,
    pub role: Role,
    pub cost: u64,
}

impl<'r> Plan<'r> {
    /// `None` if the request is past the limits of size.
    pub fn new(rules: &'r Rules, request: &Request, shared: &Shared) -> Option<Self> {
        if request.descriptors.len() > Request::MAX_DESCRIPTORS {
            return None;
        }
        let domain = rules.domain(&request.domain);
        let policy = domain
            .map(|domain| domain.on_store_failure)
            .unwrap_or_default();
        let in_mode = |role| shared.settings.role.max(role);
        let mut plan = Self {
            rules,
            items: Few::new(),
            parts: Few::new(),
            checks: Few::new(),
            policies: Few::new(),
        };

        for descriptor in &request.descriptors {
            let (found, lease) = (
                rules.find(domain, descriptor),
                Lease::returned_by(descriptor),
            );
            let reject = found.rule.effect.reject.map(in_mode);
            plan.items.push(Item {
                found,
                reject,
                returns_lease: lease.is_some(),
            });
            lease.into_iter().for_each(|lease| plan.release(lease));
        }
        let replaced: HashSet<&str> = plan
            .items
            .iter()
            .flat_map(|item| &item.found.rule.effect.replaces)
            .map(|name| &**name)
            .collect();
        let is_rejected = plan.is_rejected();
        let mut lease_id = None;

        for (index, descriptor) in request.descriptors.iter().enumerate() {
            let Item {
                found,
                returns_lease: false,
                ..
            } = &plan.items[index]
            else {
                continue;
            };
            let own =
                own_limit(descriptor, shared.rules.default_algorithm).filter(|_| found.matched);
            let written = &found.rule.effect.limits;
            if own.is_none() && written.is_empty() {
                continue;
            }
            let digest = found.digest(&request.domain, descriptor);
            let limits = written
                .iter()
                .map(|limit| (limit, limit.name.as_ref()))
                .chain(own.iter().map(|limit| (limit, None)));
            for (rule_limit, name) in limits {
                if name.is_some_and(|name| replaced.contains(&**name))
                    || is_rejected && !rule_limit.charge_always
                {
                    continue;
                }
                let Some(action) = action(descriptor.hits, rule_limit, &mut lease_id) else {
                    continue;
                };
                let (limit, role) = (rule_limit.limit, in_mode(rule_limit.role));
                let key = digest.key(&limit, rule_limit.ordinal);
                let cost = if let Action::Spend { cost, .. } = action {
                    cost
                } else {
                    0
                };
                plan.parts.push(Part {
                    item: index,
                    check: plan.checks.len(),
                    name,
                    limit,
                    role,
                    cost,
                });
                let check = Check {
                    key,
                    limit,
                    action,
                    role,
                };
                // A refund has no say in whether the call passes.
                plan.checks.push(if check.demand().is_some() {
                    check
                } else {
                    Check::upkeep(key, limit, action)
                });
                plan.policies
                    .push(rule_limit.on_store_failure.unwrap_or(policy));
            }
        }
        (plan.checks.len() <= MAX_CHECKS).then(|| plan.merge_repeats())
    }

    pub fn is_rejected(&self) -> bool {
        self.items
            .iter()
            .any(|item| item.reject.is_some_and(|role| role != Role::Shadow))
    }

    fn release(&mut self, lease: Lease) {
        for (key, window) in lease
            .counters
            .into_iter()
            .take((MAX_CHECKS + 1).saturating_sub(self.checks.len()))
        {
            let limit = Limit::new(Algorithm::Concurrency, 0, window);
            self.checks.push(Check::upkeep(
                key,
                limit,
                Action::Release { lease: lease.id },
            ));
            self.policies.push(FailurePolicy::Local);
        }
    }

    /// Two descriptors may spend from one counter, and must fit in it together.
    fn merge_repeats(mut self) -> Self {
        let spends = self
            .checks
            .iter()
            .enumerate()
            .filter(|(_, check)| matches!(check.action, Action::Spend { .. }));
        let mut spends: Few<_> = spends.map(|(index, check)| (check.key, index)).collect();
        spends.sort_unstable();
        if !spends.windows(2).any(|pair| pair[0].0 == pair[1].0) {
            return self;
        }
        let mut first_of: Vec<usize> = (0..self.checks.len()).collect();
        for run in spends.chunk_by(|a, b| a.0 == b.0) {
            run.iter()
                .for_each(|(_, index)| first_of[*index] = run[0].1);
        }
        let (checks, policies) = (
            std::mem::take(&mut self.checks),
            std::mem::take(&mut self.policies),
        );
        let mut moved_to = Vec::with_capacity(checks.len());
        for (index, check) in checks.into_iter().enumerate() {
            if first_of[index] == index {
                moved_to.push(self.checks.len());
                self.checks.push(check);
                self.policies.push(policies[index]);
            } else {
                moved_to.push(moved_to[first_of[index]]);
                absorb(&mut self.checks[moved_to[index]], &check);
            }
        }
        self.parts
            .iter_mut()
            .for_each(|part| part.check = moved_to[part.check]);
        self
    }

    /// Envoy lets a call through when its deadline passes, so no leaky bucket may hold it longer
    /// than `budget`, or at all unless there is a place among the held.
    pub fn bound_delay<'s>(
        &mut self,
        budget: Duration,
        places: &'s Semaphore,
    ) -> Option<SemaphorePermit<'s>> {
        let mut place = None;
        for check in &mut self.checks {
            if let Algorithm::LeakyBucket {
                max_delay: max_delay @ 1..,
            } = &mut check.limit.algorithm
            {
                place = place.or_else(|| places.try_acquire().ok());
                *max_delay = if place.is_some() {
                    budget.as_millis().min((*max_delay).into()) as Millis
                } else {
                    0
                };
            }
        }
        place
    }
}

fn own_limit(descriptor: &Descriptor, algorithm: Algorithm) -> Option<RuleLimit> {
    descriptor
        .limit
        .map(|(amount, window)| Limit::new(algorithm, amount, window).into())
}

fn action(hits: Hits, limit: &RuleLimit, lease_id: &mut Option<u64>) -> Option<Action> {
    let weigh = |hits: u64| hits.saturating_mul(limit.cost.into()).min(MAX_COST);
    Some(match (hits, limit.limit.algorithm) {
        // Envoy sends a release after a 429 too, so a slot is only given back by its lease.
        (Hits::Refund(_), Algorithm::Concurrency) => return None,
        (Hits::Spend(0), Algorithm::Concurrency) => Action::Peek,
        (Hits::Spend(_), Algorithm::Concurrency) => Action::Spend {
            cost: 1,
            always: false,
            lease: *lease_id.get_or_insert_with(Lease::new_id),
        },
        (Hits::Refund(hits), _) => Action::Refund {
            cost: weigh(hits),
            at: None,
        },
        (Hits::Spend(0), _) => Action::Watch,
        (Hits::Spend(hits), _) => Action::Spend {
            cost: weigh(hits),
            always: limit.charge_always,
            lease: 0,
        },
    })
}

/// The checks differ only where one comes from a descriptor's own limit. The stricter holds.
fn absorb(check: &mut Check, repeat: &Check) {
    if let (Action::Spend { cost, .. }, Some(more)) = (&mut check.action, repeat.demand())
        && check.limit.algorithm != Algorithm::Concurrency
    {
        *cost = (*cost + more).min(MAX_COST);
    }
    let strictness = |check: &Check| {
        (
            check.role == Role::Enforced,
            std::cmp::Reverse(check.limit.amount),
        )
    };
    if strictness(repeat) > strictness(check) {
        (check.limit, check.role) = (repeat.limit, repeat.role);
    }
}
