//! What replicas tell each other, through Redis, so that they need no way to each other: an
//! operator's question with its answers, and news.

use std::time::Duration;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::redis::SharedLog;
use super::{Counters, Store};
use crate::model::Millis;

const POLL: Duration = Duration::from_millis(400);
const ANSWER_POLL: Duration = Duration::from_millis(100);
/// A replica that has just started answers before it is counted, so the wait is never shorter.
const LEAST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_millis(1500);
const KEPT: Millis = 5000;
/// With `LEAST_WAIT`, it bounds the traffic.
pub(super) const MAX_QUESTIONS: usize = 4;

#[derive(Serialize, Deserialize)]
struct Message<T> {
    /// An answer has its question's.
    id: u64,
    from: u64,
    body: T,
}

fn answers_to(question: u64) -> SharedLog {
    SharedLog::new(format!("answers:{question}"), KEPT)
}

fn messages<T: DeserializeOwned>(entries: &[(Vec<u8>, u64)]) -> impl Iterator<Item = Message<T>> {
    entries
        .iter()
        .filter_map(|(entry, _)| serde_json::from_slice(entry).ok())
}

impl Counters {
    /// How many are taken to serve this one's domains, itself included.
    pub(crate) fn replicas(&self) -> u32 {
        match &self.store {
            Store::Memory(_) => 1,
            Store::Redis(redis) => redis.replica.backends[0].replicas.load().most(),
        }
    }

    /// The answers of the other replicas.
    pub(crate) async fn ask_replicas<A: DeserializeOwned>(
        &self,
        body: &impl Serialize,
    ) -> Result<Vec<A>> {
        let Store::Redis(redis) = &self.store else {
            return Ok(Vec::new());
        };
        let (_permit, client) = (self.questions.acquire().await?, &redis.clients[0]);
        let message = Message {
            id: rand::random(),
            from: self.settings.replica_id,
            body,
        };
        SharedLog::new("questions", KEPT)
            .add(client, serde_json::to_vec(&message)?)
            .await?;

        let (asked, mut log, mut answers) = (Instant::now(), answers_to(message.id), Vec::new());
        loop {
            sleep(ANSWER_POLL).await;
            let page = log.read(client).await?;
            answers.extend(messages(&page.entries).map(|answer| answer.body));
            let is_complete = answers.len() + 1 >= self.replicas() as usize;
            if asked.elapsed()
                >= if is_complete {
                    LEAST_WAIT
                } else {
                    LONGEST_WAIT
                }
            {
                return Ok(answers);
            }
        }
    }

    /// Adds this replica's news to a log, and returns that of the others, each with its replica.
    /// `None` if there is no Redis, or it does not answer.
    pub(crate) async fn swap_news<T: Serialize + DeserializeOwned>(
        &self,
        log: &mut SharedLog,
        own: Option<T>,
    ) -> Option<Vec<(u64, T)>> {
        let Store::Redis(redis) = &self.store else {
            return None;
        };
        let from = self.settings.replica_id;
        // The id keeps the same news from being taken for an entry that is there already.
        let own = own.and_then(|body| {
            serde_json::to_vec(&Message {
                id: rand::random(),
                from,
                body,
            })
            .ok()
        });
        let page = log
            .exchange(&redis.clients[0], &[], own.as_slice())
            .await
            .ok()?;
        let others = messages(&page.entries).filter(|news| news.from != from);
        Some(others.map(|news| (news.from, news.body)).collect())
    }

    /// Never returns.
    pub(crate) async fn keep_answering<Q: DeserializeOwned, A: Serialize>(
        &self,
        answer: impl Fn(&Q) -> Option<A>,
    ) {
        let Store::Redis(redis) = &self.store else {
            return std::future::pending().await;
        };
        let (client, from) = (&redis.clients[0], self.settings.replica_id);
        let mut questions = SharedLog::new("questions", KEPT);
        loop {
            let entries = questions
                .read(client)
                .await
                .map(|page| page.entries)
                .unwrap_or_default();
            let reply = |Message { id, body, .. }: Message<Q>| {
                let text = serde_json::to_vec(&Message {
                    id,
                    from,
                    body: answer(&body)?,
                });
                Some((id, text.ok()?))
            };
            let replies: Vec<_> = messages(&entries)
                .filter(|asked| asked.from != from)
                .filter_map(reply)
                .collect();
            for (question, text) in replies {
                // Whoever asked says how many answered.
                let _ = answers_to(question).add(client, text).await;
            }
            sleep(POLL).await;
        }
    }
}
