use std::sync::Arc;
use std::time::{Instant, SystemTime};

/// A span of time, or a moment counted from the Unix epoch.
pub type Millis = u64;

/// Rounds up, so that a client who waits the stated time is never early.
pub fn whole_seconds(span: Millis) -> u64 {
    span.div_ceil(1000)
}

/// Unix time that never runs backwards.
#[derive(Clone)]
pub enum Clock {
    /// The wall clock as it stood at start, plus the monotonic time since.
    System { epoch: Millis, started: Instant },
    /// A virtual time.
    Injected(Arc<dyn Fn() -> Millis + Send + Sync>),
}

impl Clock {
    pub fn system() -> Self {
        Self::System {
            epoch: Self::wall(),
            started: Instant::now(),
        }
    }

    /// The time that clients compare with their own clocks. It may jump, so nothing is counted by it.
    pub fn wall() -> Millis {
        SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_millis() as Millis
    }

    pub fn now(&self) -> Millis {
        self.at(Instant::now())
    }

    /// For a caller who has just read the monotonic clock.
    pub fn at(&self, instant: Instant) -> Millis {
        match self {
            Self::System { epoch, started } => epoch + (instant - *started).as_millis() as Millis,
            Self::Injected(now) => now(),
        }
    }
}
