//! Rules from etcd: one document in each key under a prefix.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use prost::Message;
use sha2::{Digest, Sha256};
use tonic::Status;

use super::remote::{Client, Dialer};
use super::{Bundle, Remote, SourceHandle};
use crate::model::printable;
use crate::proto::etcd::watch_request::Create;
use crate::proto::etcd::*;
use crate::rules::RuleFile;
use crate::throttle::Throttle;

/// etcd hangs up on a client that pings more often than every five seconds.
const PING: Duration = Duration::from_secs(6);
/// etcd counts a page in keys, so each is sized by the last. A value is at most 1.5 MiB by default.
const FIRST_PAGE_KEYS: i64 = 16;
const MAX_PAGE_KEYS: i64 = 10_000;
const PAGE_BYTES: usize = 4 << 20;

pub struct Etcd {
    pub remote: Remote,
    pub prefix: Bytes,
    /// The user and password.
    pub login: Option<(String, String)>,
}

type Keys = BTreeMap<Bytes, Bundle>;

impl Etcd {
    /// Each new connection reads every key afresh, so neither compaction nor a gap can lose a change.
    pub async fn follow(self, handle: SourceHandle) {
        let (mut keys, mut dialer) = (Keys::new(), Dialer::new(&self.remote, "etcd", PING));
        loop {
            let Err(error) = self
                .session(dialer.connect().await, &handle, &mut keys)
                .await;
            dialer.lost(error).await;
        }
    }

    async fn session(
        &self,
        mut client: Client,
        handle: &SourceHandle,
        keys: &mut Keys,
    ) -> Result<Infallible> {
        // A member that is cut off from the others would otherwise go on answering, with nothing new.
        client.headers.insert("hasleader", "true".parse()?);
        if let Some((name, password)) = self.login.clone() {
            let request = AuthenticateRequest {
                name: name.into(),
                password: password.into(),
            };
            match client
                .call("/etcdserverpb.Auth/Authenticate", request)
                .await
            {
                Ok(AuthenticateResponse { token }) => {
                    client.headers.insert("token", token.try_into()?);
                }
                // Clients get their logins first, so that none is locked out when it is enabled.
                Err(error) if says(&error, "authentication is not enabled") => {}
                Err(error) => return Err(error),
            }
        }
        let (listed, revision) = self.list(&mut client).await?;
        static EMPTY: Throttle = Throttle::new();
        if listed.is_empty() && EMPTY.is_due() {
            tracing::warn!(
                prefix = printable(&self.prefix),
                "etcd has no key with this prefix"
            );
        }
        let gone = keys
            .keys()
            .filter(|key| !listed.contains_key(*key))
            .map(|key| (key.clone(), None));
        let changes = gone
            .collect::<Vec<_>>()
            .into_iter()
            .chain(listed.into_iter().map(|(key, value)| (key, Some(value))));
        apply(changes.collect(), keys, handle).await?;

        let create = Create {
            key: self.prefix.clone(),
            range_end: self.range_end(),
            start_revision: revision + 1,
        };
        let requests = stream::iter([WatchRequest {
            create_request: Some(create),
        }])
        .chain(stream::pending());
        let mut answers = client
            .stream::<_, WatchResponse>("/etcdserverpb.Watch/Watch", requests)
            .await?;
        loop {
            let (mut next, mut changes) = (Some(answers.message().await), Vec::new());
            // Whatever arrived during the last compile goes into one more.
            while let Some(answer) = next {
                let answer = answer?.context("the watch ended")?;
                ensure!(
                    !answer.canceled,
                    "etcd ended the watch: {}",
                    printable(&answer.cancel_reason)
                );
                let events = answer
                    .events
                    .into_iter()
                    .filter_map(|event| Some((event.kv?, event.is_delete)));
                changes.extend(
                    events.map(|(pair, is_delete)| (pair.key, (!is_delete).then_some(pair.value))),
                );
                next = answers.message().now_or_never();
            }
            apply(changes, keys, handle).await?;
        }
    }

    /// Every key and value at one revision.
    async fn list(&self, client: &mut Client) -> Result<(BTreeMap<Bytes, Bytes>, i64)> {
        let (mut listed, mut request) = (
            BTreeMap::new(),
            RangeRequest {
                key: self.prefix.clone(),
                range_end: self.range_end(),
                limit: FIRST_PAGE_KEYS,
                revision: 0,
            },
        );
        loop {
            let page: RangeResponse =
                match client.call("/etcdserverpb.KV/Range", request.clone()).await {
                    Err(error) if request.limit > 1 && is_too_large(&error) => {
                        request.limit = FIRST_PAGE_KEYS.min(request.limit / 2);
                        continue;
                    }
                    page => page?,
                };
            let fitting = PAGE_BYTES * page.kvs.len() / page.encoded_len().max(1);
            request.limit = (fitting as i64).clamp(1, MAX_PAGE_KEYS.min(request.limit * 4));
            if request.revision == 0 {
                request.revision = page.header.unwrap_or_default().revision;
            }
            listed.extend(
                page.kvs
                    .into_iter()
                    .map(|pair| (Bytes::copy_from_slice(&pair.key), pair.value)),
            );
            match (page.more, listed.last_key_value()) {
                (false, _) => return Ok((listed, request.revision)),
                (true, Some((last, _))) => request.key = [last, &b"\0"[..]].concat().into(),
                (true, None) => bail!("etcd sent an empty page"),
            }
        }
    }

    /// The prefix is text, so its last byte is below 0xFF.
    fn range_end(&self) -> Bytes {
        let mut end = self.prefix.to_vec();
        if let Some(last) = end.last_mut() {
            *last += 1;
        }
        end.into()
    }
}

fn says(error: &anyhow::Error, words: &str) -> bool {
    error
        .downcast_ref()
        .is_some_and(|status: &Status| status.message().contains(words))
}

/// For Weir to take, or for etcd to send.
fn is_too_large(error: &anyhow::Error) -> bool {
    says(error, "message length too large") || says(error, "message larger than max")
}

/// A change with no value is a deletion.
async fn apply(
    changes: Vec<(Bytes, Option<Bytes>)>,
    keys: &mut Keys,
    handle: &SourceHandle,
) -> Result<()> {
    let (mut known, defaults) = (std::mem::take(keys), handle.defaults());
    let parse = move || {
        let mut is_changed = false;
        for (key, value) in changes {
            match value {
                None => is_changed |= known.remove(&key).is_some(),
                Some(value)
                    if known.get(&key).is_some_and(|bundle| {
                        bundle.rule_files[0].digest == Sha256::digest(&value).0
                    }) => {}
                Some(value) => {
                    let rule_file = Arc::new(RuleFile::parse(
                        &format!("etcd:{}", printable(&key)),
                        &value,
                        defaults,
                    ));
                    known.insert(
                        key,
                        Bundle {
                            name: rule_file.name.clone(),
                            rule_files: [rule_file].into(),
                        },
                    );
                    is_changed = true;
                }
            }
        }
        (known, is_changed)
    };
    let is_changed;
    (*keys, is_changed) = tokio::task::spawn_blocking(parse).await?;
    if is_changed || !handle.has_delivered() {
        // A bad key is reported there, and holds up no other.
        let _ = handle
            .deliver_remote(keys.values().cloned().collect())
            .await?;
    }
    Ok(())
}
