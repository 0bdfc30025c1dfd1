//! The compiled rules, and the walk from a descriptor to its rule.

use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use ipnet::IpNet;

use super::networks::network_in;
use super::normalize::SUBSCRIBER_PREFIX;
use super::overrides::NamedLimits;
use super::patterns::TooCostly;
use super::{Authz, Form, Forms, Level, Pool, Pooling, Rule, RuleLimit, Selector};
use crate::finding::Finding;
use crate::model::{
    CounterKey, Descriptor, DescriptorDigest, Entry, FailurePolicy, Few, Limit, Millis, Secret,
    short_hash,
};
use crate::overrides::{Applying, EntryHash, Override, Table};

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

/// How far a descriptor got.
#[derive(Debug)]
pub struct Match<'r> {
    /// A stand-in, where `matched` is false.
    pub rule: &'r Rule,
    pub matched: bool,
    /// Matching gave up, so the call must be refused.
    pub is_too_costly: bool,
    /// The node that each entry matched, for as long as they did.
    pub path: Few<&'r Node>,
    /// The entries in their normal forms, if any has one.
    normal: Option<Box<[Entry]>>,
    /// Few descriptors have any.
    pub overrides: Option<Box<Applying>>,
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
    /// As envoyproxy/ratelimit names it in stats.
    pub fn dotted_name(&self, parent: &str) -> String {
        match &self.selector {
            Selector::Exact(value) | Selector::Glob(value) => {
                format!("{parent}.{}_{value}", self.key)
            }
            other => format!("{parent}.{}{other}", self.key),
        }
    }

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

