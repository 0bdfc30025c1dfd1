//! Sentinel, moving names, TLS, ACLs, sharding proxies and other servers.

use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use nix::sys::signal::Signal;
use weir::{Network, Outcome};

use crate::support::certs::Certs;
use crate::support::envoy::Envoy;
use crate::support::process::{Process, free_port, repo_text};
use crate::support::ratelimit::start;
use crate::support::redis::RedisServer;
use crate::support::rig::*;
use crate::support::weir::*;
use crate::support::{eventually, per_hour, per_user};

/// Waits until Redis decides, and says that this much is left.
async fn until_left(rig: &Rig, left: u64) {
    let is_so = async || {
        let look = rig.spend(0, "user=ann").await;
        look.outcome() == Outcome::Allowed && look.left(0) == left
    };
    eventually(&format!("Redis says that {left} are left"), is_so).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_sentinel_failover_is_followed() {
    let (master, replica) = (RedisServer::start().await, RedisServer::start().await);
    replica.replicate(&master).await;
    let sentinel = RedisServer::sentinel(&master).await;
    let knows_replica = || {
        format!(
            "{:?}",
            sentinel.run::<redis::Value>("SENTINEL REPLICAS main")
        )
        .contains("\"ok\"")
    };
    eventually("the Sentinel knows the replica", async || knows_replica()).await;
    let url = format!(
        "redis+sentinel://127.0.0.1:{},127.0.0.1:{}/main",
        free_port(),
        sentinel.port
    );
    let rig = Rig::on_url(&url, &per_hour(10)).await;
    assert_eq!(rig.passing(3, "user=ann").await, 3);
    replica.catch_up(&master).await;

    // Frozen and not killed, so that Weir's connection to it gives no sign.
    master.process.signal(Signal::SIGSTOP);
    // Sentinel closes every connection to the server that it promotes, so a look may fail.
    let mut client = redis::Client::open(replica.url()).unwrap();
    eventually("Weir writes to the new master", async || {
        let stats = redis::cmd("INFO").arg("commandstats").query(&mut client);
        stats.is_ok_and(|stats: String| stats.contains("cmdstat_evalsha"))
    })
    .await;
    until_left(&rig, 7).await;
}

/// Resolves every name to whichever port the test says.
struct MovingName(AtomicU16);

impl Network for MovingName {
    fn resolve(&self, _: &str, _: u16) -> std::io::Result<Vec<SocketAddr>> {
        Ok(vec![([127, 0, 0, 1], self.0.load(Ordering::SeqCst)).into()])
    }
}

async fn behind_a_name(port: u16) -> (Rig, Arc<MovingName>) {
    let name = Arc::new(MovingName(port.into()));
    let urls = ["redis://redis.test".into()];
    let rig = Rig::on_urls(&urls, &per_hour(10), |setup| {
        setup.redis[0].network = name.clone()
    })
    .await;
    (rig, name)
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_demoted_primary_is_left_for_the_new_one() {
    let (old, new) = (RedisServer::start().await, RedisServer::start().await);
    new.replicate(&old).await;
    let (rig, target) = behind_a_name(old.port).await;
    rig.ask("user=ann").await;
    new.catch_up(&old).await;
    new.exec("REPLICAOF NO ONE");
    old.replicate(&new).await;

    assert_eq!(rig.ask("user=ann").await.outcome(), Outcome::LocalAllowed);
    rig.until_down().await;
    assert!(rig.failure().unwrap().contains("READONLY"));
    target.0.store(new.port, Ordering::SeqCst);
    until_left(&rig, 8).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_name_that_moves_is_followed_though_the_old_server_still_answers() {
    let (old, new) = (RedisServer::start().await, RedisServer::start().await);
    let (rig, target) = behind_a_name(old.port).await;
    assert_eq!(rig.ask("user=ann").await.left(0), 9);
    target.0.store(new.port, Ordering::SeqCst);
    eventually("the new server is given the count", async || {
        new.counters().len() == 1
    })
    .await;
    until_left(&rig, 9).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn tls_takes_a_private_ca_and_a_client_certificate() {
    let (certs, stranger, port) = (Certs::new(), Certs::new(), free_port());
    let [ca, cert, key, client_cert, client_key] = [
        "ca.pem",
        "server.pem",
        "server.key",
        "client.pem",
        "client.key",
    ]
    .map(|file| certs.path(file));
    let redis = RedisServer::with(&format!(
        "tls-port {port}\ntls-ca-cert-file {ca}\ntls-cert-file {cert}\ntls-key-file {key}"
    ))
    .await;
    let url = format!("rediss://localhost:{port}");
    for wrong in [
        stranger.client(),
        weir::TlsFiles {
            identity: None,
            ..certs.client()
        },
    ] {
        assert!(
            Rig::on_urls(std::slice::from_ref(&url), &per_hour(1), |setup| setup
                .redis[0]
                .tls =
                wrong)
            .await
            .failure()
            .is_some()
        );
    }
    let weir = Weir::start(
        &per_hour(1),
        &[
            "--redis",
            &url,
            "--redis-ca",
            &ca,
            "--redis-cert",
            &client_cert,
            "--redis-key",
            &client_key,
        ],
    )
    .await;
    weir.ask("user=ann").await;
    eventually("the counter is in Redis", async || {
        redis.counters().len() == 1
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_documented_acl_is_enough_and_a_password_file_is_read_again() {
    let docs = repo_text("docs/redis.md");
    let acl = docs
        .lines()
        .find(|line| line.starts_with("ACL SETUSER weir"))
        .unwrap();
    let redis = RedisServer::start().await;
    redis.exec(&acl.replace("PASSWORD", "first-secret"));
    let file = redis.folder.path().join("password");
    std::fs::write(&file, "first-secret\n").unwrap();
    let url = format!("redis://weir@127.0.0.1:{}", redis.port);
    let args = [
        "--redis",
        &url,
        "--redis-password-file",
        file.to_str().unwrap(),
        "--log-level",
        "debug",
    ];
    let (mut weir, _other) = (
        Weir::start(&per_hour(9), &args).await,
        Weir::start(&per_hour(9), &args).await,
    );
    weir.until_metric("weir_replicas", 2.0).await;
    weir.ask("user=ann").await;
    assert_eq!(
        (
            redis.counters().len(),
            redis.run::<Vec<redis::Value>>("ACL LOG")
        ),
        (1, vec![])
    );

    redis.exec("ACL SETUSER weir resetpass >second-secret");
    redis.exec("CLIENT KILL USER weir");
    weir.until_metric("weir_store_up", 0.0).await;
    std::fs::write(&file, "second-secret\r\n").unwrap();
    weir.until_metric("weir_store_up", 1.0).await;
    assert_eq!(weir.ask("user=ann").await.statuses[0].limit_remaining, 7);
    assert!(!weir.process.last_output().await.contains("-secret"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_unix_socket_a_password_and_a_database() {
    let redis = RedisServer::with("unixsocket redis.sock\nuser weir on >p@ss ~* +@all").await;
    let url = format!(
        "redis+unix://{}/redis.sock?db=2&user=weir&pass=p%40ss",
        redis.folder.path().display()
    );
    assert_eq!(
        Rig::on_url(&url, &per_hour(1))
            .await
            .ask("user=ann")
            .await
            .outcome(),
        Outcome::Allowed
    );
    assert!(redis.run::<String>("INFO keyspace").contains("db2:"));
}

async fn assert_every_algorithm_counts(variable: &str, version: &str) {
    let server = RedisServer::launch(
        &std::env::var(variable).expect("tests/run.sh sets it"),
        "",
        &[],
    )
    .await;
    assert!(server.run::<String>("INFO server").contains(version));
    let rig = Rig::on_url(&server.url(), &per_hour(1)).await;
    let rates = [
        "sliding_window",
        "fixed_window",
        "token_bucket",
        "leaky_bucket",
    ];
    let limits = rates.map(|name| {
        format!(
            "algorithm: {name}, unit: month, requests_per_unit: 1, penalty: {{after: 2, block: 1m}}"
        )
    });
    for limit in limits
        .iter()
        .map(String::as_str)
        .chain(["algorithm: concurrency, max_in_flight: 1"])
    {
        rig.reload(&per_user(limit));
        for outcome in [
            Outcome::Allowed,
            Outcome::Denied,
            Outcome::Denied,
            Outcome::Denied,
        ] {
            assert_eq!(rig.ask("user=ann").await.outcome(), outcome, "{limit}");
        }
    }
    let weir = Weir::start(&per_hour(5), &["--redis", &server.url()]).await;
    weir.ask("user=bob").await;
    assert_eq!(
        weir.metric(r#"weir_decisions_total outcome="allowed""#)
            .await,
        1.0
    );
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn valkey_from_conda_forge() {
    assert_every_algorithm_counts("VALKEY_SERVER", "valkey_version:").await;
}

#[tokio::test]
#[ignore = "needs Redis 8"]
async fn redis_8_from_conda_forge() {
    assert_every_algorithm_counts("REDIS_8_SERVER", "redis_version:8.").await;
}

#[tokio::test]
#[ignore = "needs Redis 6.2"]
async fn redis_6_from_conda_forge() {
    assert_every_algorithm_counts("REDIS_6_SERVER", "redis_version:6.2.").await;
}

/// Calls of many keys, at once, must each be counted on that key's own shard.
async fn assert_exact_behind_proxy(port: u16, shards: &[RedisServer; 2]) {
    eventually("the proxy listens", async || {
        std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
    })
    .await;
    let weir = start(Some(&per_hour(5)), &format!("REDIS_URL=127.0.0.1:{port}")).await;
    let users: Vec<_> = (0..40).map(|user| format!("user={user}")).collect();
    for round in 0..7 {
        let call: Vec<_> = users
            .iter()
            .cycle()
            .skip(round * 3)
            .take(40)
            .cloned()
            .collect();
        let answers = futures_util::future::join_all(
            call.chunks(4)
                .map(async |users| weir.ask(&users.join(" ")).await),
        )
        .await;
        for status in answers.iter().flat_map(|answer| &answer.statuses) {
            assert_eq!(
                (status.code, status.limit_remaining),
                if round < 5 {
                    (OK, 4 - round as u32)
                } else {
                    (OVER_LIMIT, 0)
                }
            );
        }
    }
    let counts = shards.each_ref().map(|shard| shard.counters().len());
    assert!(
        counts[0] + counts[1] == 40 && !counts.contains(&0),
        "{counts:?}"
    );
    assert_eq!(weir.metric("weir_redis_errors_total").await, 0.0);
}

#[tokio::test]
#[ignore = "needs nutcracker and redis-server"]
async fn counts_stay_exact_behind_twemproxy() {
    let (shards, port) = (
        [RedisServer::start().await, RedisServer::start().await],
        free_port(),
    );
    let servers = format!(
        "    - 127.0.0.1:{}:1 a\n    - 127.0.0.1:{}:1 b\n",
        shards[0].port, shards[1].port
    );
    let folder = folder_with(&[(
        "pool.yml",
        &format!(
            "pool:\n  listen: 127.0.0.1:{port}\n  redis: true\n  hash: murmur\n  servers:\n{servers}"
        ),
    )]);
    let _proxy = Process::start(Command::new("nutcracker").current_dir(&folder).args([
        "-c",
        "pool.yml",
        "-a",
        "127.0.0.1",
        "-s",
        &free_port().to_string(),
    ]));
    assert_exact_behind_proxy(port, &shards).await;
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn counts_stay_exact_behind_envoys_redis_proxy() {
    let shards = [RedisServer::start().await, RedisServer::start().await];
    let endpoints = shards.each_ref().map(|shard| {
        format!(
            "{{endpoint: {{address: {{socket_address: {{address: 127.0.0.1, port_value: {}}}}}}}}}",
            shard.port
        )
    });
    let config = r#"
static_resources:
  listeners:
    - address: {socket_address: {address: 0.0.0.0, port_value: 10000}}
      filter_chains:
        - filters:
            - name: redis
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.redis_proxy.v3.RedisProxy
                stat_prefix: redis
                settings: {op_timeout: 20s}
                prefix_routes: {catch_all_route: {cluster: shards}}
  clusters:
    - {name: shards, lb_policy: MAGLEV, load_assignment: {cluster_name: shards, endpoints: [{lb_endpoints: [ENDPOINTS]}]}}
"#;
    assert_exact_behind_proxy(
        Envoy::start(&config.replace("ENDPOINTS", &endpoints.join(", ")), 0)
            .await
            .port,
        &shards,
    )
    .await;
}
