//! Overrides and blocks, from rule files and from commands.

use weir::{Order, Outcome, Role, Verdict};

use crate::support::eventually;
use crate::support::proxy::{Link, Proxy};
use crate::support::redis::RedisServer;
use crate::support::rig::*;
use crate::support::weir::{check_rules, run_with};

const RULES: &str = "domain: api
normalize: {tenant: case}
descriptors:
  - key: tenant
    rate_limits:
      - {name: rate, unit: hour, requests_per_unit: 3}
      - {name: daily, unit: day, requests_per_unit: 10}
    descriptors:
      - {key: path, rate_limit: {name: rate, unit: hour, requests_per_unit: 2}}
  - {key: site, rate_limit: {unit: hour, requests_per_unit: 5}}
";

on_both_stores!(
    an_override_changes_one_limit_and_keeps_the_usage,
    a_command_beats_a_file_and_more_entries_beat_fewer,
    a_block_holds_wherever_its_entries_are_and_charges_nothing,
    retry_after_is_when_the_call_would_pass,
);

fn with(overrides: &[&str]) -> String {
    let lines: String = overrides
        .iter()
        .map(|each| format!("  - {{{each}}}\n"))
        .collect();
    format!("{RULES}overrides:\n{lines}")
}

fn order(entries: &str, duration: &str) -> Order {
    Order {
        domain: "api".into(),
        descriptor: entries.into(),
        duration: Some(duration.into()),
        ..Order::default()
    }
}

fn rate(entries: &str, amount: u64, duration: &str) -> Order {
    Order {
        limit: Some("rate".into()),
        amount: Some(amount),
        ..order(entries, duration)
    }
}

async fn is_blocked(rig: &Rig, descriptor: &str) -> bool {
    rig.spend(0, descriptor).await.verdict() == Some(Verdict::Blocked)
}

async fn an_override_changes_one_limit_and_keeps_the_usage(on: On) {
    let rig = Rig::new(on, RULES).await;
    assert_eq!(rig.passing(9, "tenant=acme").await, 3);
    rig.reload(&with(&[
        "match: tenant=ACME, limit: rate, requests_per_unit: 5, until: 2100-03-01T03:00:00Z",
    ]));
    assert_eq!(
        (
            rig.passing(9, "tenant=Acme").await,
            rig.passing(9, "tenant=beta").await
        ),
        (2, 3)
    );

    let changed = rig
        .limiter
        .set_override(&rate("tenant=acme", 100, "10m"))
        .await
        .unwrap();
    assert_eq!(
        [changed.before, changed.after],
        ["5 per hour", "100 per hour"]
    );
    assert_eq!(
        rig.passing(99, "tenant=acme").await,
        5,
        "the daily limit stands"
    );

    assert_eq!(
        rig.at(2 * HOUR).passing(9, "tenant=acme,path=/").await,
        5,
        "the command has ended"
    );
    assert_eq!(
        rig.at(4 * HOUR).passing(9, "tenant=acme,path=/").await,
        2,
        "so has the file's"
    );
}

async fn a_command_beats_a_file_and_more_entries_beat_fewer(on: On) {
    let rules = with(&[
        "match: 'tenant=acme,path=/a', limit: rate, requests_per_unit: 7",
        "match: tenant=acme, limit: rate, requests_per_unit: 20",
    ]);
    let rig = Rig::new(on, &rules).await;
    let amounts = async || {
        let usage =
            |decision: weir::Decision| decision.statuses[0].usage.clone().unwrap().limit.amount;
        [
            usage(rig.spend(0, "tenant=acme,path=/a").await),
            usage(rig.spend(0, "tenant=acme,path=/b").await),
        ]
    };
    assert_eq!(amounts().await, [7, 20]);
    rig.limiter
        .set_override(&rate("tenant=acme", 30, "1h"))
        .await
        .unwrap();
    assert_eq!(amounts().await, [30, 30]);
    rig.limiter
        .set_override(&rate("path=/b,tenant=acme", 40, "2h"))
        .await
        .unwrap();
    assert_eq!(amounts().await, [30, 40]);
    assert_eq!(
        rig.limiter
            .lift(&order("tenant=acme", ""))
            .await
            .unwrap()
            .len(),
        1
    );
    assert_eq!(amounts().await, [7, 40]);
}

