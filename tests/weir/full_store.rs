//! More keys than `--max-counters` allows.

use weir::{Order, Outcome};

use crate::support::rig::*;
use crate::support::{per_hour, per_user, rules};

#[tokio::test]
async fn a_flood_of_new_keys_does_not_evict_a_counter_at_its_limit() {
    let rig = Rig::with(On::Memory, &per_hour(3), |setup| {
        setup.counters.max_counters = 100
    })
    .await;
    assert_eq!(rig.passing(3, "user=ann").await, 3);
    for user in 0..10_000 {
        assert_eq!(
            rig.ask(&format!("user={user}")).await.outcome(),
            Outcome::Allowed
        );
    }
    assert_eq!(rig.keys_held(), 100);
    assert!(!rig.ask("user=ann").await.passed());
}

#[tokio::test]
async fn a_key_that_a_full_store_cannot_hold_is_still_limited() {
    for limit in [
        "unit: hour, requests_per_unit: 3",
        "algorithm: concurrency, max_in_flight: 3, lease: 1h",
    ] {
        let rig = Rig::with(On::Memory, &per_user(limit), |setup| {
            setup.counters.max_counters = 10
        })
        .await;
        for user in 0..9 {
            assert_eq!(rig.passing(3, &format!("user={user}")).await, 3);
        }
        // With room for one more, two keys must not evict each other at every call.
        let mut passed = [0, 0];
        for call in 0..40 {
            passed[call % 2] += rig.passing(1, ["user=ann", "user=bob"][call % 2]).await;
        }
        assert_eq!(
            (passed, rig.passing(1, "user=0").await),
            ([3, 3], 0),
            "{limit}"
        );
        assert_eq!(rig.at(HOUR).passing(9, "user=bob").await, 3, "{limit}");
    }
}

#[tokio::test]
async fn a_slot_on_a_shared_counter_is_freed_by_its_lease() {
    let rules = per_user("algorithm: concurrency, max_in_flight: 1");
    let rig = Rig::with(On::Memory, &rules, |setup| setup.counters.max_counters = 1).await;
    rig.ask("user=ann").await;
    for _ in 0..3 {
        let lease = rig.ask("user=bob").await.lease.unwrap();
        assert!(!rig.ask("user=bob").await.passed());
        rig.ask(&format!("lease={}", lease.token())).await;
    }
}

#[tokio::test]
async fn busy_counters_give_up_precision_and_not_their_counts_when_memory_is_short() {
    let rules = per_user("unit: hour, requests_per_unit: 100");
    let rig = Rig::with(On::Memory, &rules, |setup| {
        setup.counters.max_counters = 1000
    })
    .await;
    let everyone: Vec<_> = (0..1000)
        .map(|user| descriptor(&format!("user={user}")))
        .collect();
    for call in 0..101 {
        assert_eq!(
            rig.at(call * SECOND)
                .decide(everyone.clone())
                .await
                .passed(),
            call < 100
        );
    }
    assert!(rig.at(HOUR + 100 * SECOND).decide(everyone).await.passed());
}

#[tokio::test]
async fn a_call_that_a_shared_counter_denies_costs_its_other_limits_nothing() {
    let once = "key: new, rate_limit: {unit: hour, requests_per_unit: 1}";
    let rules = rules(&[
        "key: user, rate_limit: {unit: hour, requests_per_unit: 3}",
        once,
    ]);
    let rig = Rig::with(On::Memory, &rules, |setup| setup.counters.max_counters = 1).await;
    assert_eq!(rig.passing(5, "user=ann new=a").await, 1);
    assert_eq!(rig.passing(5, "user=ann").await, 2);
}

#[tokio::test]
async fn overrides_take_their_memory_from_the_keys_until_they_end() {
    let rig = Rig::with(On::Memory, &per_hour(3), |setup| {
        setup.counters.max_counters = 4096
    })
    .await;
    for user in 0..1500 {
        let order = Order {
            domain: "api".into(),
            descriptor: format!("user=evil{user}"),
            duration: Some("1m".into()),
            ..Order::default()
        };
        rig.limiter.block(&order).await.unwrap();
    }
    let held_after_a_flood = async || {
        for user in 0..5000 {
            assert!(rig.ask(&format!("user={user}")).await.passed());
        }
        rig.keys_held()
    };
    let held = held_after_a_flood().await;
    assert!((1000..3000).contains(&held), "{held}");
    let in_force = rig.at(HOUR).limiter.all_overrides().await.unwrap();
    assert_eq!((in_force.len(), held_after_a_flood().await), (0, 4096));
}
