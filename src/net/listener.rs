use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Address, Stream, tune};

/// A listening socket with a cap on open connections. Past it, new ones wait in the kernel's queue.
pub struct Listener {
    socket: Bound,
    address: Address,
    permits: Arc<Semaphore>,
}

enum Bound {
    Tcp(TcpListener),
    Unix(UnixListener),
}

/// A connection that belongs to no runtime yet, so that any worker can take it.
pub struct Accepted {
    socket: Detached,
    permit: OwnedSemaphorePermit,
}

enum Detached {
    Tcp(std::net::TcpStream),
    Unix(std::os::unix::net::UnixStream),
}

impl Listener {
    pub fn bind(address: &Address, max_connections: usize) -> io::Result<Self> {
        let (socket, address) = match address {
            Address::Tcp(address) => {
                let listener = bind_tcp(*address)?;
                let address = Address::Tcp(listener.local_addr()?);
                (Bound::Tcp(listener), address)
            }
            Address::Unix(path) => (Bound::Unix(bind_unix(path)?), address.clone()),
        };
        Ok(Self {
            socket,
            address,
            permits: Arc::new(Semaphore::new(max_connections)),
        })
    }

    /// With the true port, where 0 was asked for.
    pub fn address(&self) -> &Address {
        &self.address
    }

    pub async fn accept(&self) -> Accepted {
        let permit = self
            .permits
            .clone()
            .acquire_owned()
            .await
            .expect("the semaphore is never closed");
        loop {
            match self.accept_socket().await {
                Ok(socket) => return Accepted { socket, permit },
                Err(error) => {
                    tracing::warn!(%error, address = %self.address, "cannot accept a connection");
                    // Most likely out of file descriptors, which a busy loop would not cure.
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
            }
        }
    }

    async fn accept_socket(&self) -> io::Result<Detached> {
        match &self.socket {
            Bound::Tcp(listener) => listener.accept().await?.0.into_std().map(Detached::Tcp),
            Bound::Unix(listener) => listener.accept().await?.0.into_std().map(Detached::Unix),
        }
    }
}

impl Accepted {
    /// Joins the current runtime. The connection counts towards the cap while the permit is held.
    pub fn attach(self) -> io::Result<(Stream, OwnedSemaphorePermit)> {
        let stream: Stream = match self.socket {
            Detached::Tcp(stream) => {
                tune(&stream)?;
                Box::new(TcpStream::from_std(stream)?)
            }
            Detached::Unix(stream) => Box::new(UnixStream::from_std(stream)?),
        };
        Ok((stream, self.permit))
    }
}

fn bind_tcp(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match Socket::new(Domain::for_address(address), Type::STREAM, None) {
        // `[::]` means every address, on a machine without IPv6 too.
        Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => {
            return bind_tcp((Ipv4Addr::UNSPECIFIED, address.port()).into());
        }
        socket => socket?,
    };
    if address.is_ipv6() {
        // `[::]` takes IPv4 too, whatever the system's default.
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    TcpListener::from_std(socket.into())
}

fn bind_unix(path: &Path) -> io::Result<UnixListener> {
    let is_socket = fs::metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket());
    if is_socket && std::os::unix::net::UnixStream::connect(path).is_err() {
        // Left by an earlier run.
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    // Envoy seldom runs as the same user. The folder's permissions decide who gets in.
    fs::set_permissions(path, fs::Permissions::from_mode(0o666))?;
    Ok(listener)
}
