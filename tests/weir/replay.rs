//! `weir replay`, on logs that a real Weir has written.

use std::fs;

use envoy_types::pb::google::protobuf::UInt64Value;
use envoy_types::pb::google::protobuf::value::Kind;
use futures_util::future::join_all;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::support::redis::RedisServer;
use crate::support::weir::{Weir, request, run_with};
use crate::support::{eventually, per_hour, per_user, rules};

const SECRET: &str = "0123456789abcdef";

async fn start(rules: &str, args: &[&str]) -> Weir {
    let audit = [
        "--audit-log",
        "audit.log",
        "--audit",
        "all",
        "--secret",
        SECRET,
    ];
    Weir::start(rules, &[&audit, args].concat()).await
}

/// Once it has all the calls so far.
async fn log_of(weir: &Weir) -> String {
    weir.ask("last=call").await;
    let read = || fs::read_to_string(weir.path("audit.log")).unwrap();
    eventually("the log is written", async || {
        read().contains("last=") && read().ends_with('\n')
    })
    .await;
    read()
}

/// Of so many calls for each descriptor.
async fn record(rules: &str, calls: &[(&str, usize)]) -> String {
    let weir = start(rules, &[]).await;
    for (descriptors, times) in calls {
        for _ in 0..*times {
            weir.ask(descriptors).await;
        }
    }
    log_of(&weir).await
}

fn replay_with(log: &str, rules: &str, options: &str) -> (i32, String) {
    run_with(
        &[("audit.log", log), ("config/rules.yaml", rules)],
        &format!("replay audit.log{options}"),
    )
}

fn replay(log: &str, rules: &str, options: &str) -> Value {
    let output = replay_with(log, rules, &format!(" --json{options}")).1;
    serde_json::from_str(&output).expect(&output)
}

fn changes(report: &Value) -> [u64; 2] {
    ["newly_denied", "newly_allowed"].map(|change| report[change]["calls"].as_u64().unwrap())
}

