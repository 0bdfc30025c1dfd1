//! A TCP proxy that stands for the network between a service and Redis.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use super::redis;

/// Bytes on their way, and when they arrive.
type Packet = (Vec<u8>, Instant);

pub struct Proxy {
    address: SocketAddr,
    /// How often the network has been cut or mended. While it is odd, the network is cut.
    changes: Arc<AtomicU32>,
}

impl Proxy {
    /// Listens until the benchmark exits.
    pub fn start(target: SocketAddr, round_trip: Duration) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let proxy = Self {
            address: listener.local_addr()?,
            changes: Arc::default(),
        };
        let changes = Arc::clone(&proxy.changes);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                // On failure the client sees its connection close, as it would without a proxy.
                let _ = join(client, target, round_trip / 2, &changes);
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

fn join(
    client: TcpStream,
    target: SocketAddr,
    delay: Duration,
    changes: &Arc<AtomicU32>,
) -> io::Result<()> {
    let server = TcpStream::connect(target)?;
    let at_start = changes.load(Relaxed);
    for (from, to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
        to.set_nodelay(true)?;
        let changes = Arc::clone(changes);
        let is_whole = move || at_start.is_multiple_of(2) && changes.load(Relaxed) == at_start;
        // Two threads, so that a packet's delay does not hold up the reading of the next.
        let (wire, packets) = channel();
        thread::spawn(move || collect(from, &wire, delay, is_whole));
        thread::spawn(move || deliver(packets, to));
    }
    Ok(())
}

fn collect(
    mut from: TcpStream,
    wire: &Sender<Packet>,
    delay: Duration,
    is_whole: impl Fn() -> bool,
) {
    let mut buffer = [0; 16 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        if is_whole()
            && wire
                .send((buffer[..length].to_vec(), Instant::now() + delay))
                .is_err()
        {
            return;
        }
    }
}

fn deliver(packets: Receiver<Packet>, mut to: TcpStream) -> io::Result<()> {
    for (bytes, arrival) in packets {
        thread::sleep(arrival.saturating_duration_since(Instant::now()));
        to.write_all(&bytes)?;
    }
    to.shutdown(Shutdown::Both)
}
