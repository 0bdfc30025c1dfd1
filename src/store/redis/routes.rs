//! Sends each check down the lane to its server, and follows a cluster's redirections.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use foldhash::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::batch::{Delivery, Fault};
use super::connect::Node;
use super::lane::NodeQueue;
use super::topology::Grouping;
use super::wire::tag_of;
use super::{Redis, Wait};
use crate::model::{Answer, Check, Few, Reading, Unanswered};

const MAX_REDIRECTIONS: usize = 5;

/// One worker's way to Redis.
#[derive(Clone)]
pub struct RedisStore {
    router: Arc<Router>,
    _follower: Arc<AbortOnDropHandle<()>>,
}

struct Router {
    redis: Arc<Redis>,
    routes: ArcSwapOption<Routes>,
    /// Those of `routes`, and any that a redirection has opened since.
    lanes: Mutex<HashMap<Node, Arc<NodeQueue>>>,
}

struct Routes {
    by_tag: Vec<Arc<NodeQueue>>,
    grouping: Grouping,
}

impl RedisStore {
    /// Its connections live on the current runtime.
    pub fn new(redis: Arc<Redis>) -> Self {
        let mut topologies = redis.topology.subscribe();
        let router = Arc::new(Router {
            redis,
            routes: ArcSwapOption::empty(),
            lanes: Mutex::default(),
        });
        router.follow_topology();
        let following = router.clone();
        let follower = tokio::spawn(async move {
            while topologies.changed().await.is_ok() {
                following.follow_topology();
            }
        });
        Self {
            router,
            _follower: Arc::new(AbortOnDropHandle::new(follower)),
        }
    }

    pub fn redis(&self) -> &Arc<Redis> {
        &self.router.redis
    }

    pub async fn decide(&self, checks: &[Check], wait: &Wait) -> Few<Answer> {
        let Some(routes) = self.router.routes.load_full() else {
            return checks.iter().map(|_| Err(Unanswered::NotRun)).collect();
        };
        if routes.grouping == Grouping::Any || checks.len() == 1 {
            return self.router.ask(&routes, checks, wait).await;
        }
        let parts = checks
            .chunks(1)
            .map(|check| self.router.ask(&routes, check, wait));
        join_all(parts).await.into_iter().flatten().collect()
    }

    /// To at least one server.
    pub fn is_connected(&self) -> bool {
        self.router
            .lanes
            .lock()
            .values()
            .any(|lane| lane.server().is_some())
    }

    pub(super) fn lane_of(&self, tag: usize) -> Option<Arc<NodeQueue>> {
        Some(self.router.routes.load().as_ref()?.by_tag[tag].clone())
    }
}

impl Router {
    fn follow_topology(&self) {
        let Some(topology) = self.redis.topology.borrow().clone() else {
            return;
        };
        let by_tag = topology
            .owners
            .iter()
            .map(|owner| self.lane_to(owner))
            .collect();
        self.routes.store(Some(Arc::new(Routes {
            by_tag,
            grouping: topology.grouping,
        })));
        self.lanes
            .lock()
            .retain(|node, _| topology.owners.contains(node));
    }

    fn lane_to(&self, node: &Node) -> Arc<NodeQueue> {
        let open = || Arc::new(NodeQueue::open(self.redis.clone(), node.clone()));
        self.lanes
            .lock()
            .entry(node.clone())
            .or_insert_with(open)
            .clone()
    }

    async fn ask(&self, routes: &Routes, checks: &[Check], wait: &Wait) -> Few<Answer> {
        let Some(first) = checks.first() else {
            return Few::new();
        };
        let lane = &routes.by_tag[tag_of(first.key)];
        let readings = match lane
            .ask(checks, Delivery::With(routes.grouping), wait)
            .await
        {
            Ok(readings) => Ok(readings),
            // Boxed, so that the rare path does not enlarge every call's future.
            Err(fault) => Box::pin(self.follow(fault, lane.clone(), checks, wait)).await,
        };
        match readings {
            Ok(readings) => readings.into_iter().map(Ok).collect(),
            Err(reason) => checks.iter().map(|_| Err(reason)).collect(),
        }
    }

    /// Sends again only after a fault which proves that nothing ran.
    async fn follow(
        &self,
        mut fault: Fault,
        mut lane: Arc<NodeQueue>,
        checks: &[Check],
        wait: &Wait,
    ) -> Result<Few<Reading>, Unanswered> {
        for _ in 0..MAX_REDIRECTIONS {
            let mut delivery = Delivery::With(Grouping::SameKey);
            match fault {
                Fault::Unanswered(_) => break,
                Fault::Straddling => {}
                Fault::Moved { host, port, asking } => {
                    if asking {
                        delivery = Delivery::Asking;
                    } else {
                        self.redis.refresh_wanted.notify_one();
                    }
                    let target = lane.node().neighbour(&host, port);
                    let node = tokio::time::timeout_at(
                        wait.deadline.into(),
                        self.redis.settings.resolve_one(&target),
                    )
                    .await;
                    let Ok(Ok(node)) = node else {
                        return Err(Unanswered::NotRun);
                    };
                    lane = self.lane_to(&node);
                }
            }
            match lane.ask(checks, delivery, wait).await {
                Ok(readings) => return Ok(readings),
                Err(next) => fault = next,
            }
        }
        Err(if let Fault::Unanswered(reason) = fault {
            reason
        } else {
            Unanswered::NotRun
        })
    }
}
