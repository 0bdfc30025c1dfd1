//! Checks a descriptor's `rate_limit`, `rate_limits` and `reject`, and refuses contradictions.

use std::num::NonZeroU8;
use std::sync::Arc;

use super::format::{self, AlgorithmName, Charge, Consistency, Descriptor};
use super::{Defaults, Effect, Pooling, Replacement, RuleLimit};
use crate::finding::Id;
use crate::model::{
    Algorithm, Calendar, Limit, Penalty, Role, SettlementTerms, StatusPattern, Unit, Window,
};
use crate::yaml::{Field, Positive, Report, Span};

const MAX_LIMITS: usize = 16;
/// Every call carries them in its lease.
const MAX_STATUSES: usize = 32;

/// The name and line of each of these fields that is given.
macro_rules! given {
    ($limit:expr; $($field:ident),+) => {
        [$($limit.$field.given_at().map(|line| (stringify!($field), line))),+].into_iter().flatten()
    };
}

#[derive(Clone, Copy)]
pub(super) struct LimitChecker<'r> {
    pub report: &'r Report,
    pub defaults: Defaults,
}

impl LimitChecker<'_> {
    /// `None` if the descriptor has neither a limit nor `reject`.
    pub fn effect(self, descriptor: &Descriptor) -> Option<Effect> {
        let Descriptor {
            rate_limit,
            rate_limits,
            reject,
            ..
        } = descriptor;
        let listed = rate_limits.items().map(|(_, limit)| limit);
        let limits: Vec<_> = rate_limit
            .value
            .as_deref()
            .into_iter()
            .chain(listed)
            .collect();
        if rate_limit.is_given() && limits.len() > 1 {
            self.report.refuse(
                rate_limits.line,
                "use `rate_limit` or `rate_limits`, not both",
            );
        }
        if limits.len() > MAX_LIMITS {
            let message = format!("a descriptor may have at most {MAX_LIMITS} limits");
            return self.report.none(rate_limits.line, message);
        }
        match (limits.is_empty(), reject.value.is_some()) {
            (true, false) => return None,
            (false, true) => self.report.refuse(
                reject.line,
                "`reject` refuses every call, so a limit beside it has no effect",
            ),
            _ => {}
        }

        let (mut counted, mut replaces) = (Vec::with_capacity(limits.len()), Vec::new());
        for limit in &limits {
            let role = role(descriptor, Some(limit));
            replaces.extend(self.replacements(limit, &limits, role));
            if limit.unlimited.is_true() {
                self.check_unlimited(limit, limits.len());
            } else {
                counted.extend(self.limit(limit, role));
            }
        }
        Some(Effect {
            limits: number_ordinals(counted),
            unlimited: limits.iter().any(|limit| limit.unlimited.is_true()),
            reject: reject.is_given().then(|| role(descriptor, None)),
            replaces: replaces.into(),
            metadata: Default::default(),
            detailed_metric: descriptor.detailed_metric.is_true()
                || limits.iter().any(|limit| limit.detailed_metric.is_true()),
        })
    }

    fn replacements(
        self,
        limit: &format::Limit,
        siblings: &[&format::Limit],
        role: Role,
    ) -> Vec<Replacement> {
        let check = |(_, replaced): (u32, &format::Replaced)| {
            let name = *self.report.need(&replaced.name, "replaced limit", "name")?;
            if siblings
                .iter()
                .any(|sibling| sibling.name.value == Some(name))
            {
                let message =
                    format!("{name:?} is this rule's own limit, and a rule cannot replace itself");
                return self.report.none(replaced.name.line, message);
            }
            Some(Replacement {
                name: safe_name(name),
                is_by_shadow: role == Role::Shadow,
            })
        };
        limit.replaces.items().filter_map(check).collect()
    }

    fn check_unlimited(self, limit: &format::Limit, limits_in_rule: usize) {
        if limits_in_rule > 1 {
            let message = "`unlimited` contradicts the other limits in this list";
            self.report.refuse(limit.unlimited.line, message);
        }
        if limit.requests_per_unit.value > Some(0) {
            let note = "`requests_per_unit` has no effect beside `unlimited`";
            self.report
                .note(Id::NoEffect, limit.requests_per_unit.line, note);
        }
        let counting = given!(limit; unit, window, algorithm, cost, charge, penalty, consistency,
            reserve, refund_on, reset_on, burst, max_delay, max_in_flight, lease, time_zone, reset_day, count_by, pool, weight);
        for (name, line) in counting {
            self.report
                .refuse(line, format!("`{name}` contradicts `unlimited`"));
        }
    }

    fn limit(self, written: &format::Limit, role: Role) -> Option<RuleLimit> {
        let penalty = written
            .penalty
            .value
            .as_ref()
            .and_then(|penalty| self.penalty(penalty));
        let pooling = self.pooling(written);
        let limit = match pooling {
            // The pool's takes its place.
            Some(_) => Limit::new(
                Algorithm::SlidingWindow,
                u32::MAX.into(),
                Unit::Second.into(),
            ),
            None => self.counted(written)?,
        };
        let eventual = written.consistency.value == Some(Consistency::Eventual);
        if eventual
            && matches!(
                limit.algorithm,
                Algorithm::LeakyBucket { .. } | Algorithm::Concurrency
            )
        {
            let message = "`eventual` is for sliding windows, fixed windows and token buckets";
            self.report.refuse(written.consistency.line, message);
        }
        if eventual && written.penalty.is_given() {
            let message = "`penalty` needs Redis to see each denial, so it cannot be `eventual`";
            self.report.refuse(written.penalty.line, message);
        }
        let (cost, reserve) = (count(&written.cost).unwrap_or(1), count(&written.reserve));
        let settlement = self.settlement(written, reserve.map(|_| cost));
        let usual_cost = u64::from(cost) * u64::from(reserve.unwrap_or(1));
        if usual_cost > 1 && usual_cost > limit.capacity() {
            self.report.note(
                Id::NeverFits,
                written.reserve.given_at().unwrap_or(written.cost.line),
                format!(
                    "a cost of {usual_cost} never fits in {}, so every call is denied",
                    limit.capacity()
                ),
            );
        }
        Some(RuleLimit {
            has_own_algorithm: written.algorithm.is_given() || pooling.is_some(),
            limit: Limit {
                penalty,
                eventual,
                ..limit
            },
            name: written.name.value.or(written.pool.value).map(safe_name),
            count_by: self.count_by(written),
            cost,
            reserve,
            takes_no_reports: settlement.is_some()
                || written.charge.is_given()
                || pooling.is_some(),
            pooling,
            settlement,
            charge_always: written.charge.value == Some(Charge::Always),
            role,
            on_store_failure: written.on_store_failure.value,
            ordinal: 0,
        })
    }

    pub fn counted(self, written: &format::Limit) -> Option<Limit> {
        match self.algorithm(written)? {
            Algorithm::Concurrency => self.concurrency(written),
            algorithm => self.rate(written, algorithm),
        }
    }

    fn pooling(self, written: &format::Limit) -> Option<Pooling> {
        let Some(pool) = written.pool.value else {
            return self
                .report
                .none(written.weight.given_at()?, "`weight` needs a `pool`");
        };
        let own_terms = given!(written; requests_per_unit, unit, window, algorithm, burst, max_delay, max_in_flight,
            lease, time_zone, reset_day, charge, penalty, consistency, reset_on, quota_mode);
        for (name, line) in own_terms {
            self.report.refuse(line, format!("`{name}` does not apply to a pool's member. For a limit of its own, add one to `rate_limits`"));
        }
        Some(Pooling::Named {
            pool: safe_name(pool),
            weight: count(&written.weight).unwrap_or(1),
        })
    }

    fn penalty(self, written: &format::Penalty) -> Option<Penalty> {
        let after = self.report.need(&written.after, "penalty", "after");
        self.report.need(&written.block, "penalty", "block");
        let block = self.window(&written.block, "block");
        Some(Penalty {
            after: after?.0,
            block: block?.millis(),
        })
    }

    fn settlement(
        self,
        limit: &format::Limit,
        weight: Option<u32>,
    ) -> Option<Box<SettlementTerms>> {
        let fields = [
            ("refund_on", &limit.refund_on),
            ("reset_on", &limit.reset_on),
        ];
        let [refund_on, reset_on] = fields.map(|(name, field)| {
            let statuses = self.report.parse_each(field, str::parse::<StatusPattern>);
            if statuses.len() > MAX_STATUSES {
                let message = format!(
                    "`{name}` may have at most {MAX_STATUSES} items: use a class, such as 5xx"
                );
                self.report.refuse(field.line, message);
            }
            statuses
        });
        let terms = SettlementTerms {
            weight,
            refund_on,
            reset_on,
        };
        (terms != SettlementTerms::default()).then(|| terms.into())
    }

    fn algorithm(self, limit: &format::Limit) -> Option<Algorithm> {
        let name = limit.algorithm.value;
        if limit.algorithm.is_given() && name.is_none() {
            return None;
        }
        let own_fields = [
            (
                AlgorithmName::TokenBucket,
                "token_bucket",
                given!(limit; burst).next(),
            ),
            (
                AlgorithmName::LeakyBucket,
                "leaky_bucket",
                given!(limit; max_delay).next(),
            ),
            (
                AlgorithmName::Concurrency,
                "concurrency",
                given!(limit; max_in_flight, lease).next(),
            ),
        ];
        for (owner, in_words, given) in own_fields {
            if let Some((field, line)) = given.filter(|_| name != Some(owner)) {
                return self
                    .report
                    .none(line, format!("`{field}` needs `algorithm: {in_words}`"));
            }
        }
        Some(match name {
            None => self.defaults.algorithm,
            Some(AlgorithmName::SlidingWindow) => Algorithm::SlidingWindow,
            Some(AlgorithmName::FixedWindow) => Algorithm::FixedWindow,
            Some(AlgorithmName::TokenBucket) => Algorithm::TokenBucket {
                burst: count(&limit.burst)
                    .unwrap_or(limit.requests_per_unit.value.unwrap_or(0) as u32),
            },
            Some(AlgorithmName::LeakyBucket) => Algorithm::LeakyBucket {
                max_delay: limit.max_delay.value.map_or(0, |span| span.0),
            },
            Some(AlgorithmName::Concurrency) => Algorithm::Concurrency,
        })
    }

    fn rate(self, written: &format::Limit, algorithm: Algorithm) -> Option<Limit> {
        let format::Limit { unit, window, .. } = written;
        let amount = self.amount(&written.requests_per_unit);
        let window = match (unit.is_given(), window.is_given()) {
            (true, false) => unit.value.map(Window::from),
            (false, true) => self.window(window, "window"),
            (true, true) => self
                .report
                .none(window.line, "use `unit` or `window`, not both"),
            (false, false) => self
                .report
                .none(unit.line, "this limit is missing `unit` (or `window`)"),
        };
        let calendar = calendar(&written.time_zone, &written.reset_day, self.report);
        let limit = Limit {
            calendar,
            ..Limit::new(algorithm, amount?, window?)
        };
        if let Some(flaw) = limit.flaw() {
            let mut suspects = given!(written; reset_day, time_zone, burst, requests_per_unit);
            let named = suspects.find(|(name, _)| flaw.contains(name));
            return self
                .report
                .none(named.map_or(unit.line, |(_, line)| line), flaw);
        }
        if limit.max_delay() > Limit::MAX_DELAY {
            return self
                .report
                .none(written.max_delay.line, "`max_delay` must be at most 60s");
        }
        Some(limit)
    }

    fn amount(self, amount: &Field<u64>) -> Option<u64> {
        if amount.is_given() || !self.defaults.may_omit_amount {
            return self
                .report
                .need(amount, "limit", "requests_per_unit")
                .copied();
        }
        let note = "this limit has no `requests_per_unit`, which means 0, so every call is denied";
        self.report.note(Id::Blank, amount.line, note);
        Some(0)
    }

    fn concurrency(self, limit: &format::Limit) -> Option<Limit> {
        let of_rates = given!(limit; requests_per_unit, unit, window, cost, charge, penalty,
            reserve, refund_on, reset_on, time_zone, reset_day);
        for (name, line) in of_rates {
            let message = format!(
                "`{name}` does not apply to `concurrency`, which has `max_in_flight` and `lease`"
            );
            self.report.refuse(line, message);
        }
        let lease = self
            .window(&limit.lease, "lease")
            .unwrap_or(Unit::Minute.into());
        let amount = *self
            .report
            .need(&limit.max_in_flight, "limit", "max_in_flight")?;
        let counted = Limit::new(Algorithm::Concurrency, amount.into(), lease);
        match counted.flaw() {
            Some(flaw) => self.report.none(limit.max_in_flight.line, flaw),
            None => Some(counted),
        }
    }

    /// Sorted, since their order means nothing.
    fn count_by(self, written: &format::Limit) -> Option<Box<[Arc<str>]>> {
        let line = written.count_by.line;
        if written.count_by.is_absent() {
            return None;
        }
        let mut keys = self
            .report
            .parse_each(&written.count_by, |key| Ok(Arc::from(key)));
        keys.sort();
        keys.dedup();
        match (
            keys.is_empty(),
            written.name.is_given() || written.pool.is_given(),
        ) {
            (true, _) => self.report.none(line, "`count_by` is empty"),
            (_, false) => self.report.none(
                line,
                "`count_by` needs a `name`, by which rules share the usage",
            ),
            _ => Some(keys.into()),
        }
    }

    fn window(self, span: &Field<Span>, name: &str) -> Option<Window> {
        Window::from_millis(span.value?.0).or_else(|| {
            self.report
                .none(span.line, format!("`{name}` must be at least 1ms"))
        })
    }
}

