//! The command line.

mod check;
mod options;
mod serve;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use self::options::ServeOptions;

/// An exact, fast rate limit service for Envoy.
///
/// With no command, Weir serves: the rules in config/, counters in memory, loopback only.
#[derive(Parser)]
#[command(name = "weir", version, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    serve: ServeOptions,
}

#[derive(Subcommand)]
enum Command {
    /// Answer Envoy's calls
    #[command(
        after_help = "Examples:\n  weir serve\n  weir serve --rules /etc/weir --redis redis://redis:6379 --grpc 0.0.0.0:8081"
    )]
    Serve(Box<ServeOptions>),
    /// Validate rules, and report every problem
    #[command(after_help = "Examples:\n  weir check config/\n  weir check base.yaml tenants/")]
    Check(check::Options),
    /// Print the JSON Schema of rule files, for editors
    Schema,
}

pub fn run() -> ExitCode {
    let cli = Cli::parse();
    let outcome = match cli.command.unwrap_or(Command::Serve(cli.serve.into())) {
        Command::Serve(options) => block_on(serve::run(*options)),
        Command::Check(options) => check::run(options),
        Command::Schema => print(format_args!("{:#}", crate::rules::schema::json_schema())),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("{error:#}");
        ExitCode::FAILURE
    })
}

fn block_on(command: impl Future<Output = anyhow::Result<ExitCode>>) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(command);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

/// Unlike `println!`, it takes a reader that stops early, such as `head`, in its stride.
fn print(text: impl std::fmt::Display) -> anyhow::Result<ExitCode> {
    use std::io::{ErrorKind, Write, stdout};
    match writeln!(stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}
