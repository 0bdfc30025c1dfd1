//! Redis that answers, but with damaged counters, no script, no memory or a clock that jumps.

use futures_util::future::join_all;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use weir::Outcome;

use crate::support::redis::RedisServer;
use crate::support::rig::*;
use crate::support::weir::{OK, Weir};
use crate::support::{eventually, per_hour, per_user};

const ALGORITHMS: [&str; 6] = [
    "unit: minute, requests_per_unit: 3",
    "algorithm: fixed_window, unit: minute, requests_per_unit: 3",
    "algorithm: token_bucket, unit: minute, requests_per_unit: 3",
    "algorithm: leaky_bucket, unit: minute, requests_per_unit: 3",
    "algorithm: concurrency, max_in_flight: 3",
    "window: 59s, requests_per_unit: 3, penalty: {after: 2, block: 1m}",
];

fn set(server: &RedisServer, key: &str, value: &[u8]) {
    redis::cmd("SET")
        .arg(key)
        .arg(value)
        .exec(&mut server.connection())
        .unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_damaged_counter_is_reset_and_its_batch_is_unharmed() {
    let redis = RedisServer::start().await;
    let weir = Weir::start(&per_hour(10), &["--redis", &redis.url()]).await;
    weir.ask("user=ann").await;
    let key = &redis.counters()[0];
    let whole: Vec<u8> = redis.run(&format!("GET {key}"));
    // The trailer ends in the level and six bytes of time.
    let half_a_hit = [
        &whole[..whole.len() - 14],
        &0.5f64.to_le_bytes(),
        &whole[whole.len() - 6..],
    ]
    .concat();
    let damages: [(&dyn Fn(), f64); 6] = [
        (
            &|| set(&redis, key, b"garbage that is long enough for a header"),
            1.0,
        ),
        (&|| set(&redis, key, &whole[..whole.len() - 1]), 2.0),
        (&|| set(&redis, key, b""), 3.0),
        (
            &|| {
                [format!("DEL {key}"), format!("LPUSH {key} x")]
                    .iter()
                    .for_each(|command| redis.exec(command))
            },
            4.0,
        ),
        (&|| set(&redis, key, &half_a_hit), 5.0),
        (&|| redis.exec(&format!("DEL {key}")), 5.0),
    ];
    for (bob_left, (damage, counted)) in (0..10).rev().zip(damages) {
        damage();
        let answer = weir.ask("user=ann user=bob").await;
        assert_eq!(
            (
                answer.overall_code,
                answer.statuses[0].limit_remaining,
                answer.statuses[1].limit_remaining
            ),
            (OK, 9, bob_left)
        );
        assert_eq!(weir.metric("weir_corrupt_counters_total").await, counted);
        assert!(redis.run::<i64>(&format!("PTTL {key}")) > 0);
    }
    weir.process.until_logged("corrupt counters").await;
    assert_eq!(weir.metric("weir_redis_errors_total").await, 0.0);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_changed_byte_fails_the_script_or_locks_a_key_out() {
    let rig = Rig::new(On::Redis, &per_hour(1)).await;
    for (seed, limit) in (0..).zip(ALGORITHMS) {
        rig.server().exec("FLUSHALL");
        rig.reload(&per_user(limit));
        for time in 0..4 {
            rig.at(seed * DAY + time).ask("user=ann").await;
        }
        let key = &rig.server().counters()[0];
        let whole: Vec<u8> = rig.server().run(&format!("GET {key}"));
        let random = &mut SmallRng::seed_from_u64(seed);
        for index in (0..whole.len()).cycle().take(300) {
            let mut value = whole.clone();
            value[index] = random.random();
            set(rig.server(), key, &value);
            // A fresh replica remembers no denial.
            let checks = rig.replica(&per_user(limit)).await;
            let decisions = join_all([
                checks.at(seed * DAY + 9).ask("user=ann"),
                checks.ask("user=ann"),
            ])
            .await;
            assert!(
                decisions.iter().all(|decision| matches!(
                    decision.outcome(),
                    Outcome::Allowed | Outcome::Denied
                )),
                "{limit}: {value:x?}"
            );
            assert!(
                checks
                    .at(seed * DAY + 4 * MINUTE)
                    .ask("user=ann")
                    .await
                    .passed(),
                "{limit}: {value:x?}"
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_damaged_stamp_does_not_open_a_full_window() {
    let rules = per_user("unit: minute, requests_per_unit: 2");
    let rig = Rig::new(On::Redis, &rules).await;
    rig.at(DAY).ask("user=ann").await;
    rig.at(DAY + SECOND).ask("user=ann").await;
    let key = &rig.server().counters()[0];
    let mut value: Vec<u8> = rig.server().run(&format!("GET {key}"));
    // The second entry's stamp, moved just past the latest hit, reads as 65 seconds old.
    let stamp = u16::from_le_bytes([value[6], value[7]]).wrapping_add(1);
    value[6..8].copy_from_slice(&stamp.to_le_bytes());
    set(rig.server(), key, &value);
    let fresh = rig.replica(&rules).await;
    assert_eq!(
        fresh
            .at(DAY + 2 * SECOND)
            .spend(2, "user=ann")
            .await
            .outcome(),
        Outcome::Denied
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_flushed_script_and_a_restart_are_invisible() {
    let mut rig = Rig::new(On::Redis, &per_hour(10)).await;
    rig.ask("user=ann").await;
    rig.server().exec("SCRIPT FLUSH");
    let after_flush = rig.ask("user=ann").await;
    assert_eq!(
        (after_flush.outcome(), after_flush.left(0)),
        (Outcome::Allowed, 8)
    );

    rig.server().exec("SAVE");
    rig.server.as_mut().unwrap().process.kill();
    rig.until_down().await;
    assert!(rig.ask("user=ann").await.passed());
    rig.server.as_mut().unwrap().restart();
    rig.until_up().await;
    eventually("all three hits are in Redis", async || {
        rig.spend(0, "user=ann").await.left(0) == 7
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn redis_out_of_memory_follows_the_policy() {
    let rig = Rig::new(On::Redis, &per_hour(3)).await;
    rig.until_up().await;
    rig.server().exec("CONFIG SET maxmemory 1");
    assert_eq!(rig.ask("user=ann").await.outcome(), Outcome::LocalAllowed);
    rig.until_down().await;
    assert!(rig.failure().unwrap().contains("OOM"));
    assert_eq!(rig.passing(5, "user=ann").await, 2);
    rig.server().exec("CONFIG SET maxmemory 0");
    eventually("Redis denies the key", async || {
        rig.ask("user=ann").await.outcome() == Outcome::Denied
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_clock_that_jumps_locks_nobody_out_for_more_than_a_window() {
    let rig = Rig::new(On::Redis, &per_hour(1)).await;
    for limit in ALGORITHMS {
        rig.reload(&per_user(limit));
        for time in 0..6 {
            rig.at(400 * DAY + time).ask("user=ann").await;
        }
        // The jump is in Redis's clock. A replica's own is monotonic, so this one starts afresh.
        let rig = rig.replica(&per_user(limit)).await;
        let wait = rig.at(DAY + SECOND).ask("user=ann").await.retry().unwrap();
        assert!(wait <= MINUTE, "{limit}: {wait}");
        assert!(
            rig.at(DAY + SECOND + wait).ask("user=ann").await.passed(),
            "{limit}"
        );
        assert!(rig.at(800 * DAY).ask("user=ann").await.passed(), "{limit}");
    }
}
