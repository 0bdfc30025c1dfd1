use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use super::seats::{Seat, Seats};
use super::{Address, Stream, tune};
use crate::throttle::Throttle;

/// A listening socket with a cap on open connections.
pub struct Listener {
    socket: Bound,
    address: Address,
    seats: Arc<Seats>,
}

enum Bound {
    Tcp(TcpListener),
    Unix(UnixListener),
}

/// A connection that belongs to no runtime yet, so that any worker can take it.
pub struct Accepted {
    socket: Detached,
    seat: Seat,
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
            seats: Seats::new(max_connections),
        })
    }

    /// With the true port, where 0 was asked for.
    pub fn address(&self) -> &Address {
        &self.address
    }

    pub async fn accept(&self) -> Accepted {
        loop {
            match self.accept_socket().await {
                Ok(socket) => {
                    let seat = self.seats.take().await;
                    return Accepted { socket, seat };
                }
                Err(error) => {
                    static FAILURES: Throttle = Throttle::new();
                    if FAILURES.is_due() {
                        tracing::warn!(%error, address = %self.address, "cannot accept a connection");
                    }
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
    /// Joins the current runtime.
    pub fn attach(self) -> io::Result<(Stream, Seat)> {
        let stream: Stream = match self.socket {
            Detached::Tcp(stream) => {
                tune(&stream)?;
                Box::new(TcpStream::from_std(stream)?)
            }
            Detached::Unix(stream) => Box::new(UnixStream::from_std(stream)?),
        };
        Ok((stream, self.seat))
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
