//! Which servers are down. A change is logged once, however many queues see it. While Redis
//! flaps the log skips some, and catches up with how things stand.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::throttle::Throttle;

#[derive(Clone)]
pub struct Health {
    url: Arc<str>,
    down: Arc<Mutex<BTreeMap<String, Failure>>>,
    log: Arc<Mutex<Log>>,
}

#[derive(Default)]
struct Log {
    /// The failure that it last told of, unless it has since said that Redis is back.
    failure: Option<String>,
    downs: Throttle,
    ups: Throttle,
}

struct Failure {
    cause: String,
    witnesses: usize,
}

/// A server counts as down while one of these exists. To drop it is to stop using that server.
pub(super) struct Outage {
    health: Health,
    server: String,
}

impl Health {
    pub(super) fn new(url: String) -> Self {
        Self {
            url: url.into(),
            down: Arc::default(),
            log: Arc::default(),
        }
    }

    /// What began each present outage, if there are any.
    pub fn failure(&self) -> Option<String> {
        let down = self.down.lock();
        let causes: Vec<_> = down
            .values()
            .map(|failure| failure.cause.as_str())
            .collect();
        (!causes.is_empty()).then(|| causes.join("; "))
    }

    /// To be called after each change, and now and then.
    pub fn log_change(&self) {
        let mut log = self.log.lock();
        let failure = self.failure();
        match &failure {
            _ if failure == log.failure => return,
            Some(cause) if log.downs.is_due() => {
                tracing::warn!(redis = %self.url, cause, "Redis is down: its limits follow on_store_failure");
            }
            None if log.ups.is_due() => tracing::info!(redis = %self.url, "Redis is back"),
            _ => return,
        }
        log.failure = failure;
    }

    pub(super) fn outage(&self, server: &str, cause: &anyhow::Error) -> Outage {
        let first = || Failure {
            cause: format!("{cause:#}"),
            witnesses: 0,
        };
        self.down
            .lock()
            .entry(server.to_owned())
            .or_insert_with(first)
            .witnesses += 1;
        self.log_change();
        Outage {
            health: self.clone(),
            server: server.to_owned(),
        }
    }
}

impl Outage {
    /// The server answers again.
    pub fn end(self) {
        let health = self.health.clone();
        drop(self);
        health.log_change();
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        let mut down = self.health.down.lock();
        let Some(failure) = down.get_mut(&self.server) else {
            return;
        };
        failure.witnesses -= 1;
        if failure.witnesses == 0 {
            down.remove(&self.server);
        }
    }
}
