//! Which servers are down. A change is logged once, however many queues see it. While Redis
//! flaps the log skips some, and catches up with how things stand.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use redis::{ErrorKind, RedisError};
use tokio::time::Instant;

use super::batch::Refusal;
use crate::throttle::Throttle;

/// A server that takes connections but refuses this many scripts, none long after the last, is
/// failing. That shows for a while after each.
const REPEATED_REFUSALS: u32 = 3;
const LONG_AFTER: Duration = Duration::from_secs(600);
const REFUSAL_SHOWS_FOR: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Health {
    url: Arc<str>,
    down: Arc<Mutex<BTreeMap<String, Failure>>>,
    refusals: Arc<Mutex<Option<Refusals>>>,
    contact: Arc<Mutex<Contact>>,
    log: Arc<Mutex<Log>>,
}

struct Refusals {
    count: u32,
    latest: String,
    at: Instant,
}

#[derive(Default)]
enum Contact {
    #[default]
    NoneYet,
    /// No server has ever counted anything, and waiting will not mend that.
    Mistaken(String),
    Made,
}

/// A wrong setting, as opposed to an outage.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Mistake(pub String);

pub(super) fn is_mistake(error: &anyhow::Error) -> bool {
    // Errors from inside scripts and from TLS reach here only as text.
    const SIGNS: [&str; 10] = [
        "NOAUTH",
        "WRONGPASS",
        "NOPERM",
        "NoPerm",
        "user executing the script",
        "ACL failure",
        "invalid peer certificate",
        "fatal alert",
        "DB index is out of range",
        "refused to switch database",
    ];
    let text = format!("{error:#}");
    let is_login = |error: &RedisError| error.kind() == ErrorKind::AuthenticationFailed;
    error.is::<Mistake>()
        || error.downcast_ref().is_some_and(is_login)
        || SIGNS.iter().any(|sign| text.contains(sign))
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
            refusals: Arc::default(),
            contact: Arc::default(),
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
        (!causes.is_empty())
            .then(|| causes.join("; "))
            .or_else(|| self.repeated_refusal())
    }

    fn repeated_refusal(&self) -> Option<String> {
        let refusals = self.refusals.lock();
        let Refusals { count, latest, at } = refusals.as_ref()?;
        let shows = *count >= REPEATED_REFUSALS && at.elapsed() < REFUSAL_SHOWS_FOR;
        shows.then(|| format!("it keeps refusing scripts: {latest}"))
    }

    /// Why Redis has never once answered, if Weir's settings are to blame.
    pub fn mistake(&self) -> Option<String> {
        match &*self.contact.lock() {
            Contact::Mistaken(cause) => Some(cause.clone()),
            Contact::NoneYet | Contact::Made => None,
        }
    }

    pub(super) fn note_answer(&self) {
        *self.contact.lock() = Contact::Made;
    }

    pub(super) fn note_error(&self, error: &anyhow::Error) {
        let mut contact = self.contact.lock();
        if matches!(*contact, Contact::Made) || !is_mistake(error) {
            return;
        }
        let cause = format!("{error:#}");
        if matches!(*contact, Contact::NoneYet) {
            tracing::error!(redis = %self.url, cause, "Redis has never answered, and waiting will not help: check Weir's password, certificates and ACL");
        }
        *contact = Contact::Mistaken(cause);
    }

    pub(super) fn note_refusal(&self, refusal: &Refusal) {
        let mut refusals = self.refusals.lock();
        let earlier = refusals
            .take()
            .filter(|earlier| earlier.at.elapsed() < LONG_AFTER);
        *refusals = Some(Refusals {
            count: earlier.map_or(1, |earlier| earlier.count.saturating_add(1)),
            latest: refusal.to_string(),
            at: Instant::now(),
        });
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
        // The outage accounts for them.
        *self.refusals.lock() = None;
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
