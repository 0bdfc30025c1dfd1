//! The gRPC port. Envoy's calls are unary and tiny, and a general gRPC stack would spend more on
//! each than deciding it takes, so they are answered straight from the `h2` crate's streams.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::answer::AnswerStyle;
use super::authority::AuthorityMask;
use super::standard::StandardServices;
use super::unary::{self, MAX_MESSAGE_BYTES, Unread};
use super::{ext_authz, rls};
use crate::limiter::Limiter;
use crate::model::{Origin, Request};
use crate::net::{ServerTls, Stream};
use crate::telemetry::Throttle;

const MAX_STREAMS: u32 = 4096;
const HANDSHAKE: Duration = Duration::from_secs(10);

/// What one worker needs to serve the port.
pub struct Grpc {
    pub limiter: Arc<Limiter>,
    pub standard: StandardServices,
    pub tls: Option<Arc<ServerTls>>,
    pub style: AnswerStyle,
    pub max_connection_age: Duration,
    pub draining: CancellationToken,
}

impl Grpc {
    pub async fn serve_connection(self: Arc<Self>, stream: Stream) {
        if let Err(error) = self.carry(stream).await {
            static ERRORS: Throttle = Throttle::new();
            if ERRORS.is_due() {
                tracing::info!(
                    error = format!("{error:#}"),
                    "a gRPC connection ended badly"
                );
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
            while let Some((call, respond)) = connection.accept().await.transpose()? {
                self.spawn_call(call, respond);
            }
            Ok(())
        };
        tokio::select! {
            biased;
            closed = accept_all(&mut connection) => return closed,
            () = self.draining.cancelled() => {}
            // At random, so that connections made together do not all end together.
            () = sleep(self.max_connection_age.mul_f32(rand::random_range(0.9..1.0))) => {}
        }
        // Its GOAWAY covers every call in flight, which Envoy would not retry.
        connection.graceful_shutdown();
        accept_all(&mut connection).await
    }

    fn spawn_call(self: &Arc<Self>, call: http::Request<RecvStream>, respond: SendResponse<Bytes>) {
        let (this, headers) = (self.clone(), call.headers());
        let (received, timeout) = (Instant::now(), unary::timeout(headers));
        let wants_origin = self.limiter.observer.wants_origin();
        let origin = wants_origin
            .then(|| Origin::read(|name| headers.get(name).map(http::HeaderValue::as_bytes)));
        let request = Request {
            domain: Bytes::new(),
            descriptors: Vec::new(),
            received,
            timeout,
            origin,
        };
        // Boxed, or spawning would copy these large futures several times.
        match call.uri().path() {
            rls::PATH => tokio::spawn(Box::pin(this.rate_limit(
                call.into_body(),
                request,
                respond,
            ))),
            ext_authz::PATH => {
                tokio::spawn(Box::pin(this.authorize(call.into_body(), request, respond)))
            }
            _ => tokio::spawn(
                async move { this.standard.serve(call, respond, &this.draining).await },
            ),
        };
    }

    async fn rate_limit(
        self: Arc<Self>,
        body: RecvStream,
        mut request: Request,
        respond: SendResponse<Bytes>,
    ) {
        let message = unary::read(body).await;
        let (asked, decision) = match message.map(|message| rls::read(message, &mut request)) {
            Ok(Ok(())) => (Some(&request), self.limiter.decide(&request).await),
            Ok(Err(reason)) => return unary::fail(respond, Status::invalid_argument(reason)),
            Err(Unread::TooLarge) => (None, self.limiter.refuse_as_too_large()),
            Err(Unread::Malformed(status)) => return unary::fail(respond, status),
            Err(Unread::Reset) => return,
        };
        let has_gone =
            unary::reply(respond, &rls::response(asked, &decision, &self.style)).is_err();
        // Envoy cannot return a lease that it never got.
        if has_gone && let Some(lease) = &decision.lease {
            let release = Request::new(request.domain, vec![lease.descriptor()]);
            Box::pin(self.limiter.decide(&release)).await;
        }
    }

    async fn authorize(
        self: Arc<Self>,
        body: RecvStream,
        mut request: Request,
        respond: SendResponse<Bytes>,
    ) {
        let (decision, authz) = match unary::read(body).await {
            Ok(message) => {
                let http = match ext_authz::request(&message) {
                    Ok(http) => http,
                    Err(reason) => return unary::fail(respond, Status::invalid_argument(reason)),
                };
                if let Some(origin) = request
                    .origin
                    .as_mut()
                    .filter(|origin| origin.request_id.is_empty())
                {
                    origin.request_id =
                        Origin::read(|name| http.header(name.as_bytes())).request_id;
                }
                self.limiter.authorize(&http, request).await
            }
            Err(Unread::TooLarge) => (self.limiter.refuse_as_too_large(), None),
            Err(Unread::Malformed(status)) => return unary::fail(respond, status),
            Err(Unread::Reset) => return,
        };
        let _ = unary::reply(respond, &ext_authz::response(&decision, authz, &self.style));
    }
}
