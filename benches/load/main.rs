//! Weir's benchmark: `cargo bench --bench load -- --help`. Linux only.
//!
//! `generator` makes the calls, `servers` starts what answers them, `measure` times one against
//! the other, and each of the `commands` prints a `report`.

mod commands;
mod generator;
mod measure;
mod report;
mod servers;
mod trial;
mod windows;

use anyhow::Result;
use clap::Parser;

use commands::{
    algorithms, compare, drive, envoy, faults, pools, pressure, regions, scale, soak, wide,
};

/// Measures Weir, or any other rate limit service for Envoy
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench load --")]
enum Command {
    /// Drive a RateLimitService that is already running
    Drive(drive::Options),
    /// Measure Weir, and any peers beside it (the default)
    Compare(compare::Options),
    /// Measure each of Weir's algorithms, and ext_authz, on Redis
    Algorithms(algorithms::Options),
    /// Break Redis under Weir, and see what callers get
    Faults(faults::Options),
    /// Flood a pool, and see what its quiet members get
    Pools(pools::Options),
    /// Give Weir more than Redis or its memory can take
    Pressure(pressure::Options),
    /// Measure eventual limits, with Redis 40 ms away
    Regions(regions::Options),
    /// Measure Weir with many rules, counters and API keys
    Scale(scale::Options),
    /// Measure every interface, on unusual inputs
    Wide(wide::Options),
    /// Measure what Weir costs Envoy, as a module and through the filter
    Envoy(envoy::Options),
    /// Reload rules and break Redis for ten minutes, and check that limits hold
    Soak(soak::Options),
}

fn main() -> Result<()> {
    let (bench_flag, mut args): (Vec<_>, Vec<_>) =
        std::env::args_os().partition(|arg| arg == "--bench");
    // `cargo test --all-targets` runs this program too, but without the flag.
    if bench_flag.is_empty() {
        eprintln!("The benchmark runs only under `cargo bench`, or with --bench.");
        return Ok(());
    }
    if args.len() == 1 {
        args.push("compare".into());
    }
    match Command::parse_from(args) {
        Command::Drive(options) => drive::run(&options),
        Command::Compare(options) => compare::run(&options),
        Command::Algorithms(options) => algorithms::run(&options),
        Command::Faults(options) => faults::run(&options),
        Command::Pools(options) => pools::run(&options),
        Command::Pressure(options) => pressure::run(&options),
        Command::Regions(options) => regions::run(&options),
        Command::Scale(options) => scale::run(&options),
        Command::Wide(options) => wide::run(&options),
        Command::Envoy(options) => envoy::run(&options),
        Command::Soak(options) => soak::run(&options),
    }
}
