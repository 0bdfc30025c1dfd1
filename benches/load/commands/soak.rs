//! `soak`: a long run with reloads and Redis faults, to find leaks and limits that slip.

use std::ops::Range;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};

use super::{EnvoyBinaries, WeirBinary, chosen, name};
use crate::generator::{Answer, Api, Generator, Pace, Traffic};
use crate::measure::Tally;
use crate::report::format::{count, megabytes, out_of};
use crate::report::print_table;
use crate::servers::{Limit, Proxy, Redis, Service};
use crate::windows::fullest_window;

const PACE: Pace = Pace::per_second(3_000);
const LIMIT: Limit = Limit::new(50, Duration::from_secs(5));
/// A few dozen keys are always over the limit, while the rest come and go.
const SKEW: f64 = 1.0;
const RELOAD_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Args)]
pub struct Options {
    /// Take turns among only these faults
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<Fault>,
    /// Length of the whole run
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// How long Redis is left alone between faults
    #[arg(long, default_value = "20s", value_parser = humantime::parse_duration)]
    healthy: Duration,
    /// How long Redis stays frozen, dead or cut off
    #[arg(long, default_value = "5s", value_parser = humantime::parse_duration)]
    outage: Duration,
    /// Sent as `grpc-timeout`; a call that takes longer is an error
    #[arg(long, default_value = "1s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Soak the module inside Envoy, and update its listener too
    #[arg(long)]
    module: bool,
    #[command(flatten)]
    binaries: EnvoyBinaries,
    #[command(flatten)]
    weir: WeirBinary,
}

/// As in `faults`.
#[derive(Clone, Copy, ValueEnum)]
enum Fault {
    Freeze,
    Kill,
    Restart,
    Cut,
}

/// From when Weir says that Redis is back until the next fault.
struct HealthyStretch {
    time: Range<Instant>,
    /// At its end.
    resident_bytes: u64,
    fallbacks: u64,
}

impl HealthyStretch {
    fn holds(&self, answer: &Answer) -> bool {
        self.time.contains(&answer.due) && self.time.contains(&answer.received)
    }
}

pub fn run(options: &Options) -> Result<()> {
    ensure!(
        options.duration.min(options.healthy) >= LIMIT.window,
        "a healthy stretch must hold a window of {:?}",
        LIMIT.window
    );
    let mut redis = Redis::start()?;
    let proxy = Proxy::start(redis.address, Duration::ZERO)?;
    let mut traffic = Traffic {
        skew: SKEW,
        timeout: options.timeout,
        ..Traffic::default()
    };
    let mut program = options.weir.program();
    if options.module {
        // Each carries one request at a time, so there must be enough that none has to wait.
        (program, traffic.api, traffic.connections) = (options.binaries.module(), Api::Page, 256);
    }
    let weir = Service::start(program, LIMIT, &traffic, Some(&proxy.url()))?;

    let end = Instant::now() + options.duration;
    let (answers, revisions, stretches) = thread::scope(|scope| {
        let load = scope
            .spawn(|| Generator::new(&weir.endpoint, &traffic)?.record(PACE, options.duration));
        let reloads = scope.spawn(|| keep_revising(&weir, end));
        let stretches = keep_breaking(options, &weir, &mut redis, &proxy, end)?;
        let answers = load.join().expect("the generator does not panic")?;
        anyhow::Ok((
            answers,
            reloads.join().expect("writing rules does not panic")?,
            stretches,
        ))
    })?;
    weir.ensure_calls_were_counted()?;
    report(&weir, &answers, revisions, &stretches)
}

/// Returns how often the rules were changed.
fn keep_revising(weir: &Service, end: Instant) -> Result<u32> {
    let mut revisions = 0;
    while Instant::now() + RELOAD_INTERVAL < end {
        revisions += 1;
        weir.revise_rules(revisions.into())?;
        if let Some(listener) = &weir.listener {
            listener.update(revisions.into())?;
        }
        sleep(RELOAD_INTERVAL);
    }
    Ok(revisions)
}

/// Begins and ends with a healthy stretch.
fn keep_breaking(
    options: &Options,
    weir: &Service,
    redis: &mut Redis,
    proxy: &Proxy,
    end: Instant,
) -> Result<Vec<HealthyStretch>> {
    let time_left = || end.saturating_duration_since(Instant::now());
    let mut stretches = Vec::new();
    for fault in chosen(&options.only).iter().cycle() {
        if time_left() < 2 * options.healthy + options.outage {
            break;
        }
        let stretch = stay_healthy(weir, options.healthy)?;
        eprintln!(
            "{} s left, {} resident: {}",
            time_left().as_secs(),
            megabytes(stretch.resident_bytes),
            name(fault)
        );
        stretches.push(stretch);
        match fault {
            Fault::Freeze => redis.freeze_for(options.outage)?,
            Fault::Kill => redis.kill_for(options.outage)?,
            Fault::Restart => redis.stop_for(Duration::ZERO)?,
            Fault::Cut => proxy.cut_for(options.outage),
        }
        weir.wait_for_redis()?;
    }
    stretches.push(stay_healthy(weir, time_left())?);
    Ok(stretches)
}

fn stay_healthy(weir: &Service, length: Duration) -> Result<HealthyStretch> {
    let (start, fallbacks_before) = (Instant::now(), weir.metrics()?.fallbacks);
    sleep(length);
    Ok(HealthyStretch {
        resident_bytes: weir.process.resident_bytes()?,
        fallbacks: weir.metrics()?.fallbacks - fallbacks_before,
        time: start..Instant::now(),
    })
}

fn report(
    weir: &Service,
    answers: &[Answer],
    revisions: u32,
    stretches: &[HealthyStretch],
) -> Result<()> {
    let (tally, metrics) = (Tally::of(answers), weir.metrics()?);
    let resident = |index: usize| megabytes(stretches[index].resident_bytes);
    let faults = stretches.len() - 1;
    let memory = vec![
        ("Reloads", out_of(metrics.reloads, revisions)),
        ("Faults", count(faults as u64)),
        ("Resident, first", resident(0)),
        ("Midway", resident(faults / 2)),
        ("Last", resident(faults)),
        ("Peak", megabytes(weir.process.peak_resident_bytes()?)),
    ];
    print_table(0, &[memory]);

    let fullest_in = |stretch: &HealthyStretch| {
        fullest_window(answers.iter().filter(|it| stretch.holds(it)), LIMIT.window)
    };
    let fullest = stretches.iter().map(fullest_in).max().unwrap_or(0);
    let calls = vec![
        ("Calls", count(tally.calls())),
        ("Errors", count(tally.errors)),
        ("Fallbacks", count(metrics.fallbacks)),
        (
            "Fallbacks while healthy",
            count(stretches.iter().map(|it| it.fallbacks).sum()),
        ),
        ("Fullest healthy window", out_of(fullest, LIMIT.amount)),
    ];
    print_table(0, &[calls]);
    ensure!(
        fullest == u64::from(LIMIT.amount),
        "while Redis was healthy, a limit was passed or never reached"
    );
    // A call that is answered late is in no window.
    ensure!(tally.errors == 0, "some calls failed");
    Ok(())
}
