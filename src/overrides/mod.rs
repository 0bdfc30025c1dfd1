//! Overrides and blocks: what holds for the descriptors that have certain entries. Rule files and
//! commands each fill a `Table`.

mod ledger;
mod table;

use std::num::{NonZeroU8, NonZeroU32};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use self::ledger::{Ledger, Record};
pub use self::table::Table;
use crate::model::{Algorithm, Calendar, Few, Limit, Millis, Zone};
use crate::problem::Location;

/// More entries than this add nothing to who is meant.
pub const MAX_ENTRIES: usize = 8;

/// Stands for an entry in its normal form, so that Redis holds no value. Like a counter's key it
/// is not keyed, and so outlives the replicas' secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct EntryHash(#[serde(with = "hex")] [u8; 16]);

impl EntryHash {
    pub fn new(key: &[u8], value: &[u8]) -> Self {
        let length = (key.len() as u32).to_le_bytes();
        let hash = Sha256::new()
            .chain_update(length)
            .chain_update(key)
            .chain_update(value);
        Self(*hash.finalize().first_chunk().expect("SHA-256 has 32 bytes"))
    }

    /// Enough to tell entries apart where nobody gains by a clash.
    pub fn short(self) -> u64 {
        u128::from_le_bytes(self.0) as u64
    }
}

/// An entry that a descriptor must have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Condition {
    pub key: Box<str>,
    pub hash: EntryHash,
    /// The value as a rule file has it, or else its fingerprint.
    pub shown: Box<str>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Override {
    pub domain: Arc<str>,
    pub conditions: Box<[Condition]>,
    /// The name of the limits that it changes. With none, it is a block.
    pub limit: Option<Arc<str>>,
    #[serde(flatten)]
    pub change: Change,
    pub until: Option<Millis>,
    pub reason: Option<Box<str>>,
    /// With none, it comes from a command.
    #[serde(skip)]
    pub location: Option<Box<Location>>,
}

/// For operators.
#[derive(Debug, Serialize, Deserialize)]
pub struct OverrideSummary {
    pub domain: String,
    pub descriptor: String,
    /// A block has none.
    pub limit: Option<String>,
    pub effect: String,
    pub until: Option<String>,
    pub reason: Option<String>,
    /// `command`, or the file and line.
    pub source: String,
}

/// What is not given stays.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Change {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub amount: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub burst: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<NonZeroU32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_zone: Option<Zone>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reset_day: Option<NonZeroU8>,
}

/// Of two overrides from one source with the same, the later takes the other's place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OverrideId([u8; 16]);

impl Override {
    pub fn id(&self) -> OverrideId {
        let name = self.limit.as_deref().unwrap_or_default();
        let scope = EntryHash::new(self.domain.as_bytes(), name.as_bytes());
        let hashes = self
            .conditions
            .iter()
            .map(|condition| u128::from_le_bytes(condition.hash.0));
        OverrideId(
            hashes
                .fold(u128::from_le_bytes(scope.0), u128::wrapping_add)
                .to_le_bytes(),
        )
    }

    pub fn is_block(&self) -> bool {
        self.limit.is_none()
    }

    pub fn is_in_force(&self, now: Millis) -> bool {
        self.until.is_none_or(|until| now < until)
    }

    /// Whether all its conditions are among these entries.
    pub fn is_met_by(&self, hashes: &[EntryHash]) -> bool {
        self.conditions
            .iter()
            .all(|condition| hashes.contains(&condition.hash))
    }

