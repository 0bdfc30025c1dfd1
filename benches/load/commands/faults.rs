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
use crate::servers::{Limit, Proxy, Redis, Sentinel, Service};
use crate::windows::fullest_window;

const CALLS_PER_SECOND: u32 = 2_000;
/// At this rate each key asks for twice its limit, so there is always something to deny.
const KEYS: u32 = 100;
const LIMIT: Limit = Limit::new(50, Duration::from_secs(5));

/// The fault strikes in mid-window, when the counters are full.
const BEFORE: Duration = Duration::from_secs(8);
const AFTER: Duration = Duration::from_secs(12);
const TIME_TO_FAIL_OVER: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Options {
    /// Run only these faults
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<Fault>,
    /// How long Redis stays slow, frozen, dead or cut off
    #[arg(long, default_value = "60s", value_parser = humantime::parse_duration)]
    outage: Duration,
    /// How many replicas share the calls
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=16))]
    replicas: u32,
    #[command(flatten)]
    weir: WeirBinary,
}

#[derive(Clone, Copy, ValueEnum)]
enum Fault {
    /// Nothing fails: shows how many calls the machine itself makes late
    None,
    /// Every reply takes 15 ms, which is too late for Envoy's deadline
    Slow,
    /// Replies take 0 to 20 ms
    Uneven,
    /// Redis is shut down for every other half second, and keeps its counters
    Flapping,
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
    let proxy = Proxy::start(redis.address, Duration::ZERO)?;
    let slowed = |least, most| {
        let round_trip = Duration::from_millis(least)..=Duration::from_millis(most);
        observe(options, &proxy.url(), outage, || {
            proxy.slow_for(round_trip, outage);
            Ok(())
        })
    };
    match fault {
        Fault::None => observe(options, &url, Duration::ZERO, || Ok(())),
        Fault::Slow => slowed(15, 15),
        Fault::Uneven => slowed(0, 20),
        Fault::Flapping => observe(options, &url, outage, || flap(&mut redis, outage)),
        Fault::Freeze => observe(options, &url, outage, || redis.freeze_for(outage)),
        Fault::Kill => observe(options, &url, outage, || redis.kill_for(outage)),
        Fault::Restart => observe(options, &url, Duration::ZERO, || {
            redis.stop_for(Duration::ZERO)
        }),
        Fault::Failover => {
            let mut sentinel = Sentinel::watch(&redis)?;
            observe(options, &sentinel.url(), TIME_TO_FAIL_OVER, || {
                redis.process.signal(SIGKILL)?;
                sentinel.wait_for_failover()
            })
        }
        Fault::Cut => observe(options, &proxy.url(), outage, || {
            proxy.cut_for(outage);
            Ok(())
        }),
    }
}

fn flap(redis: &mut Redis, length: Duration) -> Result<()> {
    const HALF: Duration = Duration::from_millis(500);
    let end = Instant::now() + length;
    redis.stop_for(HALF)?;
    while Instant::now() + 2 * HALF < end {
        sleep(HALF);
        redis.stop_for(HALF)?;
    }
    Ok(())
}

/// Keeps Weir under load before, during and after `fault`, which takes about `outage` and returns
/// as soon as Redis can be reached again. Memory and recovery are those of the first replica.
fn observe(
    options: &Options,
    redis_url: &str,
    outage: Duration,
    fault: impl FnOnce() -> Result<()>,
) -> Result<Row> {
    let traffic = Traffic {
        keys: KEYS,
        timeout: ENVOY_TIMEOUT,
        ..Traffic::default()
    };
    let start = |_| Service::start(options.weir.program(), LIMIT, &traffic, Some(redis_url));
    let replicas = (0..options.replicas)
        .map(start)
        .collect::<Result<Vec<_>>>()?;
    for replica in &replicas {
        replica.wait_for("find the other replicas", |metrics| {
            metrics.replicas == u64::from(options.replicas)
        })?;
    }
    // Whole windows, so that the most that the limit allows is a plain product.
    let windows = (BEFORE + outage + AFTER)
        .div_duration_f64(LIMIT.window)
        .ceil() as u32;
    let duration = LIMIT.window * windows;
    let end = Instant::now() + duration;
    let pace = Pace::per_second(CALLS_PER_SECOND / options.replicas);

    thread::scope(|scope| {
        let mut loads = Vec::new();
        for (seed, replica) in (0..).zip(&replicas) {
            let traffic = Traffic {
                seed,
                ..traffic.clone()
            };
            loads.push(scope.spawn(move || {
                Generator::new(&replica.endpoint, &traffic)?.record(pace, duration)
            }));
        }
        let weir = &replicas[0];
        sleep(BEFORE);
        let resident_before = weir.process.resident_bytes()?;
        fault()?;
        let recovery = weir.time_until_redis_decides(end)?;
        let mut answers = Vec::new();
        for load in loads {
            answers.extend(load.join().expect("the generator does not panic")?);
        }

        let mut row = answer_cells(&answers, KEYS * LIMIT.amount * windows);
        row.extend([
            ("Fallbacks", count(weir.metrics()?.fallbacks)),
            ("Memory before", megabytes(resident_before)),
            (
                "Peak memory",
                megabytes(weir.process.peak_resident_bytes()?),
            ),
            (
                "Redis decides again after",
                recovery.map_or("never".into(), seconds),
            ),
        ]);
        Ok(row)
    })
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
