use std::sync::Arc;

use tokio::sync::watch;

/// Whether every server answers. A change is logged once, however many lanes see it.
#[derive(Clone)]
pub struct Health {
    url: Arc<str>,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    outages: usize,
    cause: String,
    closing: bool,
}

/// Redis counts as down while one of these exists.
pub(super) struct Outage(Health);

impl Health {
    pub(super) fn new(url: String) -> Self {
        Self {
            url: url.into(),
            state: watch::Sender::default(),
        }
    }

    pub fn is_down(&self) -> bool {
        self.state.borrow().outages > 0
    }

    /// What began the present outage, if there is one.
    pub fn failure(&self) -> Option<String> {
        let state = self.state.borrow();
        (state.outages > 0).then(|| state.cause.clone())
    }

    /// Waits until some lane has a new connection.
    pub async fn connected(&self) {
        let _ = self.state.subscribe().changed().await;
    }

    pub(super) fn note_connection(&self) {
        self.state.send_modify(|_| {});
    }

    /// From here on an outage ends because Weir does, which is no recovery.
    pub fn close(&self) {
        self.state.send_modify(|state| state.closing = true);
    }

    pub(super) fn outage(&self, cause: &anyhow::Error) -> Outage {
        self.state.send_if_modified(|state| {
            if state.outages == 0 {
                state.cause = format!("{cause:#}");
                tracing::warn!(redis = %self.url, cause = state.cause, "Redis is down: limits follow on_store_failure");
            }
            state.outages += 1;
            false
        });
        Outage(self.clone())
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        self.0.state.send_if_modified(|state| {
            state.outages -= 1;
            if state.outages == 0 && !state.closing {
                tracing::info!(redis = %self.0.url, "Redis is back");
            }
            false
        });
    }
}
