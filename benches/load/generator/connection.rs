//! What the generator needs of a connection, in either version of HTTP.

use std::time::Instant;

use anyhow::{Context, Result};
use nix::poll::PollFd;

use super::hpack::RequestHeaders;
use super::http1::Http1;
use super::http2::Http2;
use super::{Call, Endpoint, Outcome, Traffic};

/// The calls that have ended, for the generator to collect.
pub type Ended = Vec<(Call, Outcome)>;

pub trait Connection {
    fn is_closing(&self) -> bool;

    /// Whether another call may start, with at most `most` in flight.
    fn has_room(&self, most: usize) -> bool;

    /// The nearest deadline, unless no call is in flight.
    fn deadline(&self) -> Option<Instant>;

    fn poll_fd(&self) -> PollFd<'_>;

    fn start(&mut self, call: Call, request: Vec<u8>);

    /// Gives up on the calls that are past their deadline.
    fn expire(&mut self, now: Instant, ended: &mut Ended);

    fn flush(&mut self);

    fn receive(&mut self, scratch: &mut [u8], ended: &mut Ended) -> Result<()>;
}

pub fn open(endpoint: &Endpoint, traffic: &Traffic) -> Result<Box<dyn Connection>> {
    let socket = endpoint
        .connect()
        .with_context(|| format!("cannot connect to {}", endpoint.address))?;
    let Traffic {
        api,
        authority,
        timeout,
        ..
    } = *traffic;
    Ok(if api.is_grpc() {
        Box::new(Http2::new(
            socket,
            api,
            RequestHeaders::new(authority, api.path(), timeout),
        ))
    } else {
        Box::new(Http1::new(socket, api))
    })
}
