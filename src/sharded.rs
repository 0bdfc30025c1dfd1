//! State that every worker changes, behind many locks, so that none is shared by all their calls.

use parking_lot::{Mutex, MutexGuard};

pub struct Sharded<T, const SHARDS: usize>(Box<[Mutex<T>]>);

impl<T: Default, const SHARDS: usize> Default for Sharded<T, SHARDS> {
    fn default() -> Self {
        Self((0..SHARDS).map(|_| Mutex::default()).collect())
    }
}

impl<T, const SHARDS: usize> Sharded<T, SHARDS> {
    pub fn lock(&self, hash: u64) -> MutexGuard<'_, T> {
        self.0[hash as usize % SHARDS].lock()
    }

    /// One at a time.
    pub fn lock_each(&self) -> impl Iterator<Item = MutexGuard<'_, T>> {
        self.0.iter().map(Mutex::lock)
    }
}
