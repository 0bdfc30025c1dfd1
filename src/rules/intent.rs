//! Notes on rules that load, but together do less than they seem to.

use std::sync::Arc;

use foldhash::HashMap;

use super::{Level, Node, Rule, RuleLimit, Selector};
use crate::finding::{Finding, Id};
use crate::model::Role;

pub(super) fn replacing_nothing(rules: &[Arc<Rule>]) -> Vec<Finding> {
    let named = rules.iter().flat_map(|rule| {
        rule.effect
            .limits
            .iter()
            .filter_map(|limit| Some((&rule.domain, limit.name.as_ref()?)))
    });
    let named: foldhash::HashSet<_> = named.collect();
    let replacing = rules.iter().flat_map(|rule| {
        rule.effect
            .replaces
            .iter()
            .map(move |replaced| (rule, &replaced.name))
    });
    let note = |(rule, name): (&Arc<Rule>, _)| {
        let message = format!("`replaces` names {name:?}, but no limit has that name");
        Id::NoEffect.note(rule.location.clone(), message)
    };
    replacing
        .filter(|(rule, name)| !named.contains(&(&rule.domain, name)))
        .map(note)
        .collect()
}

/// A value with a rule of its own gets nothing from the bare key's. There is one note for each key.
pub(super) fn dropped_limits(level: &Level) -> Vec<Finding> {
    let bare = level
        .nodes
        .iter()
        .filter(|node| node.selector == Selector::Any);
    let bare: HashMap<_, _> = bare.map(|node| (&node.key, node)).collect();
    let mut notes: HashMap<_, (Finding, usize)> = HashMap::default();
    for node in &level.nodes {
        let (Selector::Exact(_), Some(bare)) = (&node.selector, bare.get(&node.key)) else {
            continue;
        };
        let (Some(own), Some((rule, limit))) = (first_limited(node), dropped(node, bare)) else {
            continue;
        };
        let note = || {
            Id::DroppedLimits.note(
                own.location.clone(),
                format!(
                    "`{}{}` takes the place of `{}` ({}), and so is not held to its {}",
                    node.key, node.selector, rule.path, rule.location, limit.limit
                ),
            )
        };
        notes.entry(&node.key).or_insert_with(|| (note(), 0)).1 += 1;
    }
    let with_count = |(mut note, count): (Finding, usize)| {
        if count > 1 {
            note.message += &format!(". The same goes for {} more", count - 1);
        }
        note
    };
    notes.into_values().map(with_count).collect()
}

/// A limit at or under `bare` that `own` has nothing in the place of.
fn dropped<'r>(own: &Node, bare: &'r Node) -> Option<(&'r Rule, &'r RuleLimit)> {
    let limits = own
        .rule
        .as_ref()
        .map_or(&[][..], |rule| &rule.effect.limits);
    let is_exempt = own.rule.is_some() && limits.is_empty();
    let lacks = |limit: &&RuleLimit| {
        limits
            .iter()
            .all(|own| own.limit.window != limit.limit.window)
    };
    if !is_exempt
        && limits.len() < enforced(bare).count()
        && let Some(limit) = enforced(bare).find(lacks)
    {
        return Some((bare.rule.as_deref()?, limit));
    }
    let has_key = |key: &str| {
        own.children
            .as_ref()
            .is_some_and(|level| level.has_key(key))
    };
    // A few are enough to show it, and there may be very many.
    let lacked = children(bare).take(16).filter(|child| !has_key(&child.key));
    let rule = lacked.filter_map(first_limited).next()?;
    Some((rule, rule.effect.limits.first()?))
}

fn enforced(node: &Node) -> impl Iterator<Item = &RuleLimit> {
    let limits = node.rule.iter().flat_map(|rule| &rule.effect.limits);
    limits.filter(|limit| limit.role != Role::Shadow)
}

fn children(node: &Node) -> impl Iterator<Item = &Node> {
    node.children.iter().flat_map(|level| &level.nodes)
}

/// A value with no limit at all is exempt on purpose.
fn first_limited(node: &Node) -> Option<&Rule> {
    let own = node
        .rule
        .as_deref()
        .filter(|rule| !rule.effect.limits.is_empty());
    own.or_else(|| children(node).find_map(first_limited))
}
