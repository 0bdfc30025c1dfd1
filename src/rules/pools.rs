//! A domain's `pools`, and the limits that name them.

use std::sync::Arc;

use indexmap::IndexMap;

use super::format::{self, AlgorithmName};
use super::limits::{LimitChecker, number_ordinals};
use super::{Defaults, Effect, Location, Problem, RuleLimit, safe_name, suggest};
use crate::model::{Algorithm, CounterKey, DescriptorDigest, Limit, Unit};

#[derive(Debug)]
pub struct Pool {
    pub domain: Arc<str>,
    pub name: Arc<str>,
    pub limit: Limit,
    /// Of the counter that all members spend from.
    pub key: CounterKey,
    pub location: Location,
}

/// A limit that names a pool becomes two: the member's share, and next to it the whole.
#[derive(Clone, Debug)]
pub enum Pooling {
    /// Until the domain's documents are joined.
    Named {
        pool: Arc<str>,
        weight: u32,
    },
    Share {
        pool: Arc<Pool>,
        weight: u32,
    },
    Whole(Arc<Pool>),
}

pub type PoolsByName = IndexMap<Arc<str>, Arc<Pool>>;

/// As a document has it.
#[derive(Debug)]
pub(super) struct WrittenPool {
    pub line: u32,
    name: Arc<str>,
    /// `None` if it was refused.
    limit: Option<Limit>,
}

impl WrittenPool {
    pub fn check(
        name: &str,
        line: u32,
        written: Option<&format::Pool>,
        checker: LimitChecker,
    ) -> Self {
        let limit = written.and_then(|written| {
            let algorithm = &written.algorithm;
            if !matches!(
                algorithm.value,
                None | Some(AlgorithmName::SlidingWindow | AlgorithmName::Concurrency)
            ) {
                return checker.report.none(
                    algorithm.line,
                    "a pool's algorithm is `sliding_window` or `concurrency`",
                );
            }
            let limit = format::Limit {
                requests_per_unit: written.requests_per_unit,
                unit: written.unit,
                window: written.window,
                algorithm: *algorithm,
                max_in_flight: written.max_in_flight,
                lease: written.lease,
                ..format::Limit::default()
            };
            let defaults = Defaults {
                algorithm: Algorithm::SlidingWindow,
                may_omit_amount: false,
                ..checker.defaults
            };
            LimitChecker {
                defaults,
                ..checker
            }
            .counted(&limit)
        });
        Self {
            line,
            name: safe_name(name),
            limit,
        }
    }
}

pub(super) fn join<'a>(
    domain: &Arc<str>,
    written: impl Iterator<Item = (Location, &'a WrittenPool)>,
    are_files_good: bool,
    problems: &mut Vec<Problem>,
) -> PoolsByName {
    let mut pools = PoolsByName::new();
    for (location, WrittenPool { name, limit, .. }) in written {
        if limit.is_none() && are_files_good {
            problems.push(Problem {
                location: location.clone(),
                message: format!("the pool {name:?} has no capacity"),
            });
        }
        // One that was refused still stands, or the limits that name it would look wrong too.
        let limit = limit.unwrap_or(Limit::new(Algorithm::SlidingWindow, 0, Unit::Second.into()));
        if let Some(first) = pools.get(name) {
            let message = format!("there is already a pool {name:?}, at {}", first.location);
            problems.push(Problem { location, message });
            continue;
        }
        let key = DescriptorDigest::of_name(domain.as_bytes(), name).key(&limit, 0);
        pools.insert(
            name.clone(),
            Arc::new(Pool {
                domain: domain.clone(),
                name: name.clone(),
                limit,
                key,
                location,
            }),
        );
    }
    pools
}

/// Gives the limits that name a pool their terms.
pub(super) fn resolve(effect: Arc<Effect>, pools: &PoolsByName) -> Result<Arc<Effect>, String> {
    if effect.limits.iter().all(|limit| limit.pooling.is_none()) {
        return Ok(effect);
    }
    let mut shares = effect.limits.to_vec();
    for each in &mut shares {
        let Some(Pooling::Named { pool: name, weight }) = &each.pooling else {
            continue;
        };
        let Some(pool) = pools.get(name) else {
            let names = pools.keys().map(|name| &**name).collect();
            return Err(format!(
                "this domain has no pool {name:?}: {}",
                suggest(name, names)
            ));
        };
        if pool.limit.algorithm == Algorithm::Concurrency
            && (each.cost > 1 || each.settlement.is_some())
        {
            return Err(format!(
                "the pool {name:?} has slots, so `cost`, `reserve` and `refund_on` do not apply"
            ));
        }
        (each.limit, each.pooling) = (
            pool.limit,
            Some(Pooling::Share {
                pool: pool.clone(),
                weight: *weight,
            }),
        );
    }
    let mut limits = Vec::<RuleLimit>::new();
    for each in number_ordinals(shares) {
        let whole = each.pool().map(|pool| RuleLimit {
            pooling: Some(Pooling::Whole(pool.clone())),
            count_by: None,
            ..each.clone()
        });
        limits.extend([each].into_iter().chain(whole));
    }
    Ok(Arc::new(Effect {
        limits: limits.into(),
        ..Effect::clone(&effect)
    }))
}

impl RuleLimit {
    pub fn pool(&self) -> Option<&Arc<Pool>> {
        match self.pooling.as_ref()? {
            Pooling::Share { pool, .. } | Pooling::Whole(pool) => Some(pool),
            Pooling::Named { .. } => None,
        }
    }

    pub fn is_whole_pool(&self) -> bool {
        matches!(self.pooling, Some(Pooling::Whole(_)))
    }

    /// Only a member's share has one.
    pub fn weight(&self) -> Option<u32> {
        match self.pooling {
            Some(Pooling::Share { weight, .. }) => Some(weight),
            _ => None,
        }
    }
}
