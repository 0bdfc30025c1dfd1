use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Keeps a log line that traffic or a fault can cause to one every ten seconds.
#[derive(Default)]
pub struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    pub fn is_due(&self) -> bool {
        let Some(mut last) = self.0.try_lock() else {
            return false;
        };
        let due = last.is_none_or(|last| last.elapsed() >= Duration::from_secs(10));
        if due {
            *last = Some(Instant::now());
        }
        due
    }
}
