//! From a request to the checks that a store must decide.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::action::{Reporting, action};
use crate::model::{
    Action, Algorithm, Check, Descriptor, FailurePolicy, Few, Lease, Limit, MAX_COST, Millis,
    Request, Role, StreamEnd,
};
use crate::rules::{Commands, Domain, Match, Replacement, RuleLimit, Rules};

/// A Lua function takes at most 8,000 values, and the script needs three for each check of a batch.
const MAX_CHECKS: usize = 2048;

pub struct Plan<'r> {
    pub rules: &'r Rules,
    pub as_ratelimit: bool,
    /// The call is denied, whatever its checks say.
    pub is_blocked: bool,
    /// One for each descriptor.
    pub items: Few<Item<'r>>,
    /// One for each limit that applies, in the order of the descriptors.
    pub parts: Few<Part<'r>>,
    pub checks: Few<Check>,
    /// One for each check.
    pub policies: Few<FailurePolicy>,
    /// Only if the call may hold something until its stream ends.
    pub lease_id: Option<u64>,
    /// The leases that it gives back. They have no part in the decision.
    pub returned: Vec<(Lease, StreamEnd)>,
}

pub struct Item<'r> {
    pub found: Match<'r>,
    pub reject: Option<Role>,
    pub block: Option<Role>,
    pub returns_lease: bool,
}

#[derive(Clone)]
pub struct Part<'r> {
    pub item: usize,
    /// Parts that spend from one counter share a check.
    pub check: usize,
    pub name: Option<&'r Arc<str>>,
    /// As the rule and its overrides have it.
    pub limit: Limit,
    pub role: Role,
    /// Its rule is in shadow mode, whatever the settings say.
    pub is_written_as_shadow: bool,
    pub cost: u64,
    /// `None` for a limit that the descriptor brings.
    pub written: Option<&'r RuleLimit>,
}

/// What a plan depends on, beside the rules.
#[derive(Clone, Copy, Debug)]
pub struct PlanSettings {
    /// No limit is stricter than this.
    pub strictest_role: Role,
    /// For a limit that a descriptor brings.
    pub default_algorithm: Algorithm,
    /// With envoyproxy/ratelimit's meanings: a limit in shadow mode may replace one that is enforced,
    /// a check with cost 0 passes at exactly the limit, and only a limit that passed gives metadata.
    pub as_ratelimit: bool,
}

/// `None` if the request is past the limits of size. `new_lease` is called at most once.
pub fn plan<'r>(
    rules: &'r Rules,
    commands: Commands,
    request: &Request,
    settings: PlanSettings,
    new_lease: impl Fn() -> u64,
) -> Option<Plan<'r>> {
    let find =
        |domain, index: usize| rules.find_overridden(domain, &request.descriptors[index], commands);
    plan_with(rules, request, settings, new_lease, find)
}