pub(super) fn calendar(zone: &Field<&str>, day: &Field<Positive>, report: &Report) -> Calendar {
    let parse = |name: &str| {
        name.parse()
            .map_err(|message| report.refuse(zone.line, message))
            .ok()
    };
    Calendar {
        time_zone: zone.value.and_then(parse),
        reset_day: count(day).and_then(|day| NonZeroU8::new(day.try_into().unwrap_or(u8::MAX))),
    }
}

pub(super) fn count(field: &Field<Positive>) -> Option<u32> {
    field.value.map(|count| count.0)
}

fn role(descriptor: &Descriptor, limit: Option<&format::Limit>) -> Role {
    if descriptor.shadow_mode.is_true() || limit.is_some_and(|limit| limit.shadow_mode.is_true()) {
        Role::Shadow
    } else if descriptor.quota_mode.is_true()
        || limit.is_some_and(|limit| limit.quota_mode.is_true())
    {
        Role::Quota
    } else {
        Role::Enforced
    }
}

/// Envoy copies a limit's name into a header unchecked.
pub fn safe_name(name: &str) -> Arc<str> {
    name.replace(
        |character: char| character.is_control() || matches!(character, '"' | '\\'),
        "_",
    )
    .into()
}

/// Enforced limits come first, so that a shadow limit tried beside one never takes over its usage.
pub(super) fn number_ordinals(mut limits: Vec<RuleLimit>) -> Box<[RuleLimit]> {
    limits.sort_by_key(|limit| limit.role == Role::Shadow);
    let identity = |limit: &RuleLimit| (limit.limit.algorithm.code(), limit.limit.window);
    for index in 0..limits.len() {
        limits[index].ordinal = limits[..index]
            .iter()
            .filter(|other| identity(other) == identity(&limits[index]))
            .count() as u8;
    }
    limits.into()
}
