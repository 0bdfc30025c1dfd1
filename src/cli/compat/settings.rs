//! envoyproxy/ratelimit's environment variables, as Weir's settings. docs/migrating.md lists them.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use tracing::Level;

use super::env::Env;
use super::launch::{Launch, has_flag};
use super::redis;
use super::statsd::{Dialect, Statsd};
use crate::cli::serve::ServeOptions;
use crate::net::Address;
use crate::server::HeaderStyle;
use crate::source::{RulePath, Selection};
use crate::telemetry::{TraceSettings, logs};

/// The image sets `WEIR_RULES` to this, whether or not anything is mounted there.
const IMAGE_RULES: &str = "/etc/weir";

/// Its variables set these, if only by their defaults.
const OVERRULED: [&str; 8] = [
    "--redis",
    "--redis-prefix",
    "--sentinel-auth",
    "--grpc",
    "--http",
    "--max-connection-age",
    "--log-level",
    "--log-format",
];

pub fn as_ratelimit(
    mut options: ServeOptions,
    Launch { args, ignored, .. }: &Launch,
) -> Result<ServeOptions> {
    let mut env = Env::default();
    for translate in [
        rules,
        answers,
        ports,
        redis::translate,
        telemetry,
        traces,
        stats,
    ] {
        translate(&mut env, &mut options);
    }
    if !env.problems.is_empty() {
        bail!("{}", env.problems.join("\n"));
    }
    if !ignored.is_empty() {
        // Their values may be passwords.
        let texts = ignored.iter().map(|arg| arg.to_string_lossy());
        let flags =
            texts.filter_map(|text| Some(text.strip_prefix('-')?.split('=').next()?.to_owned()));
        let flags: String = flags.map(|flag| format!(" -{flag}")).collect();
        env.warnings.push(format!(
            "ignoring the arguments that Weir does not know{flags}"
        ));
    }
    for flag in OVERRULED.iter().filter(|flag| has_flag(args, flag)) {
        env.warnings.push(format!(
            "the variables of envoyproxy/ratelimit overrule {flag}"
        ));
    }
    (options.compat.as_ratelimit, options.compat.warnings) = (true, env.warnings);
    Ok(options)
}

fn rules(env: &mut Env, options: &mut ServeOptions) {
    let is_forced = env.flag("FORCE_START_WITHOUT_INITIAL_CONFIG");
    let needs_rules = env.flag("HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED");
    let is_xds = env.choice("CONFIG_TYPE", &[("FILE", false), ("GRPC_XDS_SOTW", true)]);
    options
        .rules
        .rules
        .retain(|path| path != IMAGE_RULES || Path::new(path).exists());
    options.rules.start_without_rules = !needs_rules && (is_forced || !is_xds);
    options.compat.takes_no_rules = !needs_rules;
    if is_xds {
        xds(env, options);
    } else {
        options.compat.rule_folder = Some(rule_folder(env));
    }
}

fn rule_folder(env: &mut Env) -> RulePath {
    let root = PathBuf::from(env.text("RUNTIME_ROOT", "/srv/runtime_data/current"));
    let below = [
        ("RUNTIME_SUBDIRECTORY", ""),
        ("RUNTIME_APPDIRECTORY", "config"),
    ];
    let join =
        |path: PathBuf, (name, default)| path.join(env.text(name, default).trim_matches('/'));
    let path = below.into_iter().fold(root, join);
    let selection = Selection::All {
        with_hidden: !env.flag("RUNTIME_IGNOREDOTFILES"),
        with_namesakes: env.get("RUNTIME_WATCH_ROOT").is_none() || env.flag("RUNTIME_WATCH_ROOT"),
    };
    RulePath::new(path, selection)
}

