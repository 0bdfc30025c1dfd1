//! Seeded random timelines: the Lua agrees with the Rust, and both with a list of every hit.

use std::time::Instant;

use futures_util::future::join_all;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use weir::model::{
    Action, Algorithm, Check, CounterKey, Limit, MAX_COST, Millis, Penalty, Role, Unit, Window,
    whole_seconds,
};

use crate::support::rig::*;
use crate::support::{per_user, rules};

on_both_stores!(
    a_sliding_window_agrees_with_a_list_of_every_hit,
    a_retry_passes_at_the_stated_time_and_not_before
);

fn pick<T: Copy>(random: &mut SmallRng, choices: &[T]) -> T {
    *choices.choose(random).unwrap()
}

/// Mostly small steps, with some of about a window.
fn step(random: &mut SmallRng, window: Millis) -> Millis {
    match random.random_range(0..100) {
        0..30 => 0,
        30..60 => random.random_range(1..4),
        60..97 => random.random_range(0..=window / 20),
        _ => pick(random, &[window - 1, window, window / 2]),
    }
}

fn any_limit(random: &mut SmallRng, window: Window) -> Limit {
    let amount = pick(random, &[0, 1, 3, 10, 128, 129, 1000]);
    let algorithm = match random.random_range(0..6) {
        0 => Algorithm::FixedWindow,
        1 => Algorithm::TokenBucket {
            burst: amount * random.random_range(1..4),
        },
        2 => Algorithm::LeakyBucket {
            max_delay: pick(random, &[0, 500]),
        },
        3 => return Limit::new(Algorithm::Concurrency, amount, window),
        _ => Algorithm::SlidingWindow,
    };
    let penalty = Penalty {
        after: pick(random, &[1, 4, 200]),
        block: window.millis() / 3,
    };
    Limit {
        penalty: random.random_bool(0.3).then_some(penalty),
        ..Limit::new(algorithm, amount, window)
    }
}

