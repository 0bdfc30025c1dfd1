//! The limiter in this process, on either store, with a clock that the test moves.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;
use weir::{
    BackendKind, Bundle, Clock, CounterSettings, Counters, Decision, Descriptor, Hits, Limiter,
    LimiterSettings, LiveRules, Millis, Observer, Outcome, RedisSettings, Request, Role, RuleFile,
    SharedSecret, SourceHandle, Verdict,
};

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
    rules: SourceHandle,
    time: Arc<AtomicU64>,
    url: Option<String>,
    upkeep: AbortOnDropHandle<()>,
}

/// How a rig is built.
pub struct Setup {
    pub counters: CounterSettings,
    pub limiter: LimiterSettings,
    /// The main one, and then any global one.
    pub redis: Vec<RedisSettings>,
}

impl Setup {
    pub fn new(urls: &[String], clock: Clock) -> Self {
        let redis = |url: &String| RedisSettings {
            virtual_clock: Some(clock.clone()),
            ..RedisSettings::new(url.parse().unwrap(), PATIENT)
        };
        Self {
            redis: urls.iter().map(redis).collect(),
            limiter: LimiterSettings {
                store_timeout: PATIENT,
                role: Role::Enforced,
                as_ratelimit: false,
            },
            counters: CounterSettings {
                sync_interval: Duration::from_millis(100),
                max_counters: 100_000,
                is_sidecar: false,
                clock,
                replica_id: NEXT_REPLICA.fetch_add(1, Ordering::SeqCst),
                secret: SharedSecret::new(None),
            },
        }
    }

    pub fn set_store_timeout(&mut self, timeout: Duration) {
        self.limiter.store_timeout = timeout;
        for redis in &mut self.redis {
            redis.timeout = timeout;
        }
    }
}

static NEXT_REPLICA: AtomicU64 = AtomicU64::new(1);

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

    pub async fn with(on: On, rules: &str, adjust: impl FnOnce(&mut Setup)) -> Self {
        let server = match on {
            On::Redis => Some(RedisServer::start().await),
            On::Memory => None,
        };
        let urls: Vec<_> = server.iter().map(RedisServer::url).collect();
        Self {
            server,
            ..Self::on_urls(&urls, rules, adjust).await
        }
    }

    pub async fn on_url(url: &str, rules: &str) -> Self {
        Self::on_urls(&[url.into()], rules, |_| {}).await
    }

    pub async fn on_urls(urls: &[String], rules: &str, adjust: impl FnOnce(&mut Setup)) -> Self {
        Self::build(urls, rules, Arc::new(START.into()), adjust).await
    }

    /// Another process on the same Redis and clock.
    pub async fn replica(&self, rules: &str) -> Self {
        Self::build(self.url.as_slice(), rules, self.time.clone(), |_| {}).await
    }

    async fn build(
        urls: &[String],
        rules: &str,
        time: Arc<AtomicU64>,
        adjust: impl FnOnce(&mut Setup),
    ) -> Self {
        let now = time.clone();
        let mut setup = Setup::new(
            urls,
            Clock::Injected(Arc::new(move || now.load(Ordering::SeqCst))),
        );
        adjust(&mut setup);
        let kinds = [BackendKind::Main, BackendKind::Global];
        let counters =
            Counters::start(setup.counters, kinds.into_iter().zip(setup.redis).collect()).await;
        counters.agree_on_secret().await;
        counters.load_overrides().await;
        let observer = Arc::<Observer>::default();
        let live = LiveRules::new(observer.clone(), weir::Defaults::default());
        let source = live.add_source();
        let limiter = Limiter::new(live, observer, counters, setup.limiter);
        let upkeep = AbortOnDropHandle::new(tokio::spawn(limiter.clone().run_upkeep()));
        let rig = Self {
            limiter,
            server: None,
            rules: source,
            time,
            url: urls.first().cloned(),
            upkeep,
        };
        rig.reload(rules);
        rig
    }

    pub fn stop_upkeep(&self) {
        self.upkeep.abort();
    }

    /// Why any Redis is down.
    pub fn failure(&self) -> Option<String> {
        let backends = self.limiter.counters().backends();
        backends.into_iter().find_map(|backend| backend.failure)
    }

    pub fn replicas(&self) -> u32 {
        self.limiter.counters().backends()[0].replicas
    }

    pub fn keys_held(&self) -> usize {
        self.limiter.counters().key_count()
    }

    pub fn server(&self) -> &RedisServer {
        self.server.as_ref().unwrap()
    }

    pub async fn until_down(&self) {
        super::eventually("the breaker opens", async || self.failure().is_some()).await;
    }

    /// Until Redis is back and the limiter, by itself, has told it what it missed.
    pub async fn until_up(&self) {
        let is_up =
            async || self.failure().is_none() && self.limiter.counters().backlog().keys == 0;
        super::eventually("Redis is back, and has the backlog", is_up).await;
    }

    /// Sets the clock to this long after `START`.
    pub fn at(&self, elapsed: Millis) -> &Self {
        self.time.store(START + elapsed, Ordering::SeqCst);
        self
    }

    pub fn reload(&self, rules: &str) {
        let rule_file = RuleFile::parse("rules.yaml", rules.as_bytes(), weir::Defaults::default());
        self.rules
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

    /// Of a descriptor's first limit.
    pub async fn left(&self, text: &str) -> u64 {
        let usage = self.limiter.usage("api", &descriptor(text)).await.unwrap();
        usage.limits[0].remaining.unwrap()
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
    /// `None` if it passed, or never can.
    fn retry(&self) -> Option<Millis>;
    fn left(&self, descriptor: usize) -> u64;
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
        self.denial().and_then(|refusal| refusal.retry_after)
    }

    fn left(&self, descriptor: usize) -> u64 {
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

pub fn ending(granted: &Decision, end: &str) -> Descriptor {
    descriptor(&format!(
        "lease={}{end}",
        granted.lease.as_ref().unwrap().token()
    ))
}

pub const RATES: [&str; 3] = ["sliding_window", "fixed_window", "token_bucket"];
