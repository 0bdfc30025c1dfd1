//! Weir inside another program's process, as the Envoy module runs it. The host's own threads
//! decide, and never wait: what must wait is a `Task`, which wakes them. It promises no stable API.

mod instance;
mod ports;
mod settings;
mod worker;

use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use anyhow::Result;
use parking_lot::Mutex;
use tokio_util::sync::DropGuard;

use self::instance::Instance;
pub use self::settings::Settings;
pub use self::worker::{HeldLease, Task, TaskOutput};
pub use crate::authz::HttpRequest;
/// For the module's tests of a task that dies.
#[doc(hidden)]
pub use crate::background::spawn_thread;
pub use crate::model::StreamEnd;
pub use crate::server::{Header, Headers, HttpAction, HttpAnswer, HttpRefusal};
use crate::throttle::Throttle;

/// It stops when the last of its holders lets go.
pub struct Weir {
    instance: Arc<Instance>,
    _stop: DropGuard,
}

struct Started {
    settings: Settings,
    weir: Weak<Weir>,
    instance: Arc<Instance>,
    thread: JoinHandle<()>,
}

static STARTED: Mutex<Vec<Started>> = Mutex::new(Vec::new());

impl Weir {
    /// Those who give the same settings share one, with its counters. It reads files, but waits
    /// for no server.
    pub fn start(settings: Settings) -> Result<Arc<Self>> {
        let mut all = STARTED.lock();
        all.retain(|started| !started.thread.is_finished());
        let mut alike = all.iter().filter(|started| started.settings == settings);
        if let Some(weir) = alike.find_map(|started| started.weir.upgrade()) {
            return Ok(weir);
        }
        let (instance, thread) = Instance::start(settings.options()?)?;
        let weir = Arc::new(Self {
            instance: instance.clone(),
            _stop: instance.stop.clone().drop_guard(),
        });
        all.push(Started {
            settings,
            weir: Arc::downgrade(&weir),
            instance,
            thread,
        });
        Ok(weir)
    }

    /// It opens no socket.
    pub fn validate(settings: &Settings) -> Result<()> {
        settings.options()?.validate()
    }

    pub fn decide(&self, request: &HttpRequest) -> Task {
        self.instance.decide(request)
    }

    /// With 503, for a fault that the host has found.
    pub fn refuse(reason: &str) -> Task {
        static REFUSALS: Throttle = Throttle::new();
        if REFUSALS.is_due() {
            tracing::error!("refusing requests with 503: {reason}");
        }
        Task::unavailable()
    }

    /// Before the process exits: waits a few seconds at most, while each tells Redis its last hits.
    pub fn stop_all() {
        let all = std::mem::take(&mut *STARTED.lock());
        for started in &all {
            started.instance.stop.cancel();
        }
        for started in all {
            let _ = started.thread.join();
        }
        instance::flush_logs();
    }
}
