use std::fmt;

use schemars::JsonSchema;
use serde::Deserialize;

use super::window::span;
use super::{Millis, Unit, Window};

/// How much may pass, over what time, counted in which way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limit {
    pub algorithm: Algorithm,
    pub amount: u32,
    /// For `Concurrency`, how long a lease lasts.
    pub window: Window,
    pub penalty: Option<Penalty>,
    /// A replica may decide it from what it last heard of the counter.
    pub eventual: bool,
}

impl Limit {
    /// The longest that a leaky bucket may hold a call.
    pub const MAX_DELAY: Millis = Unit::Minute.millis();

    pub fn new(algorithm: Algorithm, amount: u32, window: Window) -> Self {
        Self {
            algorithm,
            amount,
            window,
            penalty: None,
            eventual: false,
        }
    }

    /// The largest cost that can ever fit.
    pub fn capacity(&self) -> u32 {
        match self.algorithm {
            Algorithm::TokenBucket { burst } => burst,
            _ => self.amount,
        }
    }

    /// How long a hit can go on counting. A bucket may take several windows to drain.
    pub fn retention(&self) -> Millis {
        self.window
            .millis()
            .saturating_mul(self.capacity().div_ceil(self.amount.max(1)).max(1).into())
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
            Algorithm::FixedWindow => write!(f, ", fixed window")?,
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
