//! Starting a limiter, keeping it up, and stopping it.

use std::sync::Arc;
use std::time::Duration;

use super::Limiter;
use crate::counters::{Counters, Domains};
use crate::engine::PlanSettings;
use crate::model::Role;
use crate::source::LiveRules;
use crate::telemetry::Observer;

#[derive(Clone, Copy, Debug)]
pub struct LimiterSettings {
    /// The longest wait for Redis. A caller's shorter deadline comes first.
    pub store_timeout: Duration,
    /// No limit is stricter than this.
    pub role: Role,
    /// Where the two differ, calls have envoyproxy/ratelimit's meaning.
    pub as_ratelimit: bool,
}

impl Limiter {
    pub fn new(
        rules: Arc<LiveRules>,
        observer: Arc<Observer>,
        counters: Counters,
        settings: LimiterSettings,
    ) -> Arc<Self> {
        Arc::new(Self {
            planning: PlanSettings {
                strictest_role: settings.role,
                default_algorithm: rules.defaults.algorithm,
                as_ratelimit: settings.as_ratelimit,
            },
            rules,
            observer,
            counters,
            pools: Arc::default(),
            store_timeout: settings.store_timeout,
            holds: Arc::default(),
        })
    }

    /// The same limiter, with connections of its own on the current runtime.
    pub fn for_this_thread(&self) -> Arc<Self> {
        Arc::new(Self {
            rules: self.rules.clone(),
            observer: self.observer.clone(),
            counters: self.counters.for_this_thread(),
            pools: self.pools.clone(),
            planning: self.planning,
            store_timeout: self.store_timeout,
            holds: self.holds.clone(),
        })
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// The work between calls, for one thread of the process. It never ends.
    pub async fn run_upkeep(self: Arc<Self>) {
        tokio::join!(
            self.counters.run_upkeep(|| self.domains()),
            self.keep_answering(),
            self.keep_sharing_demand()
        );
    }

    /// After the process's last call, once the upkeep has stopped.
    pub async fn leave(&self) {
        self.counters.leave(self.domains()).await;
    }

    fn domains(&self) -> Domains {
        self.rules.active().rules.domain_names.clone()
    }
}
