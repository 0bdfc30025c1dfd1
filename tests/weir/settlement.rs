//! `reserve`, `refund_on` and `reset_on`: a charge at admission, settled when the lease comes back.

use crate::support::rig::*;
use crate::support::weir::{Weir, check_rules};
use crate::support::{per_user, rules};

on_both_stores!(
    the_charge_becomes_the_true_cost,
    a_reservation_is_charged_with_the_other_limits_or_not_at_all,
    a_status_refunds_or_resets,
    it_is_settled_against_the_time_of_its_charge,
    a_lease_outlives_its_rules_and_cannot_be_forged,
    a_lease_that_a_call_returns_twice_is_settled_once,
);

const ANN: &str = "user=ann";
const KINDS: [&str; 5] = [
    "algorithm: sliding_window",
    "algorithm: fixed_window",
    "algorithm: token_bucket",
    "algorithm: sliding_window, consistency: eventual",
    "algorithm: fixed_window, consistency: eventual",
];

fn budget(fields: &str) -> String {
    per_user(&format!("unit: hour, requests_per_unit: 1000, {fields}"))
}

async fn the_charge_becomes_the_true_cost(on: On) {
    for kind in KINDS {
        let rig = Rig::new(on, &budget(&format!("{kind}, reserve: 200, cost: 2"))).await;
        let ends = [
            (",cost=50", 900),
            (",status=200,cost=0", 1000),
            (",cost=300.0", 400),
            (",cost=9999", 0),
        ];
        let standing = ["", ",cost=-", ",cost=-1", ",cost=NaN,status=500"].map(|end| (end, 600));
        for (user, (end, after)) in ends.into_iter().chain(standing).enumerate() {
            let user = format!("user={user}");
            let granted = rig.ask(&user).await;
            assert_eq!(granted.left(0), 600);
            assert!(rig.decide([ending(&granted, end)]).await.passed());
            assert_eq!(rig.left(&user).await, after, "{kind}{end}");
        }
        for own in [100, 0] {
            let user = format!("user=own{own}");
            let granted = rig.spend(own, &user).await;
            assert_eq!(granted.left(0), 1000 - 2 * own);
            rig.decide([ending(&granted, ",cost=5")]).await;
            assert_eq!(rig.left(&user).await, 990, "{kind}");
        }
        assert_eq!(rig.passing(30, ANN).await, 2, "{kind}");
    }
}

async fn a_reservation_is_charged_with_the_other_limits_or_not_at_all(on: On) {
    let rules = rules(&[
        "key: user, rate_limit: {unit: hour, requests_per_unit: 1000, reserve: 400}",
        "key: job, rate_limit: {algorithm: concurrency, max_in_flight: 1}",
    ]);
    let rig = Rig::new(on, &rules).await;
    let granted = rig.ask("user=ann job=a").await;
    let denied = rig.ask("user=ann job=a").await;
    assert_eq!(
        (denied.passed(), denied.lease, rig.left(ANN).await),
        (false, None, 600)
    );
    rig.decide([ending(&granted, ",cost=100")]).await;
    assert_eq!(rig.ask("user=ann job=a").await.left(0), 500);
}

async fn a_status_refunds_or_resets(on: On) {
    for kind in KINDS {
        let rig = Rig::new(
            on,
            &budget(&format!("{kind}, refund_on: [5xx, 429], reset_on: 2XX")),
        )
        .await;
        for (end, after) in [
            (",status=401", 900),
            (",status=503", 900),
            (",status=429", 900),
            (",status=0", 800),
            (",status=5,cost=1", 700),
            (",status=204", 1000),
        ] {
            let granted = rig.spend(100, ANN).await;
            rig.decide([ending(&granted, end)]).await;
            assert_eq!(rig.left(ANN).await, after, "{kind}{end}");
        }
    }
}

