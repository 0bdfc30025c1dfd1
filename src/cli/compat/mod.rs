//! Everything that is particular to running in envoyproxy/ratelimit's place.

mod env;
mod launch;
mod pages;
mod redis;
mod settings;
mod stats;
mod statsd;

pub use self::launch::{Launch, http_address};
pub use self::pages::StatsPages;
pub use self::settings::as_ratelimit;
use self::statsd::Statsd;
use crate::counters::redis::RedisUrl;
use crate::net::Address;
use crate::source::RulePath;
use crate::telemetry::TraceSettings;

/// Settings that have no flag, and come only from that program's variables.
#[derive(Default)]
pub struct CompatOptions {
    pub as_ratelimit: bool,
    /// Beside those of `--rules`.
    pub rule_folder: Option<RulePath>,
    /// A server may answer that there are no rules.
    pub takes_no_rules: bool,
    pub rules_server_name: Option<String>,
    pub xds_metadata: Vec<(String, String)>,
    pub xds_headers: http::HeaderMap,
    pub all_quotas: bool,
    pub header_names: Option<[http::HeaderName; 3]>,
    pub omits_body: bool,
    pub echoes_request: bool,
    pub debug: Option<Address>,
    /// The address and the path.
    pub metrics: Option<(Address, String)>,
    pub statsd: Option<Statsd>,
    /// With its Sentinels' password.
    pub per_second_redis: Option<(RedisUrl, Option<String>)>,
    pub near_limit: Option<f32>,
    pub traces: TraceSettings,
    pub warnings: Vec<String>,
}
