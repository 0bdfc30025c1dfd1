//! Weir tells Envoy whether a request may pass. docs/architecture.md is the map.
//!
//! The library exists for the binary and its tests, and promises no stable API.

// Each module imports only from those above it.
pub mod model;

pub mod algorithm;

pub mod rules;

pub mod authz;

mod proto;

pub mod net;

pub mod telemetry;

pub mod store;

pub mod source;

pub mod limiter;

pub mod server;

pub mod cli;
