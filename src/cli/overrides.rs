//! `weir override`, `block` and `lift`.

use std::num::{NonZeroU8, NonZeroU32};
use std::process::ExitCode;

use anyhow::Result;

use super::client::AdminOptions;
use crate::limiter::{Changed, Order};

#[derive(clap::Args)]
struct Subject {
    domain: String,
    /// Those that a descriptor must have: key=value,key=value
    entries: String,
    /// For the audit log
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    admin: AdminOptions,
}

#[derive(clap::Args)]
#[group(required = true, multiple = true)]
struct End {
    /// How long it lasts, such as 30m or 2d
    #[arg(long = "for", value_name = "DURATION")]
    duration: Option<String>,
    /// When it ends, such as 2027-02-01T09:00+01:00. With --for too, the sooner
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
}

#[derive(clap::Args)]
#[group(required = true, multiple = true)]
struct Change {
    /// In place of its requests_per_unit or max_in_flight
    #[arg(long)]
    amount: Option<u64>,
    /// For a token bucket
    #[arg(long)]
    burst: Option<u32>,
    /// For a share of a pool
    #[arg(long)]
    weight: Option<NonZeroU32>,
    /// For a fixed window, such as Europe/Berlin
    #[arg(long, value_name = "ZONE")]
    time_zone: Option<String>,
    /// For a fixed window of a month or a week
    #[arg(long, value_name = "DAY")]
    reset_day: Option<NonZeroU8>,
}

#[derive(clap::Args)]
pub struct OverrideOptions {
    /// The name of the limit
    #[arg(long, value_name = "NAME")]
    limit: String,
    #[command(flatten)]
    change: Change,
    #[command(flatten)]
    end: End,
    #[command(flatten)]
    subject: Subject,
}

#[derive(clap::Args)]
pub struct BlockOptions {
    #[command(flatten)]
    end: End,
    #[command(flatten)]
    subject: Subject,
}

#[derive(clap::Args)]
pub struct LiftOptions {
    /// Only the override of this limit
    #[arg(long, value_name = "NAME")]
    limit: Option<String>,
    /// Only the block
    #[arg(long, conflicts_with = "limit")]
    block: bool,
    #[command(flatten)]
    subject: Subject,
}

pub fn set(
    OverrideOptions {
        limit,
        change,
        end,
        subject,
    }: OverrideOptions,
) -> Result<ExitCode> {
    let Change {
        amount,
        burst,
        weight,
        time_zone,
        reset_day,
    } = change;
    subject.send(
        "override",
        Order {
            limit: Some(limit),
            amount,
            burst,
            weight,
            time_zone,
            reset_day,
            ..end.into()
        },
    )
}

pub fn block(BlockOptions { end, subject }: BlockOptions) -> Result<ExitCode> {
    subject.send("block", end.into())
}

pub fn lift(
    LiftOptions {
        limit,
        block,
        subject,
    }: LiftOptions,
) -> Result<ExitCode> {
    subject.send(
        "lift",
        Order {
            limit,
            block,
            ..Order::default()
        },
    )
}

impl From<End> for Order {
    fn from(End { duration, until }: End) -> Self {
        Self {
            duration,
            until,
            ..Self::default()
        }
    }
}

impl Subject {
    fn send(self, command: &str, order: Order) -> Result<ExitCode> {
        let order = Order {
            domain: self.domain,
            descriptor: self.entries,
            reason: self.reason,
            ..order
        };
        let changes: Vec<Changed> = self.admin.post(command, &order)?;
        let line = |Changed {
                        subject,
                        before,
                        after,
                        warning,
                    }: &Changed| {
            let warning = warning
                .as_ref()
                .map(|text| format!("\n  but  {text}"))
                .unwrap_or_default();
            let limit = subject
                .limit
                .as_ref()
                .map(|name| format!(", {name}"))
                .unwrap_or_default();
            let until = subject.until.as_ref().filter(|_| command == "override");
            let until = until
                .map(|time| format!(", until {time}"))
                .unwrap_or_default();
            format!(
                "{}{limit}\n  was  {before}\n  now  {after}{until}{warning}",
                order.descriptor
            )
        };
        let in_words = |changes: &Vec<_>| changes.iter().map(line).collect::<Vec<_>>().join("\n");
        self.admin.format.print(&changes, in_words, true)
    }
}
