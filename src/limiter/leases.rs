//! Granting a lease, and taking one back. Neither is a decision.

use bytes::Bytes;
use tokio::time::Instant;

use super::Limiter;
use crate::engine::{Plan, leases};
use crate::model::{Check, Count, Few, Lease, StreamEnd};

impl Limiter {
    pub(super) fn grant(
        &self,
        plan: &Plan,
        counts: &[Count],
        undoings: &[Check],
    ) -> Option<Box<Lease>> {
        let mut lease = leases::grant(plan, counts, undoings, || self.counters.now())?;
        lease.sign(&self.counters.secret().load());
        Some(lease.into())
    }

    /// For a front end that holds the lease itself.
    pub(crate) async fn end_stream(&self, domain: &Bytes, lease: Lease, end: StreamEnd) {
        let deadline = Instant::now() + self.store_timeout;
        self.take_back(domain, lease, end, deadline).await;
    }

    pub(super) async fn take_back(
        &self,
        domain: &Bytes,
        mut lease: Lease,
        end: StreamEnd,
        deadline: Instant,
    ) {
        let counters = &self.counters;
        counters.vet(&mut lease);
        let mut checks: Few<_> = leases::releases(&lease).collect();
        let settlements = leases::settlements(&lease, end, counters.now());
        match counters.time_until_written(&lease) {
            Some(delay) => counters.apply_later(domain.clone(), settlements, delay),
            None => checks.extend(settlements),
        }
        let counts = counters.apply(domain, &checks, deadline).await;
        if let Some(audit) = &self.observer.audit {
            // By the store's clock, as calls are.
            let stored = counts
                .iter()
                .filter_map(Count::reading)
                .map(|reading| reading.at)
                .max();
            audit.write_return(
                lease.id,
                end,
                stored.unwrap_or_else(|| audit.not_before_latest(counters.now())),
            );
        }
    }
}
