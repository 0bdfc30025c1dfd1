//! `pressure`: more calls than Redis can answer in time, and more keys than memory can hold.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Args, ValueEnum};
use nix::sys::signal::Signal::SIGKILL;

use super::{WeirBinary, chosen, name};
use crate::generator::{ENVOY_TIMEOUT, Generator, Pace, Traffic};
use crate::measure::Tally;
use crate::report::format::{count, megabytes, milliseconds, seconds};
use crate::report::{Row, print_table};
use crate::servers::{Limit, Program, Redis, Service};

const PER_MINUTE: Limit = Limit::new(100, Duration::from_secs(60));

#[derive(Args)]
pub struct Options {
    /// Run only these parts
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<Part>,
    #[command(flatten)]
    weir: WeirBinary,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// 1,024 calls in flight, with six limits each and Envoy's deadline
    Overload,
    /// A 3 s freeze at 14,000 calls a second, on four limits of 128 per 15 s
    WriteBack,
    /// 100,000 keys that use most of 100 a minute
    BusyKeys,
    /// The sidecar's settings, Redis dead, and ten million keys
    Outage,
    /// The same keys on an eventual limit, with Redis up
    Churn,
}

pub fn run(options: &Options) -> Result<()> {
    let (weir, sidecar) = (options.weir.program(), Program::Sidecar(&options.weir.weir));
    let many_keys = Traffic {
        keys: 10_000_000,
        ..Traffic::default()
    };
    let mut rows = Vec::new();
    for part in chosen(&options.only) {
        eprintln!("{}", name(part));
        let redis = Redis::start()?;
        let start =
            |program, limit, traffic| Service::start(program, limit, traffic, Some(&redis.url()));
        let cells = match part {
            Part::Overload => {
                let traffic = Traffic {
                    in_flight: 512,
                    descriptors: 6,
                    timeout: ENVOY_TIMEOUT,
                    ..Traffic::default()
                };
                load(
                    &start(weir, Limit::NEVER_REACHED, &traffic)?,
                    &traffic,
                    Pace::ClosedLoop,
                    10,
                )?
            }
            Part::WriteBack => write_back(weir, &redis)?,
            Part::BusyKeys => {
                let traffic = Traffic::default();
                load(
                    &start(weir, PER_MINUTE, &traffic)?,
                    &traffic,
                    Pace::ClosedLoop,
                    70,
                )?
            }
            Part::Outage => {
                let service = start(sidecar, PER_MINUTE, &many_keys)?;
                redis.process.signal(SIGKILL)?;
                load(&service, &many_keys, Pace::ClosedLoop, 30)?
            }
            Part::Churn => {
                let service = start(
                    sidecar,
                    Limit {
                        eventual: true,
                        ..PER_MINUTE
                    },
                    &many_keys,
                )?;
                load(&service, &many_keys, Pace::ClosedLoop, 30)?
            }
        };
        rows.push([vec![("Part", name(part))], cells].concat());
    }
    for row in rows {
        print_table(1, &[row]);
    }
    Ok(())
}

fn write_back(weir: Program, redis: &Redis) -> Result<Row> {
    const LENGTH: u64 = 30;
    // The third descriptor is global, and never reached.
    let traffic = Traffic {
        keys: 2_000,
        descriptors: 5,
        timeout: ENVOY_TIMEOUT,
        ..Traffic::default()
    };
    let limit = Limit::new(128, Duration::from_secs(15));
    let service = Service::start(weir, limit, &traffic, Some(&redis.url()))?;
    let end = Instant::now() + Duration::from_secs(LENGTH);
    thread::scope(|scope| {
        let calls = scope.spawn(|| load(&service, &traffic, Pace::per_second(14_000), LENGTH));
        sleep(limit.window);
        redis.freeze_for(Duration::from_secs(3))?;
        let recovery = service.time_until_redis_decides(end)?;
        let mut row = calls.join().expect("the generator does not panic")?;
        row.push((
            "Redis decides again after",
            recovery.map_or("never".into(), seconds),
        ));
        Ok(row)
    })
}

fn load(service: &Service, traffic: &Traffic, pace: Pace, length: u64) -> Result<Row> {
    let mut tally = Tally::new();
    let mut generator = Generator::new(&service.endpoint, traffic)?;
    generator.run(pace, Duration::from_secs(length), |answer| {
        tally.record(answer)
    })?;
    let late = 100.0 * tally.errors as f64 / tally.calls() as f64;
    Ok(vec![
        ("Decisions/s", count(tally.decisions() / length)),
        ("Allowed/s", count(tally.allowed / length)),
        ("Late", format!("{late:.2} %")),
        ("p99", milliseconds(tally.latency(0.99))),
        ("Fallbacks", count(service.metrics()?.fallbacks)),
        (
            "Peak memory",
            megabytes(service.process.peak_resident_bytes()?),
        ),
    ])
}
