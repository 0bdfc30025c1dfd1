//! The load generator: one thread that writes HTTP/2 frames, or HTTP/1.1, straight to its sockets.
//!
//! A gRPC library would cost as much for each call as the service under test, and the two share
//! the machine's cores.

mod api;
mod connection;
mod frame;
mod hpack;
mod http1;
mod http2;
mod socket;
mod traffic;

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::poll::ppoll;
use nix::sys::prctl::set_timerslack;

pub use api::{Api, descriptor};
use connection::{Connection, Ended};
pub use socket::Endpoint;
pub use traffic::{DOMAIN, ENVOY_TIMEOUT, Matching, Traffic, Transport, at_least};
use traffic::{Keys, Template};

#[derive(Clone, Copy)]
pub enum Pace {
    /// Each answer starts the next call.
    ClosedLoop,
    /// Calls are due at even intervals, whatever the service does.
    PerSecond(NonZeroU32),
}

impl Pace {
    pub const fn per_second(calls: u32) -> Self {
        Self::PerSecond(NonZeroU32::new(calls).expect("a rate is above zero"))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Allowed,
    Denied,
    /// No decision by the deadline: a gRPC error, a reset, a lost connection or a late answer.
    Error,
}

#[derive(Clone, Copy)]
struct Call {
    key: u32,
    due: Instant,
    deadline: Instant,
}

#[derive(Clone, Copy)]
pub struct Answer {
    pub key: u32,
    pub outcome: Outcome,
    /// When the call should have been sent. Timing from here keeps a stall from hiding the calls
    /// that it delayed.
    pub due: Instant,
    pub received: Instant,
}

pub struct Generator {
    endpoint: Endpoint,
    traffic: Traffic,
    template: Template,
    keys: Keys,
    connections: Vec<Box<dyn Connection>>,
    scratch: Vec<u8>,
    ended: Ended,
}

impl Generator {
    pub fn new(endpoint: &Endpoint, traffic: &Traffic) -> Result<Self> {
        // By default Linux may wake a sleeper 50 µs late, which would be counted as latency.
        set_timerslack(1)?;
        Ok(Self {
            endpoint: endpoint.clone(),
            traffic: traffic.clone(),
            template: Template::new(traffic),
            keys: traffic.random_keys()?,
            connections: Vec::new(),
            scratch: vec![0; 256 << 10],
            ended: Vec::new(),
        })
    }

    /// Calls once for each key instead of at random. A run ends early when they are used up.
    pub fn with_each_key_once(mut self) -> Self {
        self.keys = Box::new(0..self.traffic.keys);
        self
    }

    /// Makes calls for `duration`, waits for the last of them, and reports each exactly once.
    pub fn run(
        &mut self,
        pace: Pace,
        duration: Duration,
        mut report: impl FnMut(Answer),
    ) -> Result<()> {
        let start = Instant::now();
        let end = start + duration;
        let mut scheduled = 0;
        loop {
            self.reconnect()?;
            let now = Instant::now();
            let next_start = match pace {
                Pace::ClosedLoop => (now < end && self.top_up(now)).then_some(end),
                Pace::PerSecond(rate) => self.catch_up(now, &mut scheduled, |index| {
                    let due = start + Duration::from_secs(index) / rate.get();
                    (due < end).then_some(due)
                }),
            };
            self.connections.iter_mut().for_each(|it| it.flush());
            let deadlines = self.connections.iter().filter_map(|it| it.deadline());
            let wake = deadlines.chain(next_start).min();
            if let Some(wake) = wake {
                self.receive(wake)?;
            }
            self.collect(&mut report);
            if wake.is_none() {
                return Ok(());
            }
        }
    }

    /// Runs, and keeps every answer.
    pub fn record(&mut self, pace: Pace, duration: Duration) -> Result<Vec<Answer>> {
        let mut answers = Vec::new();
        self.run(pace, duration, |answer| answers.push(answer))?;
        Ok(answers)
    }

    /// Replaces the connections that the service has closed or asked to leave.
    fn reconnect(&mut self) -> Result<()> {
        let connections = &mut self.connections;
        connections.retain(|it| !it.is_closing() || it.deadline().is_some());
        let usable = connections.iter().filter(|it| !it.is_closing()).count();
        for _ in usable..self.traffic.connections {
            connections.push(connection::open(&self.endpoint, &self.traffic)?);
        }
        Ok(())
    }

    /// Fills every connection with calls. False once the keys are used up.
    fn top_up(&mut self, now: Instant) -> bool {
        for index in 0..self.connections.len() {
            while self.connections[index].has_room(self.traffic.in_flight) {
                let Some(call) = self.next_call(now) else {
                    return false;
                };
                self.connections[index].start(call, self.template.request(call.key));
            }
        }
        true
    }

    /// Starts the calls that are due, on the connections in turn. Returns when to try again,
    /// unless the schedule is finished.
    fn catch_up(
        &mut self,
        now: Instant,
        scheduled: &mut u64,
        schedule: impl Fn(u64) -> Option<Instant>,
    ) -> Option<Instant> {
        loop {
            let due = schedule(*scheduled)?;
            if due > now {
                return Some(due);
            }
            let deadline = due + self.traffic.timeout;
            let count = self.connections.len();
            let free = (0..count)
                .map(|offset| (*scheduled as usize + offset) % count)
                .find(|&index| self.connections[index].has_room(usize::MAX));
            match free {
                _ if deadline <= now => {
                    let call = self.next_call(due)?;
                    self.ended.push((call, Outcome::Error));
                }
                Some(index) => {
                    let call = self.next_call(due)?;
                    self.connections[index].start(call, self.template.request(call.key));
                }
                None => return Some(deadline),
            }
            *scheduled += 1;
        }
    }

    fn next_call(&mut self, due: Instant) -> Option<Call> {
        Some(Call {
            key: self.keys.next()?,
            due,
            deadline: due + self.traffic.timeout,
        })
    }

    /// Sleeps until a socket is ready or until `wake`, and reads what has arrived.
    fn receive(&mut self, wake: Instant) -> Result<()> {
        let mut sockets: Vec<_> = self.connections.iter().map(|it| it.poll_fd()).collect();
        let timeout = wake.saturating_duration_since(Instant::now());
        ppoll(&mut sockets, Some(timeout.into()), None)?;
        let ready: Vec<_> = sockets.iter().map(|it| it.any() != Some(false)).collect();
        for (connection, ready) in self.connections.iter_mut().zip(ready) {
            if ready {
                connection.receive(&mut self.scratch, &mut self.ended)?;
            }
        }
        Ok(())
    }

    fn collect(&mut self, report: &mut impl FnMut(Answer)) {
        let now = Instant::now();
        for connection in &mut self.connections {
            connection.expire(now, &mut self.ended);
        }
        for (call, outcome) in self.ended.drain(..) {
            let in_time = now <= call.deadline;
            report(Answer {
                key: call.key,
                outcome: if in_time { outcome } else { Outcome::Error },
                due: call.due,
                received: now,
            });
        }
    }
}
