//! Makes the calls of an audit log again, under other rules, and compares the verdicts.

mod head_start;
pub mod log;
mod matching;
mod overrides;
mod tally;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use serde::Serialize;

use self::log::{Call, Event, Kind, Logged};
use self::matching::{Clues, MAY_BE_HIDDEN, Matcher};
use self::overrides::OverrideFinder;
use self::tally::Tally;
use super::simulator::Simulator;
use crate::engine::{self, Part, Plan, leases};
use crate::model::{
    Action, Algorithm, Charge, Check, Count, Descriptor, Few, Lease, Millis, Reading, Request,
    Role, Secret, StreamEnd, printable,
};
use crate::problem::Location;
use crate::rules::{Domain, Rule, Rules};
use crate::telemetry::trail::Counter;

pub use self::tally::{Change, LimitReport};

const MAX_EARLY_ENDS: usize = 256;

pub struct Replay<'r> {
    rules: &'r Rules,
    simulator: Simulator,
    matcher: Matcher<'r>,
    overrides: OverrideFinder,
    tally: Tally<'r>,
    began: Option<Millis>,
    /// Kept between calls, since to make one reads the clock.
    request: Request,
    /// By the logged lease.
    open: HashMap<u64, Held>,
    /// Within a millisecond, another replica's log may have a call's end before the call.
    early_ends: VecDeque<(u64, StreamEnd)>,
    /// The rules that held something for a call whose end the log cannot have.
    endless: HashMap<usize, &'r Rule>,
    secrets: HashSet<std::sync::Arc<str>>,
    report: Report,
}

/// What a call holds of the counters, and of the callers' demand.
struct Held(Option<Box<Lease>>, Option<Lease>);

#[derive(Default, Serialize)]
pub struct Report {
    pub calls: u64,
    pub span_seconds: u64,
    pub newly_denied: Change,
    pub newly_allowed: Change,
    /// Calls whose verdict differs, though they were logged under these very rules.
    pub unexplained: u64,
    /// Calls that were decided while Redis was slow or down.
    pub without_store: u64,
    /// Calls that came far out of order, and were made late.
    pub out_of_order: u64,
    /// With several, one caller has several fingerprints.
    pub secrets: usize,
    pub limits: Vec<LimitReport>,
    /// For calls that rules now gone used to deny, or that a `reject` now refuses.
    pub other_rules: BTreeMap<String, OtherRule>,
    pub unjudged: Vec<Unjudged>,
}

#[derive(Default, Serialize)]
pub struct OtherRule {
    pub newly_denied: u64,
    pub newly_allowed: u64,
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Unjudged {
    #[serde(flatten)]
    pub location: Location,
    pub rule: String,
    pub reason: &'static str,
}

impl<'r> Replay<'r> {
    pub fn new(
        rules: &'r Rules,
        default_algorithm: Algorithm,
        strictest_role: Role,
        secret: Option<Secret>,
    ) -> Self {
        Self {
            rules,
            simulator: Simulator::new(default_algorithm, strictest_role),
            overrides: OverrideFinder::new(rules, secret.as_ref()),
            matcher: Matcher::new(rules, secret),
            tally: Tally::default(),
            began: None,
            request: Request::new("", Vec::new()),
            open: HashMap::default(),
            early_ends: VecDeque::new(),
            endless: HashMap::default(),
            secrets: HashSet::default(),
            report: Report::default(),
        }
    }

    pub fn take(&mut self, Event { at, kind }: &mut Event) {
        self.began.get_or_insert(*at);
        self.report.out_of_order += u64::from(*at + 1000 < self.simulator.now());
        self.simulator.advance_to(*at);
        match kind {
            Kind::Call(call) => self.call(call),
            Kind::End { lease, end } => match self.open.remove(lease) {
                Some(held) => self.end(held, *end),
                None => {
                    self.early_ends.truncate(MAX_EARLY_ENDS);
                    self.early_ends.push_front((*lease, *end));
                }
            },
            Kind::Reset(call) => {
                let Some(plan) = self.plan(call) else { return };
                for part in plan
                    .parts
                    .iter()
                    .filter(|part| logged_counter(part, &call.lines[0]).is_some())
                {
                    self.apply(Check::upkeep(
                        plan.checks[part.check].key,
                        part.limit,
                        Action::Reset,
                    ));
                }
            }
        }
    }

