//! Timelines for the other algorithms, and for penalties.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use weir::{Decision, Outcome, Request, Verdict};

use crate::support::rig::*;
use crate::support::{per_user, rules};

on_both_stores!(
    a_token_bucket_bursts_and_then_refills_steadily,
    a_token_bucket_builds_up_no_rounding_error,
    a_leaky_bucket_spaces_calls_evenly,
    a_leaky_bucket_holds_a_call_for_its_turn,
    a_leaky_bucket_never_holds_a_call_past_its_deadline,
    a_fixed_window_starts_again_on_the_clock,
    long_fixed_windows_follow_the_calendar,
    a_slot_is_freed_by_its_lease_or_by_time,
    a_release_without_a_lease_frees_nothing,
    a_call_is_all_or_nothing_across_algorithms,
    repeated_denials_bring_a_block,
    denials_spread_over_more_than_a_window_bring_none,
);

async fn a_token_bucket_bursts_and_then_refills_steadily(on: On) {
    let rig = Rig::new(
        on,
        &per_user("algorithm: token_bucket, unit: second, requests_per_unit: 10, burst: 30, charge: admitted"),
    )
    .await;
    assert_eq!(rig.passing(40, "user=ann").await, 30);
    assert_eq!(rig.at(99).ask("user=ann").await.retry(), Some(1));
    assert_eq!(rig.at(550).passing(10, "user=ann").await, 5);
    assert_eq!(rig.spend(20, "user=ann").await.retry(), Some(1950));
    assert_eq!(rig.at(HOUR).passing(40, "user=ann").await, 30);

    rig.reload(&per_user(
        "algorithm: token_bucket, unit: second, requests_per_unit: 10",
    ));
    assert_eq!(rig.passing(40, "user=bob").await, 10);

    // Lowering the limit keeps the usage, but not as a debt for many windows.
    rig.reload(&per_user(
        "algorithm: token_bucket, unit: second, requests_per_unit: 2",
    ));
    assert_eq!(rig.ask("user=ann").await.retry(), Some(1500));
    assert!(rig.at(HOUR + 1500).ask("user=ann").await.passed());
}

async fn a_token_bucket_builds_up_no_rounding_error(on: On) {
    let rig = Rig::new(
        on,
        &per_user("algorithm: token_bucket, unit: second, requests_per_unit: 3"),
    )
    .await;
    let mut passed = 0;
    for time in (0..=100 * SECOND).step_by(100) {
        passed += rig.at(time).passing(1, "user=ann").await;
    }
    assert_eq!(passed, 3 + 300);
}

async fn a_leaky_bucket_spaces_calls_evenly(on: On) {
    let rig = Rig::new(
        on,
        &per_user("algorithm: leaky_bucket, unit: second, requests_per_unit: 10"),
    )
    .await;
    assert_eq!(rig.passing(5, "user=ann").await, 1);
    assert_eq!(rig.at(60).ask("user=ann").await.retry(), Some(40));
    assert_eq!(rig.at(100).passing(5, "user=ann").await, 1);
    assert_eq!(rig.at(HOUR).passing(5, "user=ann").await, 1);
}

async fn a_leaky_bucket_holds_a_call_for_its_turn(on: On) {
    let limit = "algorithm: leaky_bucket, unit: second, requests_per_unit: 10, max_delay: 250ms";
    let rig = Rig::new(on, &per_user(limit)).await;
    for turn in [0, 100, 200] {
        let started = Instant::now();
        assert!(rig.ask("user=ann").await.passed());
        assert!(started.elapsed() >= Duration::from_millis(turn));
    }
    assert_eq!(rig.ask("user=ann").await.retry(), Some(50));
    assert!(rig.at(50).ask("user=ann").await.passed());
}

async fn a_leaky_bucket_never_holds_a_call_past_its_deadline(on: On) {
    let rig = Rig::new(
        on,
        &per_user("algorithm: leaky_bucket, unit: minute, requests_per_unit: 3, max_delay: 60s"),
    )
    .await;
    assert!(rig.ask("user=ann").await.passed());
    let request = Request {
        timeout: Some(Duration::from_secs(20)),
        ..Request::new("api", vec![descriptor("user=ann")])
    };
    assert_eq!(
        rig.limiter.decide(&request).await.verdict(),
        Some(Verdict::OverLimit)
    );
}

#[tokio::test(start_paused = true)]
async fn only_so_many_calls_are_held() {
    let limit = "algorithm: leaky_bucket, unit: second, requests_per_unit: 100, max_delay: 60s";
    let rig = Rig::new(On::Memory, &per_user(limit)).await;
    assert!(rig.ask("user=ann").await.passed());
    let mut held: Vec<_> = (0..2048).map(|_| Box::pin(rig.ask("user=ann"))).collect();
    assert!(held.iter_mut().all(|call| call.now_or_never().is_none()));
    assert!(!rig.ask("user=ann").now_or_never().unwrap().passed());
    assert!(rig.ask("user=bob").now_or_never().unwrap().passed());
    held.pop();
    assert!(rig.ask("user=ann").await.passed());
}

async fn a_fixed_window_starts_again_on_the_clock(on: On) {
    let rig = Rig::new(
        on,
        &per_user("algorithm: fixed_window, unit: minute, requests_per_unit: 3"),
    )
    .await;
    assert_eq!(rig.at(59 * SECOND).passing(5, "user=ann").await, 3);
    assert_eq!(rig.ask("user=ann").await.retry(), Some(SECOND));
    assert_eq!(rig.at(MINUTE).passing(5, "user=ann").await, 3);
}

