//! A cap on open connections. Past it, the one that has been idle longest makes room, so that
//! connections which do nothing cannot keep out a probe or a new Envoy.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

pub(super) struct Seats {
    free: Arc<Semaphore>,
    taken: Mutex<HashMap<u64, Arc<Occupant>>>,
    /// It counts the connections that have come, which is all the time that is needed here.
    clock: AtomicU64,
}

struct Occupant {
    used_at: AtomicU64,
    eviction: CancellationToken,
}

/// A connection's place under the cap, for as long as this is kept.
pub struct Seat {
    seats: Arc<Seats>,
    id: u64,
    occupant: Arc<Occupant>,
    _permit: OwnedSemaphorePermit,
}

impl Seats {
    pub fn new(count: usize) -> Arc<Self> {
        Arc::new(Self {
            free: Arc::new(Semaphore::new(count.max(1))),
            taken: Mutex::default(),
            clock: AtomicU64::new(0),
        })
    }

    pub async fn take(self: &Arc<Self>) -> Seat {
        if self.free.available_permits() == 0 {
            self.evict_idlest();
        }
        let permit = self.free.clone().acquire_owned().await;
        let id = self.clock.fetch_add(1, Relaxed);
        let occupant = Arc::new(Occupant {
            used_at: AtomicU64::new(id),
            eviction: CancellationToken::new(),
        });
        self.taken.lock().insert(id, occupant.clone());
        Seat {
            seats: self.clone(),
            id,
            occupant,
            _permit: permit.expect("the semaphore is never closed"),
        }
    }

    fn evict_idlest(&self) {
        let taken = self.taken.lock();
        if let Some(idlest) = taken
            .values()
            .min_by_key(|occupant| occupant.used_at.load(Relaxed))
        {
            idlest.eviction.cancel();
            metrics::counter!("weir_evicted_connections_total").increment(1);
        }
    }
}

impl Seat {
    pub fn note_use(&self) {
        self.occupant
            .used_at
            .store(self.seats.clock.load(Relaxed), Relaxed);
    }

    pub fn evict(&self) {
        self.occupant.eviction.cancel();
    }

    /// The connection must then close at once.
    pub async fn evicted(&self) {
        self.occupant.eviction.cancelled().await;
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.seats.taken.lock().remove(&self.id);
    }
}
