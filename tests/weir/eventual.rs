//! Eventual limits, with a Redis in each region and a global one. The bound on overshoot is
//! tested in simulation/.

use std::time::Duration;

use futures_util::FutureExt;
use nix::sys::signal::Signal;
use weir::{Outcome, Request, Verdict};

use crate::support::proxy::{Link, Proxy};
use crate::support::redis::RedisServer;
use crate::support::rig::*;
use crate::support::weir::{OK, Weir};
use crate::support::{eventually, per_user, rules};

const NEVER: Duration = Duration::from_secs(3600);
const SOON: Duration = Duration::from_millis(20);

fn mixed_rules(algorithm: &str) -> String {
    let eventual = |key, more| {
        format!(
            "key: {key}, rate_limit: {{algorithm: {algorithm}, unit: hour, requests_per_unit: 100, consistency: eventual{more}}}"
        )
    };
    rules(&[
        &eventual("tenant", ""),
        &eventual("billed", ", on_store_failure: deny"),
        "key: user, rate_limit: {unit: hour, requests_per_unit: 3}",
    ])
}

struct Region {
    rig: Rig,
    redis: RedisServer,
}

async fn region(global: &str, rules: &str, sync_interval: Duration) -> Region {
    let redis = RedisServer::start().await;
    Region {
        rig: Rig::on_urls(&[redis.url(), global.into()], rules, |setup| {
            setup.counters.sync_interval = sync_interval
        })
        .await,
        redis,
    }
}