async fn long_fixed_windows_follow_the_calendar(on: On) {
    let rig = Rig::new(on, &rules(&[])).await;
    let to_2104 = 306 + 3 * 365;
    let periods = [
        ("day", 0, 1),
        ("week", 3, 7),
        ("month", 30, 31),
        ("month", 31, 61),
        ("year", 100, 306),
        ("month", 306 + 31, 306 + 31 + 28),
        ("month", to_2104 + 31, to_2104 + 31 + 29),
        ("year", to_2104 + 31, to_2104 + 366),
    ];
    for (unit, day, next_period) in periods {
        rig.reload(&per_user(&format!(
            "algorithm: fixed_window, unit: {unit}, requests_per_unit: 1"
        )));
        assert!(
            rig.at(day * DAY + HOUR).ask("user=ann").await.passed(),
            "{unit} {day}"
        );
        assert_eq!(
            rig.ask("user=ann").await.retry(),
            Some((next_period - day) * DAY - HOUR),
            "{unit} {day}"
        );
    }
}

fn release(granted: &Decision) -> weir::Descriptor {
    refunding(
        1,
        &format!("lease={}", granted.lease.as_ref().unwrap().token()),
    )
}

async fn a_slot_is_freed_by_its_lease_or_by_time(on: On) {
    let rig = Rig::new(
        on,
        &per_user("algorithm: concurrency, max_in_flight: 2, lease: 10s"),
    )
    .await;
    let first = rig.ask("user=ann user=team").await;
    assert!(rig.at(SECOND).ask("user=ann").await.passed());
    let denied = rig.ask("user=ann").await;
    assert_eq!((denied.retry(), denied.lease), (Some(9 * SECOND), None));

    for _ in 0..2 {
        assert!(rig.decide([release(&first)]).await.passed());
    }
    assert_eq!(
        (
            rig.passing(3, "user=ann").await,
            rig.passing(3, "user=team").await
        ),
        (1, 2)
    );
    assert_eq!(rig.at(11 * SECOND).passing(3, "user=ann").await, 2);
}

async fn a_release_without_a_lease_frees_nothing(on: On) {
    let rig = Rig::new(on, &per_user("algorithm: concurrency, max_in_flight: 1")).await;
    assert_eq!(rig.spend(0, "user=ann").await.lease, None);
    let mut forged = rig.ask("user=ann").await;
    forged.lease.as_mut().unwrap().id ^= 1;
    assert!(
        rig.decide([
            refunding(1, "user=ann"),
            release(&forged),
            descriptor("lease=weir1.junk")
        ])
        .await
        .passed()
    );
    assert!(!rig.ask("user=ann").await.passed());
}

async fn a_call_is_all_or_nothing_across_algorithms(on: On) {
    let rate = |name| {
        format!("key: {name}, rate_limit: {{algorithm: {name}, unit: hour, requests_per_unit: 9}}")
    };
    let (sliding, fixed, token, leaky) = (
        rate("sliding_window"),
        rate("fixed_window"),
        rate("token_bucket"),
        rate("leaky_bucket"),
    );
    let slots = "key: concurrency, rate_limit: {algorithm: concurrency, max_in_flight: 9}";
    let rig = Rig::new(on, &rules(&[&sliding, &fixed, &token, &leaky, slots])).await;
    let others = "sliding_window=a fixed_window=a token_bucket=a concurrency=a";
    assert_eq!(rig.passing(5, &format!("{others} leaky_bucket=a")).await, 1);
    let after = rig.ask(others).await;
    assert_eq!([0, 1, 2, 3].map(|index| after.left(index)), [7; 4]);
}

const PENALTY: &str = "unit: minute, requests_per_unit: 1, penalty: {after: 3, block: 10m}";

async fn repeated_denials_bring_a_block(on: On) {
    let rig = Rig::new(on, &per_user(PENALTY)).await;
    assert_eq!(rig.passing(2, "user=ann").await, 1);
    assert_eq!(
        rig.ask("user=ann").await.verdict(),
        Some(Verdict::OverLimit)
    );
    let third = rig.at(SECOND).ask("user=ann").await;
    assert_eq!(
        (third.verdict(), third.retry()),
        (Some(Verdict::Blocked), Some(10 * MINUTE))
    );

    let replica = if on == On::Redis {
        &rig.replica(&per_user(PENALTY)).await
    } else {
        &rig
    };
    let later = replica.at(5 * MINUTE + SECOND).ask("user=ann").await;
    assert_eq!(
        (later.verdict(), later.retry(), later.left(0)),
        (Some(Verdict::Blocked), Some(5 * MINUTE), 0)
    );
    assert_eq!(replica.passing(10, "user=ann").await, 0);
    assert!(replica.ask("user=bob").await.passed());
    assert!(
        replica
            .at(10 * MINUTE + SECOND)
            .ask("user=ann")
            .await
            .passed()
    );
    assert_eq!(
        replica.ask("user=ann").await.verdict(),
        Some(Verdict::OverLimit)
    );
}

async fn denials_spread_over_more_than_a_window_bring_none(on: On) {
    let rig = Rig::new(on, &per_user(PENALTY)).await;
    for minute in 0..5 {
        assert_eq!(rig.at(minute * MINUTE).passing(2, "user=ann").await, 1);
        let second_denial = rig.ask("user=ann").await;
        assert_eq!(
            (second_denial.outcome(), second_denial.verdict()),
            (Outcome::Denied, Some(Verdict::OverLimit))
        );
    }
}
