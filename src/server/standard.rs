//! gRPC health and reflection, which tonic serves.

use std::io::Cursor;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::stream;
use h2::RecvStream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};
use tower::ServiceExt;

use super::budget::BODY_TIMEOUT;
use super::unary::Responder;
use super::{ext_authz, rls};
use crate::proto;

/// The names that health checks ask for. `ratelimit` is envoyproxy/ratelimit's.
const SERVICES: [&str; 4] = ["", rls::SERVICE, ext_authz::SERVICE, "ratelimit"];
/// Each holds no more than a name.
const MAX_MESSAGE_BYTES: usize = 4 << 10;

/// Whether this replica wants calls, for `/ready` and gRPC health alike. Redis has no part in it:
/// an outage would take every replica out at once.
#[derive(Clone, Default)]
pub struct Readiness {
    ready: Arc<AtomicBool>,
    reporter: HealthReporter,
}

impl Readiness {
    pub async fn set(&self, ready: bool) {
        self.ready.store(ready, Ordering::SeqCst);
        for service in SERVICES {
            let status = if ready {
                ServingStatus::Serving
            } else {
                ServingStatus::NotServing
            };
            self.reporter.set_service_status(service, status).await;
        }
    }

    pub fn is_ready(&self) -> bool {
        self.ready.load(Ordering::SeqCst)
    }
}

#[derive(Clone)]
pub struct StandardServices(Routes);

impl StandardServices {
    pub fn new(readiness: &Readiness) -> anyhow::Result<Self> {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let health = HealthServer::new(HealthService::from_health_reporter(
            readiness.reporter.clone(),
        ));
        let (v1, v1alpha) = (reflection().build_v1()?, reflection().build_v1alpha()?);
        Ok(Self(
            Routes::new(health.max_decoding_message_size(MAX_MESSAGE_BYTES))
                .add_service(v1.max_decoding_message_size(MAX_MESSAGE_BYTES))
                .add_service(v1alpha.max_decoding_message_size(MAX_MESSAGE_BYTES))
                .prepare(),
        ))
    }

    pub(super) async fn serve(
        &self,
        request: http::Request<RecvStream>,
        mut respond: Responder,
        draining: &CancellationToken,
    ) {
        let request = request.map(|mut body| {
            StreamBody::new(stream::poll_fn(move |context| {
                body.poll_data(context).map_ok(|chunk| {
                    let _ = body.flow_control().release_capacity(chunk.len());
                    Frame::data(chunk)
                })
            }))
        });
        let answered = tokio::time::timeout(BODY_TIMEOUT, self.0.clone().oneshot(request));
        let Ok(Ok(response)) = answered.await else {
            return;
        };
        let (head, mut body) = response.into_parts();
        let has_no_body = head.headers.contains_key("grpc-status");
        let Ok(mut stream) =
            respond.send_response(http::Response::from_parts(head, ()), has_no_body)
        else {
            return;
        };
        loop {
            let frame = tokio::select! {
                biased;
                Some(Ok(frame)) = body.frame() => frame,
                _ = std::future::poll_fn(|context| stream.poll_reset(context)) => return,
                // A health watch never ends by itself, and would hold up the drain.
                () = draining.cancelled() => return,
            };
            match frame.into_data().map_err(Frame::into_trailers) {
                Ok(data) if stream.send_data(Cursor::new(data.to_vec()), false).is_ok() => {}
                Err(Ok(trailers)) => return drop(stream.send_trailers(trailers)),
                _ => return,
            }
        }
    }
}
