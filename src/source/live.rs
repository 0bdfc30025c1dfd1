//! The rules in force, swapped whole.

use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::Snapshot;
use crate::rules::{self, Place, Problem, Problems, Rules};
use crate::telemetry::Meters;

pub struct Active {
    pub rules: Rules,
    pub meters: Meters,
}

pub struct LiveRules {
    active: ArcSwap<Active>,
    /// The latest from each source, good or bad. Held for the whole of a reload.
    snapshots: Mutex<Vec<Snapshot>>,
    error: Mutex<Option<Problems>>,
}

impl LiveRules {
    /// Takes one snapshot for each source.
    pub fn new(snapshots: Vec<Snapshot>) -> Result<Self, Problems> {
        let rules = rules::compile(&snapshots.concat())?;
        announce(&rules, "rules loaded");
        let active = ArcSwap::from_pointee(Active { meters: Meters::new(&rules, None), rules });
        Ok(Self { active, snapshots: Mutex::new(snapshots), error: Mutex::default() })
    }

    pub fn active(&self) -> Arc<Active> {
        self.active.load_full()
    }

    /// Why the rules in force are not the latest, if they are not.
    pub fn error(&self) -> Option<Problems> {
        self.error.lock().clone()
    }

    /// Blocks while it compiles. If there is a problem, the last good rules stay.
    pub fn update(&self, source: usize, snapshot: Snapshot) -> Result<(), Problems> {
        let mut snapshots = self.snapshots.lock();
        snapshots[source] = snapshot;
        let (sheets, previous) = (snapshots.concat(), self.active());
        let compiled = rules::compile(&sheets).and_then(|rules| check_whole(&sheets, &previous.rules, rules));
        *self.error.lock() = compiled.as_ref().err().cloned();
        let rules = compiled.inspect_err(|problems| {
            tracing::error!(version = &*previous.rules.version, "keeping the last good rules:\n{problems}");
            metrics::counter!("weir_reload_errors_total").increment(1);
        })?;
        let active = Arc::new(Active { meters: Meters::new(&rules, Some(&previous.meters)), rules });
        self.active.store(active.clone());
        metrics::counter!("weir_reloads_total").increment(1);
        announce(&active.rules, "rules reloaded");
        retire(previous);
        Ok(())
    }
}

fn announce(rules: &Rules, what: &str) {
    tracing::info!(version = &*rules.version, rules = rules.written().count(), "{what}");
    if !rules.notes.is_empty() {
        tracing::warn!("{}", Problems(rules.notes.clone()));
    }
}

/// A file that was cut off after its `domain` line is valid, and would lift every limit.
fn check_whole(sheets: &Snapshot, before: &Rules, after: Rules) -> Result<Rules, Problems> {
    let has_rules =
        |rules: &Rules, name: &str| rules.domain(name.as_bytes()).is_some_and(|domain| !domain.root.nodes.is_empty());
    for sheet in sheets {
        if let Some((line, _)) =
            sheet.bare_domains().find(|(_, name)| has_rules(before, name) && !has_rules(&after, name))
        {
            let message = "the file looks cut short: to remove all of a domain's rules, write `descriptors: []`".into();
            return Err(Problem { place: Place { file: sheet.name.clone(), line }, message }.into());
        }
    }
    Ok(after)
}

/// Freeing a large set of rules takes milliseconds, which no call should be left to spend.
fn retire(previous: Arc<Active>) {
    for _ in 0..50 {
        if Arc::strong_count(&previous) == 1 {
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}
