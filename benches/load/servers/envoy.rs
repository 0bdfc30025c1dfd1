//! Envoy with one worker, in front of an app that does nothing.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};

use super::http::start_app;
use super::process::{Process, free_addresses};
use crate::generator::{DOMAIN, Endpoint};

pub struct Envoy {
    pub process: Process,
    pub endpoint: Endpoint,
}

impl Envoy {
    /// Without a `limiter`, it has no rate limit filter.
    pub fn start(binary: &Path, limiter: Option<SocketAddr>) -> Result<Self> {
        // With `direct_response` in place of an app, Envoy would make no rate limit call.
        let app = start_app()?;
        let [address] = free_addresses()?;
        let folder = tempfile::tempdir()?;
        let file = folder.path().join("envoy.json");
        fs::write(&file, config(address, app, limiter).to_string())?;

        let mut command = Command::new(binary);
        command
            .args([
                "--concurrency",
                "1",
                "--disable-hot-restart",
                "--config-path",
            ])
            .arg(file);
        let mut process = Process::spawn(command, folder)?;
        process.wait_until("listen", || TcpStream::connect(address).is_ok())?;
        Ok(Self {
            process,
            endpoint: Endpoint::plain(address),
        })
    }
}

fn config(address: SocketAddr, app: SocketAddr, limiter: Option<SocketAddr>) -> Value {
    let mut filters = vec![filter("http.router.v3.Router", json!({}))];
    let mut clusters = vec![cluster("app", app, "http_protocol_options")];
    if let Some(limiter) = limiter {
        filters.insert(0, rate_limit_filter());
        clusters.push(cluster("limiter", limiter, "http2_protocol_options"));
    }
    let manager = json!({
        "stat_prefix": "bench",
        "http_filters": filters,
        "route_config": {"virtual_hosts": [{
            "name": "app",
            "domains": ["*"],
            "routes": [{"match": {"prefix": "/"}, "route": {"cluster": "app"}}],
            "rate_limits": [{"actions": [{"request_headers": {"header_name": "x-user-id", "descriptor_key": "user"}}]}],
        }]},
    });
    let manager = filter(
        "network.http_connection_manager.v3.HttpConnectionManager",
        manager,
    );
    let listener =
        json!({"address": socket_address(address), "filter_chains": [{"filters": [manager]}]});
    json!({"static_resources": {"listeners": [listener], "clusters": clusters}})
}

fn rate_limit_filter() -> Value {
    let settings = json!({
        "domain": DOMAIN,
        "timeout": "0.05s",
        // So that a failed call shows as an error, and not as a request that was allowed.
        "failure_mode_deny": true,
        "rate_limit_service": {
            "transport_api_version": "V3",
            "grpc_service": {"envoy_grpc": {"cluster_name": "limiter"}},
        },
    });
    filter("http.ratelimit.v3.RateLimit", settings)
}

fn filter(kind: &str, mut settings: Value) -> Value {
    settings["@type"] = format!("type.googleapis.com/envoy.extensions.filters.{kind}").into();
    json!({"name": kind, "typed_config": settings})
}

fn cluster(name: &str, address: SocketAddr, protocol: &str) -> Value {
    const OPTIONS: &str = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";
    json!({
        "name": name,
        "typed_extension_protocol_options": {
            OPTIONS: {"@type": format!("type.googleapis.com/{OPTIONS}"), "explicit_http_config": {protocol: {}}},
        },
        "load_assignment": {
            "cluster_name": name,
            "endpoints": [{"lb_endpoints": [{"endpoint": {"address": socket_address(address)}}]}],
        },
    })
}

fn socket_address(address: SocketAddr) -> Value {
    json!({"socket_address": {"address": address.ip().to_string(), "port_value": address.port()}})
}
