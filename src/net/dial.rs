//! Connections for gRPC clients, with the TLS that every other client in Weir has.

use anyhow::Result;
use futures_util::future::BoxFuture;
use http::Uri;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tower::Service;

use super::{Stream, TlsFiles, tune};

/// For an endpoint whose scheme is `http`, so that tonic adds no TLS of its own. `server_name` is
/// the one that the certificate must have, if not the host's.
pub fn connector(
    tls: Option<TlsFiles>,
    server_name: Option<String>,
) -> impl Service<
    Uri,
    Response = TokioIo<Stream>,
    Error = anyhow::Error,
    Future = BoxFuture<'static, Result<TokioIo<Stream>>>,
> {
    tower::service_fn(move |uri: Uri| {
        let (tls, server_name) = (tls.clone(), server_name.clone());
        Box::pin(async move {
            let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
            let socket = TcpStream::connect((host, uri.port_u16().unwrap_or(443))).await?;
            tune(&socket)?;
            let mut stream: Stream = Box::new(socket);
            if let Some(tls) = tls {
                let name = server_name.as_deref().unwrap_or(host);
                stream = tls.secure(stream, &[name], &[b"h2"]).await?;
            }
            Ok(TokioIo::new(stream))
        }) as BoxFuture<_>
    })
}