    /// Leaves the call's descriptors in `self.request`.
    fn plan(&mut self, call: &mut Call) -> Option<Plan<'r>> {
        std::mem::swap(&mut self.request.domain, &mut call.domain);
        std::mem::swap(&mut self.request.descriptors, &mut call.descriptors);
        self.request.is_marked = call.is_marked;
        self.simulator.settings.as_ratelimit = call.as_ratelimit;
        let has_same_rules = call.rules_version == self.rules.version;
        let now = self.simulator.now();
        let find = |domain: Option<&'r Domain>, index: usize| {
            let clues = Clues {
                entries: &call.lines[index].entries,
                secret: &call.secret,
                has_same_rules,
            };
            let (descriptor, line) = (&self.request.descriptors[index], &call.lines[index]);
            let mut found = self.matcher.find(domain, descriptor, &clues);
            let entries = found.entries(descriptor);
            found.overrides =
                domain.and_then(|domain| self.overrides.find(domain, entries, line, &clues, now));
            found
        };
        let simulator = &self.simulator;
        let mut plan = engine::plan_with(
            self.rules,
            &self.request,
            simulator.settings,
            || simulator.new_lease(),
            find,
        )?;
        plan.limit_hold(call.budget.map_or(Duration::MAX, Duration::from_millis));
        Some(plan)
    }

    fn apply(&mut self, check: Check) {
        self.simulator.apply(&[check]);
        self.tally.apply(&check, self.simulator.now());
    }

    fn call(&mut self, call: &mut Call) {
        self.report.calls += 1;
        if !self.secrets.contains(&call.secret) {
            self.secrets.insert(call.secret.clone());
        }
        let Some(mut plan) = self.plan(call) else {
            return;
        };
        for part in &plan.parts {
            self.meet(&plan, part, &call.lines[part.item]);
        }
        let (decision, counts) = self.simulator.decide(&mut plan);
        let demanded = self.demand(&plan, &counts);
        let was_without_store = call.lines.iter().any(|line| line.was_without_store);
        self.report.without_store += u64::from(was_without_store);
        let is_denied = decision.denial().is_some();
        if is_denied != call.was_denied {
            let total = if is_denied {
                &mut self.report.newly_denied
            } else {
                &mut self.report.newly_allowed
            };
            total.calls += 1;
            self.report.unexplained +=
                u64::from(call.rules_version == self.rules.version && !was_without_store);
        }
        self.blame(
            &plan,
            &counts,
            call,
            decision.denial().map(|denial| &*denial.rule),
        );

        let held = Held(decision.lease, demanded);
        match call.lease {
            _ if plan.lease_id.is_none() => {}
            Some(lease) => match self.early_ends.iter().find(|(ended, _)| *ended == lease) {
                Some(&(_, end)) => self.end(held, end),
                None => drop(self.open.insert(lease, held)),
            },
            None => {
                if held.0.is_some() {
                    let rules = plan.items.iter().map(|item| item.found.rule);
                    let holding = rules.filter(|rule| rule.needs_lease());
                    self.endless.extend(holding.map(|rule| (rule.id, rule)));
                }
                self.end(held, StreamEnd::default());
            }
        }
    }

    /// Counts the call for one limit, and gives the counter what it had before the log began.
    fn meet(&mut self, plan: &Plan<'r>, part: &Part<'r>, line: &Logged) {
        let (key, found) = (plan.checks[part.check].key, &plan.items[part.item].found);
        let (caller, is_new) = self.tally.count(key, found.rule, part);
        if !is_new && caller.head_start.is_none() {
            return;
        }
        let mut steps = found.path.iter().zip(&line.entries);
        let is_same_counter = steps.all(|(node, clue)| node.shares_counter() == clue.is_shared);
        let Some(logged) = logged_counter(part, line).filter(|_| is_same_counter) else {
            return;
        };
        let (began, now) = (self.began.unwrap_or(0), self.simulator.now());
        let action = match &mut caller.head_start {
            Some(known) => known.shrink(logged, began),
            None => {
                head_start::begin(&part.limit, logged, began, now).map(|(action, head_start)| {
                    caller.head_start = head_start;
                    action
                })
            }
        };
        if let Some(action) = action {
            self.apply(Check::upkeep(key, part.limit, action));
        }
    }

    /// A call counts towards the demand on each limit, unless another denies it.
    fn demand(&mut self, plan: &Plan, counts: &[Count]) -> Option<Lease> {
        let now = self.simulator.now();
        let denies =
            |(check, count): &(&Check, &Count)| check.role == Role::Enforced && !count.fits();
        let denials =
            plan.checks.iter().zip(counts).filter(denies).count() + usize::from(plan.is_blocked);
        let mut demanded = Few::new();
        for (check, count) in plan.checks.iter().zip(counts) {
            let is_charged = count.reading().is_some_and(Reading::is_charged);
            if is_charged || denials == usize::from(denies(&(check, count))) {
                self.tally.apply(check, now);
                demanded.push(check.key);
            }
        }
        plan.lease_id?;
        let charged = Count::Stored(Reading {
            charge: Charge::IfAdmitted,
            at: now,
            ..Reading::default()
        });
        let mut lease = leases::grant(plan, &vec![charged; counts.len()], &[], || now)?;
        lease
            .reservations
            .retain(|reservation| demanded.contains(&reservation.key));
        Some(lease)
    }

    fn end(&mut self, Held(counted, demanded): Held, end: StreamEnd) {
        if let Some(lease) = counted {
            self.simulator.end_stream(&lease, end);
        }
        for check in demanded
            .iter()
            .flat_map(|lease| self.simulator.endings(lease, end))
        {
            self.tally.apply(&check, self.simulator.now());
        }
    }

    /// Puts a change of verdict down to the limits that made it. A shadow limit shows what it would do.
    fn blame(&mut self, plan: &Plan, counts: &[Count], call: &Call, denying_rule: Option<&str>) {
        let (is_denied, was_denied) = (denying_rule.is_some(), call.was_denied);
        let mut is_explained = is_denied == was_denied;
        for part in &plan.parts {
            let (line, is_shadow) = (&call.lines[part.item], part.role == Role::Shadow);
            let (is_over, was_over) = (
                !counts[part.check].fits(),
                logged_counter(part, line).is_some_and(|logged| logged.over),
            );
            let newly_denied =
                is_over && !was_denied && if is_shadow { !was_over } else { is_denied };
            let newly_allowed = was_over && was_denied && !is_denied && line.denying_rule.is_some();
            if (newly_denied || newly_allowed)
                && let Some(caller) = self.tally.caller(plan.checks[part.check].key)
            {
                let changes =
                    caller.changes(|| display(&self.request.descriptors[part.item], line));
                changes.newly_denied += u64::from(newly_denied);
                changes.newly_allowed += u64::from(newly_allowed);
                is_explained |= newly_allowed || !is_shadow;
            }
        }
        let rule = denying_rule.or_else(|| {
            call.lines
                .iter()
                .find_map(|line| line.denying_rule.as_deref())
        });
        if let Some(rule) = rule.filter(|_| !is_explained) {
            let other = self
                .report
                .other_rules
                .entry(printable(rule.as_bytes()))
                .or_default();
            other.newly_denied += u64::from(is_denied);
            other.newly_allowed += u64::from(was_denied);
        }
    }

    pub fn finish(self) -> Report {
        let limits = self.tally.report();
        let callers = |change: fn(&LimitReport) -> Change| {
            let enforced = limits
                .iter()
                .filter(|limit| limit.mode != Role::Shadow.name());
            enforced.map(|limit| change(limit).callers).sum()
        };
        let mut report = self.report;
        report.newly_denied.callers = callers(|limit| limit.newly_denied);
        report.newly_allowed.callers = callers(|limit| limit.newly_allowed);
        let reason = "the log does not say how some of its calls ended, so they are taken to end at once, at what they reserved";
        let endless = self.endless.into_values().map(|rule| (rule, reason));
        let unjudged = self
            .matcher
            .unjudged()
            .into_iter()
            .chain(endless)
            .map(|(rule, reason)| Unjudged {
                location: rule.location.clone(),
                rule: rule.path.to_string(),
                reason,
            });
        let overrides = self.overrides.unjudged().map(|(location, rule)| Unjudged {
            location,
            rule,
            reason: MAY_BE_HIDDEN,
        });
        report.unjudged = unjudged.chain(overrides).collect();
        report.unjudged.sort();
        report.unjudged.dedup();
        Report {
            span_seconds: (self.simulator.now() - self.began.unwrap_or(0)) / 1000,
            secrets: self.secrets.len(),
            limits,
            ..report
        }
    }
}

/// The counter that stood in this limit's place.
fn logged_counter<'a>(part: &Part, line: &'a Logged) -> Option<&'a Counter> {
    let identity = (part.limit.algorithm.code(), part.limit.window.millis());
    line.counters
        .iter()
        .find(|logged| (logged.algorithm, logged.window_ms) == identity)
}

/// As the log shows it.
fn display(descriptor: &Descriptor, line: &Logged) -> String {
    let entries = descriptor
        .entries
        .iter()
        .zip(&line.entries)
        .map(|(entry, clue)| {
            let mark = if clue.is_hidden { "#" } else { "" };
            format!(
                "{}={mark}{}",
                printable(&entry.key),
                printable(&entry.value)
            )
        });
    entries.collect::<Vec<_>>().join(",")
}
