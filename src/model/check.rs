//! What the limiter asks of a store, and what the store says.

use super::{Algorithm, CounterKey, Limit, Millis};

/// No counter holds more, so to refund this empties any. Lua's numbers hold twice it exactly.
pub const MAX_COST: u64 = 4_000_000_000_000_000;

/// One thing to do to one counter. A call is a list of checks, decided together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Check {
    pub key: CounterKey,
    pub limit: Limit,
    pub action: Action,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Only concurrency limits use `lease`.
    Spend {
        cost: u64,
        charging: Charging,
        lease: u64,
    },
    /// As `Peek`, but the true cost follows in a later call, for which this one earns a credit.
    Watch {
        room: u64,
    },
    /// Keep the account of credits for calls that were admitted without this store.
    Admit {
        cost: u64,
        calls: u16,
        kind: Unmarked,
    },
    /// Take back hits charged at the store's time `at`, or else the latest.
    Refund {
        cost: u64,
        at: Option<Millis>,
    },
    /// Add hits that were admitted without this store, at its time `at`.
    Record {
        cost: u64,
        at: Millis,
    },
    /// As `Record`, but only if it can take a credit.
    Report {
        cost: u64,
        at: Millis,
        weight: u32,
    },
    /// See that at least `cost` hits count after `since`, adding any that are missing at `at`.
    /// It is safe to repeat, from every replica.
    Restore {
        cost: u64,
        at: Millis,
        since: Millis,
    },
    /// Add denials towards a penalty, and see that the key is blocked until at least that time.
    Penalize {
        strikes: u64,
        blocked_until: Millis,
    },
    /// Take a slot that was granted without this store, unless its lease already has one.
    Occupy {
        lease: u64,
    },
    Release {
        lease: u64,
    },
    /// Is this much left? With 0, only an overdraft says no. Changes nothing.
    Peek {
        room: u64,
    },
    Reset,
}

impl Action {
    /// Is anything left?
    pub const PEEK: Self = Self::Peek { room: 1 };
}

/// When a `Spend` is charged.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Charging {
    IfAdmitted,
    Always,
    /// If admitted, or if it is taken for a report after the response.
    Unmarked(Unmarked),
}

/// A call that may earn a [credit](crate::algorithm::Credit), or take one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Unmarked {
    /// Of one hit.
    pub weight: u32,
    pub may_be_report: bool,
}

impl Unmarked {
    pub const CHECK: Self = Self {
        weight: 1,
        may_be_report: false,
    };
}

/// Strictest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// Denies the call when it is over.
    Enforced,
    /// Denies the call when every quota in the call is over.
    Quota,
    /// Never denies.
    Shadow,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Enforced => "enforced",
            Self::Quota => "quota",
            Self::Shadow => "shadow",
        }
    }
}

impl Check {
    /// A check that stands outside any decision.
    pub fn upkeep(key: CounterKey, limit: Limit, action: Action) -> Self {
        Self {
            key,
            limit,
            action,
            role: Role::Shadow,
        }
    }

    /// The room that this check needs, or `None` where it asks for none.
    pub fn demand(&self) -> Option<u64> {
        match self.action {
            Action::Spend { cost, .. } => Some(cost),
            Action::Watch { room } | Action::Peek { room } => Some(room),
            _ => None,
        }
    }

    /// The action that takes back what this check charged at the store's time `at`.
    pub fn undo(&self, at: Millis) -> Option<Action> {
        match (self.action, self.limit.algorithm) {
            (Action::Spend { lease, .. }, Algorithm::Concurrency) => {
                Some(Action::Release { lease })
            }
            (Action::Spend { cost, .. }, _) => Some(Action::Refund { cost, at: Some(at) }),
            _ => None,
        }
    }
}

/// Whether a call passes, given each check's role and whether it fits.
pub fn admits(checks: impl IntoIterator<Item = (Role, bool)>) -> bool {
    let (mut has_quota, mut quota_left) = (false, false);
    for (role, fits) in checks {
        match role {
            Role::Enforced if !fits => return false,
            Role::Quota => (has_quota, quota_left) = (true, quota_left || fits),
            _ => {}
        }
    }
    !has_quota || quota_left
}

/// How one check came out, and who decided it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Count {
    /// By the store, or from what it has lately said.
    Stored(Reading),
    /// By this replica alone.
    Local(Reading),
    FailedOpen,
    FailedClosed,
}

impl Count {
    pub fn reading(&self) -> Option<&Reading> {
        match self {
            Self::Stored(reading) | Self::Local(reading) => Some(reading),
            Self::FailedOpen | Self::FailedClosed => None,
        }
    }

    pub fn fits(&self) -> bool {
        match self {
            Self::Stored(reading) | Self::Local(reading) => reading.fits(),
            Self::FailedOpen => true,
            Self::FailedClosed => false,
        }
    }
}

/// A counter as one check left it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reading {
    pub standing: Standing,
    pub charge: Charge,
    /// This check brought the counter into being.
    pub created: bool,
    /// A `Release` found no such slot, or a `Report` no credit.
    pub missed: bool,
    pub remaining: u64,
    /// Until `remaining` next grows.
    pub reset: Millis,
    /// Until the check's turn comes. It fits if that is within the limit's `max_delay`.
    pub wait: Millis,
    /// The store's time.
    pub at: Millis,
}

impl Reading {
    pub fn fits(&self) -> bool {
        self.standing == Standing::Fits
    }

    pub fn is_charged(&self) -> bool {
        self.charge != Charge::Nothing
    }

    /// Shows the counter as it is once the check's charge has been taken back.
    pub fn take_back(&mut self, check: &Check) {
        let remaining = self.remaining + check.demand().unwrap_or(0);
        self.remaining = remaining.min(check.limit.capacity());
        self.charge = Charge::Nothing;
    }

    /// Until the same check would fit.
    pub fn retry_after(&self, limit: &Limit) -> Millis {
        self.wait.saturating_sub(limit.max_delay())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Standing {
    #[default]
    Fits,
    Over,
    /// Under a penalty.
    Blocked,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Charge {
    #[default]
    Nothing,
    /// Charged, and owed back if a check decided elsewhere denies the call.
    IfAdmitted,
    /// Charged whatever becomes of the call.
    Regardless,
}
