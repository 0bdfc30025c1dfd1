use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::time::Duration;
use std::{fmt, io};

use anyhow::{Context, Result};
use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesOrdered, StreamExt};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, RedisConnectionInfo};
use tokio_util::task::AbortOnDropHandle;

use super::RedisSettings;
use super::health::is_mistake;
use super::url::Host;
use crate::net::{Address, Stream};

/// Enough for TCP, TLS and AUTH to a server on another continent.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);

/// For TCP alone, where a name has other addresses.
const ADDRESS_TIMEOUT: Duration = Duration::from_millis(500);

/// How servers are found and reached.
pub trait Network: Send + Sync {
    /// It may block.
    fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        Ok((host, port).to_socket_addrs()?.collect())
    }

    fn connect<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, io::Result<Stream>> {
        Box::pin(address.connect())
    }
}

pub struct SystemNetwork;

impl Network for SystemNetwork {}

/// One server at one address, so a name that moves gives another node.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Node {
    pub address: Address,
    /// The name or address under which it was found.
    pub host: String,
}

impl Node {
    /// A server that this one names. No host means the same host.
    pub fn neighbour(&self, host: &str, port: u16) -> Host {
        Host::Tcp(
            if host.is_empty() { &self.host } else { host }.to_owned(),
            port,
        )
    }

    pub fn is_at(&self, host: &Host) -> bool {
        matches!(self.address, Address::Tcp(address) if *host == self.neighbour("", address.port()))
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.address.fmt(f)
    }
}

pub(super) struct Connection {
    pub commands: MultiplexedConnection,
    /// Ends when the server hangs up. Dropping it hangs up on the server.
    pub driver: AbortOnDropHandle<()>,
}

pub(super) async fn with_timeout<T>(attempt: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(CONNECT_TIMEOUT, attempt)
        .await
        .ok()
        .context("no answer")?
}

/// Makes the attempts at once, but their order and not their speed decides, so that replicas agree.
pub(super) async fn first_in_order<T>(
    attempts: impl Iterator<Item = impl Future<Output = Result<T>>>,
) -> Result<T> {
    let mut attempts: FuturesOrdered<_> = attempts.collect();
    let mut errors = Vec::new();
    while let Some(outcome) = attempts.next().await {
        match outcome {
            Ok(value) => return Ok(value),
            Err(error) => errors.push(error),
        }
    }
    let most_telling = errors.into_iter().min_by_key(|error| !is_mistake(error));
    Err(most_telling.context("the name has no address")?)
}

impl RedisSettings {
    /// IPv4 first, and in the same order each time.
    pub(super) async fn resolve(&self, host: &Host) -> Result<Vec<Node>> {
        let (name, port) = match host {
            Host::Unix(path) => {
                return Ok(vec![Node {
                    address: Address::Unix(path.clone()),
                    host: String::new(),
                }]);
            }
            Host::Tcp(name, port) => (name.clone(), *port),
        };
        let mut addresses = if let Ok(ip) = name.parse::<IpAddr>() {
            vec![SocketAddr::new(ip, port)]
        } else {
            let (network, asked) = (self.network.clone(), name.clone());
            let found = tokio::task::spawn_blocking(move || network.resolve(&asked, port)).await?;
            found.with_context(|| format!("cannot resolve {name}"))?
        };
        addresses.sort();
        addresses.dedup();
        Ok(addresses
            .into_iter()
            .map(|address| Node {
                address: Address::Tcp(address),
                host: name.clone(),
            })
            .collect())
    }

    /// The first address that takes a connection, or else the first.
    pub(super) async fn resolve_one(&self, host: &Host) -> Result<Node> {
        let nodes = self.resolve(host).await?;
        let reach = async |node: &Node| {
            tokio::time::timeout(ADDRESS_TIMEOUT, self.network.connect(&node.address)).await??;
            Ok(node.clone())
        };
        if nodes.len() > 1
            && let Ok(node) = first_in_order(nodes.iter().map(reach)).await
        {
            return Ok(node);
        }
        nodes.into_iter().next().context("the name has no address")
    }

    pub(super) async fn connect(&self, node: &Node) -> Result<Connection> {
        self.connect_as(node, &self.login()?).await
    }

    pub(super) async fn connect_to_sentinel(&self, node: &Node) -> Result<Connection> {
        let mut login = RedisConnectionInfo::default().set_skip_set_lib_name();
        if let Some(secret) = &self.sentinel_password {
            login = match secret.split_once(':') {
                Some(("", password)) => login.set_password(password),
                Some((user, password)) => login.set_username(user).set_password(password),
                None => login.set_password(secret),
            };
        }
        self.connect_as(node, &login).await
    }

    pub fn login(&self) -> Result<RedisConnectionInfo> {
        let login = self.url.login.clone();
        let Some(path) = self
            .password_file
            .as_ref()
            .filter(|_| login.password().is_none())
        else {
            return Ok(login);
        };
        let password = std::fs::read_to_string(path)
            .with_context(|| format!("cannot read {}", path.display()))?;
        Ok(login.set_password(password.trim_end_matches(['\r', '\n'])))
    }

    async fn connect_as(&self, node: &Node, login: &RedisConnectionInfo) -> Result<Connection> {
        let mut stream = self.network.connect(&node.address).await?;
        if self.url.tls {
            // A cluster or a Sentinel announces addresses, which few certificates have.
            let mut names = vec![node.host.as_str()];
            for host in &self.url.hosts {
                if let Host::Tcp(name, _) = host {
                    names.push(name);
                }
            }
            stream = self.tls.secure(stream, &names, &[]).await?;
        }
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let (commands, driver) =
            MultiplexedConnection::new_with_config(login, stream, config).await?;
        Ok(Connection {
            commands,
            driver: AbortOnDropHandle::new(tokio::spawn(driver)),
        })
    }
}
