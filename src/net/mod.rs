//! Sockets and TLS, for every server and client in Weir.

mod address;
mod listener;
mod tls;

pub use address::Address;
pub use listener::{Accepted, Listener};
pub use tls::{Identity, ServerTls, TlsFiles};

use tokio::io::{AsyncRead, AsyncWrite};

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub type Stream = Box<dyn Io>;
