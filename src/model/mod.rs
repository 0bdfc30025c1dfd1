//! The words that the rest of Weir speaks. No I/O, no protobuf.

mod calendar;
mod check;
mod clock;
mod decision;
mod key;
mod lease;
mod limit;
mod request;
mod reservation;
mod secret;
mod text;
mod token;
mod window;

pub use calendar::{Calendar, Zone};
pub use check::{
    Action, Charge, Charging, Check, Count, MAX_COST, Reading, Role, Standing, Unmarked, admits,
};
pub use clock::{Clock, Millis, whole_seconds};
pub use decision::{Decision, Outcome, Refusal, Status, Usage, Verdict};
pub use key::{CounterKey, DescriptorDigest, short_hash};
pub use lease::Lease;
pub use limit::{Algorithm, FailurePolicy, Limit, Penalty};
pub use request::{Descriptor, Entry, Hits, Origin, Request};
pub use reservation::{Reservation, SettlementTerms, StatusPattern, StreamEnd};
pub use secret::Secret;
pub use text::{parse_span, parse_time, printable};
pub use window::{Unit, Window};

/// A short list. The usual call has one limit, and a larger inline size costs more in copying than it saves.
pub type Few<T> = smallvec::SmallVec<[T; 1]>;
