//! Says in words what the rules make of one descriptor.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    Commands, Domain, EntryShape, Level, Location, Match, Node, Pool, Rule, RuleLimit, Rules,
    Selector, nearest,
};
use crate::model::{
    Action, Check, Clock, Descriptor, Entry, Limit, Role, Secret, StatusPattern, printable,
};
use crate::overrides::OverrideSummary;

#[derive(Debug, Serialize, Deserialize)]
pub struct Explanation {
    pub domain: String,
    /// As it was given.
    pub descriptor: String,
    /// Where `normalize` makes it another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counted_as: Option<String>,
    /// As logs and pages show it. Only a running Weir knows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logged_as: Option<String>,
    pub matched: bool,
    pub summary: String,
    /// The rule that matches or, if none does, the nearest.
    pub rule: Option<RuleSummary>,
    /// As the overrides leave them.
    pub limits: Vec<LimitSummary>,
    /// Those in force for it, weakest first. Blocks are among them.
    pub overrides: Vec<OverrideSummary>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RuleSummary {
    pub path: String,
    pub file: String,
    pub line: u32,
}

impl RuleSummary {
    pub fn location(&self) -> Location {
        Location {
            file: self.file.as_str().into(),
            line: self.line,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LimitSummary {
    pub name: Option<String>,
    pub limit: String,
    pub mode: String,
    pub on_store_failure: String,
    pub counter: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_whole_pool: bool,
    #[serde(skip)]
    pub pool: Option<Arc<Pool>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<u32>,
    /// What can be spent at once.
    pub capacity: u64,
    /// Only a running Weir knows these.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub used: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remaining: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reset_seconds: Option<u64>,
    /// Only for a calendar quota.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_period: Option<u64>,
    /// Only after a reset. The limits without it were spared.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub used_before_reset: Option<u64>,
}

impl Rules {
    /// By these rules alone, as of now.
    pub fn explain(&self, domain: &str, descriptor: &Descriptor) -> Explanation {
        self.explain_with(
            domain,
            descriptor,
            Commands {
                table: None,
                now: &Clock::wall,
            },
            None,
        )
        .0
    }

    /// With a check that looks at each limit's counter.
    pub fn explain_with(
        &self,
        domain_name: &str,
        descriptor: &Descriptor,
        commands: Commands,
        secret: Option<&Secret>,
    ) -> (Explanation, Vec<Check>) {
        let domain = self.domain(domain_name.as_bytes());
        let found = self.find_overridden(domain, descriptor, commands);
        let digest = found.digest(domain_name.as_bytes(), descriptor);
        let written = &found.rule.effect.limits;
        let peek = |limit| {
            Check::upkeep(
                found.counter(&digest, descriptor, limit),
                found.limit(limit),
                Action::PEEK,
            )
        };
        let checks: Vec<_> = written.iter().map(peek).collect();
        let (summary, rule) = match domain {
            None => (self.why_no_domain(domain_name), None),
            Some(_) if found.matched => (found.rule.describe(), Some(found.rule)),
            Some(_) if found.is_too_costly => (
                "the value is too costly to match, so the call is refused".into(),
                None,
            ),
            Some(domain) => why_no_rule(domain, &found, found.entries(descriptor)),
        };
        let normal = found.entries(descriptor);
        let overrides = found.overrides.iter().flat_map(|overrides| overrides.all());
        let explanation = Explanation {
            domain: printable(domain_name.as_bytes()),
            descriptor: as_typed(&descriptor.entries),
            counted_as: (*normal != *descriptor.entries).then(|| as_typed(normal)),
            logged_as: secret.map(|secret| found.display(descriptor, secret)),
            matched: found.matched,
            summary,
            rule: rule.map(|rule| RuleSummary {
                path: rule.path.to_string(),
                file: rule.location.file.to_string(),
                line: rule.location.line,
            }),
            limits: written
                .iter()
                .zip(&checks)
                .filter_map(|(limit, check)| {
                    Some(summarise(limit, found.weight(limit), domain?, check))
                })
                .collect(),
            overrides: overrides.map(|each| each.summary()).collect(),
        };
        (explanation, checks)
    }

    /// For a shape that reaches no rule.
    pub fn why_unreachable(&self, domain: &str, shape: &[EntryShape]) -> String {
        let entry = |entry: &EntryShape| Entry {
            key: entry.key.clone().into(),
            value: entry.value.clone().unwrap_or_default().into(),
        };
        let explanation = self.explain(
            domain,
            &Descriptor {
                entries: shape.iter().map(entry).collect(),
                ..Descriptor::default()
            },
        );
        let near = explanation
            .rule
            .map(|rule| format!(": the nearest is `{}` ({})", rule.path, rule.location()));
        EntryShape::unmatched(shape) + &near.unwrap_or_default()
    }

    pub fn why_no_domain(&self, name: &str) -> String {
        let names: Vec<_> = self.domains().iter().map(|domain| &*domain.name).collect();
        format!(
            "the rules have no domain {name:?}: {}",
            suggest(name, names)
        )
    }
}

impl Rule {
    pub fn describe(&self) -> String {
        let limits: Vec<_> = self
            .effect
            .limits
            .iter()
            .filter(|each| !each.is_whole_pool())
            .map(|each| each.describe(each.limit, each.weight()))
            .collect();
        match self.effect.reject {
            Some(_) => "rejected as unauthenticated".into(),
            None if limits.is_empty() => "no limit".into(),
            None => limits.join("; "),
        }
    }
}

impl RuleLimit {
    fn describe(&self, limit: Limit, weight: Option<u32>) -> String {
        let limit = match (self.pool(), weight) {
            (Some(pool), Some(weight)) => {
                format!("a share of the pool {}, with weight {weight}", pool.name)
            }
            (Some(pool), None) => format!("the pool {}, {limit}", pool.name),
            (None, _) => limit.to_string(),
        };
        let on = |what: &str, statuses: &[StatusPattern]| {
            let statuses: Vec<_> = statuses.iter().map(StatusPattern::to_string).collect();
            (!statuses.is_empty()).then(|| format!(", {what} on {}", statuses.join(" ")))
        };
        let terms = self.settlement.as_deref();
        let extras = [
            (self.cost > 1).then(|| format!(", cost {}", self.cost)),
            self.reserve.map(|hits| format!(", reserves {hits}")),
            terms.and_then(|terms| on("refunded", &terms.refund_on)),
            terms.and_then(|terms| on("reset", &terms.reset_on)),
            self.count_by
                .as_ref()
                .map(|keys| format!(", counted by {}", keys.join(" "))),
            self.charge_always.then(|| ", charged always".into()),
            (self.role != Role::Enforced).then(|| format!(" ({})", self.role.name())),
        ];
        format!(
            "{limit}{}",
            extras.into_iter().flatten().collect::<String>()
        )
    }
}

fn summarise(
    limit: &RuleLimit,
    weight: Option<u32>,
    domain: &Domain,
    check: &Check,
) -> LimitSummary {
    let policy = limit.on_store_failure.unwrap_or(domain.on_store_failure);
    LimitSummary {
        name: limit.name.as_deref().map(String::from),
        limit: limit.describe(check.limit, weight),
        pool: limit.pool().cloned(),
        weight,
        is_whole_pool: limit.is_whole_pool(),
        mode: limit.role.name().into(),
        on_store_failure: policy.name().into(),
        counter: check.key.to_string(),
        capacity: check.limit.capacity(),
        used: None,
        remaining: None,
        reset_seconds: None,
        last_period: None,
        used_before_reset: None,
    }
}

fn as_typed(entries: &[Entry]) -> String {
    let entry = |Entry { key, value }: &Entry| {
        format!(
            "{}={}",
            printable(key),
            printable(value).replace(',', "\\,")
        )
    };
    entries.iter().map(entry).collect::<Vec<_>>().join(",")
}

fn why_no_rule<'r>(
    domain: &'r Domain,
    found: &Match<'r>,
    entries: &[Entry],
) -> (String, Option<&'r Rule>) {
    let (depth, last) = (found.path.len(), found.path.last().copied());
    let level = last.map_or(Some(&domain.root), |node| node.children.as_deref());
    let (reason, near) = match (entries.get(depth), level) {
        (Some(entry), Some(level)) => why_no_node(entry, level),
        (Some(_), None) => (
            format!("the rule ends after {depth} of {} entries", entries.len()),
            last,
        ),
        (None, level) => {
            let keys = level
                .into_iter()
                .flat_map(|level| &level.nodes)
                .map(|node| &*node.key);
            (
                format!(
                    "the descriptor ends, but the rules go on: {}",
                    suggest("", keys.collect())
                ),
                last,
            )
        }
    };
    let rest = entries.get(depth + 1..).unwrap_or_default();
    (
        format!("matching stopped at level {}: {reason}", depth + 1),
        near.and_then(|node| closest_rule(node, rest)),
    )
}

fn why_no_node<'r>(entry: &Entry, level: &'r Level) -> (String, Option<&'r Node>) {
    let (key, value) = (
        String::from_utf8_lossy(&entry.key),
        String::from_utf8_lossy(&entry.value),
    );
    let with_key: Vec<_> = level.nodes.iter().filter(|node| *node.key == key).collect();
    if with_key.is_empty() {
        let keys: Vec<_> = level.nodes.iter().map(|node| &*node.key).collect();
        let meant = nearest(&key, keys.iter().copied()).and_then(|meant| {
            let entry = Entry {
                key: meant.to_owned().into(),
                value: entry.value.clone(),
            };
            level
                .find(&entry)
                .or_else(|| level.nodes.iter().find(|node| &*node.key == meant))
        });
        return (
            format!("no rule has the key {key:?}: {}", suggest(&key, keys)),
            meant.or(level.nodes.first()),
        );
    }
    let spelling = |node: &Node| match &node.selector {
        Selector::Exact(value) | Selector::Glob(value) => value.to_string(),
        other => other.to_string(),
    };
    let values: Vec<_> = with_key.iter().map(|node| spelling(node)).collect();
    let meant = nearest(&value, values.iter().map(String::as_str));
    let near = values
        .iter()
        .position(|value| Some(value.as_str()) == meant)
        .unwrap_or(0);
    let hint = suggest(&value, values.iter().map(String::as_str).collect());
    (
        format!("no rule for {key:?} takes this value: {hint}"),
        Some(with_key[near]),
    )
}

/// Follows the remaining entries as far as they match, and then the first branch.
fn closest_rule<'r>(node: &'r Node, rest: &[Entry]) -> Option<&'r Rule> {
    let children = node.children.as_deref();
    match rest
        .split_first()
        .and_then(|(entry, rest)| Some((children?.find(entry)?, rest)))
    {
        Some((child, rest)) => closest_rule(child, rest),
        None => node
            .rule
            .as_deref()
            .or_else(|| closest_rule(children?.nodes.first()?, &[])),
    }
}

pub fn suggest(typed: &str, mut names: Vec<&str>) -> String {
    const SHOWN: usize = 8;
    if let Some(meant) = nearest(typed, names.iter().copied()) {
        return format!("did you mean {meant:?}?");
    }
    names.sort_unstable();
    names.dedup();
    let shown: Vec<_> = names
        .iter()
        .take(SHOWN)
        .map(|name| format!("{name:?}"))
        .collect();
    match names.len() {
        0 => "there are none".into(),
        count => format!(
            "expected {}{}",
            shown.join(", "),
            if count > SHOWN { ", …" } else { "" }
        ),
    }
}
