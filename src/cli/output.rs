//! Tables for people, JSON for scripts.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write, stdout};
use std::process::ExitCode;
use std::time::Duration;

use comfy_table::{Table, presets};
use serde::Serialize;

use crate::model::printable;
use crate::overrides::OverrideSummary;
use crate::rules::{Explanation, LimitSummary};

pub fn print(text: impl Display) -> anyhow::Result<ExitCode> {
    printed(writeln!(stdout(), "{text}"))
}

/// A reader that stops early, such as `head`, is no error.
pub fn printed(result: io::Result<()>) -> anyhow::Result<ExitCode> {
    match result {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

#[derive(clap::Args, Clone, Copy)]
pub struct Format {
    /// Print JSON, for scripts
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Exits with 1 unless `is_good`.
    pub fn print<T: Serialize>(
        self,
        value: &T,
        in_words: impl FnOnce(&T) -> String,
        is_good: bool,
    ) -> anyhow::Result<ExitCode> {
        print(if self.json {
            serde_json::to_string_pretty(value)?
        } else {
            in_words(value)
        })?;
        Ok(if is_good {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        })
    }
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn table<R: IntoIterator<Item = String>>(rows: impl IntoIterator<Item = R>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(
        rows.into_iter()
            .map(|row| row.into_iter().collect::<Vec<_>>()),
    );
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

pub fn explanation(explanation: &Explanation) -> String {
    let Explanation {
        descriptor,
        counted_as,
        matched,
        summary,
        rule,
        limits,
        ..
    } = explanation;
    let mut facts = vec![("Descriptor", descriptor.clone())];
    facts.extend(counted_as.clone().map(|normal| ("Counted as", normal)));
    let logged_as = explanation
        .logged_as
        .as_ref()
        .filter(|shown| *shown != counted_as.as_ref().unwrap_or(descriptor));
    facts.extend(logged_as.map(|shown| ("Logged as", shown.clone())));
    facts.extend((!matched).then(|| ("No rule", summary.clone())));
    let heading = if *matched { "Rule" } else { "Nearest rule" };
    facts.extend(
        rule.as_ref()
            .map(|rule| (heading, format!("{}  ({})", rule.path, rule.location()))),
    );
    facts.extend((*matched && limits.is_empty()).then(|| ("Effect", summary.clone())));
    let facts = table(facts.into_iter().map(|(name, fact)| [name.into(), fact]));
    let sections = [
        Some(facts),
        limit_table(limits),
        overrides(&explanation.overrides),
    ];
    sections
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join("\n\n")
}

fn limit_table(limits: &[LimitSummary]) -> Option<String> {
    let columns = match limits.first()?.remaining {
        None => 4,
        Some(_) if limits.iter().all(|limit| limit.last_period.is_none()) => 7,
        Some(_) => 8,
    };
    let header = [
        "LIMIT",
        "NAME",
        "ON STORE FAILURE",
        "COUNTER",
        "USED",
        "LEFT",
        "MORE IN",
        "LAST PERIOD",
    ];
    let rows = [header.map(String::from)]
        .into_iter()
        .chain(limits.iter().map(row));
    Some(table(rows.map(|row| row.into_iter().take(columns))))
}

fn row(limit: &LimitSummary) -> [String; 8] {
    let reset = limit.reset_seconds.filter(|seconds| *seconds > 0);
    [
        limit.limit.clone(),
        or_dash(limit.name.as_ref()),
        limit.on_store_failure.clone(),
        limit.counter.clone(),
        or_dash(limit.used),
        or_dash(limit.remaining),
        or_dash(reset.map(|seconds| humantime::format_duration(Duration::from_secs(seconds)))),
        or_dash(limit.last_period),
    ]
}

/// `None` if there are none.
pub fn overrides(overrides: &[OverrideSummary]) -> Option<String> {
    let header = [
        "OVERRIDE", "DOMAIN", "LIMIT", "EFFECT", "UNTIL", "FROM", "REASON",
    ]
    .map(String::from);
    let row = |each: &OverrideSummary| {
        let OverrideSummary {
            domain,
            descriptor,
            limit,
            effect,
            until,
            reason,
            source,
        } = each;
        [
            Some(descriptor),
            Some(domain),
            limit.as_ref(),
            Some(effect),
            until.as_ref(),
            Some(source),
            reason.as_ref(),
        ]
        .map(|text| or_dash(text.map(|text| printable(text.as_bytes()))))
    };
    (!overrides.is_empty()).then(|| table([header].into_iter().chain(overrides.iter().map(row))))
}

fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
