//! `weir init` and `weir keygen`.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::output::{Format, print};

macro_rules! shipped {
    ($($path:literal),+ $(,)?) => { [$(($path, include_str!(concat!("../../", $path)))),+] };
}

const STARTERS: [(&str, &str); 13] = shipped![
    "config/api.yaml",
    "envoy/envoy.yaml",
    "config/edge.yaml",
    "envoy/ext_authz.yaml",
    "envoy/module.yaml",
    "config/llm.yaml",
    "envoy/llm.yaml",
    "config/login.yaml",
    "envoy/login.yaml",
    "config/tests/api.yaml",
    "config/tests/edge.yaml",
    "config/tests/llm.yaml",
    "config/tests/login.yaml",
];

#[derive(clap::Args)]
pub struct InitOptions {
    #[arg(default_value = ".")]
    folder: PathBuf,
}

pub fn init(options: &InitOptions) -> Result<ExitCode> {
    let files = STARTERS.map(|(name, text)| (options.folder.join(name), text));
    for (path, _) in &files {
        ensure!(
            path.symlink_metadata().is_err(),
            "{} exists already, so nothing was written",
            path.display()
        );
    }
    for (path, text) in &files {
        let write = path
            .parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| fs::write(path, text));
        write.with_context(|| format!("cannot write {}", path.display()))?;
        print(format_args!("Wrote {}", path.display()))?;
    }
    print(
        "\nIn that folder, run `weir`, and beside it `envoy -c envoy/envoy.yaml`. After an edit, run `weir test`.",
    )
}

#[derive(clap::Args)]
pub struct KeygenOptions {
    /// Whose key it is
    #[arg(long, default_value = "example")]
    account: String,
    /// The account's plan
    #[arg(long)]
    plan: Option<String>,
    /// The key's name [default: the start of its hash]
    #[arg(long)]
    id: Option<String>,
    #[command(flatten)]
    format: Format,
}

pub fn keygen(
    KeygenOptions {
        account,
        plan,
        id,
        format,
    }: KeygenOptions,
) -> Result<ExitCode> {
    let key = format!(
        "weir_{}",
        BASE64_URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>())
    );
    let sha256 = hex::encode(Sha256::digest(&key));
    let fields = [
        ("sha256", Some(&sha256)),
        ("id", id.as_ref()),
        ("account", Some(&account)),
        ("plan", plan.as_ref()),
    ];
    // A JSON string is a YAML string.
    let fields: Vec<_> = fields
        .iter()
        .filter_map(|(name, value)| Some(format!("{name}: {}", json!((*value)?))))
        .collect();
    let line = format!("- {{{}}}", fields.join(", "));
    let words = format!(
        "The key, which is shown only now:\n  {key}\n\nIts line, for authz.api_keys.keys:\n      {line}"
    );
    format.print(
        &json!({"key": key, "sha256": sha256, "yaml": line}),
        |_| words,
        true,
    )
}
