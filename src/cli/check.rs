use std::path::PathBuf;
use std::process::ExitCode;

use super::print;
use crate::rules;
use crate::source::Files;

#[derive(clap::Args)]
pub struct Options {
    /// Files, or folders of .yaml and .yml files. They are checked together, as they would be served
    #[arg(value_name = "PATH", default_value = "config")]
    paths: Vec<PathBuf>,
}

pub fn run(options: Options) -> anyhow::Result<ExitCode> {
    let rules = match rules::compile(&Files::new(options.paths).load()) {
        Ok(rules) => rules,
        Err(problems) => {
            problems.0.iter().for_each(|problem| eprintln!("{problem}"));
            return Ok(ExitCode::FAILURE);
        }
    };
    for note in &rules.notes {
        eprintln!("{}: note: {}", note.place, note.message);
    }
    let (count, domains) = (rules.written().count(), rules.domains().len());
    print(format_args!("OK: {} in {}, version {}", counted(count, "rule"), counted(domains, "domain"), rules.version))
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
