//! Reading a message in place, where to decode it would cost too much.

use prost::decode_length_delimiter;
use prost_reflect::{Kind, MessageDescriptor};

/// Visits a message's length-delimited fields. `None` if it is malformed, or `visit` says so.
pub fn each_text<'a>(
    mut message: &'a [u8],
    mut visit: impl FnMut(u32, &'a [u8]) -> Option<()>,
) -> Option<()> {
    let varint = |message: &mut &[u8]| decode_length_delimiter(message).ok();
    while !message.is_empty() {
        let tag = varint(&mut message)?;
        match tag & 7 {
            0 => _ = varint(&mut message)?,
            1 => _ = message.split_off(..8)?,
            5 => _ = message.split_off(..4)?,
            2 => {
                let length = varint(&mut message)?;
                visit((tag >> 3) as u32, message.split_off(..length)?)?;
            }
            _ => return None,
        }
    }
    Some(())
}

/// Whether a message is whole, and holds at most so many others at any depth. Each takes two bytes
/// on the wire, and up to a hundred times that once decoded.
pub fn has_at_most(mut parts: usize, message: &[u8], kind: &MessageDescriptor) -> bool {
    count_down(&mut parts, message, kind, 0).is_some()
}

fn count_down(
    parts: &mut usize,
    message: &[u8],
    kind: &MessageDescriptor,
    depth: u32,
) -> Option<()> {
    /// prost's own limit.
    const MAX_DEPTH: u32 = 100;
    each_text(message, |number, text| {
        let Some(Kind::Message(inner)) = kind.get_field(number).map(|field| field.kind()) else {
            return Some(());
        };
        *parts = parts.checked_sub(1).filter(|_| depth < MAX_DEPTH)?;
        count_down(parts, text, &inner, depth + 1)
    })
}
