//! Header compression (RFC 7541): enough to send Envoy's headers and to find `grpc-status`.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Buf;

const INDEXED: u8 = 0x80;
const ADD_TO_TABLE: u8 = 0x40;
const TABLE_SIZE_UPDATE: u8 = 0x20;
const FIRST_DYNAMIC_INDEX: usize = 62;
/// The table holds 4,096 bytes, and an entry takes at least 32.
const MAX_ENTRIES: usize = 128;

/// Each string as it is, and Huffman-coded. Knowing both forms saves a Huffman decoder.
const GRPC_STATUS: [&[u8]; 2] = [b"grpc-status", b"\x9a\xca\xc8\xb2\x12\x34\xda\x8f"];
const ZERO: [&[u8]; 2] = [b"0", b"\x07"];

/// The header blocks of a connection's first call, and of all the later ones.
#[derive(Clone)]
pub struct RequestHeaders {
    pub spelled_out: Vec<u8>,
    pub indexed: Vec<u8>,
}

impl RequestHeaders {
    /// The headers that Envoy's gRPC client sends, with no `initial_metadata`.
    pub fn new(authority: &str, path: &str, timeout: Duration) -> Self {
        let millis = timeout.as_millis();
        let headers = [
            (":method", "POST"),
            (":scheme", "http"),
            (":path", path),
            (":authority", authority),
            ("te", "trailers"),
            ("grpc-timeout", &format!("{millis}m")),
            ("content-type", "application/grpc"),
            ("x-envoy-internal", "true"),
            ("x-forwarded-for", "127.0.0.1"),
            ("x-envoy-expected-rq-timeout-ms", &millis.to_string()),
        ];
        let mut spelled_out = Vec::new();
        for (name, value) in headers {
            spelled_out.push(ADD_TO_TABLE);
            for text in [name, value] {
                assert!(text.len() < 127, "the length must fit in one byte");
                spelled_out.push(text.len() as u8);
                spelled_out.extend(text.bytes());
            }
        }
        // The newest entry has the lowest index.
        let indexes = (0..headers.len()).rev().map(|n| FIRST_DYNAMIC_INDEX + n);
        Self {
            spelled_out,
            indexed: indexes.map(|index| INDEXED | index as u8).collect(),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Field {
    StatusOk,
    StatusError,
    Other,
}

/// Follows the server's header table, so it must see every header block, in order.
#[derive(Default)]
pub struct StatusReader {
    /// Newest first. The server never refers to an entry that it has evicted, so keeping too many
    /// does no harm.
    table: VecDeque<Field>,
}

impl StatusReader {
    /// Whether the block holds `grpc-status: 0`.
    pub fn says_ok(&mut self, mut block: &[u8]) -> Result<bool> {
        let mut ok = false;
        while !block.is_empty() {
            ok |= self.field(&mut block)? == Field::StatusOk;
        }
        Ok(ok)
    }

    fn field(&mut self, block: &mut &[u8]) -> Result<Field> {
        match block[0] {
            INDEXED.. => self.entry(integer(block, 7)?),
            ADD_TO_TABLE.. => {
                let field = self.literal(block, 6)?;
                self.table.push_front(field);
                self.table.truncate(MAX_ENTRIES);
                Ok(field)
            }
            TABLE_SIZE_UPDATE.. => integer(block, 5).map(|_| Field::Other),
            _ => self.literal(block, 4),
        }
    }

    fn entry(&self, index: usize) -> Result<Field> {
        let Some(age) = index.checked_sub(FIRST_DYNAMIC_INDEX) else {
            return Ok(Field::Other);
        };
        self.table.get(age).copied().context("unknown header index")
    }

    fn literal(&self, block: &mut &[u8], index_bits: u8) -> Result<Field> {
        let is_status = match integer(block, index_bits)? {
            0 => GRPC_STATUS.contains(&string(block)?),
            index => self.entry(index)? != Field::Other,
        };
        Ok(match (is_status, ZERO.contains(&string(block)?)) {
            (true, true) => Field::StatusOk,
            (true, false) => Field::StatusError,
            (false, _) => Field::Other,
        })
    }
}

fn integer(block: &mut &[u8], prefix_bits: u8) -> Result<usize> {
    let full = (1 << prefix_bits) - 1;
    let prefix = usize::from(block.try_get_u8()?) & full;
    if prefix < full {
        return Ok(prefix);
    }
    // What does not fit in the prefix follows in the same form as a protobuf length.
    Ok(prefix.saturating_add(prost::decode_length_delimiter(block)?))
}

fn string<'a>(block: &mut &'a [u8]) -> Result<&'a [u8]> {
    let length = integer(block, 7)?;
    block.split_off(..length).context("a header is cut short")
}
