//! Tables for people, JSON for scripts.

use std::fmt::Display;
use std::io::{ErrorKind, Write, stdout};
use std::process::ExitCode;

use comfy_table::{Table, presets};
use serde::Serialize;

use crate::rules::{Explanation, LimitSummary};

/// Unlike `println!`, it takes a reader that stops early, such as `head`, in its stride.
pub fn print(text: impl Display) -> anyhow::Result<ExitCode> {
    match writeln!(stdout(), "{text}") {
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
        matched,
        summary,
        rule,
        limits,
        ..
    } = explanation;
    let mut facts = vec![("Descriptor", descriptor.clone())];
    facts.extend((!matched).then(|| ("No rule", summary.clone())));
    let heading = if *matched { "Rule" } else { "Nearest rule" };
    facts.extend(
        rule.as_ref()
            .map(|rule| (heading, format!("{}  ({})", rule.path, rule.location()))),
    );
    facts.extend((*matched && limits.is_empty()).then(|| ("Effect", summary.clone())));
    let facts = table(facts.into_iter().map(|(name, fact)| [name.into(), fact]));
    if limits.is_empty() {
        return facts;
    }
    let columns = if limits[0].remaining.is_some() { 6 } else { 4 };
    let header = [
        "LIMIT",
        "NAME",
        "ON STORE FAILURE",
        "COUNTER",
        "LEFT",
        "MORE IN",
    ]
    .map(String::from);
    let rows = [header].into_iter().chain(limits.iter().map(row));
    format!(
        "{facts}\n\n{}",
        table(rows.map(|row| row.into_iter().take(columns)))
    )
}

fn row(limit: &LimitSummary) -> [String; 6] {
    let reset = limit
        .reset_seconds
        .filter(|seconds| *seconds > 0)
        .map(std::time::Duration::from_secs);
    [
        limit.limit.clone(),
        limit.name.clone().unwrap_or_else(|| "-".into()),
        limit.on_store_failure.clone(),
        limit.counter.clone(),
        limit.remaining.unwrap_or_default().to_string(),
        reset.map_or_else(
            || "-".into(),
            |reset| humantime::format_duration(reset).to_string(),
        ),
    ]
}
