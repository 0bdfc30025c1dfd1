//! The counters' part in a lease: its id, whether to believe it, and when to settle it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use smallvec::smallvec;
use tokio::time::{Instant, sleep};

use super::on_redis::RedisCounters;
use super::{Call, Counters, Store};
use crate::model::{Algorithm, Check, Count, FailurePolicy, Few, Lease};

/// Beyond its sync interval and the trip, a replica writes what it has admitted within this time.
const WRITE_LAG: Duration = Duration::from_millis(150);
/// Past it, a settlement that nobody waits for joins the unsent.
const LATE_TIMEOUT: Duration = Duration::from_millis(250);

impl Counters {
    pub fn new_lease_id(&self) -> u64 {
        let serial = self.next_lease.fetch_add(1, Relaxed);
        Lease::new_id(self.settings.replica_id, self.now(), serial)
    }

    /// Takes out of a lease whatever may be forged. A replica that has not reached Redis signs
    /// with a secret of its own, so for another signature, a slot stays if this replica knows its
    /// key for a concurrency limit with that window. Such a lease settles nothing.
    pub(crate) fn vet(&self, lease: &mut Lease) {
        if self.secret().has_signed(lease) {
            return;
        }
        lease.reservations.clear();
        lease.slots.retain(|(key, window)| {
            let Store::Redis(redis) = &self.store else {
                return false;
            };
            let known = redis.view(*key, |entry| {
                (entry.limit().algorithm, entry.limit().window)
            });
            known == Some((Algorithm::Concurrency, *window))
        });
    }

    /// A refund that overtook another replica's charge would find nothing to give back.
    pub(crate) fn time_until_written(&self, lease: &Lease) -> Option<Duration> {
        let Store::Redis(redis) = &self.store else {
            return None;
        };
        let is_unconfirmed = lease
            .reservations
            .iter()
            .any(|reservation| reservation.is_unconfirmed);
        if !is_unconfirmed || Lease::is_from(lease.id, self.settings.replica_id) {
            return None;
        }
        let distance = redis.clients.iter().map(|client| client.distance()).max()?;
        let age = Duration::from_millis(self.now().saturating_sub(lease.granted_at));
        (self.settings.sync_interval + WRITE_LAG + distance).checked_sub(age)
    }

    /// For checks that decide nothing.
    pub(crate) async fn apply(
        &self,
        domain: &[u8],
        checks: &[Check],
        deadline: Instant,
    ) -> Few<Count> {
        match &self.store {
            Store::Memory(memory) => memory.decide(checks, false),
            Store::Redis(redis) => redis.apply(domain, checks, deadline).await,
        }
    }

    pub(crate) fn apply_later(&self, domain: Bytes, checks: Few<Check>, delay: Duration) {
        match &self.store {
            Store::Memory(memory) => drop(memory.decide(&checks, false)),
            Store::Redis(redis) => {
                let later = redis.clone();
                redis.spawn(async move {
                    sleep(delay).await;
                    later
                        .apply(&domain, &checks, Instant::now() + LATE_TIMEOUT)
                        .await;
                });
            }
        }
    }
}

impl RedisCounters {
    async fn apply(
        self: &Arc<Self>,
        domain: &[u8],
        checks: &[Check],
        deadline: Instant,
    ) -> Few<Count> {
        let policies: &Few<_> = &smallvec![FailurePolicy::Local; checks.len()];
        self.decide(
            Call {
                is_denied: false,
                domain,
                checks,
                policies,
            },
            deadline,
        )
        .await
    }
}
