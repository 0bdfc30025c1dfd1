//! What a replica learns between calls: how many replicas there are, which counters were reset,
//! and whether a server has lost any.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use foldhash::HashMap;
use futures_util::future::join_all;
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep};

use super::on_redis::{Location, RedisCounters};
use crate::model::{Millis, short_hash};
use crate::throttle::Throttle;

const HEARTBEAT: Duration = Duration::from_secs(1);
pub(super) const RESET_POLL: Duration = Duration::from_millis(500);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);
/// A replica that died without a word is counted for this long.
const STAY: Millis = 5000;
/// After a break, the first replica back finds itself alone. For this long no count may fall.
const REGROUPING: Duration = Duration::from_secs(3);
/// Each takes a script at every heartbeat. The others go by the roster of the whole set.
const MAX_DOMAIN_ROSTERS: usize = 64;

/// The names of the domains that this replica serves, in order.
pub type Domains = Arc<[Arc<str>]>;

/// How many replicas share each domain, this one included.
#[derive(Clone, Default, PartialEq)]
pub(super) struct ReplicaCounts {
    /// Those with the very same set of domains.
    alike: u32,
    by_domain: HashMap<Box<[u8]>, u32>,
}

impl ReplicaCounts {
    pub fn sharing(&self, domain: &[u8]) -> u32 {
        let count = self.by_domain.get(domain).copied().unwrap_or(0);
        count.max(self.alike).max(1)
    }

    pub fn most(&self) -> u32 {
        self.by_domain
            .values()
            .copied()
            .fold(self.alike.max(1), u32::max)
    }

    /// `counts` is in the order of `rosters`.
    fn new(domains: &Domains, counts: &[u32]) -> Self {
        let names = domains.iter().map(|name| name.as_bytes().into());
        let own = if domains.len() == 1 {
            counts
        } else {
            &counts[1..]
        };
        Self {
            alike: counts[0],
            by_domain: names.zip(own.iter().copied()).collect(),
        }
    }

    fn keep_at_least(&mut self, earlier: &Self) {
        self.alike = self.alike.max(earlier.alike);
        for (domain, count) in &mut self.by_domain {
            *count = earlier.sharing(domain).max(*count);
        }
    }
}

/// The roster of the whole set comes first. Services that share a Redis but no domain share none.
fn rosters(domains: &Domains) -> Vec<String> {
    let name = |set: &[Arc<str>]| {
        let mut digest = Sha256::new();
        for domain in set {
            digest.update(Sha256::digest(domain.as_bytes()));
        }
        short_hash(&digest.finalize())
    };
    let mut rosters = vec![name(domains)];
    if domains.len() > 1 {
        rosters.extend(domains.chunks(1).take(MAX_DOMAIN_ROSTERS).map(name));
    }
    rosters
}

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

    pub async fn leave_rosters(&self, domains: &Domains) {
        let (rosters, id) = (rosters(domains), self.replica.settings.replica_id);
        join_all(
            self.clients
                .iter()
                .map(|client| client.sign_rosters(&rosters, id, 0)),
        )
        .await;
    }

    /// Forgets what is known of each counter that was reset since the last look.
    pub async fn hear_of_resets(self: &Arc<Self>, backend: usize) -> Result<()> {
        let last_reset = &self.replica.backends[backend].last_reset;
        let seen = *last_reset.lock();
        let resets = self.clients[backend].exchange_resets(seen, &[]).await?;
        let mut last_reset = last_reset.lock();
        // Another look may have overtaken this one.
        let heard = if *last_reset == seen { 0 } else { *last_reset };
        for (stamp, key) in resets.into_iter().filter(|(stamp, _)| *stamp > heard) {
            let at = Location { backend, key };
            let now = self.now(at);
            self.update(at, now, |entry| entry.forget(stamp, now));
            *last_reset = stamp;
        }
        Ok(())
    }

    async fn keep_hearing_of_resets(self: &Arc<Self>, backend: usize) {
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

    async fn keep_checking_servers(&self, backend: usize) {
        loop {
            sleep(HEARTBEAT).await;
            self.replica.backends[backend].redis.health.log_change();
            self.clients[backend].check_servers().await;
        }
    }

    async fn keep_counting_replicas(&self, backend: usize, current_domains: &impl Fn() -> Domains) {
        let (client, counts) = (
            &self.clients[backend],
            &self.replica.backends[backend].replicas,
        );
        let mut domains = current_domains();
        let mut names = rosters(&domains);
        let (mut last_count, mut last_break) = (Instant::now(), Instant::now());
        let failures = Throttle::new();
        loop {
            if !Arc::ptr_eq(&domains, &current_domains()) {
                domains = current_domains();
                names = rosters(&domains);
            }
            let signed = match client
                .sign_rosters(&names, self.replica.settings.replica_id, STAY)
                .await
            {
                Ok(signed) => signed,
                Err(error) => {
                    last_break = Instant::now();
                    if last_count.elapsed() > REGROUPING && failures.is_due() {
                        let (replicas, error) = (counts.load().most(), format!("{error:#}"));
                        tracing::warn!(
                            replicas,
                            error,
                            "cannot count the replicas, so the last count stands"
                        );
                    }
                    sleep(PAUSE_AFTER_FAILURE).await;
                    continue;
                }
            };
            last_count = Instant::now();
            if signed.iter().any(|(_, was_absent)| *was_absent) {
                last_break = last_count;
            }
            let numbers: Vec<_> = signed.iter().map(|(count, _)| *count).collect();
            let mut latest = ReplicaCounts::new(&domains, &numbers);
            if last_break.elapsed() < REGROUPING {
                latest.keep_at_least(&counts.load());
            }
            if **counts.load() != latest {
                counts.store(Arc::new(latest));
            }
            sleep(HEARTBEAT).await;
        }
    }
}
