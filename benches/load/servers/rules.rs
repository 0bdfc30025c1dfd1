//! The same limits, in each service's own words.

use std::time::Duration;

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use crate::generator::{Api, DOMAIN, Matching, Traffic, descriptor};

pub const NAME: &str = "rate";

#[derive(Clone, Copy)]
pub enum Algorithm {
    SlidingWindow,
    /// A sliding window, with `reserve`.
    Reserving,
    TokenBucket,
    LeakyBucket,
    FixedWindow,
    Concurrency,
}

/// The limit on each of a call's descriptors.
#[derive(Clone, Copy)]
pub struct Limit {
    /// For Weir. Limitador has only its fixed window.
    pub algorithm: Algorithm,
    pub amount: u32,
    pub window: Duration,
    /// For Weir: decide in the process, and reconcile with Redis later.
    pub eventual: bool,
    /// For Weir: all users share the limit.
    pub sharing: Option<Sharing>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    /// Users whose names have `HEAVY_LENGTH` bytes have a weight of 3.
    Pool,
    /// One counter, for whoever comes first.
    Plain,
}

pub const HEAVY_LENGTH: usize = 20;

impl Limit {
    pub const NEVER_REACHED: Self = Self::new(100_000_000, Duration::from_secs(60));

    pub const fn new(amount: u32, window: Duration) -> Self {
        Self {
            algorithm: Algorithm::SlidingWindow,
            amount,
            window,
            eventual: false,
            sharing: None,
        }
    }

    fn for_weir(self) -> String {
        let seconds = self.window.as_secs();
        let rate = format!("window: {seconds}s, requests_per_unit: {}", self.amount);
        let fields = match self.algorithm {
            Algorithm::SlidingWindow if self.sharing.is_some() => rate,
            Algorithm::SlidingWindow => format!("{rate}, name: {NAME}"),
            Algorithm::Reserving => format!("{rate}, reserve: 10"),
            Algorithm::TokenBucket => format!("algorithm: token_bucket, {rate}"),
            Algorithm::LeakyBucket => format!("algorithm: leaky_bucket, {rate}, max_delay: 500ms"),
            Algorithm::FixedWindow => format!("algorithm: fixed_window, {rate}"),
            // The generator releases nothing, so leases must lapse soon.
            Algorithm::Concurrency if self.sharing.is_some() => {
                format!(
                    "algorithm: concurrency, max_in_flight: {}, lease: {}ms",
                    self.amount,
                    self.window.as_millis()
                )
            }
            Algorithm::Concurrency => {
                "algorithm: concurrency, max_in_flight: 10000, lease: 1s".into()
            }
        };
        let consistency = if self.eventual {
            ", consistency: eventual"
        } else {
            ""
        };
        format!("{{{fields}{consistency}}}")
    }
}

pub fn weir(limit: Limit, traffic: &Traffic) -> String {
    if let Some(sharing) = limit.sharing {
        return shared(&limit.for_weir(), sharing);
    }
    let global = Limit {
        amount: Limit::NEVER_REACHED.amount,
        ..limit
    }
    .for_weir();
    let limit = limit.for_weir();
    let for_each = |users: u32, matcher: fn(&str) -> String| {
        let rule = |key| {
            format!(
                "  - {{key: user, {}, rate_limit: {limit}}}\n",
                matcher(&traffic.user(key))
            )
        };
        let rules: String = (0..traffic.keys)
            .step_by(users as usize)
            .map(rule)
            .collect();
        format!("domain: {DOMAIN}\ndescriptors:\n{rules}")
    };
    match (traffic.api, traffic.matching) {
        (Api::Authz, _) => authz(&limit, traffic),
        (Api::Page, _) => for_pages(&limit, &global, traffic.descriptors),
        (_, Matching::Key) => tree(&limit, &global),
        (_, Matching::Value) => for_each(1, |user| format!("value: {user}")),
        (_, Matching::Glob) => for_each(Matching::USERS_PER_PATTERN, |user| {
            format!("value: '{}*'", stem(user))
        }),
        (_, Matching::Regex) => for_each(Matching::USERS_PER_PATTERN, |user| {
            format!(
                "regex: '[a-z]*{}[0-9]'",
                stem(user).trim_start_matches(char::is_alphabetic)
            )
        }),
        (_, Matching::Cidr) => for_each(Matching::USERS_PER_PATTERN, |user| {
            format!("cidr: '{user}/60'")
        }),
    }
}

