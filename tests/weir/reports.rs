//! Configs that report a cost after the response, in a call that nothing marks as such.

use envoy_types::pb::google::protobuf::UInt64Value;
use weir::{Descriptor, Request};

use crate::support::rig::*;
use crate::support::weir::{Weir, request};
use crate::support::{per_user, rules};

on_both_stores!(
    a_cost_reported_afterwards_is_recorded_even_if_it_does_not_fit,
    an_ordinary_cost_that_does_not_fit_is_not_recorded,
    two_requests_pass_whatever_their_first_call_costs,
    each_cheaper_call_earns_one_report,
    calls_of_any_kind_earn_one_each,
    a_look_does_not_make_denied_calls_count,
    some_calls_are_never_reports,
);

const ANN: &str = "user=ann";

fn hourly(fields: &str) -> String {
    per_user(&format!("unit: hour, requests_per_unit: 1000, {fields}"))
}

fn first_calls(user: &str) -> [Descriptor; 3] {
    [costing(0, user), descriptor(user), costing(2, user)]
}

async fn two_requests_pass_whatever_their_first_call_costs(on: On) {
    let kinds = RATES.map(|name| format!("algorithm: {name}"));
    for kind in kinds
        .iter()
        .map(String::as_str)
        .chain(["consistency: eventual"])
    {
        for first in first_calls(ANN) {
            let rig = Rig::new(on, &hourly(kind)).await;
            let mut passed = 0;
            for _ in 0..20 {
                if rig.decide([first.clone()]).await.passed() {
                    passed += 1;
                    rig.spend(600, ANN).await;
                }
            }
            assert_eq!(passed, 2, "{kind}: {:?}", first.hits);
        }
    }
}

async fn each_cheaper_call_earns_one_report(on: On) {
    for (cost, first) in (0..).zip(first_calls(ANN)) {
        let rig = Rig::new(on, &hourly("")).await;
        for _ in 0..30 {
            assert!(rig.decide([first.clone()]).await.passed());
        }
        for _ in 0..40 {
            rig.spend(100, ANN).await;
        }
        rig.reload(&per_user("unit: hour, requests_per_unit: 5000"));
        assert_eq!(rig.ask(ANN).await.left(0), 5000 - 30 * cost - 3000 - 1);
    }
}

async fn calls_of_any_kind_earn_one_each(on: On) {
    let inherited = Descriptor {
        hits: weir::Hits::Inherited(500),
        ..descriptor(ANN)
    };
    for (firsts, used) in [
        (vec![inherited], 500),
        (vec![costing(0, ANN), descriptor(ANN)], 1),
        (vec![costing(2, ANN), costing(2, ANN), costing(0, ANN)], 4),
    ] {
        let rig = Rig::new(on, &hourly("")).await;
        for first in &firsts {
            assert!(rig.decide([first.clone()]).await.passed());
        }
        for _ in 0..10 {
            rig.spend(2000, ANN).await;
        }
        rig.reload(&per_user("unit: hour, requests_per_unit: 50000"));
        let recorded = 2000 * firsts.len() as u64;
        assert_eq!(rig.spend(0, ANN).await.left(0), 50_000 - used - recorded);
    }
}

async fn a_look_does_not_make_denied_calls_count(on: On) {
    let limits = "[{algorithm: fixed_window, unit: month, requests_per_unit: 100}, {unit: minute, requests_per_unit: 5}]";
    for call in [descriptor(ANN), costing(1, ANN)] {
        let rig = Rig::new(on, &rules(&[&format!("key: user, rate_limits: {limits}")])).await;
        rig.spend(0, ANN).await;
        for number in 0..120 {
            assert_eq!(rig.decide([call.clone()]).await.passed(), number < 5);
        }
        let usage = rig.limiter.usage("api", &descriptor(ANN)).await.unwrap();
        assert_eq!(usage.limits[0].remaining, Some(95));
        if let Some(redis) = &rig.server {
            let expiry = |key: &String| redis.run::<u64>(&format!("PEXPIRETIME {key}"));
            assert!(redis.counters().iter().map(expiry).min().unwrap() <= START + 2 * MINUTE);
        }
    }
}

async fn some_calls_are_never_reports(on: On) {
    let report = || vec![costing(2000, ANN)];
    let inherited = Descriptor {
        hits: weir::Hits::Inherited(2000),
        ..descriptor(ANN)
    };
    for (fields, descriptors, is_marked, is_recorded) in [
        ("", report(), false, true),
        ("", report(), true, false),
        (
            "",
            vec![costing(2000, ANN), descriptor("other=a")],
            false,
            false,
        ),
        ("", vec![inherited], false, false),
        ("charge: admitted", report(), false, false),
    ] {
        let rig = Rig::new(on, &hourly(fields)).await;
        rig.spend(0, ANN).await;
        let request = Request {
            is_marked,
            ..Request::new("api", descriptors)
        };
        rig.limiter.decide(&request).await;
        assert_eq!(
            rig.ask(ANN).await.passed(),
            !is_recorded,
            "{fields} {request:?}"
        );
    }
}

async fn a_cost_reported_afterwards_is_recorded_even_if_it_does_not_fit(on: On) {
    let rig = Rig::new(on, &rules(&[])).await;
    for algorithm in RATES {
        rig.reload(&per_user(&format!(
            "algorithm: {algorithm}, unit: hour, requests_per_unit: 1000"
        )));
        for used in [900, 500] {
            assert!(rig.spend(0, "user=ann").await.passed());
            rig.spend(used, "user=ann").await;
        }
        assert!(!rig.spend(0, "user=ann").await.passed(), "{algorithm}");
    }

    // A response may take longer than the window, and cost more than the whole limit.
    rig.reload(&per_user("unit: second, requests_per_unit: 1000"));
    assert!(rig.spend(0, "user=ann").await.passed());
    rig.at(5 * MINUTE).spend(5000, "user=ann").await;
    assert_eq!(rig.spend(0, "user=ann").await.retry(), Some(SECOND));
}

async fn an_ordinary_cost_that_does_not_fit_is_not_recorded(on: On) {
    let rig = Rig::new(on, &per_user("unit: minute, requests_per_unit: 100")).await;
    for minute in 0..10 {
        let mut passed = 0;
        for second in 0..60 {
            passed += usize::from(
                rig.at(minute * MINUTE + second * SECOND)
                    .spend(30, "user=ann")
                    .await
                    .passed(),
            );
        }
        assert_eq!(passed, 3, "minute {minute}");
        assert!(rig.spend(1, "user=ann").await.passed());
    }
}

#[tokio::test]
async fn the_mark_is_read_from_a_calls_metadata() {
    let weir = Weir::start(&hourly(""), &[]).await;
    for (user, mark, left) in [("user=ann", "1", 999), ("user=bob", "0", 0)] {
        weir.ask(user).await;
        let mut dear = tonic::Request::new(request(user));
        dear.get_mut().descriptors[0].hits_addend = Some(UInt64Value { value: 2000 });
        dear.metadata_mut()
            .insert("weir-leases", mark.parse().unwrap());
        weir.client().should_rate_limit(dear).await.unwrap();
        assert_eq!(weir.left("api", user).await, left);
    }
}
