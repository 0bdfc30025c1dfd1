//! Weir as an HTTP filter in Envoy's own process. docs/module.md is its manual.
//!
//! `hooks` is what Envoy calls, and `envoy` is what is called in Envoy. They have all the `unsafe`.

#![deny(unsafe_code)]

mod config;
#[allow(unsafe_code)]
mod envoy;
mod filter;
#[allow(unsafe_code)]
mod hooks;
mod metadata;
mod reply;
mod routes;
mod wake;
