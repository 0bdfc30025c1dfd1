//! Where a service keeps its counters.

use std::time::Duration;

use anyhow::Result;
use nix::unistd::Pid;

use super::{Proxy, Redis};

/// About that between two regions of a continent.
const DISTANT_ROUND_TRIP: Duration = Duration::from_millis(40);

#[derive(Clone, Copy)]
pub enum StoreKind {
    Memory,
    Redis,
    DistantRedis,
    Cluster,
}

pub struct Store {
    pub url: Option<String>,
    nodes: Vec<Redis>,
}

impl Store {
    pub fn start(kind: StoreKind) -> Result<Self> {
        let nodes = match kind {
            StoreKind::Memory => Vec::new(),
            StoreKind::Redis | StoreKind::DistantRedis => vec![Redis::start()?],
            StoreKind::Cluster => Redis::start_cluster()?,
        };
        let url = match kind {
            StoreKind::DistantRedis => {
                Some(Proxy::start(nodes[0].address, DISTANT_ROUND_TRIP)?.url())
            }
            _ => nodes.first().map(Redis::url),
        };
        Ok(Self { url, nodes })
    }

    pub fn pids(&self) -> Vec<Pid> {
        self.nodes.iter().map(|node| node.process.pid()).collect()
    }

    /// Over all of Redis's nodes, unless there are none.
    pub fn commands_processed(&self) -> Result<Option<u64>> {
        self.url
            .is_some()
            .then(|| self.nodes.iter().map(Redis::commands_processed).sum())
            .transpose()
    }
}
