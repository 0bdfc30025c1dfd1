use std::fmt;
use std::time::Duration;

use super::Millis;

/// How much may pass, over what time, counted in which way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limit {
    pub algorithm: Algorithm,
    pub amount: u32,
    /// For `Concurrency`, how long a lease lasts.
    pub window: Window,
    pub penalty: Option<Penalty>,
}

impl Limit {
    /// The longest that a leaky bucket may hold a call.
    pub const MAX_DELAY: Millis = Unit::Minute.millis();

    pub fn new(algorithm: Algorithm, amount: u32, window: Window) -> Self {
        Self { algorithm, amount, window, penalty: None }
    }

    /// The largest cost that can ever fit.
    pub fn capacity(&self) -> u32 {
        match self.algorithm {
            Algorithm::TokenBucket { burst } => burst,
            _ => self.amount,
        }
    }

    /// How long a call may be held for its turn, rather than be denied.
    pub fn patience(&self) -> Millis {
        match self.algorithm {
            Algorithm::LeakyBucket { max_delay } => max_delay,
            _ => 0,
        }
    }

    /// The part of this limit that one of `replicas` may spend alone: room for one call of `cost` at least.
    pub fn share(mut self, replicas: u32, cost: u64) -> Self {
        let share = |whole: u32| u64::from(whole / replicas).max(cost).min(whole.into()) as u32;
        self.amount = share(self.amount);
        if let Algorithm::TokenBucket { burst } = &mut self.algorithm {
            *burst = share(*burst);
        }
        self
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { amount, window, algorithm, .. } = self;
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
        match self.penalty {
            Some(Penalty { after, block }) => write!(f, ", blocked {} after {after} denials", span(block)),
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

/// What a limit does while its store does not answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FailurePolicy {
    #[default]
    Local,
    Allow,
    Deny,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Year,
}

impl Unit {
    /// Shortest first.
    pub const NAMED: [(&str, Self); 7] = [
        ("second", Self::Second),
        ("minute", Self::Minute),
        ("hour", Self::Hour),
        ("day", Self::Day),
        ("week", Self::Week),
        ("month", Self::Month),
        ("year", Self::Year),
    ];

    pub const fn millis(self) -> Millis {
        const DAY: Millis = 86_400_000;
        match self {
            Self::Second => 1000,
            Self::Minute => 60_000,
            Self::Hour => 3_600_000,
            Self::Day => DAY,
            Self::Week => 7 * DAY,
            Self::Month => 30 * DAY,
            Self::Year => 365 * DAY,
        }
    }
}

/// A span of at least a millisecond.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    millis: Millis,
    months: u8,
}

impl Window {
    pub const LONGEST: Millis = 366 * Unit::Day.millis();

    pub fn from_millis(millis: Millis) -> Option<Self> {
        (1..=Self::LONGEST).contains(&millis).then_some(Self { millis, months: 0 })
    }

    pub fn millis(self) -> Millis {
        self.millis
    }

    /// The calendar months that a fixed window spans: 1, 12, or 0 where it is a plain span.
    pub fn months(self) -> u8 {
        self.months
    }

    /// The window as a multiple of the largest unit that divides it.
    pub fn in_units(self) -> Option<(Unit, u32)> {
        let mut units = Unit::NAMED.iter().rev().map(|(_, unit)| *unit);
        let unit = units.find(|unit| self.millis.is_multiple_of(unit.millis()))?;
        Some((unit, (self.millis / unit.millis()) as u32))
    }

    /// The width of the slots in which nearby hits are merged.
    pub fn grain(self) -> Millis {
        self.millis.div_ceil(64)
    }
}

impl From<Unit> for Window {
    fn from(unit: Unit) -> Self {
        let months = match unit {
            Unit::Month => 1,
            Unit::Year => 12,
            _ => 0,
        };
        Self { millis: unit.millis(), months }
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match Unit::NAMED.iter().find(|(_, unit)| Self::from(*unit) == *self) {
            Some((name, _)) => f.write_str(name),
            None => span(self.millis).fmt(f),
        }
    }
}

fn span(millis: Millis) -> impl fmt::Display {
    humantime::format_duration(Duration::from_millis(millis))
}
