//! Which form of each bundle takes effect: its latest, or else its last good one.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::Bundle;
use crate::rules::{self, Problem, Problems, RuleFile, Rules};

/// Each try compiles all the rules. A bad change takes two for each halving, and changes that are left over stay refused.
const MAX_TRIES: usize = 48;

#[derive(Default)]
pub(super) struct Source {
    /// What it last delivered, if it has.
    pub latest: Option<Vec<Bundle>>,
    pub in_force: HashMap<Arc<str>, Bundle>,
    pub was_accepted: bool,
}

pub(super) struct Resolution {
    /// `None` if no choice of forms compiles.
    pub rules: Option<Rules>,
    /// For each source, the bundles that those rules are made of.
    pub in_force: Vec<HashMap<Arc<str>, Bundle>>,
    /// The sources that have a bundle whose latest form is refused.
    pub refused: HashSet<usize>,
    pub problems: Vec<Problem>,
}

/// A source's bundle as it is now, and as it is in force.
struct Choice<'a> {
    source: usize,
    /// `None` if it was deleted.
    latest: Option<&'a Bundle>,
    in_force: Option<&'a Bundle>,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Unchanged,
    Changed,
    Refused,
}

impl<'a> Choice<'a> {
    fn chosen(&self) -> Option<&'a Bundle> {
        match self.state {
            State::Refused => self.in_force,
            State::Unchanged | State::Changed => self.latest,
        }
    }
}

/// `before` is the rules in force.
pub(super) fn resolve(sources: &[Source], before: &Rules) -> Resolution {
    let mut problems = Vec::new();
    let mut choices = Vec::new();
    for (
        source,
        Source {
            latest, in_force, ..
        },
    ) in sources.iter().enumerate()
    {
        for latest in latest.iter().flatten() {
            let in_force = in_force.get(&latest.name);
            let known_problems = problems.len();
            for file in latest.rule_files.iter() {
                problems.extend_from_slice(&file.problems);
            }
            let state = match in_force {
                _ if problems.len() > known_problems => State::Refused,
                Some(bundle) if Arc::ptr_eq(&bundle.rule_files, &latest.rule_files) => {
                    State::Unchanged
                }
                _ => State::Changed,
            };
            choices.push(Choice {
                source,
                latest: Some(latest),
                in_force,
                state,
            });
        }
        let kept: HashSet<_> = latest.iter().flatten().map(|bundle| &bundle.name).collect();
        let mut deleted: Vec<_> = in_force
            .values()
            .filter(|bundle| !kept.contains(&bundle.name))
            .collect();
        deleted.sort_by_key(|bundle| &bundle.name);
        choices.extend(deleted.into_iter().map(|bundle| Choice {
            source,
            latest: None,
            in_force: Some(bundle),
            state: State::Changed,
        }));
    }
    let rules = refuse_until_the_rest_compile(&mut choices, before, &mut problems);

    let mut in_force = vec![HashMap::default(); sources.len()];
    let mut refused = HashSet::default();
    for choice in choices {
        if let Some(bundle) = choice.chosen() {
            in_force[choice.source].insert(bundle.name.clone(), bundle.clone());
        }
        if choice.state == State::Refused {
            refused.insert(choice.source);
        }
    }
    Resolution {
        rules,
        in_force,
        refused,
        problems,
    }
}

fn refuse_until_the_rest_compile(
    choices: &mut [Choice],
    before: &Rules,
    problems: &mut Vec<Problem>,
) -> Option<Rules> {
    let is_changed = |choice: &Choice| choice.state == State::Changed;
    loop {
        let first = match compile(choices.iter(), before) {
            Ok(rules) => return Some(rules),
            Err(found) => found,
        };
        // A clash is reported at the later of its two places, so the changes go last.
        let (changed, steady): (Vec<_>, Vec<_>) =
            choices.iter().partition(|choice| is_changed(choice));
        let has_changes = !changed.is_empty();
        let reordered = compile(steady.into_iter().chain(changed), before);
        let Problems(found) = reordered.err().unwrap_or(first);
        let blamed: HashSet<_> = found
            .iter()
            .map(|problem| problem.location.file.clone())
            .collect();
        problems.extend(found);
        if !has_changes {
            return None;
        }

        let is_blamed = |choice: &Choice| {
            let mut files = choice
                .latest
                .iter()
                .flat_map(|bundle| bundle.rule_files.iter());
            is_changed(choice) && files.any(|file| blamed.contains(&file.name))
        };
        if !choices.iter().any(is_blamed) {
            return admit_what_compiles(choices, before);
        }
        for choice in choices.iter_mut().filter(|choice| is_blamed(choice)) {
            choice.state = State::Refused;
        }
    }
}

/// Where a change breaks a bundle that has not changed, the problem names only that one. So the
/// changes are tried in halves.
fn admit_what_compiles(choices: &mut [Choice], before: &Rules) -> Option<Rules> {
    let changes: Vec<_> = (0..choices.len())
        .filter(|index| choices[*index].state == State::Changed)
        .collect();
    let set = |choices: &mut [Choice], group: &[usize], state| {
        for index in group {
            choices[*index].state = state;
        }
    };
    set(choices, &changes, State::Refused);
    let mut rules = compile(choices.iter(), before).ok()?;
    let mut groups = VecDeque::from_iter(halves(&changes));
    for _ in 0..MAX_TRIES {
        let Some(group) = groups.pop_front() else {
            break;
        };
        set(choices, group, State::Changed);
        if let Ok(with_group) = compile(choices.iter(), before) {
            rules = with_group;
            continue;
        }
        set(choices, group, State::Refused);
        groups.extend(halves(group));
    }
    Some(rules)
}

/// A group of one has none.
fn halves(group: &[usize]) -> impl Iterator<Item = &[usize]> {
    let halves = group.chunks(group.len().div_ceil(2).max(1));
    halves.filter(|half| half.len() < group.len())
}

fn compile<'a>(
    choices: impl Iterator<Item = &'a Choice<'a>>,
    before: &Rules,
) -> Result<Rules, Problems> {
    let mut files = Vec::new();
    for bundle in choices.filter_map(Choice::chosen) {
        files.extend_from_slice(&bundle.rule_files);
    }
    check_whole(&files, before, rules::compile(&files)?)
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
