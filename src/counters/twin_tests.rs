//! Seeded random timelines, on which the Lua must agree with the Rust.

#[path = "../../tests/weir/support/random.rs"]
mod random;

use std::num::NonZeroU8;
use std::sync::atomic::Ordering::SeqCst;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use self::random::{pick, step};
use super::counter_table::CounterTable;
use super::redis::{CheckGroup, Shown, Snapshot};
use super::scratch_redis::{START, ScratchRedis};
use super::table::{Budget, Evict};
use crate::algorithm::Counter;
use crate::model::{
    Action, Algorithm, Calendar, Charging, Check, CounterKey, Limit, Millis, Penalty, Reading,
    Role, Unit, Unmarked, Window,
};

fn any_limit(random: &mut SmallRng, window: Window) -> Limit {
    let amount = pick(random, &[0, 1, 3, 10, 128, 129, 1000]);
    let algorithm = match random.random_range(0..6) {
        0 => Algorithm::FixedWindow,
        1 => Algorithm::TokenBucket {
            burst: amount as u32 * random.random_range(1..4),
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
    let mut limit = Limit {
        penalty: random.random_bool(0.3).then_some(penalty),
        ..Limit::new(algorithm, amount, window)
    };
    if algorithm == Algorithm::FixedWindow {
        limit.amount = pick(random, &[amount, amount, algorithm.max_amount()]);
        let calendar = Calendar {
            time_zone: pick(random, &["Europe/Berlin", "America/Santiago", ""])
                .parse()
                .ok(),
            reset_day: NonZeroU8::new(pick(random, &[0, 3, 31])),
        };
        if calendar.misfit(window).is_none() {
            limit.calendar = calendar;
        }
    }
    limit
}

fn any_action(random: &mut SmallRng, limit: &Limit, now: Millis, always: bool) -> Action {
    let window = limit.window.millis();
    let lease = random.random_range(0..12);
    let at = now + 1 - random.random_range(0..=window) / pick(random, &[1, 50]);
    let mut cost = pick(random, &[1, 1, 1, 1, 2, 7, 100]);
    if random.random_bool(0.01) {
        cost = pick(random, &[limit.max_cost(), limit.max_cost() / 3]);
    }
    let weight = pick(random, &[1, 1, 2]);
    let kind = Unmarked {
        weight,
        may_be_report: random.random_bool(0.7),
    };
    match (
        random.random_range(0..200),
        limit.algorithm == Algorithm::Concurrency,
    ) {
        (0, _) => Action::Reset,
        (room @ 1..10, _) => Action::Peek {
            room: room as u64 % 2,
        },
        (10..70, true) => Action::Release { lease },
        (70..90, true) => Action::Occupy { lease },
        (_, true) => Action::Spend {
            cost: 1,
            charging: Charging::IfAdmitted,
            lease,
        },
        (room @ (10 | 68..75), _) => Action::Watch {
            room: room as u64 % 2,
        },
        (75..80, _) => Action::Admit {
            cost: pick(random, &[0, cost]),
            calls: pick(random, &[0, 1, 3]),
            kind,
        },
        (11..25, _) => Action::Refund {
            cost,
            at: pick(random, &[None, Some(at)]),
        },
        (25..50, _) => Action::Record { cost, at },
        (50..55, _) => Action::Report { cost, at, weight },
        (55..65, _) => Action::Restore {
            cost,
            at,
            since: at - random.random_range(1..=window),
        },
        (65..68, _) => Action::Penalize {
            strikes: pick(random, &[0, 1, 3]),
            blocked_until: pick(random, &[0, 0, at + window]),
        },
        _ => Action::Spend {
            cost,
            charging: if always {
                Charging::Always
            } else {
                pick(random, &[Charging::IfAdmitted, Charging::Unmarked(kind)])
            },
            lease: 0,
        },
    }
}

/// What is left of a counter that is rebuilt from the snapshot.
fn remaining_in(snapshot: &Snapshot, limit: &Limit, now: Millis) -> u64 {
    let mut counter = Counter::new(limit.algorithm);
    for hit in &snapshot.hits {
        let action = match limit.algorithm {
            Algorithm::Concurrency => Action::Spend {
                cost: 1,
                charging: Charging::Always,
                lease: hit.lease,
            },
            _ => Action::Record {
                cost: hit.cost,
                at: hit.at,
            },
        };
        let check = Check::upkeep(CounterKey([0; 16]), *limit, action);
        let mut reading = counter.assess(&check, hit.at);
        counter.settle(&check, &mut reading, true);
    }
    let block = Action::Penalize {
        strikes: 0,
        blocked_until: snapshot.blocked_until,
    };
    counter.apply(limit, block, now);
    let mut reading = Reading {
        at: now,
        ..Reading::default()
    };
    counter.read_remaining(limit, &mut reading);
    reading.remaining
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_lua_agrees_with_the_rust() {
    let ScratchRedis {
        client: lua,
        time,
        clock,
        server: _server,
        ..
    } = ScratchRedis::start().await;

    let mut windows = [
        Unit::Minute,
        Unit::Hour,
        Unit::Week,
        Unit::Month,
        Unit::Year,
    ]
    .map(Window::from)
    .to_vec();
    windows.extend(Window::from_millis(700));
    let mut snapshots = 0;
    for seed in 0..120 {
        let rust = CounterTable::new(
            Budget {
                keys: 100,
                bytes: 1 << 20,
            },
            Evict::Nothing,
            clock.clone(),
        );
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
        let pace = pick(random, &[window.millis(), 40]);
        let mut now = START;
        for round in 0..200 {
            now += step(random, pace);
            time.store(now, SeqCst);
            if random.random_bool(0.02) && counters[0].1.algorithm == Algorithm::SlidingWindow {
                counters[0].1.amount = pick(random, &[2, 100, 500]);
            }
            let mut batch = Vec::new();
            for _ in 0..random.random_range(1..4) {
                let mut call = Vec::new();
                for &(key, limit, always) in &counters[..random.random_range(1..=3)] {
                    let role = pick(
                        random,
                        &[Role::Enforced, Role::Enforced, Role::Quota, Role::Shadow],
                    );
                    let action = any_action(random, &limit, now, always);
                    call.push(Check {
                        key,
                        limit,
                        role,
                        action,
                    });
                }
                batch.push(lua.send(CheckGroup::new(call.into())));
            }
            for mut sent in batch {
                let (by_lua, by_rust) = (sent.replies().await.unwrap(), rust.decide(sent.checks()));
                for ((check, reply), reading) in sent.checks().iter().zip(by_lua).zip(by_rust) {
                    // Redis expires nothing under this clock, so it sees fewer counters as new.
                    let expected = Reading {
                        created: reply.reading.created,
                        ..reading.unwrap()
                    };
                    assert_eq!(
                        reply.reading, expected,
                        "seed {seed}, round {round}: {check:#?}"
                    );
                    if let Shown::Counter(snapshot) = reply.shown {
                        let rebuilt = remaining_in(&snapshot, &check.limit, now);
                        let is_close = rebuilt.abs_diff(expected.remaining)
                            <= u64::from(check.limit.is_bucket());
                        snapshots += usize::from(is_close);
                        assert!(
                            is_close || rebuilt * 64 >= check.limit.capacity() * 63,
                            "seed {seed}, round {round}: {check:?} {expected:?} {snapshot:?}"
                        );
                    }
                }
            }
        }
    }
    assert!(snapshots > 10_000, "{snapshots}");
}
