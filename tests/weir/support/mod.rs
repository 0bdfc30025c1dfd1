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
pub mod shipped;
pub mod weir;
pub mod xds;

use std::time::{Duration, Instant};

/// Generous, since it only ends a test that has failed.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// Waits for a condition.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(
            started.elapsed() < LONGEST_WAIT,
            "gave up waiting until {what}"
        );
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// For what would never end if its test failed.
pub async fn in_time<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(LONGEST_WAIT, work)
        .await
        .expect("it ends in time")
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
