//! Counts for each rule. They are plain atomics, found by the rule's id, and are only turned
//! into metrics when someone asks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use indexmap::IndexMap;

use crate::model::{Hits, MAX_COST, Outcome, Status};
use crate::rules::{Rule, Rules};

/// Rules past this many share one meter.
const MAX_RULES: usize = 2000;
const OUTCOMES: usize = Outcome::FailedClosed as usize + 1;

pub struct Meters {
    pub rules_version: Arc<str>,
    /// By domain, path and label, in the order of the rules' ids.
    own: IndexMap<[Arc<str>; 3], RuleMeter>,
    other: RuleMeter,
}

pub struct RuleMeter {
    /// `None` for the meter that is shared.
    pub rule: Option<Arc<Rule>>,
    pub counts: Arc<Counts>,
}

#[derive(Default)]
pub struct Counts {
    descriptors: [AtomicU64; OUTCOMES],
    hits: [AtomicU64; OUTCOMES],
    cost: AtomicU64,
    near_limit: AtomicU64,
    new_counters: AtomicU64,
}

impl Meters {
    /// A rule that keeps its path and name keeps its counts.
    pub fn new(rules: &Rules, previous: Option<&Self>) -> Self {
        let mut own = IndexMap::new();
        for rule in rules.all.iter().take(MAX_RULES) {
            // Paths are cut short for display, so two could be alike. Each must still take a place.
            let mut identity = [rule.domain.clone(), rule.path.clone(), rule.label.clone()];
            if own.contains_key(&identity) {
                identity[1] = rule.id.to_string().into();
            }
            let counts = previous
                .and_then(|meters| meters.own.get(&identity))
                .map(|meter| meter.counts.clone());
            own.insert(
                identity,
                RuleMeter {
                    rule: Some(rule.clone()),
                    counts: counts.unwrap_or_default(),
                },
            );
        }
        let counts = previous
            .map(|meters| meters.other.counts.clone())
            .unwrap_or_default();
        Self {
            rules_version: rules.version.clone(),
            own,
            other: RuleMeter { rule: None, counts },
        }
    }

    pub fn of(&self, rule: &Rule) -> &RuleMeter {
        self.own
            .get_index(rule.id)
            .map_or(&self.other, |(_, meter)| meter)
    }

    pub fn all(&self) -> impl Iterator<Item = &RuleMeter> {
        self.own.values().chain([&self.other])
    }
}

impl RuleMeter {
    /// The domain and the rule.
    pub fn labels(&self) -> [Arc<str>; 2] {
        self.rule.as_ref().map_or_else(
            || ["(other)".into(), "(other)".into()],
            |rule| [rule.domain.clone(), rule.label.clone()],
        )
    }

    /// The domain, the path and the rule: the same on every replica.
    pub fn name(&self) -> [Arc<str>; 3] {
        let [domain, label] = self.labels();
        let path = self.rule.as_ref().map_or(&label, |rule| &rule.path).clone();
        [domain, path, label]
    }

    /// A stand-in is not shown until it has decided something.
    pub fn is_shown(&self) -> bool {
        self.rule.as_ref().is_some_and(|rule| rule.is_written())
            || self.counts.descriptors(&Outcome::DECIDED) > 0
    }
}

impl Counts {
    /// `near` is the used part of a limit from which an allowed call counts as near it.
    pub(super) fn record(&self, status: &Status, hits: Hits, near: f32) {
        let outcome = if status.outcome == Outcome::Unlimited {
            Outcome::Allowed
        } else {
            status.outcome
        };
        self.descriptors[outcome as usize].fetch_add(1, Relaxed);
        let hits = match hits {
            Hits::Unstated => 1,
            Hits::Inherited(hits) | Hits::Spend(hits) => hits.min(MAX_COST),
            Hits::Refund(_) => 0,
        };
        self.hits[outcome as usize].fetch_add(hits, Relaxed);
        if status.new_counters > 0 {
            self.new_counters
                .fetch_add(status.new_counters.into(), Relaxed);
        }
        if status.charged == 0 {
            return;
        }
        self.cost.fetch_add(status.charged, Relaxed);
        if let Some(usage) = &status.usage
            && outcome < Outcome::Shadow
            && usage.limit.capacity().saturating_sub(usage.remaining) as f32
                > (usage.limit.capacity() as f32 * near).floor()
        {
            self.near_limit.fetch_add(1, Relaxed);
        }
    }

    pub fn descriptors(&self, outcomes: &[Outcome]) -> u64 {
        outcomes
            .iter()
            .map(|outcome| self.descriptors[*outcome as usize].load(Relaxed))
            .sum()
    }

    /// What was asked for, before any `cost`.
    pub fn hits(&self, outcomes: &[Outcome]) -> u64 {
        outcomes
            .iter()
            .map(|outcome| self.hits[*outcome as usize].load(Relaxed))
            .sum()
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
