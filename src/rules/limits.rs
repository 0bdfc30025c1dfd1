//! Reads a descriptor's `rate_limit`, `rate_limits` and `reject`, and refuses contradictions.

use std::sync::Arc;

use super::fields::Fields;
use super::schema::{
    ALGORITHMS, CHARGES, CONSISTENCIES, LIMIT, PENALTY, POLICIES, REJECTIONS, REPLACED,
};
use super::{Effect, Replacement, RuleLimit};
use crate::model::{Algorithm, Limit, Penalty, Role, SettlementTerms, StatusPattern, Unit, Window};

const MAX_LIMITS: usize = 16;
/// Each lease is 12 bytes of one Redis value, which is rewritten whole.
const MAX_IN_FLIGHT: u32 = 10_000;

/// Fields that only one algorithm has.
const OWN_FIELDS: [(&str, &str); 4] = [
    ("burst", "token_bucket"),
    ("max_delay", "leaky_bucket"),
    ("max_in_flight", "concurrency"),
    ("lease", "concurrency"),
];

const SETTLING: [&str; 3] = ["reserve", "refund_on", "reset_on"];

/// `None` if the descriptor has neither a limit nor `reject`.
pub(super) fn read_effect(descriptor: &Fields) -> Option<Effect> {
    let limits = descriptor
        .one("rate_limit", &LIMIT)
        .into_iter()
        .chain(descriptor.many("rate_limits", &LIMIT));
    let limits: Vec<_> = limits.collect();
    let own_role = role(&[descriptor]);
    let reject = descriptor.choice("reject", &REJECTIONS).map(|()| own_role);
    if descriptor.has("rate_limit") && limits.len() > 1 {
        descriptor.refuse("rate_limits", "use `rate_limit` or `rate_limits`, not both");
    }
    if limits.len() > MAX_LIMITS {
        return descriptor.problem(
            "rate_limits",
            format!("a descriptor may have at most {MAX_LIMITS} limits"),
        );
    }
    match (limits.is_empty(), reject) {
        (true, None) => return None,
        (false, Some(_)) => descriptor.refuse(
            "reject",
            "`reject` refuses every call, so a limit beside it has no effect",
        ),
        _ => {}
    }

    let (unlimited, counted): (Vec<_>, Vec<_>) =
        limits.iter().partition(|limit| limit.flag("unlimited"));
    for limit in &unlimited {
        check_unlimited(limit, limits.len());
    }
    let replaces = limits
        .iter()
        .flat_map(|limit| read_replaces(limit, &limits, role(&[limit, descriptor])));
    Some(Effect {
        limits: number_ordinals(
            counted
                .iter()
                .filter_map(|limit| read_limit(limit, descriptor))
                .collect(),
        ),
        unlimited: !unlimited.is_empty(),
        reject,
        replaces: replaces.collect(),
        metadata: Default::default(),
        detailed_metric: limits
            .iter()
            .chain([descriptor])
            .any(|fields| fields.flag("detailed_metric")),
    })
}

fn role(holders: &[&Fields]) -> Role {
    let set = |flag| holders.iter().any(|fields| fields.flag(flag));
    match (set("shadow_mode"), set("quota_mode")) {
        (true, _) => Role::Shadow,
        (_, true) => Role::Quota,
        _ => Role::Enforced,
    }
}

/// Envoy copies a limit's name into a header unchecked.
fn safe_name(name: &str) -> Arc<str> {
    name.replace(
        |character: char| character.is_control() || matches!(character, '"' | '\\'),
        "_",
    )
    .into()
}

fn read_replaces(limit: &Fields, siblings: &[Fields], role: Role) -> Vec<Replacement> {
    let read = |replaced: Fields| {
        let name = replaced.need("name", Fields::text)?;
        if siblings
            .iter()
            .any(|sibling| sibling.text("name") == Some(name))
        {
            return replaced.problem(
                "name",
                format!("{name:?} is this rule's own limit, and a rule cannot replace itself"),
            );
        }
        Some(Replacement {
            name: safe_name(name),
            is_by_shadow: role == Role::Shadow,
        })
    };
    limit.many("replaces", &REPLACED).filter_map(read).collect()
}

fn check_unlimited(limit: &Fields, limits_in_rule: usize) {
    if limits_in_rule > 1 {
        limit.refuse(
            "unlimited",
            "`unlimited` contradicts the other limits in this list",
        );
    }
    if limit
        .count("requests_per_unit")
        .is_some_and(|amount| amount > 0)
    {
        limit.note(
            "requests_per_unit",
            "`requests_per_unit` has no effect beside `unlimited`",
        );
    }
    // Generated files write out an unset unit.
    let has_unit = limit
        .text("unit")
        .is_some_and(|unit| !unit.eq_ignore_ascii_case("unknown"));
    let counting = [
        "window",
        "algorithm",
        "cost",
        "charge",
        "penalty",
        "consistency",
    ]
    .into_iter()
    .chain(SETTLING)
    .chain(OWN_FIELDS.map(|(name, _)| name));
    for name in counting
        .filter(|name| limit.has(name))
        .chain(has_unit.then_some("unit"))
    {
        limit.refuse(name, format!("`{name}` contradicts `unlimited`"));
    }
}

