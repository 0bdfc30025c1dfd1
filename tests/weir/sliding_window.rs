//! The default algorithm's promises, on both stores.

use bytes::Bytes;
use weir::{Descriptor, Entry, Outcome};

use crate::support::rig::*;
use crate::support::{per_hour, per_user, rules};

on_both_stores!(
    call_100_passes_and_call_101_does_not,
    a_place_frees_one_window_after_its_call,
    no_trailing_window_holds_more_than_the_limit,
    a_denied_call_costs_nothing_on_any_limit,
    steady_excess_passes_at_the_limit_for_ever,
    editing_the_amount_keeps_the_usage,
    a_large_limit_is_never_passed_and_loses_little,
    retry_after_is_the_longest_wait,
    similar_descriptors_have_their_own_counters,
    any_bytes_are_a_value_like_any_other,
    a_repeated_descriptor_spends_twice,
);

async fn call_100_passes_and_call_101_does_not(on: On) {
    let rig = Rig::new(on, &per_user("unit: minute, requests_per_unit: 100")).await;
    assert_eq!(rig.passing(98, "user=ann").await, 98);
    for left in [1, 0] {
        let decision = rig.ask("user=ann").await;
        assert_eq!(
            (decision.outcome(), decision.left(0)),
            (Outcome::Allowed, left)
        );
    }
    assert_eq!(rig.ask("user=ann").await.retry(), Some(MINUTE));
    assert_eq!(rig.ask("user=bob").await.left(0), 99);
}

async fn a_place_frees_one_window_after_its_call(on: On) {
    let rig = Rig::new(on, &per_user("unit: minute, requests_per_unit: 100")).await;
    assert_eq!(rig.at(7).passing(1, "user=ann").await, 1);
    assert_eq!(rig.at(30 * SECOND).passing(100, "user=ann").await, 99);
    assert_eq!(rig.at(MINUTE + 6).ask("user=ann").await.retry(), Some(1));
    assert_eq!(rig.at(MINUTE + 7).passing(5, "user=ann").await, 1);
}

async fn no_trailing_window_holds_more_than_the_limit(on: On) {
    let rig = Rig::new(on, &per_user("window: 2s, requests_per_unit: 100")).await;
    assert_eq!(rig.passing(1, "user=ann").await, 1);
    assert_eq!(rig.at(1800).passing(150, "user=ann").await, 99);
    assert_eq!(rig.at(2100).passing(150, "user=ann").await, 1);
    assert_eq!(rig.at(3800).passing(150, "user=ann").await, 99);
}

async fn a_denied_call_costs_nothing_on_any_limit(on: On) {
    let group = "key: group, rate_limit: {unit: minute, requests_per_unit: 10}";
    let rig = Rig::new(
        on,
        &rules(&[
            group,
            "key: route, rate_limit: {unit: minute, requests_per_unit: 3}",
        ]),
    )
    .await;
    assert_eq!(rig.passing(4, "group=g route=r").await, 3);
    let fifth = rig.ask("group=g route=r").await;
    assert_eq!(
        (
            fifth.left(0),
            fifth.statuses[0].outcome,
            fifth.statuses[1].outcome
        ),
        (7, Outcome::Allowed, Outcome::Denied)
    );
    assert_eq!(rig.ask("group=g").await.left(0), 6);
    assert_eq!(rig.ask("group=g route=r").await.left(0), 6);
}

async fn steady_excess_passes_at_the_limit_for_ever(on: On) {
    let rig = Rig::new(on, &per_user("unit: minute, requests_per_unit: 10")).await;
    for minute in 0..30 {
        let mut passed = 0;
        for call in 0..12 {
            passed += rig
                .at(minute * MINUTE + call * 5 * SECOND)
                .passing(1, "user=ann")
                .await;
        }
        assert_eq!(passed, 10, "minute {minute}");
    }
}

async fn editing_the_amount_keeps_the_usage(on: On) {
    let rig = Rig::new(on, &per_hour(10)).await;
    assert_eq!(rig.passing(50, "user=ann").await, 10);
    rig.reload(&per_hour(20));
    assert_eq!(rig.passing(50, "user=ann").await, 10);
    rig.reload(&per_hour(5));
    assert_eq!(rig.ask("user=ann").await.retry(), Some(HOUR));
}

async fn a_large_limit_is_never_passed_and_loses_little(on: On) {
    let rig = Rig::new(on, &per_user("window: 6400ms, requests_per_unit: 1000")).await;
    let mut admitted = Vec::new();
    for time in (0..64_000).step_by(20) {
        if rig.at(time).spend(10, "user=ann").await.passed() {
            admitted.push(time);
        }
    }
    assert!(
        admitted
            .windows(101)
            .all(|calls| calls[100] - calls[0] >= 6400)
    );
    assert!(admitted.len() >= 985, "{} of 1000", admitted.len());
}