/// A line to add to Weir's rules, which changes them but not what any call gets.
pub fn revision(number: u64) -> String {
    format!(
        "  - {{key: revision, value: r{number}, rate_limit: {}}}\n",
        Limit::NEVER_REACHED.for_weir()
    )
}

fn shared(limit: &str, sharing: Sharing) -> String {
    match sharing {
        Sharing::Pool => format!(
            "\
domain: {DOMAIN}
pools: {{backend: {limit}}}
descriptors:
  - {{key: user, value: {}*, rate_limit: {{pool: backend, weight: 3}}}}
  - {{key: user, rate_limit: {{pool: backend}}}}
",
            "u".repeat(HEAVY_LENGTH - 10)
        ),
        Sharing::Plain => format!(
            "domain: {DOMAIN}\ndescriptors:\n  - {{key: user, value: '*', share_threshold: true, rate_limit: {limit}}}\n"
        ),
    }
}

/// A name without its last digit.
fn stem(user: &str) -> &str {
    &user[..user.len() - 1]
}

fn tree(limit: &str, global: &str) -> String {
    format!(
        "\
domain: {DOMAIN}
descriptors:
  - key: user
    rate_limit: {limit}
    descriptors:
      - key: path
        rate_limit: {limit}
  - key: generic_key
    value: global
    rate_limit: {global}
"
    )
}

/// The keys of the descriptors that Envoy's filter sends, or the module builds.
pub const FOR_PAGES: [&[&str]; 5] = [
    &["account"],
    &["account", "path"],
    &["remote_address"],
    &["path"],
    &["account", "method"],
];

fn for_pages(limit: &str, global: &str, descriptors: usize) -> String {
    format!(
        "\
domain: {DOMAIN}
authz: {{descriptors: {:?}}}
descriptors:
  - {{key: remote_address, rate_limit: {global}}}
  - {{key: path, rate_limit: {global}}}
  - key: account
    rate_limit: {limit}
    descriptors: [{{key: path, rate_limit: {limit}}}, {{key: method, rate_limit: {limit}}}]
",
        &FOR_PAGES[..descriptors]
    )
}

fn authz(limit: &str, traffic: &Traffic) -> String {
    format!(
        "\
domain: {DOMAIN}
descriptors:
  - key: account
    rate_limit: {limit}
authz:
  descriptors: [[account]]
  api_keys:
    header: x-api-key
    keys:
{}",
        api_keys(traffic)
    )
}

/// Each key has its own account, so that there are as many counters as with the other API.
fn api_keys(traffic: &Traffic) -> String {
    let line = |key| {
        let hash = hex::encode(Sha256::digest(traffic.user(key)));
        format!("      - {{sha256: \"{hash}\", id: k{key}, account: a{key}, plan: pro}}\n")
    };
    (0..traffic.keys).map(line).collect()
}

pub fn ratelimit(limit: Limit) -> Result<String> {
    ensure!(
        limit.window.as_secs() == 60,
        "only a limit per minute is written for envoyproxy/ratelimit"
    );
    let per_minute = |amount| format!("{{unit: minute, requests_per_unit: {amount}}}");
    Ok(tree(
        &per_minute(limit.amount),
        &per_minute(Limit::NEVER_REACHED.amount),
    ))
}

/// Limitador has no tree of descriptors: a limit names the values that it counts by.
pub fn limitador(limit: Limit, traffic: &Traffic) -> String {
    let rule = |index| {
        let variables: Vec<_> = descriptor(index, "")
            .iter()
            .map(|(key, _)| format!("descriptors[{index}].{key}"))
            .collect();
        format!(
            "\
- namespace: {DOMAIN}
  max_value: {}
  seconds: {}
  conditions: []
  variables: {variables:?}
",
            limit.amount,
            limit.window.as_secs(),
        )
    };
    (0..traffic.descriptors).map(rule).collect()
}
