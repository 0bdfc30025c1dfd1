//! Sends the dotted stats to statsd or DogStatsD.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Context;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpStream, UdpSocket, lookup_host};

use super::stats::{METHOD_STATS, Stats};

/// Fits any link's packet.
const DATAGRAM: usize = 1400;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    Tcp,
    Udp,
    DogStatsd,
}

pub struct Statsd {
    /// Its host and port.
    pub server: (String, u16),
    pub dialect: Dialect,
    pub tags: BTreeMap<String, String>,
    pub interval: Duration,
}

/// The totals that the server has been told of.
#[derive(Default)]
struct Sent {
    counters: BTreeMap<String, u64>,
    calls: u64,
    seconds: f64,
}

impl Statsd {
    /// Never returns. What could not be sent goes with the next flush.
    pub async fn keep_sending(self, stats: impl Fn() -> Stats) {
        let mut sent = Sent::default();
        loop {
            tokio::time::sleep(self.interval).await;
            let now = stats();
            let outcome = tokio::time::timeout(
                self.interval.max(Duration::from_secs(1)),
                self.send(self.lines(&now, &sent)),
            )
            .await;
            match outcome.context("no answer").flatten() {
                Ok(()) => {
                    sent = Sent {
                        counters: now.counters,
                        calls: now.calls,
                        seconds: now.seconds,
                    }
                }
                Err(error) => {
                    tracing::debug!(server = ?self.server, %error, "cannot reach statsd")
                }
            }
        }
    }

    fn lines(&self, now: &Stats, sent: &Sent) -> Vec<String> {
        // A total that fell has started again.
        let growth = |name, total: u64| {
            total
                .checked_sub(sent.counters.get(name).copied().unwrap_or(0))
                .unwrap_or(total)
        };
        let grown = now
            .counters
            .iter()
            .map(|(name, total)| (name, growth(name, *total)))
            .filter(|(_, growth)| *growth > 0);
        let mut lines: Vec<_> = grown
            .map(|(name, growth)| self.line(name, &format!("{growth}|c")))
            .collect();
        if now.calls > sent.calls {
            // One sample, the mean, stands for all the calls.
            let calls = (now.calls - sent.calls) as f64;
            let mean = (now.seconds - sent.seconds) * 1000.0 / calls;
            lines.push(self.line(
                &format!("{METHOD_STATS}.response_time"),
                &format!("{mean:.3}|ms|@{}", 1.0 / calls),
            ));
        }
        lines
    }

    fn line(&self, name: &str, value: &str) -> String {
        let tags = |within| {
            self.tags.iter().map(move |(tag, value)| {
                format!("{tag}{within}{}", value.replace(['.', ':', '|'], "_"))
            })
        };
        match self.dialect {
            Dialect::DogStatsd if !self.tags.is_empty() => {
                format!(
                    "{name}:{value}|#{}\n",
                    tags(':').collect::<Vec<_>>().join(",")
                )
            }
            _ => format!(
                "{name}{}:{value}\n",
                tags('=').map(|tag| format!(".__{tag}")).collect::<String>()
            ),
        }
    }

    async fn send(&self, lines: Vec<String>) -> anyhow::Result<()> {
        if self.dialect == Dialect::Tcp {
            return Ok(TcpStream::connect(self.server.clone())
                .await?
                .write_all(lines.concat().as_bytes())
                .await?);
        }
        let server = lookup_host(self.server.clone())
            .await?
            .min()
            .context("the name has no address")?;
        let socket = UdpSocket::bind(if server.is_ipv4() {
            "0.0.0.0:0"
        } else {
            "[::]:0"
        })
        .await?;
        let mut datagrams = Vec::<String>::new();
        for line in lines {
            match datagrams
                .last_mut()
                .filter(|last| last.len() + line.len() <= DATAGRAM)
            {
                Some(last) => *last += &line,
                None => datagrams.push(line),
            }
        }
        for datagram in datagrams {
            socket.send_to(datagram.as_bytes(), server).await?;
        }
        Ok(())
    }
}
