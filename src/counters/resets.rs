//! Hearing of the counters that another replica has reset.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;

use super::heartbeat::PAUSE_AFTER_FAILURE;
use super::on_redis::{KeyAt, RedisCounters};

pub(super) const RESET_POLL: Duration = Duration::from_millis(500);

impl RedisCounters {
    /// Forgets what is known of each counter that was reset since the last look.
    pub async fn hear_of_resets(self: &Arc<Self>, backend: usize) -> Result<()> {
        let last_reset = &self.replica.backends[backend].last_reset;
        let seen = *last_reset.lock();
        let resets = self.clients[backend].exchange_resets(seen, &[]).await?;
        let mut last_reset = last_reset.lock();
        // Another look may have overtaken this one.
        let heard = if *last_reset == seen { 0 } else { *last_reset };
        for (stamp, key) in resets.into_iter().filter(|(stamp, _)| *stamp > heard) {
            let at = KeyAt { backend, key };
            let now = self.now(at);
            self.update(at, now, |entry| entry.forget(stamp, now));
            *last_reset = stamp;
        }
        Ok(())
    }

    pub async fn keep_hearing_of_resets(self: &Arc<Self>, backend: usize) {
        loop {
            let has_heard = self.hear_of_resets(backend).await.is_ok();
            sleep(if has_heard {
                RESET_POLL
            } else {
                PAUSE_AFTER_FAILURE
            })
            .await;
        }
    }
}
