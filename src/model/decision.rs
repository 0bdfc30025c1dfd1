use std::sync::Arc;

use serde_json::{Map, Value};

use super::{Few, Lease, Limit, Millis};

/// The answer to a `Request`.
#[derive(Clone, Debug, Default)]
pub struct Decision {
    /// One for each descriptor, in order.
    pub statuses: Few<Status>,
    /// Why the call is denied, or would be but for shadow mode.
    pub refusal: Option<Refusal>,
    /// The limit that the client is told of: the tightest, or on a denial the longest wait.
    pub headline: Option<Usage>,
    pub lease: Option<Box<Lease>>,
    /// The `metadata` of the rules that passed.
    pub metadata: Map<String, Value>,
}

impl Decision {
    pub fn denial(&self) -> Option<&Refusal> {
        self.refusal.as_ref().filter(|refusal| !refusal.shadow)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Status {
    pub outcome: Outcome,
    /// It is over a limit that its rule enforces, even if every rule has been put in shadow mode.
    pub is_over: bool,
    pub usage: Option<Usage>,
    /// Which of the plan's parts has the gravest objection to it, and what that is.
    pub objection: Option<(u16, Verdict)>,
    /// The cost that was charged for it.
    pub charged: u64,
    pub new_counters: u8,
}

impl From<Outcome> for Status {
    fn from(outcome: Outcome) -> Self {
        Self {
            outcome,
            is_over: false,
            usage: None,
            objection: None,
            charged: 0,
            new_counters: 0,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Usage {
    pub limit: Limit,
    pub name: Option<Arc<str>>,
    pub remaining: u64,
    /// Until `remaining` next grows or, over the limit, until the call would fit.
    pub reset: Millis,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub verdict: Verdict,
    pub rule: Arc<str>,
    pub rules_version: Arc<str>,
    /// `None` where no wait would help.
    pub retry_after: Option<Millis>,
    pub shadow: bool,
}

/// Why a call is refused. Where several hold, the later one here is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    OverLimit,
    /// A pool is in demand, and this member has had its part.
    OverShare,
    Blocked,
    /// No wait would help: the cost is above the whole limit, or the call is above Weir's.
    TooLarge,
    Unavailable,
    Unauthenticated,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::OverLimit => "over_limit",
            Self::OverShare => "over_share",
            Self::Blocked => "blocked",
            Self::TooLarge => "too_large",
            Self::Unauthenticated => "unauthenticated",
            Self::Unavailable => "unavailable",
        }
    }
}

/// What its own rule made of one descriptor. Where its limits differ, the later one here is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    /// No limit applies.
    Unmatched,
    Unlimited,
    Allowed,
    LocalAllowed,
    FailedOpen,
    /// Allowed only because the rule is in shadow mode.
    Shadow,
    Denied,
    LocalDenied,
    FailedClosed,
}

impl Outcome {
    pub const PASSING: [Self; 3] = [Self::Allowed, Self::LocalAllowed, Self::FailedOpen];
    pub const DENYING: [Self; 3] = [Self::Denied, Self::LocalDenied, Self::FailedClosed];
    pub const WITHOUT_STORE: [Self; 4] = [
        Self::LocalAllowed,
        Self::LocalDenied,
        Self::FailedOpen,
        Self::FailedClosed,
    ];
    /// Those that metrics tell apart.
    pub const DECIDED: [Self; 7] = [
        Self::Allowed,
        Self::LocalAllowed,
        Self::FailedOpen,
        Self::Shadow,
        Self::Denied,
        Self::LocalDenied,
        Self::FailedClosed,
    ];

    pub fn is_without_store(self) -> bool {
        Self::WITHOUT_STORE.contains(&self)
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::DECIDED
            .into_iter()
            .find(|outcome| outcome.name() == name)
    }

    pub fn denies(self) -> bool {
        self >= Self::Denied
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Unmatched => "unmatched",
            Self::Unlimited | Self::Allowed => "allowed",
            Self::LocalAllowed => "local_allowed",
            Self::FailedOpen => "failed_open",
            Self::Shadow => "shadow",
            Self::Denied => "denied",
            Self::LocalDenied => "local_denied",
            Self::FailedClosed => "failed_closed",
        }
    }
}
