//! One gRPC request and its answer, on an `h2` stream.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use h2::RecvStream;
use h2::server::SendResponse;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use prost::Message;
use tonic::Status;

/// Room for 60 descriptors that each repeat a header of Envoy's largest default size.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;

static GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
static GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

pub enum Unread {
    TooLarge,
    Malformed(Status),
    /// The caller has given up.
    Reset,
}

/// Reads the one message of a unary call.
pub async fn read<M: Message + Default>(mut body: RecvStream) -> Result<M, Unread> {
    const PREFIX: usize = 5;
    let malformed = |reason: String| Unread::Malformed(Status::invalid_argument(reason));
    let mut bytes = Bytes::new();
    while let Some(chunk) = body.data().await {
        let chunk = chunk.map_err(|_| Unread::Reset)?;
        let _ = body.flow_control().release_capacity(chunk.len());
        if bytes.len() + chunk.len() > PREFIX + MAX_MESSAGE_BYTES {
            return Err(Unread::TooLarge);
        }
        if bytes.is_empty() {
            bytes = chunk;
        } else {
            let mut joined = BytesMut::from(bytes);
            joined.put(chunk);
            bytes = joined.freeze();
        }
        if body.is_end_stream() {
            break;
        }
    }
    match (bytes.try_get_u8(), bytes.try_get_u32()) {
        (Ok(0), Ok(length)) if length as usize == bytes.len() => {
            M::decode(bytes).map_err(|error| malformed(error.to_string()))
        }
        (Ok(1), _) => Err(Unread::Malformed(Status::unimplemented(
            "compressed messages are not supported",
        ))),
        _ => Err(malformed("the call must hold exactly one message".into())),
    }
}

pub fn reply(mut respond: SendResponse<Bytes>, message: &impl Message) -> Result<(), h2::Error> {
    let length = message.encoded_len();
    let mut framed = Vec::with_capacity(5 + length);
    framed.put_u8(0);
    framed.put_u32(length as u32);
    message.encode_raw(&mut framed);

    let mut head = Response::new(());
    head.headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    let mut stream = respond.send_response(head, false)?;
    stream.send_data(framed.into(), false)?;
    stream.send_trailers(HeaderMap::from_iter([(
        GRPC_STATUS.clone(),
        HeaderValue::from_static("0"),
    )]))
}

pub fn fail(mut respond: SendResponse<Bytes>, status: Status) {
    metrics::counter!("weir_malformed_calls_total").increment(1);
    let _ = respond.send_response(status.into_http(), true);
}

pub fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(&GRPC_TIMEOUT)?.to_str().ok()?;
    let (digits, unit) = text.split_at(text.len().checked_sub(1)?);
    let nanos_in_unit: u64 = match unit {
        "H" => 3_600_000_000_000,
        "M" => 60_000_000_000,
        "S" => 1_000_000_000,
        "m" => 1_000_000,
        "u" => 1000,
        "n" => 1,
        _ => return None,
    };
    Some(Duration::from_nanos(
        nanos_in_unit.saturating_mul(digits.parse().ok()?),
    ))
}
