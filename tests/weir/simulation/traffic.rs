//! Steady traffic through a fault, judged on both sides.

use std::fmt;

use futures_util::future::join_all;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use weir::Millis;

use super::link::{Condition, HEALTHY};
use super::world::{World, call};
use crate::support::per_user;
use crate::support::rig::{On, Rig, SECOND, Told, descriptor};

pub const WINDOW: Millis = 4 * SECOND;
/// In mid-window, when the counter is full.
pub const FAULT_BEGINS: Millis = 10 * SECOND + 300;
pub const OUTAGE: Millis = 6 * SECOND;
const FAULT_ENDS: Millis = FAULT_BEGINS + OUTAGE;
const END: Millis = 25 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Sliding,
    Fixed,
    Token,
    Leaky,
    EventualSliding,
    EventualFixed,
    EventualToken,
}

impl Kind {
    pub const ALL: [Self; 7] = [
        Self::Sliding,
        Self::Fixed,
        Self::Token,
        Self::Leaky,
        Self::EventualSliding,
        Self::EventualFixed,
        Self::EventualToken,
    ];
    /// Those whose whole limit can be spent at once.
    pub const BURSTING: [Self; 6] = [
        Self::Sliding,
        Self::Fixed,
        Self::Token,
        Self::EventualSliding,
        Self::EventualFixed,
        Self::EventualToken,
    ];

    pub fn rules(self, amount: usize, window: Millis) -> String {
        let algorithm = match self {
            Self::Sliding | Self::EventualSliding => "sliding_window",
            Self::Fixed | Self::EventualFixed => "fixed_window",
            Self::Token | Self::EventualToken => "token_bucket",
            Self::Leaky => "leaky_bucket",
        };
        let is_eventual = matches!(
            self,
            Self::EventualSliding | Self::EventualFixed | Self::EventualToken
        );
        let consistency = if is_eventual { "eventual" } else { "strict" };
        per_user(&format!(
            "algorithm: {algorithm}, window: {window}ms, requests_per_unit: {amount}, consistency: {consistency}"
        ))
    }

    /// The most that the limit was ever taken up by calls admitted at these times.
    fn fullest(self, admitted: &[Millis], amount: usize) -> usize {
        let mut level = 0.0f64;
        let mut fullest = 0;
        for (index, &at) in admitted.iter().enumerate() {
            let since =
                |start: Millis| index + 1 - admitted.partition_point(|earlier| *earlier < start);
            fullest = fullest.max(match self {
                Self::Sliding | Self::EventualSliding | Self::Leaky => {
                    since((at + 1).saturating_sub(WINDOW))
                }
                Self::Fixed | Self::EventualFixed => since(at - at % WINDOW),
                Self::Token | Self::EventualToken => {
                    let gap = at - admitted[index.saturating_sub(1)];
                    level = (level - (gap as usize * amount) as f64 / WINDOW as f64).max(0.0) + 1.0;
                    level as usize
                }
            });
        }
        fullest
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Lasting(Condition),
    /// For every other half second.
    Flapping(Condition),
    /// Redis is down for this long, and comes back empty.
    Crash(Millis),
    /// Only the first replica's link is cut.
    Partition,
    /// The first replica is replaced by a new one, while Redis is slow.
    Restart,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spread {
    InTurn,
    AtRandom,
    OnOne,
}

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub kind: Kind,
    pub amount: usize,
    pub replicas: usize,
    pub spread: Spread,
    /// Each call picks one at random, so with many, one key's calls come at uneven times.
    pub keys: usize,
    /// Of the limit's rate.
    pub load: f64,
    pub fault: Fault,
    pub seed: u64,
}

struct Call {
    key: usize,
    sent: Millis,
    answered: Millis,
    passed: bool,
    /// It passes a limiter whose store never fails.
    is_due: bool,
}

/// The counts are from the window in which the fault begins until the end.
pub struct Outcome {
    scenario: Scenario,
    pub fullest: usize,
    pub admitted: usize,
    /// By a limiter whose store never fails.
    pub ideal: usize,
}

impl Outcome {
    /// At most 5 % over, and one call for each replica.
    pub fn is_exact(&self) -> bool {
        self.fullest <= self.scenario.amount * 105 / 100 + self.scenario.replicas
    }

