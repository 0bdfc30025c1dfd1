//! `weir usage` and `weir reset`.

use std::process::ExitCode;

use anyhow::Result;

use super::client::AdminOptions;
use super::output;
use crate::rules::Explanation;
use crate::server::InspectRequest;

#[derive(clap::Args)]
pub struct Options {
    domain: String,
    /// key=value,key=value
    descriptor: String,
    #[command(flatten)]
    admin: AdminOptions,
}

#[derive(clap::Args)]
pub struct ResetOptions {
    #[command(flatten)]
    target: Options,
    /// Only the limit of this name, even if it is a quota
    #[arg(long, value_name = "NAME")]
    limit: Option<String>,
    /// Quotas of a day or longer too
    #[arg(long, conflicts_with = "limit")]
    all: bool,
}

pub fn usage(
    Options {
        domain,
        descriptor,
        admin,
    }: Options,
) -> Result<ExitCode> {
    let usage: Explanation = admin.post(
        "usage",
        &InspectRequest {
            domain,
            descriptor,
            ..InspectRequest::default()
        },
    )?;
    admin
        .format
        .print(&usage, output::explanation, usage.matched)
}

pub fn reset(ResetOptions { target, limit, all }: ResetOptions) -> Result<ExitCode> {
    let (
        Options {
            domain,
            descriptor,
            admin,
        },
        is_named,
    ) = (target, limit.is_some());
    let usage: Explanation = admin.post(
        "reset",
        &InspectRequest {
            domain,
            descriptor,
            limit,
            all,
        },
    )?;
    let in_words = |usage: &Explanation| {
        let outcomes = usage.limits.iter().map(|limit| {
            let name = limit.name.as_ref().unwrap_or(&limit.limit);
            match limit.used_before_reset {
                Some(used) => format!("\nReset {name}, where {used} were used"),
                None if limit.is_whole_pool => String::new(),
 None if is_named => format!("\nSpared {name}"),
                None => format!("\nSpared {name}, a quota of a day or longer: name it with --limit, or give --all"),
            }
        });
        format!(
            "{}\n{}",
            output::explanation(usage),
            outcomes.collect::<String>()
        )
        .trim_end()
        .into()
    };
    let has_reset = usage
        .limits
        .iter()
        .any(|limit| limit.used_before_reset.is_some());
    admin.format.print(&usage, in_words, has_reset)
}
