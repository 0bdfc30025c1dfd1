//! What the calls look like, and which keys they name.

use std::time::Duration;

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use clap::{Parser, value_parser};
use rand::distr::weighted::WeightedIndex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::api::Api;

pub const DOMAIN: &str = "bench";
/// How long Envoy waits for a decision by default.
pub const ENVOY_TIMEOUT: Duration = Duration::from_millis(20);

/// Stands for a key's digits in the template. It has room for any `u32`.
const BLANK: &str = "##########";

#[derive(Clone, Parser)]
#[command(next_help_heading = "Traffic")]
pub struct Traffic {
    /// How many different users call
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u32).range(1..))]
    pub keys: u32,
    /// Zipf exponent of the choice of user: 0 is uniform, 1 is typical of the web
    #[arg(long, default_value_t = 0.0)]
    pub skew: f64,
    /// Bytes in a user's name
    #[arg(long, default_value_t = 16, value_parser = at_least(BLANK.len()))]
    pub value_length: usize,
    /// HTTP/2 connections
    #[arg(long, default_value_t = 2, value_parser = at_least(1))]
    pub connections: usize,
    /// Calls in flight on each connection, in a closed loop
    #[arg(long, default_value_t = 64, value_parser = at_least(1))]
    pub in_flight: usize,
    /// Sent as `grpc-timeout`; a call that takes longer is reset, and is an error
    #[arg(long, default_value = "1s", value_parser = humantime::parse_duration)]
    pub timeout: Duration,

    /// For the choice of users.
    #[arg(skip)]
    pub seed: u64,
    #[arg(skip)]
    pub api: Api,
    #[arg(skip = DOMAIN)]
    pub domain: String,
    #[arg(skip = 1_usize)]
    pub descriptors: usize,
    #[arg(skip = "ratelimit")]
    pub authority: &'static str,
    #[arg(skip)]
    pub transport: Transport,
    #[arg(skip)]
    pub matching: Matching,
}

#[derive(Clone, Copy, Default)]
pub enum Transport {
    #[default]
    Tcp,
    Unix,
    Tls,
}

/// How a call finds its rule.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Matching {
    /// One rule covers every user.
    #[default]
    Key,
    /// Each user has a rule.
    Value,
    Glob,
    Regex,
    /// Users are known by their IPv6 addresses.
    Cidr,
}

impl Matching {
    /// A glob, regex or network covers the users who differ only in their last digit.
    pub const USERS_PER_PATTERN: u32 = 10;

    /// What takes the place of `BLANK`.
    fn digits(self, mut key: u32) -> [u8; BLANK.len()] {
        let mut text = if self == Self::Cidr {
            *b"0000:0000:"
        } else {
            *b"0000000000"
        };
        for digit in text.iter_mut().rev().filter(|it| it.is_ascii_digit()) {
            *digit += (key % 10) as u8;
            key /= 10;
        }
        text
    }
}

impl Default for Traffic {
    fn default() -> Self {
        Self::parse_from(["no options"])
    }
}

pub fn at_least(least: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least as u64..)
}

pub type Keys = Box<dyn Iterator<Item = u32>>;

impl Traffic {
    /// The same endless sequence every time, so that all services get the same calls.
    pub fn random_keys(&self) -> Result<Keys> {
        let random = SmallRng::seed_from_u64(self.seed);
        if self.skew == 0.0 {
            let uniform = rand::distr::Uniform::new(0, self.keys)?;
            return Ok(Box::new(random.sample_iter(uniform)));
        }
        let weights = (1..=self.keys).map(|rank| f64::from(rank).powf(-self.skew));
        let ranks = random.sample_iter(WeightedIndex::new(weights)?);
        Ok(Box::new(ranks.map(|rank| rank as u32)))
    }

    /// The user's name, address or API key that the calls for `key` carry.
    pub fn user(&self, key: u32) -> String {
        self.padded(&String::from_utf8_lossy(&self.matching.digits(key)))
    }

    fn padded(&self, digits: &str) -> String {
        match self.matching {
            Matching::Cidr => format!("2001:db8:{digits}:"),
            _ => "u".repeat(self.value_length - digits.len()) + digits,
        }
    }
}

/// A request that is encoded once. Each call copies it and fills in a key.
pub struct Template {
    request: Vec<u8>,
    blanks: Vec<usize>,
    matching: Matching,
}

impl Template {
    pub fn new(traffic: &Traffic) -> Self {
        let user = traffic.padded(BLANK);
        let request = traffic
            .api
            .request(&traffic.domain, traffic.descriptors, &user);
        let blanks = (0..request.len())
            .filter(|&at| request[at..].starts_with(BLANK.as_bytes()))
            .collect();
        Self {
            request,
            blanks,
            matching: traffic.matching,
        }
    }

    pub fn request(&self, key: u32) -> Vec<u8> {
        let digits = self.matching.digits(key);
        let mut request = self.request.clone();
        for &at in &self.blanks {
            request[at..at + digits.len()].copy_from_slice(&digits);
        }
        request
    }
}
