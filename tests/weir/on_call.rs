//! The commands of docs/on-call.md, against running replicas.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use envoy_types::pb::google::protobuf::value::Kind;
use serde_json::{Value, json};

use crate::support::envoy::{Envoy, header};
use crate::support::process::{peak_megabytes, repo_text};
use crate::support::redis::RedisServer;
use crate::support::rig::{HOUR, MINUTE, On, Rig, descriptor};
use crate::support::weir::*;
use crate::support::{eventually, rules};

const RULES: &str = "domain: api
normalize: {tenant: case}
descriptors:
  - key: tenant
    rate_limits:
      - {name: rate, unit: hour, requests_per_unit: 2}
      - {name: monthly, algorithm: fixed_window, unit: year, requests_per_unit: 100}
  - {key: site, rate_limit: {name: ceiling, unit: hour, requests_per_unit: 0, consistency: eventual}}
  - {key: trial, shadow_mode: true, rate_limit: {name: next, unit: hour, requests_per_unit: 0}}
";

fn run(weir: &Weir, line: &str) -> (i32, String) {
    weir.run(&line.split(' ').collect::<Vec<_>>())
}

fn json_of(weir: &Weir, line: &str) -> Value {
    serde_json::from_str(&run(weir, &format!("{line} --json")).1).unwrap()
}

/// Those fields of each object.
fn pick(objects: &Value, fields: &[&str]) -> Value {
    let pick = |object: &Value| {
        fields
            .iter()
            .map(|field| object[field].clone())
            .collect::<Value>()
    };
    objects.as_array().unwrap().iter().map(pick).collect()
}

