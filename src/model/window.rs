use std::fmt;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::Millis;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename = "unit", rename_all = "snake_case")]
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
        (1..=Self::LONGEST)
            .contains(&millis)
            .then_some(Self { millis, months: 0 })
    }

    pub fn from_parts(millis: Millis, months: u8) -> Option<Self> {
        Self::from_millis(millis).map(|window| Self { months, ..window })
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
        Self {
            millis: unit.millis(),
            months,
        }
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match Unit::NAMED
            .iter()
            .find(|(_, unit)| Self::from(*unit) == *self)
        {
            Some((name, _)) => f.write_str(name),
            None => span(self.millis).fmt(f),
        }
    }
}

pub(super) fn span(millis: Millis) -> impl fmt::Display {
    humantime::format_duration(Duration::from_millis(millis))
}
