//! The way to a running Weir.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::Method;
use reqwest::blocking::{Client, RequestBuilder, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::compat;
use super::output::Format;
use crate::net::Address;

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
    pub format: Format,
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
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        Ok(self.open(name)?.json()?)
    }

    /// As `get`, for a body that is read as it arrives.
    pub fn open(&self, name: &str) -> Result<Response> {
        self.ask(Method::GET, name, |request| request)
    }

    pub fn post<T: DeserializeOwned>(&self, name: &str, body: &impl Serialize) -> Result<T> {
        let response = self.ask(Method::POST, name, |request| request.json(body))?;
        Ok(response.json()?)
    }

    fn ask(
        &self,
        method: Method,
        name: &str,
        fill: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let authorize = |request: RequestBuilder| match &self.admin_token {
            Some(token) => fill(request.bearer_auth(token.trim())),
            None => fill(request),
        };
        call(&self.admin, method, &format!("/api/{name}"), authorize)
    }
}

pub fn health(options: &HealthOptions) -> Result<ExitCode> {
    let address = compat::http_address().unwrap_or_else(|| options.http.clone());
    call(&address, Method::GET, "/ready", |request| request).map(|_| ExitCode::SUCCESS)
}
