//! Envoy with one worker, in front of a second Envoy as the app.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};

use super::process::{Process, bare_command, free_addresses};
use crate::generator::{DOMAIN, Endpoint};

#[derive(Clone, Copy)]
pub enum Limiter<'a> {
    None,
    /// It sends so many of `rules::FOR_PAGES`.
    Filter {
        service: SocketAddr,
        descriptors: usize,
    },
    /// Its settings come from the environment.
    Module(&'a Path),
}

pub struct Envoy {
    pub process: Process,
    pub endpoint: Endpoint,
    _listener: Listener,
}

/// It is in a file, so that it can be updated.
pub struct Listener {
    pub address: SocketAddr,
    file: PathBuf,
    filters: Vec<Value>,
    host: Value,
    _app: Option<Box<Envoy>>,
}

impl Envoy {
    pub fn start(binary: &Path, limiter: Limiter) -> Result<Self> {
        Self::spawn(|folder| Listener::proxy(binary, limiter, folder))
    }

    fn start_app(binary: &Path) -> Result<Self> {
        let answer = json!({"match": {"prefix": "/"}, "direct_response": {"status": 200, "body": {"inline_string": "OK"}}});
        Self::spawn(|folder| {
            let listener = Listener::new(folder, Vec::new(), json!({"routes": [answer]}), None)?;
            Ok((listener.command(binary, &[]), listener))
        })
    }

    fn spawn(set_up: impl FnOnce(&Path) -> Result<(Command, Listener)>) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let (command, listener) = set_up(folder.path())?;
        let mut process = Process::spawn(command, folder)?;
        process.wait_until("listen", || TcpStream::connect(listener.address).is_ok())?;
        Ok(Self {
            process,
            endpoint: Endpoint::plain(listener.address),
            _listener: listener,
        })
    }
}

impl Listener {
    /// It starts the app, and gives the command for the Envoy in front of it.
    pub fn proxy(binary: &Path, limiter: Limiter, folder: &Path) -> Result<(Command, Self)> {
        // With `direct_response` in place of an app, Envoy would make no rate limit call.
        let app = Envoy::start_app(binary)?;
        let mut clusters = vec![cluster(
            "app",
            app.endpoint.address.parse()?,
            "http_protocol_options",
        )];
        let mut host = json!({"routes": [{"match": {"prefix": "/"}, "route": {"cluster": "app"}}]});
        let filters = match limiter {
            Limiter::None => Vec::new(),
            Limiter::Filter {
                service,
                descriptors,
            } => {
                clusters.push(cluster("limiter", service, "http2_protocol_options"));
                host["rate_limits"] = rate_limits(descriptors);
                vec![rate_limit_filter()]
            }
            Limiter::Module(library) => vec![module_filter(library)],
        };
        let listener = Self::new(folder, filters, host, Some(app.into()))?;
        Ok((listener.command(binary, &clusters), listener))
    }

    fn new(
        folder: &Path,
        mut filters: Vec<Value>,
        mut host: Value,
        app: Option<Box<Envoy>>,
    ) -> Result<Self> {
        let [address] = free_addresses()?;
        filters.push(filter("http.router.v3.Router", json!({})));
        (host["name"], host["domains"]) = (json!("all"), json!(["*"]));
        let listener = Self {
            address,
            file: folder.join("listener.json"),
            filters,
            host,
            _app: app,
        };
        listener.update(0)?;
        Ok(listener)
    }

    /// Each revision makes Envoy build its filters again, and drain the old ones.
    pub fn update(&self, revision: u64) -> Result<()> {
        let manager = json!({
            "stat_prefix": "bench",
            "server_name": format!("r{revision}"),
            "use_remote_address": true,
            "http_filters": self.filters,
            "route_config": {"virtual_hosts": [self.host]},
        });
        let manager = filter(
            "network.http_connection_manager.v3.HttpConnectionManager",
            manager,
        );
        let listener = json!({
            "@type": "type.googleapis.com/envoy.config.listener.v3.Listener",
            "name": "bench",
            "address": socket_address(self.address),
            "filter_chains": [{"filters": [manager]}],
        });
        let draft = self.file.with_extension("draft");
        fs::write(&draft, json!({"resources": [listener]}).to_string())?;
        Ok(fs::rename(draft, &self.file)?)
    }

    fn command(&self, binary: &Path, clusters: &[Value]) -> Command {
        let config = json!({
            "node": {"id": "bench", "cluster": "bench"},
            "static_resources": {"clusters": clusters},
            "dynamic_resources": {"lds_config": {"path_config_source": {"path": self.file}}},
        });
        let mut command = bare_command(binary);
        command.args(
            "--concurrency 1 --disable-hot-restart --drain-time-s 5 --drain-strategy immediate"
                .split(' '),
        );
        command.arg("--config-yaml").arg(config.to_string());
        command
    }
}

fn rate_limits(descriptors: usize) -> Value {
    let action = |key: &&str| {
        let header = match *key {
            "remote_address" => return json!({"remote_address": {}}),
            "account" => "x-weir-account".into(),
            _ => format!(":{key}"),
        };
        json!({"request_headers": {"header_name": header, "descriptor_key": key}})
    };
    let sent = super::rules::FOR_PAGES[..descriptors].iter();
    sent.map(|keys| json!({"actions": keys.iter().map(action).collect::<Value>()}))
        .collect()
}

fn rate_limit_filter() -> Value {
    let settings = json!({
        "domain": DOMAIN,
        "timeout": "1s",
        // So that a failed call shows as an error, and not as a request that was allowed.
        "failure_mode_deny": true,
        "rate_limit_service": {
            "transport_api_version": "V3",
            "grpc_service": {"envoy_grpc": {"cluster_name": "limiter"}},
        },
    });
    filter("http.ratelimit.v3.RateLimit", settings)
}

fn module_filter(library: &Path) -> Value {
    let settings = json!({
        "dynamic_module_config": {"module": {"local": {"filename": library}}},
        "filter_name": "weir",
        "filter_config": {
            "@type": "type.googleapis.com/google.protobuf.Struct",
            "value": {"account_header": "x-weir-account"},
        },
    });
    filter("http.dynamic_modules.v3.DynamicModuleFilter", settings)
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