fn xds(env: &mut Env, ServeOptions { rules, compat, .. }: &mut ServeOptions) {
    let is_secure = env.flag("CONFIG_GRPC_XDS_SERVER_USE_TLS");
    let scheme = if is_secure { "xdss" } else { "xds" };
    let target = env.text("CONFIG_GRPC_XDS_SERVER_URL", "localhost:18000");
    if let Some(server) = env.checked("CONFIG_GRPC_XDS_SERVER_URL", grpc_target(&target)) {
        rules.rules.push(format!("{scheme}://{server}"));
    }
    rules.xds_node = env.text("CONFIG_GRPC_XDS_NODE_ID", "default");
    compat.xds_metadata = Vec::from_iter(env.pairs("CONFIG_GRPC_XDS_NODE_METADATA", '='));
    let name = "CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS";
    let headers: std::collections::HashMap<_, _> = env.pairs(name, ':').into_iter().collect();
    compat.xds_headers = env
        .checked(name, http::HeaderMap::try_from(&headers))
        .unwrap_or_default();
    if is_secure {
        (rules.rules_cert, rules.rules_key) = env.identity(
            "CONFIG_GRPC_XDS_CLIENT_TLS_CERT",
            "CONFIG_GRPC_XDS_CLIENT_TLS_KEY",
        );
        (rules.rules_ca, compat.rules_server_name) = (
            env.path("CONFIG_GRPC_XDS_SERVER_TLS_CACERT"),
            env.get("CONFIG_GRPC_XDS_SERVER_TLS_SAN"),
        );
    }
}

/// `host:port`, from a target as gRPC names one.
fn grpc_target(target: &str) -> Result<String, &'static str> {
    if target.starts_with("unix:") {
        return Err("Weir reaches an xDS server only over TCP");
    }
    let server = target.rsplit('/').next().unwrap_or_default();
    let host = if server.starts_with(':') {
        "localhost"
    } else {
        ""
    };
    let lacks_port = server.ends_with(']') || !server.contains(':');
    Ok(format!(
        "{host}{server}{}",
        if lacks_port { ":443" } else { "" }
    ))
}

fn answers(env: &mut Env, ServeOptions { rules, compat, .. }: &mut ServeOptions) {
    rules.shadow |= env.flag("SHADOW_MODE");
    (compat.all_quotas, compat.echoes_request) = (
        env.flag("QUOTA_MODE"),
        env.flag("RESPONSE_DYNAMIC_METADATA"),
    );
    // Envoy often adds headers of its own, so Weir's full answers come only with --headers.
    compat.omits_body = *rules.headers.get_or_insert(HeaderStyle::None) == HeaderStyle::None;
    if env.flag("LIMIT_RESPONSE_HEADERS_ENABLED") {
        let names = ["Limit", "Remaining", "Reset"].map(|word| {
            env.parsed(
                &format!("LIMIT_{}_HEADER", word.to_uppercase()),
                &format!("RateLimit-{word}"),
            )
        });
        compat.header_names = names
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .try_into()
            .ok();
    }
}

fn ports(env: &mut Env, ServeOptions { ports, compat, .. }: &mut ServeOptions) {
    let grpc = env
        .path("GRPC_UDS")
        .map(Address::Unix)
        .or_else(|| env.listen("GRPC_", "8081"));
    if let Some(addresses) = grpc.zip(env.listen("", "8080")) {
        (ports.grpc, ports.http) = addresses;
    }
    ports.http_json = true;
    compat.debug = env.listen("DEBUG_", "6070");
    ports.max_connection_age = env.duration("GRPC_MAX_CONNECTION_AGE", "24h");
    if !env.flag("GRPC_SERVER_USE_TLS") {
        return;
    }
    (ports.grpc_cert, ports.grpc_key) = env.identity("GRPC_SERVER_TLS_CERT", "GRPC_SERVER_TLS_KEY");
    if ports.grpc_cert.is_none() {
        env.refuse(
            "GRPC_SERVER_USE_TLS",
            "it needs GRPC_SERVER_TLS_CERT and GRPC_SERVER_TLS_KEY",
        );
    }
    ports.grpc_client_ca = env.path("GRPC_CLIENT_TLS_CACERT");
    ports.grpc_client_name = env.get("GRPC_CLIENT_TLS_SAN");
    if ports.grpc_client_ca.is_none() && ports.grpc_client_name.take().is_some() {
        env.warnings
            .push("GRPC_CLIENT_TLS_SAN has no effect without GRPC_CLIENT_TLS_CACERT".into());
    }
}

