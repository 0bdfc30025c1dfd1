//! The way to Redis. A process has one `Redis` for each URL, which finds the servers. Each thread
//! has a `RedisClient`, with a queue to each of them.
//!
//! Weir routes and reconnects for itself. The redis crate's cluster client resends a command after
//! a lost reply, which would charge a call twice, and its other clients keep a connection to a
//! frozen or demoted server.

mod batch;
mod client;
mod connect;
mod discovery;
mod fleet;
mod health;
mod latency;
mod log;
mod queue;
mod reply;
mod script;
mod server;
mod survey;
mod topology;
mod url;
mod wire;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};

pub use self::batch::CheckGroup;
pub use self::client::{RedisClient, Sent, ServerMap, Unanswered};
pub use self::connect::{Network, SystemNetwork};
use self::discovery::Discovery;
use self::health::Health;
pub use self::latency::Outlook;
pub use self::log::SharedLog;
pub use self::reply::{Reply, Shown, Snapshot};
use self::server::Servers;
pub use self::server::{Eviction, ServerState};
use self::topology::Topology;
pub use self::url::RedisUrl;
use crate::background;
use crate::model::{Clock, Millis};
use crate::net::TlsFiles;

/// Where a Redis is, and how to talk to it.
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
    /// Stands in for Redis's own clock.
    pub virtual_clock: Option<Clock>,
    pub network: Arc<dyn Network>,
}

impl RedisSettings {
    pub fn new(url: RedisUrl, timeout: Duration) -> Self {
        Self {
            url,
            password_file: None,
            sentinel_password: None,
            tls: TlsFiles::default(),
            prefix: String::new(),
            timeout,
            virtual_clock: None,
            network: Arc::new(SystemNetwork),
        }
    }
}

pub struct Redis {
    pub settings: RedisSettings,
    pub health: Health,
    servers: Servers,
    /// `None` until a server has been reached.
    topology: watch::Sender<Option<Arc<Topology>>>,
    /// Raised by a queue that has reason to think that the topology is out of date.
    refresh_wanted: Notify,
}

impl Redis {
    /// Returns once the first search for servers has ended, well or badly. It goes on in the background.
    pub async fn start(settings: RedisSettings, clock: Clock) -> Arc<Self> {
        let redis = Arc::new(Self {
            health: Health::new(settings.url.to_string()),
            settings,
            servers: Servers::new(clock),
            topology: watch::Sender::new(None),
            refresh_wanted: Notify::new(),
        });
        let mut discovery = Discovery::new(redis.clone());
        discovery.refresh().await;
        background::spawn("finding Redis's servers", discovery.keep_watch());
        redis
    }

    /// What its clock shows, as far as this replica knows.
    pub fn time(&self) -> Millis {
        self.settings
            .virtual_clock
            .as_ref()
            .map_or_else(|| self.servers.time(), Clock::now)
    }

    pub fn eviction(&self) -> Eviction {
        self.servers.eviction()
    }
}
