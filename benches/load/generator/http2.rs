//! One HTTP/2 connection and the calls in flight on it.

use std::collections::VecDeque;
use std::io::ErrorKind::WouldBlock;
use std::time::Instant;

use anyhow::{Result, ensure};
use nix::poll::PollFd;

use super::api::Api;
use super::connection::{Connection, Ended};
use super::frame::{self, DEFAULT_WINDOW, Frame, MAX_PAYLOAD, MAX_U31, Outbox};
use super::frame::{flag, kind, setting};
use super::hpack::{RequestHeaders, StatusReader};
use super::socket::Socket;
use super::{Call, Outcome};

/// So large that the service never waits for the generator.
const RECEIVE_WINDOW: u32 = 1 << 28;

struct Stream {
    id: u32,
    call: Call,
    window: i64,
    unsent: Vec<u8>,
    reply: Vec<u8>,
    is_follow_up: bool,
}

impl Stream {
    /// Sends as much of the request as flow control allows.
    fn send(&mut self, shared_window: &mut i64, outbox: &mut Outbox) {
        while !self.unsent.is_empty() && self.window > 0 && *shared_window > 0 {
            let window = self.window.min(*shared_window) as usize;
            let length = self.unsent.len().min(window).min(MAX_PAYLOAD);
            let flags = if length == self.unsent.len() {
                flag::END_STREAM
            } else {
                flag::NONE
            };
            outbox.put(kind::DATA, flags, self.id, &self.unsent[..length]);
            self.unsent.drain(..length);
            self.window -= length as i64;
            *shared_window -= length as i64;
        }
    }
}

#[derive(PartialEq)]
enum State {
    AwaitingSettings,
    Open,
    Closing,
}

pub struct Http2 {
    socket: Box<dyn Socket>,
    state: State,
    api: Api,
    headers: RequestHeaders,
    status: StatusReader,
    inbox: Vec<u8>,
    outbox: Outbox,
    /// Oldest first, and so in order of id.
    streams: VecDeque<Stream>,
    next_id: u32,
    max_streams: usize,
    initial_window: i64,
    shared_window: i64,
    unacknowledged: u32,
}

impl Http2 {
    pub fn new(socket: Box<dyn Socket>, api: Api, headers: RequestHeaders) -> Self {
        let mut outbox = Outbox(frame::PREFACE.to_vec());
        outbox.put_settings(&[
            (setting::ENABLE_PUSH, 0),
            (setting::INITIAL_WINDOW_SIZE, RECEIVE_WINDOW),
        ]);
        outbox.put_number(kind::WINDOW_UPDATE, 0, RECEIVE_WINDOW - DEFAULT_WINDOW);
        Self {
            socket,
            state: State::AwaitingSettings,
            api,
            headers,
            status: StatusReader::default(),
            inbox: Vec::new(),
            outbox,
            streams: VecDeque::new(),
            next_id: 1,
            max_streams: usize::MAX,
            initial_window: DEFAULT_WINDOW.into(),
            shared_window: DEFAULT_WINDOW.into(),
            unacknowledged: 0,
        }
    }
}

impl Connection for Http2 {
    fn is_closing(&self) -> bool {
        self.state == State::Closing
    }

    fn has_room(&self, most: usize) -> bool {
        self.state == State::Open && self.streams.len() < self.max_streams.min(most)
    }

    fn deadline(&self) -> Option<Instant> {
        self.streams.front().map(|stream| stream.call.deadline)
    }

    fn poll_fd(&self) -> PollFd<'_> {
        self.socket.poll_fd(&self.outbox.0)
    }

    fn start(&mut self, call: Call, request: Vec<u8>) {
        let id = self.next_id;
        let headers = match id {
            1 => &self.headers.spelled_out,
            _ => &self.headers.indexed,
        };
        self.outbox
            .put(kind::HEADERS, flag::END_HEADERS, id, headers);
        let mut stream = Stream {
            id,
            call,
            window: self.initial_window,
            unsent: request,
            reply: Vec::new(),
            is_follow_up: false,
        };
        stream.send(&mut self.shared_window, &mut self.outbox);
        self.streams.push_back(stream);
        self.next_id += 2;
        if self.next_id > MAX_U31 {
            self.state = State::Closing;
        }
    }

    /// Resets the calls that are past their deadline, with the code that Envoy uses.
    fn expire(&mut self, now: Instant, ended: &mut Ended) {
        while self.deadline().is_some_and(|deadline| deadline <= now) {
            let id = self.streams[0].id;
            self.outbox
                .put_number(kind::RST_STREAM, id, frame::INTERNAL_ERROR);
            self.end(id, Outcome::Error, ended);
        }
    }

    fn flush(&mut self) {
        self.socket.send(&mut self.outbox.0);
    }

    fn receive(&mut self, scratch: &mut [u8], ended: &mut Ended) -> Result<()> {
        let length = match self.socket.read(scratch) {
            Err(error) if error.kind() == WouldBlock => return Ok(()),
            Ok(0) | Err(_) => return self.close_after(0, ended),
            Ok(length) => length,
        };
        let mut inbox = std::mem::take(&mut self.inbox);
        inbox.extend_from_slice(&scratch[..length]);
        let mut unread = inbox.as_slice();
        while let Some(frame) = Frame::take(&mut unread) {
            self.on_frame(&frame, ended)?;
        }
        inbox.drain(..inbox.len() - unread.len());
        self.inbox = inbox;
        Ok(())
    }
}

