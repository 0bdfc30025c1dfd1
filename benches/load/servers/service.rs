//! A rate limit service, with its default settings unless its `Program` says otherwise.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::envoy::{Limiter, Listener};
use super::http::{get, post};
use super::metrics::Metrics;
use super::process::{PROCESS_TIMEOUT, Process, bare_command, free_addresses};
use super::rules::{self, Limit};
use crate::generator::{Api, DOMAIN, Endpoint, Traffic, Transport};

/// Scraping takes CPU from the service, so it must not be constant.
const SCRAPE_INTERVAL: Duration = Duration::from_millis(25);

#[derive(Clone, Copy)]
pub enum Program<'a> {
    Weir(&'a Path),
    /// With the settings of the Kubernetes sidecar.
    Sidecar(&'a Path),
    /// Weir inside Envoy, for `Api::Page`.
    Module {
        envoy: &'a Path,
        library: &'a Path,
    },
    Limitador(&'a Path),
    /// envoyproxy/ratelimit, tuned. It needs Redis.
    Ratelimit(&'a Path),
}

impl Program<'_> {
    pub fn is_weir(self) -> bool {
        !matches!(self, Self::Limitador(_) | Self::Ratelimit(_))
    }
}

pub struct Service {
    pub process: Process,
    /// Where the traffic that it was started for should go.
    pub endpoint: Endpoint,
    pub rules_file: PathBuf,
    pub time_to_ready: Duration,
    /// Only for the module.
    pub listener: Option<Listener>,
    rules: String,
    http: SocketAddr,
    admin: SocketAddr,
    is_weir: bool,
}

impl Service {
    /// Without a Redis URL, the service counts in memory.
    pub fn start(
        program: Program,
        limit: Limit,
        traffic: &Traffic,
        redis: Option<&str>,
    ) -> Result<Self> {
        let [grpc, http, admin] = free_addresses()?;
        let folder = tempfile::tempdir()?;
        // Apart from the log, so that a service that watches the rules' folder is not disturbed.
        let rules_folder = folder.path().join("rules");
        fs::create_dir(&rules_folder)?;
        let rules_file = rules_folder.join("rules.yaml");

        let mut listener = None;
        let (command, rules, endpoint, ready_path) = match program {
            Program::Weir(binary) | Program::Sidecar(binary) => {
                let mut command = bare_command(binary);
                command.args(["serve", "--rules"]).arg(&rules_file);
                if let Program::Sidecar(_) = program {
                    command.args(["--workers=1", "--max-counters=200000"]);
                }
                let endpoint = listen(&mut command, traffic.transport, grpc, folder.path())?;
                command.arg(format!("--http={http}"));
                command.arg(format!("--admin={admin}"));
                command.args(redis.map(|url| format!("--redis={url}")));
                (command, rules::weir(limit, traffic), endpoint, "/ready")
            }
            Program::Module { envoy, library } => {
                let (mut command, own) =
                    Listener::proxy(envoy, Limiter::Module(library), folder.path())?;
                command.env("WEIR_RULES", &rules_file);
                command
                    .env("WEIR_HTTP", http.to_string())
                    .env("WEIR_ADMIN", admin.to_string());
                command.envs(redis.map(|url| ("WEIR_REDIS", url)));
                let endpoint = Endpoint::plain(listener.insert(own).address);
                (command, rules::weir(limit, traffic), endpoint, "/ready")
            }
            Program::Limitador(binary) => {
                let mut command = bare_command(binary);
                command.arg(format!("--rls-ip={}", grpc.ip()));
                command.arg(format!("--rls-port={}", grpc.port()));
                command.arg(format!("--http-ip={}", http.ip()));
                command.arg(format!("--http-port={}", http.port()));
                command.arg(&rules_file);
                command.args(redis.map_or(vec!["memory"], |url| vec!["redis", url]));
                (
                    command,
                    rules::limitador(limit, traffic),
                    Endpoint::plain(grpc),
                    "/status",
                )
            }
            Program::Ratelimit(binary) => {
                let redis = redis.context("envoyproxy/ratelimit needs Redis")?;
                let command = ratelimit(binary, folder.path(), redis, [grpc, http, admin]);
                (
                    command,
                    rules::ratelimit(limit)?,
                    Endpoint::plain(grpc),
                    "/healthcheck",
                )
            }
        };
        fs::write(&rules_file, &rules)?;
        let is_weir = program.is_weir();
        let endpoint = match traffic.api {
            Api::Json => Endpoint::plain(http),
            _ => endpoint,
        };

        let start = Instant::now();
        let mut process = Process::spawn(command, folder)?;
        // Its HTTP port may open before a peer's gRPC port, or Envoy's listener.
        let other_port = listener
            .as_ref()
            .map(|it| it.address)
            .or((!is_weir).then_some(grpc));
        process.wait_until("become ready", || {
            get(http, ready_path).is_ok()
                && other_port.is_none_or(|port| TcpStream::connect(port).is_ok())
        })?;
        let service = Self {
            process,
            endpoint,
            rules_file,
            time_to_ready: start.elapsed(),
            listener,
            rules,
            http,
            admin,
            is_weir,
        };
        // Weir is ready even while Redis is down, and would decide the first calls without it.
        if is_weir && redis.is_some() {
            service.wait_for_redis()?;
        }
        Ok(service)
    }

    /// Swaps in rules that differ from those of any other `revision`, but limit the calls as before.
    pub fn revise_rules(&self, revision: u64) -> Result<()> {
        let draft = self.rules_file.with_extension("draft");
        fs::write(&draft, self.rules.clone() + &rules::revision(revision))?;
        Ok(fs::rename(draft, &self.rules_file)?)
    }

    /// By command, for each of the traffic's users.
    pub fn override_limits(&self, traffic: &Traffic) -> Result<()> {
        for key in 0..traffic.keys {
            let (descriptor, amount) = (
                format!("user={}", traffic.user(key)),
                Limit::NEVER_REACHED.amount + 1,
            );
            let order = serde_json::json!({"domain": DOMAIN, "descriptor": descriptor, "limit": rules::NAME, "amount": amount, "for": "1h"});
            post(self.admin, "/api/override", &order.to_string())?;
        }
        Ok(())
    }

    pub fn metrics_page(&self) -> Result<String> {
        get(self.http, "/metrics")
    }

    pub fn metrics(&self) -> Result<Metrics> {
        Ok(Metrics::parse(&self.metrics_page()?))
    }

    pub fn metrics_if_weir(&self) -> Result<Option<Metrics>> {
        self.is_weir.then(|| self.metrics()).transpose()
    }

    pub fn wait_for(&self, goal: &str, is_done: impl Fn(Metrics) -> bool) -> Result<()> {
        let start = Instant::now();
        while !is_done(self.metrics()?) {
            ensure!(start.elapsed() < PROCESS_TIMEOUT, "Weir did not {goal}");
            sleep(SCRAPE_INTERVAL);
        }
        Ok(())
    }

    pub fn wait_for_redis(&self) -> Result<()> {
        self.wait_for("reach Redis", |metrics| metrics.store_up)
    }

    /// The time from now until Redis is up and makes every decision for two seconds on end. One late
    /// reply long after that is no part of the recovery.
    pub fn time_until_redis_decides(&self, end: Instant) -> Result<Option<Duration>> {
        let start = Instant::now();
        let mut since = None;
        let mut fallbacks = None;
        while Instant::now() < end {
            let metrics = self.metrics()?;
            let fell_back = fallbacks.is_some_and(|before| metrics.fallbacks > before);
            fallbacks = Some(metrics.fallbacks);
            if metrics.store_up && !fell_back {
                if *since.get_or_insert(start.elapsed()) + Duration::from_secs(2) <= start.elapsed()
                {
                    break;
                }
            } else {
                since = None;
            }
            sleep(2 * SCRAPE_INTERVAL);
        }
        Ok(since)
    }

    /// A call that matches no rule is allowed too, and much faster.
    pub fn ensure_calls_were_counted(&self) -> Result<()> {
        if let Some(Metrics {
            exact, unmatched, ..
        }) = self.metrics_if_weir()?
        {
            ensure!(unmatched == 0, "{unmatched} descriptors matched no rule");
            ensure!(exact > 0, "Weir's store decided no call");
        }
        Ok(())
    }
}

/// With the settings under which it is fastest. Its rules are in `rules/` of the folder.
fn ratelimit(
    binary: &Path,
    folder: &Path,
    redis: &str,
    [grpc, http, debug]: [SocketAddr; 3],
) -> Command {
    let mut command = bare_command(binary);
    for (prefix, address) in [("GRPC_", grpc), ("", http), ("DEBUG_", debug)] {
        command.env(format!("{prefix}HOST"), address.ip().to_string());
        command.env(format!("{prefix}PORT"), address.port().to_string());
    }
    command.env("RUNTIME_ROOT", folder).envs([
        ("RUNTIME_APPDIRECTORY", "rules"),
        ("RUNTIME_WATCH_ROOT", "false"),
        ("USE_STATSD", "false"),
        ("REDIS_SOCKET_TYPE", "tcp"),
        ("REDIS_URL", redis.trim_start_matches("redis://")),
        ("REDIS_PIPELINE_WINDOW", "150us"),
        ("REDIS_POOL_SIZE", "2"),
        ("LOCAL_CACHE_SIZE_IN_BYTES", "10000000"),
    ]);
    command
}

/// Tells Weir how to serve gRPC, with any files that it needs in `folder`.
fn listen(
    weir: &mut Command,
    transport: Transport,
    address: SocketAddr,
    folder: &Path,
) -> Result<Endpoint> {
    let endpoint = match transport {
        Transport::Tcp => Endpoint::plain(address),
        Transport::Unix => Endpoint::plain(format!("unix:{}", folder.join("grpc.sock").display())),
        Transport::Tls => {
            let identity = rcgen::generate_simple_self_signed([address.ip().to_string()])?;
            for (name, pem) in [
                ("cert", identity.cert.pem()),
                ("key", identity.signing_key.serialize_pem()),
            ] {
                fs::write(folder.join(name), pem)?;
                weir.arg(format!("--grpc-{name}")).arg(folder.join(name));
            }
            Endpoint {
                address: address.to_string(),
                certificate: Some(identity.cert.into()),
            }
        }
    };
    weir.arg(format!("--grpc={}", endpoint.address));
    Ok(endpoint)
}
