//! `regions`: eventual limits, with Redis as far away as another region.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};

use super::{STEADY_PACE, WeirBinary, chosen, name};
use crate::generator::{ENVOY_TIMEOUT, Generator, Pace, Traffic};
use crate::measure::{Method, Tally};
use crate::report::format::{count, optional, out_of};
use crate::report::{Row, columns, print_table, trial_cells};
use crate::servers::{Limit, Service, Store, StoreKind};
use crate::trial::{Figures, Trial};
use crate::windows::fullest_window;

const REPLICAS: u32 = 3;
const SHARED_LIMIT: Limit = Limit {
    eventual: true,
    ..Limit::new(1_000, Duration::from_secs(10))
};
/// Five times the limit, over all replicas.
const PACE_OF_EACH: Pace = Pace::per_second(
    (5 * SHARED_LIMIT.amount).div_ceil(REPLICAS * SHARED_LIMIT.window.as_secs() as u32),
);
const HOT_KEYS: u32 = 100;

#[derive(Args)]
pub struct Options {
    /// Run only these parts
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<Part>,
    /// How many of the limit's 10 s windows `accuracy` lasts
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..=1_000))]
    windows: u32,
    #[command(flatten)]
    weir: WeirBinary,
    #[command(flatten)]
    method: Method,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// 10,000 calls a second over 100,000 tenants, with Envoy's timeout
    Latency,
    /// Three replicas share 1,000 per 10 s, and are offered five times that
    Accuracy,
    /// Redis commands for each call on 100 hot keys, strict and eventual
    Commands,
}

pub fn run(options: &Options) -> Result<()> {
    for part in chosen(&options.only) {
        eprintln!("{}", name(part));
        match part {
            Part::Latency => print_table(0, &[latency(options)?]),
            Part::Accuracy => {
                print_table(
                    1,
                    &[
                        accuracy(options, Duration::from_secs(1))?,
                        accuracy(options, ENVOY_TIMEOUT)?,
                    ],
                );
            }
            Part::Commands => {
                let rows = [
                    commands(options, "Closed loop", Pace::ClosedLoop)?,
                    commands(options, "10,000/s", STEADY_PACE)?,
                ];
                print_table(2, &rows.concat());
            }
        }
    }
    Ok(())
}

fn distant_trial(
    options: &Options,
    traffic: Traffic,
    pace: Pace,
    eventual: bool,
) -> Result<Figures> {
    let limit = Limit {
        eventual,
        ..Limit::NEVER_REACHED
    };
    Trial {
        store: StoreKind::DistantRedis,
        limit,
        traffic,
        pace,
        overridden: None,
    }
    .run(options.weir.program(), &options.method)
}

fn latency(options: &Options) -> Result<Row> {
    let traffic = Traffic {
        timeout: ENVOY_TIMEOUT,
        ..Traffic::default()
    };
    let figures = distant_trial(options, traffic, STEADY_PACE, true)?;
    Ok(columns(
        trial_cells(&figures),
        &[
            "Decisions/s",
            "p50",
            "p99",
            "Errors, all runs",
            "Fallbacks",
            "Resident",
        ],
    ))
}

fn accuracy(options: &Options, timeout: Duration) -> Result<Row> {
    let store = Store::start(StoreKind::DistantRedis)?;
    let traffic = Traffic {
        keys: 1,
        timeout,
        ..Traffic::default()
    };
    let start = |_| {
        Service::start(
            options.weir.program(),
            SHARED_LIMIT,
            &traffic,
            store.url.as_deref(),
        )
    };
    let replicas = (0..REPLICAS).map(start).collect::<Result<Vec<_>>>()?;
    for replica in &replicas {
        replica.wait_for("find the other replicas", |metrics| {
            metrics.replicas == u64::from(REPLICAS)
        })?;
    }

    let duration = SHARED_LIMIT.window * options.windows;
    let load = |replica: &Service| {
        Generator::new(&replica.endpoint, &traffic)?.record(PACE_OF_EACH, duration)
    };
    let answers = thread::scope(|scope| {
        let loads: Vec<_> = replicas
            .iter()
            .map(|replica| scope.spawn(|| load(replica)))
            .collect();
        loads
            .into_iter()
            .map(|load| load.join().expect("the generator does not panic"))
            .collect::<Result<Vec<_>>>()
    })?
    .concat();

    let tally = Tally::of(&answers);
    let fallbacks = replicas
        .iter()
        .map(|replica| Ok(replica.metrics()?.fallbacks))
        .sum::<Result<_>>()?;
    let against = |admitted, ideal| {
        let excess = 100.0 * (admitted as f64 / f64::from(ideal) - 1.0);
        format!("{} ({excess:+.1} %)", out_of(admitted, ideal))
    };
    Ok(vec![
        ("Timeout", humantime::format_duration(timeout).to_string()),
        ("Calls", count(tally.calls())),
        (
            "Fullest window",
            against(
                fullest_window(&answers, SHARED_LIMIT.window),
                SHARED_LIMIT.amount,
            ),
        ),
        (
            "Admitted",
            against(tally.allowed, SHARED_LIMIT.amount * options.windows),
        ),
        ("Errors", count(tally.errors)),
        ("Fallbacks", count(fallbacks)),
    ])
}

fn commands(options: &Options, load: &str, pace: Pace) -> Result<[Row; 2]> {
    let traffic = Traffic {
        keys: HOT_KEYS,
        ..Traffic::default()
    };
    let strict = distant_trial(options, traffic.clone(), pace, false)?;
    let eventual = distant_trial(options, traffic, pace, true)?;
    Ok(
        [("strict", &strict), ("eventual", &eventual)].map(|(consistency, figures)| {
            let headings = [
                "Decisions/s",
                "Errors, all runs",
                "Redis commands/call",
                "Fallbacks",
            ];
            let both = strict
                .redis_commands_per_call
                .zip(figures.redis_commands_per_call);
            let mut row = vec![("Load", load.into()), ("Consistency", consistency.into())];
            row.extend(columns(trial_cells(figures), &headings));
            row.push((
                "Strict ÷ this",
                optional(both, |(strict, this)| format!("{:.1}×", strict / this)),
            ));
            row
        }),
    )
}
