//! Redis as services run it: behind one endpoint, evicting, refusing, or set up wrongly.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use nix::sys::signal::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use weir::{Network, Outcome};

use crate::support::browser::Browser;
use crate::support::process::{free_port, listener};
use crate::support::redis::{RedisServer, lone_node, redis_6};
use crate::support::rig::*;
use crate::support::weir::*;
use crate::support::{eventually, per_hour, per_user};

/// Passes everything on to a cluster node, but calls it standalone.
fn disguise(node: u16) -> u16 {
    let (listener, port) = listener();
    let carry = move |mut client: TcpStream| async move {
        let mut server = TcpStream::connect(("127.0.0.1", node)).await?;
        let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
            (client.split(), server.split());
        let replies = async {
            let mut buffer = vec![0; 65536];
            while let length @ 1.. = from_server.read(&mut buffer).await? {
                let (truth, mut reply) = (b"$7\r\ncluster", buffer[..length].to_vec());
                if let Some(at) = memchr::memmem::find(&reply, truth) {
                    reply.splice(at..at + truth.len(), *b"$10\r\nstandalone");
                }
                to_client.write_all(&reply).await?;
            }
            Ok(())
        };
        tokio::try_join!(tokio::io::copy(&mut from_client, &mut to_server), replies)
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(carry(client));
        }
    });
    port
}

fn stat(redis: &RedisServer, name: &str) -> u64 {
    redis
        .run::<redis::InfoDict>("INFO stats")
        .get(name)
        .unwrap()
}

