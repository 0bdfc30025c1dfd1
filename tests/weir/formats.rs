//! What was stored with a release opens, whole, in every later one. Add to these; never edit them.

use crate::support::rig::*;
use crate::support::weir::check_rules;
use crate::support::{eventually, per_hour, per_user};

/// A limit, the key and value of `user=ann` after hits at 0 and 10 ms, and what they mean at 20 ms.
const COUNTERS_V1: [(&str, &str, &str, u64, u64); 5] = [
    (
        "unit: minute, requests_per_unit: 5",
        "weir1{Ow}ej_rNlsCiSNJ_rOWQsJDw",
        "000c010000000a0c01000000f10c01856800000000000000400a0c9b5cbc03",
        3,
        MINUTE - 20,
    ),
    (
        "algorithm: fixed_window, unit: month, requests_per_unit: 5",
        "weir1{J9}icRTDgGYGbppFAtOwGXqw",
        "f1000180480000000000000040003040fcbc03",
        3,
        31 * DAY - 20,
    ),
    (
        "algorithm: token_bucket, unit: hour, requests_per_unit: 5, penalty: {after: 9, block: 1m}",
        "weir1{Bl}zka-AhyXpY7hPXgjGEVaw",
        "0000000000000000000000000100000000000a0c9b5cbc0307000a0c9b01000000f221015d9a0000008033775b410a0c9b5cbc03",
        3,
        12 * MINUTE - 20,
    ),
    (
        "algorithm: leaky_bucket, unit: hour, requests_per_unit: 5",
        "weir1{K7}ml_Kx26-auOnhVi-0gpGw",
        "f100012c9a0000000040774b41000c9b5cbc03",
        0,
        12 * MINUTE - 20,
    ),
    (
        "algorithm: concurrency, max_in_flight: 5",
        "weir1{K7}4maHNRFs-VtFowBUOUGDg",
        "000c9b5cbc03a0ec041ca9520a0c9b5cbc03fbd5a5a071d20a0c9b5cbc034a6dda6682e0f12401856800000000000000000a0c9b5cbc03",
        2,
        MINUTE - 20,
    ),
];

#[tokio::test]
#[ignore = "needs redis-server"]
async fn counters_in_format_1_are_read() {
    for (limit, key, value, remaining, reset) in COUNTERS_V1 {
        let rig = Rig::new(On::Redis, &per_user(limit)).await;
        redis::cmd("SET")
            .arg(key)
            .arg(hex::decode(value).unwrap())
            .exec(&mut rig.server().connection())
            .unwrap();
        let usage = rig.at(20).spend(0, "user=ann").await.statuses[0]
            .usage
            .clone()
            .unwrap();
        assert_eq!(
            (usage.remaining, usage.reset),
            (remaining, reset),
            "{limit}"
        );
    }
}

/// In a rolling upgrade, 0.1.0 takes anything else for damage. A bucket's value starts with an
/// entry for its running total, which that release keeps and ignores.
#[tokio::test]
#[ignore = "needs redis-server"]
async fn counters_are_written_as_0_1_0_reads_them() {
    let [sliding, fixed, _, leaky, _] = COUNTERS_V1;
    // It expires a period later than that release's.
    let quota = "f10001ccfb0000000000000040003040fcbc03";
    let bucket = "000c9b01000000f107012c9a0000000040774b41000c9b5cbc03";
    for (limit, key, value) in [
        (sliding.0, sliding.1, sliding.2),
        (fixed.0, fixed.1, quota),
        (leaky.0, leaky.1, bucket),
    ] {
        let rig = Rig::new(On::Redis, &per_user(limit)).await;
        rig.ask("user=ann").await;
        rig.at(10).ask("user=ann").await;
        let stored: Vec<u8> = rig.server().run(&format!("GET {key}"));
        assert_eq!(hex::encode(stored), value, "{limit}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn replicas_of_0_1_0_are_on_the_same_roster() {
    let two_domains = format!("{}---\ndomain: edge", per_hour(1));
    for (rules, roster) in [(per_hour(1), "7fe55c1f4e73"), (two_domains, "d4a9e2ce1ef0")] {
        let rig = Rig::new(On::Redis, &rules).await;
        let key = format!("weir1{{mm}}AAAAAAAAAAAAAAAAAAAAA:replicas:{roster}");
        rig.server()
            .exec(&format!("ZADD {key} {} 12345", START + 5000));
        eventually("it is counted", async || rig.replicas() == 2).await;
        assert_eq!(rig.server().run::<u32>(&format!("ZCARD {key}")), 2);
    }
}

/// Every field of format 1.
const RULES_V1: &str = r#"
name: note
domain: api
on_store_failure: allow
authz:
  api_keys:
    header: x-key
    keys: [{sha256: 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08, id: a, account: b, plan: c}]
  jwt: {account: sub, plan: plan, payload_in_metadata: jwt}
  anonymous: allow
  trusted_proxies: [10.0.0.0/8]
  descriptors: [[remote_address], [method, host, path, "header:x-a", "context:b"], [plan, account, key_id]]
descriptors:
  - {key: remote_address, name: note, log_value: true, value_to_metric: true, rate_limit: {window: 30s, requests_per_unit: 1}}
  - {key: a, value: "x*", share_threshold: true, shadow_mode: true, rate_limit: {name: n, unit: hour, requests_per_unit: 1}}
  - {key: a, cidr: "::/0", rate_limit: {unlimited: true, replaces: [{name: n}]}}
  - {key: a, regex: "y+", descriptors: [{key: b, reject: unauthenticated}]}
  - key: c
    quota_mode: true
    detailed_metric: true
    metadata: {a: 1}
    rate_limits:
      - {algorithm: sliding_window, unit: day, requests_per_unit: 9, cost: 2, charge: always, penalty: {after: 1, block: 1m}}
      - {algorithm: fixed_window, unit: month, requests_per_unit: 1, consistency: eventual, on_store_failure: deny}
      - {algorithm: token_bucket, unit: second, requests_per_unit: 1, burst: 2}
      - {algorithm: leaky_bucket, unit: second, requests_per_unit: 1, max_delay: 1s}
      - {algorithm: concurrency, max_in_flight: 1, lease: 1m}
"#;

#[test]
fn rules_in_format_1_are_read() {
    let (code, output) = check_rules(RULES_V1);
    assert!(
        code == 0 && output.starts_with("OK: 5 rules in 1 domain"),
        "{output}"
    );
}
