//! `faults`: steady load on Weir while its Redis fails and comes back.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Args, ValueEnum};
use nix::sys::signal::Signal::SIGKILL;

use super::{WeirBinary, chosen, name};
use crate::generator::{Answer, ENVOY_TIMEOUT, Generator, Pace, Traffic};
use crate::measure::Tally;
use crate::report::format::{count, megabytes, milliseconds, out_of, seconds};
use crate::report::{Row, print_table};
use crate::servers::{Limit, Program, Proxy, Redis, Sentinel, Service};
use crate::windows::fullest_window;

const PACE: Pace = Pace::per_second(2_000);
/// At this rate each key asks for twice its limit, so there is always something to deny.
const KEYS: u32 = 100;
const LIMIT: Limit = Limit::new(50, Duration::from_secs(5));

/// The fault strikes in mid-window, when the counters are full.
const BEFORE: Duration = Duration::from_secs(8);
const AFTER: Duration = Duration::from_secs(12);
const TIME_TO_FAIL_OVER: Duration = Duration::from_secs(5);
const SCRAPE_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Args)]
pub struct Options {
    /// Run only these faults
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<Fault>,
    /// How long Redis stays frozen, dead or cut off
    #[arg(long, default_value = "60s", value_parser = humantime::parse_duration)]
    outage: Duration,
    #[command(flatten)]
    weir: WeirBinary,
}

#[derive(Clone, Copy, ValueEnum)]
enum Fault {
    /// Nothing fails: shows how many calls the machine itself makes late
    None,
    /// SIGSTOP, then SIGCONT
    Freeze,
    /// SIGKILL, then a new and empty server
    Kill,
    /// A clean shutdown, and a start at once with the saved counters
    Restart,
    /// SIGKILL for the primary, and Sentinel promotes its replica
    Failover,
    /// The network drops every byte
    Cut,
}

pub fn run(options: &Options) -> Result<()> {
    let mut rows = Vec::new();
    for &fault in chosen(&options.only) {
        eprintln!("{}", name(&fault));
        rows.push([vec![("Fault", name(&fault))], inflict(fault, options)?].concat());
    }
    print_table(1, &rows);
    Ok(())
}

fn inflict(fault: Fault, options: &Options) -> Result<Row> {
    let mut redis = Redis::start()?;
    let (url, outage) = (redis.url(), options.outage);
    let weir = options.weir.program();
    match fault {
        Fault::None => observe(weir, &url, Duration::ZERO, || Ok(())),
        Fault::Freeze => observe(weir, &url, outage, || redis.freeze_for(outage)),
        Fault::Kill => observe(weir, &url, outage, || redis.kill_for(outage)),
        Fault::Restart => observe(weir, &url, Duration::ZERO, || redis.save_and_restart()),
        Fault::Failover => {
            let mut sentinel = Sentinel::watch(&redis)?;
            observe(weir, &sentinel.url(), TIME_TO_FAIL_OVER, || {
                redis.process.signal(SIGKILL)?;
                sentinel.wait_for_failover()
            })
        }
        Fault::Cut => {
            let proxy = Proxy::start(redis.address, Duration::ZERO)?;
            observe(weir, &proxy.url(), outage, || {
                proxy.cut_during(|| sleep(outage));
                Ok(())
            })
        }
    }
}

/// Keeps Weir under load before, during and after `fault`, which takes about `outage` and returns
/// as soon as Redis can be reached again.
fn observe(
    weir: Program,
    redis_url: &str,
    outage: Duration,
    fault: impl FnOnce() -> Result<()>,
) -> Result<Row> {
    let traffic = Traffic {
        keys: KEYS,
        timeout: ENVOY_TIMEOUT,
        ..Traffic::default()
    };
    let weir = Service::start(weir, LIMIT, &traffic, Some(redis_url))?;
    // Whole windows, so that the most that the limit allows is a plain product.
    let windows = (BEFORE + outage + AFTER)
        .div_duration_f64(LIMIT.window)
        .ceil() as u32;
    let duration = LIMIT.window * windows;
    let end = Instant::now() + duration;

    thread::scope(|scope| {
        let load = scope.spawn(|| Generator::new(&weir.endpoint, &traffic)?.record(PACE, duration));
        sleep(BEFORE);
        let resident_before = weir.process.resident_bytes()?;
        fault()?;
        let recovery = time_to_exact_counting(&weir, end)?;
        let answers = load.join().expect("the generator does not panic")?;

        let mut row = answer_cells(&answers, KEYS * LIMIT.amount * windows);
        let recovery = recovery.map_or("never".into(), seconds);
        row.extend([
            ("Fallbacks", count(weir.metrics()?.fallbacks)),
            ("Memory before", megabytes(resident_before)),
            (
                "Peak memory",
                megabytes(weir.process.peak_resident_bytes()?),
            ),
            ("Exact again after", recovery),
        ]);
        Ok(row)
    })
}

/// The time from now until Redis is up and makes every decision, and goes on doing so until `end`.
fn time_to_exact_counting(weir: &Service, end: Instant) -> Result<Option<Duration>> {
    let start = Instant::now();
    let mut exact_since = None;
    let mut fallbacks = None;
    while Instant::now() < end {
        let metrics = weir.metrics()?;
        let fell_back = fallbacks.is_some_and(|before| metrics.fallbacks > before);
        fallbacks = Some(metrics.fallbacks);
        if metrics.store_up && !fell_back {
            exact_since.get_or_insert(start.elapsed());
        } else {
            exact_since = None;
        }
        sleep(SCRAPE_INTERVAL);
    }
    Ok(exact_since)
}

fn answer_cells(answers: &[Answer], allowance: u32) -> Row {
    let tally = Tally::of(answers);
    let in_time = 100.0 * tally.decisions() as f64 / tally.calls() as f64;
    vec![
        ("Calls", count(tally.calls())),
        ("In time", format!("{in_time:.3} %")),
        ("p99", milliseconds(tally.latency(0.99))),
        ("Admitted", out_of(tally.allowed, allowance)),
        (
            "Fullest window",
            out_of(fullest_window(answers, LIMIT.window), LIMIT.amount),
        ),
    ]
}
