//! `algorithms`: what each kind of limit costs on Redis, beside the sliding window.

use anyhow::Result;
use clap::{Args, ValueEnum};

use super::{WeirBinary, chosen, name};
use crate::generator::{Api, Traffic};
use crate::measure::Method;
use crate::report::{print_table, trial_cells};
use crate::servers::{Algorithm, Sharing};
use crate::trial::Trial;

#[derive(Args)]
pub struct Options {
    /// Run only these, and the sliding window that they are compared with
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<Variant>,
    #[command(flatten)]
    weir: WeirBinary,
    #[command(flatten)]
    traffic: Traffic,
    #[command(flatten)]
    method: Method,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Variant {
    SlidingWindow,
    TokenBucket,
    LeakyBucket,
    FixedWindow,
    Concurrency,
    /// A reservation and its settlement, which are two calls
    Reserve,
    ExtAuthz,
    /// A sliding window, where as many other users have an override
    Overrides,
    /// A sliding window, where every user has one
    Overridden,
    /// A sliding window, of which every user is a member
    Pool,
}

impl Variant {
    fn trial(self, traffic: &Traffic) -> Trial {
        let mut trial = Trial::new(traffic);
        match self {
            Self::SlidingWindow => {}
            Self::TokenBucket => trial.limit.algorithm = Algorithm::TokenBucket,
            Self::LeakyBucket => trial.limit.algorithm = Algorithm::LeakyBucket,
            Self::FixedWindow => trial.limit.algorithm = Algorithm::FixedWindow,
            Self::Concurrency => trial.limit.algorithm = Algorithm::Concurrency,
            Self::Reserve => {
                trial.limit.algorithm = Algorithm::Reserving;
                trial.traffic.api = Api::Settled;
            }
            Self::ExtAuthz => trial.traffic.api = Api::Authz,
            Self::Pool => trial.limit.sharing = Some(Sharing::Pool),
            Self::Overrides | Self::Overridden => {
                let value_length = traffic.value_length + usize::from(self == Self::Overrides);
                trial.overridden = Some(Traffic {
                    value_length,
                    ..traffic.clone()
                });
            }
        }
        trial
    }
}

pub fn run(options: &Options) -> Result<()> {
    let mut variants = chosen(&options.only).to_vec();
    variants.retain(|&variant| variant != Variant::SlidingWindow);
    variants.insert(0, Variant::SlidingWindow);

    let trials: Vec<_> = variants
        .iter()
        .map(|variant| variant.trial(&options.traffic))
        .collect();
    let trials: Vec<_> = trials
        .iter()
        .map(|trial| (trial, options.weir.program()))
        .collect();
    let all = Trial::run_in_turns(&trials, &options.method)?;
    let mut rows = Vec::new();
    for (variant, figures) in variants.iter().zip(&all) {
        let share = 100.0 * figures.median.run.rate / all[0].median.run.rate;
        let mut row = vec![
            ("Limit", name(variant)),
            ("Of sliding window", format!("{share:.0} %")),
        ];
        row.extend(trial_cells(figures));
        rows.push(row);
    }
    print_table(1, &rows);
    Ok(())
}
