//! One test binary, since each would take as long to link. Tests that need a server are ignored
//! by a bare `cargo test`, and `tests/run.sh` runs them all.

#[macro_use]
mod support;

mod algorithms;
mod cluster;
mod cost;
mod damage;
mod envoy;
mod formats;
mod matching;
mod outage;
mod properties;
mod reload;
mod rule_files;
mod service;
mod sliding_window;
mod topologies;
