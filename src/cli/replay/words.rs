//! The report of a replay, for people.

use std::time::Duration;

use super::Report;
use crate::cli::output::{counted, table};
use crate::offline::replay::{Change, LimitReport};

/// Of each list. `--json` has more.
const SHOWN_LIMITS: usize = 50;
const SHOWN_CALLERS: usize = 5;
const SHOWN_UNJUDGED: usize = 10;

pub(super) fn report(report: &Report) -> String {
    let replay = &report.replay;
    let span = humantime::format_duration(Duration::from_secs(replay.span_seconds));
    let mut summary = format!(
        "{} in {span}: {} newly denied, {} newly allowed",
        counted(replay.calls as usize, "call"),
        replay.newly_denied.calls,
        replay.newly_allowed.calls
    );
    if !report.ok {
        summary += "\nFAILED: that is past the threshold";
    }
    let mut limits: Vec<_> = replay.limits.iter().collect();
    limits.sort_by_key(|limit| {
        std::cmp::Reverse((limit.newly_denied.calls, limit.newly_allowed.calls))
    });
    let more = more(limits.len(), SHOWN_LIMITS, "limit");
    limits.truncate(SHOWN_LIMITS);
    let parts = [
        limits_table(&limits),
        more,
        callers_table(report, &limits),
        unjudged(report),
        notes(report),
        summary,
    ];
    parts
        .into_iter()
        .filter(|part| !part.is_empty())
        .collect::<Vec<_>>()
        .join("\n\n")
}

fn more(count: usize, shown: usize, noun: &str) -> String {
    match count.saturating_sub(shown) {
        0 => String::new(),
        more => format!("--json has {}.", counted(more, &format!("more {noun}"))),
    }
}

fn limits_table(limits: &[&LimitReport]) -> String {
    let change = |change: Change| match change.calls {
        0 => "-".into(),
        calls => format!("{calls} of {}", counted(change.callers as usize, "caller")),
    };
    let header = [
        "NAME",
        "LIMIT",
        "CALLS",
        "CALLERS",
        "NEWLY DENIED",
        "NEWLY ALLOWED",
        "PEAK USE P50/P90/P99/MAX",
        "DENIES NOBODY AT",
    ];
    let rows = limits.iter().map(|limit| {
        let peak = &limit.peak_use;
        let mode = if limit.mode == "enforced" {
            String::new()
        } else {
            format!(" ({})", limit.mode)
        };
        [
            format!("{} {}", limit.domain, limit.name),
            format!("{}{mode}", limit.limit),
            limit.calls.to_string(),
            limit.callers.to_string(),
            change(limit.newly_denied),
            change(limit.newly_allowed),
            format!("{}/{}/{}/{}", peak.p50, peak.p90, peak.p99, peak.max),
            limit
                .least_amount
                .map_or("-".into(), |amount| amount.to_string()),
        ]
    });
    table([header.map(String::from)].into_iter().chain(rows))
}

fn callers_table(report: &Report, limits: &[&LimitReport]) -> String {
    let row = |name: &str, caller: &str, denied: u64, allowed: u64| {
        [
            name.into(),
            caller.into(),
            denied.to_string(),
            allowed.to_string(),
        ]
    };
    let mut rows = Vec::new();
    for limit in limits {
        let callers = limit.changed_callers.iter().take(SHOWN_CALLERS);
        rows.extend(callers.map(|caller| {
            row(
                &limit.name,
                &caller.descriptor,
                caller.newly_denied,
                caller.newly_allowed,
            )
        }));
    }
    for (name, other) in report.replay.other_rules.iter().take(SHOWN_LIMITS) {
        rows.push(row(name, "(all)", other.newly_denied, other.newly_allowed));
    }
    if rows.is_empty() {
        return String::new();
    }
    let header = ["NAME", "MOST AFFECTED", "NEWLY DENIED", "NEWLY ALLOWED"].map(String::from);
    table([header].into_iter().chain(rows))
}

fn unjudged(report: &Report) -> String {
    let all = &report.replay.unjudged;
    let lines = all.iter().take(SHOWN_UNJUDGED).map(|rule| {
        format!(
            "{}: cannot judge `{}`: {}\n",
            rule.location, rule.rule, rule.reason
        )
    });
    (lines.collect::<String>() + &more(all.len(), SHOWN_UNJUDGED, "such rule"))
        .trim_end()
        .into()
}

fn notes(Report { lines, replay, .. }: &Report) -> String {
    let notes = [
        (
            replay.unexplained,
            "call",
            "logged under these very rules got another verdict: a replica's log or --shadow is missing, lines were dropped, or counters were lost",
        ),
        (
            replay.without_store,
            "call",
            "had been decided without Redis, and may differ for that alone",
        ),
        (
            replay.out_of_order,
            "call",
            "came out of order: give each replica's log as a file of its own",
        ),
        (lines.unreadable, "line", "could not be read"),
        (
            lines.without_calls,
            "line",
            "had been written without `--audit all`",
        ),
        (
            replay.secrets.saturating_sub(1) as u64,
            "more secret",
            "keyed the fingerprints, so one caller may count as several",
        ),
    ];
    let notes = notes.iter().filter(|(count, ..)| *count > 0);
    let notes =
        notes.map(|(count, noun, what)| format!("Note: {} {what}", counted(*count as usize, noun)));
    notes.collect::<Vec<_>>().join("\n")
}
