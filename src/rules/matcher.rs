//! The compiled rules, and the walk from a descriptor to its rule.

use std::sync::Arc;

use foldhash::HashMap;

use super::patterns::{NetworkSet, PatternSet, network_in};
use super::{Authz, Problem, Rule, Selector};
use crate::model::{Descriptor, DescriptorDigest, Entry, FailurePolicy, Few, fingerprint};

#[derive(Debug)]
pub struct Rules {
    /// A hash of the files' contents: the same on every replica that has the same rules.
    pub version: Arc<str>,
    /// Every rule, with the stand-ins for unmatched and overridden descriptors.
    pub all: Vec<Arc<Rule>>,
    pub notes: Vec<Problem>,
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
    pub root: Level,
    pub authz: Option<Authz>,
    pub(super) unmatched: Arc<Rule>,
    pub(super) overridden: Arc<Rule>,
}

/// The choices for one entry of a descriptor.
#[derive(Debug, Default)]
pub struct Level {
    /// As written.
    pub nodes: Box<[Node]>,
    pub(super) keys: HashMap<Box<[u8]>, Values>,
    /// envoyproxy/ratelimit matches a `*` in a key against `<key>_<value>`.
    pub(super) key_globs: Option<Box<PatternSet>>,
}

/// The choices for one key, as indexes of `Level::nodes`.
#[derive(Debug, Default)]
pub(super) struct Values {
    pub exact: HashMap<Box<[u8]>, usize>,
    pub patterns: Option<Box<PatternSet>>,
    pub networks: NetworkSet,
    pub any: Option<usize>,
}

#[derive(Debug)]
pub struct Node {
    pub key: Arc<str>,
    pub selector: Selector,
    /// With `share_threshold`, what stands for every value in the counter's key.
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
    /// The node that each entry matched, for as long as they did.
    pub path: Few<&'r Node>,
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

    /// The rules that files spell out, without the stand-ins.
    pub fn written(&self) -> impl Iterator<Item = &Rule> {
        self.all
            .iter()
            .map(Arc::as_ref)
            .filter(|rule| rule.is_written())
    }

    pub fn find<'r>(&'r self, domain: Option<&'r Domain>, descriptor: &Descriptor) -> Match<'r> {
        let mut path = Few::new();
        let Some(domain) = domain else {
            return Match {
                rule: &self.unknown_domain,
                matched: false,
                path,
            };
        };
        if descriptor.limit.is_some() && !descriptor.entries.is_empty() {
            return Match {
                rule: &domain.overridden,
                matched: true,
                path,
            };
        }
        let mut level = Some(&domain.root);
        for entry in &descriptor.entries {
            let Some(node) = level.and_then(|level| level.find(entry)) else {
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
            path,
        }
    }
}

impl Level {
    /// The exact value, then the first pattern or network as written, then the bare key.
    pub fn find(&self, Entry { key, value }: &Entry) -> Option<&Node> {
        let values = self.keys.get(&key[..]);
        let exact = values.and_then(|values| values.exact.get(&value[..]).copied());
        let patterned = || {
            let pattern = values.and_then(|values| values.patterns.as_ref()?.find(value));
            let network = values.and_then(|values| values.networks.find(value));
            let key_glob = self
                .key_globs
                .as_ref()
                .and_then(|globs| globs.find(&[key, &b"_"[..], value].concat()));
            [pattern, network, key_glob].into_iter().flatten().min()
        };
        Some(&self.nodes[exact.or_else(patterned).or_else(|| values?.any)?])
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

    pub fn shares_counter(&self) -> bool {
        self.shared.is_some()
    }
}

impl Match<'_> {
    /// The rules ask for a metric series for its values.
    pub fn has_details(&self) -> bool {
        self.matched
            && (self.rule.effect.detailed_metric
                || self.path.iter().any(|node| node.value_to_metric))
    }

    pub fn digest(&self, domain: &[u8], descriptor: &Descriptor) -> DescriptorDigest {
        let mut digest = DescriptorDigest::new(domain);
        for (index, Entry { key, value }) in descriptor.entries.iter().enumerate() {
            match self.path.get(index) {
                Some(Node {
                    shared: Some(shared),
                    ..
                }) => digest.push(key, shared),
                // One address has several spellings.
                Some(Node {
                    selector: Selector::Cidr(_),
                    ..
                }) if let Some(network) = network_in(value) => {
                    digest.push(key, network.to_string().as_bytes());
                }
                _ => digest.push(key, value),
            }
        }
        digest
    }

    /// The descriptor for logs and pages. A value shows only if the rules spell it out or opt in.
    pub fn display(&self, descriptor: &Descriptor) -> String {
        const SHOWN_ENTRIES: usize = 16;
        let entries = descriptor
            .entries
            .iter()
            .take(SHOWN_ENTRIES)
            .enumerate()
            .map(|(index, entry)| {
                let is_public = self.path.get(index).is_some_and(|node| {
                    let in_metrics = node.value_to_metric || self.rule.effect.detailed_metric;
                    node.log_value || in_metrics || matches!(node.selector, Selector::Exact(_))
                });
                let value = if is_public {
                    printable(&entry.value)
                } else {
                    format!("#{}", fingerprint(&entry.value))
                };
                format!("{}={value}", printable(&entry.key))
            });
        entries.collect::<Vec<_>>().join(",")
    }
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
        format!("{shown}…#{}", fingerprint(text))
    } else {
        shown
    }
}
