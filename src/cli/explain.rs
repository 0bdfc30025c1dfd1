use std::process::ExitCode;

use anyhow::Context;
use serde::Serialize;

use super::offline::RulesOption;
use super::output::{self, Format};
use crate::authz::{Caller, HttpRequest, Pair};
use crate::model::{Descriptor, Entry, printable};
use crate::rules::{Explanation, Rules};

#[derive(clap::Args)]
pub struct Options {
    domain: String,
    /// key=value,key=value
    #[arg(required_unless_present = "path", conflicts_with = "RequestOptions")]
    descriptor: Option<Descriptor>,
    #[command(flatten)]
    rules: RulesOption,
    #[command(flatten)]
    format: Format,
    #[command(flatten, next_help_heading = "A request, as ext_authz would see it")]
    request: RequestOptions,
}

#[derive(clap::Args)]
struct RequestOptions {
    #[arg(long)]
    path: Option<String>,
    #[arg(long, default_value = "GET")]
    method: String,
    /// Repeatable
    #[arg(long, short = 'H', value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// The TCP peer's address
    #[arg(long, default_value = "192.0.2.1")]
    peer: std::net::IpAddr,
    /// A context extension of the route. Repeatable
    #[arg(long, value_name = "NAME=VALUE")]
    context: Vec<Descriptor>,
}

/// Not for clap, which would quote a mistyped header, key and all.
fn header(text: &str) -> anyhow::Result<Entry> {
    let (name, value) = text
        .split_once(':')
        .context("--header must be written NAME: VALUE")?;
    Ok(Entry {
        key: name.trim().to_lowercase().into(),
        value: value.trim().to_owned().into(),
    })
}

fn pair(entry: &Entry) -> Pair<'_> {
    (&entry.key, &entry.value)
}

#[derive(Serialize)]
struct ExplainedRequest {
    caller: String,
    descriptors: Vec<Explanation>,
}

pub fn run(options: Options) -> anyhow::Result<ExitCode> {
    let rules = options.rules.load()?;
    if let Some(descriptor) = options.descriptor {
        let explanation = rules.explain(&options.domain, &descriptor);
        return options
            .format
            .print(&explanation, output::explanation, true);
    }
    let in_words = |request: &ExplainedRequest| {
        let descriptors = request.descriptors.iter().map(output::explanation);
        [format!("Caller      {}", request.caller)]
            .into_iter()
            .chain(descriptors)
            .collect::<Vec<_>>()
            .join("\n\n")
    };
    options.format.print(
        &explain_request(&rules, options.domain, options.request)?,
        in_words,
        true,
    )
}

fn explain_request(
    rules: &Rules,
    domain: String,
    options: RequestOptions,
) -> anyhow::Result<ExplainedRequest> {
    let (peer, method, path) = (
        options.peer.to_string(),
        options.method.to_uppercase(),
        options.path.unwrap_or_default(),
    );
    let headers: Vec<_> = options
        .header
        .iter()
        .map(|text| header(text))
        .collect::<Result<_, _>>()?;
    let context = options
        .context
        .iter()
        .flat_map(|context| &context.entries)
        .map(pair);
    let mut request = HttpRequest {
        peer: peer.as_bytes(),
        method: method.as_bytes(),
        path: path.as_bytes(),
        headers: headers.iter().map(pair).collect(),
        context: [(&b"domain"[..], domain.as_bytes())]
            .into_iter()
            .chain(context)
            .collect(),
        is_in_module: true,
        ..HttpRequest::default()
    };
    request.host = request.header(b"host").unwrap_or_default();
    let authz = request
        .to_authz_request(rules)
        .map_err(anyhow::Error::msg)?;
    let caller = match &authz.caller {
        Caller::Known(identity) => {
            let facts = [
                ("account", Some(identity.account())),
                ("plan", identity.plan()),
                ("key", identity.key_id()),
            ];
            facts
                .iter()
                .filter_map(|(name, value)| Some(format!("{name} {}", printable((*value)?))))
                .collect::<Vec<_>>()
                .join(", ")
        }
        Caller::Anonymous => "anonymous".into(),
        Caller::Preflight => "a CORS preflight, which needs no key".into(),
        Caller::Refused => "refused with 401, after the limits below".into(),
    };
    Ok(ExplainedRequest {
        caller,
        descriptors: authz
            .descriptors
            .iter()
            .map(|descriptor| rules.explain(&authz.domain, descriptor))
            .collect(),
    })
}
