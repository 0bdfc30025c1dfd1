//! `pools`: floods beside quiet tenants, through two replicas.

use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;

use super::WeirBinary;
use crate::generator::{Answer, Generator, Outcome, Pace, Traffic};
use crate::report::chart::{self, Group};
use crate::report::{Row, print_table};
use crate::servers::{Algorithm, HEAVY_LENGTH, Limit, Redis, Service, Sharing};
use crate::windows::fullest_window;

/// Calls a second that just fill either pool.
const FULL_RATE: u32 = 1000;
const RATE: Limit = Limit::new(FULL_RATE, Duration::from_secs(1));
/// Each call keeps its slot until the lease lapses.
const SLOTS: Limit = Limit {
    algorithm: Algorithm::Concurrency,
    ..Limit::new(FULL_RATE / 5, Duration::from_millis(200))
};
const QUIET: Callers = Callers {
    tenants: 20,
    rate: FULL_RATE / 5,
    name_length: 10,
};
/// The second group starts this late, and use is judged from as long after that.
const SETTLING: Duration = Duration::from_millis(1500);

#[derive(Args)]
pub struct Options {
    /// Of each row
    #[arg(long, default_value = "6s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Write a chart here
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    #[command(flatten)]
    weir: WeirBinary,
}

/// Groups differ by the length of their names.
#[derive(Clone, Copy)]
struct Callers {
    tenants: u32,
    /// Of all together.
    rate: u32,
    name_length: usize,
}

#[derive(Clone, Copy)]
struct Case {
    limit: Limit,
    load: u32,
    is_sticky: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let (mut rows, mut weighed, mut groups) = (Vec::new(), Vec::new(), Vec::new());
    for (limit, load, is_sticky) in [RATE, SLOTS].into_iter().flat_map(|limit| {
        [
            (limit, 3, false),
            (limit, 3, true),
            (limit, 10, false),
            (limit, 10, true),
        ]
    }) {
        let case = Case {
            limit: Limit {
                sharing: Some(Sharing::Pool),
                ..limit
            },
            load,
            is_sticky,
        };
        for tenants in [1, 16] {
            let floods = Callers {
                tenants,
                rate: load * FULL_RATE,
                name_length: 13,
            };
            let answers = case.run(options, [QUIET, floods])?;
            let quiet = admitted(&answers[0]);
            let mut row = case.row(&answers);
            row.extend([
                ("Floods", tenants.to_string()),
                ("Quiet calls admitted", percent(quiet)),
            ]);
            rows.push(row);
            if options.chart.is_some() && limit.amount == RATE.amount && !is_sticky {
                let plain = Case {
                    limit: Limit {
                        sharing: Some(Sharing::Plain),
                        ..limit
                    },
                    ..case
                };
                groups.push(Group {
                    title: format!("{tenants} flooding, at {load}× the limit"),
                    bars: vec![
                        ("Pool", quiet),
                        (
                            "Shared limit",
                            admitted(&plain.run(options, [QUIET, floods])?[0]),
                        ),
                    ],
                });
            }
        }
        let flood = |name_length| Callers {
            tenants: 1,
            rate: load * FULL_RATE / 2,
            name_length,
        };
        let answers = case.run(options, [flood(HEAVY_LENGTH), flood(13)])?;
        let mut row = case.row(&answers);
        row.push((
            "Weight 3 to weight 1",
            format!(
                "{:.2}",
                settled_rate(&answers[0]) / settled_rate(&answers[1])
            ),
        ));
        weighed.push(row);
    }
    print_table(3, &rows);
    print_table(3, &weighed);
    if let Some(path) = &options.chart {
        std::fs::write(
            path,
            chart::svg("Quiet tenants' calls admitted", percent, &groups),
        )?;
    }
    Ok(())
}

impl Case {
    /// The answers to each group, from when both are calling.
    fn run(self, options: &Options, groups: [Callers; 2]) -> Result<[Vec<Answer>; 2]> {
        let redis = Redis::start()?;
        let start = || {
            Service::start(
                options.weir.program(),
                self.limit,
                &Traffic::default(),
                Some(&redis.url()),
            )
        };
        let replicas = [start()?, start()?];
        let started = Instant::now();
        let drive = |group: usize, replica: usize| {
            let Callers {
                tenants,
                rate,
                name_length,
            } = groups[group];
            let (keys, rate, value_length) = match (self.is_sticky, tenants) {
                (false, _) => (tenants, rate / 2, name_length),
                (true, 1) if replica == group => (1, rate, name_length),
                (true, 1) => return anyhow::Ok(Vec::new()),
                (true, _) => (tenants / 2, rate / 2, name_length + replica),
            };
            let traffic = Traffic {
                keys,
                value_length,
                seed: replica as u64,
                ..Traffic::default()
            };
            let delay = SETTLING * group as u32;
            thread::sleep(delay);
            let duration = options.duration + SETTLING - delay;
            let mut answers = Generator::new(&replicas[replica].endpoint, &traffic)?
                .record(Pace::per_second(rate), duration)?;
            answers.retain(|answer| answer.due >= started + SETTLING);
            Ok(answers)
        };
        thread::scope(|scope| {
            let threads = [0, 1]
                .map(|group| [0, 1].map(|replica| scope.spawn(move || drive(group, replica))));
            let [first, second] = threads.map(|threads| {
                let [one, other] =
                    threads.map(|thread| thread.join().expect("a generator does not panic"));
                anyhow::Ok([one?, other?].concat())
            });
            Ok([first?, second?])
        })
    }

    fn row(self, answers: &[Vec<Answer>; 2]) -> Row {
        let all: Vec<_> = answers
            .iter()
            .flatten()
            .map(|answer| Answer { key: 0, ..*answer })
            .collect();
        let pool = if self.limit.amount == RATE.amount {
            "Rate"
        } else {
            "Slots"
        };
        vec![
            ("Pool", pool.into()),
            ("Load", format!("{}×", self.load)),
            (
                "Tenants",
                if self.is_sticky { "Sticky" } else { "Spread" }.into(),
            ),
            ("Used", percent(settled_rate(&all) / f64::from(FULL_RATE))),
            (
                "Fullest",
                format!(
                    "{} of {}",
                    fullest_window(&all, self.limit.window),
                    self.limit.amount
                ),
            ),
        ]
    }
}

fn admitted(answers: &[Answer]) -> f64 {
    answers
        .iter()
        .filter(|answer| answer.outcome == Outcome::Allowed)
        .count() as f64
        / answers.len() as f64
}

/// Admitted calls a second, over whole windows, since a flood is admitted in bursts a window apart.
fn settled_rate(answers: &[Answer]) -> f64 {
    let times = || answers.iter().map(|answer| answer.due);
    let from = times().min().unwrap_or_else(Instant::now) + SETTLING;
    let seconds = (times().max().unwrap_or(from) - from).as_secs();
    let span = from..from + Duration::from_secs(seconds);
    let is_counted =
        |answer: &&Answer| span.contains(&answer.due) && answer.outcome == Outcome::Allowed;
    answers.iter().filter(is_counted).count() as f64 / seconds as f64
}

fn percent(part: f64) -> String {
    format!("{:.1} %", 100.0 * part)
}
