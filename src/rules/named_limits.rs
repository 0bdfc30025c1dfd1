//! A domain's limits by their names, which overrides and `count_by` go by.

use std::sync::Arc;

use foldhash::HashMap;
use indexmap::IndexMap;

use super::explain::suggest;
use super::{Level, Location, Problem};
use crate::model::Limit;
use crate::overrides::Condition;

/// A named limit, and the keys of the descriptors that reach it.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct NamedLimit {
    keys: Vec<Arc<str>>,
    pub limit: Limit,
    /// For a share of a pool.
    pub weight: Option<u32>,
    count_by: Option<Box<[Arc<str>]>>,
}

/// A domain's limits, by name. Those that are alike stand once.
#[derive(Debug, Default)]
pub struct NamedLimits(
    HashMap<Arc<str>, IndexMap<NamedLimit, Location, foldhash::fast::RandomState>>,
);

impl NamedLimits {
    pub(super) fn new(root: &Level) -> Self {
        let mut named = Self::default();
        root.walk(&mut |path, node| {
            let Some(rule) = &node.rule else { return };
            for each in rule
                .effect
                .limits
                .iter()
                .filter(|each| !each.is_whole_pool())
            {
                let Some(name) = &each.name else { continue };
                let named_limit = NamedLimit {
                    keys: path.iter().map(|node| node.key.clone()).collect(),
                    limit: each.limit,
                    weight: each.weight(),
                    count_by: each.count_by.clone(),
                };
                let alike = named.0.entry(name.clone()).or_default();
                alike
                    .entry(named_limit)
                    .or_insert_with(|| rule.location.clone());
            }
        });
        named
    }

    /// Limits of one name can share usage only if they count alike.
    pub(super) fn problems(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        for (name, all) in &self.0 {
            let Some((first, at)) = all.iter().find(|(named, _)| named.count_by.is_some()) else {
                continue;
            };
            let counting = |named: &NamedLimit| {
                let Limit {
                    algorithm,
                    window,
                    calendar,
                    eventual,
                    ..
                } = named.limit;
                (
                    algorithm.code(),
                    window,
                    calendar,
                    eventual,
                    named.count_by.clone(),
                )
            };
            for (named, location) in all {
                let mut wanted = named.count_by.iter().flatten();
                let message = match wanted.find(|key| !named.keys.contains(key)) {
                    Some(key) => format!(
                        "`count_by` has {key:?}, but this rule's descriptors have no such entry"
                    ),
                    None if counting(named) != counting(first) => format!(
                        "to share its usage, {name:?} needs the same `count_by`, algorithm, period and consistency as at {at}"
                    ),
                    None => continue,
                };
                problems.push(Problem {
                    location: location.clone(),
                    message,
                });
            }
        }
        problems
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The limits of that name that a descriptor with these entries can reach.
    pub(super) fn reached_by(
        &self,
        name: &str,
        conditions: &[Condition],
    ) -> Result<Vec<&NamedLimit>, String> {
        let Some(all) = self.0.get(name) else {
            let names = self.0.keys().map(|name| &**name).collect();
            return Err(format!(
                "no limit has the name {name:?}: {}",
                suggest(name, names)
            ));
        };
        let is_reached = |named: &&NamedLimit| {
            let has = |condition: &Condition| {
                named
                    .keys
                    .iter()
                    .any(|key| **key == *condition.key || key.contains('*'))
            };
            conditions.iter().all(has)
        };
        let limits: Vec<_> = all.keys().filter(is_reached).collect();
        match all.first() {
            Some((named, _)) if limits.is_empty() => Err(format!(
                "no descriptor with those keys reaches {name:?}, whose entries are {}",
                named.keys.join(",")
            )),
            _ => Ok(limits),
        }
    }
}
