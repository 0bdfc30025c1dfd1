//! The real binary, through each of its ports.

use std::time::SystemTime;

use envoy_types::pb::envoy::extensions::common::ratelimit::v3::rate_limit_descriptor::RateLimitOverride;
use envoy_types::pb::envoy::service::ratelimit::v3::RateLimitResponse;
use envoy_types::pb::google::protobuf::UInt64Value;
use envoy_types::pb::google::protobuf::value::Kind;
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::redis::RedisServer;
use crate::support::weir::*;
use crate::support::{eventually, per_hour, per_user, rules};

fn headers(response: &RateLimitResponse) -> Vec<String> {
    response
        .response_headers_to_add
        .iter()
        .map(|header| format!("{}: {}", header.key, header.value))
        .collect()
}

fn metadata(response: &RateLimitResponse, name: &str) -> Option<String> {
    match response
        .dynamic_metadata
        .as_ref()?
        .fields
        .get(name)?
        .kind
        .clone()?
    {
        Kind::StringValue(text) => Some(text),
        other => Some(format!("{other:?}")),
    }
}

fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

#[tokio::test]
async fn answers_have_statuses_headers_a_body_and_metadata() {
    let limited = "key: user, rate_limit: {name: hourly, unit: hour, requests_per_unit: 1}";
    let weir = Weir::start(
        &rules(&[limited, "key: vip, rate_limit: {unlimited: true}"]),
        &[],
    )
    .await;
    assert!(weir.process.output().contains("counts are per process"));

    let before = unix_seconds();
    let allowed = weir.ask("other=x user=ann vip=x").await;
    let [unmatched, user, vip] = &allowed.statuses[..] else {
        panic!("{allowed:?}")
    };
    assert_eq!(
        (
            allowed.overall_code,
            unmatched.code,
            &unmatched.current_limit,
            vip.limit_remaining
        ),
        (OK, OK, &None, u32::MAX)
    );
    let limit = user.current_limit.as_ref().unwrap();
    assert_eq!(
        (
            &*limit.name,
            limit.requests_per_unit,
            limit.unit,
            user.limit_remaining
        ),
        ("hourly", 1, 3, 0)
    );
    assert_eq!(user.duration_until_reset.unwrap().seconds, 3600);
    let [limit, remaining, reset] = &headers(&allowed)[..] else {
        panic!("{allowed:?}")
    };
    assert_eq!(
        (&**limit, &**remaining),
        ("x-ratelimit-limit: 1", "x-ratelimit-remaining: 0")
    );
    let reset: u64 = reset
        .strip_prefix("x-ratelimit-reset: ")
        .unwrap()
        .parse()
        .unwrap();
    assert!((before + 3600..=unix_seconds() + 3601).contains(&reset));
    assert!(allowed.raw_body.is_empty() && allowed.dynamic_metadata.is_none());

    let denied = weir.ask("other=x user=ann").await;
    assert_eq!(
        (
            denied.overall_code,
            denied.statuses[0].code,
            denied.statuses[1].code
        ),
        (OVER_LIMIT, OK, OVER_LIMIT)
    );
    let wait = denied.statuses[1].duration_until_reset.unwrap();
    assert!(wait.nanos == 0 && wait.seconds >= 3600 - (unix_seconds() - before) as i64);
    assert_eq!(
        headers(&denied)[3..],
        [format!("retry-after: {}", wait.seconds)]
    );
    assert_eq!(
        denied.raw_body,
        format!(
            r#"{{"error":"Rate limit exceeded","retry_after":{}}}"#,
            wait.seconds
        )
        .as_bytes()
    );
    assert_eq!(
        [
            metadata(&denied, "verdict").unwrap(),
            metadata(&denied, "rule").unwrap()
        ],
        ["over_limit", "hourly"]
    );
    assert!(
        weir.process
            .output()
            .contains(&metadata(&denied, "rules_version").unwrap())
    );

    assert_eq!(
        weir.metric(r#"weir_decisions_total domain="api" rule="hourly" outcome="denied""#)
            .await,
        1.0
    );
    assert_eq!(
        weir.metric(r#"weir_unmatched_total domain="api""#).await,
        2.0
    );
    assert_eq!(
        weir.metric(r#"weir_call_duration_seconds_bucket le="+Inf""#)
            .await,
        2.0
    );
}

#[tokio::test]
async fn a_shadow_denial_shows_only_in_metadata() {
    let weir = Weir::start(&per_hour(0), &["--shadow"]).await;
    let answer = weir.ask("user=ann").await;
    assert_eq!(
        (
            answer.overall_code,
            answer.statuses[0].code,
            headers(&answer)
        ),
        (OK, OK, vec![])
    );
    assert_eq!(
        [
            metadata(&answer, "verdict").unwrap(),
            metadata(&answer, "shadow").unwrap()
        ],
        ["over_limit", "BoolValue(true)"]
    );
}

#[tokio::test]
async fn the_header_style_is_a_choice_and_a_name_cannot_add_a_line() {
    let rules = per_user(r#"name: "a\r\nset-cookie: \"x\"", window: 30s, requests_per_unit: 0"#);
    let answer = Weir::start(&rules, &["--headers", "ietf"])
        .await
        .ask("user=ann")
        .await;
    let name = "a__set-cookie: _x_";
    assert_eq!(
        answer.statuses[0].current_limit.as_ref().unwrap().name,
        name
    );
    let expected = [
        format!(r#"ratelimit-policy: "{name}";q=0;w=30"#),
        format!(r#"ratelimit: "{name}";r=0;t=30"#),
    ];
    assert_eq!(headers(&answer), expected);

    let answer = Weir::start(&rules, &["--headers", "none"])
        .await
        .ask("user=ann")
        .await;
    // No wait would help with a limit of 0.
    assert!(headers(&answer).is_empty());
    assert_eq!(answer.raw_body, br#"{"error":"Rate limit exceeded"}"#);
}

#[tokio::test]
async fn hits_and_limits_come_from_the_request_or_the_descriptor() {
    let weir = Weir::start(&per_hour(100), &[]).await;
    let mut message = request("user=a user=b user=c user=d");
    message.hits_addend = 7;
    message.descriptors[1].hits_addend = Some(UInt64Value { value: 20 });
    message.descriptors[2].hits_addend = Some(UInt64Value { value: 0 });
    message.descriptors[3].limit = Some(RateLimitOverride {
        requests_per_unit: 9,
        unit: 4,
    });
    let left = async |message| {
        let answer = weir
            .client()
            .should_rate_limit(message)
            .await
            .unwrap()
            .into_inner();
        answer
            .statuses
            .iter()
            .map(|status| status.limit_remaining)
            .collect::<Vec<_>>()
    };
    assert_eq!(left(message.clone()).await, [93, 80, 100, 2]);
    message.descriptors.truncate(2);
    message.descriptors[1].is_negative_hits = true;
    assert_eq!(left(message.clone()).await, [86, 100]);

    message.descriptors[0].hits_addend = Some(UInt64Value { value: u64::MAX });
    let answer = weir
        .client()
        .should_rate_limit(message)
        .await
        .unwrap()
        .into_inner();
    assert!(
        String::from_utf8(answer.raw_body)
            .unwrap()
            .contains("can never be admitted")
    );
}

#[tokio::test]
async fn a_malformed_call_is_an_error_but_a_huge_one_is_denied() {
    let weir = Weir::start(&per_hour(100), &[]).await;
    let (mut no_domain, mut no_descriptors) = (request("user=a"), request("user=a"));
    no_domain.domain.clear();
    no_descriptors.descriptors.clear();
    for message in [no_domain, no_descriptors] {
        assert_eq!(
            weir.client()
                .should_rate_limit(message)
                .await
                .unwrap_err()
                .code(),
            tonic::Code::InvalidArgument
        );
    }
    assert_eq!(weir.ask("no-entries").await.overall_code, OK);
    assert_eq!(
        weir.ask(&format!("user={}", "x".repeat(4_000_000)))
            .await
            .statuses[0]
            .limit_remaining,
        99
    );
    assert_eq!(
        weir.ask(&format!("user={}", "x".repeat(5_000_000)))
            .await
            .overall_code,
        OVER_LIMIT
    );
    assert_eq!(weir.ask("user=a").await.overall_code, OK);
}

#[tokio::test]
async fn json_is_the_same_api() {
    let weir = Weir::start(&per_user("window: 2h, requests_per_unit: 3"), &[]).await;
    let post = async |body: String| {
        let response = post_json(&http(), weir.http_port)
            .body(body)
            .send()
            .await
            .unwrap();
        (
            response.status().as_u16(),
            response.headers().contains_key("retry-after"),
            response.json::<Value>().await.unwrap_or_default(),
        )
    };
    let call = |hits: &str| {
        format!(
            r#"{{"domain": "api", {hits}: 2, "descriptors": [{{"entries": [{{"key": "user", "value": "é"}}]}}]}}"#
        )
    };
    let (status, has_retry, answer) = post(call(r#""hitsAddend""#)).await;
    assert_eq!(
        (status, has_retry, &answer["overallCode"]),
        (200, false, &json!("OK"))
    );
    let limit = json!({"requestsPerUnit": 3, "unit": "HOUR", "unitMultiplier": 2});
    assert_eq!(
        answer["statuses"],
        json!([{"code": "OK", "currentLimit": limit, "limitRemaining": 1, "durationUntilReset": "7200s"}])
    );
    let (status, has_retry, answer) = post(call(r#""hits_addend""#)).await;
    assert_eq!(
        (status, has_retry, &answer["dynamicMetadata"]["verdict"]),
        (429, true, &json!("over_limit"))
    );

    for (body, cause) in [
        (call(r#""hits""#), "hits"),
        ("{".into(), "EOF"),
        ("{}".into(), "domain"),
        ("[".repeat(100_000), "EOF"),
    ] {
        let (status, _, answer) = post(body).await;
        assert!(
            status == 400 && answer["error"].as_str().unwrap().contains(cause),
            "{answer}"
        );
    }
}

async fn passing_of_2000(replicas: &[&Weir]) -> usize {
    let answers = join_all(
        replicas
            .iter()
            .cycle()
            .take(2000)
            .map(|weir| weir.ask("user=ann")),
    )
    .await;
    answers
        .iter()
        .filter(|answer| answer.overall_code == OK)
        .count()
}

#[tokio::test]
async fn exactly_100_of_2000_concurrent_calls_pass_in_memory() {
    assert_eq!(
        passing_of_2000(&[&Weir::start(&per_hour(100), &[]).await]).await,
        100
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn exactly_100_of_2000_concurrent_calls_pass_across_two_processes() {
    let redis = RedisServer::start().await;
    let start = async || Weir::start(&per_hour(100), &["--redis", &redis.url()]).await;
    assert_eq!(
        passing_of_2000(&[&start().await, &start().await]).await,
        100
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_window_moves_and_its_key_expires_on_the_real_clock() {
    let redis = RedisServer::start().await;
    let weir = Weir::start(
        &per_user("window: 300ms, requests_per_unit: 1"),
        &["--redis", &redis.url()],
    )
    .await;
    for code in [OVER_LIMIT, OK] {
        eventually("the window moves", async || {
            weir.ask("user=ann").await.overall_code == code
        })
        .await;
    }
    eventually("the key expires", async || redis.counters().is_empty()).await;
}
