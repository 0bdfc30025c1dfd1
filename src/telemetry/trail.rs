//! What `--audit all` adds to a line, so that `weir replay` can make the call again.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::engine::Plan;
use crate::model::{
    Count, Decision, Descriptor, Few, Hits, Limit, Millis, Request, Secret, StreamEnd, printable,
};
use crate::overrides::Change;
use crate::rules::{Domain, Form, Match};

/// A value longer than this shows as it does in `descriptor`.
const LONGEST_VALUE: usize = 1024;

/// The same on each of a call's lines.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Call<'a> {
    pub id: u64,
    /// How many lines it has.
    pub lines: usize,
    /// By the store's clock.
    pub at: Millis,
    /// Stands for the one that keys the fingerprints.
    #[serde(borrow)]
    pub secret: Cow<'a, str>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub denied: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub marked: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub as_ratelimit: bool,
    /// The longest that it could be held.
    #[serde(default, skip_serializing_if = "is_default")]
    pub budget_ms: Option<Millis>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub lease: Option<u64>,
}

#[derive(Deserialize, Serialize)]
pub struct Entry<'a> {
    #[serde(borrow)]
    pub key: Cow<'a, str>,
    #[serde(borrow)]
    pub value: Cow<'a, str>,
    /// The value is a fingerprint.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hidden: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub form: Form,
    /// Stands for the glob, regex or network that it matched.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pattern: Option<String>,
    /// It is counted together with other values.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shared: bool,
}

/// One of the descriptor's counters, as the call left it.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Counter {
    pub algorithm: u8,
    pub window_ms: Millis,
    pub used: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub charged: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub over: bool,
}

/// The amount, and the window's milliseconds and months.
pub type OwnLimit = (u32, Millis, u8);

#[derive(Serialize)]
pub(super) struct Trail<'a> {
    pub call: &'a Call<'a>,
    #[serde(skip_serializing_if = "is_default")]
    cost: Hits,
    #[serde(skip_serializing_if = "is_default")]
    own_limit: Option<OwnLimit>,
    entries: Vec<Entry<'a>>,
    counters: Few<Counter>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    commands: Vec<Command>,
}

/// An override or block from a command, which no rule file tells of.
#[derive(Clone, Deserialize, Serialize)]
pub struct Command {
    pub limit: Option<Arc<str>>,
    #[serde(flatten)]
    pub change: Change,
}

/// For the event `lease_returned`.
#[derive(Deserialize, Serialize)]
pub struct Returned {
    pub lease: u64,
    pub at: Millis,
    pub cost: Option<u64>,
    pub status: Option<u16>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Counter {
    pub fn new(limit: &Limit, used: u64) -> Self {
        Self {
            algorithm: limit.algorithm.code(),
            window_ms: limit.window.millis(),
            used,
            charged: 0,
            over: false,
        }
    }
}

impl Returned {
    pub fn end(&self) -> StreamEnd {
        StreamEnd {
            cost: self.cost,
            status: self.status,
        }
    }
}

impl Call<'_> {
    pub(super) fn new(
        request: &Request,
        plan: &Plan,
        decision: &Decision,
        at: Millis,
        secret: &Secret,
    ) -> Self {
        Self {
            // JSON's numbers hold 53 bits.
            id: rand::random::<u64>() >> 11,
            lines: plan.items.iter().filter(|item| !item.returns_lease).count(),
            at,
            secret: secret.id().into(),
            denied: decision.denial().is_some(),
            marked: request.is_marked,
            as_ratelimit: plan.as_ratelimit,
            budget_ms: request.budget().map(|budget| budget.as_millis() as Millis),
            lease: decision.lease.as_ref().map(|lease| lease.id),
        }
    }
}

impl<'a> Trail<'a> {
    pub fn new(
        call: &'a Call<'a>,
        descriptor: &Descriptor,
        entries: Vec<Entry<'a>>,
        plan: &Plan,
        counts: &[Count],
        index: usize,
    ) -> Self {
        let first = plan.parts.partition_point(|part| part.item < index);
        let parts = plan.parts[first..]
            .iter()
            .take_while(|part| part.item == index);
        let counters = parts.filter_map(|part| {
            let reading = counts[part.check].reading()?;
            let limit = if part.is_share() {
                &plan.checks[part.check].limit
            } else {
                &part.limit
            };
            let used = limit.capacity().saturating_sub(reading.remaining);
            Some(Counter {
                charged: if reading.is_charged() { part.cost } else { 0 },
                over: !reading.fits(),
                ..Counter::new(&part.limit, used)
            })
        });
        let overrides = plan.items[index]
            .found
            .overrides
            .iter()
            .flat_map(|overrides| &overrides.from_commands);
        Self {
            call,
            commands: overrides
                .map(|each| Command {
                    limit: each.limit.clone(),
                    change: each.change,
                })
                .collect(),
            cost: descriptor.hits,
            own_limit: descriptor
                .limit
                .map(|(amount, window)| (amount, window.millis(), window.months())),
            entries,
            counters: counters.collect(),
        }
    }
}

pub fn entries<'a>(
    domain: Option<&Domain>,
    found: &'a Match,
    descriptor: &'a Descriptor,
    secret: &Secret,
) -> Vec<Entry<'a>> {
    let text = |bytes: &'a [u8]| match str::from_utf8(bytes) {
        Ok(text) if text.len() <= LONGEST_VALUE => Cow::from(text),
        _ => printable(bytes).into(),
    };
    let entry = |(index, entry): (usize, &'a crate::model::Entry)| {
        let (node, hidden) = (found.path.get(index), !found.is_public(index, entry));
        Entry {
            key: text(&entry.key),
            value: if hidden {
                secret.fingerprint(&entry.value).into()
            } else {
                text(&entry.value)
            },
            hidden,
            form: domain
                .map(|domain| domain.forms.of(&entry.key))
                .unwrap_or_default(),
            pattern: node
                .filter(|node| node.is_pattern())
                .map(|node| node.pattern_id()),
            shared: node.is_some_and(|node| node.shares_counter()),
        }
    };
    found
        .entries(descriptor)
        .iter()
        .enumerate()
        .map(entry)
        .collect()
}
