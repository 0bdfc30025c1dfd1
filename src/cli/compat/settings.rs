//! envoyproxy/ratelimit's environment variables, as Weir's settings. docs/migrating.md lists them.

use std::time::Duration;

use anyhow::{Result, bail};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tracing::Level;

use super::env::Env;
use super::statsd::{Dialect, Statsd};
use crate::cli::serve::options::{LONGEST, ServeOptions};
use crate::net::Address;
use crate::server::HeaderStyle;
use crate::telemetry::{TraceSettings, logs};

pub fn as_ratelimit(mut options: ServeOptions) -> Result<ServeOptions> {
    let mut env = Env::default();
    for translate in [rules, answers, ports, redis, telemetry, stats] {
        translate(&mut env, &mut options);
    }
    if !env.problems.is_empty() {
        bail!("{}", env.problems.join("\n"));
    }
    Ok(options)
}

fn rules(env: &mut Env, ServeOptions { rules, compat, .. }: &mut ServeOptions) {
    let is_forced = env.flag("FORCE_START_WITHOUT_INITIAL_CONFIG");
    let needs_rules = env.flag("HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED");
    if !env.choice("CONFIG_TYPE", &[("FILE", false), ("GRPC_XDS_SOTW", true)]) {
        let parts = [
            ("RUNTIME_ROOT", "/srv/runtime_data/current"),
            ("RUNTIME_SUBDIRECTORY", ""),
            ("RUNTIME_APPDIRECTORY", "config"),
        ];
        rules.rules = vec![
            parts
                .map(|(name, default)| env.text(name, default))
                .join("/")
                .replace("//", "/"),
        ];
        (compat.takes_all_files, rules.start_without_rules) = (true, !needs_rules);
        return;
    }
    let is_secure = env.flag("CONFIG_GRPC_XDS_SERVER_USE_TLS");
    let server = env.text("CONFIG_GRPC_XDS_SERVER_URL", "localhost:18000");
    rules.rules = vec![format!(
        "{}://{}",
        if is_secure { "xdss" } else { "xds" },
        server.trim_start_matches("dns:///")
    )];
    (rules.xds_node, rules.start_without_rules) = (
        env.text("CONFIG_GRPC_XDS_NODE_ID", "default"),
        is_forced && !needs_rules,
    );
    compat.takes_no_rules = !needs_rules;
    compat.xds_metadata = env.pairs("CONFIG_GRPC_XDS_NODE_METADATA", '=');
    let name = "CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS";
    let headers: std::collections::HashMap<_, _> = env.pairs(name, ':').into_iter().collect();
    compat.xds_headers = env
        .checked(name, http::HeaderMap::try_from(&headers))
        .unwrap_or_default();
    if is_secure {
        (rules.rules_cert, rules.rules_key) = env.identity(
            "CONFIG_GRPC_XDS_CLIENT_TLS_CERT",
            "CONFIG_GRPC_XDS_CLIENT_TLS_KEY",
            false,
        );
        (rules.rules_ca, compat.rules_server_name) = (
            env.path("CONFIG_GRPC_XDS_SERVER_TLS_CACERT"),
            env.get("CONFIG_GRPC_XDS_SERVER_TLS_SAN"),
        );
    }
}

fn answers(env: &mut Env, ServeOptions { rules, compat, .. }: &mut ServeOptions) {
    rules.shadow |= env.flag("SHADOW_MODE");
    compat.shadow_replaces_enforced = true;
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
    (compat.debug, compat.omits_admin) = (env.listen("DEBUG_", "6070"), true);
    let is_ageless = env
        .get("GRPC_MAX_CONNECTION_AGE")
        .is_some_and(|age| humantime::parse_duration(&age) == Ok(Duration::ZERO));
    ports.max_connection_age = if is_ageless {
        LONGEST
    } else {
        env.duration("GRPC_MAX_CONNECTION_AGE", "24h")
    };
    if env.flag("GRPC_SERVER_USE_TLS") {
        (ports.grpc_cert, ports.grpc_key) =
            env.identity("GRPC_SERVER_TLS_CERT", "GRPC_SERVER_TLS_KEY", true);
        (ports.grpc_client_ca, ports.grpc_client_name) = (
            env.path("GRPC_CLIENT_TLS_CACERT"),
            env.get("GRPC_CLIENT_TLS_SAN"),
        );
    }
}

