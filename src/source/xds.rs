//! Rules from an xDS server: `RateLimitConfig` resources, state of the world, over ADS.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use prost_reflect::{DynamicMessage, SerializeOptions};
use prost_types::{Any, Struct};
use tokio::sync::mpsc;
use tonic::metadata::MetadataMap;

use super::remote::{Client, Dialer};
use super::{Bundle, Remote, SourceHandle};
use crate::model::Algorithm;
use crate::proto::core::Node;
use crate::proto::discovery::{DiscoveryRequest, DiscoveryResponse};
use crate::proto::{self, rpc};
use crate::rules::{RuleFile, printable};

const METHOD: &str =
    "/envoy.service.discovery.v3.AggregatedDiscoveryService/StreamAggregatedResources";
const TYPE: &str = "ratelimit.config.ratelimit.v3.RateLimitConfig";
/// A gRPC server in Go hangs up, by default, on a client that pings more often than every five minutes.
const PING: Duration = Duration::from_secs(330);

pub struct Xds {
    pub remote: Remote,
    pub node_id: String,
    pub node_metadata: Vec<(String, String)>,
    pub headers: http::HeaderMap,
}

impl Xds {
    pub async fn follow(self, handle: SourceHandle) {
        let mut dialer = Dialer::new(&self.remote, "the xDS server", PING);
        loop {
            let Err(error) = self.session(dialer.connect().await, &handle).await;
            dialer.lost(error).await;
        }
    }

    async fn session(&self, mut client: Client, handle: &SourceHandle) -> Result<Infallible> {
        let fields = self
            .node_metadata
            .iter()
            .map(|(name, value)| (name.clone(), value.clone().into()))
            .collect();
        let node = Node {
            id: self.node_id.clone().into(),
            metadata: Some(Struct { fields }),
        };
        // With no version, a server that has restarted and reuses its numbers still sends everything.
        let mut request = DiscoveryRequest {
            node: Some(node),
            type_url: type_url().into(),
            ..Default::default()
        };
        let (requests, mut outbox) = mpsc::channel(1);
        requests.send(request.clone()).await?;
        client.headers = MetadataMap::from_headers(self.headers.clone());
        let outbox = futures_util::stream::poll_fn(move |context| outbox.poll_recv(context));
        let mut responses = client
            .stream::<_, DiscoveryResponse>(METHOD, outbox)
            .await?;
        let mut refused: Option<(Bytes, rpc::Status)> = None;
        loop {
            let DiscoveryResponse {
                version_info,
                resources,
                nonce,
                ..
            } = responses.message().await?.context("the stream ended")?;
            if refused
                .as_ref()
                .is_some_and(|(version, _)| *version == version_info)
            {
                // Some servers answer a NACK with the same version at once.
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            let algorithm = handle.default_algorithm();
            let rule_files = tokio::task::spawn_blocking(move || {
                resources
                    .iter()
                    .map(|resource| rule_file(resource, algorithm))
                    .collect::<Vec<_>>()
            });
            refused = match handle
                .deliver_remote(vec![Bundle::new("xds", rule_files.await?)])
                .await?
            {
                Ok(()) => {
                    request.version_info = version_info;
                    None
                }
                Err(problems) => Some((
                    version_info,
                    rpc::Status {
                        code: tonic::Code::InvalidArgument.into(),
                        message: problems.to_string().into(),
                    },
                )),
            };
            (request.response_nonce, request.error_detail) =
                (nonce, refused.as_ref().map(|(_, status)| status.clone()));
            requests.send(request.clone()).await?;
        }
    }
}

fn type_url() -> String {
    format!("type.googleapis.com/{TYPE}")
}

fn rule_file(resource: &Any, algorithm: Algorithm) -> Arc<RuleFile> {
    Arc::new(match as_document(resource) {
        Ok((name, json)) => RuleFile::parse(&format!("xds:{name}"), &json, algorithm),
        Err(error) => RuleFile::unreadable("xds", format!("{error:#}")),
    })
}

/// The resource's name, and its JSON, which is YAML.
fn as_document(resource: &Any) -> Result<(String, Vec<u8>)> {
    ensure!(
        resource.type_url == type_url(),
        "a resource is a {:?} and not a {TYPE}",
        resource.type_url
    );
    let message = DynamicMessage::decode(proto::message(TYPE), &resource.value[..])?;
    let name = message
        .get_field_by_name("name")
        .and_then(|name| Some(printable(name.as_str()?.as_bytes())));
    let mut json = serde_json::Serializer::new(Vec::new());
    message.serialize_with_options(
        &mut json,
        &SerializeOptions::new()
            .use_proto_field_name(true)
            .skip_default_fields(false),
    )?;
    Ok((name.unwrap_or_default(), json.into_inner()))
}
