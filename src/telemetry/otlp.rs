//! The way to the trace collector. The exporter reads most `OTEL_EXPORTER_OTLP_*` variables itself,
//! but not those for certificates.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use opentelemetry_otlp::{SpanExporter, WithHttpConfig, WithTonicConfig};
use tonic::transport::Endpoint;

use crate::net::{self, Identity, TlsFiles};

/// The one for traces comes before the one for every signal.
fn setting(name: &str) -> Option<String> {
    let read = |signal| std::env::var(format!("OTEL_EXPORTER_OTLP_{signal}{name}")).ok();
    ["TRACES_", ""]
        .into_iter()
        .filter_map(read)
        .find(|value| !value.is_empty())
}

pub fn exporter(use_grpc: bool) -> Result<SpanExporter> {
    let Some(endpoint) = setting("ENDPOINT").filter(|url| url.starts_with("https://")) else {
        let builder = SpanExporter::builder();
        return Ok(if use_grpc {
            builder.with_tonic().build()
        } else {
            builder.build()
        }?);
    };
    let path = |name| setting(name).map(PathBuf::from);
    let identity = path("CLIENT_CERTIFICATE").zip(path("CLIENT_KEY"));
    let tls = TlsFiles {
        ca: path("CERTIFICATE"),
        keeps_system_roots: false,
        identity: identity.map(|(cert, key)| Identity { cert, key }),
    };
    let config = tls.load(&[])?;
    let millis = setting("TIMEOUT").and_then(|millis| millis.parse().ok());
    let timeout = Duration::from_millis(millis.unwrap_or(10_000));

    if use_grpc || setting("PROTOCOL").as_deref() == Some("grpc") {
        let channel = Endpoint::try_from(endpoint.replacen("https", "http", 1))?
            .origin(endpoint.parse()?)
            .timeout(timeout)
            .connect_with_connector_lazy(net::connector(Some(tls), None));
        return Ok(SpanExporter::builder()
            .with_tonic()
            .with_channel(channel)
            .build()?);
    }
    // A blocking client cannot be made on a runtime's thread.
    let builder = reqwest::blocking::Client::builder().tls_backend_preconfigured(config);
    let client = std::thread::spawn(move || builder.timeout(timeout).build()).join();
    let client = client.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    Ok(SpanExporter::builder()
        .with_http()
        .with_http_client(client)
        .build()?)
}
