//! One worker's queue and connection to one server, with its circuit breaker. Calls that arrive
//! while batches are in flight form the next one. There is no timer, so an idle lane adds no delay.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use futures_util::stream::{FuturesUnordered, StreamExt};
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use tokio::sync::{Notify, oneshot};
use tokio::time::{sleep, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::batch::{BatchSender, Delivery, Fault, Job};
use super::connect::{Connection, Node, with_timeout};
use super::topology::Grouping;
use super::wire::spare_key;
use super::{Redis, Wait};
use crate::model::{Action, Algorithm, Check, Few, Limit, Reading, Unanswered, Unit};

/// With two, Weir and Redis work at the same time. It also bounds the calls left in doubt by a failure.
const BATCHES_IN_FLIGHT: usize = 2;
/// Full batches gain nothing by waiting, and a distant Redis needs more of them under way.
const FULL_BATCHES_IN_FLIGHT: usize = 16;
/// Keeps a script to about a millisecond of Redis's time.
const BATCH_CHECKS: usize = 256;
const MAX_WAITING_CHECKS: usize = 32_768;
/// A connection with no reply for this long is replaced...
const STALL: Duration = Duration::from_millis(500);
/// ...and the breaker opens only if the new one does not work within this time.
const GRACE: Duration = Duration::from_millis(250);
const PAUSE_BETWEEN_PROBES: Duration = Duration::from_millis(100);
const IDLE_PROBE: Duration = Duration::from_secs(1);

const NOT_RUN: Fault = Fault::Unanswered(Unanswered::NotRun);
const IN_DOUBT: Fault = Fault::Unanswered(Unanswered::InDoubt);

pub(super) struct NodeQueue {
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

struct Shared {
    redis: Arc<Redis>,
    node: Node,
    queue: Mutex<Queue>,
    work: Notify,
    sender: BatchSender,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    checks: usize,
    /// How many jobs have ever left. It tells a caller who gives up whether its job was sent.
    taken: u64,
    /// The breaker is open: calls are refused at once.
    down: bool,
    server: Option<MultiplexedConnection>,
}

impl NodeQueue {
    pub fn open(redis: Arc<Redis>, node: Node) -> Self {
        let shared = Arc::new(Shared {
            redis,
            node,
            queue: Mutex::default(),
            work: Notify::new(),
            sender: BatchSender::new(),
        });
        Self {
            _task: AbortOnDropHandle::new(tokio::spawn(shared.clone().run())),
            shared,
        }
    }

    pub fn node(&self) -> &Node {
        &self.shared.node
    }

    /// For commands other than the script, while the server is up.
    pub fn server(&self) -> Option<MultiplexedConnection> {
        self.shared.queue.lock().server.clone()
    }

    pub async fn ask(
        &self,
        checks: &[Check],
        delivery: Delivery,
        wait: &Wait,
    ) -> Result<Few<Reading>, Fault> {
        let (reply, mut answer) = oneshot::channel();
        let place = {
            let mut queue = self.shared.queue.lock();
            if queue.down || queue.checks >= MAX_WAITING_CHECKS {
                return Err(NOT_RUN);
            }
            queue.checks += checks.len();
            queue.jobs.push_back(Job {
                checks: checks.into(),
                delivery,
                reply,
            });
            queue.taken + queue.jobs.len() as u64
        };
        self.shared.work.notify_one();
        match timeout_at(wait.deadline.into(), &mut answer).await {
            Ok(answer) => answer.unwrap_or(Err(IN_DOUBT)),
            Err(_) => {
                let queue = self.shared.queue.lock();
                if place > queue.taken {
                    // Under the lock, so that the job is sure to be left out.
                    answer.close();
                    return Err(NOT_RUN);
                }
                wait.keep(checks, answer);
                Err(IN_DOUBT)
            }
        }
    }
}

impl Shared {
    async fn run(self: Arc<Self>) {
        loop {
            let mut connection = self.reconnect().await;
            let connected = Instant::now();
            self.queue.lock().server = Some(connection.commands.clone());
            self.redis.health.note_connection();
            let error = self.carry(&mut connection).await;
            self.queue.lock().server = None;
            drop(connection);
            self.note(&error);
            sleep(PAUSE_BETWEEN_PROBES.saturating_sub(connected.elapsed())).await;
        }
    }

    fn note(&self, error: &anyhow::Error) {
        tracing::debug!(server = %self.node, error = format!("{error:#}"), "Redis failed");
        metrics::counter!("weir_redis_errors_total").increment(1);
        self.redis.refresh_wanted.notify_one();
    }

    /// Returns a connection that has just counted something. Unless that is quick, the breaker
    /// is open meanwhile.
    async fn reconnect(&self) -> Connection {
        let mut first = pin!(self.connect());
        let early = timeout(GRACE.max(self.redis.settings.timeout), &mut first).await;
        let cause = match &early {
            Ok(Ok(_)) => None,
            Ok(Err(error)) => Some(anyhow!("{}: {error:#}", self.node)),
            Err(_) => Some(anyhow!("{}: no answer", self.node)),
        };
        let _outage = cause.map(|cause| {
            self.open_breaker();
            self.redis.health.outage(&cause)
        });
        let mut attempt = if let Ok(attempt) = early {
            attempt
        } else {
            first.await
        };
        loop {
            match attempt {
                Ok(connection) => {
                    self.queue.lock().down = false;
                    return connection;
                }
                Err(error) => self.note(&error),
            }
            sleep(PAUSE_BETWEEN_PROBES).await;
            attempt = self.connect().await;
        }
    }

    fn open_breaker(&self) {
        let mut queue = self.queue.lock();
        (queue.down, queue.checks) = (true, 0);
        queue.taken += queue.jobs.len() as u64;
        for job in queue.jobs.drain(..) {
            let _ = job.reply.send(Err(NOT_RUN));
        }
    }

    async fn connect(&self) -> Result<Connection> {
        with_timeout(async {
            let connection = self.redis.settings.connect(&self.node).await?;
            self.sender
                .send(
                    &self.redis.settings,
                    connection.commands.clone(),
                    self.probe(),
                )
                .await?;
            Ok(connection)
        })
        .await
    }

    /// A write, since a replica and a server out of memory both answer PING.
    fn probe(&self) -> Vec<Job> {
        let topology = self.redis.topology.borrow();
        let tag = topology
            .iter()
            .find_map(|topology| topology.owners.iter().position(|owner| *owner == self.node));
        let limit = Limit::new(Algorithm::SlidingWindow, 1, Unit::Second.into());
        let checks = [Check::upkeep(
            spare_key(tag.unwrap_or(0)),
            limit,
            Action::Reset,
        )][..]
            .into();
        vec![Job {
            checks,
            delivery: Delivery::With(Grouping::Any),
            reply: oneshot::channel().0,
        }]
    }

    /// Sends batches until something goes wrong.
    async fn carry(&self, connection: &mut Connection) -> anyhow::Error {
        let settings = &self.redis.settings;
        let send = |jobs| {
            let trip = self
                .sender
                .send(settings, connection.commands.clone(), jobs);
            async {
                timeout(STALL.max(settings.timeout), trip)
                    .await
                    .ok()
                    .context("no answer")?
            }
        };
        let mut in_flight = FuturesUnordered::new();
        loop {
            while let Some(jobs) = self.next_batch(in_flight.len()) {
                in_flight.push(send(jobs));
            }
            tokio::select! {
                biased;
                Some(sent) = in_flight.next() => if let Err(error) = sent { return error },
                _ = &mut connection.driver => return anyhow!("the server hung up"),
                () = self.work.notified() => {}
                () = sleep(IDLE_PROBE), if in_flight.is_empty() => in_flight.push(send(self.probe())),
            }
        }
    }

    /// Leaves out the jobs whose callers have given up.
    fn next_batch(&self, in_flight: usize) -> Option<Vec<Job>> {
        let mut queue = self.queue.lock();
        if in_flight
            >= if queue.checks >= BATCH_CHECKS {
                FULL_BATCHES_IN_FLIGHT
            } else {
                BATCHES_IN_FLIGHT
            }
        {
            return None;
        }
        let (mut batch, mut checks) = (Vec::with_capacity(queue.jobs.len().min(BATCH_CHECKS)), 0);
        while checks < BATCH_CHECKS
            && let Some(job) = queue.jobs.pop_front()
        {
            queue.taken += 1;
            queue.checks -= job.checks.len();
            if !job.reply.is_closed() {
                checks += job.checks.len();
                batch.push(job);
            }
        }
        (!batch.is_empty()).then_some(batch)
    }
}
