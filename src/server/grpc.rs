//! The gRPC port. Envoy's calls are unary and tiny, and a general gRPC stack would spend more on
//! each than deciding it takes, so they are answered straight from the `h2` crate's streams.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::{BoxFuture, CatchUnwind};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use h2::RecvStream;
use tokio::task::unconstrained;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::answer::AnswerStyle;
use super::authority::AuthorityMask;
use super::budget::Budget;
use super::standard::StandardServices;
use super::unary::{self, Metadata, Outgoing, Responder, Unread};
use super::{HttpAnswer, ext_authz, rls};
use crate::engine::Undecided;
use crate::limiter::Limiter;
use crate::model::{Decision, Origin, Request};
use crate::net::{Seat, ServerTls, Stream};
use crate::throttle::Throttle;

const MAX_STREAMS: u32 = 4096;
const HANDSHAKE: Duration = Duration::from_secs(10);
/// What one connection can have sent that no call has read yet.
const WINDOW: u32 = 512 << 10;
/// For the GOAWAY of a connection that must make room.
const GOAWAY_TIMEOUT: Duration = Duration::from_millis(50);

type Connection = h2::server::Connection<AuthorityMask<Stream>, Outgoing>;
/// A connection's own task runs its calls, which costs far less than a task for each. A panic ends only its call.
type Calls<'a> = FuturesUnordered<CatchUnwind<AssertUnwindSafe<BoxFuture<'a, ()>>>>;

/// What one worker needs to serve the port.
pub struct Grpc {
    pub limiter: Arc<Limiter>,
    pub standard: StandardServices,
    pub tls: Option<Arc<ServerTls>>,
    pub style: AnswerStyle,
    pub budget: Arc<Budget>,
    pub max_connection_age: Duration,
    pub draining: CancellationToken,
}

impl Grpc {
    pub async fn serve_connection(&self, stream: Stream, seat: Seat) {
        let mut calls = Calls::new();
        let outcome = self.carry(stream, &mut calls, &seat).await;
        // A decision must be run to its end, even with nobody left to hear it.
        while calls.next().await.is_some() {}
        if let Err(error) = outcome {
            static ERRORS: Throttle = Throttle::new();
            if ERRORS.is_due() {
                tracing::info!(
                    error = format!("{error:#}"),
                    "a gRPC connection ended badly"
                );
            }
        }
    }

    async fn carry<'a>(
        &'a self,
        stream: Stream,
        calls: &mut Calls<'a>,
        seat: &'a Seat,
    ) -> anyhow::Result<()> {
        let mut connection = tokio::select! {
            connection = Box::pin(self.shake_hands(stream)) => connection?,
            () = seat.evicted() => return Ok(()),
        };
        tokio::select! {
            biased;
            closed = self.serve_calls(&mut connection, calls, seat) => return closed,
            () = seat.evicted() => {}
        }
        connection.abrupt_shutdown(h2::Reason::NO_ERROR);
        let _ = timeout(
            GOAWAY_TIMEOUT,
            self.accept_calls(&mut connection, calls, seat),
        )
        .await;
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

    async fn serve_calls<'a>(
        &'a self,
        connection: &mut Connection,
        calls: &mut Calls<'a>,
        seat: &'a Seat,
    ) -> anyhow::Result<()> {
        tokio::select! {
            biased;
            closed = self.accept_calls(connection, calls, seat) => return closed,
            () = self.draining.cancelled() => {}
            // At random, so that connections made together do not all end together.
            () = sleep(self.max_connection_age.mul_f32(rand::random_range(0.9..1.0))) => {}
        }
        // Its GOAWAY covers every call in flight, which Envoy would not retry.
        connection.graceful_shutdown();
        self.accept_calls(connection, calls, seat).await
    }

    async fn accept_calls<'a>(
        &'a self,
        connection: &mut Connection,
        calls: &mut Calls<'a>,
        seat: &'a Seat,
    ) -> anyhow::Result<()> {
        poll_fn(|context| {
            let closed = self.poll_accept(context, connection, calls, seat);
            // Past tokio's budget for one task, each call would be polled only to be put off.
            let advance = poll_fn(|context| {
                while let Some(_answered) = ready!(calls.poll_next_unpin(context)) {}
                Poll::Ready(())
            });
            let _ = pin!(unconstrained(advance)).poll(context);
            closed
        })
        .await
    }

    fn poll_accept<'a>(
        &'a self,
        context: &mut Context,
        connection: &mut Connection,
        calls: &mut Calls<'a>,
        seat: &'a Seat,
    ) -> Poll<anyhow::Result<()>> {
        let mut received = None;
        while let Some((call, respond)) = ready!(connection.poll_accept(context)).transpose()? {
            seat.note_use();
            let answer = self.answer(
                call,
                respond,
                *received.get_or_insert_with(Instant::now),
                seat,
            );
            calls.push(AssertUnwindSafe(answer).catch_unwind());
        }
        Poll::Ready(Ok(()))
    }

    fn answer<'a>(
        &'a self,
        call: http::Request<RecvStream>,
        respond: Responder,
        received: Instant,
        seat: &'a Seat,
    ) -> BoxFuture<'a, ()> {
        let (headers, metadata) = (call.headers(), Metadata::read(call.headers()));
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
        match call.uri().path() {
            rls::PATH => Box::pin(self.rate_limit(call.into_body(), request, respond, seat)),
            ext_authz::PATH => Box::pin(self.authorize(call.into_body(), request, respond, seat)),
            _ => Box::pin(self.serve_standard(call, respond)),
        }
    }

    async fn rate_limit(
        &self,
        body: RecvStream,
        mut request: Request,
        respond: Responder,
        seat: &Seat,
    ) {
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
                return refuse(seat, respond, &rls::response(None, &refusal, &self.style));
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
        &self,
        body: RecvStream,
        mut request: Request,
        respond: Responder,
        seat: &Seat,
    ) {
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
                Ok(self.limiter.identify(&http, request))
            });
        let answer = match read {
            Ok(Some(call)) => {
                let decision = self.limiter.authorize(&call).await;
                HttpAnswer::new(&decision, Some(call.authz), &self.style)
            }
            Ok(None) => HttpAnswer::new(&Decision::default(), None, &self.style),
            Err(Unread::Refused(reason)) => {
                let answer = HttpAnswer::new(&self.limiter.refuse(reason, 0), None, &self.style);
                return refuse(seat, respond, &ext_authz::response(answer));
            }
            Err(Unread::Failed(status)) => return unary::fail(respond, status),
            Err(Unread::Reset) => return,
        };
        let _ = unary::reply(respond, &ext_authz::response(answer));
    }

    /// A health check that has arrived whole is answered whatever is left of the budget.
    async fn serve_standard(&self, call: http::Request<RecvStream>, respond: Responder) {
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
fn refuse(seat: &Seat, respond: Responder, answer: &impl prost::Message) {
    if !unary::reply_at_once(respond, answer) {
        seat.evict();
    }
}
