//! One measurement of one service, on servers started for it alone.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::generator::{Generator, Pace, Traffic};
use crate::measure::{Median, Method, Pids, Tally};
use crate::servers::{Limit, Program, Redis, Service, Store, StoreKind};

pub struct Trial {
    pub store: StoreKind,
    pub limit: Limit,
    pub traffic: Traffic,
    pub pace: Pace,
    /// Each of its users gets an override, by command.
    pub overridden: Option<Traffic>,
}

pub struct Figures {
    pub median: Median,
    /// Includes the commands that scripts run.
    pub redis_commands_per_call: Option<f64>,
    /// Decisions that Weir made without Redis. They are cheaper, so they must not go unseen.
    pub fallbacks: Option<u64>,
    pub resident_bytes: u64,
}

impl Trial {
    /// A closed loop on Redis, under a limit that denies nothing.
    pub fn new(traffic: &Traffic) -> Self {
        Self {
            store: StoreKind::Redis,
            limit: Limit::NEVER_REACHED,
            traffic: traffic.clone(),
            pace: Pace::ClosedLoop,
            overridden: None,
        }
    }

    pub fn run(&self, program: Program, method: &Method) -> Result<Figures> {
        let store = Store::start(self.store)?;
        let service = Service::start(program, self.limit, &self.traffic, store.url.as_deref())?;
        if let Some(users) = &self.overridden {
            service.override_limits(users)?;
        }
        let pids = Pids {
            service: Some(service.process.pid()),
            redis: store.pids(),
        };
        let commands = || store.commands_processed();
        let fallbacks = || anyhow::Ok(service.metrics_if_weir()?.map(|metrics| metrics.fallbacks));

        let mut generator = Generator::new(&service.endpoint, &self.traffic)?;
        method.warm_up(&mut generator, self.pace)?;
        let (commands_before, fallbacks_before) = (commands()?, fallbacks()?);
        let median = method.median_run(&mut generator, self.pace, &pids)?;

        service.ensure_calls_were_counted()?;
        Ok(Figures {
            redis_commands_per_call: growth(commands_before, commands()?)
                .map(|commands| commands as f64 / median.calls as f64),
            fallbacks: growth(fallbacks_before, fallbacks()?),
            resident_bytes: service.process.resident_bytes()?,
            median,
        })
    }

    /// What a counter with one hit adds to Redis's memory, its share of the hash tables included.
    pub fn bytes_per_counter(&self, program: Program) -> Result<u64> {
        let redis = Redis::start()?;
        let service = Service::start(program, self.limit, &self.traffic, Some(&redis.url()))?;
        let before = redis.used_memory()?;

        let mut tally = Tally::new();
        let before_any_expires = self.limit.window - Duration::from_secs(10);
        Generator::new(&service.endpoint, &self.traffic)?
            .with_each_key_once()
            .run(self.pace, before_any_expires, |answer| tally.record(answer))?;
        ensure!(tally.allowed > 0, "no call was allowed");
        Ok(redis.used_memory()?.saturating_sub(before) / tally.allowed)
    }
}

fn growth(before: Option<u64>, after: Option<u64>) -> Option<u64> {
    Some(after? - before?)
}
