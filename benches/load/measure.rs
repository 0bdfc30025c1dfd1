//! The method: a warm-up, then a few timed runs, of which the median is reported.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use hdrhistogram::Histogram;
use nix::unistd::Pid;

use crate::generator::{Answer, Generator, Outcome, Pace, at_least};
use crate::servers::process::cpu_time;

#[derive(Args)]
#[command(next_help_heading = "Method")]
pub struct Method {
    /// Load before the first run; 60s fills the counters of a limit per minute
    #[arg(long, default_value = "1s", value_parser = humantime::parse_duration)]
    warm_up: Duration,
    /// Length of each run
    #[arg(long, default_value = "2s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Runs to take the median of
    #[arg(long, default_value_t = 3, value_parser = at_least(1))]
    runs: usize,
}

/// The processes to charge CPU time to, where they are known.
#[derive(Default)]
pub struct Pids {
    pub service: Option<Pid>,
    pub redis: Vec<Pid>,
}

pub struct Run {
    pub tally: Tally,
    /// Decisions a second.
    pub rate: f64,
    /// Microseconds of CPU for each decision in the service, Redis and the generator.
    pub cpu: [Option<f64>; 3],
}

impl Method {
    pub fn warm_up(&self, generator: &mut Generator, pace: Pace) -> Result<()> {
        generator.run(pace, self.warm_up, |_| {})
    }

    /// In turns, as the runs are, so that none's counters run out while another warms up.
    pub fn warm_up_in_turns(
        &self,
        rivals: &mut [(&mut Generator, &Pids)],
        pace: Pace,
    ) -> Result<()> {
        let (end, turn) = (
            Instant::now() + self.warm_up,
            self.duration.min(self.warm_up),
        );
        loop {
            for (generator, _) in rivals.iter_mut() {
                generator.run(pace, turn, |_| {})?;
            }
            if Instant::now() >= end {
                return Ok(());
            }
        }
    }

    pub fn warm_median(
        &self,
        generator: &mut Generator,
        pace: Pace,
        pids: &Pids,
    ) -> Result<Median> {
        self.warm_up(generator, pace)?;
        self.median_run(generator, pace, pids)
    }

    /// The median by rate in a closed loop, and by p99 at a fixed rate.
    pub fn median_run(&self, generator: &mut Generator, pace: Pace, pids: &Pids) -> Result<Median> {
        let mut medians = self.interleaved(&mut [(generator, pids)], pace)?;
        Ok(medians.remove(0))
    }

    /// One run of each in turn, so that a change in the machine's speed falls on all alike.
    pub fn interleaved(
        &self,
        rivals: &mut [(&mut Generator, &Pids)],
        pace: Pace,
    ) -> Result<Vec<Median>> {
        let mut runs: Vec<Vec<Run>> = rivals.iter().map(|_| Vec::new()).collect();
        for _ in 0..self.runs {
            for ((generator, pids), runs) in rivals.iter_mut().zip(&mut runs) {
                runs.push(self.timed_run(generator, pace, pids)?);
            }
        }
        Ok(runs
            .into_iter()
            .map(|runs| Median::of(runs, pace))
            .collect())
    }

    fn timed_run(&self, generator: &mut Generator, pace: Pace, pids: &Pids) -> Result<Run> {
        let pids = [pids.service.as_slice(), &pids.redis, &[Pid::this()]];
        let cpu_times = || {
            pids.map(|pids| {
                pids.iter()
                    .filter_map(|&pid| cpu_time(pid))
                    .reduce(Duration::saturating_add)
            })
        };
        let mut tally = Tally::new();

        let (start, before) = (Instant::now(), cpu_times());
        generator.run(pace, self.duration, |answer| tally.record(answer))?;
        let (elapsed, after) = (start.elapsed(), cpu_times());

        ensure!(
            tally.decisions() > 0,
            "no call was decided ({} errors)",
            tally.errors
        );
        let decisions = tally.decisions() as f64;
        let cpu_of = |n: usize| Some((after[n]? - before[n]?).as_secs_f64() * 1e6 / decisions);
        Ok(Run {
            rate: decisions / elapsed.as_secs_f64(),
            cpu: std::array::from_fn(cpu_of),
            tally,
        })
    }
}

/// The median run, with the totals of all runs so that choosing one cannot hide an error.
pub struct Median {
    pub run: Run,
    pub calls: u64,
    pub errors: u64,
}

impl Median {
    fn of(mut runs: Vec<Run>, pace: Pace) -> Self {
        match pace {
            Pace::ClosedLoop => runs.sort_by(|a, b| a.rate.total_cmp(&b.rate)),
            Pace::PerSecond(_) => runs.sort_by_key(|run| run.tally.latency(0.99)),
        }
        Self {
            calls: runs.iter().map(|run| run.tally.calls()).sum(),
            errors: runs.iter().map(|run| run.tally.errors).sum(),
            run: runs.swap_remove(runs.len() / 2),
        }
    }
}

pub struct Tally {
    pub allowed: u64,
    pub denied: u64,
    pub errors: u64,
    /// Of every call: leaving out those that timed out would flatter the tail.
    nanoseconds: Histogram<u64>,
}

impl Tally {
    pub fn new() -> Self {
        const AN_HOUR: u64 = 3_600_000_000_000;
        Self {
            allowed: 0,
            denied: 0,
            errors: 0,
            nanoseconds: Histogram::new_with_max(AN_HOUR, 3).expect("the bounds are valid"),
        }
    }

    pub fn of(answers: &[Answer]) -> Self {
        let mut tally = Self::new();
        answers.iter().for_each(|&answer| tally.record(answer));
        tally
    }

    pub fn record(&mut self, answer: Answer) {
        match answer.outcome {
            Outcome::Allowed => self.allowed += 1,
            Outcome::Denied => self.denied += 1,
            Outcome::Error => self.errors += 1,
        }
        let latency = answer.received - answer.due;
        self.nanoseconds
            .saturating_record(latency.as_nanos() as u64);
    }

    pub fn decisions(&self) -> u64 {
        self.allowed + self.denied
    }

    pub fn calls(&self) -> u64 {
        self.decisions() + self.errors
    }

    pub fn latency(&self, quantile: f64) -> Duration {
        Duration::from_nanos(self.nanoseconds.value_at_quantile(quantile))
    }
}
