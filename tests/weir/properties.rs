//! Seeded random timelines: both stores agree with a list of every hit.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use weir::Millis;

use crate::support::random::{pick, step};
use crate::support::rig::*;
use crate::support::{per_user, rules};

on_both_stores!(
    a_sliding_window_agrees_with_a_list_of_every_hit,
    a_retry_passes_at_the_stated_time_and_not_before
);

async fn a_sliding_window_agrees_with_a_list_of_every_hit(on: On) {
    let rig = Rig::new(on, &rules(&[])).await;
    for seed in 0..30 {
        let random = &mut SmallRng::seed_from_u64(seed);
        let (amount, window) = (
            pick(random, &[1, 5, 60, 128, 129, 500]),
            pick(random, &[640, 10_000, HOUR]),
        );
        rig.reload(&per_user(&format!(
            "window: {window}ms, requests_per_unit: {amount}, charge: admitted"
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
                    slack > 0 || decision.left(0) == amount - used(time, window) - cost,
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
            // The third has no cost of its own, so the call cannot be taken for a report.
            let call = [
                costing(hits, "k0=a"),
                costing(hits, "k1=a"),
                descriptor("other=a"),
            ];
            let Some(wait) = rig.at(time).decide(call.clone()).await.retry() else {
                continue;
            };
            let stated = wait.next_multiple_of(SECOND);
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
