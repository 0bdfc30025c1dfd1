//! Sends each check to its server's queue, and follows a cluster's redirections.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::batch::{CheckGroup, Delivery, Fault};
use super::connect::Node;
use super::queue::{NodeQueue, Ticket};
use super::topology::Grouping;
use super::wire::{spare_key, tag_of};
use super::{Outlook, Redis, Reply, ServerState};
use crate::background;
use crate::model::{Check, CounterKey, Few};

const MAX_REDIRECTIONS: u8 = 5;

/// Why Redis has no reply for some checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unanswered {
    /// They certainly had no effect.
    NotRun,
    /// They were sent, and may have run. To send them again could charge twice.
    InDoubt,
}

/// One thread's way to one Redis.
pub struct RedisClient {
    router: Arc<Router>,
    _follower: AbortOnDropHandle<()>,
}

struct Router {
    redis: Arc<Redis>,
    routes: ArcSwap<Routes>,
    /// Those of `routes`, and any that a redirection has opened since.
    queues: Mutex<HashMap<Node, Arc<NodeQueue>>>,
}

struct Routes {
    /// Empty until a server has been found. A cluster may have tags with no owner.
    by_tag: Vec<Option<Arc<NodeQueue>>>,
    grouping: Grouping,
}

impl Routes {
    fn queue(&self, key: CounterKey) -> Option<&Arc<NodeQueue>> {
        self.by_tag.get(tag_of(key))?.as_ref()
    }
}

/// For each hash tag, its server at one moment, if that was answering.
pub struct ServerMap(Vec<Option<ServerState>>);

impl ServerMap {
    pub fn get(&self, key: CounterKey) -> Option<ServerState> {
        *self.0.get(tag_of(key))?
    }

    /// Whether any server has come back, or has been replaced.
    pub fn has_new_servers(&self, before: &Self) -> bool {
        let id = |map: &Self, tag: usize| Some((*map.0.get(tag)?)?.id);
        (0..self.0.len()).any(|tag| id(self, tag).is_some() && id(self, tag) != id(before, tag))
    }
}

impl RedisClient {
    /// Its connections live on the current runtime.
    pub fn new(redis: Arc<Redis>) -> Self {
        let mut topologies = redis.topology.subscribe();
        let routes = Routes {
            by_tag: Vec::new(),
            grouping: Grouping::Any,
        };
        let router = Arc::new(Router {
            redis,
            routes: ArcSwap::from_pointee(routes),
            queues: Mutex::default(),
        });
        router.follow_topology();
        let following = router.clone();
        let follower = background::spawn("following Redis's topology", async move {
            while topologies.changed().await.is_ok() {
                following.follow_topology();
            }
        });
        Self {
            router,
            _follower: AbortOnDropHandle::new(follower),
        }
    }

    pub fn redis(&self) -> &Redis {
        &self.router.redis
    }

    /// Whether the server of the shared keys has been found, and the first connection is still to come.
    pub fn is_connecting(&self) -> bool {
        let queue = self.queue_of(spare_key(0));
        self.redis().health.failure().is_none()
            && queue.is_some_and(|queue| queue.connection().is_none())
    }

    /// Whether one script, which is all or nothing, can take any keys.
    pub fn is_atomic(&self) -> bool {
        self.router.routes.load().grouping == Grouping::Any
    }

    /// What a caller with this deadline can expect of the key's server, and what is known of that server.
    pub fn outlook(
        &self,
        key: CounterKey,
        now: Instant,
        deadline: Instant,
    ) -> (Outlook, ServerState) {
        let routes = self.router.routes.load();
        match routes.queue(key) {
            Some(queue) => (
                queue.outlook(now, deadline),
                self.redis().servers.state(Some(queue.server())),
            ),
            None => (Outlook::Down, self.redis().servers.state(None)),
        }
    }

    pub fn server_state(&self, key: CounterKey) -> ServerState {
        let routes = self.router.routes.load();
        self.redis()
            .servers
            .state(routes.queue(key).map(|queue| queue.server()))
    }

    /// The round trip to the furthest server, without any queueing.
    pub fn distance(&self) -> Duration {
        let trips = self.queues().into_iter().map(|queue| queue.quickest_trip());
        trips.max().unwrap_or_default()
    }

    /// A distant server gets up to 16 times as much at once as a near one, or its round trip would set the pace.
    pub fn work_per_trip(&self) -> usize {
        (self.distance().as_millis() as usize / 2).clamp(1, 16)
    }

