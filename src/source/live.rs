//! The rules in force, swapped whole.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use serde_json::json;

use super::Bundle;
use super::resolve::{Source, resolve};
use crate::finding::Finding;
use crate::model::Clock;
use crate::overrides::Override;
use crate::rules::{self, Commands, Defaults, Problems, Rules};
use crate::telemetry::{Audit, Meters, Observer, totals};

pub struct Active {
    pub rules: Rules,
    pub meters: Meters,
}

pub struct LiveRules {
    active: ArcSwap<Active>,
    /// Held for the whole of a reload.
    sources: Mutex<Vec<Source>>,
    error: Mutex<Option<Problems>>,
    have_arrived: AtomicBool,
    observer: Arc<Observer>,
    pub defaults: Defaults,
}

/// A first delivery that fails stops the start, which reports it.
#[derive(Clone, Copy, PartialEq)]
enum OnProblems {
    Return,
    Report,
}

/// One source's way to deliver its rules.
#[derive(Clone)]
pub struct SourceHandle {
    live: Arc<LiveRules>,
    source: usize,
}

impl SourceHandle {
    /// Takes all that the source holds, and blocks while it compiles. A bundle with a problem
    /// keeps its last good form, and the error has this source's problems.
    pub fn deliver(&self, bundles: Vec<Bundle>) -> Result<(), Problems> {
        self.live.update(self.source, bundles, OnProblems::Return)
    }

    /// For when Weir goes on whatever the outcome.
    pub fn deliver_and_report(&self, bundles: Vec<Bundle>) -> Result<(), Problems> {
        self.live.update(self.source, bundles, OnProblems::Report)
    }

    pub fn defaults(&self) -> Defaults {
        self.live.defaults
    }

    pub fn has_delivered(&self) -> bool {
        // The lock is held while a delivery compiles, which the caller's thread must not wait for.
        self.live
            .sources
            .try_lock()
            .is_some_and(|sources| sources[self.source].latest.is_some())
    }
}

impl LiveRules {
    /// It has no rules until a source delivers some.
    pub fn new(observer: Arc<Observer>, defaults: Defaults) -> Arc<Self> {
        let rules = rules::compile(&[]).expect("no rules have no problems");
        let active = ArcSwap::from_pointee(Active {
            meters: Meters::new(&rules, None),
            rules,
        });
        Arc::new(Self {
            active,
            sources: Mutex::default(),
            error: Mutex::default(),
            have_arrived: false.into(),
            observer,
            defaults,
        })
    }

    pub fn add_source(self: &Arc<Self>) -> SourceHandle {
        let mut sources = self.sources.lock();
        sources.push(Source::default());
        self.have_arrived.store(false, Ordering::Release);
        SourceHandle {
            live: self.clone(),
            source: sources.len() - 1,
        }
    }

    pub fn active(&self) -> Arc<Active> {
        self.active.load_full()
    }

    /// Whether every source has delivered good rules, if only once.
    pub fn have_arrived(&self) -> bool {
        self.have_arrived.load(Ordering::Acquire)
    }

    /// Why the rules in force are not the latest, if they are not.
    pub fn error(&self) -> Option<Problems> {
        self.error.lock().clone()
    }

    fn update(
        &self,
        source: usize,
        bundles: Vec<Bundle>,
        on_problems: OnProblems,
    ) -> Result<(), Problems> {
        let mut sources = self.sources.lock();
        let is_reload = sources[source].latest.replace(bundles).is_some();
        let previous = self.active();
        let resolution = resolve(&sources, &previous.rules);
        let is_refused = resolution.refused.contains(&source);
        let problems = Problems::sorted(resolution.problems);
        self.note_problems(&problems, on_problems);

        if let Some(rules) = resolution.rules
            && (!is_refused || rules.version != previous.rules.version)
        {
            for (source, in_force) in sources.iter_mut().zip(resolution.in_force) {
                source.in_force = in_force;
            }
            let meters = Meters::new(&rules, Some(&previous.meters));
            self.active.store(Arc::new(Active { meters, rules }));
            sources[source].was_accepted |= !is_refused;
            let have_arrived = sources.iter().all(|source| source.was_accepted);
            self.have_arrived.store(have_arrived, Ordering::Release);
            self.announce(is_reload.then_some(&previous.rules), &previous.rules.notes);
            wait_for_calls(previous);
        }
        if is_refused { Err(problems) } else { Ok(()) }
    }

    fn note_problems(&self, problems: &Problems, on_problems: OnProblems) {
        let latest = (!problems.0.is_empty()).then(|| problems.clone());
        let before = std::mem::replace(&mut *self.error.lock(), latest.clone());
        if latest.is_some() && latest != before && on_problems == OnProblems::Report {
            tracing::error!("keeping the last good rules:\n{problems}");
            totals::RELOAD_ERRORS.increment();
            let fields = json!({"problems": problems.to_string()});
            self.observer.event("rules_refused", fields);
        }
    }

    /// `replaced` is `None` for a source's first rules.
    fn announce(&self, replaced: Option<&Rules>, known_notes: &[Finding]) {
        let rules = &self.active().rules;
        let (version, count) = (&*rules.version, rules.written().count());
        if replaced.is_some() {
            totals::RELOADS.increment();
            tracing::info!(version, rules = count, "rules reloaded");
        } else {
            tracing::info!(version, rules = count, "rules loaded");
        }
        let previous = replaced.map(|rules| &rules.version);
        let fields = json!({"rules_version": version, "previous_version": previous});
        self.observer.event("rules_loaded", fields);
        if let (Some(audit), Some(replaced)) = (&self.observer.audit, replaced) {
            audit_overrides(audit, replaced, rules);
        }
        if !rules.notes.is_empty() && rules.notes != known_notes {
            let notes: Vec<_> = rules
                .notes
                .iter()
                .take(100)
                .map(Finding::to_string)
                .collect();
            tracing::warn!("{}", notes.join("\n"));
        }
    }
}

/// One line for each that a reload has added, changed or removed.
fn audit_overrides(audit: &Audit, before: &Rules, after: &Rules) {
    let by_identity = |rules: &Rules| -> BTreeMap<_, _> {
        rules
            .overrides()
            .into_iter()
            .map(|each| ((each.id(), each.until), each))
            .collect()
    };
    let (old, new) = (by_identity(before), by_identity(after));
    let is_changed = |(id, each): &(&_, &Arc<Override>)| {
        old.get(*id).is_none_or(|old| old.change != each.change)
    };
    let set = new.iter().filter(is_changed).map(|(_, each)| (each, false));
    let lifted = old
        .iter()
        .filter(|(id, _)| !new.contains_key(id))
        .map(|(_, each)| (each, true));
    for (each, is_lifted) in lifted.chain(set) {
        let standing = |rules: &Rules| {
            let commands = Commands {
                table: None,
                now: &Clock::wall,
            };
            rules
                .domain(each.domain.as_bytes())
                .map(|domain| domain.standing_of(each, commands))
                .unwrap_or_default()
        };
        audit.write_override(
            each,
            is_lifted,
            each.reason.as_deref(),
            [&standing(before), &standing(after)],
        );
    }
}

/// Freeing a large set of rules takes milliseconds, which no call should be left to spend.
fn wait_for_calls(previous: Arc<Active>) {
    for _ in 0..300 {
        if Arc::strong_count(&previous) == 1 {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
