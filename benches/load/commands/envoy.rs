//! `envoy`: what asking Weir adds to a request through a real Envoy.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};

use super::{WeirBinary, chosen, name};
use crate::generator::{Api, Generator, Pace, Traffic};
use crate::measure::{Median, Method, Pids};
use crate::report::format::count;
use crate::report::{columns, median_cells, print_table};
use crate::servers::{Envoy, Limit, Redis, Service};

const PACE: Pace = Pace::per_second(2_000);
/// Each carries one request at a time, so there must be enough that none has to wait.
const CONNECTIONS: usize = 32;

#[derive(Args)]
pub struct Options {
    /// The Envoy binary
    #[arg(long, value_name = "PATH", default_value = "envoy")]
    envoy: PathBuf,
    /// Run only with these limiters
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<Limiter>,
    #[command(flatten)]
    weir: WeirBinary,
    #[command(flatten)]
    method: Method,
}

#[derive(Clone, Copy, ValueEnum)]
enum Limiter {
    /// No rate limit filter
    None,
    /// Weir on Redis, with one limit
    Weir,
}

pub fn run(options: &Options) -> Result<()> {
    let mut medians = Vec::new();
    let mut rows = Vec::new();
    for limiter in chosen(&options.only) {
        eprintln!("{}", name(limiter));
        let (median, counted, fallbacks) = match limiter {
            Limiter::None => (through_envoy(options, None)?, 0, 0),
            Limiter::Weir => with_weir(options)?,
        };
        let mut row = vec![("Limiter", name(limiter))];
        row.extend(columns(
            median_cells(&median),
            &["p50", "p99", "Errors, all runs"],
        ));
        row.extend([
            ("Requests, all runs", count(median.calls)),
            ("Counted, with warm-up", count(counted)),
            ("Fallbacks", count(fallbacks)),
        ]);
        rows.push(row);
        medians.push((limiter, median));
    }
    print_table(1, &rows);

    if let [(Limiter::None, without), (Limiter::Weir, with)]
    | [(Limiter::Weir, with), (Limiter::None, without)] = &medians[..]
    {
        let added = |quantile| {
            let [with, without] =
                [with, without].map(|it| it.run.tally.latency(quantile).as_secs_f64());
            format!("{:+.3} ms", (with - without) * 1e3)
        };
        print_table(
            0,
            &[vec![
                ("Added at p50", added(0.5)),
                ("Added at p99", added(0.99)),
            ]],
        );
    }
    Ok(())
}

/// Also returns how many calls Weir decided with Redis, and without.
fn with_weir(options: &Options) -> Result<(Median, u64, u64)> {
    let redis = Redis::start()?;
    let weir = Service::start(
        options.weir.program(),
        Limit::NEVER_REACHED,
        &Traffic::default(),
        Some(&redis.url()),
    )?;
    let median = through_envoy(options, Some(&weir))?;

    weir.ensure_calls_were_counted()?;
    let metrics = weir.metrics()?;
    let (decided, answered) = (
        metrics.exact + metrics.fallbacks,
        median.calls - median.errors,
    );
    ensure!(
        decided >= answered,
        "Envoy answered {answered} requests, but Weir decided only {decided}"
    );
    Ok((median, metrics.exact, metrics.fallbacks))
}

fn through_envoy(options: &Options, weir: Option<&Service>) -> Result<Median> {
    let envoy = Envoy::start(
        &options.envoy,
        weir.map(|weir| weir.endpoint.address.parse()).transpose()?,
    )?;
    let traffic = Traffic {
        api: Api::Page,
        connections: CONNECTIONS,
        ..Traffic::default()
    };
    let pids = Pids {
        service: Some(envoy.process.pid()),
        ..Pids::default()
    };
    options
        .method
        .warm_median(&mut Generator::new(&envoy.endpoint, &traffic)?, PACE, &pids)
}
