use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::{fmt, io};

use tokio::net::{TcpStream, UnixStream};

use super::Stream;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl Address {
    pub async fn connect(&self) -> io::Result<Stream> {
        match self {
            Self::Tcp(address) => {
                let stream = TcpStream::connect(address).await?;
                super::tune(&stream)?;
                Ok(Box::new(stream))
            }
            Self::Unix(path) => Ok(Box::new(UnixStream::connect(path).await?)),
        }
    }

    /// Only this machine can reach it.
    pub fn is_local(&self) -> bool {
        match self {
            Self::Tcp(address) => address.ip().to_canonical().is_loopback(),
            Self::Unix(_) => true,
        }
    }
}

impl std::str::FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(path) = text.strip_prefix("unix:") {
            return Ok(Self::Unix(path.strip_prefix("//").unwrap_or(path).into()));
        }
        let hint = "write HOST:PORT, such as 127.0.0.1:8081 or [::]:8081, or unix:PATH";
        if text.contains("://") {
            return Err(hint.into());
        }
        let addresses = text
            .to_socket_addrs()
            .map_err(|error| format!("{error}: {hint}"))?;
        addresses
            .min_by_key(SocketAddr::is_ipv6)
            .map(Self::Tcp)
            .ok_or_else(|| hint.into())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}
