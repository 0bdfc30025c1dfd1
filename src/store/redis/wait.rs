use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::batch::Fault;
use crate::model::{Check, Few, Reading};

pub(super) type Pending = oneshot::Receiver<Result<Few<Reading>, Fault>>;

/// One caller's wait for Redis. It keeps the replies that were not in by the deadline.
pub struct Wait {
    pub deadline: Instant,
    late: Mutex<Vec<(Few<Check>, Pending)>>,
}

impl Wait {
    pub fn until(deadline: Instant) -> Self {
        Self {
            deadline,
            late: Mutex::default(),
        }
    }

    pub(super) fn keep(&self, checks: &[Check], reply: Pending) {
        self.late.lock().push((checks.into(), reply));
    }

    /// For a call that was denied meanwhile: each yields what undoes the charges of one late reply.
    pub fn late_refunds(self) -> impl Iterator<Item = impl Future<Output = Vec<Check>>> {
        self.late
            .into_inner()
            .into_iter()
            .map(async |(checks, reply)| {
                let readings = reply.await.ok().and_then(Result::ok).unwrap_or_default();
                checks
                    .iter()
                    .zip(&readings)
                    .filter_map(|(check, reading)| check.undo(reading))
                    .collect()
            })
    }
}
