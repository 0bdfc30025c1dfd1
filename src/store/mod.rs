//! Where counters live. One operation: decide this call's checks, together.

mod memory;
pub mod redis;

use std::sync::Arc;
use std::time::Instant;

pub use memory::MemoryStore;

use crate::model::{Answer, Check, Few};

#[derive(Clone)]
pub enum Store {
    Memory(Arc<MemoryStore>),
    Redis(redis::RedisStore),
}

impl Store {
    /// One answer for each check, by `deadline` whatever happens. A store that has to split a call
    /// may charge one part while another denies: see `Check::undo`.
    pub async fn decide(&self, checks: &[Check], deadline: Instant) -> Few<Answer> {
        match self {
            Self::Memory(store) => store.decide(checks),
            Self::Redis(store) => store.decide(checks, deadline).await,
        }
    }
}
