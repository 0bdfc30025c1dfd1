//! Keeps the topology up to date, by asking the right server at the right time.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::future::{join_all, select_ok};
use rand::seq::IndexedRandom;

use super::Redis;
use super::connect::{Node, first_in_order, with_timeout};
use super::health::Outage;
use super::topology::Topology;
use crate::throttle::Throttle;

/// How often names are resolved and Sentinels asked, when nothing seems wrong.
const ROUTINE: Duration = Duration::from_secs(2);
const PAUSE_BETWEEN_REFRESHES: Duration = Duration::from_millis(200);

pub(super) struct Discovery {
    redis: Arc<Redis>,
    /// No queue can report that some keys have no server at all.
    outage: Option<Outage>,
    /// The server or Sentinel that last answered. Two may disagree, so it is asked until it fails.
    informant: Option<Node>,
    failures: Throttle,
    changes: Throttle,
}

impl Discovery {
    pub fn new(redis: Arc<Redis>) -> Self {
        Self {
            redis,
            outage: None,
            informant: None,
            failures: Throttle::new(),
            changes: Throttle::new(),
        }
    }

    pub async fn keep_watch(mut self) {
        loop {
            tokio::time::sleep(PAUSE_BETWEEN_REFRESHES).await;
            if let Some(topology) = self.topology().filter(|_| self.outage.is_none()) {
                let wanted = tokio::time::timeout(ROUTINE, self.redis.refresh_wanted.notified());
                if wanted.await.is_err() && !self.may_have_moved(&topology).await {
                    continue;
                }
            }
            self.refresh().await;
        }
    }

    /// A failure keeps the last topology: the queues know best whether it still works.
    pub async fn refresh(&mut self) {
        let topology = match self.discover().await {
            Ok(topology) => topology,
            Err(error) if self.topology().is_none() => {
                self.redis.health.note_error(&error);
                return self.begin_outage(&error);
            }
            Err(error) => {
                if self.failures.is_due() {
                    tracing::debug!(error = format!("{error:#}"), "cannot find Redis's servers");
                }
                return;
            }
        };
        if topology.owners.contains(&None) {
            self.begin_outage(&anyhow!("the cluster has slots with no owner"));
        } else if let Some(outage) = self.outage.take() {
            outage.end();
        }
        if self.topology().as_deref() != Some(&topology) && self.changes.is_due() {
            let mut servers: Vec<_> = topology.servers().map(Node::to_string).collect();
            servers.sort();
            servers.dedup();
            tracing::info!(servers = servers.join(" "), "counting in Redis");
        }
        // Even if it is the same: clients then drop any queue that only a redirection opened.
        self.redis.topology.send_replace(Some(Arc::new(topology)));
    }

    fn begin_outage(&mut self, cause: &anyhow::Error) {
        if self.outage.is_none() {
            let url = self.redis.settings.url.to_string();
            self.outage = Some(self.redis.health.outage(&url, cause));
        }
    }

    fn topology(&self) -> Option<Arc<Topology>> {
        self.redis.topology.borrow().clone()
    }

    /// A server that was replaced may go on answering, and so raise no alarm. In a cluster it redirects.
    async fn may_have_moved(&self, topology: &Topology) -> bool {
        let is_gone = async || {
            with_timeout(self.seeds())
                .await
                .is_ok_and(|seeds| !topology.servers().all(|server| seeds.contains(server)))
        };
        self.redis.settings.url.master.is_some() || !topology.is_cluster && is_gone().await
    }

    async fn seeds(&self) -> Result<Vec<Node>> {
        let settings = &self.redis.settings;
        let resolved = join_all(settings.url.hosts.iter().map(|host| settings.resolve(host))).await;
        let (found, failed): (Vec<_>, Vec<_>) = resolved.into_iter().partition(Result::is_ok);
        let outcomes = if found.is_empty() { failed } else { found };
        Ok(outcomes.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }

    async fn discover(&mut self) -> Result<Topology> {
        let seeds = with_timeout(self.seeds()).await;
        let redis = &*self.redis;
        let ask = async |node: &Node| {
            let topology = with_timeout(redis.survey(node)).await;
            anyhow::Ok((node.clone(), topology.with_context(|| node.to_string())?))
        };
        if let Some(cluster) = self.topology().filter(|topology| topology.is_cluster) {
            // Several at once, since any of them may be the one that is frozen.
            let members = cluster.servers().cloned().collect::<Vec<_>>();
            let mut nodes: Vec<_> = members.sample(&mut rand::rng(), 3).cloned().collect();
            nodes.extend(seeds.unwrap_or_default());
            nodes.dedup();
            let ((_, topology), _) =
                select_ok(nodes.iter().map(|node| Box::pin(ask(node)))).await?;
            return Ok(topology);
        }

        let mut seeds = seeds?;
        let usual = seeds
            .iter()
            .position(|seed| Some(seed) == self.informant.as_ref());
        if let Some(usual) = usual.map(|index| seeds.remove(index)) {
            match ask(&usual).await {
                Err(_) if !seeds.is_empty() => {}
                outcome => return Ok(outcome?.1),
            }
        }
        let (informant, topology) = first_in_order(seeds.iter().map(ask)).await?;
        self.informant = Some(informant);
        Ok(topology)
    }
}
