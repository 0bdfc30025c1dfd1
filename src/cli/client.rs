//! The commands that talk to a running Weir.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::Method;
use reqwest::blocking::{Client, RequestBuilder, Response};

use super::compat;
use super::output::{self, Format, table};
use crate::counters::BackendStatus;
use crate::net::Address;
use crate::rules::Explanation;
use crate::server::{InspectRequest, Top};
use crate::telemetry::Ranked;

#[derive(clap::Args)]
pub struct AdminOptions {
    /// Weir's admin port
    #[arg(
        long,
        env = "WEIR_ADMIN",
        value_name = "ADDR",
        default_value = "127.0.0.1:6070"
    )]
    admin: Address,
    /// The token, if that port has one
    #[arg(
        long,
        env = "WEIR_ADMIN_TOKEN",
        value_name = "TOKEN",
        hide_env_values = true
    )]
    admin_token: Option<String>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct DescriptorOptions {
    domain: String,
    /// key=value,key=value
    descriptor: String,
    #[command(flatten)]
    admin: AdminOptions,
}

#[derive(clap::Args)]
pub struct HealthOptions {
    /// Weir's HTTP port
    #[arg(
        long,
        env = "WEIR_HTTP",
        value_name = "ADDR",
        default_value = "127.0.0.1:8080"
    )]
    http: Address,
}

fn call(
    address: &Address,
    method: Method,
    path: &str,
    fill: impl FnOnce(RequestBuilder) -> RequestBuilder,
) -> Result<Response> {
    let client = Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .timeout(Duration::from_secs(10));
    let (client, host) = match address {
        Address::Tcp(any) if any.ip().is_unspecified() => (
            client,
            SocketAddr::from((Ipv4Addr::LOCALHOST, any.port())).to_string(),
        ),
        Address::Tcp(address) => (client, address.to_string()),
        Address::Unix(socket) => (client.unix_socket(socket.clone()), "localhost".into()),
    };
    let request = fill(
        client
            .build()?
            .request(method, format!("http://{host}{path}")),
    );
    let response = request
        .send()
        .map_err(|error| anyhow::Error::new(error).root_cause().to_string())
        .map_err(anyhow::Error::msg);
    let response = response.with_context(|| format!("cannot reach Weir at {address}"))?;
    if !response.status().is_success() {
        let status = response.status();
        let body: serde_json::Value = response.json().unwrap_or_default();
        bail!(
            "{}",
            body["error"]
                .as_str()
                .map_or_else(|| format!("Weir answered {status}"), String::from)
        );
    }
    Ok(response)
}

impl AdminOptions {
    fn authorize(&self, request: RequestBuilder) -> RequestBuilder {
        self.admin_token
            .iter()
            .fold(request, |request, token| request.bearer_auth(token.trim()))
    }
}

pub fn about(
    action: &str,
    DescriptorOptions {
        domain,
        descriptor,
        admin,
    }: DescriptorOptions,
) -> Result<ExitCode> {
    let ask = |request| {
        admin
            .authorize(request)
            .json(&InspectRequest { domain, descriptor })
    };
    let explanation: Explanation =
        call(&admin.admin, Method::POST, &format!("/api/{action}"), ask)?.json()?;
    admin
        .format
        .print(&explanation, output::explanation, explanation.matched)
}

pub fn top(admin: &AdminOptions) -> Result<ExitCode> {
    let top: Top = call(&admin.admin, Method::GET, "/api/top", |request| {
        admin.authorize(request)
    })?
    .json()?;
    let section = |(count, ranking): (&str, &Vec<Ranked>)| {
        let rows = ranking.iter().map(|Ranked { count, label }| {
            [
                count.to_string(),
                label.domain.clone(),
                label.rule.clone(),
                label.descriptor.clone(),
            ]
        });
        let header = [count, "DOMAIN", "RULE", "DESCRIPTOR"].map(String::from);
        if ranking.is_empty() {
            format!("{count}  none")
        } else {
            table([header].into_iter().chain(rows))
        }
    };
    let in_words = |top: &Top| {
        let rankings = [
            ("DENIED", &top.most_denied),
            ("CALLS", &top.most_active),
            ("UNMATCHED", &top.unmatched),
        ];
        let troubles = top.redis.iter().filter_map(trouble);
        troubles
            .chain(rankings.map(section))
            .collect::<Vec<_>>()
            .join("\n\n")
    };
    admin.format.print(&top, in_words, true)
}

fn trouble(
    BackendStatus {
        name,
        mistake,
        failure,
        ..
    }: &BackendStatus,
) -> Option<String> {
    match (mistake, failure) {
        (Some(cause), _) => Some(format!(
            "{name} has never answered. This is a mistake in Weir's settings, and not an outage: {cause}"
        )),
        (None, cause) => Some(format!("{name} is down: {}", cause.as_ref()?)),
    }
}

pub fn health(options: &HealthOptions) -> Result<ExitCode> {
    let address = compat::http_address().unwrap_or_else(|| options.http.clone());
    call(&address, Method::GET, "/ready", |request| request).map(|_| ExitCode::SUCCESS)
}
