//! The parts of a call that Redis is asked about.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};
use tokio::time::timeout_at;

use super::{Part, Progress, Step};
use crate::counters::entry::{Debt, Entry, Mode};
use crate::counters::on_redis::RedisCounters;
use crate::counters::redis::{CheckGroup, Reply, Sent, Unanswered};
use crate::counters::table::Evict;
use crate::model::{Check, Count, Few, Role};

type Indexes = SmallVec<[usize; 4]>;

/// Some parts of a call, sent to Redis together.
pub(super) struct Exchange {
    pub parts: Indexes,
    sent: Sent,
    /// Any of their keys has a mirror, which a reply might fall short of.
    is_mirrored: bool,
    /// Kept here while evidence is gathered, since the caller may stop waiting meanwhile.
    replies: Option<Few<Reply>>,
}

impl Exchange {
    /// Squares what was decided without the replies with what they say.
    pub async fn take_late_replies(mut self, counters: Arc<RedisCounters>, debts: Few<Debt>) {
        let mut outcome = self.replies(&counters).await.map(Few::into_iter);
        for (check, debt) in self.sent.checks().iter().zip(debts) {
            let reply = match &mut outcome {
                Ok(replies) => replies.next().ok_or(Unanswered::InDoubt),
                Err(reason) => Err(*reason),
            };
            let now = counters.now(counters.replica.locate(check.key, &check.limit));
            let take = |entry: &mut Entry| entry.take_late_reply(check, &debt, reply, now);
            let _ = counters.upsert(check, Evict::EvenSpent, now, take);
        }
    }

    /// They come once any counter that has shrunk has been explained.
    async fn replies(&mut self, counters: &Arc<RedisCounters>) -> Result<Few<Reply>, Unanswered> {
        let replies = match self.replies.take() {
            Some(replies) => replies,
            None => self.sent.replies().await?,
        };
        if !self.is_mirrored {
            return Ok(replies);
        }
        let has_shrunk = |(check, reply): &(&Check, &Reply)| {
            let is_missing = |entry: &Entry| entry.is_missing_from(check, &reply.reading);
            counters.view(check.key, is_missing) == Some(true)
        };
        let Some((check, _)) = self.sent.checks().iter().zip(&replies).find(has_shrunk) else {
            return Ok(replies);
        };
        let location = counters.replica.locate(check.key, &check.limit);
        self.replies = Some(replies);
        Box::pin(counters.gather_evidence(location)).await;
        Ok(self.replies.take().unwrap_or_default())
    }

    /// Returns false if it is too late for that.
    fn withdraw(&mut self) -> bool {
        self.replies.is_none() && self.sent.withdraw()
    }
}

impl Progress<'_> {
    /// Sends the undecided parts: together to each Redis that can take them so, and otherwise apart.
    pub(super) fn send(&self) -> Few<Exchange> {
        let mut exchanges = Few::new();
        for (backend, client) in self.counters.clients.iter().enumerate() {
            let mut asked = Indexes::new();
            for (index, part) in self.parts.iter().enumerate() {
                if part.location.backend == backend && matches!(part.step, Step::Undecided) {
                    asked.push(index);
                }
            }
            if asked.len() > 1 && (self.is_atomic || client.is_atomic()) {
                exchanges.push(self.send_group(asked));
                continue;
            }
            for index in asked {
                exchanges.push(self.send_group(smallvec![index]));
            }
        }
        exchanges
    }

    pub(super) async fn await_replies(&mut self, mut exchange: Exchange) {
        let replies = timeout_at(self.deadline, exchange.replies(self.counters));
        let (mode, may_have_run) = match replies.await {
            Ok(Ok(replies)) => return self.take_replies(&exchange.parts, replies),
            Ok(Err(reason)) => (Mode::Outage, reason == Unanswered::InDoubt),
            Err(_) => (Mode::TimedOut, !exchange.withdraw()),
        };
        for &index in &exchange.parts {
            self.fall_back(index, mode);
        }
        if may_have_run {
            self.late.push(exchange);
        }
    }

    fn send_group(&self, indexes: Indexes) -> Exchange {
        let parts = || indexes.iter().map(|index| &self.parts[*index]);
        let is_whole = indexes.len() == self.parts.len();
        let check_of = |part: &Part| match part.check.role {
            // A quota in another group may let the call pass.
            Role::Quota if !is_whole => Check {
                role: Role::Shadow,
                ..*part.check
            },
            _ => *part.check,
        };
        let mut group = CheckGroup::new(parts().map(check_of).collect());
        group.is_denied = self.is_denied;
        let mut is_mirrored = false;
        for (position, part) in parts().enumerate() {
            is_mirrored |= part.advice.is_mirrored;
            if part.advice.is_well_known {
                group.skip_snapshot(position);
            }
            if part.advice.must_write {
                self.counters.write_ahead(part.location);
            }
        }
        let backend = self.parts[indexes[0]].location.backend;
        let sent = self.counters.clients[backend].send(group);
        Exchange {
            parts: indexes,
            sent,
            is_mirrored,
            replies: None,
        }
    }

    fn take_replies(&mut self, indexes: &[usize], replies: Few<Reply>) {
        let mut overruled = Few::new();
        for (&index, reply) in indexes.iter().zip(replies) {
            let reading = reply.reading;
            if self.take_reply(index, reply) {
                self.set(index, Step::ByRedis, Count::Stored(reading));
            } else {
                overruled.push(index);
            }
        }
        for index in overruled {
            self.overrule(index);
        }
    }

    /// Returns whether the reply stands.
    fn take_reply(&mut self, index: usize, reply: Reply) -> bool {
        let (counters, part) = (self.counters, &mut self.parts[index]);
        let (check, location) = (part.check, part.location);
        let is_worth_keeping = Entry::is_worth_keeping(check, &reply);
        // Most keys have too little used to have an entry.
        if !is_worth_keeping
            && !part.advice.is_mirrored
            && counters.view(check.key, |_| ()).is_none()
        {
            return true;
        }
        let now = counters.now(location);
        part.now = now;
        let take = |entry: &mut Entry| entry.take_reply(check, reply, self.asked_at, now);
        let stands = if is_worth_keeping {
            counters.upsert(check, Evict::EvenSpent, now, take).ok()
        } else {
            counters.update(location, now, take)
        };
        stands.unwrap_or(true)
    }
}
