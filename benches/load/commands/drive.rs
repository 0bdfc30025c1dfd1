//! `drive`: load on a service that someone else started.

use std::num::NonZeroU32;

use anyhow::Result;
use clap::Args;
use nix::unistd::Pid;

use crate::generator::{DOMAIN, Endpoint, Generator, Pace, Traffic, at_least};
use crate::measure::{Method, Pids};
use crate::report::{median_cells, print_table};

#[derive(Args)]
pub struct Options {
    /// HOST:PORT or unix:PATH
    address: String,
    /// Calls a second, instead of a closed loop
    #[arg(long)]
    rate: Option<NonZeroU32>,
    /// The domain that the calls name
    #[arg(long, default_value = DOMAIN)]
    domain: String,
    /// Descriptors in a call: (user), (user, path), (generic_key=global), then more (user, path)
    #[arg(long, default_value_t = 1, value_parser = at_least(1))]
    descriptors: usize,
    /// The service's process, to report its CPU for each decision
    #[arg(long, value_name = "PID")]
    service_pid: Option<i32>,
    /// Redis's process, likewise
    #[arg(long, value_name = "PID")]
    redis_pid: Option<i32>,
    #[command(flatten)]
    traffic: Traffic,
    #[command(flatten)]
    method: Method,
}

pub fn run(options: &Options) -> Result<()> {
    let traffic = Traffic {
        domain: options.domain.clone(),
        descriptors: options.descriptors,
        ..options.traffic.clone()
    };
    let pace = options.rate.map_or(Pace::ClosedLoop, Pace::PerSecond);
    let pids = Pids {
        service: options.service_pid.map(Pid::from_raw),
        redis: options.redis_pid.map(Pid::from_raw).into_iter().collect(),
    };
    let mut generator = Generator::new(&Endpoint::plain(&options.address), &traffic)?;
    let median = options.method.warm_median(&mut generator, pace, &pids)?;
    print_table(0, &[median_cells(&median)]);
    Ok(())
}
