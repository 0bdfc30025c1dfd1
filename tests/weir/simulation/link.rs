//! A virtual network between one replica and a real Redis. Each command runs at once, on a socket
//! that blocks, so only the link's own delays take any of the paused clock's time.

use std::io::{self, BufRead, Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use rand::RngExt;
use rand::rngs::SmallRng;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream, ReadHalf};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};
use weir::{Address, Clock, Millis, Network, Stream};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    /// Each round trip takes from the first time to the second.
    Delay(Millis, Millis),
    /// Connections are closed, and new ones refused.
    Down,
    /// Commands wait, and run afterwards.
    Frozen,
    /// A connection that meets this is silent for good.
    Cut,
}

pub const HEALTHY: Condition = Condition::Delay(0, 0);

#[derive(Clone)]
pub struct Link {
    pub condition: watch::Sender<Condition>,
    /// Redis's.
    pub clock: Clock,
    pub random: Arc<Mutex<SmallRng>>,
}

impl Network for Link {
    fn connect<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, io::Result<Stream>> {
        Box::pin(async move {
            if *self.condition.borrow() == Condition::Down {
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            let redis = TcpStream::connect(address.to_string())?;
            redis.set_nodelay(true)?;
            let (near, far) = tokio::io::duplex(1 << 24);
            tokio::spawn(self.clone().carry(far, redis));
            Ok(Box::new(near) as Stream)
        })
    }
}

impl Link {
    async fn carry(self, replica: DuplexStream, redis: TcpStream) {
        let (from_replica, mut to_replica) = tokio::io::split(replica);
        let (commands, mut arriving) = mpsc::unbounded_channel();
        let (replies, mut returning) = mpsc::unbounded_channel();
        let send = async {
            let mut from_replica = BufReader::new(from_replica);
            while let Some(command) = read_command(&mut from_replica).await {
                let round_trip = self.round_trip();
                let _ = commands.send((command, Instant::now() + round_trip / 2, round_trip));
            }
            // What was sent before the replica hung up still runs.
            drop(commands);
        };
        let run = async {
            let mut redis = io::BufReader::new(redis);
            while let Some((command, arrival, round_trip)) = arriving.recv().await {
                wait_until(arrival).await;
                let mut condition = self.condition.subscribe();
                let is_cut = *condition
                    .wait_for(|now| *now != Condition::Frozen)
                    .await
                    .ok()?
                    == Condition::Cut;
                if is_cut {
                    while arriving.recv().await.is_some() {}
                    break;
                }
                let reply = self.execute(&mut redis, command).ok()?;
                let _ = replies.send((reply, Instant::now() + round_trip - round_trip / 2));
            }
            Some(())
        };
        let answer = async {
            while let Some((reply, arrival)) = returning.recv().await {
                wait_until(arrival).await;
                let _ = to_replica.write_all(&reply).await;
            }
        };
        let mut condition = self.condition.subscribe();
        tokio::select! {
            biased;
            _ = async { condition.wait_for(|now| *now == Condition::Down).await.map(|_| ()) } => {}
            _ = async { tokio::join!(send, answer) } => {}
            _ = run => {}
        }
    }

    /// In whole milliseconds each way, like the clock's timers.
    fn round_trip(&self) -> Duration {
        let Condition::Delay(least, most) = *self.condition.borrow() else {
            return Duration::ZERO;
        };
        Duration::from_millis(self.random.lock().unwrap().random_range(least..=most))
    }

    fn execute(
        &self,
        redis: &mut io::BufReader<TcpStream>,
        mut words: Vec<Vec<u8>>,
    ) -> io::Result<Vec<u8>> {
        // Each of Weir's own scripts ends in the time, which must be that of its running.
        if words[0].starts_with(b"EVAL") && words[1] != b"return 1" {
            *words.last_mut().unwrap() = self.clock.now().to_string().into();
        }
        let mut command = redis::Cmd::new();
        redis
            .get_mut()
            .write_all(&command.arg(words).get_packed_command())?;
        let mut reply = Vec::new();
        copy_value(redis, &mut reply)?;
        Ok(reply)
    }
}

async fn wait_until(time: Instant) {
    if time >= Instant::now() + Duration::from_millis(1) {
        sleep_until(time).await;
    }
}

async fn read_command(from: &mut BufReader<ReadHalf<DuplexStream>>) -> Option<Vec<Vec<u8>>> {
    async fn length(from: &mut BufReader<ReadHalf<DuplexStream>>) -> Option<usize> {
        let mut line = String::new();
        from.read_line(&mut line).await.ok()?;
        line.get(1..)?.trim_end().parse().ok()
    }
    let mut words = Vec::new();
    for _ in 0..length(from).await? {
        let mut word = vec![0; length(from).await? + 2];
        from.read_exact(&mut word).await.ok()?;
        word.truncate(word.len() - 2);
        words.push(word);
    }
    Some(words)
}

fn copy_value(from: &mut io::BufReader<TcpStream>, to: &mut Vec<u8>) -> io::Result<()> {
    let mut line = String::new();
    from.read_line(&mut line)?;
    to.extend(line.bytes());
    let (kind, rest) = line
        .split_at_checked(1)
        .ok_or(io::ErrorKind::UnexpectedEof)?;
    match (kind, rest.trim_end().parse::<u64>()) {
        ("$", Ok(length)) => drop(from.take(length + 2).read_to_end(to)?),
        ("*", Ok(length)) => (0..length).try_for_each(|_| copy_value(from, to))?,
        _ => {}
    }
    Ok(())
}
