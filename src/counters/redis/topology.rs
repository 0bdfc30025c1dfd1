//! Finds which server holds which keys: one Redis, a Sentinel's master, a cluster or a proxy.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::future::{join_all, select_ok};
use rand::seq::IndexedRandom;
use redis::{Value, cmd, from_redis_value_ref};

use super::Redis;
use super::connect::{Connection, Node, with_timeout};
use super::health::Outage;
use super::url::Host;
use super::wire::{TAGS, slot_of};
use crate::throttle::Throttle;

/// How often names are resolved and Sentinels asked, when nothing seems wrong.
const ROUTINE: Duration = Duration::from_secs(2);
const PAUSE_BETWEEN_REFRESHES: Duration = Duration::from_millis(200);

#[derive(Debug, PartialEq)]
pub(super) struct Topology {
    /// The server for each hash tag. A cluster may have none for some.
    pub owners: Vec<Option<Node>>,
    pub grouping: Grouping,
}

/// Which keys may share a script.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Grouping {
    Any,
    /// A cluster takes the keys of one slot.
    SameTag,
    /// A proxy sends a script to the shard of its first key, and may know nothing of hash tags.
    SameKey,
}

impl Topology {
    /// Once for each tag that it owns.
    pub fn servers(&self) -> impl Iterator<Item = &Node> {
        self.owners.iter().flatten()
    }

    fn single(node: Node, grouping: Grouping) -> Self {
        Self {
            owners: vec![Some(node); TAGS],
            grouping,
        }
    }
}

pub(super) struct Discovery {
    redis: Arc<Redis>,
    /// No queue can report that some keys have no server at all.
    outage: Option<Outage>,
    failures: Throttle,
    changes: Throttle,
}

impl Discovery {
    pub fn new(redis: Arc<Redis>) -> Self {
        Self {
            redis,
            outage: None,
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
        let topology = match with_timeout(self.discover()).await {
            Ok(topology) => topology,
            Err(error) if self.topology().is_none() => return self.begin_outage(&error),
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
        self.redis.settings.url.master.is_some()
            || topology.grouping != Grouping::SameTag && is_gone().await
    }

    async fn seeds(&self) -> Result<Vec<Node>> {
        let settings = &self.redis.settings;
        let resolved = join_all(settings.url.hosts.iter().map(|host| settings.resolve(host))).await;
        let (found, failed): (Vec<_>, Vec<_>) = resolved.into_iter().partition(Result::is_ok);
        let outcomes = if found.is_empty() { failed } else { found };
        Ok(outcomes.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }

    /// Asks several servers at once, since any of them may be the one that is frozen.
    async fn discover(&self) -> Result<Topology> {
        let cluster = self
            .topology()
            .filter(|topology| topology.grouping == Grouping::SameTag);
        let mut nodes = match cluster {
            Some(topology) => {
                let members: Vec<_> = topology
                    .owners
                    .sample(&mut rand::rng(), 3)
                    .flatten()
                    .cloned()
                    .collect();
                [members, self.seeds().await.unwrap_or_default()].concat()
            }
            None => self.seeds().await?,
        };
        nodes.dedup();
        ensure!(!nodes.is_empty(), "the name has no address");
        let ask = async |node: &Node| {
            let topology = match &self.redis.settings.url.master {
                Some(master) => self.ask_sentinel(node, master).await,
                None => self.ask_server(node).await,
            };
            topology.with_context(|| node.to_string())
        };
        Ok(select_ok(nodes.iter().map(|node| Box::pin(ask(node))))
            .await?
            .0)
    }

    async fn ask_sentinel(&self, node: &Node, master: &str) -> Result<Topology> {
        let mut sentinel = self.redis.settings.connect_to_sentinel(node).await?;
        let ask = cmd("SENTINEL")
            .arg("GET-MASTER-ADDR-BY-NAME")
            .arg(master)
            .clone();
        let address: Option<(String, u16)> = ask.query_async(&mut sentinel.commands).await?;
        let (host, port) =
            address.with_context(|| format!("the Sentinel knows no master named {master:?}"))?;
        Ok(Topology::single(
            self.redis
                .settings
                .resolve_one(&Host::Tcp(host, port))
                .await?,
            Grouping::Any,
        ))
    }

    async fn ask_server(&self, node: &Node) -> Result<Topology> {
        let mut server = self.redis.settings.connect(node).await?;
        // HELLO needs no permission. A proxy may refuse it, hang up, or pass it on.
        let hello = cmd("HELLO")
            .arg(2)
            .query_async::<Vec<(String, Value)>>(&mut server.commands)
            .await;
        let field = |name| {
            hello
                .iter()
                .flatten()
                .find(|(key, _)| key == name)
                .map(|(_, value)| from_redis_value_ref(value))
        };
        match field("mode").and_then(Result::<String, _>::ok).as_deref() {
            Some("cluster") => return self.ask_cluster(node, server).await,
            Some("sentinel") => {
                bail!("this is a Sentinel: write redis+sentinel://host:port/MASTER")
            }
            _ => {}
        }
        // A sharding proxy has nowhere to send a script without keys.
        if cmd("EVAL")
            .arg("return 1")
            .arg(0)
            .exec_async(&mut server.commands)
            .await
            .is_ok()
            && hello.is_ok()
        {
            return Ok(Topology::single(node.clone(), Grouping::Any));
        }
        // It may as well have been a Redis in trouble. A proxy runs a script with a key.
        let mut proxy = self.redis.settings.connect(node).await?;
        let key = format!("{}weir1-probe", self.redis.settings.prefix);
        cmd("EVAL")
            .arg("return 1")
            .arg(1)
            .arg(key)
            .exec_async(&mut proxy.commands)
            .await?;
        Ok(Topology::single(node.clone(), Grouping::SameKey))
    }

    async fn ask_cluster(&self, node: &Node, mut server: Connection) -> Result<Topology> {
        let ranges: Vec<Vec<Value>> = cmd("CLUSTER")
            .arg("SLOTS")
            .query_async(&mut server.commands)
            .await?;
        let mut owners = vec![None; TAGS];
        for range in &ranges {
            let [
                Value::Int(first),
                Value::Int(last),
                Value::Array(primary),
                ..,
            ] = &range[..]
            else {
                continue;
            };
            let [host, port, ..] = &primary[..] else {
                continue;
            };
            let tags: Vec<_> = (0..TAGS)
                .filter(|&tag| (*first..=*last).contains(&slot_of(tag).into()))
                .collect();
            if !tags.is_empty() {
                let host = from_redis_value_ref::<Option<String>>(host)?.unwrap_or_default();
                let owner = self
                    .redis
                    .settings
                    .resolve_one(&node.neighbour(&host, from_redis_value_ref(port)?))
                    .await?;
                for tag in tags {
                    owners[tag] = Some(owner.clone());
                }
            }
        }
        ensure!(
            owners.iter().any(Option::is_some),
            "the cluster has no slots"
        );
        Ok(Topology {
            owners,
            grouping: Grouping::SameTag,
        })
    }
}

impl Node {
    /// A server that this one names. No host means the same host.
    pub fn neighbour(&self, host: &str, port: u16) -> Host {
        Host::Tcp(
            if host.is_empty() { &self.host } else { host }.to_owned(),
            port,
        )
    }
}
