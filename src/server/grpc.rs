//! The gRPC port. Envoy's calls are unary and tiny, and a general gRPC stack would spend more on
//! each than deciding it takes, so they are answered straight from the `h2` crate's streams.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use h2::RecvStream;
use h2::server::SendResponse;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::answer::AnswerStyle;
use super::authority::AuthorityMask;
use super::budget::Budget;
use super::standard::StandardServices;
use super::unary::{self, Metadata, Unread};
use super::{ext_authz, rls};
use crate::engine::Undecided;
use crate::limiter::Limiter;
use crate::model::{Origin, Request};
use crate::net::{Seat, ServerTls, Stream};
use crate::throttle::Throttle;

const MAX_STREAMS: u32 = 4096;
const HANDSHAKE: Duration = Duration::from_secs(10);
/// What one connection can have sent that no call has read yet.
const WINDOW: u32 = 512 << 10;
/// For the GOAWAY of a connection that must make room.
const GOAWAY_TIMEOUT: Duration = Duration::from_millis(50);

type Connection = h2::server::Connection<AuthorityMask<Stream>, Bytes>;

/// What one worker needs to serve the port.
pub struct Grpc {
    pub limiter: Arc<Limiter>,
    pub standard: StandardServices,
    pub tls: Option<Arc<ServerTls>>,
    pub style: AnswerStyle,
    pub budget: Arc<Budget>,
    pub max_connection_age: Duration,
    pub draining: CancellationToken,
    /// Those whose tasks are yet to have their first turn.
    pub unstarted_calls: AtomicU32,
}

impl Grpc {
    pub async fn serve_connection(self: Arc<Self>, stream: Stream, seat: Seat) {
        if let Err(error) = self.carry(stream, &Arc::new(seat)).await {
            static ERRORS: Throttle = Throttle::new();
            if ERRORS.is_due() {
                tracing::info!(
                    error = format!("{error:#}"),
                    "a gRPC connection ended badly"
                );
            }
        }
    }

    async fn carry(self: &Arc<Self>, stream: Stream, seat: &Arc<Seat>) -> anyhow::Result<()> {
        let mut connection = tokio::select! {
            connection = Box::pin(self.shake_hands(stream)) => connection?,
            () = seat.evicted() => return Ok(()),
        };
        tokio::select! {
            biased;
            closed = self.serve_calls(&mut connection, seat) => return closed,
            () = seat.evicted() => {}
        }
        connection.abrupt_shutdown(h2::Reason::NO_ERROR);
        let _ = timeout(GOAWAY_TIMEOUT, self.accept_calls(&mut connection, seat)).await;
        Ok(())
    }

    async fn shake_hands(&self, mut stream: Stream) -> anyhow::Result<Connection> {
        if let Some(tls) = &self.tls {
            stream = timeout(HANDSHAKE, tls.accept(stream)).await??;
        }
        let handshake = h2::server::Builder::new()
            .max_concurrent_streams(MAX_STREAMS)
            // After a stall, Envoy resets every call that timed out. That must not cost the connection.
            .max_pending_accept_reset_streams(MAX_STREAMS as usize * 16)
            .max_local_error_reset_streams(None)
            .initial_window_size(WINDOW)
            .initial_connection_window_size(WINDOW)
            // `h2` hangs up past this much overhead of small frames, at 256 bytes each. A burst has
            // one or two for every stream.
            .data_frame_budget(MAX_STREAMS as usize * 512)
            // A config may pass on a client's header, and Envoy's HTTP/2 takes one of up to 100 KB.
            .max_header_list_size(128 << 10)
            .handshake(AuthorityMask::new(stream));
        Ok(timeout(HANDSHAKE, handshake).await??)
    }

    async fn serve_calls(
        self: &Arc<Self>,
        connection: &mut Connection,
        seat: &Arc<Seat>,
    ) -> anyhow::Result<()> {
        tokio::select! {
            biased;
            closed = self.accept_calls(connection, seat) => return closed,
            () = self.draining.cancelled() => {}
            // At random, so that connections made together do not all end together.
            () = sleep(self.max_connection_age.mul_f32(rand::random_range(0.9..1.0))) => {}
        }
        // Its GOAWAY covers every call in flight, which Envoy would not retry.
        connection.graceful_shutdown();
        self.accept_calls(connection, seat).await
    }

