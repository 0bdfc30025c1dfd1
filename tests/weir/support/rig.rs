//! The limiter in this process, on either store, with a clock that the test moves.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use weir::limiter::{Limiter, Settings, Shared};
use weir::model::{Clock, Decision, Descriptor, Hits, Millis, Outcome, Request, Verdict};
use weir::rules::Sheet;
use weir::source::LiveRules;
use weir::store::Store;
use weir::store::redis::{Redis, RedisSettings, RedisStore};

use super::redis::RedisServer;

/// Monday 1 March 2100, 00:00 UTC. It is far ahead, so that Redis's own clock expires nothing.
pub const START: Millis = 4_107_542_400_000;
pub const SECOND: Millis = 1000;
pub const MINUTE: Millis = 60 * SECOND;
pub const HOUR: Millis = 60 * MINUTE;
pub const DAY: Millis = 24 * HOUR;

/// So long that no test is ever decided by the failure policy because the machine is busy.
pub const PATIENT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub enum On {
    Memory,
    Redis,
}

/// Turns `async fn name(on)` into the tests `name::memory` and `name::redis`.
macro_rules! on_both_stores {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[tokio::test]
            async fn memory() {
                super::$name($crate::support::rig::On::Memory).await
            }

            #[tokio::test]
            #[ignore = "needs redis-server"]
            async fn redis() {
                super::$name($crate::support::rig::On::Redis).await
            }
        }
    )+};
}

pub struct Rig {
    pub limiter: Arc<Limiter>,
    pub server: Option<RedisServer>,
    time: Arc<AtomicU64>,
}

pub fn descriptor(text: &str) -> Descriptor {
    text.parse().unwrap()
}

pub fn costing(hits: u64, text: &str) -> Descriptor {
    Descriptor { hits: Hits::Spend(hits), ..descriptor(text) }
}

pub fn refunding(hits: u64, text: &str) -> Descriptor {
    Descriptor { hits: Hits::Refund(hits), ..descriptor(text) }
}

fn snapshot(rules: &str) -> Vec<Arc<Sheet>> {
    vec![Sheet::parse("rules.yaml", rules.as_bytes()).into()]
}

impl Rig {
    pub async fn new(on: On, rules: &str) -> Self {
        Self::with(on, rules, |_| {}).await
    }

    pub async fn with(on: On, rules: &str, adjust: impl FnOnce(&mut Settings)) -> Self {
        let server = if on == On::Redis { Some(RedisServer::start().await) } else { None };
        let url = server.as_ref().map(RedisServer::url);
        Self { server, ..Self::build(url.as_deref(), rules, Arc::new(START.into()), adjust, |_| {}).await }
    }

    pub async fn on_url(url: &str, rules: &str) -> Self {
        Self::on_redis(url, rules, |_| {}).await
    }

    pub async fn on_redis(url: &str, rules: &str, adjust: impl FnOnce(&mut RedisSettings)) -> Self {
        Self::build(Some(url), rules, Arc::new(START.into()), |_| {}, adjust).await
    }

    /// Another process on the same Redis and clock.
    pub async fn replica(&self, rules: &str) -> Self {
        let url = format!("{}", self.redis().settings.url);
        Self::build(Some(&url), rules, self.time.clone(), |_| {}, |_| {}).await
    }

    async fn build(
        url: Option<&str>,
        rules: &str,
        time: Arc<AtomicU64>,
        adjust: impl FnOnce(&mut Settings),
        adjust_redis: impl FnOnce(&mut RedisSettings),
    ) -> Self {
        let clock = Clock::Manual(time.clone());
        let mut settings = Settings { store_timeout: PATIENT, clock: clock.clone(), ..Settings::default() };
        adjust(&mut settings);
        let mut redis = url.map(|url| RedisSettings::new(url.parse().unwrap(), PATIENT, clock));
        if let Some(redis) = &mut redis {
            adjust_redis(redis);
            settings.store_timeout = redis.timeout;
        }
        let rules = LiveRules::new(vec![snapshot(rules)]).unwrap_or_else(|problems| panic!("{problems}"));
        let shared = Shared::new(rules.into(), settings);
        let store = match redis {
            Some(settings) => Store::Redis(RedisStore::new(Redis::start(settings).await)),
            None => Store::Memory(shared.memory.clone()),
        };
        let limiter = Limiter::new(shared, store);
        tokio::spawn(limiter.clone().keep_writing_back());
        Self { limiter, server: None, time }
    }

    pub fn redis(&self) -> &Redis {
        let Store::Redis(store) = &self.limiter.store else { panic!("not on Redis") };
        store.redis()
    }

    pub fn server(&self) -> &RedisServer {
        self.server.as_ref().unwrap()
    }

    pub async fn until_down(&self) {
        super::eventually("the breaker opens", async || self.redis().health.failure().is_some()).await;
    }

    /// Until Redis decides calls again, and knows what it missed.
    pub async fn until_up(&self) {
        let Store::Redis(store) = &self.limiter.store else { panic!("not on Redis") };
        let is_up = || store.is_connected() && store.redis().health.failure().is_none();
        super::eventually("Redis is back", async || is_up() && self.limiter.shared.backlog_entries() == 0).await;
    }

    /// Sets the clock to this long after `START`.
    pub fn at(&self, elapsed: Millis) -> &Self {
        self.time.store(START + elapsed, Ordering::SeqCst);
        self
    }

    pub fn reload(&self, rules: &str) {
        self.limiter.shared.rules.update(0, snapshot(rules)).unwrap();
    }

    pub async fn decide(&self, descriptors: impl Into<Vec<Descriptor>>) -> Decision {
        self.limiter.decide(&Request::new("api", descriptors.into())).await
    }

    /// Descriptors are separated by spaces.
    pub async fn ask(&self, descriptors: &str) -> Decision {
        self.decide(descriptors.split(' ').map(descriptor).collect::<Vec<_>>()).await
    }

    pub async fn spend(&self, hits: u64, text: &str) -> Decision {
        self.decide([costing(hits, text)]).await
    }

    /// How many of `calls` pass, one after another.
    pub async fn passing(&self, calls: usize, descriptors: &str) -> usize {
        let mut passed = 0;
        for _ in 0..calls {
            passed += usize::from(self.ask(descriptors).await.passed());
        }
        passed
    }
}

/// Shorthands for assertions.
pub trait Told {
    fn passed(&self) -> bool;
    fn verdict(&self) -> Option<Verdict>;
    /// `None` if it passed.
    fn retry(&self) -> Option<Millis>;
    fn left(&self, descriptor: usize) -> u32;
    fn outcome(&self) -> Outcome;
}

impl Told for Decision {
    fn passed(&self) -> bool {
        self.denial().is_none()
    }

    fn verdict(&self) -> Option<Verdict> {
        self.denial().map(|refusal| refusal.verdict)
    }

    fn retry(&self) -> Option<Millis> {
        self.denial().map(|refusal| refusal.retry_after)
    }

    fn left(&self, descriptor: usize) -> u32 {
        self.statuses[descriptor].usage.as_ref().expect("a limit applies").remaining
    }

    fn outcome(&self) -> Outcome {
        self.statuses[0].outcome
    }
}
