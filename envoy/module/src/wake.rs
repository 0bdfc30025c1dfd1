//! How a stream gets the attention of its worker, from any thread, when its decision can go on.

use std::sync::Arc;
use std::task::{Wake, Waker};

use parking_lot::Mutex;

use crate::envoy::{Scheduler, Stream};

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
            scheduler.commit();
        }
    }
}
