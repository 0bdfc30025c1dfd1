//! One call on Redis. Each check is answered from a recent reading, by Redis, or by this replica.
//! A call that is split between those, or between servers, is still all or nothing.

use std::sync::Arc;

use tokio::time::{Instant, sleep_until, timeout_at};

use super::Call;
use super::entry::{Advice, Debt, Entry, Mode, Now, Terms};
use super::on_redis::{Location, RedisCounters};
use super::redis::{CheckGroup, Outlook, Reply, Sent, Unanswered};
use super::table::Evict;
use crate::model::{
    Action, Charge, Check, Count, FailurePolicy, Few, Millis, Reading, Role, admits,
};

/// One check on its way to a count.
struct Part<'a> {
    check: &'a Check,
    policy: FailurePolicy,
    location: Location,
    outlook: Outlook,
    now: Now,
    advice: Advice,
    step: Step,
    count: Count,
}

#[derive(Clone, Copy)]
enum Step {
    /// It belongs to the second round.
    Later,
    Undecided,
    /// For a new share of the limit.
    Waiting,
    Recalled,
    ByRedis,
    ByEntry {
        debt: Debt,
        reading: Reading,
    },
    ByOverflow {
        replicas: u32,
    },
    /// Its debt is for the late reply to deal with.
    HandedOn,
}

/// Some parts of a call, sent to Redis together.
struct Exchange {
    parts: Few<usize>,
    sent: Sent,
    /// Kept here while evidence is gathered, since the caller may stop waiting meanwhile.
    replies: Option<Few<Reply>>,
}

struct Progress<'a> {
    counters: &'a Arc<RedisCounters>,
    domain: &'a [u8],
    deadline: Instant,
    asked_at: Millis,
    parts: Few<Part<'a>>,
    is_denied: bool,
    /// Those that were sent, and not answered in time.
    late: Vec<Exchange>,
}

impl RedisCounters {
    pub async fn decide(self: &Arc<Self>, call: Call<'_>, deadline: Instant) -> Few<Count> {
        let mut progress = Progress::new(self, call, deadline);
        if let Some(counts) = progress.recall_denial() {
            return counts;
        }
        let has_second_round = progress.hold_back_bystanders();
        progress.decide_round().await;
        if has_second_round {
            progress.begin_second_round();
            Box::pin(progress.decide_round()).await;
        }
        progress.finish()
    }

    /// The replies, once any counter that has shrunk has been explained.
    async fn replies_to(
        self: &Arc<Self>,
        exchange: &mut Exchange,
        is_mirrored: bool,
    ) -> Result<Few<Reply>, Unanswered> {
        let replies = match exchange.replies.take() {
            Some(replies) => replies,
            None => exchange.sent.replies().await?,
        };
        let is_missing = |(check, reply): &(&Check, &Reply)| {
            self.view(check.key, |entry| {
                entry.is_missing_from(check, &reply.reading)
            }) == Some(true)
        };
        let mut answered = exchange
            .sent
            .checks()
            .iter()
            .zip(&replies)
            .filter(|_| is_mirrored);
        let Some((check, _)) = answered.find(is_missing) else {
            return Ok(replies);
        };
        let location = self.replica.locate(check.key, &check.limit);
        exchange.replies = Some(replies);
        Box::pin(self.gather_evidence(location)).await;
        Ok(exchange.replies.take().unwrap_or_default())
    }

    async fn take_late_replies(self: Arc<Self>, mut exchange: Exchange, debts: Few<Debt>) {
        let mut outcome = self
            .replies_to(&mut exchange, true)
            .await
            .map(IntoIterator::into_iter);
        for (check, debt) in exchange.sent.checks().iter().zip(debts) {
            let reply = match &mut outcome {
                Ok(replies) => replies.next().ok_or(Unanswered::InDoubt),
                Err(reason) => Err(*reason),
            };
            let now = self.now(self.replica.locate(check.key, &check.limit));
            let take = |entry: &mut Entry| entry.take_late_reply(check, &debt, reply, now);
            let _ = self.upsert(check, Evict::EvenSpent, now, take);
        }
    }
}

impl<'a> Progress<'a> {
    fn new(counters: &'a Arc<RedisCounters>, call: Call<'a>, deadline: Instant) -> Self {
        let replica = &counters.replica;
        let (asked_at, started) = (replica.settings.clock.now(), Instant::now());
        let mut parts = Few::with_capacity(call.checks.len());
        for (check, policy) in call.checks.iter().zip(call.policies) {
            if let Action::Release { lease } = check.action {
                replica.note_returned_lease(lease);
                replica.overflow.release(check);
            }
            let location = replica.locate(check.key, &check.limit);
            let (outlook, server) =
                counters.clients[location.backend].outlook(check.key, started, deadline);
            let now = Now {
                local: asked_at,
                server,
            };
            let replicas = || replica.replicas_of(location, call.domain);
            let advice = counters
                .view(check.key, |entry| entry.advise(check, replicas, now))
                .unwrap_or_default();
            let (step, count) = (Step::Undecided, Count::FailedOpen);
            parts.push(Part {
                check,
                policy: *policy,
                location,
                outlook,
                now,
                advice,
                step,
                count,
            });
        }
        Self {
            counters,
            domain: call.domain,
            deadline,
            asked_at,
            parts,
            is_denied: false,
            late: Vec::new(),
        }
    }

