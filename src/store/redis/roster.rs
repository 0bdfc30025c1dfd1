//! Replicas count each other through Redis, to know their share of a limit when it is gone.

use std::time::Duration;

use super::RedisStore;
use super::connect::with_timeout;
use super::wire::{spare_key, tag_of, write_key};

impl RedisStore {
    /// Keeps `replica` on the roster of `group` for `stay`, and returns how many are on it.
    pub async fn sign_roster(&self, group: &str, replica: u64, stay: Duration) -> Option<u32> {
        let mut server = self.lane_of(tag_of(spare_key(0)))?.server()?;
        let mut key = Vec::new();
        write_key(&mut key, &self.redis().settings.prefix, spare_key(0));
        key.extend(format!(":replicas:{group}").bytes());
        let mut sign = redis::cmd("EVAL");
        sign.arg(include_str!("lua/roster.lua"))
            .arg(1)
            .arg(key)
            .arg(replica)
            .arg(stay.as_millis() as u64);
        with_timeout(async { Ok(sign.query_async(&mut server).await?) })
            .await
            .ok()
    }
}
