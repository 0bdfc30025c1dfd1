//! How replicas come to have one secret: each is given it, or they agree on one through Redis.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use arc_swap::{ArcSwap, ArcSwapOption, Guard};
use tokio::time::{sleep, timeout};

use super::on_redis::RedisCounters;
use crate::model::{Lease, Secret};

/// Redis may have been emptied, and then have been given another replica's.
const RECHECK: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);
const PAUSE_WHILE_CONNECTING: Duration = Duration::from_millis(1);
/// The longest that the start waits for it.
const FIRST_WAIT: Duration = Duration::from_millis(500);

pub struct SharedSecret {
    pub(crate) current: ArcSwap<Secret>,
    /// It may have signed leases that are still out.
    previous: ArcSwapOption<Secret>,
    is_given: bool,
}

impl SharedSecret {
    /// With none given, it is random until Redis has another.
    pub fn new(given: Option<&str>) -> Arc<Self> {
        let secret = given.map_or_else(|| Secret::new(rand::random()), Secret::from_text);
        Arc::new(Self {
            current: ArcSwap::from_pointee(secret),
            previous: ArcSwapOption::empty(),
            is_given: given.is_some(),
        })
    }

    pub(crate) fn load(&self) -> Guard<Arc<Secret>> {
        self.current.load()
    }

    pub(super) fn has_signed(&self, lease: &Lease) -> bool {
        let has_signed = |secret: &Secret| lease.is_signed_with(secret);
        has_signed(&self.load()) || self.previous.load().as_deref().is_some_and(has_signed)
    }
}

impl RedisCounters {
    /// Gives up if Redis is down, since Weir must start without it.
    pub async fn agree_on_secret(&self) {
        let health = &self.replica.backends[0].redis.health;
        let agreed = async {
            while health.failure().is_none() && self.exchange_secret().await.is_err() {
                sleep(PAUSE_WHILE_CONNECTING).await;
            }
        };
        let _ = timeout(FIRST_WAIT, agreed).await;
    }

    /// Never returns.
    pub async fn keep_agreeing_on_secret(&self) {
        loop {
            match self.exchange_secret().await {
                Ok(()) => sleep(RECHECK).await,
                Err(_) => sleep(PAUSE_AFTER_FAILURE).await,
            }
        }
    }

    async fn exchange_secret(&self) -> Result<()> {
        let shared = &self.replica.settings.secret;
        if shared.is_given {
            return Ok(());
        }
        let own = shared.current.load_full();
        let agreed = self.clients[0].exchange_secret(&own).await?;
        if agreed.key() != own.key() {
            shared.previous.store(Some(own));
            shared.current.store(Arc::new(agreed));
        }
        Ok(())
    }
}
