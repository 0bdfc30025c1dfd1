//! A TCP proxy that stands for the network between a service and Redis.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::redis;

/// Bytes on their way, and when they arrive.
type Packet = (Vec<u8>, Instant);

pub struct Proxy {
    address: SocketAddr,
    network: Arc<Network>,
}

struct Network {
    /// How often it has been cut or mended. While that is odd, it is cut.
    changes: AtomicU32,
    round_trip: Mutex<RangeInclusive<Duration>>,
}

impl Proxy {
    /// Listens until the benchmark exits.
    pub fn start(target: SocketAddr, round_trip: Duration) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let address = listener.local_addr()?;
        let network = Arc::new(Network {
            changes: 0.into(),
            round_trip: Mutex::new(round_trip..=round_trip),
        });
        let proxy = Self {
            address,
            network: network.clone(),
        };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                // On failure the client sees its connection close, as it would without a proxy.
                let _ = join(client, target, &network);
            }
        });
        Ok(proxy)
    }

    pub fn url(&self) -> String {
        redis::url(self.address)
    }

    /// Drops every byte for `outage`. A connection that saw the cut stays silent for good, as
    /// when a firewall forgets it: the client has to notice, and dial again.
    pub fn cut_for(&self, outage: Duration) {
        self.network.changes.fetch_add(1, Relaxed);
        thread::sleep(outage);
        self.network.changes.fetch_add(1, Relaxed);
    }

    /// For `length`, each way takes half of some time in `round_trip`.
    pub fn slow_for(&self, round_trip: RangeInclusive<Duration>, length: Duration) {
        let usual = std::mem::replace(&mut *self.network.round_trip.lock(), round_trip);
        thread::sleep(length);
        *self.network.round_trip.lock() = usual;
    }
}

fn join(client: TcpStream, target: SocketAddr, network: &Arc<Network>) -> io::Result<()> {
    let server = TcpStream::connect(target)?;
    let at_start = network.changes.load(Relaxed);
    for (from, to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
        to.set_nodelay(true)?;
        let network = Arc::clone(network);
        // Two threads, so that a packet's delay does not hold up the reading of the next.
        let (wire, packets) = channel();
        thread::spawn(move || collect(from, &wire, &network, at_start));
        thread::spawn(move || deliver(packets, to));
    }
    Ok(())
}

fn collect(mut from: TcpStream, wire: &Sender<Packet>, network: &Network, changes_at_start: u32) {
    let mut buffer = [0; 16 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        let is_whole =
            changes_at_start.is_multiple_of(2) && network.changes.load(Relaxed) == changes_at_start;
        let arrival = Instant::now() + rand::random_range(network.round_trip.lock().clone()) / 2;
        if is_whole && wire.send((buffer[..length].to_vec(), arrival)).is_err() {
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