impl Match<'_> {
    /// As they are matched and counted.
    pub fn entries<'a>(&'a self, descriptor: &'a Descriptor) -> &'a [Entry] {
        self.normal.as_deref().unwrap_or(&descriptor.entries)
    }

    /// For how long an override will hold the limit of this name below its rule's amount.
    pub fn lowered_for(&self, name: &str) -> Option<Millis> {
        let overrides = self.overrides.as_ref()?;
        let written = self
            .rule
            .effect
            .limits
            .iter()
            .find(|each| each.name.as_deref() == Some(name))?;
        let strongest = overrides
            .of(name)
            .filter(|each| each.change.amount.is_some())
            .last()?;
        overrides
            .time_left(strongest)
            .filter(|_| strongest.change.amount < Some(written.limit.amount))
    }

    /// As its overrides leave it.
    pub fn limit(&self, written: &RuleLimit) -> Limit {
        match (&self.overrides, &written.name) {
            (Some(overrides), Some(name)) if written.pooling.is_none() => {
                overrides.change(name, written.limit)
            }
            _ => written.limit,
        }
    }

    /// For a share of a pool, as its overrides leave it.
    pub fn weight(&self, written: &RuleLimit) -> Option<u32> {
        let overridden = || self.overrides.as_ref()?.weight(written.name.as_ref()?);
        written
            .weight()
            .map(|weight| overridden().unwrap_or(weight))
    }

    /// `digest` is the whole descriptor's.
    pub fn counter(
        &self,
        digest: &DescriptorDigest,
        descriptor: &Descriptor,
        limit: &RuleLimit,
    ) -> CounterKey {
        if let Some(Pooling::Whole(pool)) = &limit.pooling {
            return pool.key;
        }
        let (Some(keys), Some(name)) = (&limit.count_by, &limit.name) else {
            return digest.key(&limit.limit, limit.ordinal);
        };
        let mut digest = DescriptorDigest::of_name(self.rule.domain.as_bytes(), name);
        for key in keys {
            for entry in self
                .entries(descriptor)
                .iter()
                .filter(|entry| entry.key == key.as_bytes())
            {
                digest.push(&entry.key, &entry.value);
            }
        }
        digest.key(&limit.limit, 0)
    }

    /// Whether that limit's counters, or else the rule's, are one address's, and no other caller's.
    pub fn is_per_address(
        &self,
        domain: &Domain,
        descriptor: &Descriptor,
        limit: Option<&RuleLimit>,
    ) -> bool {
        if limit.is_some_and(|limit| limit.pooling.is_some()) {
            return false;
        }
        let count_by = limit.and_then(|limit| limit.count_by.as_ref());
        let is_counted =
            |key: &[u8]| count_by.is_none_or(|keys| keys.iter().any(|each| each.as_bytes() == key));
        let is_address = |key: &[u8]| {
            (key == b"remote_address" || domain.forms.of(key) == Form::Address) && is_counted(key)
        };
        let mut steps = self.path.iter().zip(&descriptor.entries);
        steps.any(|(node, entry)| is_address(&entry.key) && !node.shares_counter())
    }

    /// The rules ask for a metric series for its values.
    pub fn has_details(&self) -> bool {
        self.matched
            && (self.rule.effect.detailed_metric
                || self.path.iter().any(|node| node.value_to_metric))
    }

    pub fn digest(&self, domain: &[u8], descriptor: &Descriptor) -> DescriptorDigest {
        let mut digest = DescriptorDigest::new(domain);
        for (index, Entry { key, value }) in self.entries(descriptor).iter().enumerate() {
            match self.path.get(index) {
                Some(Node {
                    shared: Some(shared),
                    ..
                }) => digest.push(key, shared),
                // One address has several spellings.
                Some(Node {
                    selector: Selector::Cidr(networks),
                    ..
                }) if let Some(mut network) = network_in(value) => {
                    let sent = &descriptor.entries[index].value;
                    if sent != value
                        && let Some(own) = within_subscriber(networks, sent)
                    {
                        network = own;
                    }
                    digest.push(key, network.to_string().as_bytes());
                }
                _ => digest.push(key, value),
            }
        }
        digest
    }

    /// An entry's value may be shown only if the rules spell it out or opt in.
    pub fn is_public(&self, index: usize, entry: &Entry) -> bool {
        let is_overridden = self.overrides.as_ref().is_some_and(|overrides| {
            let hash = EntryHash::new(&entry.key, &entry.value);
            let mut conditions = overrides
                .from_files
                .iter()
                .flat_map(|each| &each.conditions);
            conditions.any(|condition| condition.hash == hash)
        });
        is_overridden
            || self.path.get(index).is_some_and(|node| {
                let in_metrics = node.value_to_metric || self.rule.effect.detailed_metric;
                node.log_value || in_metrics || matches!(node.selector, Selector::Exact(_))
            })
    }

    /// The entries for logs and pages. A value that is not public shows as its fingerprint.
    pub fn shown<'a>(
        &'a self,
        descriptor: &'a Descriptor,
        secret: &'a Secret,
    ) -> impl Iterator<Item = (&'a Entry, String)> {
        const SHOWN_ENTRIES: usize = 16;
        let entries = self
            .entries(descriptor)
            .iter()
            .take(SHOWN_ENTRIES)
            .enumerate();
        entries.map(|(index, entry)| match self.is_public(index, entry) {
            true => (entry, printable(&entry.value)),
            false => (entry, format!("#{}", secret.fingerprint(&entry.value))),
        })
    }

    pub fn display(&self, descriptor: &Descriptor, secret: &Secret) -> String {
        let entries = self
            .shown(descriptor, secret)
            .map(|(entry, value)| format!("{}={value}", printable(&entry.key)));
        entries.collect::<Vec<_>>().join(",")
    }
}

/// A network that is smaller than a /64 must not share its counter with the rest of that.
fn within_subscriber(networks: &[IpNet], address: &[u8]) -> Option<IpNet> {
    let address = network_in(address)?;
    let holds =
        |network: &&IpNet| network.prefix_len() > SUBSCRIBER_PREFIX && network.contains(&address);
    networks.iter().find(holds).copied()
}

/// Short, and with nothing that a terminal would act on.
pub fn printable(text: &[u8]) -> String {
    const SHOWN_BYTES: usize = 200;
    let mut shown = String::new();
    for character in String::from_utf8_lossy(&text[..text.len().min(SHOWN_BYTES)]).chars() {
        match character {
            '"' | '\'' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    if text.len() > SHOWN_BYTES {
        format!("{shown}…#{}", short_hash(text))
    } else {
        shown
    }
}
