use std::path::PathBuf;
use std::process::ExitCode;

use serde::Serialize;

use super::offline::{self, Offline};
use super::output::{Format, counted};
use crate::finding::{Finding, Id};
use crate::lint;
use crate::model::{Algorithm, Unit};
use crate::rules::{Location, Problems, Rules};
use crate::server::HeaderStyle;

#[derive(clap::Args)]
pub struct Options {
    /// Rule files, folders of them, or Kubernetes manifests. `-` is standard input. They are checked together, as they would be served
    #[arg(
        value_name = "PATH",
        env = "WEIR_RULES",
        default_value = "config",
        value_delimiter = ';',
        hide_env_values = true
    )]
    paths: Vec<PathBuf>,
    /// Also check that this Envoy config and the rules fit together. Several are read as one
    #[arg(long, value_name = "FILE")]
    envoy: Vec<PathBuf>,
    /// Accept the findings with this id. Repeatable
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    allow: Vec<Id>,
    /// Exit with 1 on a note too
    #[arg(long)]
    strict: bool,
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
    problems: Vec<Item>,
    notes: Vec<Item>,
    /// Findings that `--allow` accepted.
    allowed: usize,
}

#[derive(Serialize)]
struct Item {
    #[serde(flatten)]
    location: Location,
    message: String,
    /// What keeps a file from loading has none, and cannot be allowed.
    id: Option<Id>,
}

pub fn run(options: Options) -> anyhow::Result<ExitCode> {
    let report = check(&options).unwrap_or_else(|Problems(problems)| {
        let items = problems.into_iter().map(|problem| Item {
            location: problem.location,
            message: problem.message,
            id: None,
        });
        Report {
            problems: items.collect(),
            ..Report::default()
        }
    });
    options.format.print(&report, in_words, report.ok)
}

fn check(options: &Options) -> Result<Report, Problems> {
    let rules = options.offline.load(&options.paths)?;
    let configs = options.envoy.iter().map(|path| offline::read(path));
    let configs = configs.collect::<Result<Vec<_>, _>>()?;
    let of_envoy = lint::check(&configs, &rules, options.headers == HeaderStyle::XRatelimit)?;
    let mut report = Report {
        rules: rules.written().count(),
        domains: rules.domains().len(),
        version: Some(rules.version.to_string()),
        ..Report::default()
    };
    for finding in rules
        .notes
        .iter()
        .cloned()
        .chain(long_sliding_windows(&rules))
        .chain(of_envoy)
    {
        let Finding {
            location,
            id,
            message,
            is_certain,
        } = finding;
        let item = Item {
            location,
            message,
            id: Some(id),
        };
        if options.allow.contains(&id) {
            report.allowed += 1;
        } else if is_certain || options.strict {
            report.problems.push(item);
        } else {
            report.notes.push(item);
        }
    }
    report.ok = report.problems.is_empty();
    Ok(report)
}

/// Whoever comes from envoyproxy/ratelimit expects these to start again at midnight.
fn long_sliding_windows(rules: &Rules) -> impl Iterator<Item = Finding> {
    rules.written().filter_map(|rule| {
        let by_default = rule
            .effect
            .limits
            .iter()
            .filter(|written| !written.has_own_algorithm);
        let limit = by_default.map(|written| written.limit).find(|limit| {
            limit.algorithm == Algorithm::SlidingWindow
                && limit.window.millis() >= Unit::Day.millis()
        })?;
        let cure = "for a quota that starts again on the clock, set `algorithm: fixed_window`";
        Some(Id::SlidingQuota.note(
            rule.location.clone(),
            format!("{limit} is a sliding window: {cure}"),
        ))
    })
}

fn in_words(report: &Report) -> String {
    let line = |kind: &str, item: &Item| {
        let id = item.id.map(|id| format!(" [{id}]")).unwrap_or_default();
        format!("{}: {kind}{}{id}", item.location, item.message)
    };
    let mut lines: Vec<_> = report
        .notes
        .iter()
        .map(|note| line("note: ", note))
        .collect();
    lines.extend(report.problems.iter().map(|problem| line("", problem)));
    if let Some(version) = report.version.as_ref().filter(|_| report.ok) {
        let (rules, domains) = (
            counted(report.rules, "rule"),
            counted(report.domains, "domain"),
        );
        lines.push(format!("OK: {rules} in {domains}, version {version}"));
    }
    lines.join("\n")
}
