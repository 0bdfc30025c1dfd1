//! One OTLP span for each call, set up by the standard `OTEL_*` variables.

use std::collections::HashMap;
use std::env;
use std::time::SystemTime;

use opentelemetry::KeyValue;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, SpanKind, Tracer, TracerProvider};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{Sampler, SdkTracer, SdkTracerProvider};

use super::otlp;
use crate::model::Request;

/// Each field that is set takes the place of its `OTEL_*` variable.
#[derive(Clone, Debug, Default)]
pub struct TraceSettings {
    pub enabled: Option<bool>,
    pub use_grpc: bool,
    pub ratio: Option<f64>,
    pub resource: Vec<(&'static str, String)>,
}

pub struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

fn is_asked_for() -> bool {
    let value = |name| env::var(name).unwrap_or_default().to_lowercase();
    let has_endpoint = [
        "OTEL_EXPORTER_OTLP_ENDPOINT",
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    ]
    .map(value)
        != ["", ""];
    let exporter = value("OTEL_TRACES_EXPORTER");
    value("OTEL_SDK_DISABLED") != "true"
        && (exporter.contains("otlp") || exporter.is_empty() && has_endpoint)
}

impl Traces {
    pub fn start(settings: &TraceSettings) -> anyhow::Result<Option<Self>> {
        if !settings.enabled.unwrap_or_else(is_asked_for) {
            return Ok(None);
        }
        let exporter = otlp::exporter(settings.use_grpc)?;
        let mut resource = Resource::builder();
        if env::var_os("OTEL_SERVICE_NAME").is_none()
            && !env::var("OTEL_RESOURCE_ATTRIBUTES").is_ok_and(|set| set.contains("service.name"))
        {
            resource = resource.with_service_name("weir");
        }
        resource = resource.with_attributes(
            settings
                .resource
                .iter()
                .map(|(name, value)| KeyValue::new(*name, value.clone())),
        );
        let mut provider = SdkTracerProvider::builder()
            .with_batch_exporter(exporter)
            .with_resource(resource.build());
        if let Some(ratio) = settings.ratio {
            provider = provider.with_sampler(Sampler::ParentBased(Box::new(
                Sampler::TraceIdRatioBased(ratio),
            )));
        }
        let provider = provider.build();
        Ok(Some(Self {
            tracer: provider.tracer("weir"),
            provider,
        }))
    }

    /// Made once the call is decided, so that no span is carried along the request path.
    pub(super) fn record(&self, request: &Request, attributes: impl FnOnce() -> Vec<KeyValue>) {
        let origin = request.origin.as_deref();
        let headers = origin.iter().flat_map(|origin| {
            [
                ("traceparent", &origin.traceparent),
                ("tracestate", &origin.tracestate),
            ]
        });
        let headers: HashMap<_, _> = headers
            .map(|(name, value)| (name.to_owned(), value.clone()))
            .collect();
        let parent = TraceContextPropagator::new().extract(&headers);
        let builder = self
            .tracer
            .span_builder("weir.decide")
            .with_kind(SpanKind::Server);
        let mut span = builder
            .with_start_time(SystemTime::now() - request.received.elapsed())
            .start_with_context(&self.tracer, &parent);
        if span.is_recording() {
            span.set_attributes(attributes());
        }
    }

    pub async fn flush(&self) {
        let provider = self.provider.clone();
        let _ = tokio::task::spawn_blocking(move || provider.force_flush()).await;
    }
}
