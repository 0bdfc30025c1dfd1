//! Counting the replicas. Each signs a roster in Redis for every domain that it serves.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::join_all;
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep};

use super::heartbeat::{HEARTBEAT, PAUSE_AFTER_FAILURE};
use super::on_redis::RedisCounters;
use crate::model::{Millis, short_hash};
use crate::throttle::Throttle;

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
    pub async fn leave_rosters(&self, domains: &Domains) {
        let (rosters, id) = (rosters(domains), self.replica.settings.replica_id);
        join_all(
            self.clients
                .iter()
                .map(|client| client.sign_rosters(&rosters, id, 0)),
        )
        .await;
    }

    pub async fn keep_counting_replicas(
        &self,
        backend: usize,
        current_domains: &impl Fn() -> Domains,
    ) {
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