    /// Every check must be known, since an unknown one might have the longer wait.
    fn recall_denial(&self) -> Option<Few<Count>> {
        let recalled = self
            .parts
            .iter()
            .map(|part| part.advice.recent.map(Count::Stored));
        let counts: Few<_> = recalled.collect::<Option<_>>()?;
        let roles = self.parts.iter().map(|part| part.check.role);
        (!admits(roles.zip(counts.iter().map(Count::fits)))).then_some(counts)
    }

    /// Whether one script decides the whole call.
    fn is_whole(&self) -> bool {
        let Some(first) = self.parts.first() else {
            return true;
        };
        let goes_with_first = |part: &Part| {
            part.location.backend == first.location.backend
                && part.outlook == Outlook::Prompt
                && !part.check.limit.eventual
                && !part.advice.is_catching_up
        };
        self.parts.iter().all(goes_with_first)
            && self.counters.clients[first.location.backend].is_atomic()
    }

    /// A split call charges each counter before it knows the verdict, and until that charge is
    /// taken back, it can deny other callers. So the checks that are likely to deny go first.
    /// Returns whether any are left for a second round.
    fn hold_back_bystanders(&mut self) -> bool {
        if self.parts.len() < 2 || self.is_whole() {
            return false;
        }
        let enforced = || {
            self.parts
                .iter()
                .filter(|part| part.check.role == Role::Enforced)
        };
        let has_suspects = enforced().any(|part| part.advice.is_nearly_spent);
        // A penalty would make such a denial last, so there it is worth a second trip in any case.
        let has_penalty = self
            .parts
            .iter()
            .any(|part| part.check.limit.penalty.is_some());
        if !has_suspects && !has_penalty {
            return false;
        }
        let candidates = enforced().filter(|part| part.advice.is_nearly_spent == has_suspects);
        let Some(tightest) = candidates.map(|part| part.check.limit.capacity()).min() else {
            return false;
        };
        let mut has_second_round = false;
        for part in &mut self.parts {
            let is_known_to_deny = part.advice.recent.is_some_and(|reading| !reading.fits());
            let is_tightest = part.advice.is_nearly_spent == has_suspects
                && part.check.limit.capacity() == tightest;
            if part.check.role != Role::Enforced || !is_known_to_deny && !is_tightest {
                part.step = Step::Later;
                has_second_round = true;
            }
        }
        has_second_round
    }

    fn begin_second_round(&mut self) {
        let (local, started) = (self.counters.replica.settings.clock.now(), Instant::now());
        for part in &mut self.parts {
            if let Step::Later = part.step {
                let client = &self.counters.clients[part.location.backend];
                let (outlook, server) = client.outlook(part.check.key, started, self.deadline);
                (part.step, part.outlook, part.now) =
                    (Step::Undecided, outlook, Now { local, server });
            }
        }
    }

    async fn decide_round(&mut self) {
        if !self.is_whole() {
            for index in 0..self.parts.len() {
                if let Step::Undecided = self.parts[index].step {
                    self.try_without_redis(index);
                }
            }
        }
        for mut exchange in self.send() {
            let is_mirrored = exchange
                .parts
                .iter()
                .any(|index| self.parts[*index].advice.is_mirrored);
            let replies = self.counters.replies_to(&mut exchange, is_mirrored);
            match timeout_at(self.deadline, replies).await {
                Ok(Ok(replies)) => self.take_replies(&exchange.parts, replies),
                Ok(Err(Unanswered::NotRun)) => self.fall_back(&exchange.parts, Mode::Outage),
                Ok(Err(Unanswered::InDoubt)) => {
                    self.fall_back(&exchange.parts, Mode::Outage);
                    self.late.push(exchange);
                }
                Err(_) => {
                    self.fall_back(&exchange.parts, Mode::TimedOut);
                    if exchange.replies.is_some() || !exchange.sent.withdraw() {
                        self.late.push(exchange);
                    }
                }
            }
        }
        for index in 0..self.parts.len() {
            if let Step::Waiting = self.parts[index].step {
                if !self.is_denied {
                    Box::pin(sleep_until(self.deadline)).await;
                }
                self.fall_back(&[index], Mode::Slow);
            }
        }
    }

