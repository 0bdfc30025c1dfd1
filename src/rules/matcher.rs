//! The compiled rules, and the walk from a descriptor to its rule.

use std::sync::{Arc, OnceLock};

use foldhash::HashMap;

use super::named_limits::NamedLimits;
use super::patterns::TooCostly;
use super::{Authz, Forms, Level, Match, Pool, Rule, Selector};
use crate::finding::Finding;
use crate::model::{Descriptor, Entry, FailurePolicy, Few, Millis, short_hash};
use crate::overrides::{Override, Table};

#[derive(Debug)]
pub struct Rules {
    /// A hash of the files' contents: the same on every replica that has the same rules.
    pub version: Arc<str>,
    /// Every rule, with the stand-ins for unmatched and overridden descriptors.
    pub all: Vec<Arc<Rule>>,
    pub notes: Vec<Finding>,
    /// In order.
    pub domain_names: Arc<[Arc<str>]>,
    pub authz_domains: Vec<Arc<str>>,
    pub(super) domains: HashMap<Box<[u8]>, Domain>,
    pub(super) unknown_domain: Arc<Rule>,
}

#[derive(Debug)]
pub struct Domain {
    pub name: Arc<str>,
    pub on_store_failure: FailurePolicy,
    pub forms: Forms,
    pub root: Level,
    pub authz: Option<Authz>,
    pub pools: Vec<Arc<Pool>>,
    /// Those of the rule files.
    pub overrides: Option<Table>,
    /// Only overrides and `count_by` need it.
    pub(super) named: OnceLock<NamedLimits>,
    pub(super) unmatched: Arc<Rule>,
    pub(super) overridden: Arc<Rule>,
}

#[derive(Debug)]
pub struct Node {
    pub key: Arc<str>,
    pub selector: Selector,
    /// What stands for every value in the counter's key: with `share_threshold`, and for an exact
    /// value that has other spellings.
    pub(super) shared: Option<Box<[u8]>>,
    pub log_value: bool,
    pub value_to_metric: bool,
    pub rule: Option<Arc<Rule>>,
    pub children: Option<Box<Level>>,
}

/// Where overrides from commands are, and the time by which every override runs out.
#[derive(Clone, Copy)]
pub struct Commands<'a> {
    pub table: Option<&'a Table>,
    pub now: &'a dyn Fn() -> Millis,
}

impl Rules {
    pub fn domain(&self, name: &[u8]) -> Option<&Domain> {
        self.domains.get(name)
    }

    /// In the order of their names.
    pub fn domains(&self) -> Vec<&Domain> {
        let mut domains: Vec<_> = self.domains.values().collect();
        domains.sort_by_key(|domain| &domain.name);
        domains
    }

    /// In the order of their domains.
    pub fn pools(&self) -> Vec<&Arc<Pool>> {
        self.domains()
            .into_iter()
            .flat_map(|domain| &domain.pools)
            .collect()
    }

    /// Those of the files, in force or not.
    pub fn overrides(&self) -> Vec<Arc<Override>> {
        let tables = self
            .domains
            .values()
            .filter_map(|domain| domain.overrides.as_ref());
        tables.flat_map(Table::all).collect()
    }

    /// The rules that files spell out, without the stand-ins.
    pub fn written(&self) -> impl Iterator<Item = &Rule> {
        self.all
            .iter()
            .map(Arc::as_ref)
            .filter(|rule| rule.is_written())
    }

    /// As `find`, with the overrides that it meets.
    pub fn find_overridden<'r>(
        &'r self,
        domain: Option<&'r Domain>,
        descriptor: &Descriptor,
        commands: Commands,
    ) -> Match<'r> {
        let mut found = self.find(domain, descriptor);
        found.overrides =
            domain.and_then(|domain| domain.overrides_of(found.entries(descriptor), commands));
        found
    }

    pub fn find<'r>(&'r self, domain: Option<&'r Domain>, descriptor: &Descriptor) -> Match<'r> {
        self.find_by(domain, descriptor, |_, level, entry, sent| {
            level.find_sent(entry, sent)
        })
    }

    /// `choose` gets each entry's index, its level, the entry in its normal form, and the value as sent.
    pub fn find_by<'r>(
        &'r self,
        domain: Option<&'r Domain>,
        descriptor: &Descriptor,
        mut choose: impl FnMut(usize, &'r Level, &Entry, &[u8]) -> Result<Option<&'r Node>, TooCostly>,
    ) -> Match<'r> {
        let mut path = Few::new();
        let Some(domain) = domain else {
            return Match {
                rule: &self.unknown_domain,
                matched: false,
                is_too_costly: false,
                path,
                normal: None,
                overrides: None,
            };
        };
        let normal = domain.forms.apply(&descriptor.entries);
        if descriptor.limit.is_some() && !descriptor.entries.is_empty() {
            return Match {
                rule: &domain.overridden,
                matched: true,
                is_too_costly: false,
                path,
                normal,
                overrides: None,
            };
        }
        let (mut level, mut is_too_costly) = (Some(&domain.root), false);
        let entries = normal.as_deref().unwrap_or(&descriptor.entries);
        for (entry, sent) in entries.iter().zip(&descriptor.entries) {
            let found = level.map_or(Ok(None), |level| {
                choose(path.len(), level, entry, &sent.value)
            });
            let Ok(Some(node)) = found else {
                is_too_costly = found.is_err();
                break;
            };
            path.push(node);
            level = node.children.as_deref();
        }
        let rule = path
            .last()
            .and_then(|node| node.rule.as_deref())
            .filter(|_| path.len() == descriptor.entries.len());
        Match {
            rule: rule.unwrap_or(&domain.unmatched),
            matched: rule.is_some(),
            is_too_costly,
            path,
            normal,
            overrides: None,
        }
    }
}

impl Node {
    pub fn is_pattern(&self) -> bool {
        !matches!(self.selector, Selector::Any | Selector::Exact(_)) || self.key.contains('*')
    }

    /// Stands for its key and selector, which may be long.
    pub fn pattern_id(&self) -> String {
        short_hash(format!("{}{}", self.key, self.selector).as_bytes())
    }

    pub fn shares_counter(&self) -> bool {
        self.shared.is_some() && !matches!(self.selector, Selector::Exact(_))
    }
}
