//! Where a service listens, and a non-blocking socket to it.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags};
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

pub trait Socket: Read + Write + AsFd {
    /// Waits for input, and for room if anything is `unsent`.
    fn poll_fd(&self, unsent: &[u8]) -> PollFd<'_> {
        let mut events = PollFlags::POLLIN;
        events.set(PollFlags::POLLOUT, !unsent.is_empty());
        PollFd::new(self.as_fd(), events)
    }

    /// Takes as much of `unsent` as there is room for.
    fn send(&mut self, unsent: &mut Vec<u8>) {
        if !unsent.is_empty() {
            // A broken socket shows itself at the next read.
            let written = self.write(unsent).unwrap_or(0);
            unsent.drain(..written);
        }
    }
}

impl<T: Read + Write + AsFd> Socket for T {}

#[derive(Clone)]
pub struct Endpoint {
    /// `HOST:PORT` or `unix:PATH`.
    pub address: String,
    /// The service's own, if it speaks TLS.
    pub certificate: Option<CertificateDer<'static>>,
}

impl Endpoint {
    pub fn plain(address: impl ToString) -> Self {
        Self {
            address: address.to_string(),
            certificate: None,
        }
    }

    pub(super) fn connect(&self) -> Result<Box<dyn Socket>> {
        if let Some(path) = self.address.strip_prefix("unix:") {
            let socket = UnixStream::connect(path)?;
            socket.set_nonblocking(true)?;
            return Ok(Box::new(socket));
        }
        let mut socket = TcpStream::connect(&self.address)?;
        socket.set_nodelay(true)?;
        let session = self
            .certificate
            .clone()
            .map(|trusted| shake_hands(&mut socket, trusted))
            .transpose()?;
        socket.set_nonblocking(true)?;
        Ok(match session {
            Some(session) => Box::new(Tls(StreamOwned::new(session, socket))),
            None => Box::new(socket),
        })
    }
}

fn shake_hands(socket: &mut TcpStream, trusted: CertificateDer) -> Result<ClientConnection> {
    let mut roots = RootCertStore::empty();
    roots.add(trusted)?;
    let mut config = ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into()];
    let mut session = ClientConnection::new(Arc::new(config), socket.peer_addr()?.ip().into())?;
    socket.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
    session.complete_io(socket)?;
    Ok(session)
}

struct Tls(StreamOwned<ClientConnection, TcpStream>);

impl Read for Tls {
    /// Takes every record that has arrived, since `poll` cannot see those that rustls holds.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = self.0.read(buffer)?;
        while let Ok(length @ 1..) = self.0.read(&mut buffer[filled..]) {
            filled += length;
        }
        Ok(filled)
    }
}

impl Write for Tls {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl AsFd for Tls {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.sock.as_fd()
    }
}
