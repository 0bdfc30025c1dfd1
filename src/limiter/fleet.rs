//! For operators: what every replica has seen, whichever is asked.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Limiter;
use super::refused::fingerprint;
use crate::counters::BackendStatus;
use crate::model::{Entry, Outcome};
use crate::overrides::{Condition, EntryHash, OverrideSummary};
use crate::telemetry::{Denied, MINUTES, Ranked, Sought};

/// The rows of each list that a replica reports, and that are shown.
const REPORTED: usize = 50;
const SHOWN: usize = 20;
const REPORTED_RULES: usize = 200;
const NAMED_DOMAINS: usize = 64;

#[derive(Serialize, Deserialize)]
pub struct Top {
    /// How many replicas these figures cover, and how many there are.
    pub answered: u32,
    pub replicas: u32,
    /// Why the others could not be asked.
    pub failure: Option<String>,
    pub most_denied: Vec<Denied>,
    /// Those that would have been denied, but for shadow mode.
    pub shadow: Vec<Denied>,
    pub most_active: Vec<Ranked>,
    pub unmatched: Vec<Ranked>,
    /// Those that name any of the entries asked about.
    pub overrides: Vec<OverrideSummary>,
    pub redis: Vec<BackendStatus>,
    #[serde(skip)]
    pub rules: BTreeMap<RuleName, RuleCounts>,
}

/// The domain, the path and the label.
type RuleName = [Arc<str>; 3];
/// Allowed, shadow and denied.
type RuleCounts = [u64; 3];

#[derive(Serialize, Deserialize)]
struct Question {
    /// Services that share only a Redis do not answer each other.
    domains: Vec<Arc<str>>,
    topic: Topic,
}

#[derive(Serialize, Deserialize)]
enum Topic {
    Everyone,
    Caller(Vec<Sought>),
    Fingerprint(Sought),
}

#[derive(Default, Serialize, Deserialize)]
struct Report {
    denials: Vec<Denied>,
    most_active: Vec<Ranked>,
    unmatched: Vec<Ranked>,
    rules: Vec<(RuleName, RuleCounts)>,
    entry: Option<Condition>,
}

impl Limiter {
    /// With entries, the last hour's denials of the descriptors that have them. Without, the last
    /// two minutes of everyone.
    pub async fn top(&self, entries: &[Entry]) -> Top {
        let sought: Vec<_> = entries.iter().map(|entry| self.sought(entry)).collect();
        let overrides = self.overrides_naming(&sought);
        let topic = if sought.is_empty() {
            Topic::Everyone
        } else {
            Topic::Caller(sought)
        };
        let (reports, failure) = self.gather(topic).await;
        let (answered, mut all, mut rules) =
            (reports.len() as u32, Report::default(), BTreeMap::new());
        for report in reports {
            all.denials.extend(report.denials);
            all.most_active.extend(report.most_active);
            all.unmatched.extend(report.unmatched);
            for (name, counts) in report.rules {
                let sums: &mut RuleCounts = rules.entry(name).or_default();
                *sums = std::array::from_fn(|kind| sums[kind] + counts[kind]);
            }
        }
        let (shadow, most_denied) = most_denied(all.denials, SHOWN)
            .into_iter()
            .partition(|denied| denied.cause.shadow);
        Top {
            answered,
            replicas: self.counters.replicas().max(answered),
            failure,
            most_denied,
            shadow,
            most_active: most_seen(all.most_active),
            unmatched: most_seen(all.unmatched),
            overrides,
            redis: self.counters.backends(),
            rules,
        }
    }

    fn overrides_naming(&self, entries: &[Sought]) -> Vec<OverrideSummary> {
        if entries.is_empty() {
            return Vec::new();
        }
        let is_sought = |condition| entries.iter().any(|sought| sought.is(condition));
        let all = self.overrides_in_force();
        let naming = all
            .iter()
            .filter(|each| each.conditions.iter().any(is_sought));
        naming.take(SHOWN).map(|each| each.summary()).collect()
    }

    /// The entry that a fingerprint stands for, if any replica still shows it.
    pub(super) async fn resolve(&self, entry: &Entry) -> Option<Condition> {
        let sought = self.sought(entry);
        let overrides = self.overrides_in_force();
        let known = overrides
            .iter()
            .flat_map(|each| &each.conditions)
            .find(|condition| sought.is(condition))
            .cloned();
        match known.or_else(|| self.find_entry(&sought)) {
            Some(known) => Some(known),
            None => self
                .gather(Topic::Fingerprint(sought))
                .await
                .0
                .into_iter()
                .find_map(|report| report.entry),
        }
    }

    fn find_entry(&self, sought: &Sought) -> Option<Condition> {
        let observer = &self.observer;
        let seen = || {
            observer
                .most_active
                .find_entry(sought)
                .or_else(|| observer.unmatched.find_entry(sought))
        };
        observer.denials.find_entry(sought).or_else(seen)
    }

