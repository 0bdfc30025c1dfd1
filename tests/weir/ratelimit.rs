//! Weir in envoyproxy/ratelimit's place, with the environments that real manifests give it.

use tempfile::TempDir;
use tokio::io::AsyncReadExt;

use crate::support::certs::{Certs, openssl};
use crate::support::collector::Collector;
use crate::support::envoy::{Envoy, header};
use crate::support::process::{free_port, listener};
use crate::support::ratelimit::{ratelimit, redis_url, start};
use crate::support::redis::{RedisServer, cluster};
use crate::support::shipped::{CONTOUR, ISTIO, envoy_config};
use crate::support::weir::*;
use crate::support::xds::{XdsServer, per_user_config};
use crate::support::{eventually, per_hour, rules};

const ANN: &[(&str, &str)] = &[("x-user-id", "secret-ann")];

#[tokio::test]
#[ignore = "needs redis-server"]
async fn json_is_on_beyond_loopback_and_a_shadow_rule_may_replace() {
    let redis = RedisServer::start().await;
    let rules = rules(&[
        "key: user, rate_limit: {name: base, unit: hour, requests_per_unit: 0}",
        "key: plan, shadow_mode: true, rate_limit: {unit: hour, requests_per_unit: 0, replaces: [{name: base}]}",
    ]);
    let weir = start(Some(&rules), &format!("{} HOST=0.0.0.0", redis_url(&redis))).await;
    let entry = |key| serde_json::json!({"entries": [{"key": key, "value": "a"}]});
    let call = serde_json::json!({"domain": "api", "descriptors": [entry("user"), entry("plan")]});
    let post = post_json(&http(), weir.http_port);
    assert_eq!(post.json(&call).send().await.unwrap().status(), 200);
}

