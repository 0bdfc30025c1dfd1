//! What a replica knows of a counter holds while Redis is slow or down, and is given back to a
//! Redis that has lost it.

use std::time::Duration;

use futures_util::future::join_all;
use weir::{Order, Outcome, Request, Verdict};

use super::link::Condition::{Delay, Down};
use super::link::HEALTHY;
use super::traffic::Kind;
use super::world::World;
use crate::support::rig::{DAY, HOUR, MINUTE, SECOND, Told, costing, descriptor, refunding};
use crate::support::{per_hour, per_user};

const ANN: &str = "user=ann";

/// Each kind of limit that can be spent at once, at so many a day, on one replica and on three.
fn fleets(amount: usize) -> impl Iterator<Item = (usize, String)> {
    let rules = Kind::BURSTING.map(|kind| kind.rules(amount, DAY));
    [1, 3]
        .into_iter()
        .flat_map(move |replicas| rules.clone().map(|rules| (replicas, rules)))
}

/// Uses exactly this much, and gives every replica time to hear of it.
async fn spend(world: &World, calls: usize) {
    assert_eq!(world.passing(calls, ANN).await, calls);
    world.sleep(SECOND).await;
}

async fn take_down(world: &World) {
    world.set(Down);
    world.sleep(SECOND).await;
    assert!(
        world
            .replicas
            .iter()
            .all(|replica| replica.failure().is_some())
    );
}

