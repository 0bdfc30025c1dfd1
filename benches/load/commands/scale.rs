//! `scale`: many rules, counters and API keys. Counters are in memory, so that Redis hides nothing.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::builder::RangedI64ValueParser;
use clap::{Args, ValueEnum};

use super::{STEADY_PACE, WeirBinary, chosen, name};
use crate::generator::{Api, DOMAIN, Generator, Matching, Pace, Traffic};
use crate::measure::{Method, Pids, Tally};
use crate::report::format::{count, megabytes, milliseconds, seconds};
use crate::report::{Row, columns, print_table, trial_cells};
use crate::servers::{Limit, Service, StoreKind};
use crate::trial::Trial;

/// With so few calling, only the number of rules differs from row to row, and not that of counters.
const FEW_TENANTS: u32 = 10;
/// Long enough that no counter expires before the last is made.
const LASTING_LIMIT: Limit = Limit::new(100, Duration::from_secs(3600));
const TIME_TO_FILL: Duration = Duration::from_secs(120);
/// The old rules are freed after the new ones take effect.
const AFTER_RELOAD: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct Options {
    /// Run only these parts
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<Part>,
    /// The sizes for `rules`
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "10,100000,1000000", value_parser = size())]
    rules: Vec<u32>,
    /// The number of rules for `reload`
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = size())]
    reloaded_rules: u32,
    /// The size for `counters`
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = size())]
    counters: u32,
    /// The sizes for `api-keys`
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "10,100000", value_parser = size())]
    api_keys: Vec<u32>,
    #[command(flatten)]
    weir: WeirBinary,
    #[command(flatten)]
    method: Method,
}

fn size() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..)
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// A rule for each tenant: start-up, memory, speed and the tools
    Rules,
    /// New rules, under 10,000 calls a second
    Reload,
    /// The memory that live counters take
    Counters,
    /// The speed of ext_authz
    ApiKeys,
}

pub fn run(options: &Options) -> Result<()> {
    for part in chosen(&options.only) {
        eprintln!("{}", name(part));
        let rows: Result<Vec<_>> = match part {
            Part::Rules => options
                .rules
                .iter()
                .map(|&size| rules(options, size))
                .collect(),
            Part::Reload => reload(options, options.reloaded_rules).map(|row| vec![row]),
            Part::Counters => counters(options, options.counters).map(|row| vec![row]),
            Part::ApiKeys => options
                .api_keys
                .iter()
                .map(|&size| api_keys(options, size))
                .collect(),
        };
        print_table(0, &rows?);
    }
    Ok(())
}

fn start_with_tenants(options: &Options, tenants: u32) -> Result<(Service, Traffic)> {
    let traffic = Traffic {
        keys: tenants,
        matching: Matching::Value,
        ..Traffic::default()
    };
    Ok((
        Service::start(options.weir.program(), Limit::NEVER_REACHED, &traffic, None)?,
        traffic,
    ))
}

fn rules(options: &Options, tenants: u32) -> Result<Row> {
    let (weir, traffic) = start_with_tenants(options, tenants)?;
    // Before any call, so that counters are not charged to the rules.
    let (peak, resident) = (
        weir.process.peak_resident_bytes()?,
        weir.process.resident_bytes()?,
    );

    let calls_from = |keys| {
        let mut generator = Generator::new(
            &weir.endpoint,
            &Traffic {
                keys,
                ..traffic.clone()
            },
        )?;
        options
            .method
            .warm_median(&mut generator, Pace::ClosedLoop, &Pids::default())
    };
    let (few, all) = (calls_from(tenants.min(FEW_TENANTS))?, calls_from(tenants)?);
    let scrape = time(|| weir.metrics_page())?;
    weir.ensure_calls_were_counted()?;

    let tool = |args: &[&str]| {
        time(|| {
            succeed(
                Command::new(&options.weir.weir)
                    .args(args)
                    .env("WEIR_RULES", &weir.rules_file),
            )
        })
    };
    let last_tenant = format!("user={}", traffic.user(tenants - 1));
    Ok(vec![
        ("Rules", count(tenants.into())),
        ("Ready after", seconds(weir.time_to_ready)),
        ("Peak", megabytes(peak)),
        ("Resident", megabytes(resident)),
        ("Decisions/s, ten call", count(few.run.rate as u64)),
        ("Decisions/s, all call", count(all.run.rate as u64)),
        ("Errors", count(few.errors + all.errors)),
        ("check", seconds(tool(&["check"])?)),
        (
            "explain",
            seconds(tool(&["explain", DOMAIN, &last_tenant])?),
        ),
        ("Scrape", milliseconds(scrape)),
    ])
}

