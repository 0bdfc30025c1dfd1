//! Weir tells Envoy whether a request may pass. docs/architecture.md is the map.
//!
//! `run` is the `weir` program, and `embedded` is the whole of it inside another process. The other
//! items are the limiter alone: give `LiveRules` some rule files, start `Counters`, and ask a `Limiter` to
//! decide each `Request`. They promise no stable API.

// Each module imports only from those above it.
mod background;

mod throttle;

mod sharded;

mod model;

mod algorithm;

mod problem;

mod overrides;

mod finding;

mod yaml;

mod rules;

mod engine;

mod pools;

mod authz;

mod lint;

mod proto;

mod net;

mod telemetry;

mod counters;

mod source;

mod offline;

mod limiter;

mod server;

mod cli;

pub mod embedded;

#[cfg(feature = "fuzzing")]
pub mod fuzzing;

pub use cli::run;
pub use counters::redis::{Network, RedisSettings, RedisUrl};
pub use counters::{BackendKind, BackendStatus, Backlog, CounterSettings, Counters, SharedSecret};
pub use limiter::{Limiter, LimiterSettings, Order, Refused, Resetting};
pub use model::{
    Algorithm, Clock, Decision, Descriptor, Entry, FailurePolicy, Hits, Millis, Outcome, Request,
    Role, Unit, Verdict,
};
pub use net::{Address, Identity, Stream, TlsFiles};
pub use rules::{Defaults, Problems, Rule, RuleFile, Rules, compile};
pub use source::{Bundle, LiveRules, SourceHandle};
pub use telemetry::Observer;
