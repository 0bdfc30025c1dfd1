//! The flags of `weir serve`, as the fields of a config.

use std::num::NonZeroUsize;

use anyhow::{Result, anyhow, bail};
use clap::{Args, Command, FromArgMatches};
use serde_json::{Map, Value};

use crate::cli::serve::ServeOptions;
use crate::rules::nearest;

/// The starts of the names of those that only a gRPC server has a use for.
const FOR_THE_SIDECAR: [&str; 3] = ["grpc", "drain_", "max_connection_age"];

/// By default. Each has its own connection to every Redis server, and a host may have hundreds of threads.
const MAX_WORKERS: usize = 16;

/// By the names of the flags, with `_` for `-`. Each beats its `WEIR_*` variable.
#[derive(PartialEq)]
pub struct Settings {
    pub fields: Map<String, Value>,
    /// The host's own fields, for the hint on a misspelling.
    pub other_names: &'static [&'static str],
    /// How many will ask for decisions.
    pub host_threads: usize,
}

impl Settings {
    pub(super) fn options(&self) -> Result<ServeOptions> {
        let mut command = ServeOptions::augment_args(Command::new("weir").no_binary_name(true));
        let mut args = Vec::new();
        for (name, value) in &self.fields {
            self.check_name(&command, name)?;
            command = command.mut_arg(name, |flag| flag.env(None));
            let flag = format!("--{}", name.replace('_', "-"));
            for value in value
                .as_array()
                .map_or(std::slice::from_ref(value), Vec::as_slice)
            {
                match value {
                    Value::Bool(is_set) => args.extend(is_set.then(|| flag.clone())),
                    Value::String(text) => args.push(format!("{flag}={text}")),
                    Value::Number(number) => args.push(format!("{flag}={number}")),
                    _ => bail!("`{name}` needs a text, a number, or true or false"),
                }
            }
        }
        let matches = command.try_get_matches_from(args).map_err(without_usage)?;
        let mut options = ServeOptions::from_arg_matches(&matches)?;
        options.rules.defaults.for_module = true;
        let one_each = NonZeroUsize::new(self.host_threads.min(MAX_WORKERS));
        options.process.workers = options.process.workers.or(one_each);
        Ok(options)
    }

    fn check_name(&self, command: &Command, name: &str) -> Result<()> {
        let flags = || command.get_arguments().map(|flag| flag.get_id().as_str());
        if !flags().any(|flag| flag == name) {
            match nearest(name, flags().chain(self.other_names.iter().copied())) {
                Some(meant) => bail!("unknown setting `{name}`: did you mean `{meant}`?"),
                None => bail!("unknown setting `{name}`"),
            }
        }
        if FOR_THE_SIDECAR.iter().any(|start| name.starts_with(start)) {
            bail!("`{name}` is a setting of the sidecar only: the module serves no gRPC");
        }
        Ok(())
    }
}

fn without_usage(error: clap::Error) -> anyhow::Error {
    let text = error.to_string();
    let complaint = text.split("\n\n").next().unwrap_or_default();
    anyhow!("{}", complaint.trim_start_matches("error: "))
}
