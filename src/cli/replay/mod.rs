mod input;
mod words;

use std::path::PathBuf;
use std::process::ExitCode;
use std::str::FromStr;

use anyhow::{Result, bail};
use serde::Serialize;

use super::offline::RulesOption;
use super::output::Format;
use crate::model::{Role, Secret};
use crate::offline::replay::log::LineCounts;
use crate::offline::replay::{self, Replay};

#[derive(clap::Args)]
pub struct Options {
    /// Written with `--audit all`. Give each replica's. `-` is standard input
    #[arg(value_name = "AUDIT_LOG", required = true)]
    logs: Vec<PathBuf>,
    #[command(flatten)]
    rules: RulesOption,
    /// The replicas' own, with which the rules' exact values can be found among fingerprints
    #[arg(long, env = "WEIR_SECRET", hide_env_values = true)]
    secret: Option<String>,
    /// As a Weir that runs with --shadow
    #[arg(long)]
    shadow: bool,
    /// Exit with 1 if more calls than this are newly denied: a number, or a share such as 0.1%
    #[arg(long, value_name = "N")]
    max_calls: Option<Threshold>,
    /// Exit with 1 if more callers than this are newly denied
    #[arg(long, value_name = "N")]
    max_callers: Option<u64>,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy)]
enum Threshold {
    Count(u64),
    Percent(f64),
}

#[derive(Serialize)]
struct Report {
    ok: bool,
    lines: LineCounts,
    #[serde(flatten)]
    replay: replay::Report,
}

impl FromStr for Threshold {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let threshold = match text.strip_suffix('%') {
            Some(share) => share
                .trim()
                .parse()
                .ok()
                .filter(|share| (0.0..=100.0).contains(share))
                .map(Self::Percent),
            None => text.parse().ok().map(Self::Count),
        };
        threshold.ok_or("write a whole number, or a share such as 0.1%")
    }
}

pub fn run(options: Options) -> Result<ExitCode> {
    let rules = options.rules.load()?;
    let secret = options
        .secret
        .as_deref()
        .map(|text| Secret::from_text(text.trim()));
    let role = if options.shadow {
        Role::Shadow
    } else {
        Role::Enforced
    };
    let mut replay = Replay::new(
        &rules,
        options.rules.offline.defaults.get().algorithm,
        role,
        secret,
    );
    let lines = input::each_event(&options.logs, |event| replay.take(event))?;
    let replay = replay.finish();
    if replay.calls == 0 && lines.without_calls > 0 {
        bail!(
            "this log lacks the calls that were allowed, or their costs: run Weir with `--audit all`"
        );
    }
    if replay.calls == 0 {
        bail!(
            "there is no call in {} lines: give the file that --audit-log wrote, uncompressed",
            lines.read
        );
    }
    let denied = replay.newly_denied;
    let has_few_calls = match options.max_calls {
        None => true,
        Some(Threshold::Count(most)) => denied.calls <= most,
        Some(Threshold::Percent(most)) => denied.calls as f64 * 100.0 <= most * replay.calls as f64,
    };
    let ok = has_few_calls
        && options
            .max_callers
            .is_none_or(|most| denied.callers <= most);
    options
        .format
        .print(&Report { ok, lines, replay }, words::report, ok)
}
