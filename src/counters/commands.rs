//! Overrides from commands. Every replica holds them all, so no call asks Redis about them. Redis
//! has a log of them, which replicas follow, and refill if it loses any.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::redis::{RedisClient, SharedLog};
use super::{BackendKind, Counters, Store};
use crate::model::{Millis, Unit};
use crate::overrides::{Ledger, Override, Record, Table};
use crate::throttle::Throttle;

/// The longest that a command may last.
pub const MAX_DURATION: Millis = 366 * Unit::Day.millis();
/// What they may take of every replica's memory, which leaves a sidecar inside its 128 Mi.
const MAX_BYTES: usize = 56_000_000;
/// Overrides leave this much for blocks, which may be urgent.
const BYTES_FOR_BLOCKS: usize = 1_000_000;
const POLL: Duration = Duration::from_millis(400);
/// The longest that the start waits for a connection to load them over.
const FIRST_WAIT: Duration = Duration::from_secs(5);

pub(super) struct CommandStore {
    table: Table,
    follower: Mutex<Follower>,
}

struct Follower {
    ledger: Ledger,
    log: SharedLog,
    /// The one whose log had every record. Another may have started from an older copy.
    server_id: Option<u32>,
}

impl Default for CommandStore {
    fn default() -> Self {
        let log = SharedLog::new("overrides", MAX_DURATION + Unit::Day.millis());
        let follower = Follower {
            ledger: Ledger::default(),
            log,
            server_id: None,
        };
        Self {
            table: Table::default(),
            follower: follower.into(),
        }
    }
}

impl Counters {
    pub(crate) fn overrides(&self) -> &Table {
        &self.commands.table
    }

    /// By which overrides end, so that they do at one moment on every replica.
    pub(crate) fn shared_time(&self) -> Millis {
        self.command_client()
            .map_or_else(|| self.now(), |client| client.redis().time())
    }

    /// That of the Redis which the most replicas share.
    fn command_client(&self) -> Option<&RedisClient> {
        let Store::Redis(redis) = &self.store else {
            return None;
        };
        let mut backends = redis.replica.backends.iter();
        let global = backends.position(|backend| backend.kind == BackendKind::Global);
        Some(&redis.clients[global.unwrap_or(0)])
    }

    /// Returns false if there is no room for one more.
    pub(crate) async fn set_override(&self, subject: Override) -> Result<bool> {
        let mut follower = self.commands.follower.lock().await;
        let held_back = if subject.is_block() {
            0
        } else {
            BYTES_FOR_BLOCKS
        };
        if follower.ledger.bytes() + held_back >= MAX_BYTES && !follower.ledger.has(&subject) {
            return Ok(false);
        }
        let record = follower
            .ledger
            .draft(subject.into(), false, self.shared_time());
        self.follow(&mut follower, vec![record])
            .await
            .map(|()| true)
    }

    pub(crate) async fn lift_overrides(&self, subjects: &[Arc<Override>]) -> Result<()> {
        let (mut follower, now) = (self.commands.follower.lock().await, self.shared_time());
        let draft = |subject: &Arc<Override>| follower.ledger.draft(subject.clone(), true, now);
        let records = subjects.iter().map(draft).collect();
        self.follow(&mut follower, records).await
    }

    /// Takes in every command that any replica has been given so far.
    pub(crate) async fn refresh_overrides(&self) -> Result<()> {
        self.follow(&mut *self.commands.follower.lock().await, Vec::new())
            .await
    }

    /// Before the first call, so that a restart lets no blocked caller in. Weir must start without Redis.
    pub async fn load_overrides(&self) {
        let connected = async {
            while self
                .command_client()
                .is_some_and(RedisClient::is_connecting)
            {
                sleep(Duration::from_millis(1)).await;
            }
        };
        let _ = timeout(FIRST_WAIT, connected).await;
        // Each page has its own timeout, so this goes on only while Redis answers.
        if let Err(error) = self.refresh_overrides().await {
            let error = format!("{error:#}");
            tracing::warn!(
                error,
                "cannot read the overrides in Redis, so they apply only once it answers"
            );
        }
    }

    /// Never returns.
    pub(super) async fn keep_following_commands(&self) {
        let failures = Throttle::new();
        let is_up = || {
            self.command_client()
                .is_some_and(|client| client.redis().health.failure().is_none())
        };
        loop {
            sleep(POLL).await;
            if let Err(error) = self.refresh_overrides().await
                && is_up()
                && failures.is_due()
            {
                let error = format!("{error:#}");
                tracing::warn!(
                    error,
                    "cannot read the overrides in Redis, so those that are known stand"
                );
            }
        }
    }

    async fn follow(&self, follower: &mut Follower, new: Vec<Record>) -> Result<()> {
        let now = self.shared_time();
        follower.ledger.expire(now);
        let outcome = match self.command_client() {
            Some(client) => follower.synchronize(client, &new, now).await,
            None => {
                new.into_iter()
                    .for_each(|record| follower.ledger.take(record, None));
                Ok(())
            }
        };
        follower.ledger.publish(&self.commands.table);
        self.set_aside(follower.ledger.bytes());
        outcome
    }
}

impl Follower {
    async fn synchronize(
        &mut self,
        client: &RedisClient,
        new: &[Record],
        now: Millis,
    ) -> Result<()> {
        let length = self.catch_up(client, new, now).await?;
        let server_id = client.shared_server_id();
        let is_same_server = *self.server_id.get_or_insert(server_id) == server_id;
        if is_same_server && length >= self.ledger.len() {
            return Ok(());
        }
        self.ledger.forget_positions();
        self.log.rewind();
        self.catch_up(client, &[], now).await?;
        let lost: Vec<_> = self.ledger.unplaced().cloned().collect();
        if !lost.is_empty() {
            tracing::warn!(
                "Redis has lost overrides, so this replica puts back those that it knows"
            );
        }
        for page in lost.chunks(SharedLog::PAGE) {
            self.catch_up(client, page, now).await?;
        }
        self.server_id = Some(server_id);
        Ok(())
    }

    /// Returns the log's length.
    async fn catch_up(
        &mut self,
        client: &RedisClient,
        new: &[Record],
        now: Millis,
    ) -> Result<usize> {
        let mut added: Vec<_> = new
            .iter()
            .map(serde_json::to_vec)
            .collect::<Result<_, _>>()?;
        loop {
            let deleted: Vec<_> = self.ledger.obsolete(now).take(SharedLog::PAGE).collect();
            let page = self
                .log
                .exchange(client, &deleted, &std::mem::take(&mut added))
                .await?;
            self.ledger.note_deleted(now, deleted.len());
            for (entry, position) in &page.entries {
                match serde_json::from_slice(entry) {
                    Ok(record) => self.ledger.take(record, Some(*position)),
                    Err(error) => tracing::warn!(%error, "an override in Redis cannot be read"),
                }
            }
            self.ledger.expire(now);
            if page.is_last {
                return Ok(page.length);
            }
        }
    }
}
