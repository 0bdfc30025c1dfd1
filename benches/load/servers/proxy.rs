//! A TCP proxy that stands for the network between a service and Redis.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;

use super::redis;

pub struct Proxy {
    address: SocketAddr,
    /// How often the network has been cut or mended. While it is odd, the network is cut.
    changes: Arc<AtomicU32>,
}

impl Proxy {
    /// Listens until the benchmark exits.
    pub fn start(target: SocketAddr) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let proxy = Self { address: listener.local_addr()?, changes: Arc::default() };
        let changes = Arc::clone(&proxy.changes);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                // On failure the client sees its connection close, as it would without a proxy.
                let _ = join(client, target, &changes);
            }
        });
        Ok(proxy)
    }

    pub fn url(&self) -> String {
        redis::url(self.address)
    }

    /// Drops every byte during `outage`. A connection that saw the cut stays silent for good, as
    /// when a firewall forgets it: the client has to notice, and dial again.
    pub fn cut_during(&self, outage: impl FnOnce()) {
        self.changes.fetch_add(1, Relaxed);
        outage();
        self.changes.fetch_add(1, Relaxed);
    }
}

fn join(client: TcpStream, target: SocketAddr, changes: &Arc<AtomicU32>) -> io::Result<()> {
    let server = TcpStream::connect(target)?;
    let at_start = changes.load(Relaxed);
    for (from, to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
        to.set_nodelay(true)?;
        let changes = Arc::clone(changes);
        let is_whole = move || at_start.is_multiple_of(2) && changes.load(Relaxed) == at_start;
        thread::spawn(move || forward(from, to, is_whole));
    }
    Ok(())
}

fn forward(mut from: TcpStream, mut to: TcpStream, is_whole: impl Fn() -> bool) -> io::Result<()> {
    let mut buffer = [0; 16 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        if is_whole() {
            to.write_all(&buffer[..length])?;
        }
    }
    to.shutdown(Shutdown::Both)
}
