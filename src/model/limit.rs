use std::fmt;
use std::ops::Range;

use schemars::JsonSchema;
use serde::Deserialize;

use super::window::span;
use super::{Calendar, Millis, Unit, Window};

/// How much may pass, over what time, counted in which way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limit {
    pub algorithm: Algorithm,
    pub amount: u64,
    /// For `Concurrency`, how long a lease lasts.
    pub window: Window,
    /// Only for a fixed window. It is no part of the counter's identity.
    pub calendar: Calendar,
    pub penalty: Option<Penalty>,
    /// A replica may decide it from what it last heard of the counter.
    pub eventual: bool,
}

impl Limit {
    /// The longest that a leaky bucket may hold a call.
    pub const MAX_DELAY: Millis = Unit::Minute.millis();

    pub fn new(algorithm: Algorithm, amount: u64, window: Window) -> Self {
        Self {
            algorithm,
            amount,
            window,
            calendar: Calendar::default(),
            penalty: None,
            eventual: false,
        }
    }

    /// The largest cost that can ever fit.
    pub fn capacity(&self) -> u64 {
        match self.algorithm {
            Algorithm::TokenBucket { burst } => burst.into(),
            _ => self.amount,
        }
    }

    /// Any greater cost means the same, and is cut to this.
    pub fn max_cost(&self) -> u64 {
        self.capacity().max(u32::MAX.into()) + 1
    }

    /// For a fixed window, the period that holds `at`.
    pub fn period(&self, at: Millis) -> Range<Millis> {
        self.calendar.period(self.window, at)
    }

    /// Its usage may be what a customer is billed for.
    pub fn is_quota(&self) -> bool {
        self.window.millis() >= Unit::Day.millis() && self.algorithm != Algorithm::Concurrency
    }

    /// Its counter keeps the total of the last period.
    pub fn is_calendar_quota(&self) -> bool {
        self.algorithm == Algorithm::FixedWindow && self.is_quota()
    }

    /// Why it cannot be counted, if it cannot.
    pub fn flaw(&self) -> Option<String> {
        let most = self.algorithm.max_amount();
        let refill = u128::from(self.capacity()) * u128::from(self.window.millis());
        Some(match self.algorithm {
            Algorithm::Concurrency if self.amount > most => {
                format!("`max_in_flight` must be at most {most}")
            }
            Algorithm::FixedWindow if self.amount > most => {
                format!("`requests_per_unit` must be at most {most}")
            }
            Algorithm::FixedWindow => self.calendar.misfit(self.window)?.into(),
            _ if self.amount > most => format!(
                "`requests_per_unit` must be at most {most}. Only `algorithm: fixed_window` takes more"
            ),
            _ if self.calendar != Calendar::default() => {
                "`time_zone` and `reset_day` need `algorithm: fixed_window`".into()
            }
            _ if refill > u128::from(self.amount) * u128::from(10 * Window::LONGEST) => {
                "at this rate `burst` would take more than ten years to refill".into()
            }
            _ => return None,
        })
    }

    /// How long a hit can go on counting. A bucket may take several windows to drain.
    pub fn retention(&self) -> Millis {
        self.window
            .millis()
            .saturating_mul(self.capacity().div_ceil(self.amount.max(1)).max(1))
    }

    /// How long a call may be held for its turn, rather than be denied.
    pub fn max_delay(&self) -> Millis {
        match self.algorithm {
            Algorithm::LeakyBucket { max_delay } => max_delay,
            _ => 0,
        }
    }

    /// Its hits drain away together, and are not kept apart by their times.
    pub fn is_bucket(&self) -> bool {
        matches!(
            self.algorithm,
            Algorithm::TokenBucket { .. } | Algorithm::LeakyBucket { .. }
        )
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            amount,
            window,
            algorithm,
            ..
        } = self;
        match algorithm {
            Algorithm::Concurrency => write!(f, "{amount} in flight, lease {window}")?,
            _ => write!(f, "{amount} per {window}")?,
        }
        match algorithm {
            Algorithm::SlidingWindow | Algorithm::Concurrency => {}
            Algorithm::FixedWindow => write!(f, ", fixed window{}", self.calendar)?,
            Algorithm::TokenBucket { burst } => write!(f, ", burst {burst}")?,
            Algorithm::LeakyBucket { max_delay } => write!(f, ", held up to {}", span(*max_delay))?,
        }
        if self.eventual {
            write!(f, ", eventual")?;
        }
        match self.penalty {
            Some(Penalty { after, block }) => {
                write!(f, ", blocked {} after {after} denials", span(block))
            }
            None => Ok(()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    SlidingWindow,
    FixedWindow,
    TokenBucket { burst: u32 },
    LeakyBucket { max_delay: Millis },
    Concurrency,
}

impl Algorithm {
    pub fn max_amount(self) -> u64 {
        match self {
            // Lua's numbers hold a few times this exactly.
            Self::FixedWindow => 1_000_000_000_000_000,
            // Each lease is 12 bytes of one Redis value, which is rewritten whole.
            Self::Concurrency => 10_000,
            _ => u32::MAX.into(),
        }
    }

    /// Part of every stored counter's key, and the script's index of algorithms: never renumber.
    pub fn code(self) -> u8 {
        match self {
            Self::SlidingWindow => 1,
            Self::FixedWindow => 2,
            Self::TokenBucket { .. } => 3,
            Self::LeakyBucket { .. } => 4,
            Self::Concurrency => 5,
        }
    }
}

/// A key that is denied `after` times within its limit's window is blocked for `block`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Penalty {
    pub after: u32,
    pub block: Millis,
}

// What a limit does while its store does not answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename = "on_store_failure", rename_all = "snake_case")]
pub enum FailurePolicy {
    #[default]
    Local,
    Allow,
    Deny,
}

impl FailurePolicy {
    pub fn name(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Allow => "allow",
            Self::Deny => "deny",
        }
    }
}
