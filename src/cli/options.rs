//! The settings of `weir serve`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::builder::BoolishValueParser;
use humantime::parse_duration;

use crate::limiter;
use crate::model::Clock;
use crate::net::{Address, Identity, ServerTls, TlsFiles};
use crate::server::HeaderStyle;
use crate::store::redis::{RedisSettings, RedisUrl};
use crate::telemetry::logs;

#[derive(clap::Args, Clone)]
pub struct ServeOptions {
    /// A rule file, or a folder of .yaml and .yml files. Repeatable
    #[arg(long, env = "WEIR_RULES", value_name = "PATH", default_value = "config", value_delimiter = ',')]
    pub rules: Vec<PathBuf>,
    /// Put every rule in shadow mode: count and report, but never deny
    #[arg(long, env = "WEIR_SHADOW", value_parser = BoolishValueParser::new())]
    pub shadow: bool,
    /// Which headers tell a client of its limit. Retry-After is always sent
    #[arg(long, env = "WEIR_HEADERS", value_name = "STYLE", default_value = "x-ratelimit")]
    pub headers: HeaderStyle,

    /// Envoy's APIs, gRPC health and reflection: HOST:PORT or unix:PATH
    #[arg(long, env = "WEIR_GRPC", value_name = "ADDR", default_value = "127.0.0.1:8081", help_heading = "Ports")]
    pub grpc: Address,
    /// /healthcheck, /ready, /metrics and POST /json
    #[arg(long, env = "WEIR_HTTP", value_name = "ADDR", default_value = "127.0.0.1:8080", help_heading = "Ports")]
    pub http: Address,
    /// The status page, usage and reset
    #[arg(long, env = "WEIR_ADMIN", value_name = "ADDR", default_value = "127.0.0.1:6070", help_heading = "Ports")]
    pub admin: Address,
    #[command(flatten, next_help_heading = "Ports")]
    pub grpc_tls: GrpcTlsOptions,
    #[command(flatten, next_help_heading = "Counters")]
    pub store: StoreOptions,
    #[command(flatten, next_help_heading = "Process")]
    pub process: ProcessOptions,
}

#[derive(clap::Args, Clone)]
pub struct GrpcTlsOptions {
    /// Serve gRPC over TLS with this PEM certificate chain. It is reloaded when it changes
    #[arg(long, env = "WEIR_GRPC_CERT", value_name = "FILE", requires = "grpc_key")]
    pub grpc_cert: Option<PathBuf>,
    /// The key of --grpc-cert
    #[arg(long, env = "WEIR_GRPC_KEY", value_name = "FILE", requires = "grpc_cert")]
    pub grpc_key: Option<PathBuf>,
    /// Require a client certificate from this CA
    #[arg(long, env = "WEIR_GRPC_CLIENT_CA", value_name = "FILE", requires = "grpc_cert")]
    pub grpc_client_ca: Option<PathBuf>,
}

#[derive(clap::Args, Clone)]
pub struct StoreOptions {
    /// redis://, rediss://, redis+unix:// or redis+sentinel://HOST,HOST/MASTER. A cluster is
    /// recognised from any node's URL [default: count in memory]
    // A plain string, because clap would quote a bad value, password and all.
    #[arg(long, env = "WEIR_REDIS", value_name = "URL", hide_env_values = true)]
    pub redis: Option<String>,
    /// Read Redis's password from this file, afresh for each connection
    #[arg(long, env = "WEIR_REDIS_PASSWORD_FILE", value_name = "FILE", requires = "redis")]
    pub redis_password_file: Option<PathBuf>,
    /// PASSWORD or USER:PASSWORD, where the Sentinels ask for one
    #[arg(long, env = "WEIR_SENTINEL_AUTH", value_name = "AUTH", hide_env_values = true, requires = "redis")]
    pub sentinel_auth: Option<String>,
    /// Trust this CA for rediss:// [default: the system's]
    #[arg(long, env = "WEIR_REDIS_CA", value_name = "FILE", requires = "redis")]
    pub redis_ca: Option<PathBuf>,
    /// Show Redis this client certificate
    #[arg(long, env = "WEIR_REDIS_CERT", value_name = "FILE", requires_all = ["redis", "redis_key"])]
    pub redis_cert: Option<PathBuf>,
    /// The key of --redis-cert
    #[arg(long, env = "WEIR_REDIS_KEY", value_name = "FILE", requires = "redis_cert")]
    pub redis_key: Option<PathBuf>,
    /// Start every Redis key with this, to keep deployments apart
    #[arg(long, env = "WEIR_REDIS_PREFIX", value_name = "TEXT")]
    pub redis_prefix: Option<String>,
    /// The longest wait for Redis. A caller's shorter deadline comes first
    #[arg(long, env = "WEIR_STORE_TIMEOUT", value_name = "TIME", default_value = "250ms", value_parser = parse_duration)]
    pub store_timeout: Duration,
    /// The most counters to keep in memory, at about 150 bytes each
    #[arg(long, env = "WEIR_MAX_COUNTERS", value_name = "N", default_value = "1000000")]
    pub max_counters: NonZeroUsize,
}

