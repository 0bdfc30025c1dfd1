//! Answers that are envoyproxy/ratelimit's, where Weir's own would differ.

use envoy_types::pb::envoy::service::ratelimit::v3::RateLimitResponse;
use envoy_types::pb::google::protobuf::UInt64Value;
use serde_json::{Value, json};

use crate::support::ratelimit::{redis_url, start};
use crate::support::redis::RedisServer;
use crate::support::rig::*;
use crate::support::weir::*;
use crate::support::{per_user, rules};

on_both_stores!(
    a_check_with_cost_0_passes_at_exactly_the_limit,
    quotas_are_used_up_in_turn
);

async fn a_check_with_cost_0_passes_at_exactly_the_limit(on: On) {
    for kind in [
        "algorithm: sliding_window",
        "algorithm: fixed_window",
        "algorithm: token_bucket",
        "consistency: eventual",
        "charge: always",
    ] {
        for as_ratelimit in [false, true] {
            let rules = per_user(&format!("unit: hour, requests_per_unit: 10, {kind}"));
            let rig = Rig::with(on, &rules, |setup| {
                setup.limiter.as_ratelimit = as_ratelimit
            })
            .await;
            let mut passed = 0;
            while passed < 9 && rig.spend(0, "user=ann").await.passed() {
                rig.spend(5, "user=ann").await;
                passed += 1;
            }
            assert_eq!(passed, if as_ratelimit { 3 } else { 2 }, "{kind}");
        }
    }
}

/// Each request goes to the service that the metadata names, which is charged afterwards.
async fn quotas_are_used_up_in_turn(on: On) {
    let quota = |name, amount| {
        format!(
            "key: service, value: {name}, quota_mode: true, metadata: {{go: {name}}}, rate_limit: {{unit: minute, requests_per_unit: {amount}}}"
        )
    };
    let rules = rules(&[&quota("a", 1), &quota("b", 2)]);
    let rig = Rig::with(on, &rules, |setup| setup.limiter.as_ratelimit = true).await;
    for minute in 0..2 {
        let mut served = String::new();
        for _ in 0..7 {
            let checks = [costing(0, "service=a"), costing(0, "service=b")];
            let decision = rig.at(minute * MINUTE).decide(checks).await;
            let service = decision.metadata.get("go").and_then(Value::as_str);
            assert_eq!(decision.passed(), service.is_some());
            if let Some(service) = service {
                served += service;
                rig.spend(1, &format!("service={service}")).await;
            }
        }
        assert_eq!(served, "aabbb");
    }
}

#[tokio::test]
async fn a_check_with_cost_0_passes_at_exactly_the_limit_in_an_outage() {
    let weir = start(Some(&per_user("unit: hour, requests_per_unit: 2")), "").await;
    let spend = async |value| {
        let mut call = request("user=ann");
        call.descriptors[0].hits_addend = Some(UInt64Value { value });
        weir.client()
            .should_rate_limit(call)
            .await
            .unwrap()
            .into_inner()
            .overall_code
    };
    for _ in 0..3 {
        assert_eq!(spend(0).await, OK);
        spend(1).await;
    }
    assert_eq!(spend(0).await, OVER_LIMIT);
}

fn summary(answer: &RateLimitResponse) -> (i32, Vec<i32>, Vec<&str>) {
    let headers = answer.response_headers_to_add.iter().take(2);
    (
        answer.overall_code,
        answer.statuses.iter().map(|status| status.code).collect(),
        headers.map(|header| &*header.value).collect(),
    )
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn shadow_answers_keep_the_descriptors_code_and_the_headers() {
    let redis = RedisServer::start().await;
    let rules = rules(&[
        "key: user, rate_limit: {unit: hour, requests_per_unit: 1}",
        "key: trial, shadow_mode: true, rate_limit: {unit: hour, requests_per_unit: 1}",
        "key: all, rate_limit: {unit: hour, requests_per_unit: 9}",
    ]);
    let variables = format!("{} LIMIT_RESPONSE_HEADERS_ENABLED=true", redis_url(&redis));
    let shadow = start(Some(&rules), &format!("{variables} SHADOW_MODE=true")).await;
    let call = "all=a user=a trial=a";
    assert_eq!(
        summary(&shadow.ask(call).await),
        (OK, vec![OK; 3], vec!["1", "0"])
    );
    assert_eq!(
        summary(&shadow.ask(call).await),
        (OK, vec![OK, OVER_LIMIT, OK], vec!["1", "0"])
    );

    let enforcing = start(Some(&rules), &variables).await;
    assert_eq!(
        summary(&enforcing.ask("all=a trial=a").await),
        (OK, vec![OK; 2], vec!["1", "0"])
    );
}

#[tokio::test]
async fn echoed_metadata_has_what_was_sent_and_the_metadata_of_limits_that_passed() {
    let rules = rules(&[
        "key: user, metadata: {user: true}, rate_limit: {unit: hour, requests_per_unit: 9}",
        "key: free, metadata: {free: true}, rate_limit: {unlimited: true}",
    ]);
    let weir = start(Some(&rules), "RESPONSE_DYNAMIC_METADATA=true").await;
    let entry = |key| json!([{"key": key, "value": "a"}]);
    let call = json!({"domain": "api", "hitsAddend": 3, "descriptors": [
        {"entries": entry("user")},
        {"entries": entry("free"), "hitsAddend": 1},
        {"entries": entry("own"), "hitsAddend": 0, "limit": {"requestsPerUnit": 42, "unit": "HOUR"}},
    ]});
    let post = post_json(&http(), weir.http_port);
    let answer: Value = post.json(&call).send().await.unwrap().json().await.unwrap();
    let expected = json!({"domain": "api", "hitsAddend": 3.0, "metadata": {"user": true}, "descriptors": [
        {"entries": ["user=a"]},
        {"entries": ["free=a"], "hitsAddend": 1.0},
        {"entries": ["own=a"], "hitsAddend": 0.0, "limit": "requests_per_unit:42 unit:HOUR"},
    ]});
    assert_eq!(answer["dynamicMetadata"], expected);
}
