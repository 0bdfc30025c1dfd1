//! Putting off the wake-ups of other threads. A thread that starts many calls in a row, as an Envoy
//! worker does in one turn of its loop, then has them sent to Redis as one batch.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;

/// With this many waiting, a batch gains little by growing, and Redis should start on it.
const MAX_WAITING: usize = 16;

thread_local! {
    static IS_CORKED: Cell<bool> = const { Cell::new(false) };
    static WAITING: RefCell<Vec<Box<dyn FnOnce()>>> = const { RefCell::new(Vec::new()) };
}

/// This thread's wake-ups wait until it is dropped.
pub struct Cork(PhantomData<*const ()>);

impl Cork {
    /// `None` if this thread has one already.
    pub fn new() -> Option<Self> {
        (!IS_CORKED.replace(true)).then(|| Self(PhantomData))
    }

    pub fn holds_any(&self) -> bool {
        WAITING.with_borrow(|waiting| !waiting.is_empty())
    }
}

impl Drop for Cork {
    fn drop(&mut self) {
        IS_CORKED.set(false);
        release();
    }
}

/// At once, unless this thread has a cork.
pub fn wake(wake_up: impl FnOnce() + 'static) {
    if !IS_CORKED.get() {
        return wake_up();
    }
    let count = WAITING.with_borrow_mut(|waiting| {
        waiting.push(Box::new(wake_up));
        waiting.len()
    });
    static MAX: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
        std::env::var("CORK").map_or(MAX_WAITING, |it| it.parse().unwrap())
    });
    if count >= *MAX {
        release();
    }
}

fn release() {
    WAITING.take().into_iter().for_each(|wake_up| wake_up());
}