#[derive(clap::Args, Clone)]
pub struct ProcessOptions {
    /// Threads that serve gRPC [default: one for every two cores, up to 8]
    #[arg(long, env = "WEIR_WORKERS", value_name = "N")]
    pub workers: Option<NonZeroUsize>,
    /// After SIGTERM, how long to go on serving while unready
    #[arg(long, env = "WEIR_DRAIN_DELAY", value_name = "TIME", default_value = "3s", value_parser = parse_duration)]
    pub drain_delay: Duration,
    /// And then, how long to wait for the calls in flight
    #[arg(long, env = "WEIR_DRAIN_TIMEOUT", value_name = "TIME", default_value = "10s", value_parser = parse_duration)]
    pub drain_timeout: Duration,
    /// error, warn, info or debug
    #[arg(long, env = "WEIR_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    pub log_level: tracing::Level,
    /// How log lines are written, to standard error
    #[arg(long, env = "WEIR_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: logs::Format,
    /// Add this `region` label to every metric
    #[arg(long, env = "WEIR_REGION", value_name = "NAME")]
    pub region: Option<String>,
}

fn identity(cert: &Option<PathBuf>, key: &Option<PathBuf>) -> Option<Identity> {
    cert.clone().zip(key.clone()).map(|(cert, key)| Identity { cert, key })
}

impl ServeOptions {
    pub fn limiter(&self) -> limiter::Settings {
        let (store_timeout, max_counters) = (self.store.store_timeout, self.store.max_counters.get());
        limiter::Settings { store_timeout, max_counters, shadow: self.shadow, ..Default::default() }
    }
}

impl GrpcTlsOptions {
    pub fn load(&self) -> Result<Option<Arc<ServerTls>>> {
        let load = |identity| ServerTls::new(identity, self.grpc_client_ca.clone()).map(Arc::new);
        identity(&self.grpc_cert, &self.grpc_key).map(load).transpose()
    }
}

impl StoreOptions {
    /// Reads the files once, so that a wrong path stops the start and does not pass for an outage.
    pub fn redis(&self) -> Result<Option<RedisSettings>> {
        let Some(url) = &self.redis else { return Ok(None) };
        let url: RedisUrl = url.parse().map_err(|reason| anyhow!("--redis is not a valid URL: {reason}"))?;
        let tls = TlsFiles { ca: self.redis_ca.clone(), identity: identity(&self.redis_cert, &self.redis_key) };
        if tls.ca.is_some() || tls.identity.is_some() {
            ensure!(url.uses_tls(), "--redis-ca and --redis-cert need a rediss:// URL");
            tls.load()?;
        }
        let prefix = self.redis_prefix.clone().unwrap_or_default();
        ensure!(!prefix.contains('{'), "--redis-prefix must not hold a {{, which would start a cluster hash tag");
        ensure!(!self.store_timeout.is_zero(), "--store-timeout must be above 0");
        let settings = RedisSettings {
            password_file: self.redis_password_file.clone(),
            sentinel_password: self.sentinel_auth.clone(),
            tls,
            prefix,
            ..RedisSettings::new(url, self.store_timeout, Clock::system())
        };
        settings.login()?;
        Ok(Some(settings))
    }
}

impl ProcessOptions {
    /// A worker makes the most of its batches when it is busy, and a sidecar shares its cores.
    pub fn workers(&self) -> usize {
        let by_cores = || std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, 8));
        self.workers.map_or_else(by_cores, NonZeroUsize::get)
    }
}
