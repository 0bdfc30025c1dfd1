//! One thread's queue and connection to one server, with its circuit breaker. Calls that arrive
//! while batches are in flight form the next one. There is no timer, so an idle queue adds no delay.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::stream::{FuturesUnordered, StreamExt};
use parking_lot::Mutex;
use rand::seq::IteratorRandom;
use redis::aio::MultiplexedConnection;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::batch::{BatchSender, CheckGroup, Delivery, Fault, Job};
use super::connect::{CONNECT_TIMEOUT, Connection, Node, with_timeout};
use super::latency::Latency;
use super::server::Server;
use super::topology::Grouping;
use super::wire::spare_key;
use super::{Outlook, Redis, Reply, Unanswered};
use crate::background;
use crate::model::{Action, Algorithm, Check, CounterKey, Few, Limit, Unit};
use crate::throttle::Throttle;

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
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(100);
/// An attempt that hears nothing is joined by another, so that replicas all return at about one time.
const PAUSE_IN_SILENCE: Duration = Duration::from_millis(250);
const IDLE_PROBE: Duration = Duration::from_secs(1);
/// While the server's pace is changing.
const QUICK_PROBE: Duration = Duration::from_millis(10);

pub(super) struct NodeQueue {
    link: Arc<Link>,
    _task: AbortOnDropHandle<()>,
}

/// What callers share with the task that has the connection.
struct Link {
    redis: Arc<Redis>,
    server: Arc<Server>,
    state: Mutex<State>,
    work: Notify,
    sender: BatchSender,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    checks: usize,
    /// How many jobs have ever left. It tells a caller who gives up whether its job was sent.
    taken: u64,
    /// The breaker is open: calls are refused at once.
    down: bool,
    connection: Option<MultiplexedConnection>,
    latency: Latency,
}

/// A job's place in a queue.
pub(super) struct Ticket {
    queue: Arc<NodeQueue>,
    position: u64,
    replies: oneshot::Receiver<Result<Few<Reply>, Fault>>,
}

impl Ticket {
    pub async fn replies(&mut self) -> Result<Few<Reply>, Fault> {
        let dropped = Err(Fault::Unanswered(Unanswered::InDoubt));
        (&mut self.replies).await.unwrap_or(dropped)
    }

    pub fn withdraw(&mut self) -> bool {
        // Under the lock, so that the job is sure to be left out.
        let state = self.queue.link.state.lock();
        let is_waiting = self.position > state.taken;
        if is_waiting {
            self.replies.close();
        }
        is_waiting
    }

    pub fn into_queue(self) -> Arc<NodeQueue> {
        self.queue
    }
}

