//! Redis Cluster, with three primaries.

use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::join_all;
use weir::Outcome;

use crate::support::redis::{RedisServer, cluster, cluster_of, redis_6};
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
    assert!((1..=50).contains(&passed), "{passed}");
    rig.until_up().await;
    replica.until_up().await;
    let rest = rig.at(SECOND).passing(60, "user=x user=y user=z").await;
    assert_eq!(passed + rest, 50);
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
        from.exec(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", to.port));
        between_keys().await;
    }
    for node in [to, from, &nodes[0]] {
        node.exec(&format!("CLUSTER SETSLOT {slot} NODE {}", id(to)));
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn counts_stay_exact_through_resharding() {
    assert_exact_through_resharding(cluster().await).await;
}

#[tokio::test]
#[ignore = "needs Redis 6.2"]
async fn counts_stay_exact_through_resharding_on_redis_6_from_conda_forge() {
    assert_exact_through_resharding(cluster_of(&redis_6()).await).await;
}

async fn assert_exact_through_resharding(nodes: Vec<RedisServer>) {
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

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_flood_of_a_spent_user_costs_a_shared_key_nothing_even_for_a_moment() {
    let nodes = cluster().await;
    for shared in ["", ", penalty: {after: 1, block: 1h}"] {
        let rules = rules(&[
            "key: user, rate_limit: {unit: hour, requests_per_unit: 3}",
            "key: path, rate_limit: {unit: hour, requests_per_unit: 1000}",
            &format!("key: shared, rate_limit: {{unit: hour, requests_per_unit: 30{shared}}}"),
        ]);
        let rig = Rig::on_url(&nodes[0].url(), &rules).await;
        let round = shared.len();
        let call =
            |user: &str, path: usize| format!("user={user}{round} path={path} shared={round}");
        assert_eq!(rig.passing(3, &call("spent", 0)).await, 3);
        for (wave, second) in (0..3).zip([0, 0, 1]) {
            rig.at(second * SECOND);
            // One in fifty is from someone else.
            let is_innocent = |path: usize| path % 50 == 49;
            let user = |path| {
                if is_innocent(path) {
                    format!("other{wave}.{path}.")
                } else {
                    "spent".into()
                }
            };
            let calls: Vec<_> = (0..400).map(|path| call(&user(path), path)).collect();
            let decisions = join_all(calls.iter().map(|call| rig.ask(call))).await;
            for (path, decision) in decisions.iter().enumerate() {
                assert_eq!(
                    decision.passed(),
                    is_innocent(path),
                    "{shared}: {wave} {path}"
                );
            }
        }
        assert_eq!(rig.passing(9, &format!("shared={round}")).await, 3);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_first_burst_does_not_earn_a_shared_key_its_penalty() {
    let nodes = cluster().await;
    let rules = rules(&[
        "key: user, rate_limit: {unit: hour, requests_per_unit: 3}",
        "key: shared, rate_limit: {unit: hour, requests_per_unit: 30, penalty: {after: 1, block: 1h}}",
    ]);
    let rig = Rig::on_url(&nodes[0].url(), &rules).await;
    let burst = join_all((0..400).map(|_| rig.ask("user=ann shared=all"))).await;
    assert_eq!(burst.iter().filter(|decision| decision.passed()).count(), 3);
    assert_eq!(rig.passing(27, "shared=all").await, 27);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_dead_or_removed_node_takes_only_its_own_keys_with_it() {
    let mut nodes = cluster().await;
    for node in &nodes {
        node.exec("CONFIG SET cluster-require-full-coverage no");
    }
    let limit = "unit: hour, requests_per_unit: 100, on_store_failure: deny";
    let rules = rules(&[
        &format!("key: user, rate_limit: {{{limit}}}"),
        &format!("key: tenant, rate_limit: {{{limit}, consistency: eventual}}"),
    ]);
    let rig = Rig::on_url(&nodes[0].url(), &rules).await;
    let refused = async |key: &str| {
        let mut count = 0;
        for value in 0..90 {
            count += 1 - rig.passing(1, &format!("{key}={value}")).await;
        }
        count
    };
    assert_eq!(refused("user").await, 0);
    let on_the_node = nodes[2].counters().len();
    let id = nodes[2].run::<String>("CLUSTER MYID");
    nodes[2].process.kill();
    rig.until_down().await;
    assert!(rig.failure().unwrap().contains(&nodes[2].port.to_string()));
    assert_eq!(refused("user").await, on_the_node);
    assert!((15..45).contains(&refused("tenant").await));
    rig.at(HOUR / 2);
    eventually("the other nodes have their eventual hits", async || {
        rig.limiter.counters().backlog().keys == 0
    })
    .await;

    for node in [&nodes[0], &nodes[1], &nodes[3]] {
        node.exec(&format!("CLUSTER FORGET {id}"));
    }
    eventually("Weir lets the node go", async || {
        rig.failure().as_deref() == Some("the cluster has slots with no owner")
    })
    .await;
    assert_eq!(refused("user").await, on_the_node);

    nodes[1].exec("CLUSTER ADDSLOTSRANGE 10923 16383");
    rig.until_up().await;
    eventually("every key is counted again", async || {
        refused("user").await == 0
    })
    .await;
}
