//! What an admitted call holds, and the checks that take it back when its stream ends.

use super::Plan;
use crate::model::{
    Action, Algorithm, Check, Count, Few, Lease, Limit, MAX_COST, Millis, Reservation, StreamEnd,
};

/// For a call that was admitted. `None` if it holds nothing. What `undoings` take back is not held.
pub fn grant(
    plan: &Plan,
    counts: &[Count],
    undoings: &[Check],
    now: impl FnOnce() -> Millis,
) -> Option<Lease> {
    let id = plan.lease_id?;
    let mut lease = Lease {
        id,
        granted_at: now(),
        ..Lease::default()
    };
    for (check, count) in plan.checks.iter().zip(counts) {
        if let (Algorithm::Concurrency, Action::Spend { .. }) =
            (check.limit.algorithm, check.action)
            && count.fits()
        {
            lease.slots.push((check.key, check.limit.window));
        }
    }
    for part in &plan.parts {
        let (check, count) = (&plan.checks[part.check], &counts[part.check]);
        let Some(terms) = part
            .written
            .and_then(|written| written.settlement.as_deref())
        else {
            continue;
        };
        let cost = match (check.action, count.reading()) {
            (Action::Spend { cost, .. }, Some(reading)) if reading.is_charged() => cost,
            (Action::Spend { cost, .. }, None) if count.fits() => cost,
            // The true cost is owed all the same: on a shadow limit that is full, for one.
            (Action::Spend { .. } | Action::Peek { .. }, _) => 0,
            _ => continue,
        };
        if lease
            .reservations
            .iter()
            .any(|known| known.key == check.key)
            || undoings.iter().any(|undoing| undoing.key == check.key)
        {
            continue;
        }
        let reading = count.reading();
        lease.reservations.push(Reservation {
            key: check.key,
            limit: Limit {
                penalty: None,
                ..part.limit
            },
            terms: terms.clone(),
            cost,
            at: reading.map_or(lease.granted_at, |reading| reading.at),
            used: reading.map_or(0, |reading| {
                check.limit.capacity().saturating_sub(reading.remaining)
            }),
            is_unconfirmed: check.limit.eventual || !matches!(count, Count::Stored(_)),
        });
    }
    (!lease.slots.is_empty() || !lease.reservations.is_empty()).then_some(lease)
}

pub fn releases(lease: &Lease) -> impl Iterator<Item = Check> {
    lease.slots.iter().map(|&(key, window)| {
        let limit = Limit::new(Algorithm::Concurrency, 0, window);
        Check::upkeep(key, limit, Action::Release { lease: lease.id })
    })
}

/// A reservation that stands needs none.
pub fn settlements(lease: &Lease, end: StreamEnd, now: Millis) -> Few<Check> {
    let age = now.saturating_sub(lease.granted_at);
    let check = |reservation: &Reservation| {
        let action = settlement(reservation, end, age)?;
        Some(Check::upkeep(reservation.key, reservation.limit, action))
    };
    lease.reservations.iter().filter_map(check).collect()
}

fn settlement(reservation: &Reservation, end: StreamEnd, age: Millis) -> Option<Action> {
    let Reservation {
        terms,
        cost: charged,
        at,
        ..
    } = reservation;
    let status = end.status.unwrap_or(0);
    if terms.reset_on.iter().any(|pattern| pattern.matches(status)) {
        return Some(Action::Refund {
            cost: MAX_COST,
            at: None,
        });
    }
    let cost = if terms
        .refund_on
        .iter()
        .any(|pattern| pattern.matches(status))
    {
        0
    } else {
        end.cost?
            .saturating_mul(terms.weight?.into())
            .min(reservation.limit.max_cost())
    };
    if cost > *charged {
        return Some(Action::Record {
            cost: cost - charged,
            at: *at,
        });
    }
    let refund = (charged - cost).min(undrained(reservation, age));
    (refund > 0).then_some(Action::Refund {
        cost: refund,
        at: Some(*at),
    })
}

/// A bucket does not keep its hits apart. To give back what has drained would take from later ones.
fn undrained(
    Reservation {
        limit, used, cost, ..
    }: &Reservation,
    age: Millis,
) -> u64 {
    if !limit.is_bucket() {
        return u64::MAX;
    }
    let level = match limit.algorithm {
        Algorithm::TokenBucket { .. } => (*used).max(*cost),
        _ => *cost,
    };
    level.saturating_sub(age.saturating_mul(limit.amount) / limit.window.millis())
}