    pub fn server_map(&self) -> ServerMap {
        let (routes, now) = (self.router.routes.load(), Instant::now());
        let state = |queue: &Option<Arc<NodeQueue>>| {
            let queue = queue.as_ref().filter(|queue| queue.is_answering(now))?;
            Some(self.redis().servers.state(Some(queue.server())))
        };
        ServerMap(routes.by_tag.iter().map(state).collect())
    }

    /// Unless `is_atomic`, the checks must have one key.
    pub fn send(&self, group: CheckGroup) -> Sent {
        let checks = &group.checks;
        let routes = self.router.routes.load();
        let delivery = Delivery::With(routes.grouping);
        let is_routable = routes.grouping == Grouping::Any
            || checks.iter().all(|check| check.key == checks[0].key);
        let queue = routes.queue(checks[0].key).filter(|_| is_routable);
        let ticket = queue.and_then(|queue| queue.push(group.clone(), delivery));
        Sent {
            router: self.router.clone(),
            group,
            ticket,
            fate: Unanswered::NotRun,
            redirections: 0,
        }
    }

    pub(super) fn queue_of(&self, key: CounterKey) -> Option<Arc<NodeQueue>> {
        self.router.routes.load().queue(key).cloned()
    }

    pub(super) fn queues(&self) -> Vec<Arc<NodeQueue>> {
        self.router.queues.lock().values().cloned().collect()
    }
}

impl Router {
    fn follow_topology(&self) {
        let Some(topology) = self.redis.topology.borrow().clone() else {
            return;
        };
        let owners = topology.owners.iter();
        let by_tag = owners
            .map(|owner| Some(self.queue_to(owner.as_ref()?)))
            .collect();
        self.routes.store(Arc::new(Routes {
            by_tag,
            grouping: topology.grouping,
        }));
        self.queues
            .lock()
            .retain(|node, _| topology.servers().any(|server| server == node));
    }

    fn queue_to(&self, node: &Node) -> Arc<NodeQueue> {
        let open = || Arc::new(NodeQueue::open(self.redis.clone(), node.clone()));
        self.queues
            .lock()
            .entry(node.clone())
            .or_insert_with(open)
            .clone()
    }
}

/// Checks on their way to Redis.
pub struct Sent {
    router: Arc<Router>,
    group: CheckGroup,
    ticket: Option<Ticket>,
    /// What became of them, once there is no ticket.
    fate: Unanswered,
    redirections: u8,
}

impl Sent {
    pub fn checks(&self) -> &[Check] {
        &self.group.checks
    }

    /// One reply for each check. It ends, at the latest, with the connection. A caller that stops
    /// waiting may call it again.
    pub async fn replies(&mut self) -> Result<Few<Reply>, Unanswered> {
        while let Some(ticket) = &mut self.ticket {
            let outcome = ticket.replies().await;
            let queue = self.ticket.take().map(Ticket::into_queue);
            match (outcome, queue) {
                (Ok(replies), _) => return Ok(replies),
                (Err(Fault::Unanswered(reason)), _) => self.fate = reason,
                (Err(redirection), Some(queue)) if self.redirections < MAX_REDIRECTIONS => {
                    self.redirections += 1;
                    // Boxed, so that the rare path does not enlarge every call's future.
                    self.ticket = Box::pin(self.follow(redirection, queue)).await;
                }
                (Err(_), _) => {}
            }
        }
        Err(self.fate)
    }

    /// Takes the checks out of their queue. Returns false if it is too late for that.
    pub fn withdraw(&mut self) -> bool {
        self.ticket.as_mut().is_none_or(Ticket::withdraw)
    }

    /// A redirection proves that nothing ran, so the checks can be sent again.
    async fn follow(&self, redirection: Fault, mut queue: Arc<NodeQueue>) -> Option<Ticket> {
        let redis = &self.router.redis;
        let mut delivery = Delivery::With(Grouping::SameKey);
        if let Fault::Moved { host, port, asking } = redirection {
            if asking {
                delivery = Delivery::Asking;
            } else {
                redis.refresh_wanted.notify_one();
            }
            let target = queue.node().neighbour(&host, port);
            let node = super::connect::with_timeout(redis.settings.resolve_one(&target)).await;
            queue = self.router.queue_to(&node.ok()?);
        }
        queue.push(self.group.clone(), delivery)
    }
}
