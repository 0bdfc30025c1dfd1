//! Finds the overrides for a logged descriptor: those of the rules, and those that commands had set.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::log::Logged;
use super::matching::Clues;
use crate::model::{Entry, Millis, Secret};
use crate::overrides::{Applying, EntryHash, Override};
use crate::problem::Location;
use crate::rules::{Commands, Domain, Rules};

pub struct OverrideFinder {
    all: Vec<Arc<Override>>,
    /// Stands for the secret, if there is one.
    secret: Option<String>,
    /// The values that the rules' overrides have, by their fingerprints.
    values: HashMap<Vec<u8>, bytes::Bytes>,
    /// The keys that came with fingerprints which could not be compared.
    blind: HashSet<bytes::Bytes>,
    /// The entries that an override was found by.
    seen: HashSet<EntryHash>,
}

impl OverrideFinder {
    pub fn new(rules: &Rules, secret: Option<&Secret>) -> Self {
        let all = rules.overrides();
        let values = all
            .iter()
            .flat_map(|each| &each.conditions)
            .filter_map(|condition| {
                Some((
                    secret?.fingerprint(condition.shown.as_bytes()).into(),
                    condition.shown.to_string().into(),
                ))
            });
        Self {
            values: values.collect(),
            all,
            secret: secret.map(Secret::id),
            blind: HashSet::default(),
            seen: HashSet::default(),
        }
    }

    pub fn find(
        &mut self,
        domain: &Domain,
        entries: &[Entry],
        line: &Logged,
        clues: &Clues,
        now: Millis,
    ) -> Option<Box<Applying>> {
        let mut found = None;
        if domain.overrides.is_some() {
            let entries = self.unmask(entries, clues);
            found = domain.overrides_of(
                &entries,
                Commands {
                    table: None,
                    now: &|| now,
                },
            );
            let conditions = found
                .iter()
                .flat_map(|found| found.all())
                .flat_map(|each| &each.conditions);
            self.seen.extend(conditions.map(|condition| condition.hash));
        }
        for command in &line.commands {
            found
                .get_or_insert_default()
                .from_commands
                .push(Arc::new(Override {
                    domain: domain.name.clone(),
                    conditions: [].into(),
                    limit: command.limit.clone(),
                    change: command.change,
                    until: None,
                    reason: None,
                    location: None,
                }));
        }
        found
    }

    /// Under the same rules, a value that any override met is not hidden.
    fn unmask(&mut self, entries: &[Entry], clues: &Clues) -> Vec<Entry> {
        let mut entries = entries.to_vec();
        for (entry, clue) in entries.iter_mut().zip(clues.entries) {
            if !clue.is_hidden || clues.has_same_rules {
                continue;
            }
            if self.secret.as_deref() != Some(clues.secret) {
                self.blind.insert(entry.key.clone());
            } else if let Some(value) = self.values.get(&entry.value[..]) {
                entry.value = value.clone();
            }
        }
        entries
    }

    /// The overrides that calls in the log may meet without that showing, each with its entries.
    pub fn unjudged(&self) -> impl Iterator<Item = (Location, String)> {
        let may_be_hidden = |each: &&Arc<Override>| {
            let mut unseen = each
                .conditions
                .iter()
                .filter(|condition| !self.seen.contains(&condition.hash));
            unseen.any(|condition| self.blind.contains(condition.key.as_bytes()))
        };
        let unjudged = self.all.iter().filter(may_be_hidden);
        unjudged.filter_map(|each| Some((*each.location.clone()?, each.summary().descriptor)))
    }
}
