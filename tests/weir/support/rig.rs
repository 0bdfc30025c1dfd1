//! The limiter in this process, on either store, with a clock that the test moves.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use weir::limiter::{Home, Limiter, Purpose, Settings, Shared};
use weir::model::{
    Algorithm, Clock, Decision, Descriptor, Hits, Millis, Outcome, Request, Role, Verdict,
};
use weir::rules::RuleFile;
use weir::source::{Bundle, LiveRules, SourceHandle};
use weir::store::redis::{Redis, RedisSettings};
use weir::telemetry::Observer;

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
    handle: SourceHandle,
    time: Arc<AtomicU64>,
    _upkeep: tokio::task::JoinSet<()>,
}

pub fn descriptor(text: &str) -> Descriptor {
    text.parse().unwrap()
}

pub fn costing(hits: u64, text: &str) -> Descriptor {
    Descriptor {
        hits: Hits::Spend(hits),
        ..descriptor(text)
    }
}

pub fn refunding(hits: u64, text: &str) -> Descriptor {
    Descriptor {
        hits: Hits::Refund(hits),
        ..descriptor(text)
    }
}

impl Rig {
    pub async fn new(on: On, rules: &str) -> Self {
        Self::with(on, rules, |_| {}).await
    }

    pub async fn with(on: On, rules: &str, adjust: impl FnOnce(&mut Settings)) -> Self {
        let server = if on == On::Redis {
            Some(RedisServer::start().await)
        } else {
            None
        };
        let urls: Vec<_> = server.iter().map(RedisServer::url).collect();
        Self {
            server,
            ..Self::build(&urls, rules, Arc::new(START.into()), adjust, |_| {}).await
        }
    }

    pub async fn on_url(url: &str, rules: &str) -> Self {
        Self::on_redis(url, rules, |_| {}).await
    }

    pub async fn on_redis(url: &str, rules: &str, adjust: impl Fn(&mut RedisSettings)) -> Self {
        Self::build(&[url.into()], rules, Arc::new(START.into()), |_| {}, adjust).await
    }

    /// On a main Redis and a global one, syncing as a real replica does.
    pub async fn in_region(urls: [String; 2], rules: &str, sync_interval: Duration) -> Self {
        let mut rig = Self::build(
            &urls,
            rules,
            Arc::new(START.into()),
            |settings| settings.sync_interval = sync_interval,
            |_| {},
        )
        .await;
        rig._upkeep.spawn(rig.limiter.clone().keep_in_sync());
        rig.until_up().await;
        rig
    }

    /// Another process on the same Redis and clock.
    pub async fn replica(&self, rules: &str) -> Self {
        Self::build(
            &[self.redis().settings.url.to_string()],
            rules,
            self.time.clone(),
            |_| {},
            |_| {},
        )
        .await
    }

    async fn build(
        urls: &[String],
        rules: &str,
        time: Arc<AtomicU64>,
        adjust: impl FnOnce(&mut Settings),
        adjust_redis: impl Fn(&mut RedisSettings),
    ) -> Self {
        let clock = Clock::Manual(time.clone());
        let mut settings = Settings {
            store_timeout: PATIENT,
            sync_interval: PATIENT,
            max_counters: 100_000,
            role: Role::Enforced,
            clock: clock.clone(),
        };
        adjust(&mut settings);
        let mut servers = Vec::new();
        for (url, purpose) in urls.iter().zip([Purpose::Main, Purpose::Global]) {
            let mut redis = RedisSettings::new(url.parse().unwrap(), PATIENT, clock.clone());
            adjust_redis(&mut redis);
            settings.store_timeout = redis.timeout;
            servers.push((purpose, Redis::start(redis).await));
        }
        let observer = Arc::<Observer>::default();
        let live = LiveRules::new(observer.clone(), Algorithm::SlidingWindow);
        let (handle, limiter) = (
            live.add_source(),
            Limiter::new(Shared::new(live, observer, servers, settings)),
        );
        let mut upkeep = tokio::task::JoinSet::new();
        upkeep.spawn(limiter.clone().write_back_after_outages());
        let rig = Self {
            limiter,
            server: None,
            handle,
            time,
            _upkeep: upkeep,
        };
        rig.reload(rules);
        rig
    }

    /// The main Redis.
    pub fn home(&self) -> &Home {
        self.limiter.homes().next().expect("the rig is on Redis")
    }

    pub fn redis(&self) -> &Redis {
        self.home().store.redis()
    }

    pub fn server(&self) -> &RedisServer {
        self.server.as_ref().unwrap()
    }

    pub async fn until_down(&self) {
        super::eventually("the breaker opens", async || {
            self.limiter
                .homes()
                .any(|home| home.store.redis().health.is_down())
        })
        .await;
    }

    /// Until Redis decides calls again, and knows what it missed.
    pub async fn until_up(&self) {
        let is_up = |home: &Home| home.store.is_connected() && !home.store.redis().health.is_down();
        super::eventually("Redis is back", async || self.limiter.homes().all(is_up)).await;
        self.limiter.finish().await;
    }

    /// Sets the clock to this long after `START`.
    pub fn at(&self, elapsed: Millis) -> &Self {
        self.time.store(START + elapsed, Ordering::SeqCst);
        self
    }

    pub fn reload(&self, rules: &str) {
        let rule_file = RuleFile::parse("rules.yaml", rules.as_bytes(), Algorithm::SlidingWindow);
        self.handle
            .deliver(vec![Bundle::new("files", [rule_file.into()])])
            .unwrap_or_else(|problems| panic!("{problems}"));
    }

    pub async fn decide(&self, descriptors: impl Into<Vec<Descriptor>>) -> Decision {
        self.limiter
            .decide(&Request::new("api", descriptors.into()))
            .await
    }

    /// Descriptors are separated by spaces.
    pub async fn ask(&self, descriptors: &str) -> Decision {
        self.decide(descriptors.split(' ').map(descriptor).collect::<Vec<_>>())
            .await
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
        self.statuses[descriptor]
            .usage
            .as_ref()
            .expect("a limit applies")
            .remaining
    }

    fn outcome(&self) -> Outcome {
        self.statuses[0].outcome
    }
}
