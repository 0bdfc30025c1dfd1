//! A cap on the calls that leaky buckets hold at once. Past it, a call that would be held is denied.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const MAX_HELD: usize = 2048;

/// Not a semaphore, whose permits go back under a lock that all workers would share.
#[derive(Default)]
pub(super) struct Holds(AtomicUsize);

pub(super) struct Permit<'a>(&'a Holds);

impl Holds {
    pub fn try_take(&self) -> Option<Permit<'_>> {
        let one_more = |held| (held < MAX_HELD).then_some(held + 1);
        self.0.fetch_update(Relaxed, Relaxed, one_more).ok()?;
        Some(Permit(self))
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}