    pub fn summary(&self) -> OverrideSummary {
        let Change {
            amount,
            burst,
            weight,
            time_zone,
            reset_day,
        } = self.change;
        let effects = [
            self.is_block().then(|| "blocked".into()),
            amount.map(|amount| format!("amount {amount}")),
            burst.map(|burst| format!("burst {burst}")),
            weight.map(|weight| format!("weight {weight}")),
            reset_day.map(|day| format!("from day {day}")),
            time_zone.map(|zone| format!("in {}", zone.name())),
        ];
        OverrideSummary {
            domain: self.domain.to_string(),
            descriptor: show(&self.conditions),
            limit: self.limit.as_deref().map(String::from),
            effect: effects.into_iter().flatten().collect::<Vec<_>>().join(", "),
            until: self.until.map(time_in_words),
            reason: self.reason.as_deref().map(String::from),
            source: self
                .location
                .as_ref()
                .map_or("command".into(), ToString::to_string),
        }
    }
}

/// In UTC, to the second.
pub fn time_in_words(time: Millis) -> String {
    format!(
        "{:.0}",
        jiff::Timestamp::from_millisecond(time as i64).unwrap_or(jiff::Timestamp::MAX)
    )
}

/// `key=value,key=value`
pub fn show(conditions: &[Condition]) -> String {
    let entries = conditions
        .iter()
        .map(|Condition { key, shown, .. }| format!("{key}={shown}"));
    entries.collect::<Vec<_>>().join(",")
}

impl Change {
    /// The result may have a flaw.
    pub fn applied_to(&self, limit: Limit) -> Limit {
        let amount = self.amount.unwrap_or(limit.amount);
        let algorithm = match limit.algorithm {
            // A burst that was never set apart from the rate follows it.
            Algorithm::TokenBucket { burst } if amount == 0 || u64::from(burst) == limit.amount => {
                Algorithm::TokenBucket {
                    burst: self.burst.unwrap_or(amount as u32),
                }
            }
            Algorithm::TokenBucket { burst } => Algorithm::TokenBucket {
                burst: self.burst.unwrap_or(burst),
            },
            other => other,
        };
        let calendar = Calendar {
            time_zone: self.time_zone.or(limit.calendar.time_zone),
            reset_day: self.reset_day.or(limit.calendar.reset_day),
        };
        Limit {
            amount,
            algorithm,
            calendar,
            ..limit
        }
    }

    /// Why it cannot apply to this limit.
    pub fn misfit(&self, limit: Limit) -> Option<String> {
        if self.weight.is_some() {
            return Some("`weight` needs a limit that names a pool".into());
        }
        if self.burst.is_some() && !matches!(limit.algorithm, Algorithm::TokenBucket { .. }) {
            return Some("`burst` needs `algorithm: token_bucket`".into());
        }
        self.applied_to(limit).flaw()
    }
}

/// The overrides in force for one descriptor, weakest first.
#[derive(Clone, Debug, Default)]
pub struct Applying {
    pub from_files: Few<Arc<Override>>,
    pub from_commands: Few<Arc<Override>>,
    /// When they were found to be.
    pub now: Millis,
}

impl Applying {
    pub fn all(&self) -> impl Iterator<Item = &Arc<Override>> {
        self.from_files.iter().chain(&self.from_commands)
    }

    /// Those that change a limit of this name.
    pub fn of<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Arc<Override>> {
        self.all()
            .filter(move |each| each.limit.as_deref() == Some(name))
    }

    /// Field by field, the strongest wins. One that the rules have since outgrown is left out.
    pub fn change(&self, name: &str, limit: Limit) -> Limit {
        self.of(name)
            .fold(limit, |limit, each| match each.change.misfit(limit) {
                None => each.change.applied_to(limit),
                Some(_) => limit,
            })
    }

    pub fn weight(&self, name: &str) -> Option<u32> {
        self.of(name)
            .filter_map(|each| each.change.weight)
            .last()
            .map(NonZeroU32::get)
    }

    /// The one that lasts longest.
    pub fn block(&self) -> Option<&Arc<Override>> {
        let blocks = self.all().filter(|each| each.is_block());
        blocks.max_by_key(|block| block.until.unwrap_or(Millis::MAX))
    }

    /// `None` for one that never ends.
    pub fn time_left(&self, each: &Override) -> Option<Millis> {
        Some(each.until?.saturating_sub(self.now))
    }
}