async fn it_is_settled_against_the_time_of_its_charge(on: On) {
    for kind in KINDS {
        let rig = Rig::new(on, &budget(&format!("{kind}, reserve: 400"))).await;
        let (cheap, dear) = (rig.ask(ANN).await, rig.ask("user=bob").await);
        rig.left(ANN).await;
        assert!(rig.at(HOUR).spend(1000, ANN).await.passed());
        rig.decide([ending(&cheap, ",cost=1"), ending(&dear, ",cost=900")])
            .await;
        assert_eq!(
            (rig.left(ANN).await, rig.left("user=bob").await),
            (0, 1000),
            "{kind}"
        );
    }
    let rig = Rig::new(on, &budget("reserve: 400")).await;
    let granted = rig.ask(ANN).await;
    rig.at(30 * MINUTE)
        .decide([ending(&granted, ",cost=1000")])
        .await;
    assert_eq!(rig.ask(ANN).await.retry(), Some(30 * MINUTE));
}

async fn a_lease_outlives_its_rules_and_cannot_be_forged(on: On) {
    let rig = Rig::new(on, &budget("reserve: 400")).await;
    let granted = rig.ask(ANN).await;
    rig.reload(&per_user("unit: hour, requests_per_unit: 2000"));
    let mut forged = granted.clone();
    forged.lease.as_mut().unwrap().reservations[0].cost = 2000;
    rig.decide([ending(&forged, ",cost=0")]).await;
    forged.lease.as_mut().unwrap().signature = None;
    rig.decide([ending(&forged, ",cost=0")]).await;
    assert_eq!(rig.left(ANN).await, 1600);
    rig.decide([ending(&granted, ",cost=100")]).await;
    assert_eq!(rig.left(ANN).await, 1900);
}

async fn a_lease_that_a_call_returns_twice_is_settled_once(on: On) {
    let rig = Rig::new(on, &budget("reserve: 400")).await;
    let (granted, _other) = (rig.ask(ANN).await, rig.ask(ANN).await);
    let end = ending(&granted, ",cost=100");
    rig.decide([end.clone(), end]).await;
    assert_eq!(rig.left(ANN).await, 500);
}

#[tokio::test]
async fn settling_is_no_decision() {
    let weir = Weir::start(
        &budget("reserve: 400"),
        &["--audit-log", "-", "--audit", "all"],
    )
    .await;
    let metadata = weir.ask(ANN).await.dynamic_metadata.unwrap();
    let Some(envoy_types::pb::google::protobuf::value::Kind::StringValue(token)) =
        &metadata.fields["lease"].kind
    else {
        panic!("no lease");
    };
    weir.ask(&format!("lease={token},cost=5000,status=200"))
        .await;
    assert_eq!(weir.left("api", ANN).await, 0);
    assert_eq!(
        (
            weir.metric("weir_decisions_total").await,
            weir.metric("weir_unmatched_total").await
        ),
        (1.0, 0.0)
    );
    assert!(
        weir.run(&["top", "--json"])
            .1
            .contains("\"most_denied\": []")
    );
    weir.ask(ANN).await;
    weir.process.until_logged("over_limit").await;
    assert_eq!(weir.process.output().matches("\"decision\"").count(), 2);
}

#[test]
fn what_cannot_be_settled_is_refused_at_load() {
    for (rules, message) in [
        (budget("refund_on: [5x]"), "\"5x\" is not a status"),
        (budget("reserve: 0"), "`reserve` must be at least 1"),
        (
            per_user("algorithm: concurrency, max_in_flight: 1, reset_on: 2xx"),
            "`reset_on` does not apply",
        ),
        (
            budget("reserve: 1") + "authz: {descriptors: [['header:user']]}",
            "cannot work with `authz`",
        ),
    ] {
        let (code, output) = check_rules(&rules);
        assert!(code == 1 && output.contains(message), "{output}");
    }
    assert!(
        check_rules(&budget("reserve: 1001"))
            .1
            .contains("note: a cost of 1001 never fits")
    );
}
