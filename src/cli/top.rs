//! `weir top`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use super::client::AdminOptions;
use super::output::{self, counted, table};
use crate::counters::BackendStatus;
use crate::limiter::Top;
use crate::model::Verdict;
use crate::server::TopRequest;
use crate::telemetry::{Denied, Label, Ranked};

#[derive(clap::Args)]
pub struct Options {
    /// Only the denials of the caller with these, in the last hour: key=value,key=value
    entries: Option<String>,
    #[command(flatten)]
    admin: AdminOptions,
}

pub fn run(Options { entries, admin }: Options) -> Result<ExitCode> {
    let is_of_caller = entries.is_some();
    let top: Top = match entries {
        Some(descriptor) => admin.post("top", &TopRequest { descriptor })?,
        None => admin.get("top")?,
    };
    let in_words = |top: &Top| {
        let mut sections: Vec<_> = top.redis.iter().filter_map(trouble).collect();
        sections.push(denials("DENIED", &top.most_denied));
        sections.extend((!top.shadow.is_empty()).then(|| denials("SHADOW", &top.shadow)));
        if !is_of_caller {
            sections.extend([
                ranking("CALLS", &top.most_active),
                ranking("UNMATCHED", &top.unmatched),
            ]);
        }
        sections.extend(output::overrides(&top.overrides));
        sections.push(format!(
            "The last {}, {}",
            if is_of_caller { "hour" } else { "two minutes" },
            coverage(top)
        ));
        sections.join("\n\n")
    };
    admin.format.print(&top, in_words, true)
}

fn coverage(top: &Top) -> String {
    let replicas = counted(top.replicas as usize, "replica");
    match &top.failure {
        Some(cause) => {
            format!("on this replica alone. The others cannot be asked through Redis: {cause}")
        }
        None if top.answered < top.replicas => format!("on only {} of {replicas}", top.answered),
        None => format!("on {replicas}"),
    }
}

fn section<const N: usize>(header: [&str; N], rows: Vec<[String; N]>) -> String {
    if rows.is_empty() {
        return format!("{}  none", header[0]);
    }
    table([header.map(String::from)].into_iter().chain(rows))
}

fn denials(heading: &str, denials: &[Denied]) -> String {
    let row = |Denied {
                   count,
                   seconds_ago,
                   label,
                   cause,
               }: &Denied| {
        let Label {
            domain,
            rule,
            descriptor,
        } = label.clone();
        let verdict = (cause.verdict != Verdict::OverLimit.name() && !cause.limit.starts_with('('))
            .then(|| format!(" ({})", cause.verdict));
        let whose = if cause.is_indirect {
            ", of another descriptor"
        } else {
            ""
        };
        let limit = format!("{}{}{whose}", cause.limit, verdict.unwrap_or_default());
        let last = format!(
            "{} ago",
            humantime::format_duration(Duration::from_secs(*seconds_ago))
        );
        [count.to_string(), domain, rule, descriptor, limit, last]
    };
    section(
        [heading, "DOMAIN", "RULE", "DESCRIPTOR", "LIMIT", "LAST"],
        denials.iter().map(row).collect(),
    )
}

fn ranking(heading: &str, ranking: &[Ranked]) -> String {
    let row = |Ranked { count, label }: &Ranked| {
        let Label {
            domain,
            rule,
            descriptor,
        } = label.clone();
        [count.to_string(), domain, rule, descriptor]
    };
    section(
        [heading, "DOMAIN", "RULE", "DESCRIPTOR"],
        ranking.iter().map(row).collect(),
    )
}

fn trouble(
    BackendStatus {
        name,
        mistake,
        failure,
        ..
    }: &BackendStatus,
) -> Option<String> {
    match (mistake, failure) {
        (Some(cause), _) => Some(format!(
            "{name} has never answered. This is a mistake in Weir's settings, and not an outage: {cause}"
        )),
        (None, cause) => Some(format!("{name} is down: {}", cause.as_ref()?)),
    }
}