    fn sought(&self, Entry { key, value }: &Entry) -> Sought {
        let rules = &self.rules.active().rules;
        let domains = rules.domains().into_iter();
        let hashes: BTreeSet<_> = domains
            .map(|domain| EntryHash::new(key, &domain.forms.of(key).apply(value)))
            .collect();
        Sought {
            key: String::from_utf8_lossy(key).into(),
            hashes: Vec::from_iter(hashes),
            fingerprint: fingerprint(value).map(|shown| shown.to_lowercase().into()),
        }
    }

    /// This replica's report is always among them.
    async fn gather(&self, topic: Topic) -> (Vec<Report>, Option<String>) {
        let domains = self
            .rules
            .active()
            .rules
            .domain_names
            .iter()
            .take(NAMED_DOMAINS)
            .cloned()
            .collect();
        let question = Question { domains, topic };
        let (mut reports, failure) = match self.counters.ask_replicas(&question).await {
            Ok(reports) => (reports, None),
            Err(error) => (Vec::new(), Some(format!("{error:#}"))),
        };
        reports.push(self.report(&question.topic));
        (reports, failure)
    }

    /// Never returns.
    pub(super) async fn keep_answering(&self) {
        let answer = |Question { domains, topic }: &Question| {
            let rules = &self.rules.active().rules;
            domains
                .iter()
                .any(|name| rules.domain(name.as_bytes()).is_some())
                .then(|| self.report(topic))
        };
        self.counters.keep_answering(answer).await;
    }

    fn report(&self, topic: &Topic) -> Report {
        let (observer, now) = (&self.observer, self.counters.now());
        match topic {
            Topic::Fingerprint(sought) => Report {
                entry: self.find_entry(sought),
                ..Report::default()
            },
            Topic::Caller(entries) => Report {
                denials: most_denied(observer.denials.of(entries, MINUTES, now), REPORTED),
                ..Report::default()
            },
            Topic::Everyone => Report {
                denials: most_denied(observer.denials.of(&[], 2, now), REPORTED),
                most_active: observer.most_active.ranking(REPORTED),
                unmatched: observer.unmatched.ranking(REPORTED),
                rules: self.busiest_rules(),
                entry: None,
            },
        }
    }

    fn busiest_rules(&self) -> Vec<(RuleName, RuleCounts)> {
        let active = self.rules.active();
        let kinds: [&[Outcome]; 3] = [&Outcome::PASSING, &[Outcome::Shadow], &Outcome::DENYING];
        let counted = active.meters.all().map(|meter| {
            (
                meter.name(),
                kinds.map(|kind| meter.counts.descriptors(kind)),
            )
        });
        let mut rules: Vec<_> = counted.filter(|(_, counts)| *counts != [0; 3]).collect();
        rules.sort_by_key(|(_, counts)| Reverse(counts.iter().sum::<u64>()));
        rules.truncate(REPORTED_RULES);
        rules
    }
}

/// Adds up those that are alike, and keeps the first `most` of each mode.
fn most_denied(mut denials: Vec<Denied>, most: usize) -> Vec<Denied> {
    // Where the caller's own descriptor was denied, the rest of the call adds nothing.
    let limit = |denied: &Denied| {
        (
            denied.label.domain.clone(),
            denied.cause.limit.clone(),
            denied.cause.shadow,
        )
    };
    let direct: BTreeSet<_> = denials
        .iter()
        .filter(|denied| !denied.cause.is_indirect)
        .map(limit)
        .collect();
    denials.retain(|denied| !denied.cause.is_indirect || !direct.contains(&limit(denied)));

    denials.sort_by(|a, b| {
        (&a.label, &a.cause, a.seconds_ago).cmp(&(&b.label, &b.cause, b.seconds_ago))
    });
    denials.dedup_by(|next, kept| {
        let is_alike = (&next.label, &next.cause) == (&kept.label, &kept.cause);
        kept.count += if is_alike { next.count } else { 0 };
        is_alike
    });
    denials.sort_by_key(|denied| Reverse(denied.count));
    let mut room = [most; 2];
    denials.retain(|denied| {
        let room = &mut room[usize::from(denied.cause.shadow)];
        std::mem::replace(room, room.saturating_sub(1)) > 0
    });
    denials
}

fn most_seen(keys: Vec<Ranked>) -> Vec<Ranked> {
    let mut sums = BTreeMap::new();
    for Ranked { count, label } in keys {
        *sums.entry(label).or_default() += count;
    }
    let mut ranking: Vec<_> = sums
        .into_iter()
        .map(|(label, count)| Ranked { count, label })
        .collect();
    ranking.sort_by_key(|ranked| Reverse(ranked.count));
    ranking.truncate(SHOWN);
    ranking
}
