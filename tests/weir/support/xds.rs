//! An ADS server built from Envoy's own protos, which the test answers by hand.

use std::sync::Arc;

use envoy_types::pb::envoy::service::discovery::v3::aggregated_discovery_service_server::*;
use envoy_types::pb::envoy::service::discovery::v3::*;
use envoy_types::pb::google::protobuf::Any;
use envoy_types::pb::ratelimit::config::ratelimit::v3::{
    RateLimitConfig, RateLimitDescriptor, RateLimitPolicy,
};
use futures_util::stream::{self, BoxStream, StreamExt};
use prost::Name;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::{Certificate, Identity, Server, ServerTlsConfig};
use tonic::{Request, Response, Status, Streaming};

use super::certs::Certs;
use super::process::listener;
use super::rig::PATIENT;

pub const TYPE_URL: &str = "type.googleapis.com/ratelimit.config.ratelimit.v3.RateLimitConfig";

pub struct XdsServer {
    pub port: u16,
    sessions: mpsc::UnboundedReceiver<Session>,
    _task: AbortOnDropHandle<Result<(), tonic::transport::Error>>,
}

/// Dropping it ends the stream.
pub struct Session {
    pub requests: Request<Streaming<DiscoveryRequest>>,
    responses: mpsc::UnboundedSender<DiscoveryResponse>,
}

struct Service(mpsc::UnboundedSender<Session>);

#[tonic::async_trait]
impl AggregatedDiscoveryService for Service {
    type StreamAggregatedResourcesStream = BoxStream<'static, Result<DiscoveryResponse, Status>>;
    type DeltaAggregatedResourcesStream =
        BoxStream<'static, Result<DeltaDiscoveryResponse, Status>>;

    async fn stream_aggregated_resources(
        &self,
        requests: Request<Streaming<DiscoveryRequest>>,
    ) -> Result<Response<Self::StreamAggregatedResourcesStream>, Status> {
        let (responses, mut outbox) = mpsc::unbounded_channel();
        self.0
            .send(Session {
                requests,
                responses,
            })
            .map_err(|_| Status::unavailable("the test is over"))?;
        Ok(Response::new(
            stream::poll_fn(move |context| outbox.poll_recv(context))
                .map(Ok)
                .boxed(),
        ))
    }

    async fn delta_aggregated_resources(
        &self,
        _: Request<Streaming<DeltaDiscoveryRequest>>,
    ) -> Result<Response<Self::DeltaAggregatedResourcesStream>, Status> {
        Err(Status::unimplemented("state of the world only"))
    }
}

impl XdsServer {
    /// With certificates, clients must show one.
    pub fn start(certs: Option<&Certs>) -> Self {
        let ((listener, port), (new_session, sessions)) = (listener(), mpsc::unbounded_channel());
        let mut server = Server::builder();
        if let Some(certs) = certs {
            let [cert, key, ca] = ["server.pem", "server.key", "ca.pem"]
                .map(|name| std::fs::read(certs.path(name)).unwrap());
            let tls = ServerTlsConfig::new()
                .identity(Identity::from_pem(cert, key))
                .client_ca_root(Certificate::from_pem(ca));
            server = server.tls_config(tls).unwrap();
        }
        let service = AggregatedDiscoveryServiceServer::from_arc(Arc::new(Service(new_session)));
        let task = tokio::spawn(server.serve_with_incoming(
            service,
            tonic::transport::server::TcpIncoming::from(listener),
        ));
        Self {
            port,
            sessions,
            _task: AbortOnDropHandle::new(task),
        }
    }

    /// With its first request.
    pub async fn accept(&mut self) -> (Session, DiscoveryRequest) {
        let mut session = tokio::time::timeout(PATIENT, self.sessions.recv())
            .await
            .unwrap()
            .unwrap();
        let request = session.request().await;
        (session, request)
    }
}

impl Session {
    pub async fn request(&mut self) -> DiscoveryRequest {
        tokio::time::timeout(PATIENT, self.requests.get_mut().message())
            .await
            .unwrap()
            .unwrap()
            .unwrap()
    }

    /// Returns the ACK or NACK.
    pub async fn send(&mut self, version: &str, configs: &[RateLimitConfig]) -> DiscoveryRequest {
        self.push(version, TYPE_URL, configs.iter().map(any).collect());
        self.request().await
    }

    pub fn push(&self, version: &str, type_url: &str, resources: Vec<Any>) {
        let response = DiscoveryResponse {
            version_info: version.into(),
            nonce: format!("nonce-{version}"),
            resources,
            type_url: type_url.into(),
            ..Default::default()
        };
        self.responses.send(response).unwrap();
    }
}

pub fn any<M: Name>(message: &M) -> Any {
    Any {
        type_url: M::type_url(),
        value: message.encode_to_vec(),
    }
}

/// The domain `api`, with one limit for each `user`. Unit 3 is an hour.
pub fn per_user_config(requests_per_unit: u32, unit: i32) -> RateLimitConfig {
    let rate_limit = Some(RateLimitPolicy {
        requests_per_unit,
        unit,
        ..Default::default()
    });
    let descriptors = vec![RateLimitDescriptor {
        key: "user".into(),
        rate_limit,
        ..Default::default()
    }];
    RateLimitConfig {
        name: "default/policy".into(),
        domain: "api".into(),
        descriptors,
    }
}
