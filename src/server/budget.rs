//! One budget in bytes for what callers can make Weir hold. Half is for connections, and sets how
//! many each port keeps. The other half is for calls that are large, or have not arrived whole.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

/// How long a body may take to arrive.
pub const BODY_TIMEOUT: Duration = Duration::from_secs(5);
/// Envoy's usual call takes far less, decoded and all. One that arrives whole needs no claim.
pub const SMALL_CALL: usize = 32 << 10;

/// Of the whole budget, for each connection that a port keeps.
const FOR_A_GRPC_CONNECTION: usize = 32 << 10;
const FOR_AN_HTTP_CONNECTION: usize = 128 << 10;

pub struct Budget {
    bytes: usize,
    /// The most that the process may open.
    descriptors: usize,
    reserved: AtomicUsize,
    /// A health watch lasts as long as its connection, and so is part of that half.
    watches: Semaphore,
}

/// Given back when dropped.
pub struct Claim<'a> {
    budget: &'a Budget,
    bytes: usize,
}

pub struct OverBudget;

impl Budget {
    pub fn new(bytes: usize, descriptors: usize) -> Arc<Self> {
        let reserved = AtomicUsize::new(0);
        Arc::new(Self {
            bytes,
            descriptors,
            reserved,
            watches: Semaphore::new(bytes / FOR_A_GRPC_CONNECTION),
        })
    }

    pub fn grpc_connections(&self) -> usize {
        (self.bytes / FOR_A_GRPC_CONNECTION).min(self.descriptors / 2)
    }

    /// For each of up to four ports. That leaves a quarter of the descriptors for Redis and files.
    pub fn http_connections(&self) -> usize {
        (self.bytes / FOR_AN_HTTP_CONNECTION).min(self.descriptors / 16)
    }

    pub(super) fn watch(&self) -> Option<SemaphorePermit<'_>> {
        self.watches.try_acquire().ok()
    }

    pub(super) fn empty_claim(&self) -> Claim<'_> {
        Claim {
            budget: self,
            bytes: 0,
        }
    }
}

impl Claim<'_> {
    /// Large calls leave the last quarter to small ones.
    pub fn grow(&mut self, more: usize) -> Result<(), OverBudget> {
        let mut most = self.budget.bytes / 2;
        if self.bytes + more > SMALL_CALL {
            most -= most / 4;
        }
        let add = |reserved| Some(reserved + more).filter(|total| *total <= most);
        let reserved = &self.budget.reserved;
        reserved
            .fetch_update(Relaxed, Relaxed, add)
            .map_err(|_| OverBudget)?;
        self.bytes += more;
        Ok(())
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.budget.reserved.fetch_sub(self.bytes, Relaxed);
        }
    }
}
