//! Threads that each run a single-threaded runtime, with their own connections to Envoy and Redis.
//! A work-stealing runtime doubles the CPU for each call.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::Grpc;
use crate::background;
use crate::net::{Accepted, Listener};

const WRITES_TIMEOUT: Duration = Duration::from_secs(2);
/// Their calls then get a turn, which bounds what is read ahead of the budget.
const SOCKETS_AT_ONCE: usize = 32;

pub struct Workers(Vec<Worker>);

struct Worker {
    inbox: mpsc::UnboundedSender<(Accepted, TaskTrackerToken)>,
    connections: TaskTracker,
    finished: oneshot::Receiver<()>,
}

impl Workers {
    /// `make` runs once on each worker's runtime.
    pub fn start(
        count: usize,
        make: impl Fn() -> Grpc + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let make = Arc::new(make);
        let start = |_| {
            // The listener's cap on connections bounds it.
            let (inbox, accepted) = mpsc::unbounded_channel();
            let (finish, finished) = oneshot::channel();
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .max_io_events_per_tick(SOCKETS_AT_ONCE)
                .build()?;
            let (make, connections) = (make.clone(), TaskTracker::new());
            let tracker = connections.clone();
            background::spawn_thread("worker", move || {
                runtime.block_on(async { work(Arc::new(make()), accepted, tracker).await });
                let _ = finish.send(());
            });
            Ok(Worker {
                inbox,
                connections,
                finished,
            })
        };
        (0..count).map(start).collect::<io::Result<_>>().map(Self)
    }

    /// Hands each connection to the worker that has fewest. Never returns.
    pub async fn accept_from(&self, listener: &Listener) {
        loop {
            let accepted = listener.accept().await;
            if let Some(worker) = self.0.iter().min_by_key(|worker| worker.connections.len()) {
                let _ = worker.inbox.send((accepted, worker.connections.token()));
            }
        }
    }

    /// Waits for the open connections to end.
    pub async fn finish(self) {
        let finishing: Vec<_> = self.0.into_iter().map(|worker| worker.finished).collect();
        futures_util::future::join_all(finishing).await;
    }
}

async fn work(
    grpc: Arc<Grpc>,
    mut accepted: mpsc::UnboundedReceiver<(Accepted, TaskTrackerToken)>,
    connections: TaskTracker,
) {
    while let Some((connection, token)) = accepted.recv().await {
        let Ok((stream, seat)) = connection.attach() else {
            continue;
        };
        let grpc = grpc.clone();
        tokio::spawn(async move {
            grpc.serve_connection(stream, seat).await;
            drop(token);
        });
    }
    connections.close();
    connections.wait().await;
    let _ = timeout(WRITES_TIMEOUT, grpc.limiter.counters().finish_writes()).await;
}