/// Enforced limits come first, so that a shadow limit tried beside one never takes over its usage.
fn number_ordinals(mut limits: Vec<RuleLimit>) -> Box<[RuleLimit]> {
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

fn read_limit(fields: &Fields, descriptor: &Fields) -> Option<RuleLimit> {
    let role = role(&[fields, descriptor]);
    let name = fields.text("name").map(safe_name);
    let cost = fields.positive("cost").unwrap_or(1);
    let charge_always = fields.choice("charge", &CHARGES).unwrap_or(false);
    let on_store_failure = fields.choice("on_store_failure", &POLICIES);
    let penalty = fields.one("penalty", &PENALTY).and_then(|penalty| {
        let (after, block) = (
            penalty.need("after", Fields::positive),
            penalty.need("block", Fields::window),
        );
        Some(Penalty {
            after: after?,
            block: block?.millis(),
        })
    });
    let limit = match read_algorithm(fields)? {
        Algorithm::Concurrency => read_concurrency(fields)?,
        algorithm => read_rate(fields, algorithm)?,
    };
    let eventual = fields
        .choice("consistency", &CONSISTENCIES)
        .unwrap_or(false);
    if eventual
        && matches!(
            limit.algorithm,
            Algorithm::LeakyBucket { .. } | Algorithm::Concurrency
        )
    {
        fields.refuse(
            "consistency",
            "`eventual` is for sliding windows, fixed windows and token buckets",
        );
    }
    if eventual && fields.has("penalty") {
        fields.refuse(
            "penalty",
            "`penalty` needs Redis to see each denial, so it cannot be `eventual`",
        );
    }
    let reserve = fields.positive("reserve");
    let settlement = read_settlement(fields, reserve.map(|_| cost));
    let usual_cost = u64::from(cost) * u64::from(reserve.unwrap_or(1));
    if usual_cost > 1 && usual_cost > limit.capacity().into() {
        fields.note(
            if reserve.is_some() { "reserve" } else { "cost" },
            format!(
                "a cost of {usual_cost} never fits in {}, so every call is denied",
                limit.capacity()
            ),
        );
    }
    let has_own_algorithm = fields.has("algorithm");
    Some(RuleLimit {
        has_own_algorithm,
        limit: Limit {
            penalty,
            eventual,
            ..limit
        },
        name,
        cost,
        reserve,
        takes_no_reports: settlement.is_some() || fields.text("charge").is_some(),
        settlement,
        charge_always,
        role,
        on_store_failure,
        ordinal: 0,
    })
}

fn read_settlement(fields: &Fields, weight: Option<u32>) -> Option<Box<SettlementTerms>> {
    /// Every call carries them in its lease.
    const MAX_STATUSES: usize = 32;
    let [refund_on, reset_on] = ["refund_on", "reset_on"].map(|name| {
        let statuses = fields.each(name, str::parse::<StatusPattern>);
        if statuses.len() > MAX_STATUSES {
            fields.refuse(
                name,
                format!("`{name}` may have at most {MAX_STATUSES} items: use a class, such as 5xx"),
            );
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

fn read_algorithm(fields: &Fields) -> Option<Algorithm> {
    let algorithm = match fields.text("algorithm") {
        Some(_) => fields.choice("algorithm", &ALGORITHMS)?,
        None => fields.report.default_algorithm,
    };
    let mut foreign = OWN_FIELDS
        .iter()
        .filter(|&&(name, owner)| fields.has(name) && !ALGORITHMS.contains(&(owner, algorithm)));
    match foreign.next() {
        Some((name, owner)) => fields.problem(name, format!("`{name}` needs `algorithm: {owner}`")),
        None => Some(algorithm),
    }
}

fn read_rate(fields: &Fields, mut algorithm: Algorithm) -> Option<Limit> {
    let amount = fields.need("requests_per_unit", Fields::count);
    let window = match (fields.text("unit"), fields.text("window")) {
        (Some(_), None) => fields.choice("unit", &Unit::NAMED).map(Window::from),
        (None, Some(_)) => fields.window("window"),
        (Some(_), Some(_)) => fields.problem("window", "use `unit` or `window`, not both"),
        (None, None) => fields.problem("unit", "this limit is missing `unit` (or `window`)"),
    };
    let (amount, window) = (amount?, window?);
    match &mut algorithm {
        Algorithm::TokenBucket { burst } => {
            *burst = fields.positive("burst").unwrap_or(amount);
            if u128::from(*burst) * u128::from(window.millis())
                > u128::from(amount) * u128::from(10 * Window::LONGEST)
            {
                return fields.problem(
                    "burst",
                    "at this rate `burst` would take more than ten years to refill",
                );
            }
        }
        Algorithm::LeakyBucket { max_delay } => {
            *max_delay = fields.duration("max_delay").unwrap_or(0);
            if *max_delay > Limit::MAX_DELAY {
                return fields.problem("max_delay", "`max_delay` must be at most 60s");
            }
        }
        _ => {}
    }
    Some(Limit::new(algorithm, amount, window))
}

fn read_concurrency(fields: &Fields) -> Option<Limit> {
    for name in [
        "requests_per_unit",
        "unit",
        "window",
        "cost",
        "charge",
        "penalty",
    ]
    .into_iter()
    .chain(SETTLING)
    {
        if fields.has(name) {
            fields.refuse(
                name,
                format!("`{name}` does not apply to `concurrency`, which has `max_in_flight` and `lease`"),
            );
        }
    }
    let lease = fields.window("lease").unwrap_or(Unit::Minute.into());
    match fields.need("max_in_flight", Fields::count)? {
        amount @ ..=MAX_IN_FLIGHT => Some(Limit::new(Algorithm::Concurrency, amount, lease)),
        _ => fields.problem(
            "max_in_flight",
            format!("`max_in_flight` must be at most {MAX_IN_FLIGHT}"),
        ),
    }
}
