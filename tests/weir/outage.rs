//! What Weir does while Redis does not answer, and after.

use std::time::Duration;

use futures_util::future::join_all;
use nix::sys::signal::Signal;
use weir::{Outcome, Request, Verdict};

use crate::support::proxy::{Link, Proxy};
use crate::support::redis::RedisServer;
use crate::support::rig::*;
use crate::support::weir::{OK, RATE_LIMIT, RawClient, Weir, request};
use crate::support::{eventually, per_hour, per_user, rules};

/// A rig whose link to Redis the test controls.
async fn behind_proxy(rules: &str) -> (Rig, Proxy) {
    let server = RedisServer::start().await;
    let proxy = Proxy::to(server.port);
    let mut rig = Rig::on_url(&proxy.url(), rules).await;
    rig.server = Some(server);
    rig.until_up().await;
    (rig, proxy)
}

async fn take_down(rig: &Rig, proxy: &Proxy) {
    proxy.set(Link::Refusing);
    rig.until_down().await;
}

async fn bring_up(rig: &Rig, proxy: &Proxy) {
    proxy.set(Link::Open);
    rig.until_up().await;
}

fn hurried(text: &str) -> Request {
    Request {
        timeout: Some(Duration::from_millis(500)),
        ..Request::new("api", vec![descriptor(text)])
    }
}

