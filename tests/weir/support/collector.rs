//! An OTLP collector, over gRPC.

use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use tokio::sync::mpsc;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, Server, ServerTlsConfig};
use tonic::{Request, Response, Status};

use super::certs::Certs;
use super::eventually;
use super::process::listener;

pub struct Collector {
    pub port: u16,
    exports: mpsc::UnboundedReceiver<ExportTraceServiceRequest>,
}

struct Service(mpsc::UnboundedSender<ExportTraceServiceRequest>);

#[tonic::async_trait]
impl TraceService for Service {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let _ = self.0.send(request.into_inner());
        Ok(ExportTraceServiceResponse::default().into())
    }
}

impl Collector {
    pub fn start(certs: Option<&Certs>) -> Self {
        let ((listener, port), (sender, exports)) = (listener(), mpsc::unbounded_channel());
        let mut server = Server::builder();
        if let Some(certs) = certs {
            let [cert, key] =
                ["server.pem", "server.key"].map(|name| std::fs::read(certs.path(name)).unwrap());
            let tls = ServerTlsConfig::new().identity(Identity::from_pem(cert, key));
            server = server.tls_config(tls).unwrap();
        }
        let service = TraceServiceServer::new(Service(sender));
        tokio::spawn(server.serve_with_incoming(service, TcpIncoming::from(listener)));
        Self { port, exports }
    }

    pub async fn next_export(&mut self) -> String {
        eventually("a span is exported", async || !self.exports.is_empty()).await;
        format!("{:?}", self.exports.recv().await)
    }
}
