//! The rules in force, swapped whole.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use serde_json::json;

use super::Bundle;
use crate::model::Algorithm;
use crate::rules::{self, Problem, Problems, RuleFile, Rules};
use crate::telemetry::{Meters, Observer};

pub struct Active {
    pub rules: Rules,
    pub meters: Meters,
}

pub struct LiveRules {
    active: ArcSwap<Active>,
    /// Held for the whole of a reload.
    sources: Mutex<Vec<Source>>,
    error: Mutex<Option<Problems>>,
    observer: Arc<Observer>,
    pub default_algorithm: Algorithm,
}

#[derive(Default)]
struct Source {
    /// What it last delivered, if it has.
    latest: Option<Vec<Bundle>>,
    in_force: HashMap<Arc<str>, Bundle>,
}

/// A source's bundle as it is now, and as it is in force.
struct Choice<'a> {
    source: usize,
    latest: &'a Bundle,
    in_force: Option<&'a Bundle>,
    is_refused: bool,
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
        self.live.update(self.source, bundles, false)
    }

    /// For when Weir goes on whatever the outcome.
    pub fn deliver_and_report(&self, bundles: Vec<Bundle>) -> Result<(), Problems> {
        self.live.update(self.source, bundles, true)
    }

    pub fn default_algorithm(&self) -> Algorithm {
        self.live.default_algorithm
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
    pub fn new(observer: Arc<Observer>, default_algorithm: Algorithm) -> Arc<Self> {
        let rules = rules::compile(&[]).expect("no rules have no problems");
        let active = ArcSwap::from_pointee(Active {
            meters: Meters::new(&rules, None),
            rules,
        });
        Arc::new(Self {
            active,
            sources: Mutex::default(),
            error: Mutex::default(),
            observer,
            default_algorithm,
        })
    }

    pub fn add_source(self: &Arc<Self>) -> SourceHandle {
        let mut sources = self.sources.lock();
        sources.push(Source::default());
        SourceHandle {
            live: self.clone(),
            source: sources.len() - 1,
        }
    }

    pub fn active(&self) -> Arc<Active> {
        self.active.load_full()
    }

    /// Why the rules in force are not the latest, if they are not.
    pub fn error(&self) -> Option<Problems> {
        self.error.lock().clone()
    }

    fn update(&self, source: usize, bundles: Vec<Bundle>, reports: bool) -> Result<(), Problems> {
        let mut sources = self.sources.lock();
        let is_reload = sources[source].latest.replace(bundles).is_some();
        let previous = self.active();
        let mut choices = choices(&sources);
        let (compiled, problems) = resolve(&mut choices, &previous.rules);
        let is_refused = choices
            .iter()
            .any(|choice| choice.source == source && choice.is_refused);
        let problems = Some(Problems::sorted(problems)).filter(|problems| !problems.0.is_empty());

        let is_new = std::mem::replace(&mut *self.error.lock(), problems.clone()) != problems;
        if let Some(problems) = problems.as_ref().filter(|_| reports && is_new) {
            tracing::error!("keeping the last good rules:\n{problems}");
            metrics::counter!("weir_reload_errors_total").increment(1);
            self.observer
                .event("rules_refused", json!({"problems": problems.to_string()}));
        }
        if let Some(rules) =
            compiled.filter(|rules| !is_refused || rules.version != previous.rules.version)
        {
            let chosen: Vec<_> = choices
                .iter()
                .filter_map(|choice| Some((choice.source, choice.chosen()?.clone())))
                .collect();
            sources
                .iter_mut()
                .for_each(|source| source.in_force.clear());
            chosen.into_iter().for_each(|(source, bundle)| {
                drop(sources[source].in_force.insert(bundle.name.clone(), bundle))
            });
            self.swap(rules, previous, is_reload);
        }
        problems.filter(|_| is_refused).map_or(Ok(()), Err)
    }

    fn swap(&self, rules: Rules, previous: Arc<Active>, is_reload: bool) {
        let active = Arc::new(Active {
            meters: Meters::new(&rules, Some(&previous.meters)),
            rules,
        });
        self.active.store(active.clone());
        let Rules { version, notes, .. } = &active.rules;
        metrics::counter!("weir_reloads_total").increment(is_reload.into());
        tracing::info!(
            version = &**version,
            rules = active.rules.written().count(),
            "rules {}",
            if is_reload { "reloaded" } else { "loaded" }
        );
        self.observer.event(
            "rules_loaded",
            json!({"rules_version": version, "previous_version": is_reload.then_some(&previous.rules.version)}),
        );
        if !notes.is_empty() && *notes != previous.rules.notes {
            tracing::warn!("{}", Problems(notes.clone()));
        }
        // Freeing a large set of rules takes milliseconds, which no call should be left to spend.
        for _ in (0..300).take_while(|_| Arc::strong_count(&previous) > 1) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl<'a> Choice<'a> {
    fn is_changed(&self) -> bool {
        !self.is_refused
            && self
                .in_force
                .is_none_or(|bundle| !Arc::ptr_eq(&bundle.rule_files, &self.latest.rule_files))
    }

    fn chosen(&self) -> Option<&'a Bundle> {
        if self.is_refused {
            self.in_force
        } else {
            Some(self.latest)
        }
    }
}

fn choices(sources: &[Source]) -> Vec<Choice<'_>> {
    let of_source = sources
        .iter()
        .enumerate()
        .flat_map(|(source, Source { latest, in_force })| {
            latest.iter().flatten().map(move |latest| Choice {
                source,
                latest,
                in_force: in_force.get(&latest.name),
                is_refused: false,
            })
        });
    of_source.collect()
}