impl Http2 {
    fn on_frame(&mut self, frame: &Frame, ended: &mut Ended) -> Result<()> {
        match frame.kind {
            kind::DATA => self.on_data(frame)?,
            kind::HEADERS => self.on_headers(frame, ended)?,
            kind::RST_STREAM => self.end(frame.stream, Outcome::Error, ended),
            kind::WINDOW_UPDATE => self.on_window_update(frame)?,
            kind::GOAWAY => self.close_after(frame.number()?, ended)?,
            kind::SETTINGS if !frame.has(flag::ACK) => self.on_settings(frame),
            kind::PING if !frame.has(flag::ACK) => {
                self.outbox.put(kind::PING, flag::ACK, 0, frame.payload);
            }
            _ => {}
        }
        Ok(())
    }

    fn on_data(&mut self, frame: &Frame) -> Result<()> {
        if let Some(index) = self.find(frame.stream) {
            self.streams[index].reply.extend(frame.content()?);
        }
        self.unacknowledged += frame.payload.len() as u32;
        if self.unacknowledged > RECEIVE_WINDOW / 2 {
            let length = std::mem::take(&mut self.unacknowledged);
            self.outbox.put_number(kind::WINDOW_UPDATE, 0, length);
        }
        Ok(())
    }

    fn on_headers(&mut self, frame: &Frame, ended: &mut Ended) -> Result<()> {
        ensure!(frame.has(flag::END_HEADERS), "headers longer than a frame");
        let ok = self.status.says_ok(frame.content()?)?;
        if frame.has(flag::END_STREAM) {
            let outcome = match self.find(frame.stream) {
                Some(index) if ok => self.api.outcome(&self.streams[index].reply),
                _ => Outcome::Error,
            };
            let stream = self.find(frame.stream).map(|index| &self.streams[index]);
            let needs_follow_up =
                matches!(self.api, Api::Settled) && stream.is_some_and(|it| !it.is_follow_up);
            match stream.and_then(|it| Some((it.call, self.api.follow_up(&it.reply)?))) {
                Some((call, request)) => {
                    self.end(frame.stream, outcome, &mut Ended::new());
                    self.start(call, request);
                    if let Some(started) = self.streams.back_mut() {
                        started.is_follow_up = true;
                    }
                }
                None if needs_follow_up => self.end(frame.stream, Outcome::Error, ended),
                None => self.end(frame.stream, outcome, ended),
            }
        }
        Ok(())
    }

    fn on_window_update(&mut self, frame: &Frame) -> Result<()> {
        let increment = i64::from(frame.number()?);
        if frame.stream == 0 {
            self.shared_window += increment;
        } else if let Some(index) = self.find(frame.stream) {
            self.streams[index].window += increment;
        }
        self.resume_sending();
        Ok(())
    }

    fn on_settings(&mut self, frame: &Frame) {
        for (setting, value) in frame.settings() {
            match setting {
                setting::MAX_CONCURRENT_STREAMS => self.max_streams = value as usize,
                setting::INITIAL_WINDOW_SIZE => {
                    let change = i64::from(value) - self.initial_window;
                    self.initial_window += change;
                    for stream in &mut self.streams {
                        stream.window += change;
                    }
                }
                _ => {}
            }
        }
        self.outbox.put(kind::SETTINGS, flag::ACK, 0, &[]);
        if self.state == State::AwaitingSettings {
            self.state = State::Open;
        }
        self.resume_sending();
    }

    fn resume_sending(&mut self) {
        for stream in &mut self.streams {
            stream.send(&mut self.shared_window, &mut self.outbox);
        }
    }

    /// Fails the calls after `last_id`, and lets the others finish.
    fn close_after(&mut self, last_id: u32, ended: &mut Ended) -> Result<()> {
        ensure!(
            self.state != State::AwaitingSettings,
            "the service hung up at once: is this its gRPC port, without TLS?"
        );
        self.state = State::Closing;
        let kept = self.streams.partition_point(|stream| stream.id <= last_id);
        let lost = self.streams.drain(kept..);
        ended.extend(lost.map(|stream| (stream.call, Outcome::Error)));
        Ok(())
    }

    fn end(&mut self, id: u32, outcome: Outcome, ended: &mut Ended) {
        let stream = self.find(id).and_then(|index| self.streams.remove(index));
        ended.extend(stream.map(|stream| (stream.call, outcome)));
    }

    fn find(&self, id: u32) -> Option<usize> {
        // Answers mostly come in order.
        if self.streams.front()?.id == id {
            return Some(0);
        }
        self.streams
            .binary_search_by_key(&id, |stream| stream.id)
            .ok()
    }
}
