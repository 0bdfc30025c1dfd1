//! Many keys with small limits, while Redis is slow. Writing each hit at once would keep it slow.

use futures_util::future::join_all;

use super::link::Condition::Delay;
use super::link::HEALTHY;
use super::traffic::Kind;
use super::world::World;
use crate::support::rig::{DAY, SECOND, Told, descriptor};

const KEYS: u64 = 6000;

fn rules() -> String {
    Kind::Sliding.rules(64, DAY)
}

async fn slow_world(replicas: usize) -> World {
    let world = World::new(replicas, &rules(), 0).await;
    world.set(Delay(15, 15));
    world.sleep(10 * SECOND).await;
    world
}

/// One hit on each of `KEYS` users, all at once.
async fn call_crowd(world: &World, replica: usize, crowd: usize) {
    let call = |hundred| {
        let users = (0..100).map(|user| descriptor(&format!("user={crowd}.{hundred}.{user}")));
        world.decide(replica, users.collect())
    };
    for decision in join_all((0..KEYS / 100).map(call)).await {
        assert!(decision.passed());
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn hits_that_come_close_together_share_a_write_and_none_is_lost() {
    let world = slow_world(1).await;
    let before = world.redis.lookups();
    call_crowd(&world, 0, 0).await;
    world.sleep(5).await;
    call_crowd(&world, 0, 0).await;
    world.sleep(SECOND).await;
    let writes = world.redis.lookups() - before;
    assert!((KEYS..KEYS * 3 / 2).contains(&writes), "{writes}");

    world.set(HEALTHY);
    for user in ["user=0.0.0", "user=0.30.50", "user=0.59.99"] {
        assert_eq!(world.left_in_redis(&rules(), user).await, 62, "{user}");
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn one_busy_key_among_them_is_exact() {
    let world = slow_world(3).await;
    let mut passed = 0;
    for round in 0..12 {
        call_crowd(&world, round, round).await;
        passed += world.passing(20, "user=ann").await;
    }
    assert!((61..=70).contains(&passed), "{passed}");
}
