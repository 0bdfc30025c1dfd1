//! What a descriptor's hits ask of one limit.

use crate::model::{Action, Algorithm, Charging, Hits, Lease, Limit, Request, Unmarked};
use crate::rules::RuleLimit;

/// What a call can have to do with a cost that is reported after the response.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reporting {
    Never,
    MayFollow,
    MayBe,
}

impl Reporting {
    pub fn of(request: &Request) -> Self {
        // A config that reports gives a cost to every descriptor of that call.
        let mut asked = request.descriptors.iter().filter(|descriptor| {
            descriptor
                .entries
                .first()
                .is_none_or(|entry| entry.key != Lease::NAME)
        });
        if request.is_marked {
            Self::Never
        } else if asked
            .all(|descriptor| matches!(descriptor.hits, Hits::Spend(_) | Hits::Refund(_)))
        {
            Self::MayBe
        } else {
            Self::MayFollow
        }
    }
}

/// `room` is what must be left for a check with cost 0 to pass.
pub(super) fn action(
    hits: Hits,
    room: u64,
    written: &RuleLimit,
    limit: &Limit,
    reporting: Reporting,
    lease_id: impl FnOnce() -> u64,
) -> Option<Action> {
    let weigh = |hits: u64| {
        hits.saturating_mul(written.cost.into())
            .min(limit.max_cost())
    };
    let holds_slots = limit.algorithm == Algorithm::Concurrency;
    let hits = match hits {
        // Envoy sends a release after a 429 too, so a slot is only given back by its lease.
        Hits::Refund(_) if holds_slots => return None,
        Hits::Refund(hits) => {
            return Some(Action::Refund {
                cost: weigh(hits),
                at: None,
            });
        }
        Hits::Unstated => written.reserve.unwrap_or(1).into(),
        Hits::Inherited(hits) | Hits::Spend(hits) => hits,
    };
    let lease = if written.needs_lease() { lease_id() } else { 0 };
    let charging = match reporting {
        _ if written.charge_always => Charging::Always,
        _ if written.takes_no_reports || holds_slots => Charging::IfAdmitted,
        Reporting::Never => Charging::IfAdmitted,
        _ => Charging::Unmarked(Unmarked {
            weight: written.cost,
            may_be_report: reporting == Reporting::MayBe,
        }),
    };
    Some(match hits {
        0 if holds_slots => Action::PEEK,
        0 if matches!(charging, Charging::Unmarked(_)) => Action::Watch { room },
        0 => Action::Peek { room },
        _ if holds_slots => Action::Spend {
            cost: 1,
            charging,
            lease,
        },
        _ => Action::Spend {
            cost: weigh(hits),
            charging,
            lease: 0,
        },
    })
}
