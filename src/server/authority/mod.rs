//! Envoy sends its cluster's name as `:authority`, and Istio's and Contour's hold `|` and `/`. The
//! `h2` crate resets such a call, and Envoy then lets the request through. Weir has no use for the
//! authority, so it is overwritten on the way in by letters of the same encoded and decoded length.
//! That moves no byte of any frame, and keeps both ends' HPACK tables in step.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::io::poll_read_buf;

const PREFACE: usize = 24;
const FRAME_HEAD: usize = 9;
/// HTTP/2's default. `h2` refuses a larger frame.
const MAX_FRAME: usize = 16384;
/// `h2` never gives back the room that a connection's streams once took, so a flood comes in parts.
const CALLS_AT_ONCE: usize = 256;
const HEADERS: u8 = 0x1;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

/// How many of HPACK's canonical Huffman codes have each length, from 1 bit to 30.
const CODES_OF_LENGTH: [u32; 30] = [
    0, 0, 0, 0, 10, 26, 32, 6, 0, 5, 3, 2, 6, 2, 3, 0, 0, 0, 3, 8, 13, 26, 29, 12, 4, 15, 19, 29,
    0, 4,
];
/// The codes of `a`, `b`, `j` and `X`, which have 5, 6, 7 and 8 bits.
const LETTERS: [u8; 4] = [0b00011, 0b100011, 0b1110100, 0b11111100];
const NAME: [&[u8]; 2] = [b":authority", b"\xb8\x3b\x53\x39\xec\x32\x7d\x7f"];

/// It offers no vectored writes, which makes `h2` gather answers of up to 1 KB into one write.
pub(super) struct AuthorityMask<T> {
    stream: T,
    buffer: BytesMut,
    /// Where the next frame starts, which may be past the buffer's end. All before it may be read.
    next_frame: usize,
    /// Since it last gave other tasks a turn.
    calls_read: usize,
}

impl<T> AuthorityMask<T> {
    pub fn new(stream: T) -> Self {
        Self {
            stream,
            buffer: BytesMut::new(),
            next_frame: PREFACE,
            calls_read: 0,
        }
    }

    fn scan(&mut self) {
        while let Some(&[high, middle, low, kind, flags, ..]) = self
            .buffer
            .get(self.next_frame..self.next_frame + FRAME_HEAD)
        {
            let (start, length) = (
                self.next_frame + FRAME_HEAD,
                u32::from_be_bytes([0, high, middle, low]) as usize,
            );
            if kind == HEADERS && length <= MAX_FRAME {
                let Some(payload) = self.buffer.get_mut(start..start + length) else {
                    return;
                };
                mask_frame(payload, flags);
                self.calls_read += 1;
            }
            self.next_frame = start + length;
        }
    }
}

/// Pseudo-headers come first, so a block's later frames need no look. Malformed input is left to `h2`.
fn mask_frame(payload: &mut [u8], flags: u8) -> Option<()> {
    let (padding, mut at) = if flags & PADDED != 0 {
        (usize::from(*payload.first()?), 1)
    } else {
        (0, 0)
    };
    at += if flags & PRIORITY != 0 { 5 } else { 0 };
    let end = payload.len().checked_sub(padding)?;
    let block = &mut payload[..end];
    loop {
        let (prefix_bits, is_literal) = match block.get(at)? {
            0x80.. => (7, false),
            0x40.. => (6, true),
            0x20.. => (5, false),
            _ => (4, true),
        };
        let index = integer(block, &mut at, prefix_bits)?;
        if is_literal {
            let is_authority = index == 1
                || index == 0
                    && string(block, &mut at).is_some_and(|(name, _)| NAME.contains(&&*name));
            match string(block, &mut at)? {
                (value, true) if is_authority => return mask_huffman(value),
                (value, false) if is_authority => value.fill(b'a'),
                _ => {}
            }
        }
    }
}

fn integer(block: &[u8], at: &mut usize, prefix_bits: u32) -> Option<usize> {
    let mut bytes = block.get(*at..)?.iter().inspect(|_| *at += 1);
    let full = (1 << prefix_bits) - 1;
    let mut value = usize::from(*bytes.next()?) & full;
    if value < full {
        return Some(value);
    }
    for (shift, byte) in [0, 7, 14].into_iter().zip(bytes) {
        value += usize::from(byte & 0x7F) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

/// Its bytes, and whether they are Huffman-coded.
fn string<'a>(block: &'a mut [u8], at: &mut usize) -> Option<(&'a mut [u8], bool)> {
    let is_huffman = block.get(*at)? & 0x80 != 0;
    let length = integer(block, at, 7)?;
    *at += length;
    Some((block.get_mut(*at - length..*at)?, is_huffman))
}

fn mask_huffman(value: &mut [u8]) -> Option<()> {
    let symbols = count_symbols(value)?;
    // The letters must fill the bytes, but for up to 7 bits of padding.
    let mut spare_bits = (8 * value.len())
        .min(8 * symbols)
        .checked_sub(5 * symbols)?;
    if symbols < value.len() {
        return None;
    }
    value.fill(0xFF);
    let mut position = 0;
    for _ in 0..symbols {
        let extra = spare_bits.min(3);
        spare_bits -= extra;
        for bit in (0..5 + extra).rev() {
            value[position / 8] ^= (!LETTERS[extra] >> bit & 1) << (7 - position % 8);
            position += 1;
        }
    }
    Some(())
}

fn count_symbols(value: &[u8]) -> Option<usize> {
    // `rank` is the code read so far, less the first code of its length.
    let (mut symbols, mut rank, mut length) = (0, 0, 0);
    for bit in value
        .iter()
        .flat_map(|byte| (0..8).rev().map(move |shift| u32::from(byte >> shift & 1)))
    {
        match (rank * 2 + bit).checked_sub(*CODES_OF_LENGTH.get(length)?) {
            Some(beyond) => (rank, length) = (beyond, length + 1),
            None => (symbols, rank, length) = (symbols + 1, 0, 0),
        }
    }
    Some(symbols)
}

impl<T: AsyncRead + Unpin> AsyncRead for AuthorityMask<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        output: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        while this.next_frame.min(this.buffer.len()) == 0 {
            if this.calls_read >= CALLS_AT_ONCE {
                this.calls_read = 0;
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            this.buffer.reserve(MAX_FRAME);
            let read = poll_read_buf(Pin::new(&mut this.stream), context, &mut this.buffer);
            if read.is_pending() && this.buffer.is_empty() {
                // An idle connection needs none.
                (this.buffer, this.calls_read) = (BytesMut::new(), 0);
            }
            if ready!(read)? == 0 {
                this.next_frame = this.buffer.len();
                break;
            }
            this.scan();
        }
        let length = this
            .next_frame
            .min(this.buffer.len())
            .min(output.remaining());
        output.put_slice(&this.buffer[..length]);
        this.buffer.advance(length);
        this.next_frame -= length;
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for AuthorityMask<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests;