async fn bring_up(world: &World) {
    world.set(HEALTHY);
    world.sleep(SECOND).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_nearly_spent_quota_is_not_handed_out_again_when_replies_are_late() {
    for (replicas, rules) in fleets(300) {
        let world = World::new(replicas, &rules, 0).await;
        spend(&world, 299).await;
        world.set(Delay(15, 15));
        let passed = world.passing(300, ANN).await;
        assert!(
            (1..=1 + replicas).contains(&passed),
            "{passed} on {replicas}: {rules}"
        );
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn one_busy_replica_of_three_gets_the_whole_limit_when_replies_are_late() {
    for kind in Kind::BURSTING {
        let world = World::new(3, &kind.rules(300, DAY), 0).await;
        world.set(Delay(15, 15));
        let passed = world.passing_on([0; 600], ANN).await;
        assert!((300..=303).contains(&passed), "{passed}: {kind:?}");
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn bursts_on_every_replica_share_a_fresh_limit_while_redis_is_slow() {
    for (seed, (replicas, rules)) in (0..).zip(fleets(300)) {
        for condition in [Delay(15, 15), Delay(0, 20)] {
            let world = World::new(replicas, &rules, seed).await;
            world.set(condition);
            world.sleep(10 * SECOND).await;
            let mut passed = 0;
            for _ in 0..20 {
                let burst = join_all((0..150).map(|call| world.ask(call, ANN))).await;
                passed += burst.iter().filter(|decision| decision.passed()).count();
                world.sleep(5).await;
            }
            assert!(
                (285..=315 + replicas).contains(&passed),
                "{passed} on {replicas}, {condition:?}: {rules}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_spent_key_stays_spent_in_an_outage_and_a_refund_frees_only_itself() {
    for (replicas, rules) in fleets(60) {
        let world = World::new(replicas, &rules, 0).await;
        spend(&world, 60).await;
        assert_eq!(world.passing(2 * replicas, ANN).await, 0);
        take_down(&world).await;
        assert_eq!(world.passing(100, ANN).await, 0, "{replicas}: {rules}");
        world.decide(0, vec![refunding(1, ANN)]).await;
        assert_eq!(world.passing(100, ANN).await, 1, "{replicas}: {rules}");
        bring_up(&world).await;
        assert_eq!(
            world.left_in_redis(&rules, ANN).await,
            0,
            "{replicas}: {rules}"
        );
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn sixty_thousand_spent_keys_all_stay_spent_and_a_flood_stays_away_from_redis() {
    let world = World::new(1, &per_user("unit: day, requests_per_unit: 1"), 0).await;
    for hundred in 0..600 {
        let users = (0..100).map(|user| descriptor(&format!("user={hundred}.{user}")));
        assert!(world.decide(0, users.collect()).await.passed());
    }
    assert_eq!(world.passing(2, ANN).await, 1);
    let before = world.redis.lookups();
    assert_eq!(world.passing(1000, ANN).await, 0);
    assert!(world.redis.lookups() - before < 20);

    take_down(&world).await;
    for user in ["user=0.0", "user=300.50", "user=599.99", ANN] {
        assert_eq!(
            world.ask(0, user).await.outcome(),
            Outcome::LocalDenied,
            "{user}"
        );
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_key_never_seen_gets_its_share_and_a_short_retry() {
    for (replicas, rules) in fleets(300) {
        let world = World::new(replicas, &rules, 0).await;
        take_down(&world).await;
        assert_eq!(
            world.passing_on([0; 400], ANN).await,
            300 / replicas,
            "{rules}"
        );
        let retry = world.ask(0, ANN).await.retry().unwrap();
        assert!(
            if replicas == 1 {
                retry > 4 * MINUTE
            } else {
                retry <= SECOND
            },
            "{retry}: {rules}"
        );
        bring_up(&world).await;
        assert_eq!(
            world.passing_on([0; 400], ANN).await,
            300 - 300 / replicas,
            "{rules}"
        );
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn the_first_replica_back_does_not_take_what_the_others_have_spent() {
    for kind in Kind::BURSTING {
        let world = World::new(3, &kind.rules(300, DAY), 0).await;
        take_down(&world).await;
        assert_eq!(world.passing(400, ANN).await, 300);
        world.set_link(0, HEALTHY);
        let early = world.passing_on([0; 250], ANN).await;
        world.set(HEALTHY);
        assert_eq!(early + world.passing(2000, ANN).await, 0, "{kind:?}");
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_redis_that_comes_back_empty_is_given_its_counters_once_with_no_call() {
    for (replicas, rules) in fleets(300) {
        let mut world = World::new(replicas, &rules, 0).await;
        spend(&world, 200).await;
        world.crash().await;
        bring_up(&world).await;
        assert_eq!(
            world.left_in_redis(&rules, ANN).await,
            100,
            "{replicas}: {rules}"
        );
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_server_that_lost_only_the_latest_hits_gets_those_and_no_more() {
    for (replicas, rules) in fleets(300) {
        for lost in [0, 40] {
            let mut world = World::new(replicas, &rules, 0).await;
            spend(&world, 150).await;
            world.redis.exec("SAVE");
            spend(&world, lost).await;
            world.crash().await;
            bring_up(&world).await;
            assert_eq!(
                world.left_in_redis(&rules, ANN).await as usize,
                150 - lost,
                "{replicas}: {rules}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn restored_hits_keep_their_times_and_a_block_is_restored_too() {
    let rules = per_user("window: 20s, requests_per_unit: 4, penalty: {after: 1, block: 1m}");
    let mut world = World::new(1, &rules, 0).await;
    for second in [5, 10, 15] {
        world.at(second * SECOND).await;
        world.ask(0, ANN).await;
    }
    assert_eq!(world.passing(5, "user=bob").await, 4);
    world.crash().await;
    bring_up(&world).await;
    world.replicas[0] = world.start_replica(0, &rules, |_| {}).await;
    for (second, left) in [(24, 1), (26, 2), (31, 3), (36, 4)] {
        world.at(second * SECOND).await;
        assert_eq!(world.left_in_redis(&rules, ANN).await, left);
    }
    assert_eq!(
        world.ask(0, "user=bob").await.verdict(),
        Some(Verdict::Blocked)
    );
}

fn evict_everything(world: &World) {
    for setting in [
        "maxmemory-policy allkeys-random",
        "maxmemory 1",
        "maxmemory 0",
    ] {
        world.redis.exec(&format!("CONFIG SET {setting}"));
    }
    assert!(world.redis.counters().is_empty());
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn an_evicted_counter_is_restored_at_its_next_call_or_without_one() {
    for (replicas, rules) in fleets(300) {
        let world = World::new(replicas, &rules, 0).await;
        spend(&world, 200).await;
        evict_everything(&world);
        let passed = world.passing(300, ANN).await;
        assert!(
            (97..=115 + replicas).contains(&passed),
            "{passed} on {replicas}: {rules}"
        );
        world.sleep(2 * SECOND).await;
        evict_everything(&world);
        world.sleep(2 * SECOND).await;
        assert_eq!(
            world.left_in_redis(&rules, ANN).await,
            0,
            "{replicas}: {rules}"
        );
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_deliberate_delete_stands_even_across_a_break_in_the_network() {
    let world = World::new(3, &per_hour(30), 0).await;
    spend(&world, 30).await;
    world
        .redis
        .exec(&format!("DEL {}", world.redis.counters()[0]));
    take_down(&world).await;
    bring_up(&world).await;
    assert_eq!(world.passing(50, ANN).await, 30);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_reset_stands_through_an_outage_and_a_restart() {
    for kind in Kind::BURSTING {
        let rules = kind.rules(30, DAY);
        let mut world = World::new(3, &rules, 0).await;
        spend(&world, 30).await;
        assert_eq!(world.passing(6, ANN).await, 0);
        world.replicas[0]
            .limiter
            .reset("api", &descriptor(ANN), weir::Resetting::All)
            .await
            .unwrap();
        world.crash().await;
        assert_eq!(world.passing(9, ANN).await, 9, "{kind:?}");
        bring_up(&world).await;
        assert_eq!(world.left_in_redis(&rules, ANN).await, 21, "{kind:?}");
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_cost_reported_in_an_outage_is_written_back_whichever_replica_gets_it() {
    for (replicas, rules) in fleets(1000) {
        for is_checked_in_the_outage in [false, true] {
            let world = World::new(replicas, &rules, 0).await;
            if is_checked_in_the_outage {
                take_down(&world).await;
            }
            for _ in 0..2 {
                assert!(world.decide(0, vec![costing(0, ANN)]).await.passed());
            }
            world.sleep(SECOND).await;
            take_down(&world).await;
            world.decide(1, vec![costing(600, ANN)]).await;
            world.decide(1, vec![costing(300, ANN)]).await;
            bring_up(&world).await;
            assert_eq!(
                world.left_in_redis(&rules, ANN).await,
                100,
                "{replicas}: {rules}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_cost_that_is_only_denied_in_an_outage_is_not() {
    let rules = per_hour(100);
    let world = World::new(1, &rules, 0).await;
    take_down(&world).await;
    for is_admitted in [true, false, false] {
        assert_eq!(
            world.decide(0, vec![costing(60, ANN)]).await.passed(),
            is_admitted
        );
    }
    bring_up(&world).await;
    assert_eq!(world.left_in_redis(&rules, ANN).await, 40);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_penalty_is_earned_while_redis_is_slow_but_not_for_a_spent_share() {
    let rules = per_user("unit: hour, requests_per_unit: 9, penalty: {after: 6, block: 10m}");
    let world = World::new(3, &rules, 0).await;
    world.set(Delay(15, 15));
    world.sleep(5 * SECOND).await;
    assert_eq!(world.passing(9, ANN).await, 9);
    for call in 0..12 {
        world.sleep(100).await;
        world.ask(call, ANN).await;
    }
    assert_eq!(world.ask(0, ANN).await.verdict(), Some(Verdict::Blocked));

    take_down(&world).await;
    assert_eq!(world.passing_on([0; 50], "user=bob").await, 3);
    bring_up(&world).await;
    assert_eq!(world.passing_on([0; 6], "user=bob").await, 6);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn time_comes_from_redis() {
    let rules = per_user("algorithm: fixed_window, unit: hour, requests_per_unit: 2");
    let mut world = World::new(1, &rules, 0).await;
    world.replicas[0].stop_upkeep();
    world.replicas[0].limiter.leave().await;
    let wrong_clock = world.clock(40 * MINUTE);
    world.replicas[0] = world
        .start_replica(0, &rules, |setup| {
            setup.counters.clock = wrong_clock.clone()
        })
        .await;
    let ends_on_the_hour = async |user| {
        assert_eq!(world.passing(2, user).await, 2);
        let end = world.elapsed() + world.ask(0, user).await.retry().unwrap();
        assert!(end.abs_diff(HOUR) <= 2, "{end}");
    };
    ends_on_the_hour(ANN).await;
    take_down(&world).await;
    ends_on_the_hour("user=bob").await;
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn an_idle_replica_learns_of_other_hits_and_of_a_delete() {
    let rules = per_hour(100);
    let mut world = World::new(3, &rules, 0).await;
    for user in [ANN, "user=bob"] {
        assert_eq!(world.passing(9, user).await, 9);
        assert!(world.decide(0, vec![costing(91, user)]).await.passed());
        if user == ANN {
            world
                .redis
                .exec(&format!("DEL {}", world.redis.counters()[0]));
        }
    }
    world.sleep(3 * SECOND).await;
    world.crash().await;
    assert_eq!(world.passing(30, "user=bob").await, 0);
    bring_up(&world).await;
    assert_eq!(world.left_in_redis(&rules, ANN).await, 100);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_steady_caller_passes_a_bucket_with_a_burst_of_one_in_an_outage() {
    let rules = per_user("algorithm: token_bucket, unit: second, requests_per_unit: 10, burst: 1");
    let world = World::new(3, &rules, 0).await;
    for call in 0..64 {
        if call == 8 {
            world.set(Down);
        }
        assert!(world.ask(call, ANN).await.passed(), "call {call}");
        world.sleep(125).await;
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_replica_that_missed_the_last_calls_before_an_outage_allows_for_them() {
    for kind in [Kind::Sliding, Kind::Fixed, Kind::Token] {
        // After a long silence, the caller has stopped and nothing is presumed.
        for (missed, silence) in [(28, 0), (0, 10 * SECOND)] {
            let world = World::new(3, &kind.rules(60, 1000 * SECOND), 0).await;
            let in_turn = (0..30).map(|call| call % 3);
            let elsewhere = (0..missed).map(|call| 1 + call % 2);
            let mut passed = 0;
            for replica in in_turn.chain(elsewhere) {
                passed += world.passing_on([replica], "user=ann").await;
                world.sleep(20).await;
            }
            world.sleep(silence).await;
            world.set(Down);
            passed += world.passing(60, "user=ann").await;
            assert!((57..=66).contains(&passed), "{kind:?}, {missed}: {passed}");
        }
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_caller_with_a_long_timeout_may_ask_for_a_short_wait() {
    let world = World::new(1, &per_hour(10), 0).await;
    for (round_trip, outcome, took) in
        [(40, Outcome::Allowed, 40), (200, Outcome::LocalAllowed, 50)]
    {
        world.set(Delay(round_trip, round_trip));
        let request = Request {
            received: tokio::time::Instant::now().into_std(),
            timeout: Some(Duration::from_secs(5)),
            store_timeout: Some(Duration::from_millis(50)),
            ..Request::new("api", vec![descriptor(ANN)])
        };
        let asked_at = world.elapsed();
        assert_eq!(
            world.replicas[0].limiter.decide(&request).await.outcome(),
            outcome
        );
        assert!(world.elapsed() - asked_at <= took + 1);
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_replica_far_from_redis_has_every_block_when_it_starts() {
    const BLOCKS: usize = 8000;
    let rules = per_hour(100);
    let world = World::new(1, &rules, 0).await;
    for user in 0..BLOCKS {
        let order = Order {
            domain: "api".into(),
            descriptor: format!("user={user}"),
            duration: Some("1h".into()),
            ..Order::default()
        };
        world.replicas[0].limiter.block(&order).await.unwrap();
        world.sleep(1).await;
    }
    world.set(Delay(200, 200));
    let before = world.elapsed();
    let newcomer = world.start_replica(0, &rules, |_| {}).await;
    assert_eq!(newcomer.limiter.overrides(0).0, BLOCKS);
    assert!(world.elapsed() - before < 5 * SECOND);
}
