//! Asks one server what stands behind it: one Redis, a Sentinel's master, a cluster or a proxy.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::join_all;
use redis::{RedisResult, Value, cmd, from_redis_value_ref};
use tokio::time::timeout;

use super::Redis;
use super::connect::{Connection, Node};
use super::health::Mistake;
use super::topology::{Grouping, Topology};
use super::url::Host;
use super::wire::{TAGS, key_name, slot_of, spare_key};

/// A master that is silent for this long is left to its queue, and to its Sentinel.
const ROLE_TIMEOUT: Duration = Duration::from_millis(250);
/// For a cluster node's name, so that one which hangs costs only its own slots.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

/// What a server says of itself.
struct Hello(HashMap<String, Value>);

impl Hello {
    /// It needs no permission. A proxy may refuse it, hang up, or pass it on.
    async fn ask(server: &mut Connection) -> Option<Self> {
        let fields = cmd("HELLO").arg(2).query_async(&mut server.commands).await;
        fields.ok().map(Self)
    }

    fn says(&self, field: &str, value: &str) -> bool {
        let found = self.0.get(field).map(from_redis_value_ref::<String>);
        found.is_some_and(|found| found.is_ok_and(|found| found == value))
    }
}

impl Redis {
    pub(super) async fn survey(&self, node: &Node) -> Result<Topology> {
        match &self.settings.url.master {
            Some(master) => self.ask_sentinel(node, master).await,
            None => self.ask_server(node).await,
        }
    }

    async fn ask_sentinel(&self, node: &Node, master: &str) -> Result<Topology> {
        let mut sentinel = self.settings.connect_to_sentinel(node).await?;
        let mut ask = cmd("SENTINEL");
        ask.arg("GET-MASTER-ADDR-BY-NAME").arg(master);
        let address: Option<(String, u16)> = ask.query_async(&mut sentinel.commands).await?;
        let unknown = || Mistake(format!("the Sentinel knows no master named {master:?}"));
        let (host, port) = address.ok_or_else(unknown)?;
        let master = self.settings.resolve_one(&Host::Tcp(host, port)).await?;
        let topology = Topology::single(master.clone(), Grouping::Any);

        let is_news = self.topology.borrow().as_deref() != Some(&topology);
        if is_news || self.health.failure().is_some() {
            let hello = async { Hello::ask(&mut self.settings.connect(&master).await.ok()?).await };
            let hello = timeout(ROLE_TIMEOUT, hello).await.ok().flatten();
            let is_replica = hello.is_some_and(|hello| hello.says("role", "replica"));
            ensure!(
                !is_replica,
                "the Sentinel names {master}, which is a replica"
            );
        }
        Ok(topology)
    }

    async fn ask_server(&self, node: &Node) -> Result<Topology> {
        let mut server = self.settings.connect(node).await?;
        let hello = Hello::ask(&mut server).await;
        match &hello {
            Some(hello) if hello.says("mode", "cluster") => {
                return self.ask_cluster(node, server).await;
            }
            Some(hello) if hello.says("mode", "sentinel") => {
                bail!(Mistake(
                    "this is a Sentinel: write redis+sentinel://host:port/MASTER".into()
                ))
            }
            Some(hello) if hello.says("role", "replica") => {
                bail!("this is a replica, and not the primary")
            }
            _ => {}
        }
        // A sharding proxy has nowhere to send a script without keys.
        let mut grouping = Grouping::SameKey;
        if hello.is_some() && self.run_script(&mut server, 0).await.is_ok() {
            match self.run_script(&mut server, TAGS).await {
                Ok(()) => return Ok(Topology::single(node.clone(), Grouping::Any)),
                Err(error) if error.code() == Some("CROSSSLOT") => grouping = Grouping::SameTag,
                Err(_) => {}
            }
        }
        // It may as well have been a Redis in trouble. A proxy runs a script with one key.
        let mut proxy = self.settings.connect(node).await?;
        self.run_script(&mut proxy, 1).await?;
        Ok(Topology::single(node.clone(), grouping))
    }

    /// One that does nothing, with keys of this many hash tags.
    async fn run_script(&self, server: &mut Connection, tags: usize) -> RedisResult<()> {
        let keys = (0..tags).map(|tag| key_name(&self.settings.prefix, spare_key(tag)));
        let mut script = cmd("EVAL");
        script
            .arg("return 1")
            .arg(tags)
            .arg(keys.collect::<Vec<_>>());
        script.exec_async(&mut server.commands).await
    }

    async fn ask_cluster(&self, node: &Node, mut server: Connection) -> Result<Topology> {
        let ranges: Vec<Vec<Value>> = cmd("CLUSTER")
            .arg("SLOTS")
            .query_async(&mut server.commands)
            .await?;
        let slots: Vec<i64> = (0..TAGS)
            .map(|tag| slot_of(&self.settings.prefix, tag).into())
            .collect();
        let mut tags_by_host = HashMap::<_, Vec<_>>::new();
        for range in &ranges {
            if let [
                Value::Int(first),
                Value::Int(last),
                Value::Array(primary),
                ..,
            ] = &range[..]
                && let [host, port, ..] = &primary[..]
            {
                let host = from_redis_value_ref::<Option<String>>(host)?.unwrap_or_default();
                let host = node.neighbour(&host, from_redis_value_ref(port)?);
                let tags = (0..TAGS).filter(|tag| (*first..=*last).contains(&slots[*tag]));
                tags_by_host.entry(host).or_default().extend(tags);
            }
        }
        let locate = async |(host, tags): (Host, Vec<usize>)| {
            let node = timeout(LOOKUP_TIMEOUT, self.settings.resolve_one(&host)).await;
            (
                node.ok()
                    .and_then(Result::ok)
                    .or_else(|| self.known_node(&host)),
                tags,
            )
        };
        let mut owners = vec![None; TAGS];
        for (owner, tags) in join_all(tags_by_host.into_iter().map(locate)).await {
            for tag in tags {
                owners[tag].clone_from(&owner);
            }
        }
        owners
            .iter()
            .flatten()
            .next()
            .context("the cluster has no slots")?;
        Ok(Topology {
            owners,
            grouping: Grouping::SameTag,
            is_cluster: true,
        })
    }

    /// Where a name led when it last resolved.
    fn known_node(&self, host: &Host) -> Option<Node> {
        let topology = self.topology.borrow().clone()?;
        topology.servers().find(|node| node.is_at(host)).cloned()
    }
}
