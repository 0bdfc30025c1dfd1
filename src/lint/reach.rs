//! Descriptors that match no rule, and rules that no descriptor matches.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use super::message::Message;
use super::template::Template;
use crate::finding::{Finding, Id};
use crate::rules::{Domain, EntryShape, Rule, Rules};

/// To find the nearest rule takes a look at them all, so only the first findings name it.
const MAX_HINTS: usize = 100;

pub struct Reach<'a> {
    rules: &'a Rules,
    known: HashMap<(Message<'a>, &'a str), Rc<[&'a Rule]>>,
    /// Many routes may send the same kind of descriptor, and it may reach many rules.
    by_shape: HashMap<(Vec<EntryShape>, &'a str), Rc<[&'a Rule]>>,
    hints: usize,
    /// For each descriptor, why it matches nothing, until it does in some domain.
    unmatched: HashMap<Message<'a>, Option<Finding>>,
    reached: HashSet<usize>,
    /// A domain that the files never name may be another Envoy's.
    in_use: HashSet<&'a str>,
    /// Those that also get descriptors which cannot be seen.
    partly_seen: HashSet<&'a str>,
    authorizing: HashSet<&'a str>,
    findings: Vec<Finding>,
}

impl<'a> Reach<'a> {
    pub fn new(rules: &'a Rules) -> Self {
        Self {
            rules,
            known: HashMap::new(),
            by_shape: HashMap::new(),
            hints: 0,
            unmatched: HashMap::new(),
            reached: HashSet::new(),
            in_use: HashSet::new(),
            partly_seen: HashSet::new(),
            authorizing: HashSet::new(),
            findings: Vec::new(),
        }
    }

    pub fn follow(&mut self, template: &Template<'a>, domain: &'a Domain) -> Rc<[&'a Rule]> {
        let item = template.item;
        if let Some(rules) = self.known.get(&(item, &domain.name)) {
            return rules.clone();
        }
        self.in_use.insert(&domain.name);
        let Some(shape) = template.shape() else {
            self.give_up_on(&domain.name);
            let message = "this descriptor has an action that Weir does not know";
            self.findings
                .push(Id::Unchecked.note(item.location(), message));
            return Rc::default();
        };
        let reach = || {
            let rules = domain.reach(&shape);
            self.reached.extend(rules.iter().map(|rule| rule.id));
            rules.into()
        };
        let by_shape = self.by_shape.entry((shape.clone(), &domain.name));
        let rules = by_shape.or_insert_with(reach).clone();
        if rules.is_empty() && !item.has("limit") {
            self.hints += 1;
            let why = || match self.hints {
                ..=MAX_HINTS => self.rules.why_unreachable(&domain.name, &shape),
                _ => EntryShape::unmatched(&shape),
            };
            let finding = || Some(Id::UnmatchedDescriptor.error(item.location(), why()));
            self.unmatched.entry(item).or_insert_with(finding);
        } else {
            self.unmatched.insert(item, None);
        }
        self.known.insert((item, &domain.name), rules.clone());
        rules
    }

    /// Those that Weir builds itself, for ext_authz.
    pub fn follow_authz(&mut self, domain: &'a Domain) {
        let Some(authz) = &domain.authz else { return };
        if !self.authorizing.insert(&domain.name) {
            return;
        }
        self.in_use.insert(&domain.name);
        for shape in authz.settings.shapes() {
            let rules = domain.reach(&shape);
            self.reached.extend(rules.iter().map(|rule| rule.id));
            if rules.is_empty() {
                let why = self.rules.why_unreachable(&domain.name, &shape);
                self.findings
                    .push(Id::UnmatchedDescriptor.error(authz.settings.location.clone(), why));
            }
        }
    }

    pub fn give_up_on(&mut self, domain: &'a str) {
        self.partly_seen.insert(domain);
    }

    pub fn findings(mut self) -> Vec<Finding> {
        for rule in self.rules.written() {
            let domain = &*rule.domain;
            if self.in_use.contains(domain)
                && !self.partly_seen.contains(domain)
                && !self.reached.contains(&rule.id)
            {
                let message = format!("no descriptor that Envoy sends can match `{}`", rule.path);
                let mut finding = Id::UnreachedRule.error(rule.location.clone(), message);
                // To miss one that limits nothing does no harm.
                finding.is_certain = !rule.effect.limits.is_empty() || rule.effect.reject.is_some();
                self.findings.push(finding);
            }
        }
        self.findings.extend(self.unmatched.into_values().flatten());
        self.findings
    }
}
