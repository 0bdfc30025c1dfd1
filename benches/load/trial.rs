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
        Ok(Self::run_in_turns(&[(self, program)], method)?.remove(0))
    }

    /// All at the first one's pace, with their runs interleaved.
    pub fn run_in_turns(trials: &[(&Self, Program)], method: &Method) -> Result<Vec<Figures>> {
        let started = trials.iter().map(|(trial, program)| trial.start(*program));
        let mut started = started.collect::<Result<Vec<_>>>()?;
        let pace = trials[0].0.pace;
        method.warm_up_in_turns(&mut loads(&mut started), pace)?;
        let before = started
            .iter()
            .map(Started::totals)
            .collect::<Result<Vec<_>>>()?;
        let medians = method.interleaved(&mut loads(&mut started), pace)?;
        let results = started.iter().zip(before).zip(medians);
        results
            .map(|((each, before), median)| each.figures(before, median))
            .collect()
    }

    fn start(&self, program: Program) -> Result<Started> {
        let store = Store::start(self.store)?;
        let service = Service::start(program, self.limit, &self.traffic, store.url.as_deref())?;
        if let Some(users) = &self.overridden {
            service.override_limits(users)?;
        }
        Ok(Started {
            generator: Generator::new(&service.endpoint, &self.traffic)?,
            pids: Pids {
                service: Some(service.process.pid()),
                redis: store.pids(),
            },
            service,
            store,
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

struct Started {
    generator: Generator,
    pids: Pids,
    service: Service,
    store: Store,
}

/// So far, where they are known.
struct Totals {
    commands: Option<u64>,
    fallbacks: Option<u64>,
}

impl Started {
    fn totals(&self) -> Result<Totals> {
        Ok(Totals {
            commands: self.store.commands_processed()?,
            fallbacks: self
                .service
                .metrics_if_weir()?
                .map(|metrics| metrics.fallbacks),
        })
    }

    fn figures(&self, before: Totals, median: Median) -> Result<Figures> {
        self.service.ensure_calls_were_counted()?;
        let after = self.totals()?;
        Ok(Figures {
            redis_commands_per_call: growth(before.commands, after.commands)
                .map(|commands| commands as f64 / median.calls as f64),
            fallbacks: growth(before.fallbacks, after.fallbacks),
            resident_bytes: self.service.process.resident_bytes()?,
            median,
        })
    }
}

fn loads(started: &mut [Started]) -> Vec<(&mut Generator, &Pids)> {
    started
        .iter_mut()
        .map(|each| (&mut each.generator, &each.pids))
        .collect()
}

fn growth(before: Option<u64>, after: Option<u64>) -> Option<u64> {
    Some(after? - before?)
}
