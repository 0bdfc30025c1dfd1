//! One module for each subcommand, and the options that they share.

pub mod algorithms;
pub mod compare;
pub mod drive;
pub mod envoy;
pub mod faults;
pub mod pools;
pub mod pressure;
pub mod regions;
pub mod scale;
pub mod soak;
pub mod wide;

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use crate::generator::Pace;
use crate::servers::Program;

/// The load at which latency is measured.
const STEADY_PACE: Pace = Pace::per_second(10_000);

#[derive(Args)]
struct WeirBinary {
    /// The Weir binary to measure
    #[arg(long, value_name = "PATH", default_value = env!("CARGO_BIN_EXE_weir"))]
    weir: PathBuf,
}

impl WeirBinary {
    fn program(&self) -> Program<'_> {
        Program::Weir(&self.weir)
    }
}

#[derive(Args)]
struct EnvoyBinaries {
    /// The Envoy binary
    #[arg(long, value_name = "PATH", default_value = "envoy")]
    envoy: PathBuf,
    /// The module, from `cargo build --profile dist -p weir-envoy`
    #[arg(
        long,
        value_name = "PATH",
        default_value = "target/dist/libweir_envoy.so"
    )]
    library: PathBuf,
}

impl EnvoyBinaries {
    fn module(&self) -> Program<'_> {
        Program::Module {
            envoy: &self.envoy,
            library: &self.library,
        }
    }
}

/// What `--only` names, or else everything.
fn chosen<T: ValueEnum>(only: &[T]) -> &[T] {
    match only {
        [] => T::value_variants(),
        _ => only,
    }
}

/// The name that `--only` knows a choice by.
fn name(choice: &impl ValueEnum) -> String {
    let value = choice.to_possible_value().expect("no choice is skipped");
    value.get_name().into()
}
