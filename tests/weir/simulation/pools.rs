//! Floods beside quiet tenants, on two replicas, judged by what the callers saw.

use futures_util::future::join_all;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use weir::{Millis, Outcome, Role, Verdict};

use super::link::{Condition, HEALTHY};
use super::world::{World, call};
use crate::support::rig::{SECOND, Told, descriptor, ending};

const BEGINS: Millis = 2 * SECOND;
/// The quiet tenants are there first.
const FLOODS_BEGIN: Millis = 4 * SECOND;
const ENDS: Millis = 16 * SECOND;
/// How long a call keeps its slot, on average.
const HOLD: f64 = 200.0;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Rate,
    Slots,
}

impl Kind {
    fn capacity(self) -> usize {
        if self == Self::Rate { 500 } else { 100 }
    }

    /// How many calls a millisecond would just fill it.
    fn full_rate(self) -> f64 {
        self.capacity() as f64 / if self == Self::Rate { 1000.0 } else { HOLD }
    }

    fn rules(self) -> String {
        let terms = match self {
            Self::Rate => "unit: second, requests_per_unit",
            Self::Slots => "algorithm: concurrency, max_in_flight",
        };
        format!(
            "domain: api
pools: {{backend: {{{terms}: {}}}}}
descriptors:
  - {{key: tenant, rate_limit: {{pool: backend}}}}
  - {{key: heavy, rate_limit: {{pool: backend, weight: 3}}}}",
            self.capacity()
        )
    }
}

#[derive(Clone)]
struct Tenant {
    descriptor: String,
    /// Of the whole pool.
    load: f64,
    calls: std::ops::Range<Millis>,
}

fn tenants(name: &str, count: usize, load: f64, from: Millis) -> Vec<Tenant> {
    let tenant = |index| Tenant {
        descriptor: format!("{name}{index}"),
        load: load / count as f64,
        calls: from..ENDS,
    };
    (0..count).map(tenant).collect()
}

struct Answer {
    tenant: usize,
    at: Millis,
    /// How long it counts, if it would have passed outside shadow mode.
    counts_for: Option<Millis>,
    verdict: Option<Verdict>,
}

#[derive(Clone, Copy, Debug)]
struct Run {
    kind: Kind,
    is_sticky: bool,
    role: Role,
    /// From 8 s to 12 s.
    condition: Condition,
}

struct Seen(Kind, Vec<Answer>);

impl Run {
    fn new(kind: Kind, is_sticky: bool) -> Self {
        Self {
            kind,
            is_sticky,
            role: Role::Enforced,
            condition: HEALTHY,
        }
    }

    async fn of(self, tenants: &[Tenant]) -> Seen {
        let rules = self.kind.rules();
        let world = World::with(&[&rules, &rules], 7, |setup| setup.limiter.role = self.role).await;
        let random = &mut SmallRng::seed_from_u64(7);
        let mut calls = Vec::new();
        for at in BEGINS..ENDS {
            world.at(at).await;
            if at % (4 * SECOND) == 0 {
                world.set(if at == 8 * SECOND {
                    self.condition
                } else {
                    HEALTHY
                });
            }
            for (index, tenant) in tenants
                .iter()
                .enumerate()
                .filter(|(_, tenant)| tenant.calls.contains(&at))
            {
                let rate = tenant.load * self.kind.full_rate();
                for _ in 0..(rate + random.random::<f64>()) as usize {
                    let replica = if self.is_sticky {
                        index % 2
                    } else {
                        random.random_range(0..2)
                    };
                    let (limiter, asked) = (
                        world.replicas[replica].limiter.clone(),
                        descriptor(&tenant.descriptor),
                    );
                    let hold = random.random_range(HOLD / 2.0..HOLD * 1.5) as Millis;
                    calls.push(tokio::spawn(async move {
                        let decision = call(&limiter, vec![asked]).await;
                        assert!(decision.passed() || self.role == Role::Enforced);
                        if decision.lease.is_some() {
                            tokio::time::sleep(std::time::Duration::from_millis(hold)).await;
                            call(&limiter, vec![ending(&decision, "")]).await;
                        }
                        let counts_for = if self.kind == Kind::Rate {
                            SECOND
                        } else {
                            hold
                        };
                        Answer {
                            tenant: index,
                            at,
                            counts_for: (decision.outcome() < Outcome::Shadow)
                                .then_some(counts_for),
                            verdict: decision.refusal.map(|refusal| refusal.verdict),
                        }
                    }));
                }
            }
        }
        Seen(
            self.kind,
            join_all(calls)
                .await
                .into_iter()
                .map(Result::unwrap)
                .collect(),
        )
    }
}

impl Seen {
    /// The part of the pool that some tenants had in use, at each millisecond.
    fn use_by(&self, is_meant: impl Fn(usize) -> bool) -> Vec<f64> {
        let mut used = vec![0.0; (ENDS + SECOND) as usize];
        for answer in self.1.iter().filter(|answer| is_meant(answer.tenant)) {
            // Less the millisecond in which it is decided.
            for at in answer.at + 1..answer.at + answer.counts_for.unwrap_or(0) {
                used[at as usize] += 1.0;
            }
        }
        used.into_iter()
            .map(|used| used / self.0.capacity() as f64)
            .collect()
    }