    async fn accept_calls(
        self: &Arc<Self>,
        connection: &mut Connection,
        seat: &Arc<Seat>,
    ) -> anyhow::Result<()> {
        poll_fn(|context| {
            // Headers have no flow control, so nothing else bounds the calls that are read ahead.
            if self.unstarted_calls.load(Relaxed) > MAX_STREAMS {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            while let Some((call, respond)) = ready!(connection.poll_accept(context)).transpose()? {
                seat.note_use();
                self.spawn_call(call, respond, seat.clone());
            }
            Poll::Ready(Ok(()))
        })
        .await
    }

    fn spawn_call(
        self: &Arc<Self>,
        call: http::Request<RecvStream>,
        respond: SendResponse<Bytes>,
        seat: Arc<Seat>,
    ) {
        let (this, headers) = (self.clone(), call.headers());
        let (received, metadata) = (Instant::now(), Metadata::read(headers));
        let wants_origin = self.limiter.observer.wants_origin();
        let origin = wants_origin
            .then(|| Origin::read(|name| headers.get(name).map(http::HeaderValue::as_bytes)));
        let request = Request {
            domain: Bytes::new(),
            descriptors: Vec::new(),
            hits_addend: 0,
            received,
            timeout: metadata.timeout,
            store_timeout: metadata.store_timeout,
            is_marked: metadata.is_marked,
            origin,
        };
        self.unstarted_calls.fetch_add(1, Relaxed);
        // Boxed, or spawning would copy these large futures several times.
        match call.uri().path() {
            rls::PATH => tokio::spawn(Box::pin(this.rate_limit(
                call.into_body(),
                request,
                respond,
                seat,
            ))),
            ext_authz::PATH => tokio::spawn(Box::pin(this.authorize(
                call.into_body(),
                request,
                respond,
                seat,
            ))),
            _ => tokio::spawn(this.serve_standard(call, respond)),
        };
    }

    async fn rate_limit(
        self: Arc<Self>,
        body: RecvStream,
        mut request: Request,
        respond: SendResponse<Bytes>,
        seat: Arc<Seat>,
    ) {
        self.unstarted_calls.fetch_sub(1, Relaxed);
        let mut claim = self.budget.empty_claim();
        let read = unary::read(body, rls::REQUEST, &mut claim)
            .await
            .and_then(|message| {
                rls::read(message, &mut request).map_err(Unread::invalid)?;
                if self.style.as_ratelimit && !self.limiter.rules.have_arrived() {
                    return Err(Unread::Failed(Status::unknown(rls::NO_RULES_YET)));
                }
                Ok(rls::reserve_for(&request, &mut claim)?)
            });
        let decision = match read {
            Ok(()) => self.limiter.decide(&request).await,
            Err(Unread::Refused(reason)) => {
                let refusal = self.limiter.refuse(reason, 0);
                return refuse(&seat, respond, &rls::response(None, &refusal, &self.style));
            }
            Err(Unread::Failed(status)) => return unary::fail(respond, status),
            Err(Unread::Reset) => return,
        };
        let has_gone = unary::reply(
            respond,
            &rls::response(Some(&request), &decision, &self.style),
        )
        .is_err();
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
        seat: Arc<Seat>,
    ) {
        self.unstarted_calls.fetch_sub(1, Relaxed);
        let mut claim = self.budget.empty_claim();
        let read = unary::read(body, ext_authz::REQUEST, &mut claim)
            .await
            .and_then(|message| {
                let http = ext_authz::request(&message).map_err(Unread::invalid)?;
                if let Some(origin) = &mut request.origin
                    && origin.request_id.is_empty()
                {
                    origin.request_id =
                        Origin::read(|name| http.header(name.as_bytes())).request_id;
                }
                Ok(self.limiter.authorize(&http, request))
            });
        let (decision, authz) = match read {
            Ok(authorized) => authorized.await,
            Err(Unread::Refused(reason)) => {
                let refusal = self.limiter.refuse(reason, 0);
                return refuse(
                    &seat,
                    respond,
                    &ext_authz::response(&refusal, None, &self.style),
                );
            }
            Err(Unread::Failed(status)) => return unary::fail(respond, status),
            Err(Unread::Reset) => return,
        };
        let _ = unary::reply(respond, &ext_authz::response(&decision, authz, &self.style));
    }

    /// A health check that has arrived whole is answered whatever is left of the budget.
    async fn serve_standard(
        self: Arc<Self>,
        call: http::Request<RecvStream>,
        respond: SendResponse<Bytes>,
    ) {
        self.unstarted_calls.fetch_sub(1, Relaxed);
        let mut served = Box::pin(self.standard.serve(call, respond, &self.draining));
        if served.as_mut().now_or_never().is_some() {
            return;
        }
        match self.budget.watch() {
            Some(_permit) => served.await,
            None => metrics::counter!(Undecided::Overloaded.metric()).increment(1),
        }
    }
}

/// A refusal has no share of the budget, so it cannot wait for a caller who is not reading.
fn refuse(seat: &Seat, respond: SendResponse<Bytes>, answer: &impl prost::Message) {
    if !unary::reply_at_once(respond, answer) {
        seat.evict();
    }
}