fn redis(env: &mut Env, ServeOptions { store, compat, .. }: &mut ServeOptions) {
    if !env
        .text("BACKEND_TYPE", "redis")
        .eq_ignore_ascii_case("redis")
    {
        env.problems.push(
            "BACKEND_TYPE: Weir counts in Redis or Valkey, and does not support memcached".into(),
        );
    }
    store.redis = Some(redis_url(
        env,
        "REDIS",
        "/var/run/nutcracker/ratelimit.sock",
    ));
    (store.sentinel_auth, store.redis_prefix) =
        (env.get("REDIS_SENTINEL_AUTH"), env.get("CACHE_KEY_PREFIX"));
    let mut uses_tls = env.flag("REDIS_TLS");
    if env.flag("REDIS_PERSECOND") {
        let url = redis_url(
            env,
            "REDIS_PERSECOND",
            "/var/run/nutcracker/ratelimitpersecond.sock",
        )
        .parse()
        .ok();
        compat.per_second_redis = url.map(|url| (url, env.get("REDIS_PERSECOND_SENTINEL_AUTH")));
        uses_tls |= env.flag("REDIS_PERSECOND_TLS");
    }
    if uses_tls {
        (store.redis_cert, store.redis_key) =
            env.identity("REDIS_TLS_CLIENT_CERT", "REDIS_TLS_CLIENT_KEY", false);
        store.redis_ca = env.path("REDIS_TLS_CACERT");
        if env.flag("REDIS_TLS_SKIP_HOSTNAME_VERIFICATION") {
            let reason = "Weir always verifies the server: set REDIS_TLS_CACERT, and use a name that the certificate has";
            env.problems
                .push(format!("REDIS_TLS_SKIP_HOSTNAME_VERIFICATION: {reason}"));
        }
    }
}

fn redis_url(env: &mut Env, prefix: &str, default: &str) -> String {
    let name = |rest: &str| format!("{prefix}_{rest}");
    let (location, auth) = (env.text(&name("URL"), default), env.text(&name("AUTH"), ""));
    let (user, password) = auth.split_once(':').unwrap_or(("", &auth));
    let [user, password] =
        [user, password].map(|text| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string());
    let is_sentinel = env.choice(
        &name("TYPE"),
        &[("single", false), ("cluster", false), ("sentinel", true)],
    );
    let scheme = if env.flag(&name("TLS")) {
        "rediss"
    } else {
        "redis"
    };
    let login = if auth.is_empty() {
        String::new()
    } else {
        format!("{user}:{password}@")
    };
    let url = match (
        location.split_once(',').filter(|_| is_sentinel),
        location.split_once("://"),
    ) {
        (Some((master, sentinels)), _) => {
            format!("{scheme}+sentinel://{login}{sentinels}/{master}")
        }
        (None, _) if is_sentinel => format!("{scheme}+sentinel://{location}"),
        (None, Some(("rediss", rest))) => format!(
            "rediss://{}{rest}",
            if rest.contains('@') { "" } else { &login }
        ),
        (None, Some((_, rest))) => format!(
            "{scheme}://{}{rest}",
            if rest.contains('@') { "" } else { &login }
        ),
        // The socket type defaults to unix, and manifests that give host:port do not all change it.
        (None, None) if location.contains(':') => format!("{scheme}://{login}{location}"),
        (None, None) => {
            let query = [("user", user), ("pass", password)]
                .map(|(name, value)| (!value.is_empty()).then(|| format!("{name}={value}")));
            format!(
                "redis+unix://{location}?{}",
                query.into_iter().flatten().collect::<Vec<_>>().join("&")
            )
        }
    };
    env.checked(
        &name("URL"),
        url.parse::<crate::counters::redis::RedisUrl>(),
    );
    url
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
    telemetry.log_format = env.choice(
        "LOG_FORMAT",
        &[("text", logs::Format::Text), ("json", logs::Format::Json)],
    );
    compat.near_limit = env.parsed("NEAR_LIMIT_RATIO", "0.8");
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
        enabled: Some(env.flag("TRACING_ENABLED")),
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
            compat.warnings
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
        env.problems.push(
            "USE_DOG_STATSD_MOGRIFIERS: Weir sends the dotted names as they are: map them in the Datadog agent".into(),
        );
    }
    let address = format!(
        "{}:{}",
        env.text("STATSD_HOST", "localhost"),
        env.text("STATSD_PORT", "8125")
    );
    let (tags, interval) = (
        env.pairs("EXTRA_TAGS", ':'),
        env.duration("STATS_FLUSH_INTERVAL", "10s"),
    );
    compat.statsd = dialect.map(|dialect| Statsd {
        address,
        dialect,
        tags,
        interval,
    });
}