async fn assert_limits_quietly(envoy: &Envoy, weir: &Weir) {
    assert_eq!(
        [envoy.status("/", ANN).await, envoy.status("/", ANN).await],
        [200, 200]
    );
    let denied = envoy.get("/", ANN).await;
    assert_eq!(
        (
            denied.status().as_u16(),
            header(&denied, "x-ratelimit-limit")
        ),
        (429, None)
    );
    assert_eq!(
        (
            denied.text().await.unwrap(),
            weir.get("/healthcheck").await.0
        ),
        (String::new(), 200)
    );
    assert!(!weir.process.output().contains("secret"));
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn the_istio_and_contour_environments() {
    for (cluster, variables) in [
        (ISTIO, "HOST=:: GRPC_HOST=::"),
        (CONTOUR, "LOG_LEVEL=DEBUG"),
    ] {
        let redis = RedisServer::start().await;
        let weir = start(
            Some(&per_hour(2)),
            &format!("{} {variables}", redis_url(&redis)),
        )
        .await;
        assert_limits_quietly(
            &Envoy::start(&envoy_config(cluster, None), weir.grpc_port).await,
            &weir,
        )
        .await;
        assert_eq!(redis.counters().len(), 1);

        assert_eq!(
            get(weir.admin_port, "/rlconfig").await.1,
            "api.user: unit=HOUR requests_per_unit=2, shadow_mode: false, quota_mode: false\n"
        );
        assert!(
            get(weir.admin_port, "/stats")
                .await
                .1
                .contains("ratelimit.service.rate_limit.api.user.over_limit: 1\n")
        );
        assert_eq!(weir.run(&["reset", "api", "user=secret-ann"]).0, 1);
    }
}

#[tokio::test]
#[ignore = "needs envoy, redis-server and openssl"]
async fn the_envoy_gateway_environment() {
    let (redis, certs, metrics_port) = (RedisServer::start().await, Certs::new(), free_port());
    let mut xds = XdsServer::start(Some(&certs));
    let [ca, cert, key, ca_key] =
        ["ca.pem", "rsa.pem", "rsa.key", "ca.key"].map(|file| certs.path(file));
    let sign = format!(
        "req -x509 -key {key} -CA {ca} -CAkey {ca_key} -subj /CN=ratelimit -addext basicConstraints=CA:FALSE -out {cert}"
    );
    for command in [format!("genrsa -traditional -out {key} 2048"), sign] {
        openssl(&command);
    }
    let variables = format!(
        "{} CONFIG_TYPE=GRPC_XDS_SOTW CONFIG_GRPC_XDS_SERVER_URL=localhost:{} CONFIG_GRPC_XDS_NODE_ID=envoy-ratelimit
         CONFIG_GRPC_XDS_SERVER_USE_TLS=true CONFIG_GRPC_XDS_CLIENT_TLS_CERT={cert} CONFIG_GRPC_XDS_CLIENT_TLS_KEY={key}
         CONFIG_GRPC_XDS_SERVER_TLS_CACERT={ca} CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS=x-team:edge FORCE_START_WITHOUT_INITIAL_CONFIG=true
         GRPC_SERVER_USE_TLS=true GRPC_SERVER_TLS_CERT={cert} GRPC_SERVER_TLS_KEY={key} GRPC_SERVER_TLS_CA_CERT={ca}
         USE_PROMETHEUS=true PROMETHEUS_ADDR=:{metrics_port} PROMETHEUS_MAPPER_YAML=/etc/statsd-exporter/conf.yaml",
        redis_url(&redis),
        xds.port,
    );
    let weir = start(None, &variables).await;
    let envoy = Envoy::start(
        &envoy_config("ratelimit_cluster", Some(&certs)),
        weir.grpc_port,
    )
    .await;
    assert_eq!(weir.get("/healthcheck").await.0, 200);
    envoy.status("/", ANN).await;
    assert_eq!(envoy.stat("cluster.app.ratelimit.error").await, 1);

    let (mut session, hello) = xds.accept().await;
    assert_eq!(
        (
            &*hello.node.unwrap().id,
            session
                .requests
                .metadata()
                .get("x-team")
                .unwrap()
                .to_str()
                .unwrap()
        ),
        ("envoy-ratelimit", "edge")
    );
    session.send("1", &[per_user_config(2, 3)]).await;
    assert_limits_quietly(&envoy, &weir).await;

    let page = get(metrics_port, "/metrics").await.1;
    let lines = [
        r#"ratelimit_service_rate_limit_total_hits{domain="api",key1="user"} 3"#,
        r#"ratelimit_service_rate_limit_within_limit{domain="api",key1="user"} 2"#,
        r#"ratelimit_service_rate_limit_near_limit{domain="api",key1="user"} 1"#,
        r#"ratelimit_service_rate_limit_over_limit{domain="api",key1="user"} 1"#,
        r#"ratelimit_service_total_requests{grpc_method="ShouldRateLimit"} 4"#,
        r#"ratelimit_service_response_time_seconds_bucket{grpc_method="ShouldRateLimit",le="+Inf"} 3"#,
        "ratelimit_service_config_load_success 1",
        "process_resident_memory_bytes ",
    ];
    lines.iter().for_each(|line| {
        assert!(
            page.lines().any(|found| found.starts_with(line)),
            "{line} in\n{page}"
        )
    });
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn headers_shadow_quota_and_metadata_settings() {
    let redis = RedisServer::start().await;
    let with = async |variables| {
        start(
            Some(&per_hour(1)),
            &format!("{} {variables}", redis_url(&redis)),
        )
        .await
    };
    let answer = with("LIMIT_RESPONSE_HEADERS_ENABLED=true LIMIT_RESET_HEADER=X-Again RESPONSE_DYNAMIC_METADATA=1")
        .await
        .ask("user=a")
        .await;
    let headers: Vec<_> = answer
        .response_headers_to_add
        .iter()
        .map(|header| format!("{}: {}", header.key, header.value))
        .collect();
    assert_eq!(
        headers,
        [
            "ratelimit-limit: 1",
            "ratelimit-remaining: 0",
            "x-again: 3600"
        ]
    );
    assert!(
        format!(
            "{:?}",
            answer.dynamic_metadata.unwrap().fields["descriptors"]
        )
        .contains("user=a")
    );

    assert_eq!(
        with("SHADOW_MODE=True")
            .await
            .ask("user=a")
            .await
            .overall_code,
        OK
    );
    let quotas = with("QUOTA_MODE=true").await;
    assert_eq!(
        [
            quotas.ask("user=a user=b").await.overall_code,
            quotas.ask("user=a user=b").await.overall_code
        ],
        [OK, OVER_LIMIT]
    );
    assert!(
        !with("WEIR_HEADERS=x-ratelimit")
            .await
            .ask("user=a")
            .await
            .raw_body
            .is_empty()
    );

    let on_the_clock = with("WEIR_DEFAULT_ALGORITHM=fixed_window CACHE_KEY_PREFIX=team:").await;
    on_the_clock.ask("user=a").await;
    assert!(
        on_the_clock
            .run(&[
                "explain",
                "api",
                "user=a",
                "--rules",
                "data/ratelimit/config/team/rules",
                "--default-algorithm",
                "fixed_window"
            ])
            .1
            .contains("fixed window")
    );
    let key = redis
        .counters()
        .into_iter()
        .find(|key| key.starts_with("team:weir1{"))
        .unwrap();
    assert_eq!(
        redis.run::<u64>(&format!("PEXPIRETIME {key}")) % 3_600_000,
        0
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn sentinel_cluster_socket_and_per_second_settings() {
    let limits = rules(&[
        "key: user, rate_limits: [{unit: hour, requests_per_unit: 9}, {unit: second, requests_per_unit: 9, charge: always}]",
    ]);
    let (main, per_second) = (
        RedisServer::start().await,
        RedisServer::with("unixsocket redis.sock\nuser rl on >p/w ~* +@all").await,
    );
    let sentinel = RedisServer::sentinel(&main).await;
    let variables = format!(
        "REDIS_TYPE=SENTINEL REDIS_URL=main,127.0.0.1:{} REDIS_PERSECOND=true REDIS_PERSECOND_URL={}/redis.sock REDIS_PERSECOND_AUTH=rl:p/w",
        sentinel.port,
        per_second.folder.path().display()
    );
    let weir = start(Some(&limits), &variables).await;
    let is_in_both = async || {
        weir.ask("user=a").await.statuses.len() == 1
            && (main.counters().len(), per_second.counters().len()) == (1, 1)
    };
    eventually("each limit is in its own Redis", is_in_both).await;
    assert!(per_second.run::<String>("CLIENT LIST").contains("user=rl"));

    let nodes = cluster().await;
    let weir = start(
        Some(&per_hour(1)),
        &format!(
            "REDIS_TYPE=cluster REDIS_URL=127.0.0.1:{},127.0.0.1:{}",
            free_port(),
            nodes[1].port
        ),
    )
    .await;
    weir.ask("user=a user=b user=c").await;
    assert_eq!(
        nodes[..3]
            .iter()
            .map(|node| node.counters().len())
            .sum::<usize>(),
        3
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn dotted_names_go_to_statsd_and_dogstatsd() {
    let limit = "rate_limit: {unit: hour, requests_per_unit: 9}";
    let limits = rules(&[&format!(
        "key: a, value: 'x:y', descriptors: [{{key: ip, value_to_metric: true, {limit}}}]"
    )]);
    let redis = RedisServer::start().await;
    let send = async |variables: String| {
        let weir = start(
            Some(&limits),
            &format!(
                "{} STATSD_HOST=127.0.0.1 STATS_FLUSH_INTERVAL=50ms EXTRA_TAGS=zone:a,app:v1.2 {variables}",
                redis_url(&redis)
            ),
        )
        .await;
        weir.client()
            .should_rate_limit(
                envoy_types::pb::envoy::service::ratelimit::v3::RateLimitRequest {
                    hits_addend: 2,
                    ..request("a=x:y,ip=10.0.0.1")
                },
            )
            .await
            .unwrap();
        weir
    };
    let name = "ratelimit.service.rate_limit.api.a_x_y.ip_10_0_0_1.total_hits";

    let ((tcp, port), mut received) = (listener(), String::new());
    let _weir = send(format!("USE_STATSD=true STATSD_PORT={port}")).await;
    eventually("statsd has the counts", async || {
        crate::support::in_time(tcp.accept())
            .await
            .unwrap()
            .0
            .read_to_string(&mut received)
            .await
            .unwrap();
        received.contains(&format!("{name}.__app=v1_2.__zone=a:2|c\n"))
            && received.contains("ShouldRateLimit.response_time.__app=v1_2.__zone=a:")
    })
    .await;

    let (udp, mut datagram) = (
        tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap(),
        [0; 2000],
    );
    let _weir = send(format!(
        "USE_DOG_STATSD=true STATSD_PORT={}",
        udp.local_addr().unwrap().port()
    ))
    .await;
    eventually("DogStatsD has the counts", async || {
        udp.try_recv(&mut datagram).is_ok_and(|length| {
            String::from_utf8_lossy(&datagram[..length])
                .contains(&format!("{name}:2|c|#app:v1_2,zone:a\n"))
        })
    })
    .await;
}

#[test]
fn what_is_refused_stops_the_start_with_every_reason() {
    let variables = "BACKEND_TYPE=memcache SHADOW_MODE=maybe GRPC_PORT=x REDIS_TLS=true REDIS_TLS_SKIP_HOSTNAME_VERIFICATION=true REDIS_AUTH=hunter2 REDIS_URL=a:b";
    let folder = TempDir::new().unwrap();
    let by_name = run(&mut ratelimit(&folder, variables));
    let by_argument = run(command()
        .arg("/bin/ratelimit")
        .envs(variables.split(' ').filter_map(|pair| pair.split_once('='))));
    assert_eq!((by_name.0, &by_name), (1, &by_argument));
    for cause in [
        "memcached",
        "SHADOW_MODE",
        "GRPC_PORT",
        "always verifies",
        "REDIS_URL",
    ] {
        assert!(
            by_name.1.contains(cause) && !by_name.1.contains("hunter2"),
            "{}",
            by_name.1
        );
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn spans_go_over_grpc_under_the_given_service_name() {
    let (redis, mut collector) = (RedisServer::start().await, Collector::start(None));
    let port = collector.port;
    let variables = format!(
        "{} TRACING_ENABLED=true TRACING_EXPORTER_PROTOCOL=grpc TRACING_SERVICE_NAME=edge-limits
         OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:{port} OTEL_BSP_SCHEDULE_DELAY=20",
        redis_url(&redis)
    );
    let weir = start(Some(&per_hour(1)), &variables).await;
    weir.ask("user=ann").await;
    let export = collector.next_export().await;
    assert!(
        export.contains("edge-limits") && export.contains("weir.decide"),
        "{export}"
    );
}
