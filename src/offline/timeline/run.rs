//! Runs one test, up to its first step that fails.

use std::collections::VecDeque;
use std::time::Duration;

use serde::Serialize;

use super::format::Expected;
use super::{Expectation, Step, Test};
use crate::engine::{self, Undecided};
use crate::model::{
    Algorithm, Decision, Lease, Millis, Outcome, Request, Role, Verdict, whole_seconds,
};
use crate::offline::simulator::Simulator;
use crate::problem::Location;
use crate::rules::{Commands, Explanation, Rules};

#[derive(Serialize)]
pub struct Failure {
    #[serde(flatten)]
    pub location: Location,
    pub step: usize,
    /// Which of the step's calls, from 1.
    pub call: u32,
    /// From the test's start.
    pub at: String,
    pub expected: String,
    pub got: String,
    /// The descriptor that decided, and its rule.
    pub decided_by: Explanation,
}

struct Runner<'a> {
    rules: &'a Rules,
    simulator: Simulator,
    /// One for each admitted call whose stream has not ended, if it holds anything.
    open: VecDeque<Box<Lease>>,
}

pub fn run(
    test: &Test,
    domain: &str,
    rules: &Rules,
    default_algorithm: Algorithm,
) -> Option<Failure> {
    let mut runner = Runner {
        rules,
        simulator: Simulator::new(default_algorithm, Role::Enforced),
        open: VecDeque::new(),
    };
    for (index, step) in test.steps.iter().enumerate() {
        let request = Request {
            is_marked: true,
            ..Request::new(domain.to_owned(), step.descriptors.clone())
        };
        if let Some((call, decision, (expected, got))) = runner.step(step, &request, test.start) {
            let deciding = &step.descriptors[deciding_index(&decision)];
            let commands = Commands {
                table: None,
                now: &|| runner.simulator.now(),
            };
            let (decided_by, _) = rules.explain_with(domain, deciding, commands, None);
            return Some(Failure {
                location: step.location.clone(),
                step: index + 1,
                call,
                at: in_words(runner.simulator.now() - test.start),
                expected,
                got,
                decided_by,
            });
        }
    }
    None
}

/// What was expected, and what came.
type Difference = (String, String);

impl Runner<'_> {
    fn step(
        &mut self,
        step: &Step,
        request: &Request,
        start: Millis,
    ) -> Option<(u32, Decision, Difference)> {
        self.simulator.advance_to(start + step.at);
        if let (true, Some((end, calls))) = (step.descriptors.is_empty(), step.end) {
            for lease in self.open.drain(..calls.min(self.open.len())) {
                self.simulator.end_stream(&lease, end);
            }
            return None;
        }
        let (mut allowed, mut next_beside) = (0, start + step.at);
        for call in 1..=step.times {
            let due = start + step.at + step.every * u64::from(call - 1);
            while let Some(beside) = step.beside.as_ref().filter(|_| next_beside <= due) {
                self.simulator.advance_to(next_beside);
                for descriptor in &beside.calls {
                    self.call(
                        step,
                        &Request {
                            is_marked: true,
                            ..Request::new(request.domain.clone(), vec![descriptor.clone()])
                        },
                    );
                }
                next_beside = next_beside.saturating_add(beside.every);
            }
            self.simulator.advance_to(due);
            let decision = self.call(step, request);
            allowed += u32::from(decision.denial().is_none());
            let of_last = || {
                (call == step.times).then(|| last_differs(&step.expected, &decision, allowed))?
            };
            if let Some(difference) = verdict_differs(&step.expected, &decision).or_else(of_last) {
                return Some((call, decision, difference));
            }
        }
        None
    }

    fn call(&mut self, step: &Step, request: &Request) -> Decision {
        let mut decision = self.decide(request);
        match (decision.lease.take(), step.end) {
            (Some(lease), Some((end, _))) => self.simulator.end_stream(&lease, end),
            (lease, _) => self.open.extend(lease),
        }
        decision
    }

    fn decide(&self, request: &Request) -> Decision {
        let simulator = &self.simulator;
        let commands = Commands {
            table: None,
            now: &|| simulator.now(),
        };
        match engine::plan(self.rules, commands, request, simulator.settings, || {
            simulator.new_lease()
        }) {
            Some(mut plan) => simulator.decide(&mut plan).0,
            None => engine::refuse(self.rules, Undecided::TooLarge, request.descriptors.len()),
        }
    }
}

fn verdict_differs(expected: &Expectation, decision: &Decision) -> Option<Difference> {
    let is_unmatched = decision
        .statuses
        .iter()
        .all(|status| status.outcome == Outcome::Unmatched);
    let got = match decision.denial().map(|denial| denial.verdict) {
        Some(Verdict::OverLimit) => Expected::OverLimit,
        Some(Verdict::OverShare) => Expected::OverShare,
        Some(Verdict::Blocked) => Expected::Blocked,
        Some(Verdict::TooLarge) => Expected::TooLarge,
        Some(Verdict::Unauthenticated) => Expected::Unauthenticated,
        Some(Verdict::Unavailable) => Expected::Denied,
        None if decision.refusal.is_some() => Expected::Shadow,
        None if is_unmatched => Expected::Unmatched,
        None => Expected::Allowed,
    };
    // A slip in a descriptor must not pass for a call that is allowed.
    let wanted = expected
        .verdict
        .or((is_unmatched && expected.allowed.is_some()).then_some(Expected::Allowed))?;
    let holds = match wanted {
        Expected::Denied => decision.denial().is_some(),
        Expected::Allowed => matches!(got, Expected::Allowed | Expected::Shadow),
        _ => got == wanted,
    };
    let name = |verdict| {
        serde_json::json!(verdict)
            .as_str()
            .unwrap_or_default()
            .to_owned()
    };
    (!holds).then(|| (name(wanted), name(got)))
}

fn last_differs(expected: &Expectation, decision: &Decision, allowed: u32) -> Option<Difference> {
    fn differs<T: PartialEq + ToString>(
        field: &str,
        wanted: Option<T>,
        got: Option<T>,
    ) -> Option<Difference> {
        let wanted = wanted.filter(|wanted| got.as_ref() != Some(wanted))?;
        let got = got.map_or("none".into(), |got| got.to_string());
        Some((format!("{field}: {}", wanted.to_string()), got))
    }
    let refusal = decision.refusal.as_ref();
    // As the client is told it.
    let seconds = |span: Millis| in_words(1000 * whole_seconds(span).max(1));
    let retry_after = refusal.and_then(|refusal| refusal.retry_after);
    let headline = decision.headline.as_ref();
    let rule = refusal
        .map(|refusal| &*refusal.rule)
        .or_else(|| headline?.name.as_deref());
    differs("allowed", expected.allowed, Some(allowed))
        .or_else(|| differs("rule", expected.rule.as_deref(), rule))
        .or_else(|| differs("left", expected.left, headline.map(|usage| usage.remaining)))
        .or_else(|| {
            differs(
                "retry_after",
                expected.retry_after.map(seconds),
                retry_after.map(seconds),
            )
        })
}

/// The descriptor that was denied, or else the one that the client is told of.
fn deciding_index(decision: &Decision) -> usize {
    let statuses = decision.statuses.iter().enumerate().rev();
    let gravest =
        statuses.max_by_key(|(_, status)| (status.outcome, status.usage == decision.headline));
    gravest.map_or(0, |(index, _)| index)
}

fn in_words(span: Millis) -> String {
    humantime::format_duration(Duration::from_millis(span)).to_string()
}
