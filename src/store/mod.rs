//! Where counters live. Both stores have one operation, `decide`: one answer for each check of a
//! call. A store that has to split a call may charge one part while another denies: see `Check::undo`.

mod memory;
pub mod redis;

pub use memory::MemoryStore;