fn any_action(random: &mut SmallRng, limit: &Limit, now: Millis, always: bool) -> Action {
    let (lease, age) = (
        random.random_range(0..12),
        random.random_range(0..=limit.window.millis()) / pick(random, &[1, 50]),
    );
    let cost = if random.random_bool(0.01) {
        MAX_COST
    } else {
        pick(random, &[1, 1, 1, 1, 2, 7, 100])
    };
    match (
        random.random_range(0..200),
        limit.algorithm == Algorithm::Concurrency,
    ) {
        (0, _) => Action::Reset,
        (1..10, _) => Action::Peek,
        (10..70, true) => Action::Release { lease },
        (_, true) => Action::Spend {
            cost: 1,
            always: false,
            lease,
        },
        (10, _) => Action::Watch,
        (11..25, _) => Action::Refund {
            cost,
            at: pick(random, &[None, Some(now - age)]),
        },
        (25..40, _) => Action::Record { cost, age },
        _ => Action::Spend {
            cost,
            always,
            lease: 0,
        },
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_lua_agrees_with_the_rust() {
    let (lua, rust) = (
        Rig::new(On::Redis, &rules(&[])).await,
        Rig::new(On::Memory, &rules(&[])).await,
    );
    let windows = [
        Window::from_millis(700).unwrap(),
        Unit::Minute.into(),
        Unit::Hour.into(),
        Unit::Week.into(),
        Unit::Month.into(),
        Unit::Year.into(),
    ];
    for seed in 0..120 {
        let random = &mut SmallRng::seed_from_u64(seed);
        let window = pick(random, &windows);
        let mut counters = [(); 3].map(|()| {
            (
                CounterKey(random.random()),
                any_limit(random, window),
                random.random_bool(0.2),
            )
        });
        // Some timelines are dense, so that logs grow past 128 entries.
        let (pace, mut time) = (pick(random, &[window.millis(), 40]), 0);
        for round in 0..200 {
            time += step(random, pace);
            if random.random_bool(0.02) && counters[0].1.algorithm == Algorithm::SlidingWindow {
                counters[0].1.amount = pick(random, &[2, 100, 500]);
            }
            let call = |random: &mut SmallRng| {
                let size = random.random_range(1..=3);
                let check = |&(key, limit, always): &(CounterKey, Limit, bool)| {
                    let role = pick(
                        random,
                        &[Role::Enforced, Role::Enforced, Role::Quota, Role::Shadow],
                    );
                    Check {
                        key,
                        limit,
                        role,
                        action: any_action(random, &limit, START + time, always),
                    }
                };
                counters[..size].iter().map(check).collect::<Vec<_>>()
            };
            let batch: Vec<_> = (0..random.random_range(1..4))
                .map(|_| call(random))
                .collect();
            let store = &lua.at(time).home().store;
            let wait = weir::store::redis::Wait::until(Instant::now() + PATIENT);
            let mut by_lua = join_all(batch.iter().map(|call| store.decide(call, &wait))).await;
            let mut by_rust: Vec<_> = batch
                .iter()
                .map(|call| rust.at(time).limiter.shared.memory.decide(call))
                .collect();
            for answer in by_lua.iter_mut().chain(&mut by_rust).flatten() {
                // Redis expires nothing under this clock, so it sees fewer counters as new.
                answer.as_mut().unwrap().created = false;
            }
            assert_eq!(by_lua, by_rust, "seed {seed}, round {round}: {batch:#?}");
        }
    }
}

async fn a_sliding_window_agrees_with_a_list_of_every_hit(on: On) {
    let rig = Rig::new(on, &rules(&[])).await;
    for seed in 0..30 {
        let random = &mut SmallRng::seed_from_u64(seed);
        let (amount, window) = (
            pick(random, &[1, 5, 60, 128, 129, 500]),
            pick(random, &[640, 10_000, HOUR]),
        );
        rig.reload(&per_user(&format!(
            "window: {window}ms, requests_per_unit: {amount}"
        )));
        let (mut hits, mut time) = (Vec::<(Millis, u64)>::new(), 0);
        for _ in 0..400 {
            time += step(random, window);
            let cost = random.random_range(1..=amount / 15 + 1);
            let used = |at: Millis, span| {
                hits.iter()
                    .filter(|(hit, _)| hit + span > at)
                    .map(|(_, cost)| cost)
                    .sum::<u64>()
            };
            let fits = |at, span| used(at, span) + cost <= amount;
            let decision = rig.at(time).spend(cost, &format!("user={seed}")).await;
            // Above 128, a place may free up to a 64th of the window late.
            let slack = if amount > 128 { window / 64 } else { 0 };
            match decision.retry() {
                None => assert!(fits(time, window), "seed {seed}: over the limit"),
                Some(wait) => {
                    assert!(
                        fits(time + wait, window) && !fits(time + wait - 1, window + slack),
                        "seed {seed}"
                    )
                }
            }
            if decision.passed() {
                assert!(
                    slack > 0 || u64::from(decision.left(0)) == amount - used(time, window) - cost,
                    "seed {seed}"
                );
                hits.push((time, cost));
            }
        }
    }
}

async fn a_retry_passes_at_the_stated_time_and_not_before(on: On) {
    let limits = [
        "window: 20s, requests_per_unit: 7",
        "window: 20s, requests_per_unit: 300, cost: 40",
        "algorithm: fixed_window, window: 20s, requests_per_unit: 7",
        "algorithm: token_bucket, window: 20s, requests_per_unit: 3, burst: 7",
        "algorithm: leaky_bucket, window: 20s, requests_per_unit: 7",
        "algorithm: concurrency, max_in_flight: 4, lease: 20s",
        "window: 20s, requests_per_unit: 7, penalty: {after: 1, block: 33s}",
    ];
    let rig = Rig::new(on, &rules(&[])).await;
    for (seed, pair) in (0..).zip(
        limits
            .iter()
            .flat_map(|first| limits[..6].iter().map(move |second| [first, second])),
    ) {
        let random = &mut SmallRng::seed_from_u64(seed);
        let descriptors =
            [0, 1].map(|index| format!("key: k{index}, rate_limit: {{{}}}", pair[index]));
        rig.reload(&rules(&[&descriptors[0], &descriptors[1]]));
        let (mut time, mut retries) = (seed * DAY, 0);
        while retries < 15 {
            time += step(random, 20 * SECOND);
            let hits = random.random_range(1..=3);
            let call = [costing(hits, "k0=a"), costing(hits, "k1=a")];
            let Some(wait) = rig.at(time).decide(call.clone()).await.retry() else {
                continue;
            };
            let stated = whole_seconds(wait) * SECOND;
            // One more denial would start a new block, unless the first is still on.
            if !pair[0].contains("penalty") {
                assert!(
                    !rig.at(time + stated - SECOND)
                        .decide(call.clone())
                        .await
                        .passed(),
                    "{pair:?}: passed early"
                );
                assert!(
                    !rig.at(time + wait - 1).decide(call.clone()).await.passed(),
                    "{pair:?}: passed early"
                );
            }
            time += pick(random, &[wait, stated]);
            assert!(
                rig.at(time).decide(call).await.passed(),
                "{pair:?}: denied at the stated time"
            );
            retries += 1;
        }
    }
}
