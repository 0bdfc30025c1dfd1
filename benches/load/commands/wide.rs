//! `wide`: every interface, and inputs that differ from the usual ones in one way each.

use anyhow::Result;
use clap::{Args, ValueEnum};

use super::{WeirBinary, chosen, name};
use crate::generator::{Api, Matching, Traffic, Transport};
use crate::measure::Method;
use crate::report::{columns, print_table, trial_cells};
use crate::servers::StoreKind;
use crate::trial::Trial;

const COLUMNS: &[&str] = &[
    "Decisions/s",
    "Errors, all runs",
    "Service CPU",
    "Redis CPU",
    "Generator CPU",
    "Fallbacks",
    "Resident",
];

#[derive(Args)]
pub struct Options {
    /// Run only these inputs
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<Input>,
    /// Count in memory, except on the cluster, so that Redis hides none of Weir's own cost
    #[arg(long)]
    memory: bool,
    /// How many globs, regexes or networks there are
    #[arg(long, default_value_t = 5_000, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    patterns: u32,
    #[command(flatten)]
    weir: WeirBinary,
    #[command(flatten)]
    method: Method,
}

#[derive(Clone, Copy, ValueEnum)]
enum Input {
    /// One limit, 100,000 keys, and 128 calls in flight on two connections
    Usual,
    HotKey,
    MillionKeys,
    /// Zipf's law, with exponent 1
    Skewed,
    OneConnection,
    /// With one call in flight on each
    #[value(name = "500-connections")]
    ManyConnections,
    #[value(name = "30-descriptors")]
    ManyDescriptors,
    #[value(name = "4kb-values")]
    LongValues,
    Globs,
    Regexes,
    Cidrs,
    UnixSocket,
    /// Three primaries, and one limit
    ClusterOne,
    /// Three primaries, and three limits
    ClusterThree,
    /// POST /json, on 128 connections that are kept alive
    Json,
    Tls,
    /// An :authority that is not a valid host name
    Istio,
}

impl Input {
    fn trial(self, options: &Options) -> Trial {
        let mut trial = Trial::new(&Traffic::default());
        if options.memory {
            trial.store = StoreKind::Memory;
        }
        let traffic = &mut trial.traffic;
        let all_in_flight = traffic.connections * traffic.in_flight;
        let pattern_users = options.patterns * Matching::USERS_PER_PATTERN;
        match self {
            Self::Usual => {}
            Self::HotKey => traffic.keys = 1,
            Self::MillionKeys => traffic.keys = 1_000_000,
            Self::Skewed => traffic.skew = 1.0,
            Self::OneConnection => (traffic.connections, traffic.in_flight) = (1, all_in_flight),
            Self::ManyConnections => (traffic.connections, traffic.in_flight) = (500, 1),
            Self::ManyDescriptors => traffic.descriptors = 30,
            Self::LongValues => traffic.value_length = 4096,
            Self::Globs => (traffic.matching, traffic.keys) = (Matching::Glob, pattern_users),
            Self::Regexes => (traffic.matching, traffic.keys) = (Matching::Regex, pattern_users),
            Self::Cidrs => (traffic.matching, traffic.keys) = (Matching::Cidr, pattern_users),
            Self::UnixSocket => traffic.transport = Transport::Unix,
            Self::ClusterOne => trial.store = StoreKind::Cluster,
            Self::ClusterThree => (trial.store, traffic.descriptors) = (StoreKind::Cluster, 3),
            Self::Json => (traffic.api, traffic.connections) = (Api::Json, all_in_flight),
            Self::Tls => traffic.transport = Transport::Tls,
            Self::Istio => traffic.authority = "outbound|8081||ratelimit.default.svc.cluster.local",
        }
        trial
    }
}

pub fn run(options: &Options) -> Result<()> {
    let mut rows = Vec::new();
    for input in chosen(&options.only) {
        eprintln!("{}", name(input));
        let figures = input
            .trial(options)
            .run(options.weir.program(), &options.method)?;
        rows.push(
            [
                vec![("Input", name(input))],
                columns(trial_cells(&figures), COLUMNS),
            ]
            .concat(),
        );
    }
    print_table(1, &rows);
    Ok(())
}
