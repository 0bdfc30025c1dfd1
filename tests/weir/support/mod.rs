//! What the tests share: real servers on free ports, and a limiter with a clock that they move.

#[macro_use]
pub mod rig;
pub mod browser;
pub mod certs;
pub mod collector;
pub mod envoy;
pub mod etcd;
pub mod jwt;
pub mod module;
pub mod process;
pub mod provider;
pub mod proxy;
pub mod random;
pub mod ratelimit;
pub mod redis;
pub mod weir;
pub mod xds;

use std::time::{Duration, Instant};

/// Waits for a condition. The bound is generous, since it only ends a test that has failed.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(
            started.elapsed() < Duration::from_secs(60),
            "gave up waiting until {what}"
        );
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// A rule file for the domain `api`, from its descriptors in flow style.
pub fn rules(descriptors: &[&str]) -> String {
    format!(
        "domain: api\ndescriptors:\n{}",
        descriptors
            .iter()
            .map(|rule| format!("  - {{{rule}}}\n"))
            .collect::<String>()
    )
}

/// A rule file with one limit, for each `user`.
pub fn per_user(limit: &str) -> String {
    rules(&[&format!("key: user, rate_limit: {{{limit}}}")])
}

pub fn per_hour(amount: u32) -> String {
    per_user(&format!("unit: hour, requests_per_unit: {amount}"))
}
