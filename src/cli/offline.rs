//! Input for the commands that read rules without serving them.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use super::DefaultOptions;
use crate::rules::{self, Defaults, Problem, Problems, RuleFile, Rules};
use crate::source::{Files, RulePath, Selection};
use crate::yaml;

const STANDARD_INPUT: &str = "-";

#[derive(clap::Args)]
pub struct Offline {
    #[command(flatten)]
    pub defaults: DefaultOptions,
    /// Read as envoyproxy/ratelimit does: files of any name, subfolders too, and no amount as 0
    #[arg(long)]
    all_files: bool,
}

#[derive(clap::Args)]
pub struct RulesOption {
    /// A rule file, a folder of them, or Kubernetes manifests. `-` is standard input. Repeatable
    #[arg(
        long,
        env = "WEIR_RULES",
        value_name = "PATH",
        default_value = "config",
        value_delimiter = ';',
        hide_env_values = true
    )]
    pub rules: Vec<PathBuf>,
    #[command(flatten)]
    pub offline: Offline,
}

impl RulesOption {
    pub fn load(&self) -> Result<Rules, Problems> {
        self.offline.load(&self.rules)
    }
}

impl Offline {
    pub fn load(&self, paths: &[PathBuf]) -> Result<Rules, Problems> {
        if paths
            .iter()
            .any(|path| path.to_string_lossy().contains("://"))
        {
            let message = "this command reads only files, and not etcd or xDS";
            return Err(Problem::in_file("rules", message).into());
        }
        let (piped, on_disk): (Vec<_>, Vec<_>) = paths
            .iter()
            .cloned()
            .partition(|path| path == STANDARD_INPUT);
        let selection = match self.all_files {
            true => Selection::All {
                with_hidden: true,
                with_namesakes: false,
            },
            false => Selection::Yaml,
        };
        let defaults = Defaults {
            may_omit_amount: self.all_files,
            ..self.defaults.get()
        };
        let on_disk = on_disk
            .into_iter()
            .map(|path| RulePath::new(path, selection));
        let mut found = Files::new(on_disk.collect(), defaults).load_with_manifests();
        if let Some(path) = piped.first() {
            let (name, bytes) = read(path)?;
            found.extend(RuleFile::find_all(&name, &bytes, defaults));
        }
        if let Some(path) = paths.first().filter(|_| found.is_empty()) {
            let message =
                "these are Kubernetes manifests, but no ConfigMap or Secret among them holds rules";
            return Err(Problem::in_file(&name(path), message).into());
        }
        rules::compile(&found.into_iter().map(Arc::new).collect::<Vec<_>>())
    }
}

fn name(path: &Path) -> String {
    if path == STANDARD_INPUT {
        "stdin".into()
    } else {
        path.display().to_string()
    }
}

/// A file's name and content. Several options may name standard input.
pub fn read(path: &Path) -> Result<(String, Vec<u8>), Problem> {
    static PIPED: LazyLock<Result<Vec<u8>, String>> =
        LazyLock::new(|| yaml::read_from(io::stdin()).map_err(|error| error.to_string()));
    let bytes = if path == STANDARD_INPUT {
        PIPED.clone()
    } else {
        yaml::read(path).map_err(|error| error.to_string())
    };
    match bytes {
        Ok(bytes) => Ok((name(path), bytes)),
        Err(error) => Err(Problem::in_file(
            &name(path),
            format!("cannot read it: {error}"),
        )),
    }
}
