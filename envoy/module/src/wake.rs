//! How a stream gets the attention of its worker: when its decision can go on, and at the end of
//! the present turn of the worker's loop.

use std::sync::Arc;
use std::task::{Wake, Waker};

use parking_lot::Mutex;

use weir::embedded::Cork;

use crate::envoy::{Scheduler, Stream};

const RESUME: u64 = 0;
pub const END_OF_TURN: u64 = 1;

/// Envoy runs what is scheduled once it has read every socket that was ready. Until then this stream
/// holds the worker's cork, so that all those requests go to Redis together. If it ends first, so
/// does the wait.
pub fn keep_until_end_of_turn(cork: Cork, stream: &Stream) -> Option<Cork> {
    cork.holds_any().then(|| {
        stream.scheduler().commit(END_OF_TURN);
        cork
    })
}

/// Once it is dropped, its wakers do nothing. They may outlive Envoy's workers.
pub struct Resume(Arc<Target>);

struct Target(Mutex<Option<Scheduler>>);

impl Resume {
    pub fn new(stream: &Stream) -> Self {
        Self(Arc::new(Target(Mutex::new(Some(stream.scheduler())))))
    }

    pub fn waker(&self) -> Waker {
        self.0.clone().into()
    }
}

impl Drop for Resume {
    fn drop(&mut self) {
        self.0.0.lock().take();
    }
}

impl Wake for Target {
    fn wake(self: Arc<Self>) {
        if let Some(scheduler) = &*self.0.lock() {
            scheduler.commit(RESUME);
        }
    }
}
