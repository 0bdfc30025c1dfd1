//! Weir apart from its front end: what `weir serve` and the Envoy module both start and stop.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::{ServeOptions, Sources};
use crate::background;
use crate::counters::redis::RedisSettings;
use crate::counters::{BackendKind, CounterSettings, Counters};
use crate::limiter::Limiter;
use crate::telemetry::{Observer, Prometheus};

/// For the last words to Redis, the audit log and the trace collector.
const SHUTDOWN_FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

/// Every file has been read, and no server has been waited for.
pub struct Prepared {
    pub sources: Arc<Sources>,
    observer: Arc<Observer>,
    counters: CounterSettings,
    backends: Vec<(BackendKind, RedisSettings)>,
}

pub struct Service {
    pub limiter: Arc<Limiter>,
    upkeep: AbortOnDropHandle<()>,
    _sources: Arc<Sources>,
}

impl Prepared {
    pub fn new(options: &ServeOptions) -> Result<Self> {
        let observer = Arc::new(options.observer()?);
        Ok(Self {
            backends: options.redis()?,
            counters: options.counters()?,
            sources: Sources::follow(options, observer.clone())?.into(),
            observer,
        })
    }

    /// Once the rules have come. It looks for Redis, and goes on whether or not it finds it.
    pub async fn start(self, options: &ServeOptions, prometheus: &Prometheus) -> Service {
        if self.backends.is_empty() {
            tracing::warn!(
                "counting in memory: counts are per process, and start again with it. Replicas need --redis"
            );
        }
        let counters = Counters::start(self.counters, self.backends).await;
        counters.agree_on_secret().await;
        counters.load_overrides().await;
        let rules = self.sources.rules.clone();
        let limiter = Limiter::new(rules, self.observer.clone(), counters, options.limiter());

        background::spawn("upkeep of top keys", self.observer.keep_forgetting());
        background::spawn("upkeep of metrics", prometheus.upkeep());
        let upkeep = background::spawn("upkeep of counters", limiter.clone().run_upkeep());
        Service {
            limiter,
            upkeep: AbortOnDropHandle::new(upkeep),
            _sources: self.sources,
        }
    }
}

impl Service {
    /// After the last call.
    pub async fn stop(self) {
        drop(self.upkeep);
        let flushed = async { tokio::join!(self.limiter.leave(), self.limiter.observer.flush()) };
        let _ = timeout(SHUTDOWN_FLUSH_TIMEOUT, flushed).await;
        if let keys @ 1.. = self.limiter.counters().backlog().keys {
            tracing::warn!(keys, "stopping with hits that Redis has not heard of");
        }
    }
}
