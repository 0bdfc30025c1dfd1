//! Counters in Redis. A process has one `Redis`, which finds the servers, and each worker has a
//! `RedisStore`, with a lane to each of them.
//!
//! Weir routes and reconnects for itself. The redis crate's cluster client resends a command after
//! a lost reply, which would charge a call twice, and its other clients keep a connection to a
//! frozen or demoted server.

mod batch;
mod connect;
mod health;
mod lane;
mod roster;
mod routes;
mod topology;
mod url;
mod wait;
mod wire;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};

pub use connect::{Resolver, system_resolver};
pub use health::Health;
pub use routes::RedisStore;
pub use url::RedisUrl;
pub use wait::Wait;

use crate::model::Clock;
use crate::net::TlsFiles;

#[derive(Clone)]
pub struct RedisSettings {
    pub url: RedisUrl,
    /// Read for each new connection.
    pub password_file: Option<PathBuf>,
    pub sentinel_password: Option<String>,
    pub tls: TlsFiles,
    /// Starts every key.
    pub prefix: String,
    /// The longest that a call waits.
    pub timeout: Duration,
    /// A manual clock stands in for Redis's own.
    pub clock: Clock,
    pub resolver: Resolver,
}

impl RedisSettings {
    pub fn new(url: RedisUrl, timeout: Duration, clock: Clock) -> Self {
        let (tls, prefix, resolver) = (TlsFiles::default(), String::new(), system_resolver());
        Self {
            url,
            password_file: None,
            sentinel_password: None,
            tls,
            prefix,
            timeout,
            clock,
            resolver,
        }
    }
}

pub struct Redis {
    pub settings: RedisSettings,
    pub health: Health,
    /// `None` until a server has been reached.
    topology: watch::Sender<Option<Arc<topology::Topology>>>,
    /// Raised by a lane that has reason to think that the topology is out of date.
    refresh_wanted: Notify,
}

impl Redis {
    /// Returns once the first search for servers has ended, well or badly. It goes on in the background.
    pub async fn start(settings: RedisSettings) -> Arc<Self> {
        let health = Health::new(settings.url.to_string());
        let redis = Arc::new(Self {
            settings,
            health,
            topology: watch::Sender::new(None),
            refresh_wanted: Notify::new(),
        });
        let mut discovery = topology::Discovery::new(redis.clone());
        discovery.refresh().await;
        tokio::spawn(discovery.keep_watch());
        redis
    }
}
