//! Finds the rule for a logged descriptor, whose values may be fingerprints.

use std::ptr;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};

use super::log::Clue;
use crate::model::{Descriptor, Secret};
use crate::rules::{Domain, Level, Match, Node, Rule, Rules, Selector};

pub const MAY_BE_HIDDEN: &str = "its value is not in the log, or only as a fingerprint. To compare fingerprints, give the replicas' --secret";

pub struct Matcher<'r> {
    rules: &'r Rules,
    secret: Option<(Secret, String)>,
    levels: HashMap<*const Level, Known<'r>>,
    /// Those that the log shows to have been in the rules that it was written under.
    seen: HashSet<*const Node>,
}

/// What is worked out once for each level.
struct Known<'r> {
    level: &'r Level,
    patterns: HashMap<String, &'r Node>,
    /// By the fingerprint and the key, joined. Only with the secret.
    by_fingerprint: HashMap<Vec<u8>, &'r Node>,
    /// The keys for which fingerprints came, of values that were matched under other rules.
    blind: HashMap<Bytes, Blindness>,
}

#[derive(Default)]
struct Blindness {
    to_exact_values: bool,
    /// They were in another form, so it cannot be told which are spellings of one value.
    to_spellings: bool,
}

pub struct Clues<'a> {
    pub entries: &'a [Clue],
    pub secret: &'a str,
    pub has_same_rules: bool,
}

impl<'r> Matcher<'r> {
    pub fn new(rules: &'r Rules, secret: Option<Secret>) -> Self {
        Self {
            rules,
            secret: secret.map(|secret| (secret.clone(), secret.id())),
            levels: HashMap::default(),
            seen: HashSet::default(),
        }
    }

    pub fn find(
        &mut self,
        domain: Option<&'r Domain>,
        descriptor: &Descriptor,
        clues: &Clues,
    ) -> Match<'r> {
        self.rules
            .find_by(domain, descriptor, |index, level, entry, sent| {
                let clue = &clues.entries[index];
                let form = domain
                    .map(|domain| domain.forms.of(&entry.key))
                    .unwrap_or_default();
                if clues.has_same_rules && clue.is_hidden && clue.pattern.is_none() {
                    return Ok(level.bare(&entry.key));
                }
                let knows_pattern = clues.has_same_rules && clue.pattern.is_some();
                if !clue.is_hidden && !knows_pattern {
                    let node = level.find_sent(entry, sent)?;
                    self.seen.extend(
                        node.filter(|node| matches!(node.selector, Selector::Exact(_)))
                            .map(ptr::from_ref),
                    );
                    return Ok(node);
                }
                let secret = self.secret.as_ref();
                let known = self
                    .levels
                    .entry(level)
                    .or_insert_with(|| Known::new(level, domain, secret.map(|(secret, _)| secret)));
                let pattern = clue
                    .pattern
                    .as_deref()
                    .and_then(|id| known.patterns.get(id))
                    .copied();
                self.seen.extend(pattern.map(ptr::from_ref));
                let mut exact = None;
                if !clues.has_same_rules {
                    let can_compare =
                        clue.form == form && secret.is_some_and(|(_, id)| id == clues.secret);
                    if can_compare {
                        exact = known
                            .by_fingerprint
                            .get(&[sent, &entry.key].concat())
                            .copied();
                    }
                    let blindness = known.blind.entry(entry.key.clone()).or_default();
                    blindness.to_exact_values |= !can_compare;
                    blindness.to_spellings |= clue.form != form;
                }
                Ok(exact.or(pattern).or_else(|| level.bare(&entry.key)))
            })
    }

    /// The rules that calls in the log may match without that showing, and why.
    pub fn unjudged(&self) -> Vec<(&'r Rule, &'static str)> {
        let mut unjudged = Vec::new();
        for known in self.levels.values() {
            for node in &known.level.nodes {
                let Some(blindness) = known.blind.get(node.key.as_bytes()) else {
                    continue;
                };
                let why = if blindness.to_spellings {
                    "its key's form has changed, and fingerprints do not show which values are now one"
                } else if self.seen.contains(&ptr::from_ref(node)) {
                    continue;
                } else if node.is_pattern() {
                    "no call is logged as matching its pattern, and fingerprints cannot be tried against it"
                } else if node.selector != Selector::Any && blindness.to_exact_values {
                    MAY_BE_HIDDEN
                } else {
                    continue;
                };
                let mut add =
                    |node: &'r Node| unjudged.extend(node.rule.as_deref().map(|rule| (rule, why)));
                add(node);
                if let Some(children) = &node.children {
                    children.walk(&mut |_, below| add(below));
                }
            }
        }
        unjudged
    }
}

impl<'r> Known<'r> {
    fn new(level: &'r Level, domain: Option<&Domain>, secret: Option<&Secret>) -> Self {
        let mut known = Self {
            level,
            patterns: HashMap::default(),
            by_fingerprint: HashMap::default(),
            blind: HashMap::default(),
        };
        for node in &level.nodes {
            if node.is_pattern() {
                known.patterns.insert(node.pattern_id(), node);
            } else if let (Selector::Exact(value), Some(secret), Some(domain)) =
                (&node.selector, secret, domain)
            {
                let normal = domain.forms.of(node.key.as_bytes()).apply(value.as_bytes());
                known
                    .by_fingerprint
                    .insert((secret.fingerprint(&normal) + &node.key).into(), node);
            }
        }
        known
    }
}
