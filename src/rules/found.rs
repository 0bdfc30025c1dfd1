//! How far a descriptor got in the rules, and what follows from that: its counters, and how it is shown.

use ipnet::IpNet;

use super::networks::network_in;
use super::normalize::SUBSCRIBER_PREFIX;
use super::{Domain, Form, Node, Pooling, Rule, RuleLimit, Selector};
use crate::model::{
    CounterKey, Descriptor, DescriptorDigest, Entry, Few, Limit, Millis, Secret, printable,
};
use crate::overrides::{Applying, EntryHash};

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
    pub(super) normal: Option<Box<[Entry]>>,
    /// Few descriptors have any.
    pub overrides: Option<Box<Applying>>,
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