async fn make_calls(weir: &Weir, seed: u64) {
    let random = &mut SmallRng::seed_from_u64(seed);
    let mut leases = Vec::new();
    for _ in 0..400 {
        let keys = [
            "sliding", "fixed", "bucket", "slots", "reserve", "glob", "trial", "own",
        ];
        let mut descriptor = || {
            format!(
                "{}=v{}",
                keys[random.random_range(0..keys.len())],
                random.random_range(0..4)
            )
        };
        let mut call = request(&format!("{} {}", descriptor(), descriptor()));
        match random.random_range(0..8) {
            0 => call.hits_addend = 2,
            1 => {
                call.descriptors[0].hits_addend = Some(UInt64Value {
                    value: random.random_range(0..4),
                })
            }
            _ => {}
        }
        let answer = weir
            .client()
            .should_rate_limit(call)
            .await
            .unwrap()
            .into_inner();
        let lease = answer
            .dynamic_metadata
            .and_then(|mut metadata| metadata.fields.remove("lease")?.kind);
        if let Some(Kind::StringValue(token)) = lease {
            leases.push(token);
        }
        if let Some(token) = leases.pop_if(|_| random.random_bool(0.3)) {
            weir.ask(&format!(
                "lease={token},cost={},status=200",
                random.random_range(0..9)
            ))
            .await;
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn unchanged_rules_give_the_logged_verdicts() {
    let rules = rules(&[
        "key: sliding, rate_limits: [{window: 100ms, requests_per_unit: 4}, {unit: hour, requests_per_unit: 25}]",
        "key: fixed, rate_limit: {algorithm: fixed_window, unit: year, requests_per_unit: 12, charge: always}",
        "key: bucket, rate_limit: {algorithm: token_bucket, unit: hour, requests_per_unit: 10}",
        "key: slots, rate_limit: {algorithm: concurrency, max_in_flight: 1, lease: 1h}",
        "key: reserve, rate_limit: {unit: hour, requests_per_unit: 50, reserve: 5}",
        "key: glob, value: '*1', share_threshold: true, rate_limit: {unit: hour, requests_per_unit: 3}",
        "key: glob, regex: 'v[23]', rate_limit: {unit: hour, requests_per_unit: 7}",
        "key: trial, shadow_mode: true, rate_limit: {unit: hour, requests_per_unit: 1}",
        "key: own, value: v0, reject: unauthenticated",
    ]);
    let redis = RedisServer::start().await;
    for args in [&[][..], &["--redis", &redis.url()]] {
        let weir = start(&rules, args).await;
        make_calls(&weir, 1).await;
        weir.run(&["reset", "api", "fixed=v1"]);
        make_calls(&weir, 2).await;
        let log = log_of(&weir).await;
        assert!(log.matches("\"over_limit\"").count() > 200 && !log.contains("v3"));
        // A comment gives the same rules another version.
        for rules in [rules.clone(), format!("# Edited\n{rules}")] {
            let report = replay(&log, &rules, "");
            assert_eq!(
                (changes(&report), &report["calls"], &report["unjudged"]),
                ([0, 0], &json!(801), &json!([])),
                "{args:?}"
            );
        }
    }
}

#[tokio::test]
async fn a_call_that_takes_no_slot_has_no_end_to_miss() {
    let rules = per_user("algorithm: concurrency, max_in_flight: 1");
    let weir = start(&rules, &[]).await;
    let mut call = request("user=a");
    call.descriptors[0].hits_addend = Some(UInt64Value { value: 0 });
    weir.client().should_rate_limit(call).await.unwrap();
    let report = replay(&log_of(&weir).await, &rules, "");
    assert_eq!(
        (&report["calls"], &report["unjudged"]),
        (&json!(2), &json!([]))
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_burst_on_two_replicas_is_replayed_from_both_logs() {
    let (redis, rules) = (RedisServer::start().await, per_hour(20));
    let args = ["--redis", &redis.url()];
    let replicas = [start(&rules, &args).await, start(&rules, &args).await];
    let users = ["user=a", "user=b", "user=c"];
    join_all((0..600).map(|call| replicas[call % 2].ask(users[call % 3]))).await;
    let logs = [log_of(&replicas[0]).await, log_of(&replicas[1]).await];
    let files = [
        ("a", &*logs[0]),
        ("b", &logs[1]),
        ("config/rules.yaml", &rules),
    ];
    let (code, output) = run_with(&files, "replay a b");
    assert!(
        code == 0
            && output.contains("602 calls in ")
            && output.ends_with(": 0 newly denied, 0 newly allowed\n"),
        "{output}"
    );
}

#[tokio::test]
async fn a_change_shows_whom_it_hits_and_what_would_hit_nobody() {
    let log = record(
        &per_hour(10),
        &[("user=a", 14), ("user=b", 7), ("user=c", 2)],
    )
    .await;
    let report = replay(&log, &per_hour(5), "");
    let limit = &report["limits"][0];
    assert_eq!(changes(&report), [7, 0]);
    assert_eq!(limit["newly_denied"], json!({"calls": 7, "callers": 2}));
    assert_eq!(
        limit["peak_use"],
        json!({"p50": 7, "p90": 14, "p99": 14, "max": 14})
    );
    assert_eq!(
        (
            &limit["least_amount"],
            &limit["changed_callers"][0]["newly_denied"]
        ),
        (&json!(14), &json!(5))
    );
    assert!(log.contains(limit["changed_callers"][0]["descriptor"].as_str().unwrap()));
    assert_eq!(changes(&replay(&log, &per_hour(14), "")), [0, 4]);
    assert_eq!(changes(&replay(&log, &per_hour(13), "")), [0, 3]);
    assert_eq!(
        replay(&log, &rules(&["key: user"]), "")["other_rules"]["user"]["newly_allowed"],
        4
    );
    let trial = replay(
        &log,
        &per_user("unit: hour, requests_per_unit: 5, shadow_mode: true"),
        "",
    );
    assert_eq!(
        (changes(&trial), changes(&trial["limits"][0])),
        ([0, 4], [7, 4])
    );
    for (threshold, code) in [
        ("calls 7", 0),
        ("calls 6", 1),
        ("calls 30%", 0),
        ("calls 29%", 1),
        ("callers 2", 0),
        ("callers 1", 1),
    ] {
        assert_eq!(
            replay_with(&log, &per_hour(5), &format!(" --max-{threshold}")).0,
            code,
            "{threshold}"
        );
    }
}

#[tokio::test]
async fn what_fingerprints_hide_is_said() {
    let log = record(&per_hour(10), &[("user=ann", 5)]).await;
    let with = |rule: &str| {
        per_hour(10)
            + &format!(
                "  - {{key: user, {rule}, rate_limit: {{unit: hour, requests_per_unit: 1}}}}"
            )
    };
    let secret = format!(" --secret {SECRET}");
    for (rules, options, denied, unjudged) in [
        (with("value: ann"), "", 0, json!("user=ann")),
        (
            with("value: ann"),
            " --secret another-secret-entirely",
            0,
            json!("user=ann"),
        ),
        (with("value: ann"), &secret, 4, Value::Null),
        (with("value: 'a*'"), &secret, 0, json!("user=a*")),
        (
            per_hour(10) + "normalize: {user: case}",
            &secret,
            0,
            json!("user"),
        ),
        (
            per_user("algorithm: concurrency, max_in_flight: 1"),
            "",
            0,
            json!("user"),
        ),
    ] {
        let report = replay(&log, &rules, options);
        assert_eq!(
            (changes(&report)[0], &report["unjudged"][0]["rule"]),
            (denied, &unjudged),
            "{rules}"
        );
    }
    let log = record(
        &per_hour(10).replace("key: user", "key: user, log_value: true"),
        &[("user=ann", 5)],
    )
    .await;
    assert_eq!(changes(&replay(&log, &with("value: 'a*'"), "")), [4, 0]);
}

#[tokio::test]
async fn a_log_may_be_rotated_shuffled_or_mixed_with_other_lines() {
    for algorithm in ["sliding_window", "fixed_window", "token_bucket"] {
        let rules = per_user(&format!(
            "algorithm: {algorithm}, unit: year, requests_per_unit: 10"
        ));
        let log = record(&rules, &[("user=a other=b", 15)]).await;
        let mut lines: Vec<_> = log.lines().skip(12).collect();
        lines.sort_by_key(|line| line.contains("other="));
        let log = format!(
            "\0\0{}\r\n2027-01-02 INFO serving\n{{\"time\":",
            lines.join("\r\n")
        );
        let report = replay(&log, &rules, "");
        assert_eq!(
            (changes(&report), &report["calls"]),
            ([0, 0], &json!(10)),
            "{algorithm}"
        );
        assert_eq!(report["lines"]["unreadable"], 3);
    }
    let of_denials =
        r#"{"event":"decision","domain":"api","descriptor":"user=#1","outcome":"denied"}"#;
    for (log, cause) in [(of_denials, "`--audit all`"), ("", "no call in 0 lines")] {
        let (code, output) = replay_with(log, &per_hour(1), "");
        assert!(code == 1 && output.contains(cause), "{output}");
    }
}

#[tokio::test]
async fn overrides_blocks_and_resets_are_replayed() {
    let limits = "key: user, rate_limits: [{name: rate, unit: hour, requests_per_unit: 2}, {name: daily, unit: day, requests_per_unit: 5}]";
    let rules = rules(&[limits]);
    let weir = start(&rules, &[]).await;
    for (command, user) in [
        (
            "override api user=ann --limit rate --amount 4 --for 1h",
            "ann",
        ),
        ("reset api user=ann", "ann"),
        ("block api user=bob --for 1h", "bob"),
        ("overrides", "cy"),
    ] {
        assert_eq!(weir.run(&command.split(' ').collect::<Vec<_>>()).0, 0);
        for _ in 0..6 {
            weir.ask(&format!("user={user}")).await;
        }
    }
    let log = log_of(&weir).await;
    let changes = |report: &Value| {
        ["newly_denied", "newly_allowed"].map(|change| report[change]["calls"].clone())
    };
    assert_eq!(changes(&replay(&log, &rules, "")), [0, 0]);

    let boosted =
        format!("{rules}overrides: [{{match: user=cy, limit: rate, requests_per_unit: 3}}]");
    assert_eq!(
        changes(&replay(&log, &boosted, &format!(" --secret {SECRET}"))),
        [0, 1]
    );
    assert_eq!(replay(&log, &boosted, "")["unjudged"][0]["rule"], "user=cy");
}

#[tokio::test]
async fn a_slot_is_freed_even_if_its_end_is_logged_before_its_call() {
    let rules = per_user("algorithm: concurrency, max_in_flight: 1");
    let weir = start(&rules, &[]).await;
    for _ in 0..2 {
        let metadata = weir.ask("user=ann").await.dynamic_metadata.unwrap();
        let Some(Kind::StringValue(lease)) = &metadata.fields["lease"].kind else {
            panic!("{metadata:?}")
        };
        weir.ask(&format!("lease={lease}")).await;
    }
    let log = log_of(&weir).await;
    let mut lines: Vec<Value> = log
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let end = lines
        .iter()
        .position(|line| line["event"] == "lease_returned")
        .unwrap();
    lines[end]["returned"]["at"] = lines[end - 1]["call"]["at"].clone();
    lines.swap(end - 1, end);
    let log: String = lines.iter().map(|line| format!("{line}\n")).collect();
    assert_eq!(replay(&log, &rules, "")["newly_denied"]["calls"], 0);
}
