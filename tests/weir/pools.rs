//! Fair pools, one call at a time. simulation/pools.rs has them under load.

use std::num::NonZeroU32;

use serde_json::Value;
use weir::{Order, Outcome, Resetting, Verdict};

use crate::support::browser::Browser;
use crate::support::eventually;
use crate::support::redis::cluster;
use crate::support::rig::*;
use crate::support::weir::{Weir, check_rules, run_with};

const RULES: &str = "domain: api
pools:
  backend: {unit: hour, requests_per_unit: 100}
  slots: {algorithm: concurrency, max_in_flight: 10}
descriptors:
  - {key: tenant, log_value: true, rate_limit: {pool: backend}}
  - {key: capped, rate_limits: [{pool: backend}, {unit: hour, requests_per_unit: 5}]}
  - {key: free, rate_limit: {pool: slots}}
  - {key: enterprise, rate_limit: {pool: slots, weight: 8}}
";

on_both_stores!(
    a_flood_is_held_to_its_share_and_the_pool_is_never_passed,
    a_call_that_another_limit_denies_costs_the_pool_nothing,
    lent_slots_come_back_as_they_end,
    an_override_changes_a_members_weight,
);

async fn a_flood_is_held_to_its_share_and_the_pool_is_never_passed(on: On) {
    assert_held_to_share(&Rig::new(on, RULES).await).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn so_it_is_on_a_cluster() {
    let nodes = cluster().await;
    assert_held_to_share(&Rig::on_url(&nodes[0].url(), RULES).await).await;
}

async fn assert_held_to_share(rig: &Rig) {
    assert_eq!(rig.passing(300, "tenant=flood").await, 95);
    let refused = rig.at(MINUTE).ask("tenant=flood").await;
    assert_eq!(
        (refused.verdict(), refused.retry()),
        (Some(Verdict::OverShare), Some(59 * MINUTE))
    );
    assert_eq!(rig.passing(20, "tenant=quiet").await, 5);
    assert_eq!(
        rig.ask("tenant=quiet").await.verdict(),
        Some(Verdict::OverLimit)
    );
    rig.limiter
        .reset("api", &descriptor("tenant=flood"), Resetting::All)
        .await
        .unwrap();
    assert_eq!(
        rig.passing(20, "tenant=flood").await,
        0,
        "a member's reset is not the pool's"
    );
}

async fn a_call_that_another_limit_denies_costs_the_pool_nothing(on: On) {
    let rig = Rig::new(on, RULES).await;
    assert_eq!(rig.passing(300, "capped=a").await, 5);
    let passed = rig.passing(300, "tenant=b").await;
    assert!((89..=92).contains(&passed), "{passed}");
}

async fn lent_slots_come_back_as_they_end(on: On) {
    let rig = Rig::new(on, RULES).await;
    let mut lent = Vec::new();
    for _ in 0..9 {
        lent.push(rig.ask("free=a").await);
    }
    assert_eq!(rig.passing(5, "free=a").await, 0);
    let mut taken = rig.passing(5, "enterprise=b").await;
    for decision in &lent[..7] {
        rig.decide([ending(decision, "")]).await;
        assert_eq!(rig.passing(5, "free=a").await, 0);
        taken += rig.passing(5, "enterprise=b").await;
    }
    assert_eq!(taken, 7);
}

#[tokio::test]
async fn a_pools_use_falls_with_no_call_to_show_it() {
    let rig = Rig::new(On::Memory, RULES).await;
    let granted = rig.ask("free=a").await;
    let used = || rig.limiter.pools()[1].used;
    assert_eq!(used(), 1);
    rig.at(2 * SECOND).decide([ending(&granted, "")]).await;
    eventually("the slot shows as free", async || used() == 0).await;
}

async fn an_override_changes_a_members_weight(on: On) {
    let rig = Rig::new(on, RULES).await;
    let order = Order {
        domain: "api".into(),
        descriptor: "tenant=a".into(),
        limit: Some("backend".into()),
        weight: NonZeroU32::new(3),
        duration: Some("2d".into()),
        ..Order::default()
    };
    assert_eq!(
        rig.limiter.set_override(&order).await.unwrap().after,
        "weight 3"
    );
    assert!(
        rig.limiter
            .set_override(&Order {
                amount: Some(9),
                ..order
            })
            .await
            .is_err()
    );
    let mut passed = [0, 0];
    for minute in 0..240 {
        for (tenant, call) in ["tenant=a", "tenant=b"].into_iter().enumerate() {
            let count = rig.at(minute * MINUTE).passing(5, call).await;
            passed[tenant] += if minute >= 120 { count } else { 0 };
        }
    }
    assert!(
        (140..=145).contains(&passed[0]) && (46..=49).contains(&passed[1]),
        "{passed:?}"
    );
}

#[tokio::test]
async fn a_flood_is_held_among_very_many_members() {
    let rig = Rig::new(
        On::Memory,
        &RULES.replace("requests_per_unit: 100}", "requests_per_unit: 150000}"),
    )
    .await;
    let (mut quiet, mut flood) = (0, 0);
    for member in 0..150_000 {
        let rig = rig.at(member * HOUR / 50_000);
        quiet += rig.passing(1, &format!("tenant={member}")).await;
        flood += rig
            .passing(if member < 50_000 { 0 } else { 4 }, "tenant=flood")
            .await;
    }
    assert!(
        quiet >= 149_250 && (170_000..=200_000).contains(&flood),
        "{quiet} and {flood}"
    );
}

#[test]
fn mistakes_in_pools_are_named() {
    for (from, to, message) in [
        (
            "{pool: slots}",
            "{pool: slot}",
            "a.yaml:8: this domain has no pool \"slot\": did you mean \"slots\"?",
        ),
        ("{pool: slots}", "{pool: slots, cost: 2}", "has slots"),
        (
            "{pool: slots}",
            "{pool: slots, unit: hour}",
            "does not apply to a pool's member",
        ),
        (
            "{pool: slots}",
            "{weight: 2, unit: hour, requests_per_unit: 1}",
            "`weight` needs a `pool`",
        ),
        (
            "backend: {unit",
            "backend: {algorithm: token_bucket, unit",
            "a.yaml:3: a pool's algorithm",
        ),
        (
            ", requests_per_unit: 100}",
            "}",
            "a.yaml:3: this limit is missing `requests_per_unit`",
        ),
        (
            "descriptors:",
            "---\ndomain: api\npools: {slots: {unit: day, requests_per_unit: 1}}\ndescriptors:",
            "already a pool",
        ),
    ] {
        let (code, output) = check_rules(&RULES.replace(from, to));
        assert!(
            code == 1 && output.contains(message) && !output.contains("no pool \"backend"),
            "{to}: {output}"
        );
    }
}

#[test]
fn a_test_can_put_a_flood_beside_a_quiet_tenant() {
    let tests = "tests:
  - steps:
      - {call: tenant=quiet, times: 30, every: 15m, expect: allowed, beside: {calls: [tenant=a, tenant=b], every: 10s}}";
    let run = |rules: &str| {
        run_with(
            &[("rules.yaml", rules), ("test.yaml", tests)],
            "test test.yaml --rules rules.yaml",
        )
    };
    assert_eq!(run(RULES).0, 0, "{}", run(RULES).1);
    let plain = "domain: api\ndescriptors: [{key: tenant, value: '*', share_threshold: true, rate_limit: {unit: hour, requests_per_unit: 100}}]";
    assert!(run(plain).1.contains("over_limit"), "{}", run(plain).1);
}

#[tokio::test]
#[ignore = "needs chromium"]
async fn the_page_and_the_metrics_show_who_is_held() {
    let weir = Weir::start(RULES, &[]).await;
    for _ in 0..100 {
        weir.ask("tenant=flood").await;
    }
    for (metric, value) in [
        ("capacity", 100.0),
        ("used", 95.0),
        ("share", 95.0),
        ("held_members", 1.0),
    ] {
        assert_eq!(
            weir.metric(&format!("weir_pool_{metric} backend"))
                .await
                .round(),
            value,
            "{metric}"
        );
    }
    let usage: Value =
        serde_json::from_str(&weir.run(&["usage", "api", "tenant=flood", "--json"]).1).unwrap();
    assert_eq!(
        [
            &usage["limits"][0]["remaining"],
            &usage["limits"][1]["remaining"]
        ],
        [0, 5]
    );
    let browser = Browser::open(&format!("http://127.0.0.1:{}/", weir.admin_port)).await;
    browser
        .until_text("#pools", "1 held to it: tenant=flood")
        .await;
    browser.until_text("#pools", "95 of 100").await;
    browser.close().await;
}

#[tokio::test]
async fn a_call_that_a_shadow_share_refuses_settles_nothing_with_the_pool() {
    let rules = "domain: api
pools: {backend: {unit: hour, requests_per_unit: 100}}
descriptors: [{key: tenant, shadow_mode: true, rate_limit: {pool: backend, refund_on: [5xx]}}]";
    let rig = Rig::new(On::Memory, rules).await;
    assert_eq!(rig.passing(95, "tenant=flood").await, 95);
    for _ in 0..10 {
        let refused = rig.ask("tenant=flood").await;
        assert_eq!(refused.outcome(), Outcome::Shadow);
        if refused.lease.is_some() {
            rig.decide([ending(&refused, ",status=500")]).await;
        }
    }
    rig.ask("tenant=quiet").await;
    assert_eq!(rig.limiter.pools()[0].used, 96);
}
