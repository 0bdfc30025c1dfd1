//! Counts for each rule. They are plain atomics, found by the rule's id, and are only turned
//! into metrics when someone asks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use indexmap::IndexMap;

use crate::model::{Outcome, Status};
use crate::rules::{Rule, Rules};

/// Rules past this many share the labels `(other)`.
const MAX_RULES: usize = 2000;
const OUTCOMES: usize = Outcome::FailedClosed as usize + 1;

type Labels = (Arc<str>, Arc<str>);

pub struct Meters {
    by_rule: Vec<Arc<RuleMeter>>,
    by_labels: IndexMap<Labels, Arc<RuleMeter>>,
}

#[derive(Default)]
pub struct RuleMeter {
    pub domain: Arc<str>,
    pub rule: Arc<str>,
    pub counts: Counts,
}

#[derive(Default)]
pub struct Counts {
    outcomes: [AtomicU64; OUTCOMES],
    cost: AtomicU64,
    near_limit: AtomicU64,
    new_counters: AtomicU64,
}

impl Meters {
    /// A rule that keeps its labels keeps its counts.
    pub fn new(rules: &Rules, previous: Option<&Self>) -> Self {
        let previous: HashMap<_, _> = previous.iter().flat_map(|meters| &meters.by_labels).collect();
        let other: Labels = ("(other)".into(), "(other)".into());
        let mut by_labels = IndexMap::<Labels, Arc<RuleMeter>>::new();
        let meter_for = |rule: &Arc<Rule>| {
            let own = (rule.domain.clone(), rule.label.clone());
            let labels = if by_labels.len() < MAX_RULES || by_labels.contains_key(&own) { own } else { other.clone() };
            let meter = by_labels.entry(labels).or_insert_with_key(|labels| match previous.get(labels) {
                Some(&kept) => kept.clone(),
                None => {
                    Arc::new(RuleMeter { domain: labels.0.clone(), rule: labels.1.clone(), counts: Counts::default() })
                }
            });
            meter.clone()
        };
        Self { by_rule: rules.all.iter().map(meter_for).collect(), by_labels }
    }

    pub fn of(&self, rule: &Rule) -> &RuleMeter {
        &self.by_rule[rule.id]
    }

    pub fn all(&self) -> impl Iterator<Item = &RuleMeter> {
        self.by_labels.values().map(Arc::as_ref)
    }
}

impl Counts {
    /// `near` is the used part of a limit from which an allowed call counts as near it.
    pub fn record(&self, status: &Status, near: f32) {
        let outcome = if status.outcome == Outcome::Unlimited { Outcome::Allowed } else { status.outcome };
        self.outcomes[outcome as usize].fetch_add(1, Relaxed);
        if status.charged == 0 {
            return;
        }
        self.cost.fetch_add(status.charged, Relaxed);
        if status.new_counters > 0 {
            self.new_counters.fetch_add(status.new_counters.into(), Relaxed);
        }
        if let Some(usage) = &status.usage
            && outcome < Outcome::Shadow
            && usage.limit.capacity().saturating_sub(usage.remaining) as f32
                > (usage.limit.capacity() as f32 * near).floor()
        {
            self.near_limit.fetch_add(1, Relaxed);
        }
    }

    pub fn outcome(&self, outcome: Outcome) -> u64 {
        self.outcomes[outcome as usize].load(Relaxed)
    }

    pub fn cost(&self) -> u64 {
        self.cost.load(Relaxed)
    }

    pub fn near_limit(&self) -> u64 {
        self.near_limit.load(Relaxed)
    }

    pub fn new_counters(&self) -> u64 {
        self.new_counters.load(Relaxed)
    }
}
