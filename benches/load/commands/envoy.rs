//! `envoy`: what Weir costs a real Envoy, as a module and through the rate limit filter.

use std::num::NonZeroU32;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum, value_parser};

use super::{EnvoyBinaries, WeirBinary, chosen, name};
use crate::generator::{Api, Endpoint, Generator, Pace, Traffic, at_least};
use crate::measure::{Median, Method, Pids};
use crate::report::format::count;
use crate::report::{Row, columns, median_cells, print_table};
use crate::servers::{Envoy, Limit, Limiter, Service, Store, StoreKind};

#[derive(Args)]
pub struct Options {
    /// Run only these, and Envoy with no limiter
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<Variant>,
    /// Each carries one request at a time
    #[arg(long, default_value_t = 32, value_parser = at_least(1))]
    connections: usize,
    /// How many different users call
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
    keys: u32,
    /// Of each request
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u8).range(1..=5))]
    descriptors: u8,
    /// Requests a second, for latency [default: as many as are answered]
    #[arg(long)]
    rate: Option<NonZeroU32>,
    #[command(flatten)]
    binaries: EnvoyBinaries,
    #[command(flatten)]
    weir: WeirBinary,
    #[command(flatten)]
    method: Method,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Variant {
    ModuleMemory,
    ModuleEventual,
    ModuleRedis,
    /// On 100 spent keys
    ModuleFlood,
    FilterMemory,
    FilterRedis,
    FilterFlood,
}

/// The servers of one row, and its load.
struct Rival {
    name: String,
    generator: Generator,
    /// Envoy is the service, and a sidecar counts with Redis.
    pids: Pids,
    weir: Option<Service>,
    _envoy: Option<Envoy>,
    _store: Option<Store>,
}

impl Options {
    fn traffic(&self) -> Traffic {
        Traffic {
            api: Api::Page,
            keys: self.keys,
            connections: self.connections,
            descriptors: self.descriptors.into(),
            ..Traffic::default()
        }
    }

    fn without_limiter(&self) -> Result<Rival> {
        let envoy = Envoy::start(&self.binaries.envoy, Limiter::None)?;
        Ok(Rival {
            name: "none".into(),
            generator: Generator::new(&envoy.endpoint, &self.traffic())?,
            pids: Pids {
                service: Some(envoy.process.pid()),
                redis: Vec::new(),
            },
            weir: None,
            _envoy: Some(envoy),
            _store: None,
        })
    }

    fn with(&self, variant: Variant) -> Result<Rival> {
        use Variant::*;
        let (mut traffic, mut limit) = (self.traffic(), Limit::NEVER_REACHED);
        limit.eventual = variant == ModuleEventual;
        if let ModuleFlood | FilterFlood = variant {
            (traffic.keys, limit.amount) = (100, 10);
        }
        let store = Store::start(match variant {
            ModuleMemory | FilterMemory => StoreKind::Memory,
            _ => StoreKind::Redis,
        })?;
        let is_filter = matches!(variant, FilterMemory | FilterRedis | FilterFlood);
        let program = if is_filter {
            self.weir.program()
        } else {
            self.binaries.module()
        };
        let weir = Service::start(program, limit, &traffic, store.url.as_deref())?;
        let mut pids = Pids {
            service: Some(weir.process.pid()),
            redis: store.pids(),
        };
        let envoy = is_filter
            .then(|| self.filter_for(&weir.endpoint))
            .transpose()?;
        if let Some(envoy) = &envoy {
            pids.redis.extend(pids.service.replace(envoy.process.pid()));
        }
        let endpoint = envoy
            .as_ref()
            .map_or(&weir.endpoint, |envoy| &envoy.endpoint);
        Ok(Rival {
            name: name(&variant),
            generator: Generator::new(endpoint, &traffic)?,
            pids,
            weir: Some(weir),
            _envoy: envoy,
            _store: Some(store),
        })
    }

    fn filter_for(&self, weir: &Endpoint) -> Result<Envoy> {
        let (service, descriptors) = (weir.address.parse()?, self.descriptors.into());
        Envoy::start(
            &self.binaries.envoy,
            Limiter::Filter {
                service,
                descriptors,
            },
        )
    }
}

pub fn run(options: &Options) -> Result<()> {
    let pace = options.rate.map_or(Pace::ClosedLoop, Pace::PerSecond);
    let mut rivals = vec![options.without_limiter()?];
    for &variant in chosen(&options.only) {
        rivals.push(options.with(variant)?);
    }
    let mut loads: Vec<_> = rivals
        .iter_mut()
        .map(|rival| (&mut rival.generator, &rival.pids))
        .collect();
    options.method.warm_up_in_turns(&mut loads, pace)?;
    let medians = options.method.interleaved(&mut loads, pace)?;
    let rows = rivals
        .iter()
        .zip(&medians)
        .map(|(rival, median)| row(rival, median, &medians[0]));
    print_table(1, &rows.collect::<Result<Vec<_>>>()?);
    Ok(())
}

fn row(rival: &Rival, median: &Median, unlimited: &Median) -> Result<Row> {
    let mut fallbacks = 0;
    if let Some(weir) = &rival.weir {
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
        fallbacks = metrics.fallbacks;
    }
    let [envoy, others, _] = median.run.cpu.map(Option::unwrap_or_default);
    let added = envoy + others - unlimited.run.cpu[0].unwrap_or_default();
    let mut row = vec![
        ("Limiter", rival.name.clone()),
        (
            "Of unlimited",
            format!("{:.0} %", 100.0 * median.run.rate / unlimited.run.rate),
        ),
        ("Envoy's CPU", format!("{envoy:.1} µs")),
        ("Sidecar's and Redis's", format!("{others:.1} µs")),
        ("Added in all", format!("{added:.1} µs")),
    ];
    row.extend(columns(
        median_cells(median),
        &["Decisions/s", "p50", "p99", "Denied", "Errors, all runs"],
    ));
    row.push(("Fallbacks", count(fallbacks)));
    Ok(row)
}
