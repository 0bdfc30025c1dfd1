//! Sockets and TLS, for every server and client in Weir.

mod address;
mod dial;
mod listener;
mod seats;
mod tls;
mod trust;

pub use address::Address;
pub use dial::connector;
pub use listener::{Accepted, Listener};
pub use seats::Seat;
pub use tls::{Identity, ServerTls, TlsFiles};

use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub type Stream = Box<dyn Io>;

/// Sends small messages at once, and notices a peer that vanished without a word.
pub fn tune(stream: &impl std::os::fd::AsFd) -> std::io::Result<()> {
    let socket = SockRef::from(stream);
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(
        &TcpKeepalive::new()
            .with_time(Duration::from_secs(15))
            .with_interval(Duration::from_secs(5)),
    )
}
