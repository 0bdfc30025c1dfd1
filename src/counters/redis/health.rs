//! Which servers are down. A change is logged once, however many queues see it.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Clone)]
pub struct Health {
    url: Arc<str>,
    down: Arc<Mutex<BTreeMap<String, Failure>>>,
}

struct Failure {
    cause: String,
    witnesses: usize,
}

/// A server counts as down while one of these exists. To drop it is to stop using that server.
pub(super) struct Outage {
    health: Health,
    server: String,
    is_over: bool,
}

impl Health {
    pub(super) fn new(url: String) -> Self {
        Self {
            url: url.into(),
            down: Arc::default(),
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

    pub(super) fn outage(&self, server: &str, cause: &anyhow::Error) -> Outage {
        let mut down = self.down.lock();
        let failure = down.entry(server.to_owned()).or_insert_with(|| {
            let cause = format!("{cause:#}");
            tracing::warn!(redis = %self.url, cause, "Redis is down: its limits follow on_store_failure");
            Failure { cause, witnesses: 0 }
        });
        failure.witnesses += 1;
        Outage {
            health: self.clone(),
            server: server.to_owned(),
            is_over: false,
        }
    }
}

impl Outage {
    /// The server answers again.
    pub fn end(mut self) {
        self.is_over = true;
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
            if self.is_over {
                tracing::info!(redis = %self.health.url, server = self.server, "Redis is back");
            }
        }
    }
}
