//! A descriptor as the tables of callers keep it: small, and with no value that may not be shown.

use serde::{Deserialize, Serialize};

use super::Label;
use crate::overrides::{Condition, EntryHash, show};

pub(super) struct Caller {
    pub domain: String,
    pub rule: String,
    pub entries: Box<[Condition]>,
}

/// An entry that an operator asks about. It travels through Redis, so it holds no value.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sought {
    pub key: Box<str>,
    /// One for each form that a domain gives the value.
    pub hashes: Vec<EntryHash>,
    pub fingerprint: Option<Box<str>>,
}

impl Caller {
    pub fn label(&self) -> Label {
        Label {
            domain: self.domain.clone(),
            rule: self.rule.clone(),
            descriptor: show(&self.entries),
        }
    }

    pub fn find(&self, sought: &Sought) -> Option<&Condition> {
        self.entries.iter().find(|entry| sought.is(entry))
    }
}

impl Sought {
    pub fn is(&self, entry: &Condition) -> bool {
        self.hashes.contains(&entry.hash)
            || self.key == entry.key && self.fingerprint.as_ref() == Some(&entry.shown)
    }
}
