//! What a replica learns between calls: how many replicas there are, which counters were reset,
//! and whether a server has lost any.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

use super::on_redis::RedisCounters;
use super::roster::Domains;

pub(super) const HEARTBEAT: Duration = Duration::from_secs(1);
pub(super) const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);
impl RedisCounters {
    /// Never returns.
    pub async fn keep_beating(self: &Arc<Self>, domains: &(impl Fn() -> Domains + Sync)) {
        let for_backend = async |backend: usize| {
            tokio::join!(
                self.keep_counting_replicas(backend, domains),
                self.keep_hearing_of_resets(backend),
                self.keep_checking_servers(backend),
            )
        };
        join_all((0..self.clients.len()).map(for_backend)).await;
    }

    async fn keep_checking_servers(&self, backend: usize) {
        loop {
            sleep(HEARTBEAT).await;
            self.replica.backends[backend].redis.health.log_change();
            self.clients[backend].check_servers().await;
        }
    }
}
