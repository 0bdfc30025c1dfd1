use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::offline::{self, Offline};
use super::output::{self, Format, counted};
use crate::model::printable;
use crate::offline::timeline::{self, Failure, Suite};
use crate::rules::{Location, Problem, Rules};
use crate::source::{RulePath, Selection};

#[derive(clap::Args)]
pub struct Options {
    /// Files of tests, or folders of them
    #[arg(value_name = "FILE", default_value = "config/tests")]
    files: Vec<PathBuf>,
    /// In place of the rules that each file names. As for `weir check`. Repeatable [default: config]
    #[arg(long, value_name = "PATH")]
    rules: Vec<PathBuf>,
    #[command(flatten)]
    offline: Offline,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Report {
    ok: bool,
    tests: Vec<Tested>,
}

#[derive(Serialize)]
struct Tested {
    name: String,
    #[serde(flatten)]
    location: Location,
    failure: Option<Failure>,
}

pub fn run(options: Options) -> Result<ExitCode> {
    let mut tests = Vec::new();
    // Most files name the same rules as the one before, and those may be large.
    let mut loaded: Option<(Vec<PathBuf>, Rules)> = None;
    for path in &options.files {
        let files = RulePath::new(path, Selection::Yaml)
            .list()
            .with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(
            !files.is_empty(),
            "{} has no .yaml or .yml file",
            path.display()
        );
        for file in files {
            let (name, bytes) = offline::read(&file)?;
            for suite in timeline::read(&name, &bytes)? {
                let paths = rule_paths(&suite, &file, &options);
                let rules = match loaded.take().filter(|(known, _)| *known == paths) {
                    Some((_, rules)) => rules,
                    None => options.offline.load(&paths)?,
                };
                tests.extend(run_suite(&suite, &rules, &options)?);
                loaded = Some((paths, rules));
            }
        }
    }
    let ok = tests.iter().all(|test| test.failure.is_none());
    options.format.print(&Report { ok, tests }, in_words, ok)
}

fn rule_paths(suite: &Suite, file: &Path, options: &Options) -> Vec<PathBuf> {
    let folder = file.parent().unwrap_or(file);
    match (&options.rules[..], &suite.rules[..]) {
        ([], []) => vec!["config".into()],
        ([], named) => named.iter().map(|path| folder.join(path)).collect(),
        (given, _) => given.to_vec(),
    }
}

fn run_suite(suite: &Suite, rules: &Rules, options: &Options) -> Result<Vec<Tested>> {
    let domain = domain(suite, rules).map_err(|message| Problem {
        location: suite.location.clone(),
        message,
    })?;
    let tests = suite.tests.iter().map(|test| Tested {
        name: test.name.clone(),
        location: test.location.clone(),
        failure: timeline::run(
            test,
            domain,
            rules,
            options.offline.defaults.get().algorithm,
        ),
    });
    Ok(tests.collect())
}

fn domain<'a>(suite: &'a Suite, rules: &'a Rules) -> Result<&'a str, String> {
    match (&suite.domain, &rules.domain_names[..]) {
        (Some(name), _) if rules.domain(name.as_bytes()).is_some() => Ok(name),
        (Some(name), _) => Err(rules.why_no_domain(name)),
        (None, [only]) => Ok(only),
        (None, _) => Err("the rules have several domains, so this file needs `domain`".into()),
    }
}

fn in_words(report: &Report) -> String {
    let mut parts = Vec::new();
    for test in &report.tests {
        let Some(failure) = &test.failure else {
            continue;
        };
        let Failure {
            location,
            step,
            call,
            at,
            expected,
            got,
            decided_by,
        } = failure;
        parts.push(format!(
            "{location}: FAILED: {}\nStep {step}, call {call}, at {at}: expected {expected}, but got {got}\n{}",
            printable(test.name.as_bytes()),
            output::explanation(decided_by)
        ));
    }
    let all = counted(report.tests.len(), "test");
    parts.push(match parts.len() {
        0 => format!("OK: {all} passed"),
        failed => format!("{failed} of {all} failed"),
    });
    parts.join("\n\n")
}
