//! Rules from an xDS server: `RateLimitConfig` resources, state of the world, over ADS.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use envoy_types::pb::envoy::config::core::v3::Node;
use envoy_types::pb::envoy::service::discovery::v3::{DiscoveryRequest, DiscoveryResponse};
use envoy_types::pb::google::rpc;
use envoy_types::pb::ratelimit::config::ratelimit::v3::RateLimitConfig;
use prost::Name;
use tokio::sync::mpsc;
use tonic::metadata::MetadataMap;

use super::remote::{Client, Dialer};
use super::xds_rules::Resources;
use super::{Bundle, Remote, SourceHandle};
use crate::proto::json::to_struct;
use crate::throttle::Throttle;

const METHOD: &str =
    "/envoy.service.discovery.v3.AggregatedDiscoveryService/StreamAggregatedResources";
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
        let mut known = Resources::default();
        let mut dialer = Dialer::new(&self.remote, "the xDS server", PING);
        loop {
            let Err(error) = self
                .session(dialer.connect().await, &handle, &mut known)
                .await;
            dialer.lost(error).await;
        }
    }

    async fn session(
        &self,
        mut client: Client,
        handle: &SourceHandle,
        known: &mut Resources,
    ) -> Result<Infallible> {
        let fields = self
            .node_metadata
            .iter()
            .map(|(name, value)| (name.clone(), value.clone().into()))
            .collect();
        let node = Node {
            id: self.node_id.clone(),
            metadata: Some(to_struct(&fields)),
            ..Node::default()
        };
        // With no version, a server that has restarted and reuses its numbers still sends everything.
        let mut request = DiscoveryRequest {
            node: Some(node),
            type_url: RateLimitConfig::type_url(),
            ..Default::default()
        };
        let (requests, mut outbox) = mpsc::channel(1);
        requests.send(request.clone()).await?;
        client.headers = MetadataMap::from_headers(self.headers.clone());
        let outbox = futures_util::stream::poll_fn(move |context| outbox.poll_recv(context));
        let mut responses = client
            .stream::<_, DiscoveryResponse>(METHOD, outbox)
            .await?;
        let mut refused: Option<(String, rpc::Status)> = None;
        loop {
            let DiscoveryResponse {
                version_info,
                resources,
                nonce,
                type_url,
                ..
            } = responses.message().await?.context("the stream ended")?;
            // Were an empty one taken for ours, it would lift every limit.
            if type_url != request.type_url && (!type_url.is_empty() || resources.is_empty()) {
                static STRANGERS: Throttle = Throttle::new();
                if STRANGERS.is_due() {
                    tracing::warn!(
                        type_url,
                        "ignoring an xDS response of a type that Weir did not ask for"
                    );
                }
                continue;
            }
            if refused
                .as_ref()
                .is_some_and(|(version, _)| *version == version_info)
            {
                // Some servers answer a NACK with the same version at once.
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            let (defaults, mut latest) = (handle.defaults(), known.clone());
            let read = move || latest.update(resources, defaults).then_some(latest);
            let outcome = match tokio::task::spawn_blocking(read).await? {
                Some(latest) => {
                    let bundle = Bundle::new("xds", latest.rule_files());
                    let outcome = handle.deliver_remote(vec![bundle]).await?;
                    outcome.map(|()| *known = latest)
                }
                None => Ok(()),
            };
            refused = match outcome {
                Ok(()) => {
                    request.version_info = version_info;
                    None
                }
                Err(problems) => Some((
                    version_info,
                    rpc::Status {
                        code: tonic::Code::InvalidArgument.into(),
                        message: problems.to_string(),
                        details: Vec::new(),
                    },
                )),
            };
            (request.response_nonce, request.error_detail) =
                (nonce, refused.as_ref().map(|(_, status)| status.clone()));
            requests.send(request.clone()).await?;
        }
    }
}
