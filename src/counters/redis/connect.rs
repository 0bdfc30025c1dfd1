use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::time::Duration;
use std::{fmt, io};

use anyhow::{Context, Result};
use futures_util::future::BoxFuture;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, RedisConnectionInfo};
use tokio_util::task::AbortOnDropHandle;

use super::RedisSettings;
use super::url::Host;
use crate::net::{Address, Stream};

/// Enough for TCP, TLS and AUTH to a server on another continent.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);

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
    /// The name that its certificate must have.
    pub host: String,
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

impl RedisSettings {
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
        let addresses = if let Ok(ip) = name.parse::<IpAddr>() {
            vec![SocketAddr::new(ip, port)]
        } else {
            let (network, asked) = (self.network.clone(), name.clone());
            let found = tokio::task::spawn_blocking(move || network.resolve(&asked, port)).await?;
            found.with_context(|| format!("cannot resolve {name}"))?
        };
        Ok(addresses
            .into_iter()
            .map(|address| Node {
                address: Address::Tcp(address),
                host: name.clone(),
            })
            .collect())
    }

    /// IPv4 first, and the same one each time.
    pub(super) async fn resolve_one(&self, host: &Host) -> Result<Node> {
        let nodes = self.resolve(host).await?.into_iter();
        let order = |node: &Node| {
            if let Address::Tcp(address) = node.address {
                Some(address)
            } else {
                None
            }
        };
        nodes.min_by_key(order).context("the name has no address")
    }

    pub(super) async fn connect(&self, node: &Node) -> Result<Connection> {
        self.connect_as(node, &self.login()?).await
    }

    pub(super) async fn connect_to_sentinel(&self, node: &Node) -> Result<Connection> {
        let mut login = RedisConnectionInfo::default().set_skip_set_lib_name();
        if let Some(secret) = &self.sentinel_password {
            login = match secret.split_once(':') {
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
            stream = self.tls.secure(stream, &node.host, &[]).await?;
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
