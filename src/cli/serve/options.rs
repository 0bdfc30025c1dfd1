//! The settings of `weir serve`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;

use crate::cli::DefaultOptions;
use crate::cli::compat::CompatOptions;
use crate::model::parse_span;
use crate::net::Address;
use crate::server::HeaderStyle;
use crate::telemetry::{AuditScope, logs};

#[derive(clap::Args)]
pub struct ServeOptions {
    #[command(flatten, next_help_heading = "Rules")]
    pub rules: RuleOptions,
    #[command(flatten, next_help_heading = "Ports")]
    pub ports: PortOptions,
    #[command(flatten, next_help_heading = "Counters")]
    pub store: StoreOptions,
    #[command(flatten, next_help_heading = "Telemetry")]
    pub telemetry: TelemetryOptions,
    #[command(flatten, next_help_heading = "Process")]
    pub process: ProcessOptions,
    #[arg(skip)]
    pub compat: CompatOptions,
}

// Whatever may hold a password is a plain string here, because clap would quote a bad value.

#[derive(clap::Args)]
pub struct RuleOptions {
    /// A rule file, a folder of .yaml and .yml files, etcd://HOST:PORT/PREFIX or xds://HOST:PORT. Repeatable [default: config]
    #[arg(
        long,
        env = "WEIR_RULES",
        value_name = "PATH",
        value_delimiter = ';',
        hide_env_values = true
    )]
    pub rules: Vec<String>,
    /// Put every rule in shadow mode: count and report, but never deny
    #[arg(long, env = "WEIR_SHADOW", value_parser = BoolishValueParser::new())]
    pub shadow: bool,
    /// Which headers tell a client of its limit. Retry-After is always sent [default: x-ratelimit]
    #[arg(long, env = "WEIR_HEADERS", value_name = "STYLE")]
    pub headers: Option<HeaderStyle>,
    #[command(flatten)]
    pub defaults: DefaultOptions,
    /// Serve before there are any rules, and so allow everything until they come
    #[arg(long, env = "WEIR_START_WITHOUT_RULES", value_parser = BoolishValueParser::new())]
    pub start_without_rules: bool,
    /// Trust this CA for etcds:// and xdss:// [default: the system's]
    #[arg(long, env = "WEIR_RULES_CA", value_name = "FILE")]
    pub rules_ca: Option<PathBuf>,
    /// Show those servers this client certificate
    #[arg(
        long,
        env = "WEIR_RULES_CERT",
        value_name = "FILE",
        requires = "rules_key"
    )]
    pub rules_cert: Option<PathBuf>,
    /// The key of --rules-cert
    #[arg(
        long,
        env = "WEIR_RULES_KEY",
        value_name = "FILE",
        requires = "rules_cert"
    )]
    pub rules_key: Option<PathBuf>,
    /// This node's id, for the xDS server
    #[arg(long, env = "WEIR_XDS_NODE", value_name = "ID", default_value = "weir")]
    pub xds_node: String,
}

#[derive(clap::Args)]
pub struct PortOptions {
    /// Envoy's APIs, gRPC health and reflection: HOST:PORT or unix:PATH
    #[arg(
        long,
        env = "WEIR_GRPC",
        value_name = "ADDR",
        default_value = "127.0.0.1:8081"
    )]
    pub grpc: Address,
    /// /healthcheck, /ready, /metrics and POST /json
    #[arg(
        long,
        env = "WEIR_HTTP",
        value_name = "ADDR",
        default_value = "127.0.0.1:8080"
    )]
    pub http: Address,
    /// Serve POST /json even where --http is beyond loopback. Whoever reaches it can spend any allowance
    #[arg(long, env = "WEIR_HTTP_JSON", value_parser = BoolishValueParser::new())]
    pub http_json: bool,
    /// The status page, usage and reset [default: 127.0.0.1:6070]
    #[arg(long, env = "WEIR_ADMIN", value_name = "ADDR")]
    pub admin: Option<Address>,
    /// Require this token on the admin port. Beyond loopback there must be one
    #[arg(
        long,
        env = "WEIR_ADMIN_TOKEN",
        value_name = "TOKEN",
        hide_env_values = true
    )]
    pub admin_token: Option<String>,
    /// A second token for the admin port, which can change nothing
    #[arg(
        long,
        env = "WEIR_ADMIN_READ_TOKEN",
        value_name = "TOKEN",
        hide_env_values = true
    )]
    pub admin_read_token: Option<String>,
    /// Serve gRPC over TLS with this PEM certificate chain. It is reloaded when it changes
    #[arg(
        long,
        env = "WEIR_GRPC_CERT",
        value_name = "FILE",
        requires = "grpc_key"
    )]
    pub grpc_cert: Option<PathBuf>,
    /// The key of --grpc-cert
    #[arg(
        long,
        env = "WEIR_GRPC_KEY",
        value_name = "FILE",
        requires = "grpc_cert"
    )]
    pub grpc_key: Option<PathBuf>,
    /// Require a client certificate from this CA
    #[arg(
        long,
        env = "WEIR_GRPC_CLIENT_CA",
        value_name = "FILE",
        requires = "grpc_cert"
    )]
    pub grpc_client_ca: Option<PathBuf>,
    /// Require that certificate to have this name
    #[arg(
        long,
        env = "WEIR_GRPC_CLIENT_NAME",
        value_name = "NAME",
        requires = "grpc_client_ca"
    )]
    pub grpc_client_name: Option<String>,
    /// Ask a client to reconnect after about this long, so that new replicas get their share
    #[arg(long, env = "WEIR_MAX_CONNECTION_AGE", value_name = "TIME", default_value = "24h", value_parser = positive)]
    pub max_connection_age: Duration,
    /// The memory for connections and for the calls being read, in MiB. Each MiB is 32 gRPC connections
    #[arg(long, env = "WEIR_BUFFER_BUDGET", value_name = "MIB", default_value = "64", value_parser = clap::value_parser!(u16).range(16..))]
    pub buffer_budget: u16,
}

