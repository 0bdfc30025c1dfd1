use std::process::Command;
use std::time::{Duration, Instant};

use redis::FromRedisValue;
use tempfile::TempDir;

use super::eventually;
use super::process::{Process, free_node_port, free_port};

pub struct RedisServer {
    pub port: u16,
    pub process: Process,
    pub folder: TempDir,
    command: Command,
}

impl RedisServer {
    pub async fn start() -> Self {
        Self::with("").await
    }

    /// `config` is lines of redis.conf.
    pub async fn with(config: &str) -> Self {
        Self::launch("redis-server", config, &[]).await
    }

    pub async fn sentinel(master: &Self) -> Self {
        let config = format!(
            "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 2000\nsentinel failover-timeout main 3000",
            master.port
        );
        Self::launch("redis-server", &config, &["--sentinel"]).await
    }

    pub async fn launch(program: &str, config: &str, args: &[&str]) -> Self {
        let is_node = config.contains("cluster-enabled");
        let port = if is_node {
            free_node_port()
        } else {
            free_port()
        };
        let folder = TempDir::new().unwrap();
        let common = if args.is_empty() {
            "save ''\nrepl-diskless-sync-delay 0"
        } else {
            ""
        };
        std::fs::write(
            folder.path().join("redis.conf"),
            format!("bind 127.0.0.1\nport {port}\n{common}\n{config}\n"),
        )
        .unwrap();
        let mut command = Command::new(program);
        command.current_dir(&folder).arg("./redis.conf").args(args);
        let server = Self {
            port,
            process: Process::start(&mut command),
            folder,
            command,
        };
        server.wait_until_up();
        server
    }

    pub fn restart(&mut self) {
        self.process.kill();
        self.process = Process::start(&mut self.command);
        self.wait_until_up();
    }

    /// It blocks, so that a paused clock stands still meanwhile.
    fn wait_until_up(&self) {
        let started = Instant::now();
        while std::net::TcpStream::connect(("127.0.0.1", self.port)).is_err() {
            assert!(
                started.elapsed() < Duration::from_secs(60),
                "Redis does not listen"
            );
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn connection(&self) -> redis::Connection {
        redis::Client::open(self.url())
            .unwrap()
            .get_connection()
            .unwrap()
    }

    /// Runs a command whose words are separated by spaces.
    pub fn run<T: FromRedisValue>(&self, command: &str) -> T {
        let words: Vec<_> = command.split(' ').collect();
        redis::cmd(words[0])
            .arg(&words[1..])
            .query(&mut self.connection())
            .unwrap_or_else(|error| panic!("{command}: {error}"))
    }

    pub fn exec(&self, command: &str) {
        self.run::<redis::Value>(command);
    }

    /// The keys of counters, without Weir's own probe and roster.
    pub fn counters(&self) -> Vec<String> {
        let keys = self.run::<Vec<String>>("KEYS *").into_iter();
        keys.filter(|key| !key.contains("}AAAAAAAAAAAAAAAAAAAAA"))
            .collect()
    }

    /// How many keys scripts have looked up.
    pub fn lookups(&self) -> u64 {
        let info = self.run::<redis::InfoDict>("INFO stats");
        info.get::<u64>("keyspace_hits").unwrap() + info.get::<u64>("keyspace_misses").unwrap()
    }

    pub async fn replicate(&self, master: &Self) {
        self.exec(&format!("REPLICAOF 127.0.0.1 {}", master.port));
        self.catch_up(master).await;
    }

    pub async fn catch_up(&self, master: &Self) {
        let offset = |server: &Self| {
            server
                .run::<redis::InfoDict>("INFO replication")
                .get::<u64>("master_repl_offset")
        };
        let written = offset(master);
        let is_linked = || {
            self.run::<String>("INFO replication")
                .contains("master_link_status:up")
        };
        eventually("the replica has caught up", async || {
            is_linked() && offset(self) >= written
        })
        .await;
    }
}

/// Three primaries, and a fourth node that replicates the first.
pub async fn cluster() -> Vec<RedisServer> {
    cluster_of("redis-server").await
}

pub fn redis_6() -> String {
    std::env::var("REDIS_6_SERVER").expect("tests/run.sh sets it")
}

/// A cluster of one.
pub async fn lone_node(config: &str) -> RedisServer {
    let node = RedisServer::with(&format!("cluster-enabled yes\n{config}")).await;
    node.exec("CLUSTER ADDSLOTSRANGE 0 16383");
    let is_up = async || {
        node.run::<String>("CLUSTER INFO")
            .contains("cluster_state:ok")
    };
    eventually("the node serves", is_up).await;
    node
}

pub async fn cluster_of(program: &str) -> Vec<RedisServer> {
    let mut nodes = Vec::new();
    for _ in 0..4 {
        let config = "cluster-enabled yes\ncluster-node-timeout 4000";
        nodes.push(RedisServer::launch(program, config, &[]).await);
    }
    for (index, range) in [0..5461, 5461..10923, 10923..16384].into_iter().enumerate() {
        let slots: String = range.map(|slot| format!(" {slot}")).collect();
        nodes[index].exec(&format!("CLUSTER ADDSLOTS{slots}"));
        nodes[index].exec(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
    }
    for (index, node) in nodes.iter().enumerate() {
        for other in &nodes[..index] {
            node.exec(&format!("CLUSTER MEET 127.0.0.1 {}", other.port));
        }
    }
    let all_say = |command: &str, holds: fn(&str) -> bool| {
        nodes.iter().all(|node| holds(&node.run::<String>(command)))
    };
    eventually("the cluster forms", async || {
        all_say("CLUSTER INFO", |info| info.contains("cluster_state:ok"))
    })
    .await;
    nodes[3].exec(&format!(
        "CLUSTER REPLICATE {}",
        nodes[0].run::<String>("CLUSTER MYID")
    ));
    eventually("all know the replica", async || {
        all_say("CLUSTER NODES", |nodes| nodes.contains("slave"))
    })
    .await;
    nodes[3].catch_up(&nodes[0]).await;
    nodes
}
