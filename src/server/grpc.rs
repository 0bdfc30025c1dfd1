//! The gRPC port. Envoy's calls are unary and tiny, and a general gRPC stack would spend more on
//! each than deciding it takes, so they are answered straight from the `h2` crate's streams.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use h2::RecvStream;
use h2::server::SendResponse;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use prost::Message;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::answer::HeaderStyle;
use super::authority::AuthorityMask;
use super::rls;
use super::standard::StandardServices;
use crate::limiter::Limiter;
use crate::net::{ServerTls, Stream};
use crate::telemetry::Throttle;

/// Room for 60 descriptors that each repeat a header of Envoy's largest default size.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;
const MAX_STREAMS: u32 = 4096;
const HANDSHAKE: Duration = Duration::from_secs(10);

const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
const GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

/// What one worker needs to serve the port.
pub struct Grpc {
    pub limiter: Arc<Limiter>,
    pub standard: StandardServices,
    pub tls: Option<Arc<ServerTls>>,
    pub headers: HeaderStyle,
    pub draining: CancellationToken,
}

enum Unread {
    TooLarge,
    Malformed(Status),
    /// The caller has given up.
    Reset,
}

impl Grpc {
    pub async fn serve_connection(self: Arc<Self>, stream: Stream) {
        if let Err(error) = self.carry(stream).await {
            static ERRORS: Throttle = Throttle::new();
            if ERRORS.is_due() {
                tracing::info!(error = format!("{error:#}"), "a gRPC connection ended badly");
            }
        }
    }

    async fn carry(self: &Arc<Self>, mut stream: Stream) -> anyhow::Result<()> {
        if let Some(tls) = &self.tls {
            stream = timeout(HANDSHAKE, tls.accept(stream)).await??;
        }
        let handshake = h2::server::Builder::new()
            .max_concurrent_streams(MAX_STREAMS)
            // After a stall, Envoy resets every call that timed out. That must not cost the connection.
            .max_pending_accept_reset_streams(MAX_STREAMS as usize * 16)
            .max_local_error_reset_streams(None)
            .initial_window_size(1 << 20)
            .initial_connection_window_size(MAX_MESSAGE_BYTES as u32)
            .max_header_list_size(64 << 10)
            .handshake(AuthorityMask::new(stream));
        let mut connection = timeout(HANDSHAKE, handshake).await??;
        let accept_all = async |connection: &mut h2::server::Connection<_, Bytes>| {
            while let Some((request, respond)) = connection.accept().await.transpose()? {
                tokio::spawn(self.clone().serve_call(request, respond, Instant::now()));
            }
            Ok(())
        };
        if let Some(closed) = self.draining.run_until_cancelled(accept_all(&mut connection)).await {
            return closed;
        }
        // Its GOAWAY covers every call in flight, which Envoy would not retry.
        connection.graceful_shutdown();
        accept_all(&mut connection).await
    }

    async fn serve_call(
        self: Arc<Self>,
        request: http::Request<RecvStream>,
        respond: SendResponse<Bytes>,
        received: Instant,
    ) {
        if request.uri().path() != rls::PATH {
            return Box::pin(self.standard.serve(request, respond, &self.draining)).await;
        }
        let timeout = request.headers().get(GRPC_TIMEOUT).and_then(parse_timeout);
        let decision = match read(request.into_body()).await.map(rls::request) {
            Ok(Ok(request)) => self.limiter.decide(&crate::model::Request { received, timeout, ..request }).await,
            Ok(Err(reason)) => return fail(respond, Status::invalid_argument(reason)),
            Err(Unread::TooLarge) => self.limiter.refuse_as_too_large(),
            Err(Unread::Malformed(status)) => return fail(respond, status),
            Err(Unread::Reset) => return,
        };
        // It fails only if the caller has gone.
        let _ = reply(respond, &rls::response(&decision, self.headers));
    }
}

/// Reads the one message of a unary call.
async fn read<M: Message + Default>(mut body: RecvStream) -> Result<M, Unread> {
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
        (Ok(1), _) => Err(Unread::Malformed(Status::unimplemented("compressed messages are not supported"))),
        _ => Err(malformed("the call must hold exactly one message".into())),
    }
}

fn reply(mut respond: SendResponse<Bytes>, message: &impl Message) -> Result<(), h2::Error> {
    let length = message.encoded_len();
    let mut framed = Vec::with_capacity(5 + length);
    framed.put_u8(0);
    framed.put_u32(length as u32);
    message.encode_raw(&mut framed);

    let mut head = Response::new(());
    head.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    let mut stream = respond.send_response(head, false)?;
    stream.send_data(framed.into(), false)?;
    stream.send_trailers(HeaderMap::from_iter([(GRPC_STATUS, HeaderValue::from_static("0"))]))
}

fn fail(mut respond: SendResponse<Bytes>, status: Status) {
    let _ = respond.send_response(status.into_http(), true);
}

fn parse_timeout(header: &HeaderValue) -> Option<Duration> {
    let text = header.to_str().ok()?;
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
    Some(Duration::from_nanos(nanos_in_unit.saturating_mul(digits.parse().ok()?)))
}
