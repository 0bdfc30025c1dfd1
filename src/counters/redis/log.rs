//! Logs that replicas add to, and read on from where they stopped.

use anyhow::Result;
use bytes::BufMut;
use redis::Pipeline;

use super::RedisClient;
use super::wire::small_script;
use crate::model::Millis;

const SCRIPT: &str = concat!(include_str!("lua/clock.lua"), include_str!("lua/log.lua"));

/// One reader's place in a log.
pub struct SharedLog {
    name: String,
    /// How long an entry stays, at least.
    kept: Millis,
    position: u64,
    /// New entries go after it even if the log was lost, or other readers would miss them.
    furthest: u64,
}

pub struct Page {
    /// Of the whole log.
    pub length: usize,
    /// Each with its position.
    pub entries: Vec<(Vec<u8>, u64)>,
    pub is_last: bool,
}

impl SharedLog {
    /// The most entries in one exchange with a near Redis. Calls wait for it meanwhile.
    pub const PAGE: usize = 256;

    pub fn new(name: impl Into<String>, kept: Millis) -> Self {
        Self {
            name: name.into(),
            kept,
            position: 0,
            furthest: 0,
        }
    }

    pub fn rewind(&mut self) {
        self.position = 0;
    }

    pub async fn read(&mut self, client: &RedisClient) -> Result<Page> {
        self.exchange(client, &[], &[]).await
    }

    /// Reads nothing.
    pub async fn add(&self, client: &RedisClient, entry: Vec<u8>) -> Result<()> {
        self.run(client, &[], &[entry], 0).await.map(drop)
    }

    /// Deletes the entries at some positions, adds those that it lacks, and reads on.
    pub async fn exchange(
        &mut self,
        client: &RedisClient,
        deleted: &[u64],
        added: &[Vec<u8>],
    ) -> Result<Page> {
        let most = Self::PAGE * client.work_per_trip();
        let page = self.run(client, deleted, added, most).await?;
        self.position = page
            .entries
            .last()
            .map_or(self.position, |(_, position)| *position);
        self.furthest = self.furthest.max(self.position);
        Ok(page)
    }

    async fn run(
        &self,
        client: &RedisClient,
        deleted: &[u64],
        added: &[Vec<u8>],
        most: usize,
    ) -> Result<Page> {
        type Reply = (usize, Vec<(Vec<u8>, f64)>);
        let mut input = Vec::new();
        input.put_f64_le(self.position as f64);
        input.put_f64_le(self.furthest as f64);
        input.put_f64_le(self.kept as f64);
        input.put_u16_le(most as u16);
        input.put_u16_le(deleted.len() as u16);
        for position in deleted {
            input.put_f64_le(*position as f64);
        }
        for entry in added {
            input.put_u32_le(entry.len() as u32);
            input.put_slice(entry);
        }
        let mut pipeline = Pipeline::new();
        pipeline.add_command(small_script(
            &client.redis().settings,
            SCRIPT,
            &client.shared_key(&self.name),
            &input,
        ));
        let ((length, entries),): (Reply,) = client.query(&pipeline).await?;
        let is_last = entries.len() < most;
        let entries = entries
            .into_iter()
            .map(|(entry, score)| (entry, score as u64));
        Ok(Page {
            length,
            entries: entries.collect(),
            is_last,
        })
    }
}
