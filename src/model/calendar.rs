//! Where the periods of a fixed window begin.

use std::fmt;
use std::num::NonZeroU8;
use std::ops::Range;
use std::str::FromStr;
use std::sync::{LazyLock, OnceLock};

use jiff::civil::Date;
use jiff::tz::{self, TimeZone};
use jiff::{Timestamp, ToSpan};
use serde::{Deserialize, Serialize};

use super::{Millis, Unit, Window};

/// The database is compiled in, so replicas agree and the image needs no zone files.
static ZONES: LazyLock<Vec<(String, OnceLock<TimeZone>)>> = LazyLock::new(|| {
    let names = tz::db().available();
    names
        .map(|name| (name.to_string(), OnceLock::new()))
        .collect()
});

/// An IANA time zone, small enough for every limit to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Zone(u16);

/// With neither, periods follow UTC, from Monday or the 1st.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Calendar {
    pub time_zone: Option<Zone>,
    /// Of the month, or of the week from Monday.
    pub reset_day: Option<NonZeroU8>,
}

impl Calendar {
    /// Why it cannot apply to such a window.
    pub fn misfit(self, window: Window) -> Option<&'static str> {
        let (unit, day) = (
            calendar_unit(window),
            self.reset_day.map_or(0, NonZeroU8::get),
        );
        match (unit, day) {
            (None, 0) if self.time_zone.is_some() => {
                Some("`time_zone` needs the unit day, week, month or year")
            }
            (_, 0) | (Some(Unit::Week), ..=7) | (Some(Unit::Month), ..=31) => None,
            (Some(Unit::Week), _) => Some("in a week, `reset_day` is from 1 (Monday) to 7"),
            (Some(Unit::Month), _) => Some("in a month, `reset_day` is from 1 to 31"),
            _ => Some("`reset_day` needs the unit week or month"),
        }
    }

    /// The period that holds `at`.
    pub fn period(self, window: Window, at: Millis) -> Range<Millis> {
        let on_calendar = calendar_unit(window).and_then(|unit| self.civil_period(unit, at).ok());
        on_calendar.unwrap_or_else(|| {
            let start = at - at % window.millis();
            start..start + window.millis()
        })
    }

    fn civil_period(self, unit: Unit, at: Millis) -> Result<Range<Millis>, jiff::Error> {
        let zone = self.time_zone.map_or(TimeZone::UTC, Zone::rules);
        let today = zone
            .to_datetime(Timestamp::from_millisecond(at as i64)?)
            .date();
        // Where a change of clocks skips midnight, the day starts when it can.
        let start = |periods_on| {
            let day = self.first_day(unit, today, periods_on)?;
            Ok::<_, jiff::Error>(zone.to_timestamp(day.into())?.as_millisecond().max(0) as Millis)
        };
        let (this, next) = (start(0)?, start(1)?);
        Ok(match at {
            _ if at < this => start(-1)?..this,
            _ if at < next => this..next,
            _ => next..start(2)?,
        })
    }

    /// That of the period which starts in `today`'s day, week, month or year, or so many on from it.
    fn first_day(self, unit: Unit, today: Date, periods_on: i32) -> Result<Date, jiff::Error> {
        let day = self.reset_day.map_or(1, NonZeroU8::get) as i8;
        match unit {
            Unit::Week => {
                let ahead = i32::from(day - today.weekday().to_monday_one_offset());
                today.checked_add((ahead + 7 * periods_on).days())
            }
            Unit::Month => {
                let month = today.first_of_month().checked_add(periods_on.months())?;
                month.with().day(day.min(month.days_in_month())).build()
            }
            Unit::Year => today.first_of_year().checked_add(periods_on.years()),
            _ => today.checked_add(periods_on.days()),
        }
    }
}

fn calendar_unit(window: Window) -> Option<Unit> {
    let units = [Unit::Day, Unit::Week, Unit::Month, Unit::Year];
    units.into_iter().find(|unit| window == (*unit).into())
}

impl fmt::Display for Calendar {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(day) = self.reset_day {
            write!(f, " from day {day}")?;
        }
        self.time_zone
            .map_or(Ok(()), |zone| write!(f, " in {}", zone.name()))
    }
}

impl Zone {
    pub fn name(self) -> &'static str {
        &ZONES[usize::from(self.0)].0
    }

    fn rules(self) -> TimeZone {
        let load = || TimeZone::get(self.name()).expect("the database listed it");
        ZONES[usize::from(self.0)].1.get_or_init(load).clone()
    }
}

impl FromStr for Zone {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let index = ZONES
            .iter()
            .position(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        let unknown = || format!("{text:?} is not a time zone such as Europe/Berlin or UTC");
        Ok(Self(index.ok_or_else(unknown)? as u16))
    }
}

impl TryFrom<String> for Zone {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Zone> for String {
    fn from(zone: Zone) -> Self {
        zone.name().into()
    }
}