async fn a_block_holds_wherever_its_entries_are_and_charges_nothing(on: On) {
    let rig = Rig::new(on, RULES).await;
    rig.limiter
        .block(&order("tenant=Evil", "1h"))
        .await
        .unwrap();
    rig.at(MINUTE);
    for call in [
        "tenant=evil",
        "tenant=EVIL,path=/",
        "region=eu,tenant=evil",
        "site=all tenant=evil",
    ] {
        let decision = rig.ask(call).await;
        assert_eq!(
            (decision.verdict(), decision.retry()),
            (Some(Verdict::Blocked), Some(59 * MINUTE)),
            "{call}"
        );
    }
    assert_eq!(rig.passing(9, "site=all").await, 5);
    assert_eq!(rig.passing(9, "tenant=good").await, 3);
    assert!(is_blocked(rig.at(HOUR - 1), "tenant=evil").await);
    assert_eq!(rig.at(HOUR).passing(9, "tenant=evil").await, 3);

    rig.reload(&with(&["match: tenant=gone, block: true"]));
    let decision = rig.ask("tenant=gone").await;
    assert_eq!(
        (decision.verdict(), decision.retry()),
        (Some(Verdict::Blocked), None)
    );
    let refused = rig
        .limiter
        .lift(&order("tenant=gone", ""))
        .await
        .unwrap_err()
        .to_string();
    assert!(refused.contains("ends only with an edit"), "{refused}");
}

async fn retry_after_is_when_the_call_would_pass(on: On) {
    let rig = Rig::new(on, RULES).await;
    rig.passing(3, "tenant=acme").await;
    rig.limiter
        .block(&order("tenant=acme", "5m"))
        .await
        .unwrap();
    assert_eq!(
        rig.ask("tenant=acme").await.retry(),
        Some(HOUR),
        "its limit is spent for longer"
    );

    rig.limiter
        .set_override(&rate("tenant=beta", 1, "5m"))
        .await
        .unwrap();
    assert_eq!(rig.passing(2, "tenant=beta").await, 1);
    assert_eq!(rig.ask("tenant=beta").await.retry(), Some(5 * MINUTE));
    assert!(rig.at(5 * MINUTE).ask("tenant=beta").await.passed());
}

#[tokio::test]
async fn in_shadow_mode_a_block_denies_nothing() {
    let rig = Rig::with(
        On::Memory,
        &with(&["match: tenant=evil, block: true"]),
        |setup| setup.limiter.role = Role::Shadow,
    )
    .await;
    let decision = rig.ask("tenant=evil").await;
    assert!(decision.passed() && decision.outcome() == Outcome::Shadow);
}

#[tokio::test]
async fn a_command_that_could_do_nothing_is_refused() {
    let rig = Rig::new(On::Memory, RULES).await;
    let cases = [
        (
            Order {
                limit: Some("rat".into()),
                ..rate("tenant=a", 1, "1h")
            },
            "did you mean \"rate\"?",
        ),
        (rate("tenent=a", 1, "1h"), "no descriptor with those keys"),
        (
            Order {
                domain: "apu".into(),
                ..rate("tenant=a", 1, "1h")
            },
            "did you mean \"api\"?",
        ),
        (
            Order {
                duration: None,
                ..rate("tenant=a", 1, "1h")
            },
            "it must end",
        ),
        (rate("tenant=a", 1, "2years"), "at most 366 days"),
        (rate("tenant=a", 1, "60"), "a number with a unit"),
        (rate("tenant=a", 1, "5M"), "minutes or months"),
        (
            Order {
                until: Some("2020-01-01T00:00Z".into()),
                ..rate("tenant=a", 1, "1h")
            },
            "in the past",
        ),
        (rate("tenant=a", 1 << 40, "1h"), "must be at most"),
        (
            Order {
                burst: Some(5),
                ..rate("tenant=a", 1, "1h")
            },
            "token_bucket",
        ),
        (
            rate("tenant=#0123456789ab", 1, "1h"),
            "no replica knows the fingerprint",
        ),
    ];
    for (order, message) in cases {
        let refused = rig
            .limiter
            .set_override(&order)
            .await
            .unwrap_err()
            .to_string();
        assert!(refused.contains(message), "{refused}");
    }
    assert!(
        rig.limiter
            .block(&order("tenant=10.0.0.0/8", "1h"))
            .await
            .is_err()
    );
    assert_eq!(rig.limiter.overrides(10).0, 0);
    let warning = rig
        .limiter
        .block(&order("tenent=a", "1h"))
        .await
        .unwrap()
        .warning
        .unwrap();
    assert!(warning.contains("did you mean \"tenant\"?"), "{warning}");
}

