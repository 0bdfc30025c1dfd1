//! `compare`: Weir and Limitador on the same work, one after the other.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};

use super::{STEADY_PACE, WeirBinary, chosen};
use crate::generator::{Pace, Traffic};
use crate::measure::Method;
use crate::report::format::{count, milliseconds};
use crate::report::{Row, chart, print_table, trial_cells};
use crate::servers::{Program, StoreKind};
use crate::trial::Trial;

#[derive(Args)]
pub struct Options {
    /// A limitador-server binary; without one, Weir is measured alone
    #[arg(long, value_name = "PATH")]
    limitador: Option<PathBuf>,
    /// Run only these scenarios
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<Scenario>,
    /// Write a bar chart of the rates, as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    #[command(flatten)]
    weir: WeirBinary,
    #[command(flatten)]
    traffic: Traffic,
    #[command(flatten)]
    method: Method,
}

#[derive(Clone, Copy, ValueEnum)]
enum Scenario {
    RedisOne,
    RedisThree,
    Flood,
    MemoryOne,
    MemoryThree,
    Latency,
    CounterSize,
}

impl Scenario {
    fn title(self) -> &'static str {
        match self {
            Self::RedisOne => "Redis, one limit",
            Self::RedisThree => "Redis, three limits",
            Self::Flood => "Redis, flood on 100 keys",
            Self::MemoryOne => "Memory, one limit",
            Self::MemoryThree => "Memory, three limits",
            Self::Latency => "Redis, p99 at 10,000/s",
            Self::CounterSize => "Redis, a counter with one hit",
        }
    }

    fn trial(self, traffic: &Traffic) -> Trial {
        let mut trial = Trial::new(traffic);
        if matches!(self, Self::MemoryOne | Self::MemoryThree) {
            trial.store = StoreKind::Memory;
        }
        match self {
            Self::RedisOne | Self::MemoryOne | Self::CounterSize => {}
            Self::RedisThree | Self::MemoryThree => trial.traffic.descriptors = 3,
            Self::Latency => trial.pace = STEADY_PACE,
            Self::Flood => {
                trial.traffic.keys = 100;
                // The warm-up exhausts this.
                trial.limit.amount = 10;
            }
        }
        trial
    }

    /// The scenario's headline figure, and any others beside it.
    fn measure(self, program: Program, options: &Options) -> Result<(Score, Option<Row>)> {
        let trial = self.trial(&options.traffic);
        if let Self::CounterSize = self {
            return Ok((Score::Bytes(trial.bytes_per_counter(program)?), None));
        }
        let figures = trial.run(program, &options.method)?;
        let run = &figures.median.run;
        let score = match trial.pace {
            Pace::ClosedLoop => Score::Rate(run.rate),
            Pace::PerSecond(_) => Score::Latency(run.tally.latency(0.99)),
        };
        Ok((score, Some(trial_cells(&figures))))
    }
}

#[derive(Clone, Copy)]
enum Score {
    Rate(f64),
    Latency(Duration),
    Bytes(u64),
}

impl Score {
    fn value(self) -> f64 {
        match self {
            Self::Rate(rate) => rate,
            Self::Latency(time) => time.as_secs_f64(),
            Self::Bytes(bytes) => bytes as f64,
        }
    }

    fn text(self) -> String {
        match self {
            Self::Rate(rate) => format!("{}/s", count(rate as u64)),
            Self::Latency(time) => milliseconds(time),
            Self::Bytes(bytes) => format!("{} B", count(bytes)),
        }
    }
}

/// Each service's name and score in one scenario.
struct Contest {
    title: &'static str,
    scores: Vec<(&'static str, Score)>,
}

impl Contest {
    fn row(&self) -> Row {
        let mut row = vec![("Work", self.title.into())];
        row.extend(self.scores.iter().map(|&(name, it)| (name, it.text())));
        if let [(_, weir), (_, limitador)] = self.scores[..] {
            let ratio = weir.value() / limitador.value();
            row.push(("Weir ÷ Limitador", format!("{ratio:.2}×")));
        }
        row
    }

    /// Only rates go in the chart.
    fn bars(&self) -> Option<chart::Group> {
        let bars = self.scores.iter().map(|&(name, score)| match score {
            Score::Rate(rate) => Some((name, rate)),
            _ => None,
        });
        Some(chart::Group {
            title: self.title.into(),
            bars: bars.collect::<Option<_>>()?,
        })
    }
}

pub fn run(options: &Options) -> Result<()> {
    let mut programs = vec![options.weir.program()];
    programs.extend(options.limitador.as_deref().map(Program::Limitador));

    let mut contests = Vec::new();
    let mut details = Vec::new();
    for scenario in chosen(&options.only) {
        let title = scenario.title();
        let mut scores = Vec::new();
        for &program in &programs {
            let name = program.name();
            eprintln!("{title}: {name}");
            let (score, cells) = scenario.measure(program, options)?;
            scores.push((name, score));
            let labels = vec![("Work", title.into()), ("Service", name.into())];
            details.extend(cells.map(|cells| [labels, cells].concat()));
        }
        contests.push(Contest { title, scores });
    }

    print_table(1, &contests.iter().map(Contest::row).collect::<Vec<_>>());
    print_table(2, &details);
    if let Some(path) = &options.chart {
        let groups: Vec<_> = contests.iter().filter_map(Contest::bars).collect();
        std::fs::write(
            path,
            chart::svg("Decisions a second", |rate| count(rate as u64), &groups),
        )
        .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
