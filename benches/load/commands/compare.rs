//! `compare`: Weir and its peers on the same work, with their runs interleaved.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use super::{STEADY_PACE, WeirBinary, chosen};
use crate::generator::{Api, Pace, Traffic};
use crate::measure::{Method, Run, Tally};
use crate::report::format::{count, milliseconds};
use crate::report::{Row, chart, print_table, trial_cells};
use crate::servers::{Program, StoreKind};
use crate::trial::{Figures, Trial};

#[derive(Args)]
pub struct Options {
    /// A limitador-server binary
    #[arg(long, value_name = "PATH")]
    limitador: Option<PathBuf>,
    /// envoyproxy/ratelimit's binary, which is run with pipelining and its local cache
    #[arg(long, value_name = "PATH")]
    ratelimit: Option<PathBuf>,
    /// Another build of Weir
    #[arg(long, value_name = "PATH")]
    baseline: Option<PathBuf>,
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
    LightLoad,
    CounterSize,
    ExtAuthz,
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
            Self::LightLoad => "Redis's CPU for a call, at 1,000/s",
            Self::CounterSize => "Redis, a counter with one hit",
            Self::ExtAuthz => "Redis, ext_authz",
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
            Self::LightLoad => trial.pace = Pace::per_second(1_000),
            Self::ExtAuthz => trial.traffic.api = Api::Authz,
            Self::Flood => {
                trial.traffic.keys = 100;
                // The warm-up exhausts this.
                trial.limit.amount = 10;
            }
        }
        trial
    }

    fn is_possible_for(self, program: Program) -> bool {
        match self {
            Self::ExtAuthz => program.is_weir(),
            Self::MemoryOne | Self::MemoryThree => !matches!(program, Program::Ratelimit(_)),
            _ => true,
        }
    }

    /// For each program, the scenario's headline figure, and any others beside it.
    fn measure(self, programs: &[Program], options: &Options) -> Result<Vec<(Score, Option<Row>)>> {
        let trial = self.trial(&options.traffic);
        if let Self::CounterSize = self {
            let size =
                |program: &Program| Ok((Score::Bytes(trial.bytes_per_counter(*program)?), None));
            return programs.iter().map(size).collect();
        }
        let trials: Vec<_> = programs.iter().map(|program| (&trial, *program)).collect();
        let score = |run: &Run| match self {
            Self::Latency => Score::Latency(run.tally.latency(0.99)),
            Self::LightLoad => Score::Micros(run.cpu[1].unwrap_or_default()),
            _ => Score::Rate(run.rate),
        };
        let all = Trial::run_in_turns(&trials, &options.method)?;
        for Figures {
            median, fallbacks, ..
        } in &all
        {
            let Tally {
                allowed, denied, ..
            } = median.run.tally;
            ensure!(median.errors == 0, "{} calls failed", median.errors);
            ensure!(
                fallbacks.unwrap_or(0) == 0,
                "Weir decided some calls without Redis, which is cheaper"
            );
            ensure!(
                (denied > allowed) == matches!(self, Self::Flood),
                "{allowed} calls were allowed, and {denied} denied"
            );
        }
        Ok(all
            .iter()
            .map(|figures| (score(&figures.median.run), Some(trial_cells(figures))))
            .collect())
    }
}

#[derive(Clone, Copy)]
enum Score {
    Rate(f64),
    Latency(Duration),
    Micros(f64),
    Bytes(u64),
}

impl Score {
    fn value(self) -> f64 {
        match self {
            Self::Rate(value) | Self::Micros(value) => value,
            Self::Latency(time) => time.as_secs_f64(),
            Self::Bytes(bytes) => bytes as f64,
        }
    }

    fn text(self) -> String {
        match self {
            Self::Rate(rate) => format!("{}/s", count(rate as u64)),
            Self::Latency(time) => milliseconds(time),
            Self::Micros(micros) => format!("{micros:.1} µs"),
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
    /// Each other service's score has Weir's ratio to it.
    fn row(&self, names: &[&'static str]) -> Row {
        let (_, weir) = self.scores[0];
        let cell = |name: &&'static str| {
            let text = match self.scores.iter().position(|(own, _)| own == name) {
                None => "–".into(),
                Some(0) => weir.text(),
                Some(index) => {
                    let (_, score) = self.scores[index];
                    format!("{} ({:.2}×)", score.text(), weir.value() / score.value())
                }
            };
            (*name, text)
        };
        let mut row = vec![("Work", self.title.into())];
        row.extend(names.iter().map(cell));
        row
    }

    /// Only rates that have a rival go in the chart.
    fn bars(&self) -> Option<chart::Group> {
        self.scores.get(1)?;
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
    let entrants = [
        Some(("Weir", options.weir.program())),
        options
            .limitador
            .as_deref()
            .map(|path| ("Limitador", Program::Limitador(path))),
        options
            .ratelimit
            .as_deref()
            .map(|path| ("envoyproxy/ratelimit", Program::Ratelimit(path))),
        options
            .baseline
            .as_deref()
            .map(|path| ("Baseline", Program::Weir(path))),
    ];
    let entrants = || entrants.into_iter().flatten();

    let mut contests = Vec::new();
    let mut details = Vec::new();
    for scenario in chosen(&options.only) {
        let title = scenario.title();
        eprintln!("{title}");
        let (names, programs): (Vec<_>, Vec<_>) = entrants()
            .filter(|(_, program)| scenario.is_possible_for(*program))
            .unzip();
        let mut scores = Vec::new();
        for (name, (score, cells)) in names.into_iter().zip(scenario.measure(&programs, options)?) {
            scores.push((name, score));
            let labels = vec![("Work", title.into()), ("Service", name.into())];
            details.extend(cells.map(|cells| [labels, cells].concat()));
        }
        contests.push(Contest { title, scores });
    }

    let names: Vec<_> = entrants().map(|(name, _)| name).collect();
    print_table(
        1,
        &contests
            .iter()
            .map(|contest| contest.row(&names))
            .collect::<Vec<_>>(),
    );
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