    /// Leaves the part undecided if Redis should be asked.
    fn try_without_redis(&mut self, index: usize) {
        let Part {
            check,
            policy,
            outlook,
            advice,
            ..
        } = self.parts[index];
        if let Some(reading) = advice
            .recent
            .filter(|reading| self.is_denied || !reading.fits())
        {
            return self.set(index, Step::Recalled, Count::Stored(reading));
        }
        let is_local = policy == FailurePolicy::Local;
        let is_eventual = check.limit.eventual && check.demand().is_some();
        let mode = match outlook {
            Outlook::Down => Mode::Outage,
            Outlook::Silent if is_local => Mode::Outage,
            _ if advice.is_catching_up && is_local => Mode::CatchingUp,
            Outlook::Slow if is_local || is_eventual => Mode::Slow,
            _ if is_eventual => Mode::Allowance,
            _ => return,
        };
        // Memory is where an eventual limit is meant to be decided, whatever its policy.
        let is_as_usual = is_eventual && mode.expects_replies();
        let policy = if is_as_usual {
            FailurePolicy::Local
        } else {
            policy
        };
        if !self.decide_locally(index, mode, policy, true) {
            if mode == Mode::Slow {
                self.parts[index].step = Step::Waiting;
            }
            // Its unsent hits may have come since the advice.
            self.parts[index].advice.must_write = true;
        }
    }

    /// Returns false if the part is still undecided.
    fn decide_locally(
        &mut self,
        index: usize,
        mode: Mode,
        policy: FailurePolicy,
        may_wait: bool,
    ) -> bool {
        let Part {
            check,
            location,
            now,
            ..
        } = self.parts[index];
        let replica = &self.counters.replica;
        let terms = Terms {
            mode,
            policy,
            is_denied: self.is_denied,
            may_wait,
            replicas: replica.replicas_of(location, self.domain),
            replica_id: replica.settings.replica_id,
            leases_come_back: replica.leases_come_back(),
        };
        let evict = if mode == Mode::Outage {
            Evict::PartlyUsed
        } else {
            Evict::EvenSpent
        };
        let outcome = self.counters.upsert(check, evict, now, |entry| {
            entry.decide_locally(check, &terms, now)
        });
        let (step, reading) = match outcome {
            Ok(None) | Err(None) => return false,
            Ok(Some(decision)) => (
                Step::ByEntry {
                    debt: decision.debt,
                    reading: decision.reading,
                },
                Some(decision.reading),
            ),
            Err(_) if mode == Mode::Allowance => return false,
            Err(Some(decision)) if !decision.debt.is_charged => {
                (Step::Recalled, Some(decision.reading))
            }
            Err(_) => {
                metrics::counter!("weir_backlog_dropped_total").increment(1);
                let reading = (policy == FailurePolicy::Local)
                    .then(|| replica.overflow.decide(check, terms.replicas));
                (
                    Step::ByOverflow {
                        replicas: terms.replicas,
                    },
                    reading.flatten(),
                )
            }
        };
        let count = match (policy, reading) {
            (FailurePolicy::Allow, _) if check.demand().is_some() => Count::FailedOpen,
            (FailurePolicy::Deny, _) if check.demand().is_some() => Count::FailedClosed,
            (_, Some(reading)) if check.limit.eventual && mode.expects_replies() => {
                Count::Stored(reading)
            }
            (_, Some(reading)) => Count::Local(reading),
            (_, None) => Count::FailedClosed,
        };
        self.set(index, step, count);
        true
    }

    /// For parts that Redis has not answered. `mode` holds unless it has fallen silent.
    fn fall_back(&mut self, indexes: &[usize], mode: Mode) {
        let (local, instant) = (self.counters.replica.settings.clock.now(), Instant::now());
        for &index in indexes {
            let part = &mut self.parts[index];
            let (outlook, server) = self.counters.clients[part.location.backend].outlook(
                part.check.key,
                instant,
                instant,
            );
            part.now = Now { local, server };
            let mode = if outlook.is_answering() {
                mode
            } else {
                Mode::Outage
            };
            let policy = if part.check.limit.eventual && mode.expects_replies() {
                FailurePolicy::Local
            } else {
                part.policy
            };
            self.decide_locally(index, mode, policy, false);
        }
    }

    fn send(&self) -> Few<Exchange> {
        let mut groups = Few::<Few<usize>>::new();
        for (backend, client) in self.counters.clients.iter().enumerate() {
            let is_asked = |index: &usize| {
                let part = &self.parts[*index];
                part.location.backend == backend && matches!(part.step, Step::Undecided)
            };
            let asked: Few<usize> = (0..self.parts.len()).filter(is_asked).collect();
            if asked.len() == 1 || asked.len() > 1 && client.is_atomic() {
                groups.push(asked);
            } else {
                groups.extend(asked.into_iter().map(|index| Few::from([index])));
            }
        }
        groups
            .into_iter()
            .map(|parts| self.send_group(parts))
            .collect()
    }