/// Reloads twice: first to time it, and then without the scrapes, which would add to the latency.
fn reload(options: &Options, tenants: u32) -> Result<Row> {
    let (weir, traffic) = start_with_tenants(options, tenants)?;
    let mut generator = Generator::new(&weir.endpoint, &traffic)?;
    let calm = options
        .method
        .warm_median(&mut generator, STEADY_PACE, &Pids::default())?;

    weir.revise_rules(1)?;
    let took = thread::scope(|scope| {
        let watch =
            scope.spawn(|| time(|| weir.wait_for("reload", |metrics| metrics.reloads == 1)));
        while !watch.is_finished() {
            generator.run(STEADY_PACE, AFTER_RELOAD, |_| {})?;
        }
        watch.join().expect("scraping does not panic")
    })?;

    weir.revise_rules(2)?;
    let across = Tally::of(&generator.record(STEADY_PACE, took + AFTER_RELOAD)?);
    ensure!(
        weir.metrics()?.reloads == 2,
        "the second reload outlasted the load: is the machine busy?"
    );
    weir.ensure_calls_were_counted()?;
    Ok(vec![
        ("Rules reloaded", count(tenants.into())),
        ("In force after", seconds(took)),
        ("p99 before", milliseconds(calm.run.tally.latency(0.99))),
        ("p99 across", milliseconds(across.latency(0.99))),
        ("Slowest", milliseconds(across.latency(1.0))),
        ("Errors", count(calm.errors + across.errors)),
        ("Peak", megabytes(weir.process.peak_resident_bytes()?)),
    ])
}

fn counters(options: &Options, keys: u32) -> Result<Row> {
    let traffic = Traffic {
        keys,
        ..Traffic::default()
    };
    let weir = Service::start(options.weir.program(), LASTING_LIMIT, &traffic, None)?;
    let empty = weir.process.resident_bytes()?;
    let mut generator = Generator::new(&weir.endpoint, &traffic)?.with_each_key_once();
    let tally = Tally::of(&generator.record(Pace::ClosedLoop, TIME_TO_FILL)?);
    weir.ensure_calls_were_counted()?;
    Ok(vec![
        ("Keys admitted", count(tally.allowed)),
        ("Live counters", count(weir.metrics()?.memory_counters)),
        ("Errors", count(tally.errors)),
        ("Resident, empty", megabytes(empty)),
        ("Resident, full", megabytes(weir.process.resident_bytes()?)),
        ("Peak", megabytes(weir.process.peak_resident_bytes()?)),
    ])
}

fn api_keys(options: &Options, keys: u32) -> Result<Row> {
    let traffic = Traffic {
        keys,
        api: Api::Authz,
        ..Traffic::default()
    };
    let trial = Trial {
        store: StoreKind::Memory,
        ..Trial::new(&traffic)
    };
    let figures = trial.run(options.weir.program(), &options.method)?;
    let cells = columns(
        trial_cells(&figures),
        &["Decisions/s", "Errors, all runs", "Service CPU", "Resident"],
    );
    Ok([vec![("API keys", count(keys.into()))], cells].concat())
}

fn time<T>(work: impl FnOnce() -> Result<T>) -> Result<Duration> {
    let start = Instant::now();
    work().map(|_| start.elapsed())
}

fn succeed(command: &mut Command) -> Result<()> {
    let output = command.output()?;
    ensure!(
        output.status.success(),
        "{command:?} failed:\n{}",
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
    );
    Ok(())
}
