//! Tests of rules: timelines of calls, and what each is expected to get.

mod format;
mod run;

use std::path::PathBuf;

use self::format::Expected;
use crate::model::{Descriptor, Hits, Millis, StreamEnd, parse_time};
use crate::problem::{Location, Problems};
use crate::yaml::{Report, Tree};

pub use self::run::{Failure, run};

/// Monday, 1 January 2024, when every fixed window starts.
const USUAL_START: Millis = 1_704_067_200_000;
const MAX_TIMES: u32 = 10_000_000;
/// The year 3000, well short of the calendar's end.
const LATEST: Millis = 32_503_680_000_000;

pub struct Suite {
    /// Relative to its file.
    pub rules: Vec<PathBuf>,
    pub domain: Option<String>,
    pub location: Location,
    pub tests: Vec<Test>,
}

pub struct Test {
    pub name: String,
    pub location: Location,
    start: Millis,
    steps: Vec<Step>,
}

struct Step {
    location: Location,
    /// From the test's start.
    at: Millis,
    /// With none, it only ends streams.
    descriptors: Vec<Descriptor>,
    times: u32,
    every: Millis,
    beside: Option<Beside>,
    /// With how many of the streams that are open, oldest first.
    end: Option<(StreamEnd, usize)>,
    expected: Expectation,
}

/// Other callers, for as long as a step lasts. Nothing is expected of them.
struct Beside {
    /// Each is a call of its own.
    calls: Vec<Descriptor>,
    every: Millis,
}

#[derive(Default, PartialEq)]
struct Expectation {
    verdict: Option<Expected>,
    allowed: Option<u32>,
    left: Option<u64>,
    retry_after: Option<Millis>,
    rule: Option<String>,
}

/// One for each of the file's documents.
pub fn read(name: &str, bytes: &[u8]) -> Result<Vec<Suite>, Problems> {
    let (tree, report) = (Tree::parse(name, bytes)?, Report::new(name));
    let mut suites = Vec::new();
    for document in tree.documents() {
        if document.get("descriptors").is_some() {
            report.refuse(
                document.line(),
                "this is a rule file: give it with --rules, and a file of `tests` here",
            );
        } else if let Some(written) = report.read(document) {
            suites.push(suite(&written, &report));
        }
    }
    if report.problems.borrow().is_empty() && suites.iter().all(|suite| suite.tests.is_empty()) {
        report.refuse(0, "it has no `tests`");
    }
    match report.problems.into_inner() {
        problems if problems.is_empty() => Ok(suites),
        problems => Err(Problems::sorted(problems)),
    }
}

fn suite(written: &format::TestFile, report: &Report) -> Suite {
    Suite {
        rules: report.parse_each(&written.rules, |path| Ok(path.into())),
        domain: written.domain.value.map(String::from),
        location: report.location(written.domain.line),
        tests: written
            .tests
            .items()
            .map(|(line, written)| test(written, line, report))
            .collect(),
    }
}

fn test(written: &format::Test, line: u32, report: &Report) -> Test {
    let start = written.start.value.map_or(Some(USUAL_START), |text| {
        parse_time(text).ok().filter(|start| *start < LATEST)
    });
    let start = start.or_else(|| {
        report.none(
            written.start.line,
            "`start` must be a time such as 2027-01-31T23:59:00Z",
        )
    });
    let start = start.unwrap_or(0);
    let mut time = 0;
    let steps = written
        .steps
        .items()
        .map(|(line, written)| step(written, line, &mut time, report));
    let steps: Vec<_> = steps.collect();
    let is_read = report.problems.borrow().is_empty();
    if start.saturating_add(time) > LATEST {
        report.refuse(line, "this test runs past the year 3000");
    } else if is_read
        && steps
            .iter()
            .all(|step| step.expected == Expectation::default())
    {
        report.refuse(line, "this test expects nothing, so it cannot fail: give a step `expect`, `allowed` or `left`");
    }
    Test {
        name: written.name.value.unwrap_or("(no name)").into(),
        location: report.location(line),
        start,
        steps,
    }
}

/// `time` is that of the last call so far.
fn step(written: &format::Step, line: u32, time: &mut Millis, report: &Report) -> Step {
    let at = written.at.value.map_or(*time, |at| at.0);
    if at < *time {
        report.refuse(
            written.at.line,
            "`at` counts from the test's start, and this is before the call above",
        );
    }
    let (times, every) = (
        written.times.value.map_or(1, |times| times.0),
        written.every.value.map_or(0, |every| every.0),
    );
    if times > MAX_TIMES {
        report.refuse(
            written.times.line,
            format!("`times` must be at most {MAX_TIMES}"),
        );
    }
    *time = at.saturating_add(every.saturating_mul((times - 1).into()));
    let hits = written.cost.value.map_or(Hits::Unstated, Hits::Spend);
    let descriptors = report.parse_each(&written.call, |text| {
        Ok(Descriptor {
            hits,
            ..text.parse()?
        })
    });
    let expected = Expectation {
        verdict: written.expect.value,
        allowed: written.allowed.value,
        left: written.left.value,
        retry_after: written.retry_after.value.map(|span| span.0),
        rule: written.rule.value.map(String::from),
    };
    let blanks = [
        (written.expect.is_blank(), written.expect.line),
        (written.allowed.is_blank(), written.allowed.line),
        (written.left.is_blank(), written.left.line),
        (written.retry_after.is_blank(), written.retry_after.line),
        (written.rule.is_blank(), written.rule.line),
    ];
    if let Some((_, line)) = blanks.iter().find(|(is_blank, _)| *is_blank) {
        report.refuse(*line, "an expectation here is blank");
    }
    let has_call = written
        .call
        .value
        .as_ref()
        .is_some_and(|call| !call.0.is_empty());
    if !has_call && (!written.end.is_given() || expected != Expectation::default()) {
        report.refuse(line, "this step is missing `call`");
    }
    let end = written.end.value.as_ref().map(|end| {
        let how = StreamEnd {
            cost: end.cost.value,
            status: end.status.value.map(|status| status.min(999) as u16),
        };
        (
            how,
            end.calls.value.map_or(usize::MAX, |calls| calls.0 as usize),
        )
    });
    Step {
        location: report.location(line),
        at,
        descriptors,
        times,
        every,
        beside: written
            .beside
            .value
            .as_ref()
            .and_then(|written| beside(written, *time - at, report)),
        end,
        expected,
    }
}

fn beside(written: &format::Beside, span: Millis, report: &Report) -> Option<Beside> {
    report.need(&written.calls, "`beside`", "calls");
    let calls = report.parse_each(&written.calls, str::parse::<Descriptor>);
    let every = report.need(&written.every, "`beside`", "every")?.0;
    if every == 0 || (span / every).saturating_mul(calls.len() as u64) > MAX_TIMES.into() {
        return report.none(
            written.every.line,
            format!("`every` must be long enough for at most {MAX_TIMES} calls"),
        );
    }
    Some(Beside { calls, every })
}