fn one_of_each_policy() -> String {
    let rule = |policy| {
        format!(
            "key: {policy}, rate_limit: {{unit: hour, requests_per_unit: 3, on_store_failure: {policy}}}"
        )
    };
    rules(&[
        &rule("local"),
        &rule("allow"),
        &rule("deny"),
        "key: plain, rate_limit: {unit: hour, requests_per_unit: 3}",
    ])
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn each_limit_follows_its_policy_and_deny_wins() {
    let (rig, proxy) = behind_proxy(&one_of_each_policy()).await;
    take_down(&rig, &proxy).await;
    assert_eq!(
        [
            rig.passing(9, "plain=a").await,
            rig.passing(9, "allow=a").await,
            rig.passing(9, "deny=a").await
        ],
        [3, 9, 0]
    );

    let mixed = rig.ask("local=a allow=a deny=a plain=a").await;
    let outcomes: Vec<_> = mixed.statuses.iter().map(|status| status.outcome).collect();
    assert_eq!(
        outcomes,
        [
            Outcome::LocalAllowed,
            Outcome::FailedOpen,
            Outcome::FailedClosed,
            Outcome::LocalDenied
        ]
    );
    assert_eq!(mixed.verdict(), Some(Verdict::Unavailable));
    assert_eq!(rig.passing(9, "local=a").await, 3);

    rig.reload(&format!("on_store_failure: deny\n{}", one_of_each_policy()));
    assert_eq!(
        (
            rig.ask("plain=b").await.verdict(),
            rig.ask("local=b").await.verdict()
        ),
        (Some(Verdict::Unavailable), None)
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_exhausted_key_stays_denied_until_its_retry_time() {
    let (rig, proxy) = behind_proxy(&per_hour(3)).await;
    assert_eq!(
        (
            rig.passing(4, "user=denied").await,
            rig.passing(3, "user=spent").await
        ),
        (3, 3)
    );
    take_down(&rig, &proxy).await;
    for user in ["user=denied", "user=spent"] {
        assert_eq!(rig.at(HOUR - 1).ask(user).await.retry(), Some(1));
    }
    assert_eq!(rig.at(HOUR).passing(9, "user=denied").await, 3);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn hits_admitted_in_an_outage_reach_redis_once_with_their_times() {
    let (rig, proxy) = behind_proxy(&one_of_each_policy()).await;
    rig.ask("local=before").await;
    take_down(&rig, &proxy).await;
    rig.ask("local=stale").await;
    rig.decide([refunding(1, "local=before")]).await;
    assert_eq!(rig.at(10 * MINUTE).passing(9, "local=full").await, 3);
    assert_eq!(rig.passing(2, "local=some allow=some").await, 2);
    assert_eq!(
        rig.passing(2, "local=refused allow=refused deny=refused")
            .await,
        0
    );
    rig.at(HOUR - 1).ask("local=stale").await;

    bring_up(rig.at(HOUR - 1), &proxy).await;
    let left = async |descriptor| rig.spend(0, descriptor).await.left(0);
    eventually("the backlog is written", async || {
        left("local=stale").await == 1
    })
    .await;
    let found = [
        left("local=some").await,
        left("allow=some").await,
        left("local=refused").await,
        left("allow=refused").await,
    ];
    assert_eq!((found, left("local=before").await), ([1, 1, 3, 3], 3));
    let full = rig.at(HOUR).ask("local=full").await;
    assert_eq!(
        (full.outcome(), full.retry(), left("local=stale").await),
        (Outcome::Denied, Some(10 * MINUTE), 2)
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_backlog_is_bounded_and_a_key_that_it_cannot_hold_is_still_limited() {
    let server = RedisServer::start().await;
    let proxy = Proxy::to(server.port);
    let rig = Rig::on_urls(&[proxy.url()], &per_hour(500), |setup| {
        setup.counters.max_counters = 1000
    })
    .await;
    take_down(&rig, &proxy).await;
    for user in 0..3000 {
        assert!(rig.ask(&format!("user={user}")).await.passed());
    }
    assert_eq!(
        (rig.keys_held(), rig.limiter.counters().backlog().keys),
        (1000, 1000)
    );
    // It shares a counter with some of the other 2,000.
    assert!((400..=500).contains(&rig.passing(1000, "user=late").await));
    bring_up(&rig, &proxy).await;
    assert_eq!(server.counters().len(), 1000);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_call_whose_reply_is_lost_is_charged_once() {
    let (rig, proxy) = behind_proxy(&per_hour(10)).await;
    proxy.set(Link::LosingReply);
    assert_eq!(rig.ask("user=ann").await.outcome(), Outcome::LocalAllowed);
    rig.until_up().await;
    assert_eq!(rig.ask("user=ann").await.left(0), 8);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn one_slow_reply_does_not_open_the_breaker() {
    let (rig, proxy) = behind_proxy(&per_hour(10)).await;
    proxy.set(Link::DelayingReply(Duration::from_secs(1)));
    assert_eq!(
        rig.limiter.decide(&hurried("user=ann")).await.outcome(),
        Outcome::LocalAllowed
    );
    assert_eq!(
        (rig.ask("user=bob").await.outcome(), rig.failure()),
        (Outcome::Allowed, None)
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_cut_network_opens_the_breaker_and_a_probe_closes_it() {
    let server = RedisServer::start().await;
    let proxy = Proxy::to(server.port);
    let rig = Rig::on_urls(&[proxy.url()], &per_hour(10), |setup| {
        setup.set_store_timeout(Duration::from_millis(100))
    })
    .await;
    rig.until_up().await;
    proxy.set(Link::Cut);
    rig.until_down().await;
    // An open breaker answers without waiting for anything.
    let answer = futures_util::FutureExt::now_or_never(rig.ask("user=ann"));
    assert_eq!(answer.unwrap().outcome(), Outcome::LocalAllowed);
    bring_up(&rig, &proxy).await;
    eventually("Redis has the hit", async || server.counters().len() == 1).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_full_queue_degrades_by_the_policy() {
    let (rig, _proxy) = behind_proxy(&per_user(
        "unit: hour, requests_per_unit: 100000, on_store_failure: allow",
    ))
    .await;
    // Unconstrained, so that every call is queued before the first batch leaves.
    let mut calls: Vec<_> = (0..33_000)
        .map(|_| Box::pin(tokio::task::unconstrained(rig.ask("user=ann"))))
        .collect();
    let mut refused = 0;
    calls.retain_mut(|call| {
        let at_once = futures_util::FutureExt::now_or_never(call);
        refused += usize::from(
            at_once
                .as_ref()
                .is_some_and(|decision| decision.outcome() == Outcome::FailedOpen),
        );
        at_once.is_none()
    });
    assert_eq!(refused, 33_000 - 32_768);
    assert!(
        join_all(calls)
            .await
            .iter()
            .all(|decision| decision.outcome() == Outcome::Allowed)
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_grpc_timeout_header_ends_the_wait_for_a_frozen_redis() {
    let redis = RedisServer::start().await;
    let weir = Weir::start(
        &per_hour(10),
        &["--redis", &redis.url(), "--store-timeout", "1h"],
    )
    .await;
    redis.process.signal(Signal::SIGSTOP);
    let message = prost::Message::encode_to_vec(&request("user=ann"));
    RawClient::connect(weir.grpc_port)
        .await
        .call(RATE_LIMIT, &message, Some("20m"))
        .await;
    assert_eq!(
        weir.metric(r#"weir_decisions_total outcome="local_allowed""#)
            .await,
        1.0
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn weir_starts_without_redis_stays_ready_and_logs_a_flapping_one_sparingly() {
    let mut redis = RedisServer::start().await;
    redis.process.kill();
    let weir = Weir::start(&per_hour(10), &["--redis", &redis.url()]).await;
    let started = std::time::Instant::now();
    for _ in 0..5 {
        weir.until_metric("weir_store_up", 0.0).await;
        assert_eq!(
            (
                weir.get("/healthcheck").await.0,
                weir.get("/ready").await.0,
                weir.ask("user=ann").await.overall_code
            ),
            (200, 200, OK)
        );
        redis.restart();
        weir.until_metric("weir_store_up", 1.0).await;
        eventually("Redis has the hit", async || redis.counters().len() == 1).await;
        redis.process.kill();
    }
    let count = |line| weir.process.output().matches(line).count() as u64;
    eventually("the log catches up with the last outage", async || {
        let log = weir.process.output();
        count("Redis is down") > 1 && log.rfind("Redis is down") > log.rfind("Redis is back")
    })
    .await;
    let most = 2 + started.elapsed().as_secs() / 10;
    for line in ["Redis is down", "Redis is back"] {
        assert!((1..=most).contains(&count(line)), "{line}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn replicas_count_each_other_and_each_takes_its_share() {
    let mut redis = RedisServer::start().await;
    let small = "key: small, rate_limit: {unit: hour, requests_per_unit: 1}";
    let shared_rules = rules(&[
        "key: user, rate_limit: {unit: hour, requests_per_unit: 12}",
        small,
    ]);
    let start = async |rules: &str| {
        Weir::start(rules, &["--redis", &redis.url(), "--drain-delay", "0s"]).await
    };
    let (first, _second, leaving) = (
        start(&shared_rules).await,
        start(&shared_rules).await,
        start(&shared_rules).await,
    );
    let _another_service = start("domain: other").await;
    first.until_metric("weir_replicas", 3.0).await;
    leaving.process.signal(Signal::SIGTERM);
    first.until_metric("weir_replicas", 2.0).await;

    redis.process.kill();
    first.until_metric("weir_store_up", 0.0).await;
    for (descriptor, share) in [("user=ann", 6), ("small=a", 1)] {
        let answers = join_all((0..20).map(|_| first.ask(descriptor))).await;
        assert_eq!(
            answers
                .iter()
                .filter(|answer| answer.overall_code == OK)
                .count(),
            share
        );
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn hits_keep_their_times_however_often_their_delivery_fails() {
    let (rig, proxy) = behind_proxy(&per_user(
        "window: 64s, requests_per_unit: 150, consistency: eventual",
    ))
    .await;
    take_down(&rig, &proxy).await;
    for time in (0..200 * SECOND).step_by(640) {
        assert!(rig.at(time).ask("user=ann").await.passed());
    }
    bring_up(&rig, &proxy).await;
    eventually("Redis has only the last window's hits", async || {
        (45..=50).contains(&rig.spend(0, "user=ann").await.left(0))
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_call_denied_for_a_late_reply_gets_its_charge_back() {
    let (rig, proxy) = behind_proxy(&per_user(
        "unit: hour, requests_per_unit: 2, on_store_failure: deny",
    ))
    .await;
    proxy.set(Link::DelayingReply(Duration::from_secs(1)));
    assert_eq!(
        rig.limiter.decide(&hurried("user=ann")).await.verdict(),
        Some(Verdict::Unavailable)
    );
    rig.until_up().await;
    assert_eq!(rig.passing(3, "user=ann").await, 2);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_slot_granted_in_an_outage_is_released_after_it() {
    let (rig, proxy) = behind_proxy(&per_user("algorithm: concurrency, max_in_flight: 1")).await;
    for _ in 0..2 {
        take_down(&rig, &proxy).await;
        let granted = rig.ask("user=ann").await;
        bring_up(&rig, &proxy).await;
        assert_eq!(rig.left("user=ann").await, 0);
        rig.decide([ending(&granted, "")]).await;
        eventually("Redis has the release", async || {
            rig.left("user=ann").await == 1
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn retry_after_counts_a_charge_that_was_decided_apart() {
    let limits =
        "[{window: 2s, requests_per_unit: 1}, {unit: hour, requests_per_unit: 2, charge: always}]";
    let (rig, proxy) = behind_proxy(&rules(&[&format!("key: user, rate_limits: {limits}")])).await;
    take_down(&rig, &proxy).await;
    assert_eq!(
        [
            rig.ask("user=ann").await.retry(),
            rig.ask("user=ann").await.retry()
        ],
        [None, Some(HOUR)]
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_count_of_replicas_that_keeps_failing_is_logged() {
    let redis = RedisServer::start().await;
    redis.exec("ACL SETUSER default -zadd");
    let mut weir = Weir::start(&per_hour(10), &["--redis", &redis.url()]).await;
    weir.process
        .wait_for_output("cannot count the replicas")
        .await;
    assert_eq!(weir.metric("weir_store_up").await, 1.0);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn without_info_a_redis_that_comes_back_empty_is_still_restored() {
    let mut redis = RedisServer::with("user default on nopass ~* +@all -info").await;
    let rig = Rig::on_url(&redis.url(), &per_hour(10)).await;
    assert_eq!(rig.passing(7, "user=ann").await, 7);
    redis.restart();
    eventually("the counter is back", async || redis.counters().len() == 1).await;
    assert_eq!(
        rig.replica(&per_hour(10))
            .await
            .passing(9, "user=ann")
            .await,
        3
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_slot_is_freed_if_its_caller_has_gone_by_the_time_it_is_granted() {
    let redis = RedisServer::start().await;
    let rules = per_user("algorithm: concurrency, max_in_flight: 1, lease: 1h");
    let proxy = Proxy::to(redis.port);
    let weir = Weir::start(&rules, &["--redis", &proxy.url()]).await;
    proxy.set(Link::DelayingReply(Duration::from_secs(2)));
    tokio::select! {
        _ = weir.ask("user=ann") => panic!("the reply was not held back"),
        () = eventually("Redis has granted it", async || redis.counters().len() == 1) => {}
    }
    eventually("the slot is free", async || {
        weir.ask("user=ann").await.overall_code == OK
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn hits_that_are_lost_at_shutdown_are_logged() {
    let url = format!("redis://127.0.0.1:{}", crate::support::process::free_port());
    let mut weir = Weir::start(&per_hour(10), &["--redis", &url, "--drain-delay", "0s"]).await;
    weir.ask("user=ann").await;
    weir.process.signal(Signal::SIGTERM);
    assert!(weir.process.exit_status().await.success());
    assert!(
        weir.process
            .output()
            .contains("Redis has not heard of keys=1")
    );
}
