//! Weights, checks with cost 0, and refunds.

use weir::Verdict;

use crate::support::rig::*;
use crate::support::{per_hour, per_user, rules};

on_both_stores!(
    cost_multiplies_the_hits,
    no_cost_overflows,
    zero_checks_without_spending,
    a_refund_stops_at_zero_and_lifts_a_denial,
    charge_always_counts_denied_calls,
);

async fn cost_multiplies_the_hits(on: On) {
    let rig = Rig::new(on, &per_user("unit: hour, requests_per_unit: 100, cost: 5")).await;
    assert_eq!(rig.ask("user=ann").await.left(0), 95);
    assert_eq!(rig.spend(3, "user=ann").await.left(0), 80);
    assert_eq!(
        rig.spend(20, "user=ann").await.verdict(),
        Some(Verdict::OverLimit)
    );
    assert_eq!(
        rig.spend(21, "user=ann").await.verdict(),
        Some(Verdict::TooLarge)
    );
    assert_eq!(rig.decide([refunding(2, "user=ann")]).await.left(0), 90);
}

async fn no_cost_overflows(on: On) {
    let rig = Rig::new(on, &rules(&[])).await;
    for (algorithm, unit) in RATES
        .iter()
        .chain(&["leaky_bucket"])
        .flat_map(|name| [(name, "second"), (name, "year")])
    {
        let limit = format!(
            "algorithm: {algorithm}, unit: {unit}, requests_per_unit: 4294967295, cost: 4294967295"
        );
        rig.reload(&per_user(&limit));
        for hits in [2, 1 << 32, 1 << 53, 1 << 63, u64::MAX] {
            let twice = [costing(hits, "user=ann"), costing(hits, "user=ann")];
            assert_eq!(
                rig.decide(twice).await.verdict(),
                Some(Verdict::TooLarge),
                "{limit}: {hits}"
            );
        }
        assert_eq!(rig.passing(2, "user=ann").await, 1, "{limit}");
        assert!(rig.decide([refunding(u64::MAX, "user=ann")]).await.passed());
        assert_eq!(rig.passing(2, "user=ann").await, 1, "{limit}");

        rig.reload(&per_user(&format!("{limit}, charge: always")));
        for _ in 0..5 {
            rig.spend(u64::MAX, "user=bob").await;
        }
        assert!(
            (1..=2 * 365 * DAY).contains(&rig.spend(0, "user=bob").await.retry().unwrap()),
            "{limit}"
        );
    }
}

async fn zero_checks_without_spending(on: On) {
    let rig = Rig::new(on, &per_hour(2)).await;
    for left in [2, 1] {
        let check = rig.spend(0, "user=ann").await;
        assert_eq!((check.passed(), check.left(0)), (true, left));
        assert!(rig.ask("user=ann").await.passed());
    }
    assert_eq!(rig.spend(0, "user=ann").await.retry(), Some(HOUR));
}

async fn a_refund_stops_at_zero_and_lifts_a_denial(on: On) {
    let rig = Rig::new(on, &rules(&[])).await;
    for algorithm in RATES {
        rig.reload(&per_user(&format!(
            "algorithm: {algorithm}, unit: hour, requests_per_unit: 3"
        )));
        assert_eq!(rig.passing(5, "user=ann").await, 3);
        assert!(rig.decide([refunding(1, "user=ann")]).await.passed());
        assert_eq!(rig.passing(5, "user=ann").await, 1, "{algorithm}");
        assert_eq!(rig.decide([refunding(100, "user=ann")]).await.left(0), 3);
        assert_eq!(rig.passing(5, "user=ann").await, 3, "{algorithm}");
    }
}

async fn charge_always_counts_denied_calls(on: On) {
    let always = "key: user, rate_limit: {unit: minute, requests_per_unit: 2, charge: always}";
    let rig = Rig::new(
        on,
        &rules(&[
            always,
            "key: closed, rate_limit: {unit: second, requests_per_unit: 0}",
        ]),
    )
    .await;
    assert_eq!(rig.passing(2, "user=ann").await, 2);
    assert_eq!(
        rig.at(30 * SECOND).ask("user=ann").await.retry(),
        Some(30 * SECOND)
    );
    assert_eq!(rig.ask("user=ann").await.retry(), Some(MINUTE));
    assert!(rig.at(90 * SECOND).ask("user=ann").await.passed());

    assert_eq!(rig.passing(2, "user=bob closed=x").await, 0);
    assert!(!rig.ask("user=bob").await.passed());
}