#[test]
fn an_override_in_a_file_that_could_do_nothing_is_a_problem() {
    for (written, message) in [
        (
            "match: tenant=a, limit: rat, requests_per_unit: 1",
            "did you mean \"rate\"?",
        ),
        ("match: tenant=a, limit: rate", "changes nothing"),
        ("match: tenant=a, requests_per_unit: 1", "missing `limit`"),
        ("limit: rate, requests_per_unit: 1", "missing `match`"),
        (
            "match: tenant=a, block: true, until: ''",
            "`until` is blank",
        ),
        ("match: tenant=10.0.0.0/8, block: true", "a network"),
        ("match: tenant=a, limit: rate, reset_day: 3", "fixed_window"),
        (
            "match: tenant=a, block: true, until: 2100-01-01",
            "with its offset",
        ),
        (
            "match: tenant=a, limit: daily, time_zone: Europe/Berlim",
            "not a time zone",
        ),
    ] {
        let (code, output) = check_rules(&with(&[written]));
        assert!(
            code == 1 && output.contains("a.yaml:12") && output.contains(message),
            "{written}: {output}"
        );
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn commands_reach_every_replica_and_outlast_a_restart_an_outage_and_an_emptied_redis() {
    let redis = RedisServer::start().await;
    let proxy = Proxy::to(redis.port);
    let (first, second) = (
        Rig::on_url(&redis.url(), RULES).await,
        Rig::on_url(&proxy.url(), RULES).await,
    );
    for tenant in 0..600 {
        first
            .limiter
            .block(&order(&format!("tenant=evil{tenant}"), "1h"))
            .await
            .unwrap();
    }
    eventually("the other has them", async || {
        is_blocked(&second, "tenant=evil599").await
    })
    .await;
    let started_later = first.replica(RULES).await;
    assert_eq!(started_later.limiter.overrides(0).0, 600);
    drop(started_later);
    let log: Vec<String> = redis.run("KEYS *:overrides");
    let stored = || redis.run::<Vec<String>>(&format!("ZRANGE {} 0 -1", log[0]));
    assert!(stored().len() == 600 && !stored().concat().contains("evil"));

    // One that is cut off keeps what it knows, and cannot bring back what is lifted meanwhile.
    proxy.set(Link::Refusing);
    second.until_down().await;
    assert!(
        second
            .limiter
            .block(&order("tenant=late", "1h"))
            .await
            .is_err()
    );
    first
        .limiter
        .lift(&order("tenant=evil0", ""))
        .await
        .unwrap();
    assert!(is_blocked(&second, "tenant=evil0").await && !is_blocked(&second, "tenant=late").await);
    redis.exec("FLUSHALL");
    proxy.set(Link::Open);
    eventually("Redis has them back", async || {
        stored().len() == 600 && !is_blocked(&second, "tenant=evil0").await
    })
    .await;
    let started_later = first.replica(RULES).await;
    assert!(
        is_blocked(&started_later, "tenant=evil1").await
            && !is_blocked(&started_later, "tenant=evil0").await
    );

    second.stop_upkeep();
    first.at(2 * HOUR);
    eventually("they have run out", async || stored().is_empty()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_redis_that_starts_from_an_older_snapshot_brings_back_no_lifted_block() {
    let mut redis = RedisServer::start().await;
    let first = Rig::on_url(&redis.url(), RULES).await;
    let subject = order("tenant=good", "1h");
    first.limiter.block(&subject).await.unwrap();
    redis.exec("SAVE");
    first.limiter.lift(&order("tenant=good", "")).await.unwrap();
    let log: Vec<String> = redis.run("KEYS *:overrides");
    let stored = |redis: &RedisServer| redis.run::<Vec<String>>(&format!("ZRANGE {} 0 -1", log[0]));
    eventually("the block is deleted", async || stored(&redis).len() == 1).await;
    let lifted = stored(&redis);

    first.stop_upkeep();
    redis.restart();
    assert!(stored(&redis).len() == 1 && stored(&redis) != lifted);
    eventually("Redis has the lift again", async || {
        let _ = first.limiter.all_overrides().await;
        stored(&redis) == lifted
    })
    .await;
    assert!(!is_blocked(&first.replica(RULES).await, "tenant=good").await);
}

#[test]
fn a_problem_in_one_domain_hides_no_override_of_another() {
    let broken =
        "domain: other\ndescriptors: [{key: a, rate_limit: {unit: huor, requests_per_unit: 1}}]";
    let misnamed = with(&["match: tenant=a, limit: rat, requests_per_unit: 1"]);
    let (_, output) = run_with(
        &[("config/a.yaml", broken), ("config/b.yaml", &misnamed)],
        "check",
    );
    assert!(
        output.contains("huor") && output.contains("did you mean \"rate\"?"),
        "{output}"
    );
}
