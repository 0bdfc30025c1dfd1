//! One test binary, since each would take as long to link. Tests that need a server are ignored
//! by a bare `cargo test`, and `tests/run.sh` runs them all.

#[macro_use]
mod support;

mod admin;
mod algorithms;
mod authority;
mod authz;
mod bounds;
mod bursts;
mod check_envoy;
mod cluster;
mod commands;
mod cost;
mod damage;
mod docs;
mod envoy;
mod envoy_variants;
mod etcd;
mod eventual;
mod formats;
mod front_ends;
mod full_store;
mod garbage;
mod lifecycle;
mod llm;
mod login;
mod manifests;
mod matching;
mod module;
mod on_call;
mod outage;
mod overrides;
mod pools;
mod properties;
mod quotas;
mod ratelimit;
mod ratelimit_answers;
mod ratelimit_launch;
mod redis_services;
mod reload;
mod replay;
mod reports;
mod rule_files;
mod secrets;
mod service;
mod settlement;
mod simulation;
mod sliding_window;
mod spellings;
mod telemetry;
mod timelines;
mod tls;
mod topologies;
mod xds;
