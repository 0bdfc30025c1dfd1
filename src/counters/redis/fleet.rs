//! What replicas tell each other through Redis: that they exist, their secret, and which counters
//! were reset.

use anyhow::{Context, Result};
use bytes::{Buf, BufMut};
use futures_util::future::join_all;
use redis::{FromRedisValue, Pipeline};
use tokio::time::Instant;

use super::RedisClient;
use super::connect::with_timeout;
use super::wire::{WIDE, key_name, small_script, spare_key};
use crate::model::{CounterKey, Millis, Secret};

const ROSTER: &str = concat!(
    include_str!("lua/clock.lua"),
    include_str!("lua/roster.lua")
);
const RESETS: &str = concat!(
    include_str!("lua/clock.lua"),
    include_str!("lua/resets.lua")
);
const SECRET: &str = include_str!("lua/secret.lua");

impl RedisClient {
    /// Keeps `replica` on each roster for `stay`. For each, returns how many are on it, and
    /// whether this one was not.
    pub async fn sign_rosters(
        &self,
        rosters: &[String],
        replica: u64,
        stay: Millis,
    ) -> Result<Vec<(u32, bool)>> {
        let mut input = (stay as u32).to_le_bytes().to_vec();
        input.extend(replica.to_string().bytes());
        // One script for each, since a sharding proxy goes by a script's first key.
        let mut pipeline = Pipeline::new();
        for roster in rosters {
            let key = self.shared_key(&format!("replicas:{roster}"));
            pipeline.add_command(small_script(&self.redis().settings, ROSTER, &key, &input));
        }
        self.query(&pipeline).await
    }

    /// The one that Redis holds, which is `own` if it held none.
    pub async fn exchange_secret(&self, own: &Secret) -> Result<Secret> {
        let (settings, key) = (&self.redis().settings, self.shared_key("secret"));
        let mut pipeline = Pipeline::new();
        pipeline.add_command(small_script(settings, SECRET, &key, own.key()));
        let (shared,): (Vec<u8>,) = self.query(&pipeline).await?;
        Ok(Secret::new(shared[..].try_into()?))
    }

    /// Adds `keys` to the log of resets, and returns its entries after the one stamped `seen`.
    pub async fn exchange_resets(
        &self,
        seen: Millis,
        keys: &[CounterKey],
    ) -> Result<Vec<(Millis, CounterKey)>> {
        let mut input = Vec::new();
        input.put_uint_le(seen, WIDE);
        input.extend(keys.iter().flat_map(|key| key.0));
        let mut pipeline = Pipeline::new();
        pipeline.add_command(small_script(
            &self.redis().settings,
            RESETS,
            &self.shared_key("resets"),
            &input,
        ));
        let (log,): (Vec<u8>,) = self.query(&pipeline).await?;

        let mut resets = Vec::new();
        for mut entry in log.chunks_exact(WIDE + 16) {
            resets.push((
                entry.get_uint_le(WIDE),
                CounterKey(entry.get_u128().to_be_bytes()),
            ));
        }
        Ok(resets)
    }

    /// Brings `server_state` up to date as of `since`, for one key's server.
    pub async fn check_server(&self, key: CounterKey, since: Instant) -> Result<()> {
        self.queue_of(key)
            .context("no server")?
            .check_server(since)
            .await
    }

    /// The same for every server. One that does not answer is left to its queue.
    pub async fn check_servers(&self) {
        let (queues, now) = (self.queues(), Instant::now());
        join_all(queues.iter().map(|queue| queue.check_server(now))).await;
    }

    pub(super) fn shared_key(&self, name: &str) -> Vec<u8> {
        let mut key = key_name(&self.redis().settings.prefix, spare_key(0));
        key.push(b':');
        key.extend(name.bytes());
        key
    }

    /// That of the server of the shared keys. It changes with a restart or failover.
    pub fn shared_server_id(&self) -> u32 {
        self.server_state(spare_key(0)).id
    }

    pub(super) async fn query<T: FromRedisValue>(&self, pipeline: &Pipeline) -> Result<T> {
        let connection = self
            .queue_of(spare_key(0))
            .and_then(|queue| queue.connection());
        let mut connection = connection.context("not connected")?;
        with_timeout(async { Ok(pipeline.query_async(&mut connection).await?) }).await
    }
}