async fn retry_after_is_the_longest_wait(on: On) {
    let limits = "[{name: short, unit: second, requests_per_unit: 1}, {name: long, unit: hour, requests_per_unit: 2}]";
    let rig = Rig::new(on, &rules(&[&format!("key: user, rate_limits: {limits}")])).await;
    assert_eq!(
        rig.ask("user=ann").await.headline.unwrap().name.as_deref(),
        Some("short")
    );
    assert_eq!(rig.ask("user=ann").await.retry(), Some(SECOND));
    assert!(rig.at(SECOND).ask("user=ann").await.passed());
    let denied = rig.ask("user=ann").await;
    assert_eq!(
        (denied.retry(), &*denied.denial().unwrap().rule),
        (Some(HOUR - SECOND), "long")
    );
    assert_eq!(denied.headline.unwrap().limit.amount, 2);
}

async fn similar_descriptors_have_their_own_counters(on: On) {
    let limit = "rate_limit: {unit: hour, requests_per_unit: 1}";
    let nested = format!("key: a, {limit}, descriptors: [{{key: c, {limit}}}]");
    let rig = Rig::new(on, &rules(&[&nested, &format!("key: a_b, {limit}")])).await;
    for descriptor in ["a=b_c", "a_b=c", "a=b,c=", "a=bc", "a=,c=b"] {
        assert_eq!(rig.passing(2, descriptor).await, 1, "{descriptor}");
    }
}

async fn any_bytes_are_a_value_like_any_other(on: On) {
    let rig = Rig::new(on, &per_hour(1)).await;
    for value in [
        vec![0xFF],
        vec![0xFE],
        vec![b'x'; 60_000],
        vec![],
        b"a\r\nb: c".to_vec(),
    ] {
        let entries = vec![Entry {
            key: Bytes::from("user"),
            value: value.into(),
        }];
        let descriptor = Descriptor {
            entries,
            ..Descriptor::default()
        };
        assert!(rig.decide([descriptor.clone()]).await.passed());
        assert_eq!(rig.decide([descriptor]).await.outcome(), Outcome::Denied);
    }
    assert_eq!(
        rig.decide([Descriptor::default()]).await.outcome(),
        Outcome::Unmatched
    );
}

async fn a_repeated_descriptor_spends_twice(on: On) {
    let rig = Rig::new(on, &per_hour(5)).await;
    assert_eq!(rig.passing(5, "user=ann user=bob user=ann").await, 2);
    let decision = rig.ask("user=ann user=bob").await;
    assert_eq!(
        (decision.passed(), decision.left(0), decision.left(1)),
        (true, 0, 2)
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_flood_on_an_exhausted_key_stays_away_from_redis() {
    let rig = Rig::new(On::Redis, &per_hour(1)).await;
    rig.passing(2, "user=ann").await;
    let before = rig.server().lookups();
    assert_eq!(rig.passing(5000, "user=ann").await, 0);
    assert!(rig.server().lookups() - before < 50);
    assert_eq!(rig.at(400).ask("user=ann").await.retry(), Some(HOUR - 400));

    rig.server().exec("FLUSHALL");
    assert!(rig.at(SECOND).ask("user=ann").await.passed());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn counters_are_small_expire_and_hide_their_values() {
    let rig = Rig::new(
        On::Redis,
        &per_user("unit: year, requests_per_unit: 128, charge: always"),
    )
    .await;
    let used = || {
        rig.server()
            .run::<redis::InfoDict>("INFO memory")
            .get::<usize>("used_memory")
            .unwrap()
    };
    let burst = async |first| {
        rig.ask(
            &(first..first + 500)
                .map(|n| format!("user=secret{n}"))
                .collect::<Vec<_>>()
                .join(" "),
        )
        .await
    };
    burst(0).await;
    let before = used();
    for first in (500..20_500).step_by(500) {
        burst(first).await;
    }
    assert!(
        (used() - before) / 20_000 <= 190,
        "{} bytes each",
        (used() - before) / 20_000
    );
    assert!(
        rig.server()
            .counters()
            .iter()
            .all(|key| key.starts_with("weir1{") && !key.contains("secret"))
    );
    let space: String = rig.server().run("INFO keyspace");
    let count = |name| {
        space
            .split([':', ','])
            .find_map(|field| field.strip_prefix(name))
            .unwrap()
    };
    assert_eq!(count("keys="), count("expires="));

    rig.server().exec("FLUSHALL");
    for hour in 0..2000 {
        rig.at(hour * 4 * HOUR).ask("user=ann").await;
    }
    assert!(
        rig.server()
            .run::<usize>(&format!("STRLEN {}", rig.server().counters()[0]))
            < 2048
    );
}
