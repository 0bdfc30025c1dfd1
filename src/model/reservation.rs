//! A charge that is made when a call is admitted, and settled when its stream ends.

use std::fmt;
use std::str::FromStr;

use super::{CounterKey, Limit, Millis};

/// What a limit says of settling.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SettlementTerms {
    /// With `reserve`: what each hit of the true cost weighs.
    pub weight: Option<u32>,
    pub refund_on: Vec<StatusPattern>,
    pub reset_on: Vec<StatusPattern>,
}

/// It has all that settling needs, so any replica can do it, whatever has become of the rules.
#[derive(Clone, Debug, PartialEq)]
pub struct Reservation {
    pub key: CounterKey,
    pub limit: Limit,
    pub terms: SettlementTerms,
    pub cost: u64,
    /// The store's time of the charge.
    pub at: Millis,
    /// What the charge left in use.
    pub used: u64,
    /// A replica decided it alone, so Redis may not have the charge yet.
    pub is_unconfirmed: bool,
}

/// What Envoy tells of a stream that has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StreamEnd {
    pub cost: Option<u64>,
    pub status: Option<u16>,
}

impl StreamEnd {
    /// A cost or a status, as Envoy or an app writes it.
    pub fn read_number(text: &[u8]) -> Option<u64> {
        Self::whole_number(str::from_utf8(text).ok()?.trim().parse().ok()?)
    }

    pub fn whole_number(number: f64) -> Option<u64> {
        (number.is_finite() && number >= 0.0).then(|| number.ceil() as u64)
    }
}

/// An HTTP status or, below 10, a class of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StatusPattern(pub(super) u16);

impl StatusPattern {
    pub fn matches(self, status: u16) -> bool {
        status >= 100 && (self.0 == status || self.0 == status / 100)
    }
}

impl FromStr for StatusPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_lowercase();
        let number = match lower.strip_suffix("xx") {
            Some(class) => class.parse().ok().filter(|class| (1..=5).contains(class)),
            None => lower
                .parse()
                .ok()
                .filter(|status| (100..=599).contains(status)),
        };
        number
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a status such as 503, or a class such as 5xx"))
    }
}

impl fmt::Display for StatusPattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", self.0, if self.0 < 10 { "xx" } else { "" })
    }
}
