//! Looking at counters in Redis and resetting them, for operators.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::entry::{Debt, Entry};
use super::on_redis::RedisCounters;
use super::redis::{CheckGroup, Reply, Shown};
use super::resets::RESET_POLL;
use crate::model::{Action, Check, Limit, Millis, Reading};

const TIMEOUT: Duration = Duration::from_secs(5);

/// A counter, with what no call needs to know of it.
#[derive(Clone, Copy)]
pub struct Inspected {
    pub reading: Reading,
    /// It may be more than the limit.
    pub used: u64,
    /// For a calendar quota, the total of the period before.
    pub previous: u64,
}

impl Inspected {
    fn from_reply(Reply { reading, shown }: &Reply, limit: &Limit) -> Self {
        let (used, previous) = match shown {
            Shown::Counter(counter) => (
                counter.hits.iter().map(|hit| hit.cost).sum(),
                counter.previous,
            ),
            _ => (limit.capacity().saturating_sub(reading.remaining), 0),
        };
        Self {
            reading: *reading,
            used,
            previous,
        }
    }
}

impl RedisCounters {
    /// With no fallback: `None` if Redis does not answer.
    pub async fn ask_directly(self: &Arc<Self>, checks: &[Check]) -> Option<Vec<Inspected>> {
        let mut readings = Vec::new();
        for check in checks {
            let at = self.replica.locate(check.key, &check.limit);
            self.write_ahead(at);
            let mut group = CheckGroup::new([*check].into());
            group.is_inspection = true;
            let mut sent = self.clients[at.backend].send(group);
            let reply = timeout(TIMEOUT, sent.replies()).await.ok()?.ok()?.pop()?;
            readings.push(Inspected::from_reply(&reply, &check.limit));
            let now = self.now(at);
            self.update(at, now, |entry: &mut Entry| {
                if check.action == Action::Reset {
                    entry.forget(Millis::MAX, now);
                }
                entry.take_late_reply(check, &Debt::default(), Ok(reply), now);
            });
        }
        Some(readings)
    }

    /// Returns once every replica that can reach Redis has had time to hear of them, so that no
    /// outage from then on brings the usage back.
    pub async fn announce_resets(&self, checks: &[Check]) -> Option<()> {
        for check in checks {
            let at = self.replica.locate(check.key, &check.limit);
            self.clients[at.backend]
                .exchange_resets(0, &[at.key])
                .await
                .ok()?;
        }
        let distance = self.clients.iter().map(|client| client.distance()).max()?;
        sleep(RESET_POLL + RESET_POLL / 4 + 2 * distance).await;
        Some(())
    }
}
