//! `redis-server`, alone, in a cluster or watched by a Sentinel.

use std::fs;
use std::net::SocketAddr;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP};
use redis::{Client, FromRedisValue, InfoDict, Value};

use super::process::{Process, free_addresses};

const PRIMARY_NAME: &str = "bench";

pub struct Redis {
    pub process: Process,
    pub address: SocketAddr,
}

impl Redis {
    pub fn start() -> Result<Self> {
        Self::start_with("", &[])
    }

    /// Three primaries, which share the slots evenly.
    pub fn start_cluster() -> Result<Vec<Self>> {
        let mut nodes: Vec<Self> = Vec::new();
        for slots in ["0 5460", "5461 10922", "10923 16383"] {
            // The default, 10,000 above the node's own port, may be taken or out of range.
            let bus = free_addresses::<1>()?[0].port();
            let node = Self::start_with(&format!("cluster-enabled yes\ncluster-port {bus}"), &[])?;
            query::<()>(node.address, &format!("CLUSTER ADDSLOTSRANGE {slots}"))?;
            for other in &nodes {
                query::<()>(
                    other.address,
                    &format!(
                        "CLUSTER MEET {} {} {bus}",
                        node.address.ip(),
                        node.address.port()
                    ),
                )?;
            }
            nodes.push(node);
        }
        for node in &mut nodes {
            node.wait_for("CLUSTER INFO", "cluster_state:ok")?;
        }
        Ok(nodes)
    }

    fn start_with(settings: &str, flags: &[&str]) -> Result<Self> {
        let [address] = free_addresses()?;
        let (ip, port) = (address.ip(), address.port());
        let folder = tempfile::tempdir()?;
        // No snapshots, which would take a core in mid-run, and no pause before a replica's sync.
        let config =
            format!("bind {ip}\nport {port}\nsave \"\"\nrepl-diskless-sync-delay 0\n{settings}\n");
        fs::write(folder.path().join("redis.conf"), config)?;
        let mut command = Command::new("redis-server");
        command.current_dir(&folder).arg("redis.conf").args(flags);
        let process = Process::spawn(command, folder)?;
        let mut redis = Self { process, address };
        redis.wait_for("PING", "PONG")?;
        Ok(redis)
    }

    pub fn freeze_for(&self, outage: Duration) -> Result<()> {
        self.process.signal(SIGSTOP)?;
        sleep(outage);
        self.process.signal(SIGCONT)
    }

    pub fn kill_for(&mut self, outage: Duration) -> Result<()> {
        self.process.signal(SIGKILL)?;
        sleep(outage);
        self.start_again()
    }

    /// It keeps its counters.
    pub fn stop_for(&mut self, outage: Duration) -> Result<()> {
        // Success closes the connection without a reply.
        let _ = query::<()>(self.address, "SHUTDOWN SAVE");
        sleep(outage);
        self.start_again()
    }

    /// Starts a server that has been told to stop, with whatever it saved.
    fn start_again(&mut self) -> Result<()> {
        self.process.respawn()?;
        self.wait_for("PING", "PONG")
    }

    pub fn url(&self) -> String {
        url(self.address)
    }

    pub fn commands_processed(&self) -> Result<u64> {
        self.info("total_commands_processed")
    }

    pub fn used_memory(&self) -> Result<u64> {
        self.info("used_memory")
    }

    fn info(&self, name: &str) -> Result<u64> {
        let info: InfoDict = query(self.address, "INFO")?;
        info.get(name)
            .with_context(|| format!("INFO has no {name}"))
    }

    fn wait_for(&mut self, command: &str, expected: &str) -> Result<()> {
        let address = self.address;
        let goal = format!("answer {command} with {expected}");
        self.process.wait_until(&goal, || {
            query::<Value>(address, command)
                .is_ok_and(|reply| format!("{reply:?}").contains(expected))
        })
    }
}

/// One Sentinel that watches a primary and its replica. With no vote to split, a failover takes
/// about as long every time.
pub struct Sentinel {
    sentinel: Redis,
    replica: Redis,
}

impl Sentinel {
    pub fn watch(primary: &Redis) -> Result<Self> {
        let primary = format!("{} {}", primary.address.ip(), primary.address.port());
        let mut replica = Redis::start_with(&format!("replicaof {primary}"), &[])?;
        replica.wait_for("INFO replication", "master_link_status:up")?;

        let settings = format!(
            "sentinel monitor {PRIMARY_NAME} {primary} 1\n\
             sentinel down-after-milliseconds {PRIMARY_NAME} 1000"
        );
        let mut sentinel = Redis::start_with(&settings, &["--sentinel"])?;
        sentinel.wait_for("INFO sentinel", "slaves=1")?;
        Ok(Self { sentinel, replica })
    }

    pub fn url(&self) -> String {
        format!("redis+sentinel://{}/{PRIMARY_NAME}", self.sentinel.address)
    }

    /// Returns when a client that asks for the primary is sent to the replica.
    pub fn wait_for_failover(&mut self) -> Result<()> {
        let question = format!("SENTINEL GET-MASTER-ADDR-BY-NAME {PRIMARY_NAME}");
        let port = self.replica.address.port().to_string();
        self.sentinel.wait_for(&question, &port)
    }
}

pub fn url(address: SocketAddr) -> String {
    format!("redis://{address}")
}

fn query<T: FromRedisValue>(address: SocketAddr, command: &str) -> Result<T> {
    let mut connection = Client::open(url(address))?.get_connection()?;
    let words: Vec<_> = command.split(' ').collect();
    Ok(redis::Cmd::new().arg(words).query(&mut connection)?)
}
