//! The command line.

mod check;
mod client;
mod compat;
mod explain;
mod offline;
mod output;
mod override_list;
mod overrides;
mod replay;
pub mod serve;
mod setup;
mod test;
mod top;
mod usage;

use std::io::Write;
use std::process::ExitCode;

use clap::builder::BoolishValueParser;
use clap::{CommandFactory, Parser, Subcommand};

use self::compat::Launch;
use self::output::print;
use self::serve::ServeOptions;
use crate::model::{Algorithm, FailurePolicy};
use crate::rules::{self, Defaults};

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

macro_rules! examples {
    ($($line:literal),+) => { concat!("Examples:", $("\n  weir ", $line),+) };
}

#[derive(Subcommand)]
enum Command {
    /// Answer Envoy's calls
    #[command(after_help = examples!("serve", "serve --rules /etc/weir --redis redis://redis:6379 --grpc 0.0.0.0:8081"))]
    Serve(Box<ServeOptions>),
    /// Write starter rule files, their tests, and the Envoy configs that go with them
    #[command(after_help = examples!("init", "init my-gateway"))]
    Init(setup::InitOptions),
    /// Validate rules, and report every problem
    #[command(after_help = examples!("check config/", "check config/ --envoy envoy/envoy.yaml", "check - --envoy - < manifests.yaml"))]
    Check(check::Options),
    /// Show which rule a descriptor matches, or why none does
    #[command(after_help = examples!("explain api path=/login,user=ann", "explain edge --method POST --path /login --header 'x-api-key: KEY'"))]
    Explain(explain::Options),
    /// Run timelines of calls against rules, on a virtual clock
    #[command(after_help = examples!("test", "test limits.test.yaml --rules limits.yaml"))]
    Test(test::Options),
    /// Show whom a change of rules would hit, from an audit log
    #[command(after_help = examples!("replay audit.log --rules config/", "replay a.log b.log --rules next/ --max-calls 0.1%"))]
    Replay(replay::Options),
    /// Show who is denied, and by which limit, on every replica
    #[command(after_help = examples!("top", "top tenant=acme", "top --json"))]
    Top(top::Options),
    /// Show what a descriptor has used and has left, on a running Weir
    #[command(after_help = examples!("usage api user=ann", "usage api user=ann --json --admin 127.0.0.1:6070"))]
    Usage(usage::Options),
    /// Forget a descriptor's usage and penalties, but not its quotas, on every replica
    #[command(after_help = examples!("reset api path=/login,user=ann", "reset api tenant=acme --limit monthly"))]
    Reset(usage::ResetOptions),
    /// Change one limit for one caller, for a time
    #[command(after_help = examples!("override api tenant=acme --limit rate --amount 900 --for 2d --reason launch"))]
    Override(overrides::OverrideOptions),
    /// Refuse every call that has these entries, for a time
    #[command(after_help = examples!("block api tenant=evil --for 1h --reason scraping"))]
    Block(overrides::BlockOptions),
    /// List the overrides and blocks in force
    #[command(after_help = examples!("overrides", "overrides --json"))]
    Overrides(client::AdminOptions),
    /// End the block and the overrides that commands have set for these entries
    #[command(after_help = examples!("lift api tenant=evil", "lift api tenant=acme --limit rate"))]
    Lift(overrides::LiftOptions),
    /// Make an API key, and its line for the rules
    #[command(after_help = examples!("keygen --account acme --plan pro --id ci"))]
    Keygen(setup::KeygenOptions),
    /// Exit with 0 if the Weir on this machine is ready
    #[command(after_help = examples!("health --http 127.0.0.1:8080"))]
    Health(client::HealthOptions),
    /// Print the JSON Schema of rule files, for editors
    #[command(after_help = examples!("schema > rules.schema.json"))]
    Schema,
    /// Print a shell's completion script
    #[command(after_help = examples!("completions bash > /etc/bash_completion.d/weir"))]
    Completions { shell: clap_complete::Shell },
}

pub fn run() -> ExitCode {
    let launch = Launch::new(std::env::args_os().collect(), Cli::command());
    let cli = Cli::parse_from(&launch.args);
    let outcome = match cli.command.unwrap_or(Command::Serve(cli.serve.into())) {
        Command::Serve(options) if launch.is_ratelimit => {
            compat::as_ratelimit(*options, &launch).and_then(serve::run)
        }
        Command::Serve(options) => serve::run(*options),
        Command::Init(options) => setup::init(&options),
        Command::Check(options) => check::run(options),
        Command::Explain(options) => explain::run(options),
        Command::Test(options) => test::run(options),
        Command::Replay(options) => replay::run(options),
        Command::Top(options) => top::run(options),
        Command::Usage(options) => usage::usage(options),
        Command::Reset(options) => usage::reset(options),
        Command::Override(options) => overrides::set(options),
        Command::Block(options) => overrides::block(options),
        Command::Overrides(options) => override_list::run(&options),
        Command::Lift(options) => overrides::lift(options),
        Command::Keygen(options) => setup::keygen(options),
        Command::Health(options) => client::health(&options),
        Command::Schema => print(format_args!("{:#}", rules::schema::json_schema())),
        Command::Completions { shell } => completions(shell),
    };
    outcome.unwrap_or_else(|error| {
        let _ = writeln!(std::io::stderr(), "{error:#}");
        ExitCode::FAILURE
    })
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "weir", &mut script);
    print(String::from_utf8(script)?)
}

#[derive(clap::Args, Clone, Copy)]
pub struct DefaultOptions {
    /// For limits that name no algorithm. fixed_window resets on the clock, as envoyproxy/ratelimit does
    #[arg(
        long,
        env = "WEIR_DEFAULT_ALGORITHM",
        value_name = "NAME",
        default_value = "sliding_window"
    )]
    default_algorithm: Windowed,
    /// While Redis is slow or down, for rules that name no policy
    #[arg(
        long,
        env = "WEIR_ON_STORE_FAILURE",
        value_name = "POLICY",
        default_value = "local"
    )]
    on_store_failure: FailurePolicy,
    /// Read rules as the Envoy module does: `authz` may reach concurrency limits and reservations.
    /// ext_authz refuses the calls of such a domain
    #[arg(long, env = "WEIR_FOR_MODULE", value_parser = BoolishValueParser::new())]
    pub for_module: bool,
}

#[derive(clap::ValueEnum, Clone, Copy)]
#[value(rename_all = "snake_case")]
enum Windowed {
    SlidingWindow,
    FixedWindow,
}

impl DefaultOptions {
    fn get(self) -> Defaults {
        Defaults {
            algorithm: match self.default_algorithm {
                Windowed::SlidingWindow => Algorithm::SlidingWindow,
                Windowed::FixedWindow => Algorithm::FixedWindow,
            },
            on_store_failure: self.on_store_failure,
            may_omit_amount: false,
            for_module: self.for_module,
        }
    }
}