impl NodeQueue {
    pub fn open(redis: Arc<Redis>, node: Node) -> Self {
        let link = Arc::new(Link {
            server: redis.servers.get(node),
            redis,
            state: Mutex::default(),
            work: Notify::new(),
            sender: BatchSender::new(),
        });
        let task = background::spawn("a connection to Redis", link.clone().run());
        Self {
            link,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub fn node(&self) -> &Node {
        &self.link.server.node
    }

    pub fn server(&self) -> &Server {
        &self.link.server
    }

    /// For scripts other than the one that counts, while the server is up.
    pub fn connection(&self) -> Option<MultiplexedConnection> {
        self.link.state.lock().connection.clone()
    }

    pub fn quickest_trip(&self) -> Duration {
        self.link.state.lock().latency.quickest()
    }

    pub fn outlook(&self, now: Instant, deadline: Instant) -> Outlook {
        let state = self.link.state.lock();
        if state.down {
            return Outlook::Down;
        }
        state.latency.outlook(state.checks, now, deadline)
    }

    pub fn is_answering(&self, now: Instant) -> bool {
        self.connection().is_some() && self.outlook(now, now).is_answering()
    }

    /// `None` if the breaker is open or the queue is full.
    pub fn push(self: &Arc<Self>, group: CheckGroup, delivery: Delivery) -> Option<Ticket> {
        let (reply, replies) = oneshot::channel();
        let mut state = self.link.state.lock();
        if state.down || state.checks >= MAX_WAITING_CHECKS {
            return None;
        }
        state.checks += group.checks.len();
        state.jobs.push_back(Job {
            group,
            delivery,
            reply,
        });
        let position = state.taken + state.jobs.len() as u64;
        drop(state);
        self.link.work.notify_one();
        Some(Ticket {
            queue: self.clone(),
            position,
            replies,
        })
    }

    /// Asks the server who it is and what it has evicted, unless it has said so since `since`.
    pub async fn check_server(&self, since: Instant) -> Result<()> {
        let connection = self.connection().context("not connected")?;
        with_timeout(self.link.check_server(connection, since)).await
    }
}

impl Link {
    async fn run(self: Arc<Self>) {
        // A first connection to a distant server takes longer than `GRACE`, and that is no outage.
        let mut grace = CONNECT_TIMEOUT;
        loop {
            let mut connection = self.reconnect(grace).await;
            grace = GRACE;
            let connected = Instant::now();
            let error = self.carry(&mut connection).await;
            self.state.lock().connection = None;
            drop(connection);
            self.server.note_lost_connection();
            self.note(&error);
            if let Some(refusal) = error.downcast_ref() {
                self.redis.health.note_refusal(refusal);
            }
            sleep(PAUSE_AFTER_REFUSAL.saturating_sub(connected.elapsed())).await;
        }
    }

    fn note(&self, error: &anyhow::Error) {
        static FAILURES: Throttle = Throttle::new();
        if FAILURES.is_due() {
            tracing::debug!(server = %self.server.node, error = format!("{error:#}"), "Redis failed");
        }
        metrics::counter!("weir_redis_errors_total").increment(1);
        self.redis.health.note_error(error);
        self.redis.refresh_wanted.notify_one();
    }

    /// Returns a connection that has just counted something. If that takes longer than `grace`,
    /// the breaker is open meanwhile.
    async fn reconnect(&self, grace: Duration) -> Connection {
        let mut first = pin!(self.connect());
        let cause = match timeout(grace.max(self.redis.settings.timeout), &mut first).await {
            Ok(Ok(connection)) => return self.close_breaker(connection),
            Ok(Err(error)) => error,
            Err(_) => anyhow!("no answer"),
        };
        self.open_breaker();
        self.note(&cause);
        let node = self.server.node.to_string();
        let outage = self
            .redis
            .health
            .outage(&node, &cause.context(node.clone()));
        let connection = self.keep_connecting().await;
        outage.end();
        self.close_breaker(connection)
    }

    async fn keep_connecting(&self) -> Connection {
        let mut attempts = FuturesUnordered::new();
        let mut next_attempt = Instant::now() + PAUSE_AFTER_REFUSAL;
        loop {
            tokio::select! {
                biased;
                Some(attempt) = attempts.next() => match attempt {
                    Ok(connection) => return connection,
                    Err(error) => {
                        self.note(&error);
                        next_attempt = next_attempt.min(Instant::now() + PAUSE_AFTER_REFUSAL);
                    }
                },
                () = tokio::time::sleep_until(next_attempt) => {
                    attempts.push(self.connect());
                    next_attempt = Instant::now() + PAUSE_IN_SILENCE;
                }
            }
        }
    }

    fn open_breaker(&self) {
        let mut state = self.state.lock();
        (state.down, state.checks) = (true, 0);
        state.taken += state.jobs.len() as u64;
        for job in state.jobs.drain(..) {
            let _ = job.reply.send(Err(Fault::Unanswered(Unanswered::NotRun)));
        }
    }

    fn close_breaker(&self, connection: Connection) -> Connection {
        self.redis.health.note_answer();
        let mut state = self.state.lock();
        state.down = false;
        state.connection = Some(connection.commands.clone());
        state.latency = Latency::default();
        connection
    }

    async fn connect(&self) -> Result<Connection> {
        let settings = &self.redis.settings;
        with_timeout(async {
            let connection = settings.connect(&self.server.node).await?;
            self.sender
                .send(&self.redis, connection.commands.clone(), self.probe())
                .await?;
            // Before any call, so that none is decided by a server that has lost its counters.
            self.server
                .check(&self.redis, connection.commands.clone(), self.spare_key())
                .await?;
            Ok(connection)
        })
        .await
    }

    async fn check_server(&self, connection: MultiplexedConnection, since: Instant) -> Result<()> {
        let mut checked_at = self.server.checked_at.lock().await;
        if checked_at.is_none_or(|checked_at| checked_at <= since) {
            let started = Instant::now();
            self.server
                .check(&self.redis, connection, self.spare_key())
                .await?;
            *checked_at = Some(started);
        }
        Ok(())
    }

    /// A key that this server holds, and no descriptor has.
    fn spare_key(&self) -> CounterKey {
        let topology = self.redis.topology.borrow();
        let is_mine = |owner: &Option<Node>| owner.as_ref() == Some(&self.server.node);
        let Some(cluster) = topology.as_ref().filter(|topology| topology.is_cluster) else {
            return spare_key(0);
        };
        // At random, since the server may refuse any one of its slots.
        let tags = cluster
            .owners
            .iter()
            .enumerate()
            .filter(|(_, owner)| is_mine(owner));
        spare_key(tags.choose(&mut rand::rng()).map_or(0, |(tag, _)| tag))
    }

    /// A write, since a replica and a server out of memory both answer PING.
    fn probe(&self) -> Vec<Job> {
        let limit = Limit::new(Algorithm::SlidingWindow, 1, Unit::Second.into());
        vec![Job {
            group: CheckGroup::new([Check::upkeep(self.spare_key(), limit, Action::Reset)].into()),
            delivery: Delivery::With(Grouping::Any),
            reply: oneshot::channel().0,
        }]
    }

    /// Sends batches until something goes wrong.
    async fn carry(&self, connection: &mut Connection) -> anyhow::Error {
        let settings = &self.redis.settings;
        let send = |jobs: Vec<Job>| {
            let checks = jobs.iter().map(|job| job.group.checks.len()).sum();
            self.state.lock().latency.batch_left(checks, Instant::now());
            let trip = self
                .sender
                .send(&self.redis, connection.commands.clone(), jobs);
            async {
                timeout(STALL.max(settings.timeout), trip)
                    .await
                    .ok()
                    .context("no answer")?
            }
        };
        let mut in_flight = FuturesUnordered::new();
        let mut idle_probe = QUICK_PROBE;
        loop {
            while let Some(jobs) = self.next_batch(in_flight.len()) {
                in_flight.push(send(jobs));
            }
            tokio::select! {
                biased;
                Some(sent) = in_flight.next() => {
                    if let Err(error) = sent {
                        return error;
                    }
                    let latency = &mut self.state.lock().latency;
                    latency.batch_returned(BATCH_CHECKS, Instant::now());
                    idle_probe = if latency.is_changing() { QUICK_PROBE } else { IDLE_PROBE };
                }
                _ = &mut connection.driver => return anyhow!("the server hung up"),
                () = self.work.notified() => {}
                () = sleep(idle_probe), if in_flight.is_empty() => in_flight.push(send(self.probe())),
            }
        }
    }

    /// Leaves out the jobs whose callers have given up.
    fn next_batch(&self, in_flight: usize) -> Option<Vec<Job>> {
        let mut state = self.state.lock();
        let most_in_flight = if state.checks >= BATCH_CHECKS {
            FULL_BATCHES_IN_FLIGHT
        } else {
            BATCHES_IN_FLIGHT
        };
        if in_flight >= most_in_flight {
            return None;
        }
        let mut batch = Vec::with_capacity(state.jobs.len().min(BATCH_CHECKS));
        let mut checks = 0;
        while checks < BATCH_CHECKS
            && let Some(job) = state.jobs.pop_front()
        {
            state.taken += 1;
            state.checks -= job.group.checks.len();
            if !job.reply.is_closed() {
                checks += job.group.checks.len();
                batch.push(job);
            }
        }
        (!batch.is_empty()).then_some(batch)
    }
}
