//! One HTTP/1.1 connection, kept alive, with one call at a time.

use std::io::ErrorKind::WouldBlock;
use std::time::Instant;

use anyhow::{Context, Result};
use nix::poll::PollFd;

use super::connection::{Connection, Ended};
use super::socket::Socket;
use super::{Api, Call, Outcome};

const END_OF_HEAD: &[u8] = b"\r\n\r\n";

pub struct Http1 {
    socket: Box<dyn Socket>,
    api: Api,
    call: Option<Call>,
    unsent: Vec<u8>,
    response: Vec<u8>,
    is_closing: bool,
}

impl Http1 {
    pub fn new(socket: Box<dyn Socket>, api: Api) -> Self {
        Self {
            socket,
            api,
            call: None,
            unsent: Vec::new(),
            response: Vec::new(),
            is_closing: false,
        }
    }

    fn end(&mut self, outcome: Outcome, ended: &mut Ended) {
        ended.extend(self.call.take().map(|call| (call, outcome)));
        self.response.clear();
        // A late answer would be taken for the next call's.
        self.is_closing |= outcome == Outcome::Error;
    }
}

impl Connection for Http1 {
    fn is_closing(&self) -> bool {
        self.is_closing
    }

    fn has_room(&self, _most: usize) -> bool {
        !self.is_closing && self.call.is_none()
    }

    fn deadline(&self) -> Option<Instant> {
        self.call.map(|call| call.deadline)
    }

    fn poll_fd(&self) -> PollFd<'_> {
        self.socket.poll_fd(&self.unsent)
    }

    fn start(&mut self, call: Call, request: Vec<u8>) {
        self.call = Some(call);
        self.unsent = request;
    }

    fn expire(&mut self, now: Instant, ended: &mut Ended) {
        if self.deadline().is_some_and(|deadline| deadline <= now) {
            self.end(Outcome::Error, ended);
        }
    }

    fn flush(&mut self) {
        self.socket.send(&mut self.unsent);
    }

    fn receive(&mut self, scratch: &mut [u8], ended: &mut Ended) -> Result<()> {
        match self.socket.read(scratch) {
            Err(error) if error.kind() == WouldBlock => {}
            Ok(0) | Err(_) => self.end(Outcome::Error, ended),
            Ok(length) => self.response.extend_from_slice(&scratch[..length]),
        }
        if is_whole(&self.response)? {
            // A listener that is draining says so.
            self.is_closing |= memchr::memmem::find(&self.response, b"connection: close").is_some();
            self.end(self.api.outcome(&self.response), ended);
        }
        Ok(())
    }
}

fn is_whole(response: &[u8]) -> Result<bool> {
    let Some(head_length) = response
        .windows(END_OF_HEAD.len())
        .position(|it| it == END_OF_HEAD)
    else {
        return Ok(false);
    };
    let mut headers = str::from_utf8(&response[..head_length])?
        .lines()
        .filter_map(|line| line.split_once(':'));
    let (_, body_length) = headers
        .find(|(name, _)| name.eq_ignore_ascii_case("content-length"))
        .context("no content-length")?;
    Ok(response.len() >= head_length + END_OF_HEAD.len() + body_length.trim().parse::<usize>()?)
}