/// Makes that server the slowest to answer.
async fn while_slow<T>(server: &RedisServer, work: impl Future<Output = T>) -> T {
    server.process.pause();
    let resume = async {
        tokio::time::sleep(Duration::from_millis(100)).await;
        server.process.signal(Signal::SIGCONT);
    };
    tokio::join!(work, resume).0
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_endpoint_that_hides_a_cluster_is_recognised() {
    let node = lone_node("").await;
    let rig = Rig::on_url(
        &format!("redis://127.0.0.1:{}", disguise(node.port)),
        &per_hour(2),
    )
    .await;
    for outcome in [Outcome::Allowed, Outcome::Allowed, Outcome::Denied] {
        assert_eq!(rig.ask("user=a user=b user=c").await.outcome(), outcome);
    }
    assert_eq!((node.counters().len(), rig.failure()), (3, None));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_refusal_that_repeats_is_logged_and_shown() {
    // Weir's probe needs no `setrange`, and so goes on working.
    let redis = RedisServer::with("user default on nopass ~* +@all -setrange").await;
    let weir = Weir::start(&per_hour(1000), &["--redis", &redis.url()]).await;
    eventually("the refusals show", async || {
        weir.ask("user=ann").await;
        weir.metric("weir_store_up").await == 0.0
            && weir.process.output().contains("it keeps refusing scripts")
    })
    .await;
    redis.exec("ACL SETUSER default +setrange");
    weir.until_metric("weir_store_up", 1.0).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_slot_that_its_node_has_dropped_fails_only_its_own_keys() {
    let node = lone_node("cluster-require-full-coverage no").await;
    let rules = per_user("unit: hour, requests_per_unit: 99, on_store_failure: deny");
    let rig = Rig::on_url(&node.url(), &rules).await;
    let calls: Vec<_> = (0..900).map(|user| format!("user={user}")).collect();
    let refused = async || {
        let decisions = join_all(calls.iter().map(|call| rig.ask(call))).await;
        decisions
            .iter()
            .filter(|decision| !decision.passed())
            .count()
    };
    assert_eq!(refused().await, 0);
    // That of the first hash tag, which has Weir's own keys too.
    let slot: u16 = node.run("CLUSTER KEYSLOT {mm}");
    let keys = node
        .counters()
        .iter()
        .filter(|key| key.contains("{mm}"))
        .count();
    node.exec(&format!("CLUSTER DELSLOTS {slot}"));
    for _ in 0..5 {
        assert_eq!(refused().await, keys);
    }
    rig.until_down().await;
    assert!(keys > 0 && refused().await == keys);
}

#[tokio::test]
#[ignore = "needs Redis 6.2"]
async fn a_full_redis_6_from_conda_forge_has_charged_nothing_and_is_told_later() {
    let redis = RedisServer::launch(&redis_6(), "", &[]).await;
    let rig = Rig::on_url(&redis.url(), &per_hour(1000)).await;
    let other = rig.replica(&per_hour(1000)).await;
    assert_eq!(other.passing(3, "user=ann").await, 3);
    rig.ask("user=bob").await;
    redis.exec("CONFIG SET maxmemory 1");
    assert_eq!(rig.ask("user=ann").await.outcome(), Outcome::LocalAllowed);
    rig.until_down().await;
    assert!(rig.failure().unwrap().contains("OOM"));
    redis.exec("CONFIG SET maxmemory 0");
    rig.until_up().await;
    let has_all = async || other.spend(0, "user=ann").await.left(0) == 996;
    eventually("Redis has all four hits", has_all).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn sentinels_that_disagree_do_not_move_the_counting() {
    let masters = [RedisServer::start().await, RedisServer::start().await];
    let mut sentinels = [
        RedisServer::sentinel(&masters[0]).await,
        RedisServer::sentinel(&masters[1]).await,
    ];
    let url = format!(
        "redis+sentinel://127.0.0.1:{},127.0.0.1:{}/main",
        sentinels[0].port, sentinels[1].port
    );
    let rig = while_slow(&sentinels[0], Rig::on_url(&url, &per_hour(9))).await;
    rig.ask("user=ann").await;
    assert_eq!(
        masters.each_ref().map(|master| master.counters().len()),
        [1, 0]
    );

    sentinels[0].process.kill();
    eventually("the second is followed", async || {
        masters[1].counters().len() == 1
    })
    .await;
    sentinels[0].restart();
    let connections = || stat(&sentinels[1], "total_connections_received");
    let (before, mut own_looks) = (connections(), 0);
    eventually("Weir has asked twice more", async || {
        own_looks += 1;
        connections() - own_looks >= before + 2
    })
    .await;
    rig.ask("user=bob").await;
    assert_eq!(
        masters.each_ref().map(|master| master.counters().len()),
        [1, 2]
    );
}

/// Resolves every name to these ports.
struct Addresses(Vec<u16>);

impl Network for Addresses {
    fn resolve(&self, _: &str, _: u16) -> std::io::Result<Vec<SocketAddr>> {
        Ok(self
            .0
            .iter()
            .map(|port| ([127, 0, 0, 1], *port).into())
            .collect())
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn of_a_names_addresses_the_primary_is_chosen_and_dead_ones_are_passed_over() {
    let dead = free_port();
    let (replica, primary) = (RedisServer::start().await, RedisServer::start().await);
    replica.replicate(&primary).await;
    let node =
        lone_node("cluster-announce-hostname node.test\ncluster-preferred-endpoint-type hostname")
            .await;
    for (url, ports) in [
        (
            "redis://redis.test".to_owned(),
            vec![dead, replica.port, primary.port],
        ),
        (node.url(), vec![1, node.port]),
    ] {
        let (urls, rules, network) = ([url], per_hour(9), Arc::new(Addresses(ports)));
        let rig = Rig::on_urls(&urls, &rules, |setup| setup.redis[0].network = network);
        let rig = while_slow(&primary, rig).await;
        assert_eq!(rig.ask("user=ann").await.outcome(), Outcome::Allowed);
    }
}

#[tokio::test]
#[ignore = "needs redis-server and chromium"]
async fn the_eviction_policy_and_evictions_are_shown() {
    let redis = RedisServer::with("maxmemory-policy volatile-lru").await;
    let evict = || {
        redis.exec("SET other value EX 600");
        redis.exec("CONFIG SET maxmemory 1");
        redis.exec("CONFIG SET maxmemory 0");
        stat(&redis, "evicted_keys")
    };
    let before = evict();
    let weir = Weir::start(&per_hour(9), &["--redis", &redis.url()]).await;
    let browser = Browser::open(&format!("http://127.0.0.1:{}/", weir.admin_port)).await;
    browser
        .until_text("#eviction", "Policy volatile-lru, 0 keys evicted")
        .await;
    let since = evict() - before;
    assert!(before > 0 && since > 0);
    weir.until_metric("weir_redis_evicted_keys_total", since as f64)
        .await;
    browser
        .until_text("#eviction", &format!(", {since} keys evicted"))
        .await;
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs redis-server and chromium"]
async fn a_redis_that_has_never_answered_for_a_wrong_login_is_a_mistake_and_no_outage() {
    let users = "user default off\nuser right on >p ~* +@all\nuser keys on >p ~other:* +@all\nuser time on >p ~* +@all -time";
    let mut redis = RedisServer::with(users).await;
    let port = redis.port;
    let start = async |login: &str| {
        Weir::start(
            &per_hour(9),
            &["--redis", &format!("redis://{login}127.0.0.1:{port}")],
        )
        .await
    };
    for login in ["", "right:wrong@", "keys:p@", "time:p@"] {
        let weir = start(login).await;
        weir.until_metric("weir_store_misconfigured", 1.0).await;
        weir.process.until_logged("waiting will not help").await;
        assert!(
            weir.run(&["top"])
                .1
                .contains("a mistake in Weir's settings")
        );
    }

    let right = start("right:p@").await;
    right.ask("user=ann").await;
    redis.process.kill();
    let early = start("right:wrong@").await;
    for weir in [&right, &early] {
        weir.until_metric("weir_store_up", 0.0).await;
        assert_eq!(weir.metric("weir_store_misconfigured").await, 0.0);
        assert!(weir.run(&["top"]).1.contains("is down"));
    }
    redis.restart();
    let browser = Browser::open(&format!("http://127.0.0.1:{}/", early.admin_port)).await;
    browser.until_text("#store", "has never answered").await;
    browser.close().await;
}