fn rule_files<'a>(choices: impl Iterator<Item = &'a Choice<'a>>) -> Vec<Arc<RuleFile>> {
    choices
        .filter_map(Choice::chosen)
        .flat_map(|bundle| bundle.rule_files.iter().cloned())
        .collect()
}

/// Refuses changed bundles until the rest compile. No rules come back if that cannot be done.
fn resolve(choices: &mut [Choice], before: &Rules) -> (Option<Rules>, Vec<Problem>) {
    let compile = |rule_files: Vec<Arc<RuleFile>>| {
        rules::compile(&rule_files).and_then(|rules| check_whole(&rule_files, before, rules))
    };
    let mut problems = Vec::new();
    for choice in choices.iter_mut().filter(|choice| {
        choice
            .latest
            .rule_files
            .iter()
            .any(|rule_file| !rule_file.problems.is_empty())
    }) {
        problems.extend(
            choice
                .latest
                .rule_files
                .iter()
                .flat_map(|rule_file| rule_file.problems.iter().cloned()),
        );
        choice.is_refused = true;
    }
    loop {
        let first = match compile(rule_files(choices.iter())) {
            Ok(rules) => return (Some(rules), problems),
            Err(found) => found,
        };
        // A clash is reported at the later of its two places, so the changes go last.
        let (changed, steady): (Vec<_>, Vec<_>) =
            choices.iter().partition(|choice| choice.is_changed());
        let found = compile(rule_files(steady.into_iter().chain(changed)))
            .err()
            .unwrap_or(first)
            .0;
        let blamed: HashSet<_> = found
            .iter()
            .map(|problem| problem.location.file.clone())
            .collect();
        problems.extend(found);
        let is_blamed = |choice: &Choice| {
            choice
                .latest
                .rule_files
                .iter()
                .any(|rule_file| blamed.contains(&rule_file.name))
        };
        let any_blamed = choices
            .iter()
            .any(|choice| choice.is_changed() && is_blamed(choice));
        let mut culprits = choices
            .iter_mut()
            .filter(|choice| choice.is_changed() && (is_blamed(choice) || !any_blamed))
            .peekable();
        if culprits.peek().is_none() {
            return (None, problems);
        }
        culprits.for_each(|choice| choice.is_refused = true);
    }
}

/// A file that was cut off after its `domain` line is valid, and would lift every limit.
fn check_whole(
    rule_files: &[Arc<RuleFile>],
    before: &Rules,
    after: Rules,
) -> Result<Rules, Problems> {
    let has_rules = |rules: &Rules, name: &str| {
        rules
            .domain(name.as_bytes())
            .is_some_and(|domain| !domain.root.nodes.is_empty())
    };
    for rule_file in rule_files {
        if let Some((line, _)) = rule_file
            .bare_domains()
            .find(|(_, name)| has_rules(before, name) && !has_rules(&after, name))
        {
            let message = "the file looks cut short: to remove all of a domain's rules, write `descriptors: []`".into();
            return Err(Problem {
                location: rule_file.location(line),
                message,
            }
            .into());
        }
    }
    Ok(after)
}