    pub fn admits(&self, percent: usize) -> bool {
        self.ideal > 0 && self.admitted * 100 >= self.ideal * percent
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            scenario,
            fullest,
            admitted,
            ideal,
        } = self;
        write!(
            f,
            "fullest {fullest}, admitted {admitted} of {ideal}: {scenario:?}"
        )
    }
}

impl Scenario {
    pub async fn run(self) -> Outcome {
        let rules = self.kind.rules(self.amount, WINDOW);
        let mut world = World::new(self.replicas, &rules, self.seed).await;
        let ideal = Rig::with(On::Memory, &rules, |setup| {
            setup.counters.clock = world.clock(0)
        })
        .await;
        let random = &mut SmallRng::seed_from_u64(self.seed);
        let mut changes = self.changes().into_iter().peekable();

        let (start, gap) = (
            world.elapsed(),
            WINDOW as f64 / (self.amount * self.keys) as f64 / self.load,
        );
        let mut calls = Vec::new();
        for number in 0.. {
            let at = start + (f64::from(number) * gap) as Millis;
            if at >= END {
                break;
            }
            while let Some((time, is_faulty)) = changes.next_if(|(time, _)| *time <= at) {
                world.at(time).await;
                self.change(&mut world, &rules, is_faulty).await;
            }
            world.at(at).await;
            let replica = match self.spread {
                Spread::InTurn => number as usize % self.replicas,
                Spread::AtRandom => random.random_range(0..self.replicas),
                Spread::OnOne => 0,
            };
            let limiter = world.replicas[replica].limiter.clone();
            let key = random.random_range(0..self.keys);
            let user = format!("user={key}");
            let is_due = ideal.ask(&user).await.passed();
            calls.push(tokio::spawn(async move {
                let sent = tokio::time::Instant::now();
                let passed = call(&limiter, vec![descriptor(&user)]).await.passed();
                Call {
                    key,
                    sent: at,
                    answered: at + sent.elapsed().as_millis() as Millis,
                    passed,
                    is_due,
                }
            }));
        }
        let calls: Vec<_> = join_all(calls)
            .await
            .into_iter()
            .map(Result::unwrap)
            .collect();
        self.judge(&calls)
    }

    /// When the fault is switched on, and off.
    fn changes(&self) -> Vec<(Millis, bool)> {
        match self.fault {
            Fault::Flapping(_) => (0..12)
                .map(|half| (FAULT_BEGINS + half * 500, half % 2 == 0))
                .collect(),
            Fault::Crash(length) => vec![(FAULT_BEGINS, true), (FAULT_BEGINS + length, false)],
            Fault::Lasting(_) | Fault::Partition | Fault::Restart => {
                vec![(FAULT_BEGINS, true), (FAULT_ENDS, false)]
            }
        }
    }

    async fn change(&self, world: &mut World, rules: &str, is_faulty: bool) {
        match self.fault {
            _ if !is_faulty => world.set(HEALTHY),
            Fault::Lasting(condition) | Fault::Flapping(condition) => world.set(condition),
            Fault::Crash(_) => world.crash().await,
            Fault::Partition => world.set_link(0, Condition::Cut),
            Fault::Restart => {
                world.replicas[0].stop_upkeep();
                world.replicas[0].limiter.leave().await;
                world.replicas[0] = world.start_replica(0, rules, |_| {}).await;
                world.set(Condition::Delay(15, 15));
            }
        }
    }

    fn judge(self, calls: &[Call]) -> Outcome {
        let first_window = FAULT_BEGINS - FAULT_BEGINS % WINDOW;
        let judged = || calls.iter().filter(|call| call.sent >= first_window);
        let fullest = (0..self.keys).map(|key| self.fullest_of(key, calls));
        Outcome {
            scenario: self,
            fullest: fullest.max().unwrap(),
            admitted: judged().filter(|call| call.passed).count(),
            ideal: judged().filter(|call| call.is_due).count(),
        }
    }

    fn fullest_of(self, key: usize, calls: &[Call]) -> usize {
        let passed = || calls.iter().filter(|call| call.key == key && call.passed);
        let sent: Vec<_> = passed().map(|call| call.sent).collect();
        let mut answered: Vec<_> = passed().map(|call| call.answered).collect();
        answered.sort_unstable();
        // A call counts at some moment between the two, so delay alone must not look like an excess.
        let fullest = [sent, answered].map(|times| self.kind.fullest(&times, self.amount));
        fullest[0].min(fullest[1])
    }
}
