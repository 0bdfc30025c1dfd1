//! What loads, but is probably not what was meant. docs/checking.md says what each id stands for.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

use crate::problem::Location;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Id {
    Blank,
    NoEffect,
    OddText,
    DroppedLimits,
    NeverFits,
    SlidingQuota,
    NoFilter,
    UnknownDomain,
    UnmatchedDescriptor,
    UnreachedRule,
    Unchecked,
    UnknownCluster,
    Http1Cluster,
    NeverCalls,
    IgnoredActions,
    IgnoredHits,
    UnlimitedRoute,
    NotEnforced,
    DoubleCharge,
    DuplicateHeaders,
    Skippable,
    ForgedAddress,
    ForgedIdentity,
    ForgedCost,
    RawPath,
    PathSpelling,
    HostSpelling,
    AddressSpelling,
    NameSpelling,
    LiteralValue,
    LeaseNotReturned,
    LeaseLost,
    Unsettled,
    ReportsAfterwards,
    Unmarked,
    FailsOpen,
    ShortTimeout,
    CircuitBreakers,
    BurstLimits,
    Underscores,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Finding {
    pub location: Location,
    pub id: Id,
    pub message: String,
    /// Otherwise it is advice.
    pub is_certain: bool,
}

impl Id {
    pub fn note(self, location: Location, message: impl Into<String>) -> Finding {
        Finding {
            location,
            id: self,
            message: message.into(),
            is_certain: false,
        }
    }

    pub fn error(self, location: Location, message: impl Into<String>) -> Finding {
        Finding {
            is_certain: true,
            ..self.note(location, message)
        }
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(
            self.to_possible_value()
                .unwrap_or_else(|| "".into())
                .get_name(),
        )
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let note = if self.is_certain { "" } else { "note: " };
        write!(f, "{}: {note}{} [{}]", self.location, self.message, self.id)
    }
}

/// In the order of the files. What an anchor or a shared list has is met many times.
pub fn sorted(mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.sort();
    findings.dedup();
    findings
}
