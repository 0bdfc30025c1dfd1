//! What the sources behind a gRPC server have in common: connecting, calling, and trying again.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::Stream;
use http::uri::{Authority, PathAndQuery};
use prost::Message;
use tokio::time::{sleep, timeout};
use tonic::Streaming;
use tonic::client::Grpc;
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, Endpoint};
use tonic_prost::ProstCodec;

use super::{Bundle, SourceHandle};
use crate::net::{self, TlsFiles};
use crate::rules::Problems;
use crate::throttle::Throttle;
use crate::yaml;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Remote {
    /// Tried in turn.
    pub hosts: Vec<Authority>,
    pub tls: Option<TlsFiles>,
    /// The name that the server's certificate must have, if not the host's.
    pub server_name: Option<String>,
}

pub(super) struct Client {
    grpc: Grpc<Channel>,
    pub headers: MetadataMap,
}

/// Hands out one connection after another.
pub(super) struct Dialer<'a> {
    remote: &'a Remote,
    what: &'static str,
    ping: Duration,
    turn: usize,
    pause: Duration,
    dialed: Instant,
    failures: Throttle,
}

impl<'a> Dialer<'a> {
    pub fn new(remote: &'a Remote, what: &'static str, ping: Duration) -> Self {
        Self {
            remote,
            what,
            ping,
            turn: 0,
            pause: PAUSE,
            dialed: Instant::now(),
            failures: Throttle::new(),
        }
    }

    pub async fn connect(&mut self) -> Client {
        loop {
            self.dialed = Instant::now();
            match self
                .remote
                .connect(&self.remote.hosts[self.turn], self.ping)
                .await
            {
                Ok(client) => return client,
                Err(error) => self.lost(error).await,
            }
        }
    }

    /// Pauses, and moves on to the next host.
    pub async fn lost(&mut self, error: anyhow::Error) {
        if self.failures.is_due() {
            let (host, error) = (&self.remote.hosts[self.turn], format!("{error:#}"));
            tracing::warn!(%host, error, "cannot follow {}, so the rules stay as they are", self.what);
        }
        self.turn = (self.turn + 1) % self.remote.hosts.len();
        self.pause = if self.dialed.elapsed() > LONGEST_PAUSE {
            PAUSE
        } else {
            (self.pause * 5 / 4).min(LONGEST_PAUSE)
        };
        sleep(self.pause.mul_f32(rand::random_range(0.5..1.0))).await;
    }
}

impl Remote {
    async fn connect(&self, host: &Authority, ping: Duration) -> Result<Client> {
        let connector = net::connector(self.tls.clone(), self.server_name.clone());
        let endpoint = Endpoint::try_from(format!("http://{host}"))?
            .http2_keep_alive_interval(ping)
            .keep_alive_timeout(CONNECT_TIMEOUT);
        let channel = timeout(CONNECT_TIMEOUT, endpoint.connect_with_connector(connector))
            .await
            .context("no answer")??;
        Ok(Client {
            grpc: Grpc::new(channel).max_decoding_message_size(yaml::MAX_BYTES),
            headers: MetadataMap::new(),
        })
    }
}

impl Client {
    pub async fn stream<Q: Message + 'static, A: Message + Default + 'static>(
        &mut self,
        method: &'static str,
        requests: impl Stream<Item = Q> + Send + 'static,
    ) -> Result<Streaming<A>> {
        self.grpc.ready().await?;
        let request =
            tonic::Request::from_parts(self.headers.clone(), Default::default(), requests);
        Ok(self
            .grpc
            .streaming(
                request,
                PathAndQuery::from_static(method),
                ProstCodec::default(),
            )
            .await?
            .into_inner())
    }

    pub async fn call<Q: Message + 'static, A: Message + Default + 'static>(
        &mut self,
        method: &'static str,
        request: Q,
    ) -> Result<A> {
        let answer = async {
            self.stream(method, futures_util::stream::iter([request]))
                .await?
                .message()
                .await?
                .context("no answer")
        };
        timeout(3 * CONNECT_TIMEOUT, answer)
            .await
            .context("no answer")?
    }
}

impl SourceHandle {
    /// Compiling takes a thread of its own.
    pub(super) async fn deliver_remote(
        &self,
        bundles: Vec<Bundle>,
    ) -> Result<Result<(), Problems>> {
        let handle = self.clone();
        Ok(tokio::task::spawn_blocking(move || handle.deliver_and_report(bundles)).await?)
    }
}
