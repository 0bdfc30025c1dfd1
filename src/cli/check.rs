use std::path::PathBuf;
use std::process::ExitCode;

use serde::Serialize;

use super::output::Format;
use super::{Offline, envoy};
use crate::model::{Algorithm, Unit};
use crate::rules::{Problem, Rules};
use crate::server::HeaderStyle;

#[derive(clap::Args)]
pub struct Options {
    /// Files, or folders of .yaml and .yml files. They are checked together, as they would be served
    #[arg(
        value_name = "PATH",
        env = "WEIR_RULES",
        default_value = "config",
        value_delimiter = ';',
        hide_env_values = true
    )]
    paths: Vec<PathBuf>,
    /// Also check that this Envoy config and the rules fit together. Repeatable
    #[arg(long, value_name = "FILE")]
    envoy: Vec<PathBuf>,
    /// The header style that Weir will be run with
    #[arg(
        long,
        env = "WEIR_HEADERS",
        value_name = "STYLE",
        default_value = "x-ratelimit"
    )]
    headers: HeaderStyle,
    #[command(flatten)]
    offline: Offline,
    #[command(flatten)]
    format: Format,
}

#[derive(Default, Serialize)]
struct Report {
    ok: bool,
    rules: usize,
    domains: usize,
    version: Option<String>,
    problems: Vec<Problem>,
    notes: Vec<Problem>,
}

pub fn run(options: Options) -> anyhow::Result<ExitCode> {
    let report = match options.offline.load(options.paths) {
        Err(problems) => Report {
            problems: problems.0,
            ..Report::default()
        },
        Ok(rules) => {
            let problems = envoy::check(&options.envoy, &rules, options.headers);
            let notes = rules
                .notes
                .iter()
                .cloned()
                .chain(long_sliding_windows(&rules))
                .collect();
            let (count, domains, version) = (
                rules.written().count(),
                rules.domains().len(),
                Some(rules.version.to_string()),
            );
            Report {
                ok: problems.is_empty(),
                rules: count,
                domains,
                version,
                problems,
                notes,
            }
        }
    };
    options.format.print(&report, in_words, report.ok)
}

/// Whoever comes from envoyproxy/ratelimit expects these to start again at midnight.
fn long_sliding_windows(rules: &Rules) -> impl Iterator<Item = Problem> {
    rules.written().filter_map(|rule| {
        let mut limits =
            rule.effect.limits.iter().filter(|written| !written.has_own_algorithm).map(|written| written.limit);
        let limit = limits
            .find(|limit| limit.algorithm == Algorithm::SlidingWindow && limit.window.millis() >= Unit::Day.millis())?;
        let message = format!(
            "{limit} is a sliding window: for a quota that starts again on the clock, set `algorithm: fixed_window`"
        );
        Some(Problem { location: rule.location.clone(), message })
    })
}

fn in_words(report: &Report) -> String {
    let notes = report
        .notes
        .iter()
        .map(|note| format!("{}: note: {}", note.location, note.message));
    let counted =
        |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let version = report.version.as_ref().filter(|_| report.ok);
    let verdict = version.map(|version| {
        format!(
            "OK: {} in {}, version {version}",
            counted(report.rules, "rule"),
            counted(report.domains, "domain")
        )
    });
    notes
        .chain(report.problems.iter().map(Problem::to_string))
        .chain(verdict)
        .collect::<Vec<_>>()
        .join("\n")
}
