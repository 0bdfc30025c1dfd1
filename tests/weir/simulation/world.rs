//! Replicas as they are shipped, with Envoy's default deadline, and one Redis.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::SmallRng;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use weir::{Clock, Decision, Descriptor, Limiter, Millis, Request};

use super::link::{Condition, HEALTHY, Link};
use crate::support::redis::RedisServer;
use crate::support::rig::{Rig, SECOND, START, Setup, Told, descriptor};

pub const DEADLINE: Duration = Duration::from_millis(20);

pub struct World {
    pub redis: RedisServer,
    pub replicas: Vec<Rig>,
    links: Vec<Link>,
    started: Instant,
}

/// Promise 4 is checked at every call.
pub async fn call(limiter: &Limiter, descriptors: Vec<Descriptor>) -> Decision {
    let received = Instant::now();
    let request = Request {
        received: received.into_std(),
        timeout: Some(DEADLINE),
        ..Request::new("api", descriptors)
    };
    let decision = limiter.decide(&request).await;
    // The rest is for the trips to Envoy and back. A timer may fire a millisecond late.
    assert!(
        received.elapsed() <= DEADLINE * 3 / 5 + Duration::from_millis(1),
        "{:?}",
        received.elapsed()
    );
    decision
}

impl World {
    /// Returns 2 s after `START`, when the replicas have counted each other.
    pub async fn new(replicas: usize, rules: &str, seed: u64) -> Self {
        Self::with(&vec![rules; replicas], seed, |_| {}).await
    }

    /// One replica for each set of rules.
    pub async fn with(rules: &[&str], seed: u64, adjust: impl Fn(&mut Setup)) -> Self {
        let redis = RedisServer::start().await;
        let mut world = Self {
            redis,
            replicas: Vec::new(),
            links: Vec::new(),
            started: Instant::now(),
        };
        let random = Arc::new(Mutex::new(SmallRng::seed_from_u64(seed)));
        for (index, rules) in rules.iter().enumerate() {
            world.links.push(Link {
                condition: watch::Sender::new(HEALTHY),
                clock: world.clock(0),
                random: random.clone(),
            });
            // Apart, so that their timers do not fire in step.
            world.sleep(37).await;
            let replica = world.start_replica(index, rules, &adjust).await;
            world.replicas.push(replica);
        }
        world.at(2 * SECOND).await;
        world
    }

    pub async fn start_replica(
        &self,
        index: usize,
        rules: &str,
        adjust: impl Fn(&mut Setup),
    ) -> Rig {
        let set_up = |setup: &mut Setup| {
            setup.counters.clock = self.clock(0);
            setup.set_store_timeout(Duration::from_millis(250));
            setup.redis[0].network = Arc::new(self.links[index].clone());
            adjust(setup);
        };
        Rig::on_urls(&[self.redis.url()], rules, set_up).await
    }

    pub fn clock(&self, ahead: Millis) -> Clock {
        let started = self.started;
        Clock::Injected(Arc::new(move || {
            START + ahead + started.elapsed().as_millis() as Millis
        }))
    }

    pub fn elapsed(&self) -> Millis {
        self.started.elapsed().as_millis() as Millis
    }

    pub async fn at(&self, elapsed: Millis) {
        if elapsed > self.elapsed() {
            sleep_until(self.started + Duration::from_millis(elapsed)).await;
        }
    }

    pub async fn sleep(&self, span: Millis) {
        self.at(self.elapsed() + span).await;
    }

    pub fn set(&self, condition: Condition) {
        for replica in 0..self.links.len() {
            self.set_link(replica, condition);
        }
    }

    pub fn set_link(&self, replica: usize, condition: Condition) {
        self.links[replica].condition.send_replace(condition);
    }

    /// It comes back with no data, and the links are left down.
    pub async fn crash(&mut self) {
        self.set(Condition::Down);
        self.sleep(1).await;
        self.redis.restart();
    }

    /// Replicas are numbered round and round.
    pub async fn decide(&self, replica: usize, descriptors: Vec<Descriptor>) -> Decision {
        call(
            &self.replicas[replica % self.replicas.len()].limiter,
            descriptors,
        )
        .await
    }

    pub async fn ask(&self, replica: usize, descriptors: &str) -> Decision {
        self.decide(replica, descriptors.split(' ').map(descriptor).collect())
            .await
    }

    /// How many of `calls` pass, one each millisecond, taking the replicas in turn.
    pub async fn passing(&self, calls: usize, descriptors: &str) -> usize {
        self.passing_on(0..calls, descriptors).await
    }

    pub async fn passing_on(
        &self,
        replicas: impl IntoIterator<Item = usize>,
        descriptors: &str,
    ) -> usize {
        let mut passed = 0;
        for replica in replicas {
            passed += usize::from(self.ask(replica, descriptors).await.passed());
            self.sleep(1).await;
        }
        passed
    }

    /// What a replica that has never seen the key is told.
    pub async fn left_in_redis(&self, rules: &str, text: &str) -> u64 {
        let stranger = self.start_replica(0, rules, |_| {}).await;
        stranger.stop_upkeep();
        let usage = stranger.limiter.usage("api", &descriptor(text)).await;
        usage.unwrap().limits[0].remaining.unwrap()
    }
}
