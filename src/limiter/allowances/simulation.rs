//! Many replicas and one store, with seeded traffic, delays and partitions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::limiter::backlog::Backlog;
use crate::model::{Algorithm, Clock, Role, Window};
use crate::store::MemoryStore;

const LIMIT: u32 = 1000;
const WINDOW: Millis = 5000;
const START: Millis = 1_000_000;
const LENGTH: Millis = 6 * WINDOW;
const SYNC: Millis = 100;

#[derive(Clone, Copy)]
struct World {
    replicas: usize,
    /// How many of them get traffic.
    busy: usize,
    calls_per_second: u64,
    longest_delay: Millis,
    has_partitions: bool,
    callers_can_wait: bool,
}

struct Replica {
    allowances: Allowances,
    backlog: Backlog,
    /// A link delivers in order.
    link_free_at: Millis,
    cut_until: Millis,
}

enum Message {
    ToStore(usize, Vec<Check>),
    ToReplica(usize, Vec<(Check, Reading)>),
}

/// The times at which calls were admitted. A replica that is cut off does not know it, which is the worst case.
fn simulate(world: World, seed: u64) -> Vec<Millis> {
    let random = &mut SmallRng::seed_from_u64(seed);
    let time = Arc::new(AtomicU64::new(START));
    let store = MemoryStore::new(10, Clock::Manual(time.clone()));
    let limit = Limit {
        eventual: true,
        ..Limit::new(
            Algorithm::SlidingWindow,
            LIMIT,
            Window::from_millis(WINDOW).unwrap(),
        )
    };
    let call = Check {
        key: CounterKey([1; 16]),
        limit,
        action: Action::Spend {
            cost: 1,
            always: false,
            lease: 0,
        },
        role: Role::Enforced,
    };
    let replica = |_| Replica {
        allowances: Allowances::new(1000),
        backlog: Backlog::default(),
        link_free_at: 0,
        cut_until: 0,
    };
    let mut replicas: Vec<_> = (0..world.replicas).map(replica).collect();
    let (mut network, mut admitted) = (BTreeMap::<Millis, Vec<Message>>::new(), Vec::new());

    for now in START..START + LENGTH {
        time.store(now, Relaxed);
        let arrived = network.remove(&now).unwrap_or_default();
        let mut outbox = Vec::new();
        for message in arrived {
            match message {
                Message::ToStore(from, checks) => {
                    let readings: Vec<_> = checks
                        .into_iter()
                        .map(|check| (check, store.decide(&[check])[0].unwrap()))
                        .collect();
                    admitted.extend(
                        readings
                            .iter()
                            .filter(|(check, reading)| *check == call && reading.fits())
                            .map(|_| now),
                    );
                    let arrival = now + random.random_range(1..=world.longest_delay);
                    network
                        .entry(arrival)
                        .or_default()
                        .push(Message::ToReplica(from, readings));
                }
                Message::ToReplica(to, readings) => {
                    readings.iter().for_each(|(check, reading)| {
                        replicas[to].allowances.learn(check, Some(reading), now)
                    });
                }
            }
        }
        for _ in 0..(world.calls_per_second + random.random_range(0..1000)) / 1000 {
            let index = random.random_range(0..world.busy);
            let Replica {
                allowances,
                backlog,
                ..
            } = &replicas[index];
            let missed_round_trip = (!world.callers_can_wait).then_some(world.longest_delay);
            let Some(grant) = allowances.spend(
                &call,
                Terms {
                    replicas: world.replicas as u32,
                    missed_round_trip,
                    now,
                },
            ) else {
                outbox.push((index, [backlog.take(call.key, now), vec![call]].concat()));
                continue;
            };
            if grant.reading.fits() {
                admitted.push(now);
                backlog.add(&call, now);
            }
            if grant.is_urgent {
                outbox.push((
                    index,
                    [
                        backlog.take(call.key, now),
                        vec![Check {
                            action: Action::Peek,
                            ..call
                        }],
                    ]
                    .concat(),
                ));
            }
        }
        for (index, replica) in replicas.iter_mut().enumerate() {
            if (now + index as u64 * 7).is_multiple_of(SYNC) {
                outbox.push((index, replica.backlog.take_all(now)));
                replica.allowances.evict_idle(now);
            }
            if world.has_partitions && random.random_ratio(1, 8000) {
                replica.cut_until = now + random.random_range(0..2 * WINDOW);
            }
        }
        for (from, checks) in outbox {
            let replica = &mut replicas[from];
            let arrival = now.max(replica.cut_until) + random.random_range(1..=world.longest_delay);
            replica.link_free_at = replica.link_free_at.max(arrival);
            network
                .entry(replica.link_free_at)
                .or_default()
                .push(Message::ToStore(from, checks));
        }
    }
    admitted
}

fn fullest_window(admitted: &[Millis]) -> usize {
    let trailing = |(index, now): (usize, &Millis)| {
        index + 1 - admitted.partition_point(|at| at + WINDOW <= *now)
    };
    admitted.iter().enumerate().map(trailing).max().unwrap_or(0)
}

#[test]
fn no_window_holds_more_than_one_and_a_half_limits() {
    let mut fullest = 0;
    for seed in 0..24 {
        let random = &mut SmallRng::seed_from_u64(seed);
        let replicas = [2, 3, 10, 40][seed as usize % 4];
        let world = World {
            replicas,
            busy: random.random_range(replicas / 2..=replicas),
            calls_per_second: [300, 1000, 5000][seed as usize % 3],
            longest_delay: random.random_range(1..400),
            has_partitions: true,
            callers_can_wait: random.random(),
        };
        fullest = fullest.max(fullest_window(&simulate(world, seed)));
        assert!(fullest <= LIMIT as usize * 3 / 2, "seed {seed}: {fullest}");
    }
    assert!(
        fullest > LIMIT as usize,
        "the simulation is too gentle to test the bound"
    );
}

#[test]
fn traffic_that_all_lands_on_one_replica_gets_the_whole_limit() {
    for callers_can_wait in [true, false] {
        let world = World {
            replicas: 5,
            busy: 1,
            calls_per_second: 1000,
            longest_delay: 20,
            has_partitions: false,
            callers_can_wait,
        };
        let admitted = simulate(world, 1);
        // Calls that are on their way to Redis can race the replica's own share, so it may be a little more.
        assert!((LIMIT..=LIMIT * 101 / 100).contains(&(fullest_window(&admitted) as u32)));
        assert!(
            admitted.len() as u64 >= u64::from(LIMIT) * LENGTH / WINDOW * 95 / 100,
            "{}",
            admitted.len()
        );
    }
}