fn telemetry(
    env: &mut Env,
    ServeOptions {
        telemetry, compat, ..
    }: &mut ServeOptions,
) {
    let [warn, error] = [Level::WARN, Level::ERROR];
    let levels = [
        ("warn", warn),
        ("warning", warn),
        ("info", Level::INFO),
        ("debug", Level::DEBUG),
        ("trace", Level::TRACE),
    ];
    telemetry.log_level = env.choice(
        "LOG_LEVEL",
        &[
            &levels[..],
            &[("error", error), ("fatal", error), ("panic", error)],
        ]
        .concat(),
    );
    telemetry.log_format = match env.text("LOG_FORMAT", "").to_lowercase().as_str() {
        "json" => logs::Format::Json,
        _ => logs::Format::Text,
    };
    compat.near_limit = env.parsed("NEAR_LIMIT_RATIO", "0.8");
}

fn traces(env: &mut Env, ServeOptions { compat, .. }: &mut ServeOptions) {
    if !env.flag("TRACING_ENABLED") {
        compat.traces.enabled = Some(false);
        return;
    }
    let resource = [
        (
            "service.name",
            Some(env.text("TRACING_SERVICE_NAME", "RateLimit")),
        ),
        ("service.namespace", env.get("TRACING_SERVICE_NAMESPACE")),
        (
            "service.instance.id",
            env.get("TRACING_SERVICE_INSTANCE_ID"),
        ),
    ];
    compat.traces = TraceSettings {
        enabled: Some(true),
        use_grpc: env.choice(
            "TRACING_EXPORTER_PROTOCOL",
            &[("http", false), ("grpc", true)],
        ),
        ratio: env.parsed("TRACING_SAMPLING_RATE", "1"),
        resource: resource
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .collect(),
    };
}

fn stats(env: &mut Env, ServeOptions { compat, .. }: &mut ServeOptions) {
    if env.flag("DISABLE_STATS") {
        return;
    }
    if env.flag("USE_PROMETHEUS") {
        let address = env.text("PROMETHEUS_ADDR", ":9090");
        let (host, port) = address.rsplit_once(':').unwrap_or((&address, ""));
        let path = format!(
            "/{}",
            env.text("PROMETHEUS_PATH", "/metrics")
                .trim_start_matches('/')
        );
        compat.metrics = env
            .address("PROMETHEUS_ADDR", host, port)
            .map(|address| (address, path));
        if env
            .path("PROMETHEUS_MAPPER_YAML")
            .is_some_and(|path| path.exists())
        {
            env.warnings
                .push("PROMETHEUS_MAPPER_YAML is not read: metrics have envoyproxy/ratelimit's default names".into());
        }
        if env.flag("PROMETHEUS_RESPONSE_TIME_AS_MILLISECONDS") {
            env.problems.push(
                "PROMETHEUS_RESPONSE_TIME_AS_MILLISECONDS: Weir reports response times in seconds"
                    .into(),
            );
        }
    }
    let uses_statsd = env.get("USE_STATSD").is_none() || env.flag("USE_STATSD");
    let dialect = match env.flag("USE_DOG_STATSD") {
        true => Some(Dialect::DogStatsd),
        false => uses_statsd.then(|| {
            env.choice(
                "STATSD_PROTOCOL",
                &[("tcp", Dialect::Tcp), ("udp", Dialect::Udp)],
            )
        }),
    };
    if dialect == Some(Dialect::DogStatsd) && env.get("USE_DOG_STATSD_MOGRIFIERS").is_some() {
        let reason = "Weir sends the dotted names as they are: map them in the Datadog agent";
        env.refuse("USE_DOG_STATSD_MOGRIFIERS", reason);
    }
    let Some(dialect) = dialect else { return };
    let host = env.text("STATSD_HOST", "localhost");
    let mut tags = env.pairs("EXTRA_TAGS", ':');
    tags.retain(|name, value| !name.is_empty() && !value.is_empty());
    compat.statsd = Some(Statsd {
        server: (
            host.trim_matches(['[', ']']).into(),
            env.parsed("STATSD_PORT", "8125").unwrap_or(0),
        ),
        dialect,
        tags,
        interval: env.duration("STATS_FLUSH_INTERVAL", "10s"),
    });
}