async fn audit_lines(weir: &Weir, event: &str, count: usize) -> Value {
    let read = || {
        let log = fs::read_to_string(weir.path("audit.log")).unwrap();
        let lines = log
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        lines
            .filter(|line| line["event"] == event)
            .collect::<Vec<_>>()
    };
    eventually(&format!("there are {count} lines of {event}"), async || {
        read().len() >= count
    })
    .await;
    read().into()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn any_replica_says_why_a_caller_is_denied_and_its_fingerprint_can_be_blocked() {
    let mut redis = RedisServer::start().await;
    let start = async || Weir::start(RULES, &["--redis", &redis.url()]).await;
    let (asked, other, third) = (start().await, start().await, start().await);
    for (weir, call, times) in [
        (&other, "tenant=Acme", 5),
        (&third, "tenant=acme", 2),
        (&third, "tenant=beta site=all", 1),
        (&other, "trial=acme", 4),
    ] {
        for _ in 0..times {
            weir.ask(call).await;
        }
    }
    let of = async |line| {
        let mut top = Value::Null;
        eventually("all three answer", async || {
            top = json_of(&asked, line);
            top["answered"] == 3
        })
        .await;
        top
    };
    let (everyone, acme) = (of("top").await, of("top tenant=ACME").await);
    assert_eq!(
        pick(&acme["most_denied"], &["count", "limit"]),
        json!([[5, "rate: 2 per hour"]])
    );
    assert_eq!(
        pick(&everyone["shadow"], &["count", "limit"]),
        json!([[4, "next: 0 per hour"]])
    );
    assert_eq!(
        pick(&everyone["most_denied"], &["count", "rule"]),
        json!([[5, "tenant"], [1, "ceiling"]])
    );
    assert_eq!(
        pick(
            &of("top tenant=beta").await["most_denied"],
            &["limit", "is_indirect"]
        ),
        json!([["ceiling: 0 per hour, eventual", true]])
    );

    let shown = acme["most_denied"][0]["descriptor"].as_str().unwrap();
    for command in ["usage", "reset"] {
        let (code, output) = run(&asked, &format!("{command} api {shown}"));
        assert!(code == 1 && output.contains("is a fingerprint"), "{output}");
    }
    eventually("a replica knows it", async || {
        run(&asked, &format!("block api {shown} --for 1h")).0 == 0
    })
    .await;
    eventually("the block holds", async || {
        other.ask("region=eu,tenant=acme").await.overall_code == OVER_LIMIT
    })
    .await;
    assert_eq!(
        pick(&json_of(&third, "overrides"), &["descriptor", "effect"]),
        json!([[shown, "blocked"]])
    );
    let usage = run(&third, "usage api tenant=Acme").1;
    assert!(
        usage.starts_with("Descriptor  tenant=Acme\nCounted as  tenant=acme")
            && usage.contains("blocked"),
        "{usage}"
    );

    redis.process.kill();
    eventually("it says that Redis is down", async || {
        let top = run(&third, "top tenant=acme").1;
        top.contains("is down")
            && top.contains("this replica alone")
            && top.contains("rate: 2 per hour")
    })
    .await;
}

#[tokio::test]
async fn denials_are_kept_for_an_hour_and_outlast_a_flood_of_strangers() {
    let rig = Rig::new(On::Memory, RULES).await;
    rig.passing(5, "tenant=acme").await;
    rig.at(30 * MINUTE).passing(2, "tenant=acme").await;
    for stranger in 0..20_000 {
        rig.ask(&format!("site={stranger}")).await;
    }
    let count_at = async |time| {
        let top = rig
            .at(time)
            .limiter
            .top(&descriptor("tenant=acme").entries)
            .await;
        top.most_denied
            .iter()
            .map(|denied| denied.count)
            .sum::<u64>()
    };
    assert_eq!(
        [
            count_at(HOUR - 1).await,
            count_at(HOUR).await,
            count_at(90 * MINUTE).await
        ],
        [5, 2, 0]
    );
}

#[tokio::test]
async fn each_change_has_an_audit_line_with_what_was_before() {
    let weir = Weir::start(RULES, &["--audit-log", "audit.log"]).await;
    for call in ["tenant=acme", "tenant=acme", "tenant=acme", "site=all"] {
        weir.ask(call).await;
    }
    let (code, output) = run(&weir, "reset api tenant=acme");
    assert!(
        code == 0
            && output.contains("Reset rate, where 2 were used")
            && output.contains("Spared monthly"),
        "{output}"
    );
    for line in [
        "override api tenant=acme --limit rate --amount 900 --for 2d --reason launch",
        "block api tenant=acme --for 1h --reason oops",
        "lift api tenant=acme --limit rate --reason over",
    ] {
        assert_eq!(run(&weir, line).0, 0, "{line}");
    }
    assert_eq!(run(&weir, "reset api tenant=acme --limit montly").0, 1);
    let in_file =
        "overrides: [{match: tenant=beta, limit: rate, requests_per_unit: 7, reason: contract}]";
    fs::write(weir.path("config/rules.yaml"), format!("{RULES}{in_file}")).unwrap();

    let change = ["reason", "before", "after"];
    assert_eq!(
        pick(&audit_lines(&weir, "override", 2).await, &change),
        json!([
            ["launch", "2 per hour", "900 per hour"],
            ["contract", "2 per hour", "7 per hour"]
        ])
    );
    assert_eq!(
        pick(&audit_lines(&weir, "block", 1).await, &change[..2]),
        json!([["oops", "not blocked"]])
    );
    assert_eq!(
        pick(&audit_lines(&weir, "lift", 1).await, &change),
        json!([["over", "900 per hour", "2 per hour"]])
    );
    assert_eq!(
        pick(
            &audit_lines(&weir, "reset", 1).await[0]["before"],
            &["name", "used"]
        ),
        json!([["rate", 2]])
    );
    assert_eq!(
        pick(
            &audit_lines(&weir, "decision", 2).await,
            &["limit", "consistency"]
        ),
        json!([
            ["rate: 2 per hour", "strict"],
            ["ceiling: 0 per hour, eventual", "eventual"]
        ])
    );
    assert!(
        !fs::read_to_string(weir.path("audit.log"))
            .unwrap()
            .contains("acme")
    );
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn through_envoy_a_block_holds_on_every_route_until_it_is_lifted() {
    let weir = Weir::start(&repo_text("config/api.yaml"), &[]).await;
    let envoy = Envoy::start(&repo_text("envoy/envoy.yaml"), weir.grpc_port).await;
    assert_eq!(run(&weir, "block api user=evil --for 1h").0, 0);
    let evil = [("x-user-id", "Evil")];
    for path in ["/", "/login", "/chat"] {
        let response = envoy.get(path, &evil).await;
        let wait: u32 = header(&response, "retry-after").unwrap().parse().unwrap();
        assert!(
            response.status() == 429 && (3400..=3600).contains(&wait),
            "{path}: {wait}"
        );
    }
    let metadata = weir.ask("user=evil").await.dynamic_metadata.unwrap();
    assert_eq!(
        metadata.fields["verdict"].kind,
        Some(Kind::StringValue("blocked".into()))
    );
    assert_eq!(envoy.status("/", &[("x-user-id", "ann")]).await, 200);
    assert_eq!(run(&weir, "lift api user=evil").0, 0);
    assert_eq!(envoy.status("/", &evil).await, 200);
}

#[test]
fn keygens_line_can_be_pasted_into_the_shipped_rules() {
    let printed = run_with(&[], "keygen --account acme --plan pro").1;
    let line = printed.lines().last().unwrap();
    let rules =
        repo_text("config/edge.yaml").replace("    keys:\n", &format!("    keys:\n{line}\n"));
    let key = printed
        .split_whitespace()
        .find(|word| word.starts_with("weir_"))
        .unwrap();
    let output = run_with(
        &[("config/edge.yaml", &rules)],
        &format!("explain edge --path / -H x-api-key:{key}"),
    )
    .1;
    assert!(output.contains("account acme, plan pro"), "{output}");
}

#[tokio::test]
async fn each_audit_line_has_its_own_descriptors_verdict() {
    let rules = rules(&["key: closed, rate_limit: {unit: hour, requests_per_unit: 0}"]);
    let weir = Weir::start(&rules, &["--audit-log", "audit.log"]).await;
    assert_eq!(run(&weir, "block api user=evil --for 1h").0, 0);
    weir.ask("closed=a user=evil").await;
    let lines = audit_lines(&weir, "decision", 2).await;
    assert_eq!(
        [&lines[0]["verdict"], &lines[1]["verdict"]],
        ["over_limit", "blocked"]
    );
}

/// `kubectl exec` runs it within the sidecar's memory limit.
#[tokio::test]
async fn a_long_list_of_overrides_takes_little_memory() {
    const BLOCKS: usize = 40_000;
    let mut rules = format!("{RULES}overrides:\n");
    for tenant in 0..BLOCKS {
        rules += &format!("  - {{match: tenant=t{tenant}, block: true}}\n");
    }
    let weir = Weir::start(&rules, &[]).await;
    let admin = format!("--admin=127.0.0.1:{}", weir.admin_port);
    let mut list = command();
    list.args(["overrides", &admin]).stdout(Stdio::piped());
    let mut list = list.spawn().unwrap();
    let lines = BufReader::new(list.stdout.take().unwrap()).lines();
    let mut blocks = lines.filter(|line| line.as_ref().unwrap().starts_with("tenant=t"));

    // The rest does not fit in the pipe, so the command is still running.
    let unread = 5000;
    assert!(blocks.nth(BLOCKS - unread - 1).is_some());
    let peak = peak_megabytes(&list);
    assert_eq!(blocks.count(), unread);
    assert!(list.wait().unwrap().success());
    assert!(peak < 50, "{peak} MB");
    assert_eq!(
        json_of(&weir, "overrides").as_array().unwrap().len(),
        BLOCKS
    );
}