    fn fullest(&self) -> f64 {
        self.use_by(|_| true).into_iter().fold(0.0, f64::max)
    }

    fn mean_use(&self, from: Millis, is_meant: impl Fn(usize) -> bool) -> f64 {
        let used = &self.use_by(is_meant)[from as usize..ENDS as usize];
        used.iter().sum::<f64>() / used.len() as f64
    }

    fn admitted(&self, from: Millis, is_meant: impl Fn(usize) -> bool) -> f64 {
        let theirs: Vec<_> = self
            .1
            .iter()
            .filter(|answer| answer.at >= from && is_meant(answer.tenant))
            .collect();
        theirs
            .iter()
            .filter(|answer| answer.counts_for.is_some())
            .count() as f64
            / theirs.len() as f64
    }
}

const QUIET: usize = 20;
/// One window after the floods began.
const SETTLED: Millis = FLOODS_BEGIN + SECOND;

/// The quiet tenants' admitted part from the floods' first moment and once settled, the pool's use, and its peak.
async fn beside_floods(run: Run, floods: usize, load: f64) -> [f64; 4] {
    let all = [
        tenants("tenant=quiet", QUIET, 0.2, BEGINS),
        tenants("tenant=flood", floods, load, FLOODS_BEGIN),
    ]
    .concat();
    let seen = run.of(&all).await;
    assert!(
        seen.1
            .iter()
            .any(|answer| answer.verdict == Some(Verdict::OverShare))
    );
    [
        seen.admitted(FLOODS_BEGIN, |tenant| tenant < QUIET),
        seen.admitted(SETTLED, |tenant| tenant < QUIET),
        seen.mean_use(SETTLED, |_| true),
        seen.fullest(),
    ]
}

async fn quiet_tenants_pass_and_the_pool_is_used(kind: Kind) {
    let mut misses = Vec::new();
    for (floods, load, is_sticky) in [
        (1, 3.0, false),
        (1, 10.0, true),
        (16, 3.0, true),
        (16, 10.0, false),
        (16, 10.0, true),
    ] {
        let figures @ [quiet, settled, used, fullest] =
            beside_floods(Run::new(kind, is_sticky), floods, load).await;
        misses.extend(
            (quiet < 0.99 || settled < 0.995 || used < 0.9 || fullest > 1.0)
                .then_some((floods, load, is_sticky, figures)),
        );
    }
    assert_eq!(misses, []);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn quiet_tenants_pass_beside_floods_on_a_rate() {
    quiet_tenants_pass_and_the_pool_is_used(Kind::Rate).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn quiet_tenants_find_slots_beside_floods() {
    quiet_tenants_pass_and_the_pool_is_used(Kind::Slots).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn floods_share_by_weight_and_lent_capacity_comes_back() {
    for (kind, is_sticky, load) in [
        (Kind::Rate, false, 1.5),
        (Kind::Rate, true, 5.0),
        (Kind::Slots, true, 1.5),
        (Kind::Slots, false, 5.0),
    ] {
        let arrives = 8 * SECOND;
        let all = [
            tenants("tenant=", 1, load, BEGINS),
            tenants("heavy=", 1, load, arrives),
        ]
        .concat();
        let seen = Run::new(kind, is_sticky).of(&all).await;
        let (lone, late) = (
            seen.use_by(|tenant| tenant == 0),
            seen.use_by(|tenant| tenant == 1),
        );
        let alone = lone[FLOODS_BEGIN as usize..arrives as usize]
            .iter()
            .sum::<f64>()
            / (arrives - FLOODS_BEGIN) as f64;
        // The other replica may take an exchange to hear of the newcomer.
        let returned = lone[(arrives + SECOND + 200) as usize];
        let [light, heavy] =
            [0, 1].map(|own| seen.mean_use(arrives + 2 * SECOND, |tenant| tenant == own));
        let figures = format!(
            "{kind:?} {is_sticky}: {alone:.3} alone, then {returned:.3} and {:.3}, and {heavy:.3} to {light:.3}",
            late[(arrives + 2 * SECOND) as usize]
        );
        assert!(
            alone >= 0.9 && returned <= 0.3 && seen.fullest() <= 1.0,
            "{figures}"
        );
        assert!(
            (2.7..=3.3).contains(&(heavy / light)) && heavy + light >= 0.9,
            "{figures}"
        );
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn shares_hold_through_an_outage_and_show_in_shadow_mode() {
    let mut misses = Vec::new();
    for kind in [Kind::Rate, Kind::Slots] {
        let healthy = Run::new(kind, false);
        for run in [
            Run {
                condition: Condition::Down,
                ..healthy
            },
            Run {
                condition: Condition::Delay(15, 15),
                ..healthy
            },
            Run {
                role: Role::Shadow,
                ..healthy
            },
        ] {
            let figures @ [quiet, _, used, fullest] = beside_floods(run, 4, 3.0).await;
            misses.extend(
                (quiet < 0.95 || used < 0.75 || fullest > 1.05 + 0.02)
                    .then(|| format!("{run:?}: {figures:?}")),
            );
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}
