//! A reservation is settled on any replica, whatever Redis is doing at its start and at its end.

use super::link::Condition::{Delay, Down};
use super::link::HEALTHY;
use super::traffic::Kind;
use super::world::World;
use crate::support::per_user;
use crate::support::rig::{DAY, SECOND, Told, ending};

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn on_any_replica_and_in_an_outage() {
    let slow = Delay(15, 15);
    let conditions = [
        (HEALTHY, HEALTHY),
        (HEALTHY, Down),
        (Down, Down),
        (Down, HEALTHY),
        (slow, slow),
    ];
    let ends = [
        (",cost=10", 970),
        (",cost=150", 550),
        (",status=500", 1000),
        (",status=204", 1000),
    ];
    let mut failures = Vec::new();
    for kind in Kind::BURSTING {
        let settling = "reserve: 100, refund_on: 5xx, reset_on: 2xx, window";
        let rules = kind
            .rules(1000, DAY)
            .replace(", window", &format!(", {settling}"));
        for (at_start, at_end) in conditions {
            for elsewhere in [0, 1] {
                let world = World::new(3, &rules, 0).await;
                world.set(at_start);
                world.sleep(SECOND).await;
                let mut leases = Vec::new();
                for (user, (end, _)) in ends.iter().enumerate() {
                    for replica in 0..3 {
                        let granted = world.ask(replica, &format!("user={user}")).await;
                        leases.push((replica + elsewhere, ending(&granted, end)));
                    }
                }
                // What is on a connection as it dies may have run, and is not sent again.
                world.sleep(1).await;
                world.set(at_end);
                world.sleep(1).await;
                for (replica, lease) in leases {
                    world.decide(replica, vec![lease]).await;
                }
                world.sleep(SECOND).await;
                world.set(HEALTHY);
                world.sleep(2 * SECOND).await;
                for (user, (end, left)) in ends.iter().enumerate() {
                    let found = world.left_in_redis(&rules, &format!("user={user}")).await;
                    if found.abs_diff(*left) > 3 {
                        failures.push(format!(
                            "{found}: {kind:?} {at_start:?} {at_end:?} {elsewhere} {end}"
                        ));
                    }
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_reset_in_an_outage_spares_later_hits() {
    let rules = per_user("unit: day, requests_per_unit: 90, reset_on: 2xx");
    let world = World::new(3, &rules, 0).await;
    world.set(Down);
    world.sleep(SECOND).await;
    let success = world.ask(0, "user=ann").await;
    world.decide(0, vec![ending(&success, ",status=200")]).await;
    for _ in 0..5 {
        assert!(world.ask(0, "user=ann").await.passed());
    }
    world.set(HEALTHY);
    world.sleep(2 * SECOND).await;
    assert_eq!(world.left_in_redis(&rules, "user=ann").await, 85);
}
