//! A thread that talks to Redis for some of the clients. The host's threads run each decision
//! themselves, and it finishes only what they leave behind.

use std::hash::BuildHasher;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use anyhow::Result;
use arc_swap::ArcSwap;
use bytes::Bytes;
use foldhash::fast::FixedState;
use futures_util::future::BoxFuture;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::authz::HttpRequest;
use crate::background;
use crate::limiter::Limiter;
use crate::model::{Decision, Lease, Origin, Request, StreamEnd};
use crate::server::{AnswerStyle, HttpAnswer, HttpRefusal};

const FINISH_TIMEOUT: Duration = Duration::from_secs(2);

pub type Workers = ArcSwap<Vec<Arc<Worker>>>;

pub struct Worker {
    limiter: Arc<Limiter>,
    style: AnswerStyle,
    runtime: Handle,
    left_behind: TaskTracker,
    /// After a new start, this one is not among them.
    current: Weak<Workers>,
}

pub enum TaskOutput {
    Answer(HttpAnswer, Option<HeldLease>),
    /// Weir was still starting.
    AskAgain,
}

/// A decision on its way. If it is dropped, it runs on elsewhere, and its lease goes back.
pub struct Task {
    future: Option<BoxFuture<'static, TaskOutput>>,
    worker: Option<Arc<Worker>>,
}

/// It goes back when it is dropped.
pub struct HeldLease {
    /// What the host has seen of the stream's end.
    pub end: StreamEnd,
    lease: Box<Lease>,
    domain: Bytes,
    worker: Arc<Worker>,
}

impl Worker {
    /// The receiver hears when it has finished, after `stop`.
    pub fn start(
        limiter: &Limiter,
        style: AnswerStyle,
        current: Weak<Workers>,
        stop: CancellationToken,
    ) -> Result<(Arc<Self>, oneshot::Receiver<()>)> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let limiter = {
            let _context = runtime.enter();
            limiter.for_this_thread()
        };
        let worker = Arc::new(Self {
            limiter,
            style,
            runtime: runtime.handle().clone(),
            left_behind: TaskTracker::new(),
            current,
        });
        let (finish, finished) = oneshot::channel();
        let own = worker.clone();
        background::spawn_thread("weir worker", move || {
            runtime.block_on(async {
                stop.cancelled().await;
                let _ = timeout(FINISH_TIMEOUT, own.finish()).await;
            });
            let _ = finish.send(());
        });
        Ok((worker, finished))
    }

    async fn finish(&self) {
        self.left_behind.close();
        self.left_behind.wait().await;
        self.limiter.counters().finish_writes().await;
    }

    /// One address keeps to one of them, or its next request could overtake the release of its slot.
    pub fn for_client<'a>(workers: &'a [Arc<Self>], peer: &[u8]) -> Option<&'a Arc<Self>> {
        let without_port = peer.rsplitn(2, |byte| *byte == b':').last();
        let hash = FixedState::default().hash_one(without_port) as usize;
        workers.get(hash.checked_rem(workers.len())?)
    }

    pub fn decide(self: &Arc<Self>, http: &HttpRequest) -> Task {
        let mut request = Request::new("", Vec::new());
        if self.limiter.observer.wants_origin() {
            request.origin = Some(Origin::read(|name| http.header(name.as_bytes())));
        }
        let Some(call) = self.limiter.identify(http, request) else {
            let answer = HttpAnswer::new(&Decision::default(), None, &self.style);
            return TaskOutput::Answer(answer, None).into();
        };
        let worker = self.clone();
        let decide = async move {
            let mut decision = worker.limiter.authorize(&call).await;
            let lease = decision.lease.take();
            let answer = HttpAnswer::new(&decision, Some(call.authz), &worker.style);
            let held = lease.map(|lease| HeldLease {
                end: StreamEnd::default(),
                lease,
                domain: call.request.domain,
                worker,
            });
            TaskOutput::Answer(answer, held)
        };
        Task {
            future: Some(Box::pin(decide)),
            worker: Some(self.clone()),
        }
    }

    /// The one that has taken its place, if it has stopped.
    fn successor(&self) -> Option<Arc<Self>> {
        let current = self
            .left_behind
            .is_closed()
            .then(|| self.current.upgrade())??;
        current.load().first().cloned()
    }

    fn leave_behind(&self, work: impl Future<Output: Send> + Send + 'static) {
        self.left_behind
            .spawn_on(async { drop(work.await) }, &self.runtime);
    }
}

impl Task {
    /// For one that needs no runtime, and may be dropped unfinished.
    pub(super) fn detached(future: impl Future<Output = TaskOutput> + Send + 'static) -> Self {
        Self {
            future: Some(Box::pin(future)),
            worker: None,
        }
    }

    pub(super) fn unavailable() -> Self {
        TaskOutput::Answer(HttpAnswer::refusal(HttpRefusal::unavailable()), None).into()
    }

    /// It never blocks. `waker` may be woken from any thread.
    pub fn poll(&mut self, waker: &Waker) -> Poll<TaskOutput> {
        // Out of its place, so that one which panics is not run again.
        let Some(mut future) = self.future.take() else {
            return Poll::Pending;
        };
        let _context = self.worker.as_ref().map(|worker| worker.runtime.enter());
        let outcome = future.as_mut().poll(&mut Context::from_waker(waker));
        if outcome.is_pending() {
            self.future = Some(future);
        }
        outcome
    }
}

impl From<TaskOutput> for Task {
    fn from(outcome: TaskOutput) -> Self {
        Self::detached(std::future::ready(outcome))
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if let (Some(future), Some(worker)) = (self.future.take(), &self.worker) {
            worker.leave_behind(future);
        }
    }
}

impl Drop for HeldLease {
    fn drop(&mut self) {
        if let Some(successor) = self.worker.successor() {
            self.worker = successor;
        }
        let (limiter, end) = (self.worker.limiter.clone(), self.end);
        let (domain, lease) = (self.domain.clone(), std::mem::take(&mut *self.lease));
        let mut work = Box::pin(async move { limiter.end_stream(&domain, lease, end).await });
        // Begun here, so that this client's next request finds the slot free.
        let _context = self.worker.runtime.enter();
        if work
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
            .is_pending()
        {
            self.worker.leave_behind(work);
        }
    }
}