/// What Redis says is left, as a replica that has no part in the traffic sees it.
async fn until_stored(global: &RedisServer, rules: &str, text: &str, left: u64) {
    let observer = Rig::on_url(&global.url(), rules).await;
    observer.stop_upkeep();
    let stored = async || {
        observer
            .limiter
            .usage("api", &descriptor(text))
            .await
            .unwrap()
            .limits[0]
            .remaining
    };
    eventually(
        &format!("Redis says that {text} has {left} left"),
        async || stored().await == Some(left),
    )
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn one_replica_decides_at_once_and_gets_exactly_the_whole_limit() {
    for algorithm in ["sliding_window", "fixed_window", "token_bucket"] {
        // A new one each time, or the last round's replica would still be counted.
        let global = RedisServer::start().await;
        let rules = mixed_rules(algorithm);
        let Region { rig, .. } = &region(&global.url(), &rules, NEVER).await;
        assert_eq!(rig.ask("tenant=a").now_or_never().unwrap().left(0), 99);
        // A key's first hit does not wait for the next sync.
        until_stored(&global, &rules, "tenant=a", 99).await;
        assert!((0..40).all(|_| rig.ask("tenant=a").now_or_never().unwrap().passed()));
        until_stored(&global, &rules, "tenant=a", 99).await;
        assert_eq!(rig.passing(200, "tenant=a").await, 59, "{algorithm}");
        until_stored(&global, &rules, "tenant=a", 0).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn first_hits_wait_for_the_sync_until_they_are_a_64th_of_the_share() {
    let global = RedisServer::start().await;
    let rules = rules(&[
        "key: tenant, rate_limit: {unit: hour, requests_per_unit: 6400, consistency: eventual}",
    ]);
    let Region { rig, .. } = &region(&global.url(), &rules, NEVER).await;
    assert_eq!(rig.passing(49, "tenant=a").await, 49);
    until_stored(&global, &rules, "tenant=a", 6400).await;
    assert!(rig.ask("tenant=a").await.passed());
    until_stored(&global, &rules, "tenant=a", 6350).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn strict_limits_stay_in_their_region_and_quotas_hold_worldwide() {
    let (global, rules) = (RedisServer::start().await, mixed_rules("sliding_window"));
    let regions = [
        region(&global.url(), &rules, SOON).await,
        region(&global.url(), &rules, SOON).await,
    ];
    for Region { rig, redis } in &regions {
        assert_eq!(rig.passing(10, "tenant=a user=ann").await, 3);
        assert_eq!(redis.counters().len(), 1);
    }
    // The denied calls cost the quota nothing.
    until_stored(&global, &rules, "tenant=a", 94).await;
    assert_eq!(regions[0].rig.passing(200, "tenant=a").await, 94);
    assert_eq!(global.counters().len(), 1);
    until_stored(&global, &rules, "tenant=a", 0).await;
    // Its share of what it last knew to remain.
    assert!(regions[1].rig.passing(200, "tenant=a").await <= 50);
    assert!(!regions[1].rig.ask("tenant=a user=bob").await.passed());
    eventually("the strict limit has its charge back", async || {
        regions[1].rig.spend(0, "user=bob").await.left(0) == 3
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn in_a_partition_each_limit_follows_its_policy_and_usage_is_settled_afterwards() {
    let (global, rules) = (RedisServer::start().await, mixed_rules("sliding_window"));
    let proxy = Proxy::to(global.port);
    let Region { rig, .. } = &region(&proxy.url(), &rules, SOON).await;
    proxy.set(Link::Refusing);
    rig.until_down().await;
    assert_eq!(
        rig.ask("billed=a").await.verdict(),
        Some(Verdict::Unavailable)
    );
    assert_eq!(
        (
            rig.ask("tenant=a").await.outcome(),
            rig.ask("user=ann").await.outcome()
        ),
        (Outcome::LocalAllowed, Outcome::Allowed)
    );
    assert_eq!(rig.passing(29, "tenant=a").await, 29);
    let lag = || rig.limiter.counters().backlog().lag;
    assert_eq!((rig.at(700), lag()).1, 700);

    proxy.set(Link::Open);
    until_stored(&global, &rules, "tenant=a", 70).await;
    eventually("the lag is gone", async || lag() == 0).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_cost_reported_afterwards_is_recorded() {
    let (global, rules) = (RedisServer::start().await, mixed_rules("sliding_window"));
    let Region { rig, .. } = &region(&global.url(), &rules, NEVER).await;
    for used in [90, 50] {
        assert!(rig.spend(0, "tenant=a").await.passed());
        rig.spend(used, "tenant=a").await;
    }
    assert!(!rig.spend(0, "tenant=a").await.passed());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn idle_keys_are_evicted() {
    let global = RedisServer::start().await;
    let Region { rig, .. } = &region(&global.url(), &mixed_rules("sliding_window"), SOON).await;
    for tenant in 0..100 {
        rig.ask(&format!("tenant={tenant}")).await;
    }
    rig.passing(100, "tenant=busy").await;
    rig.until_up().await;
    assert_eq!(rig.keys_held(), 101);
    rig.at(2 * MINUTE);
    eventually("only the exhausted key is kept", async || {
        rig.keys_held() == 1
    })
    .await;
    // The clock keeps running, since a look that is under way as it jumps renews the key.
    let mut elapsed = 0;
    eventually("that one goes too", async || {
        elapsed += 2 * HOUR;
        rig.at(elapsed).keys_held() == 0
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn pending_hits_are_flushed_at_shutdown() {
    let (regional, global) = (RedisServer::start().await, RedisServer::start().await);
    let rules = per_user("unit: hour, requests_per_unit: 1000, consistency: eventual");
    let args = [
        "--redis",
        &regional.url(),
        "--global-redis",
        &global.url(),
        "--sync-interval",
        "1h",
        "--drain-delay",
        "0s",
    ];
    let mut weir = Weir::start(&rules, &args).await;
    for _ in 0..20 {
        assert_eq!(weir.ask("user=ann").await.overall_code, OK);
    }
    weir.process.signal(Signal::SIGTERM);
    assert!(weir.process.exit_status().await.success());
    let next = Weir::start(&rules, &args).await;
    assert!(
        next.run(&["usage", "api", "user=ann", "--json"])
            .1
            .contains("\"remaining\": 980")
    );
    assert!(regional.counters().is_empty());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_caller_who_cannot_wait_for_redis_gets_honest_answers() {
    let global = RedisServer::start().await;
    let limit = |amount| {
        per_user(&format!(
            "unit: hour, requests_per_unit: {amount}, consistency: eventual"
        ))
    };
    let Region { rig, .. } = &region(&global.url(), &limit(2), SOON).await;
    let ask = async || {
        let decision = rig
            .limiter
            .decide(&Request {
                timeout: Some(Duration::ZERO),
                ..Request::new("api", vec![descriptor("user=ann")])
            })
            .await;
        rig.until_up().await;
        decision.retry()
    };
    assert_eq!(
        [ask().await, ask().await, ask().await],
        [None, None, Some(HOUR)]
    );
    rig.reload(&limit(3));
    assert_eq!([ask().await, ask().await], [None, Some(HOUR)]);
    rig.at(HOUR - 1);
    assert_eq!(ask().await, Some(1));
    rig.at(HOUR);
    assert_eq!(ask().await, None);
    assert_eq!(rig.limiter.counters().backlog().lag, 0);
}
