//! Every algorithm stays exact, and gives away little, under steady traffic through each fault.

use super::link::Condition::{Cut, Delay, Down, Frozen};
use super::traffic::{Fault, Kind, OUTAGE, Outcome, Scenario, Spread, WINDOW};

const FLEETS: [(usize, Spread); 4] = [
    (1, Spread::OnOne),
    (3, Spread::InTurn),
    (3, Spread::AtRandom),
    (3, Spread::OnOne),
];

fn first_seed() -> u64 {
    std::env::var("WEIR_SEED").map_or(0, |seed| seed.parse().unwrap())
}

/// Runs every kind of limit on each fleet, under, over and far over the limit, and lists what fails.
async fn assert_holds(
    fault: Fault,
    fleets: &[(usize, Spread)],
    holds: impl Fn(&Scenario, &Outcome) -> bool,
) {
    let mut failures = Vec::new();
    let mut seed = first_seed();
    for kind in Kind::ALL {
        for &(replicas, spread) in fleets {
            for (amount, load) in [(200, 0.8), (50, 2.0), (20, 15.0)] {
                seed += 1;
                let scenario = Scenario {
                    kind,
                    amount,
                    replicas,
                    spread,
                    keys: 1,
                    load,
                    fault,
                    seed,
                };
                let outcome = scenario.run().await;
                if !holds(&scenario, &outcome) {
                    failures.push(outcome.to_string());
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn is_exact_on_both_sides(scenario: &Scenario, outcome: &Outcome) -> bool {
    outcome.is_exact() && outcome.admits(least_admitted(scenario))
}

/// In per cent of what a limiter with no fault admits.
fn least_admitted(scenario: &Scenario) -> usize {
    match (scenario.load < 1.0, scenario.kind, scenario.spread) {
        // Nobody can space calls evenly from one replica that gets them at random.
        (true, Kind::Leaky, Spread::AtRandom) => 90,
        (true, ..) => 95,
        // A leaky bucket cannot make up for a turn that went unused.
        (false, Kind::Leaky, _) => 85,
        (false, ..) => 90,
    }
}

macro_rules! exact_through {
    ($($name:ident: $fault:expr,)+) => {$(
        #[tokio::test(start_paused = true)]
        #[ignore = "needs redis-server"]
        async fn $name() {
            assert_holds($fault, &FLEETS, is_exact_on_both_sides).await;
        }
    )+};
}

exact_through! {
    replies_that_all_come_too_late: Fault::Lasting(Delay(15, 15)),
    replies_that_take_0_to_20_ms: Fault::Lasting(Delay(0, 20)),
    an_outage: Fault::Lasting(Down),
    a_freeze: Fault::Lasting(Frozen),
    a_cut_network: Fault::Lasting(Cut),
    being_down_every_other_half_second: Fault::Flapping(Down),
    being_frozen_every_other_half_second: Fault::Flapping(Frozen),
    a_quick_restart_with_no_data: Fault::Crash(50),
    a_slow_restart_with_no_data: Fault::Crash(2500),
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn many_keys_whose_calls_come_at_uneven_times() {
    for (kind, load) in [(Kind::Fixed, 2.0), (Kind::Sliding, 0.8)] {
        let scenario = Scenario {
            kind,
            amount: 50,
            replicas: 3,
            spread: Spread::AtRandom,
            keys: 60,
            load,
            fault: Fault::Lasting(Down),
            seed: first_seed(),
        };
        let outcome = scenario.run().await;
        assert!(is_exact_on_both_sides(&scenario, &outcome), "{outcome}");
    }
}

/// The others cannot tell it from a replica that has died, so they use the whole limit.
#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_replica_that_is_cut_off_alone_adds_at_most_its_share() {
    let holds = |scenario: &Scenario, outcome: &Outcome| {
        let mut share = scenario.amount / scenario.replicas;
        match scenario.kind {
            // The excess builds up for as long as the partition lasts.
            Kind::Token | Kind::EventualToken => {
                share = scenario.amount * OUTAGE as usize / WINDOW as usize
            }
            // One replica may have been winning every turn.
            Kind::Leaky => share = scenario.amount,
            _ => {}
        }
        let most = scenario.amount * 105 / 100 + scenario.replicas + share;
        outcome.fullest <= most && outcome.admits(least_admitted(scenario))
    };
    assert_holds(Fault::Partition, &[(3, Spread::InTurn)], holds).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_replica_that_is_replaced_while_redis_is_slow() {
    assert_holds(
        Fault::Restart,
        &[(3, Spread::InTurn)],
        is_exact_on_both_sides,
    )
    .await;
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_dozen_replicas() {
    for fault in [
        Fault::Lasting(Delay(0, 20)),
        Fault::Flapping(Down),
        Fault::Crash(2500),
    ] {
        assert_holds(fault, &[(12, Spread::InTurn)], is_exact_on_both_sides).await;
    }
}
