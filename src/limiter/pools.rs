//! Shows how the pools stand, and shares their demand among replicas. No call waits for either.

use std::time::Duration;

use foldhash::HashMap;
use tokio::time::sleep;

use super::Limiter;
use crate::counters::redis::SharedLog;
use crate::model::Millis;
use crate::pools::PoolStatus;

const TICK: Millis = 100;
const LONGEST_PAUSE: Millis = 1000;
const KEPT: Millis = 2 * LONGEST_PAUSE;

impl Limiter {
    pub fn pools(&self) -> Vec<PoolStatus> {
        let (rules, now) = (&self.rules.active().rules, self.counters.now());
        rules
            .pools()
            .into_iter()
            .map(|pool| self.pools.status(pool, now))
            .collect()
    }

    async fn read_quiet_pools(&self) {
        let checks = self.pools.due_readings(self.counters.now());
        for (check, inspected) in checks
            .iter()
            .zip(self.counters.inspect(&checks).await.unwrap_or_default())
        {
            self.pools
                .take_reading(check.key, inspected.reading.remaining, self.counters.now());
        }
    }

    /// Never returns.
    pub(super) async fn keep_sharing_demand(&self) {
        let mut logs = HashMap::default();
        loop {
            // Each reads what all the others write, so a large fleet takes longer turns.
            let replicas = self.counters.replicas();
            sleep(Duration::from_millis(
                (TICK * u64::from(replicas.div_ceil(4))).min(LONGEST_PAUSE),
            ))
            .await;
            self.read_quiet_pools().await;
            let mut known = std::mem::take(&mut logs);
            for (pool, claims) in self.pools.reports(self.counters.now()) {
                let mut log = known
                    .remove(&pool)
                    .unwrap_or_else(|| SharedLog::new(format!("pool:{pool}"), KEPT));
                let own = (!claims.is_empty()).then_some(claims);
                if let Some(reports) = self.counters.swap_news(&mut log, own).await {
                    self.pools
                        .hear(pool, reports, replicas, self.counters.now());
                }
                logs.insert(pool, log);
            }
        }
    }
}
