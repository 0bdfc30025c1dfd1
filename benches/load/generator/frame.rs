//! HTTP/2 frames (RFC 9113), as far as a client of unary gRPC calls needs them.

use anyhow::{Context, Result};
use bytes::{Buf, BufMut};

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
pub const DEFAULT_WINDOW: u32 = 65_535;
pub const MAX_PAYLOAD: usize = 16_384;
/// Stream ids and windows have 31 bits.
pub const MAX_U31: u32 = u32::MAX >> 1;
pub const INTERNAL_ERROR: u32 = 2;

const HEADER_LENGTH: usize = 9;
const PRIORITY_LENGTH: usize = 5;

pub mod kind {
    pub const DATA: u8 = 0;
    pub const HEADERS: u8 = 1;
    pub const RST_STREAM: u8 = 3;
    pub const SETTINGS: u8 = 4;
    pub const PING: u8 = 6;
    pub const GOAWAY: u8 = 7;
    pub const WINDOW_UPDATE: u8 = 8;
}

pub mod flag {
    pub const NONE: u8 = 0;
    pub const ACK: u8 = 0x01;
    pub const END_STREAM: u8 = 0x01;
    pub const END_HEADERS: u8 = 0x04;
    pub const PADDED: u8 = 0x08;
    pub const PRIORITY: u8 = 0x20;
}

pub mod setting {
    pub const ENABLE_PUSH: u16 = 2;
    pub const MAX_CONCURRENT_STREAMS: u16 = 3;
    pub const INITIAL_WINDOW_SIZE: u16 = 4;
}

pub struct Frame<'a> {
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Takes the first frame off `input`, if all of it has arrived.
    pub fn take(input: &mut &'a [u8]) -> Option<Self> {
        let (mut header, rest) = input.split_at_checked(HEADER_LENGTH)?;
        let (payload, rest) = rest.split_at_checked(header.get_uint(3) as usize)?;
        *input = rest;
        Some(Self {
            kind: header.get_u8(),
            flags: header.get_u8(),
            stream: header.get_u32() & MAX_U31,
            payload,
        })
    }

    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// The payload of DATA or HEADERS, without padding and priority.
    pub fn content(&self) -> Result<&'a [u8]> {
        let mut payload = self.payload;
        let padding = if self.has(flag::PADDED) {
            payload.try_get_u8()?
        } else {
            0
        };
        let start = usize::from(self.has(flag::PRIORITY)) * PRIORITY_LENGTH;
        let end = payload.len().checked_sub(padding.into());
        end.and_then(|end| payload.get(start..end))
            .context("a frame is shorter than its padding")
    }

    /// The number that GOAWAY and WINDOW_UPDATE begin with.
    pub fn number(&self) -> Result<u32> {
        let mut payload = self.payload;
        Ok(payload.try_get_u32()? & MAX_U31)
    }

    pub fn settings(&self) -> impl Iterator<Item = (u16, u32)> {
        let pairs = self.payload.chunks_exact(6);
        pairs.map(|mut pair| (pair.get_u16(), pair.get_u32()))
    }
}

/// Frames waiting for the socket.
pub struct Outbox(pub Vec<u8>);

impl Outbox {
    pub fn put(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        self.0.put_uint(payload.len() as u64, 3);
        self.0.put_slice(&[kind, flags]);
        self.0.put_u32(stream);
        self.0.put_slice(payload);
    }

    pub fn put_number(&mut self, kind: u8, stream: u32, number: u32) {
        self.put(kind, flag::NONE, stream, &number.to_be_bytes());
    }

    pub fn put_settings(&mut self, settings: &[(u16, u32)]) {
        let mut payload = Vec::new();
        for &(setting, value) in settings {
            payload.put_u16(setting);
            payload.put_u32(value);
        }
        self.put(kind::SETTINGS, flag::NONE, 0, &payload);
    }
}