#[derive(clap::Args)]
pub struct StoreOptions {
    /// redis://, rediss://, redis+unix:// or redis+sentinel://HOST,HOST/MASTER. A cluster is
    /// recognised from any node's URL [default: count in memory]
    #[arg(long, env = "WEIR_REDIS", value_name = "URL", hide_env_values = true)]
    pub redis: Option<String>,
    /// Where eventual limits are reconciled [default: --redis]
    #[arg(
        long,
        env = "WEIR_GLOBAL_REDIS",
        value_name = "URL",
        hide_env_values = true
    )]
    pub global_redis: Option<String>,
    /// For URLs that have no password: read it from this file, afresh for each connection
    #[arg(long, env = "WEIR_REDIS_PASSWORD_FILE", value_name = "FILE")]
    pub redis_password_file: Option<PathBuf>,
    /// PASSWORD or USER:PASSWORD, where the Sentinels ask for one
    #[arg(
        long,
        env = "WEIR_SENTINEL_AUTH",
        value_name = "AUTH",
        hide_env_values = true
    )]
    pub sentinel_auth: Option<String>,
    /// Trust this CA for rediss:// [default: the system's]
    #[arg(long, env = "WEIR_REDIS_CA", value_name = "FILE")]
    pub redis_ca: Option<PathBuf>,
    /// Show Redis this client certificate
    #[arg(
        long,
        env = "WEIR_REDIS_CERT",
        value_name = "FILE",
        requires = "redis_key"
    )]
    pub redis_cert: Option<PathBuf>,
    /// The key of --redis-cert
    #[arg(
        long,
        env = "WEIR_REDIS_KEY",
        value_name = "FILE",
        requires = "redis_cert"
    )]
    pub redis_key: Option<PathBuf>,
    /// Start every Redis key with this, to keep deployments apart
    #[arg(long, env = "WEIR_REDIS_PREFIX", value_name = "TEXT")]
    pub redis_prefix: Option<String>,
    /// What keys fingerprints and signs leases: the same 16 or more characters on every replica
    /// [default: a random one, shared through Redis]
    #[arg(long, env = "WEIR_SECRET", value_name = "TEXT", hide_env_values = true)]
    pub secret: Option<String>,
    /// The longest wait for Redis. A caller's shorter deadline comes first
    #[arg(long, env = "WEIR_STORE_TIMEOUT", value_name = "TIME", default_value = "250ms", value_parser = positive)]
    pub store_timeout: Duration,
    /// How often the hits of eventual limits are written to Redis
    #[arg(long, env = "WEIR_SYNC_INTERVAL", value_name = "TIME", default_value = "100ms", value_parser = positive)]
    pub sync_interval: Duration,
    /// The most counters to keep in memory
    #[arg(
        long,
        env = "WEIR_MAX_COUNTERS",
        value_name = "N",
        default_value = "1000000"
    )]
    pub max_counters: NonZeroUsize,
}

#[derive(clap::Args)]
pub struct TelemetryOptions {
    /// error, warn, info or debug
    #[arg(
        long,
        env = "WEIR_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info"
    )]
    pub log_level: tracing::Level,
    /// How log lines are written, to standard error
    #[arg(
        long,
        env = "WEIR_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text"
    )]
    pub log_format: logs::Format,
    /// Append an audit log of JSON lines to this file, or with - to standard output
    #[arg(long, env = "WEIR_AUDIT_LOG", value_name = "FILE")]
    pub audit_log: Option<PathBuf>,
    /// Which decisions it gets
    #[arg(
        long,
        env = "WEIR_AUDIT",
        value_name = "WHICH",
        default_value = "denials",
        requires = "audit_log"
    )]
    pub audit: AuditScope,
    /// Add this `region` label to every metric
    #[arg(long, env = "WEIR_REGION", value_name = "NAME")]
    pub region: Option<String>,
}

#[derive(clap::Args)]
pub struct ProcessOptions {
    /// Threads that serve gRPC [default: one for each core, or with Redis for every two, up to 8]
    #[arg(long, env = "WEIR_WORKERS", value_name = "N")]
    pub workers: Option<NonZeroUsize>,
    /// After SIGTERM, how long to go on serving while unready
    #[arg(long, env = "WEIR_DRAIN_DELAY", value_name = "TIME", default_value = "3s", value_parser = span)]
    pub drain_delay: Duration,
    /// And then, how long to wait for the calls in flight
    #[arg(long, env = "WEIR_DRAIN_TIMEOUT", value_name = "TIME", default_value = "10s", value_parser = span)]
    pub drain_timeout: Duration,
}

fn span(text: &str) -> Result<Duration, String> {
    parse_span(text).map_err(|mistake| format!("it {mistake}"))
}

fn positive(text: &str) -> Result<Duration, String> {
    let span = Some(span(text)?).filter(|span| !span.is_zero());
    span.ok_or_else(|| "it must be above 0".into())
}
