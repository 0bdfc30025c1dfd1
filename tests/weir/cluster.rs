//! Redis Cluster, with three primaries.

use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::join_all;
use weir::Outcome;

use crate::support::redis::{RedisServer, cluster};
use crate::support::rig::*;
use crate::support::{eventually, per_hour, rules};

fn users(count: usize) -> String {
    (0..count)
        .map(|user| format!("user={user}"))
        .collect::<Vec<_>>()
        .join(" ")
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn counters_spread_over_the_shards_and_a_call_is_all_or_nothing() {
    let nodes = cluster().await;
    let rules = rules(&[
        "key: user, rate_limit: {unit: hour, requests_per_unit: 50}",
        "key: route, rate_limit: {unit: hour, requests_per_unit: 3}",
    ]);
    let rig = Rig::on_url(&nodes[3].url(), &rules).await;
    let call = format!("{} route=r", users(300));
    assert_eq!(rig.passing(4, &call).await, 3);
    assert_eq!(rig.ask(&call).await.left(0), 47);
    for node in &nodes[..3] {
        assert!(
            (70..130).contains(&node.counters().len()),
            "{}",
            node.counters().len()
        );
    }
    let looks: Vec<_> = (0..300)
        .map(|user| costing(0, &format!("user={user}")))
        .collect();
    let all_have_47 = async || {
        rig.decide(looks.clone())
            .await
            .statuses
            .iter()
            .all(|status| status.usage.as_ref().unwrap().remaining == 47)
    };
    eventually("the other shards have their charges back", all_have_47).await;

    let replica = rig.replica(&rules).await;
    let race = [&rig, &replica]
        .into_iter()
        .cycle()
        .take(600)
        .map(|rig| rig.ask("user=x user=y user=z"));
    let passed = join_all(race)
        .await
        .iter()
        .filter(|decision| decision.passed())
        .count();
    assert!(passed <= 50, "{passed}");
}

async fn move_slot(
    nodes: &[RedisServer],
    slot: u16,
    from: &RedisServer,
    to: &RedisServer,
    between_keys: impl AsyncFn(),
) {
    let id = |node: &RedisServer| node.run::<String>("CLUSTER MYID");
    to.exec(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from)));
    from.exec(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to)));
    while let Some(key) = from
        .run::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 1"))
        .pop()
    {
        from.exec(&format!(
            "MIGRATE 127.0.0.1 {} {key} 0 5000 REPLACE",
            to.port
        ));
        between_keys().await;
    }
    for node in [to, from, &nodes[0]] {
        node.exec(&format!("CLUSTER SETSLOT {slot} NODE {}", id(to)));
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn counts_stay_exact_through_resharding() {
    let nodes = cluster().await;
    let rig = Rig::on_url(&nodes[0].url(), &per_hour(1000)).await;
    let (call, calls) = (users(300), std::cell::Cell::new(0));
    let assert_exact = async || {
        calls.set(calls.get() + 1);
        for status in rig.ask(&call).await.statuses {
            assert_eq!(
                (status.outcome, status.usage.unwrap().remaining),
                (Outcome::Allowed, 1000 - calls.get())
            );
        }
    };
    assert_exact().await;
    for _ in 0..3 {
        let slot = nodes[1].run(&format!("CLUSTER KEYSLOT {}", nodes[1].counters()[0]));
        move_slot(&nodes, slot, &nodes[1], &nodes[2], assert_exact).await;
        assert_exact().await;
    }
    assert!(calls.get() > 6);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_failover_keeps_the_counts_and_every_call_is_answered() {
    let mut nodes = cluster().await;
    let rig = Rig::on_url(&nodes[0].url(), &per_hour(10)).await;
    assert_eq!(rig.passing(10, &users(30)).await, 10);
    nodes[3].catch_up(&nodes[0]).await;
    nodes[0].process.kill();

    let done = AtomicBool::new(false);
    let traffic = async {
        for user in (0..).take_while(|_| !done.load(Ordering::SeqCst)) {
            assert!(rig.ask(&format!("user=new{user}")).await.passed());
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    };
    let recovery = async {
        rig.until_down().await;
        let is_exact = async || {
            rig.at(MINUTE)
                .ask(&users(30))
                .await
                .statuses
                .iter()
                .all(|status| status.outcome == Outcome::Denied)
        };
        eventually("the replica has taken over", is_exact).await;
        rig.until_up().await;
        done.store(true, Ordering::SeqCst);
    };
    tokio::join!(traffic, recovery);
}
