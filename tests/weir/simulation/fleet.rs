//! Replicas count each other, and share slots and eventual limits.

use std::cell::Cell;

use futures_util::future::join_all;
use weir::{Decision, Millis};

use super::link::Condition::{Cut, Delay, Down, Frozen};
use super::link::HEALTHY;
use super::traffic::{Fault, Kind, Scenario, Spread};
use super::world::World;
use crate::support::rig::{SECOND, Told};
use crate::support::{per_hour, per_user};

const ANN: &str = "user=ann";

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_replica_with_an_extra_domain_shares_only_the_domain_in_common() {
    let extra = format!("{}---\ndomain: extra\ndescriptors: []", per_hour(300));
    let elsewhere = per_hour(300).replace("api", "other");
    let world = World::with(
        &[&per_hour(300), &per_hour(300), &extra, &elsewhere],
        0,
        |_| {},
    )
    .await;
    let counts: Vec<_> = world
        .replicas
        .iter()
        .map(|replica| replica.replicas())
        .collect();
    assert_eq!(counts, [3, 3, 3, 1]);
    world.set(Down);
    for replica in 0..3 {
        assert_eq!(world.passing_on([replica; 200], ANN).await, 100);
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn the_count_holds_while_redis_crashes_in_a_loop_and_falls_when_a_replica_dies() {
    let mut world = World::new(3, &per_hour(300), 0).await;
    for crash in 0..12 {
        world.crash().await;
        // Only one of them gets through before the next crash.
        world.set_link(crash % 3, HEALTHY);
        world.sleep(1500).await;
        assert!(
            world.replicas.iter().all(|replica| replica.replicas() == 3),
            "crash {crash}"
        );
    }
    world.set(HEALTHY);
    world.sleep(2 * SECOND).await;
    world.replicas[2].stop_upkeep();
    world.sleep(7 * SECOND).await;
    assert_eq!(world.replicas[0].replicas(), 2);
}

fn slots(amount: usize) -> String {
    per_user(&format!("algorithm: concurrency, max_in_flight: {amount}"))
}

async fn release(world: &World, replica: usize, granted: &Decision) {
    let token = granted.lease.as_ref().expect("the call passed").token();
    world.ask(replica, &format!("lease={token}")).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn one_request_at_a_time_always_passes_wherever_its_lease_goes() {
    for (replicas, amount) in [(1, 1), (2, 1), (2, 3), (3, 1), (3, 3)] {
        // In turn, as Envoy sends them, or back to the same replica, as a sidecar gets them.
        for step in [1, 0] {
            let rules = slots(amount);
            let world = World::new(replicas, &rules, 0).await;
            for (phase, condition) in [Down, HEALTHY, Cut, HEALTHY].into_iter().enumerate() {
                world.set(condition);
                for request in 0..40 {
                    let first = request * (1 + step);
                    let decision = world.ask(first, ANN).await;
                    assert!(
                        decision.passed(),
                        "{replicas} {amount} {step}: {phase}, request {request}"
                    );
                    world.sleep(20).await;
                    release(&world, first + step, &decision).await;
                    world.sleep(20).await;
                }
            }
            assert_eq!(world.left_in_redis(&rules, ANN).await as usize, amount);
        }
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn slots_stay_exact_through_a_fault_and_after_it() {
    for replicas in [1, 3] {
        for condition in [Down, Cut, Delay(15, 15), Delay(0, 20)] {
            let rules = slots(30);
            let world = World::new(replicas, &rules, 0).await;
            assert_eq!(world.passing(12, ANN).await, 12);
            world.set(condition);
            let during = 12 + world.passing(1000, ANN).await;
            world.set(HEALTHY);
            world.sleep(SECOND).await;
            let held = during + world.passing(100, ANN).await;
            assert!(
                during >= 29 && held <= 31 + replicas,
                "{during} and {held} on {replicas}, {condition:?}"
            );
        }
    }
}

/// Ten clients each send one request after another, and its lease goes to the next replica.
#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn slots_that_keep_changing_hands_stay_in_use_and_within_the_limit() {
    const HOLD: Millis = 200;
    for (replicas, step) in [(1, 0), (3, 0), (3, 1)] {
        let world = World::new(replicas, &slots(6), 0).await;
        let (in_flight, most, passed) = (Cell::new(0), Cell::new(0), Cell::new(0));
        let client = async |first: usize| {
            for replica in first.. {
                world.sleep(7 + first as Millis).await;
                if world.elapsed() > 14 * SECOND {
                    return;
                }
                let decision = world.ask(replica, ANN).await;
                if decision.passed() {
                    in_flight.set(in_flight.get() + 1);
                    most.set(most.get().max(in_flight.get()));
                    passed.set(passed.get() + 1);
                    world.sleep(HOLD).await;
                    in_flight.set(in_flight.get() - 1);
                    release(&world, replica + step, &decision).await;
                }
            }
        };
        let faults = async {
            for (second, condition) in [(4, Down), (8, HEALTHY), (10, Delay(15, 15)), (12, HEALTHY)]
            {
                world.at(second * SECOND).await;
                world.set(condition);
            }
        };
        tokio::join!(faults, join_all((0..10).map(client)));
        let ideal = 6 * 12 * SECOND / HOLD;
        assert!(
            most.get() <= 6 + replicas && passed.get() * 100 >= ideal * 85,
            "{replicas} {step}: {most:?}, {passed:?} of {ideal}"
        );
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn an_eventual_limit_never_holds_more_than_one_and_a_half_times_its_amount() {
    let mut fullest = 0;
    for (seed, replicas) in (0..).zip([2, 3, 10, 40]) {
        for fault in [
            Fault::Lasting(Delay(40, 40)),
            Fault::Lasting(Delay(100, 240)),
        ] {
            let (kind, spread) = (Kind::EventualSliding, Spread::AtRandom);
            let outcome = Scenario {
                kind,
                amount: 200,
                replicas,
                spread,
                keys: 1,
                load: 5.0,
                fault,
                seed,
            }
            .run()
            .await;
            assert!(
                outcome.fullest <= 300 + replicas && outcome.admits(90),
                "{outcome}"
            );
            fullest = fullest.max(outcome.fullest);
        }
    }
    assert!(
        fullest > 200,
        "the simulation is too gentle to test the bound"
    );
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_rush_in_an_outage_is_limited_and_leaves_no_lock_behind() {
    for amount in [1, 2, 10] {
        let world = World::new(3, &slots(amount), 0).await;
        let (next, in_flight, most) = (Cell::new(0), Cell::new(0), Cell::new(0));
        let turn = || next.replace(next.get() + 1);
        let request = async |user: &str| {
            let decision = world.ask(turn(), user).await;
            if decision.passed() {
                in_flight.set(in_flight.get() + 1);
                most.set(most.get().max(in_flight.get()));
                world.sleep(300).await;
                in_flight.set(in_flight.get() - 1);
                release(&world, turn(), &decision).await;
            }
            world.sleep(10).await;
            decision.passed()
        };
        for _ in 0..3 {
            assert!(request("user=bob").await);
        }
        world.set(Down);
        let end = world.elapsed() + 3 * SECOND;
        let client = async |_| {
            while world.elapsed() < end {
                request(ANN).await;
            }
        };
        join_all((0..40).map(client)).await;
        // Until its first request ends, nothing shows that the key has several at once.
        assert!(
            (amount..=2 * amount.next_multiple_of(3)).contains(&most.get()),
            "{most:?} of {amount}"
        );
        for number in 0..30 {
            assert!(request(ANN).await, "request {number} of {amount}");
        }
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_key_is_timed_by_its_own_requests_and_not_by_quicker_ones() {
    let world = World::new(3, &slots(1), 0).await;
    for (user, duration) in [(ANN, 300), ("user=bob", 2)] {
        for replica in 0..3 {
            let granted = world.ask(replica, user).await;
            assert!(!world.ask(replica, user).await.passed());
            world.sleep(duration).await;
            release(&world, replica + 1, &granted).await;
        }
    }
    world.set(Down);
    assert_eq!(world.passing(250, ANN).await, 3);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_sidecar_limits_slots_in_an_outage_before_any_lease_has_come_back() {
    let rules = slots(6);
    let world = World::with(&[&rules, &rules], 0, |setup| {
        setup.counters.is_sidecar = true
    })
    .await;
    world.set(Down);
    world.sleep(SECOND).await;
    assert_eq!(world.passing_on([0; 100], ANN).await, 3);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn calls_that_were_denied_in_a_freeze_hold_no_slot_afterwards() {
    let world = World::new(3, &slots(6), 0).await;
    release(&world, 0, &world.ask(0, ANN).await).await;
    world.sleep(SECOND).await;
    world.set(Frozen);
    let decisions = join_all((0..40).map(|_| world.ask(0, ANN))).await;
    let granted: Vec<_> = decisions.iter().filter(|each| each.passed()).collect();
    assert!((1..6).contains(&granted.len()), "{}", granted.len());
    world.sleep(200).await;
    for decision in granted {
        release(&world, 0, decision).await;
    }
    world.sleep(2 * SECOND).await;
    world.set(HEALTHY);
    world.sleep(2 * SECOND).await;
    assert_eq!(world.passing(9, ANN).await, 6);
}
