//! What an operator asks of an override, a block or a lift, and whether it makes sense.

use std::num::{NonZeroU8, NonZeroU32};

use serde::{Deserialize, Serialize};

use super::Refused;
use crate::counters::MAX_DURATION;
use crate::model::{Descriptor, Entry, Millis, parse_span, parse_time};
use crate::overrides::{Change, MAX_ENTRIES};
use crate::rules::{Domain, Rules};

const LONGEST_REASON: usize = 200;

const LONGEST_KEY: usize = 200;

/// What `override`, `block` and `lift` are told. Each takes only some of it.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Order {
    pub domain: String,
    /// `key=value,key=value`
    pub descriptor: String,
    pub limit: Option<String>,
    pub amount: Option<u64>,
    pub burst: Option<u32>,
    pub weight: Option<NonZeroU32>,
    pub time_zone: Option<String>,
    pub reset_day: Option<NonZeroU8>,
    #[serde(rename = "for")]
    pub duration: Option<String>,
    pub until: Option<String>,
    pub reason: Option<String>,
    /// Lift the block, and no override.
    #[serde(default)]
    pub block: bool,
}

pub(super) fn invalid<T>(message: impl Into<String>) -> Result<T, Refused> {
    Err(Refused::Invalid(message.into()))
}

/// Those that name a caller. Their keys go to Redis, and to every replica.
pub fn parse_entries(text: &str) -> Result<Vec<Entry>, Refused> {
    let entries = text.parse::<Descriptor>().or_else(invalid)?.entries;
    let has_odd_key = entries
        .iter()
        .any(|entry| !(1..=LONGEST_KEY).contains(&entry.key.len()));
    if entries.len() > MAX_ENTRIES || has_odd_key {
        return invalid(format!(
            "give at most {MAX_ENTRIES} entries, with keys of 1 to {LONGEST_KEY} bytes"
        ));
    }
    Ok(entries.to_vec())
}

impl Order {
    pub(super) fn change(&self) -> Result<Change, Refused> {
        let time_zone = self
            .time_zone
            .as_deref()
            .map(str::parse)
            .transpose()
            .or_else(invalid)?;
        Ok(Change {
            amount: self.amount,
            burst: self.burst,
            weight: self.weight,
            time_zone,
            reset_day: self.reset_day,
        })
    }

    /// With both, the sooner.
    pub(super) fn end(&self, now: Millis) -> Result<Millis, Refused> {
        let after = |text: &str| match parse_span(text) {
            Ok(span) => Ok(now + span.as_millis() as Millis),
            Err(mistake) => Err(format!("`for` {mistake}")),
        };
        let ends = [
            self.duration.as_deref().map(after),
            self.until.as_deref().map(parse_time),
        ];
        let ends: Vec<_> = ends
            .into_iter()
            .flatten()
            .collect::<Result<_, _>>()
            .or_else(invalid)?;
        match ends.into_iter().min() {
            None => invalid("it must end: give `for` or `until`"),
            Some(end) if end <= now => invalid("it would end in the past"),
            Some(end) if end - now > MAX_DURATION => invalid(
                "a command lasts a year at most: put a longer one in the rules' `overrides`",
            ),
            Some(end) => Ok(end),
        }
    }

    pub(super) fn reason(&self) -> Result<Option<&str>, Refused> {
        let reason = self
            .reason
            .as_deref()
            .map(str::trim)
            .filter(|reason| !reason.is_empty());
        if reason.is_some_and(|reason| reason.chars().count() > LONGEST_REASON) {
            return invalid(format!("a reason has at most {LONGEST_REASON} characters"));
        }
        Ok(reason)
    }

    pub(super) fn domain_in<'r>(&self, rules: &'r Rules) -> Result<&'r Domain, Refused> {
        rules
            .domain(self.domain.as_bytes())
            .ok_or_else(|| Refused::Invalid(rules.why_no_domain(&self.domain)))
    }
}