/// As `plan`, where the caller finds the rule for the descriptor at each index.
pub fn plan_with<'r>(
    rules: &'r Rules,
    request: &Request,
    settings: PlanSettings,
    new_lease: impl Fn() -> u64,
    mut find: impl FnMut(Option<&'r Domain>, usize) -> Match<'r>,
) -> Option<Plan<'r>> {
    if request.descriptors.len() > Request::MAX_DESCRIPTORS {
        return None;
    }
    let domain = rules.domain(&request.domain);
    let policy = domain
        .map(|domain| domain.on_store_failure)
        .unwrap_or_default();
    // Most descriptors have one limit.
    let count = request.descriptors.len();
    let mut plan = Plan {
        rules,
        as_ratelimit: settings.as_ratelimit,
        is_blocked: false,
        items: Few::with_capacity(count),
        parts: Few::with_capacity(count),
        checks: Few::with_capacity(count),
        policies: Few::with_capacity(count),
        lease_id: None,
        returned: Vec::new(),
    };

    // For each name, whether an enforced limit of that name is replaced too.
    let mut replaced: HashMap<_, bool> = HashMap::default();
    for (index, descriptor) in request.descriptors.iter().enumerate() {
        let found = find(domain, index);
        if found.is_too_costly {
            return None;
        }
        let lease = Lease::returned_by(descriptor);
        for Replacement { name, is_by_shadow } in &found.rule.effect.replaces {
            *replaced.entry(name).or_default() |= !is_by_shadow || settings.as_ratelimit;
        }
        let block = found
            .overrides
            .as_ref()
            .and_then(|overrides| overrides.block());
        let block = block
            .filter(|_| lease.is_none())
            .map(|_| settings.strictest_role);
        plan.is_blocked |= block.is_some_and(|role| role != Role::Shadow);
        plan.items.push(Item {
            block,
            reject: found
                .rule
                .effect
                .reject
                .map(|role| role.max(settings.strictest_role)),
            returns_lease: lease.is_some(),
            found,
        });
        // A config may return it from two places, and it must be settled once.
        let is_new =
            |(lease, _): &(Lease, _)| plan.returned.iter().all(|(known, _)| known != lease);
        let lease = lease.filter(is_new);
        plan.returned.extend(lease);
    }
    let (is_rejected, reporting) = (plan.is_rejected(), Reporting::of(request));
    let room = u64::from(!settings.as_ratelimit);

    for (item, descriptor) in request.descriptors.iter().enumerate() {
        let found = &plan.items[item].found;
        let own = own_limit(descriptor, settings.default_algorithm).filter(|_| found.matched);
        let written = &found.rule.effect.limits;
        if plan.items[item].returns_lease || own.is_none() && written.is_empty() {
            continue;
        }
        let digest = found.digest(&request.domain, descriptor);
        let named = written.iter().map(|limit| (limit, limit.name.as_ref()));
        for (position, (rule_limit, name)) in named
            .chain(own.iter().map(|limit| (limit, None)))
            .enumerate()
        {
            let is_replaced = name
                .and_then(|name| replaced.get(name))
                .is_some_and(|if_enforced| *if_enforced || rule_limit.role == Role::Shadow);
            let found = &plan.items[item].found;
            // Or a stranger could use up a limit that others share.
            let is_own = |domain| found.is_per_address(domain, descriptor, Some(rule_limit));
            if is_replaced
                || is_rejected && !(rule_limit.charge_always && domain.is_some_and(is_own))
            {
                continue;
            }
            let limit = found.limit(rule_limit);
            let lease_id = || *plan.lease_id.get_or_insert_with(&new_lease);
            let Some(action) = action(
                descriptor.hits,
                room,
                rule_limit,
                &limit,
                reporting,
                lease_id,
            ) else {
                continue;
            };
            let check = Check {
                key: found.counter(&digest, descriptor, rule_limit),
                limit,
                action,
                role: rule_limit.role.max(settings.strictest_role),
            };
            let part = Part {
                item,
                check: plan.checks.len(),
                name,
                limit: check.limit,
                role: check.role,
                is_written_as_shadow: rule_limit.role == Role::Shadow,
                cost: match action {
                    Action::Spend { cost, .. } => cost,
                    _ => 0,
                },
                written: written.get(position),
            };
            plan.add(part, check, rule_limit.on_store_failure.unwrap_or(policy));
        }
    }
    let held = |(lease, _): &(Lease, _)| lease.slots.len() + lease.reservations.len();
    let checks = plan.checks.len() + plan.returned.iter().map(held).sum::<usize>();
    (checks <= MAX_CHECKS).then(|| plan.merge_repeats())
}

impl Part<'_> {
    /// It holds a pool's member to its share.
    pub fn is_share(&self) -> bool {
        self.written
            .is_some_and(|written| written.weight().is_some())
    }
}

impl<'r> Plan<'r> {
    fn add(&mut self, part: Part<'r>, mut check: Check, policy: FailurePolicy) {
        self.parts.push(part);
        if check.demand().is_none() {
            // A refund has no say in whether the call passes.
            check.role = Role::Shadow;
        }
        self.checks.push(check);
        self.policies.push(policy);
    }

    pub fn is_rejected(&self) -> bool {
        self.items
            .iter()
            .any(|item| item.reject.is_some_and(|role| role != Role::Shadow))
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
            for (_, index) in run {
                first_of[*index] = run[0].1;
            }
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
        for part in &mut self.parts {
            part.check = moved_to[part.check];
        }
        self
    }

    /// Whether a leaky bucket may hold the call for its turn.
    pub fn may_hold(&self) -> bool {
        self.checks.iter().any(|check| check.limit.max_delay() > 0)
    }

    /// A call whose turn is further off than `longest` is denied.
    pub fn limit_hold(&mut self, longest: Duration) {
        for check in &mut self.checks {
            if let Algorithm::LeakyBucket { max_delay } = &mut check.limit.algorithm {
                *max_delay = longest.as_millis().min((*max_delay).into()) as Millis;
            }
        }
    }
}

fn own_limit(descriptor: &Descriptor, algorithm: Algorithm) -> Option<RuleLimit> {
    descriptor
        .limit
        .map(|(amount, window)| Limit::new(algorithm, amount.into(), window).into())
}

/// Their limits may differ, by an override or a descriptor's own limit. The stricter holds.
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