    fn send_group(&self, parts: Few<usize>) -> Exchange {
        let is_whole = parts.len() == self.parts.len();
        let prepare = |index: &usize| {
            let part = &self.parts[*index];
            if part.advice.must_write {
                self.counters.write_ahead(part.location);
            }
            match part.check.role {
                // A quota in another group may let the call pass.
                Role::Quota if !is_whole => Check {
                    role: Role::Shadow,
                    ..*part.check
                },
                _ => *part.check,
            }
        };
        let mut group = CheckGroup::new(parts.iter().map(prepare).collect());
        group.is_denied = self.is_denied;
        for (position, index) in parts.iter().enumerate() {
            if self.parts[*index].advice.is_well_known {
                group.skip_snapshot(position);
            }
        }
        let client = &self.counters.clients[self.parts[parts[0]].location.backend];
        Exchange {
            sent: client.send(group),
            parts,
            replies: None,
        }
    }

    fn take_replies(&mut self, indexes: &[usize], replies: Few<Reply>) {
        let local = self.counters.replica.settings.clock.now();
        let mut overruled = Few::new();
        for (&index, reply) in indexes.iter().zip(replies) {
            let Part {
                check, location, ..
            } = self.parts[index];
            let now = Now {
                local,
                server: self.counters.clients[location.backend].server_state(check.key),
            };
            let (reading, is_worth_keeping) =
                (reply.reading, Entry::is_worth_keeping(check, &reply));
            let take = |entry: &mut Entry| entry.take_reply(check, reply, self.asked_at, now);
            let stands = if is_worth_keeping {
                self.counters
                    .upsert(check, Evict::EvenSpent, now, take)
                    .unwrap_or(true)
            } else {
                self.counters.update(location, now, take).unwrap_or(true)
            };
            self.parts[index].now = now;
            if stands {
                self.set(index, Step::ByRedis, Count::Stored(reading));
            } else {
                overruled.push(index);
            }
        }
        // Redis is up, so no failure policy applies.
        for index in overruled {
            self.decide_locally(index, Mode::Slow, FailurePolicy::Local, false);
        }
    }

    fn set(&mut self, index: usize, step: Step, count: Count) {
        let part = &mut self.parts[index];
        (part.step, part.count) = (step, count);
        self.is_denied |= part.check.role == Role::Enforced && !count.fits();
    }

    fn finish(mut self) -> Few<Count> {
        if !admits(
            self.parts
                .iter()
                .map(|part| (part.check.role, part.count.fits())),
        ) {
            for part in &mut self.parts {
                part.take_back(self.counters);
            }
        }
        for exchange in self.late {
            let debts = exchange
                .parts
                .iter()
                .map(|index| self.parts[*index].hand_on_debt())
                .collect();
            self.counters
                .spawn(self.counters.clone().take_late_replies(exchange, debts));
        }
        for part in &self.parts {
            if let Step::ByEntry { debt, .. } = &part.step
                && !debt.is_empty()
            {
                let owe = |entry: &mut Entry| entry.owe(part.check, debt, part.now);
                if self
                    .counters
                    .upsert(part.check, Evict::PartlyUsed, part.now, owe)
                    .is_err()
                {
                    metrics::counter!("weir_backlog_dropped_total").increment(1);
                }
            }
        }
        self.parts.iter().map(|part| part.count).collect()
    }
}

impl Part<'_> {
    /// The call is denied, so it costs this counter nothing.
    fn take_back(&mut self, counters: &Arc<RedisCounters>) {
        let (check, now) = (self.check, self.now);
        let reading = match self.step {
            Step::ByEntry { reading, .. } => Some(reading),
            _ => self.count.reading().copied(),
        };
        let Some(reading) = reading.filter(|reading| reading.charge == Charge::IfAdmitted) else {
            return;
        };
        match &mut self.step {
            Step::ByRedis => drop(counters.upsert(check, Evict::EvenSpent, now, |entry| {
                entry.refund(check, &reading, now)
            })),
            Step::ByEntry { debt, .. } => drop(counters.update(self.location, now, |entry| {
                entry.take_back(check, debt, now)
            })),
            Step::ByOverflow { replicas } => {
                counters.replica.overflow.undo(check, *replicas, reading.at)
            }
            _ => {}
        }
        if let Count::Stored(reading) | Count::Local(reading) = &mut self.count {
            reading.take_back(check);
        }
    }

    fn hand_on_debt(&mut self) -> Debt {
        match std::mem::replace(&mut self.step, Step::HandedOn) {
            Step::ByEntry { debt, .. } => debt,
            _ => Debt::default(),
        }
    }
}
