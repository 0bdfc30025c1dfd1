//! What is particular to the Envoy module. `front_ends.rs` has what it shares with the sidecar.

mod lifecycle;
mod loading;
mod requests;

use crate::support::envoy::Envoy;

/// With one limit for each `x-user`.
fn per_user(limit: &str) -> String {
    format!(
        "domain: api
authz: {{anonymous: allow, descriptors: [[remote_address], ['header:x-user']]}}
descriptors:
  - {{key: remote_address, rate_limit: {{unlimited: true}}}}
  - {{key: x-user, rate_limit: {{name: user, {limit}}}}}
"
    )
}

fn per_hour(amount: u32) -> String {
    per_user(&format!("unit: hour, requests_per_unit: {amount}"))
}

const ANN: &[(&str, &str)] = &[("x-user", "ann")];

/// Of so many of Ann's requests, each on a connection of its own.
async fn admitted(envoy: &Envoy, requests: usize) -> usize {
    let mut admitted = 0;
    for _ in 0..requests {
        let status = envoy.status("/", ANN).await;
        assert!(matches!(status, 200 | 429), "{status}");
        admitted += usize::from(status == 200);
    }
    admitted
}
