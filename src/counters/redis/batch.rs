//! One trip to one server: the waiting calls go out as scripts, and each gets its answer.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow};
use metrics::{Histogram, counter, histogram};
use redis::aio::MultiplexedConnection;
use redis::{Pipeline, ServerError, Value};
use tokio::sync::oneshot;

use super::topology::Grouping;
use super::wire::{self, Form};
use super::{Redis, Reply, Unanswered, reply};
use crate::model::{Check, Few};
use crate::throttle::Throttle;

/// Checks that are decided together.
#[derive(Clone)]
pub struct CheckGroup {
    pub checks: Arc<[Check]>,
    /// A check decided elsewhere has denied their call.
    pub is_denied: bool,
    /// One bit for each of the first checks.
    skipped_snapshots: u32,
    /// An operator is asking, so every counter is shown.
    pub is_inspection: bool,
}

/// When the script shows a counter beside its reading.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Shows {
    IfSpent,
    IfInUse,
    Always,
}

impl CheckGroup {
    pub fn new(checks: Arc<[Check]>) -> Self {
        Self {
            checks,
            is_denied: false,
            skipped_snapshots: 0,
            is_inspection: false,
        }
    }

    /// That check's counter is then shown only if it is spent, or has a credit or a penalty.
    pub fn skip_snapshot(&mut self, index: usize) {
        self.skipped_snapshots |= 1_u32.unbounded_shl(index as u32);
    }

    pub(super) fn shows(&self, index: usize) -> Shows {
        match self.skipped_snapshots.unbounded_shr(index as u32) & 1 {
            _ if self.is_inspection => Shows::Always,
            0 => Shows::IfInUse,
            _ => Shows::IfSpent,
        }
    }
}

/// If it is dropped unanswered, its fate is in doubt.
pub(super) struct Job {
    pub group: CheckGroup,
    pub delivery: Delivery,
    pub reply: oneshot::Sender<Result<Few<Reply>, Fault>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Delivery {
    With(Grouping),
    /// To the server that a slot is moving to.
    Asking,
}

#[derive(Clone, Debug)]
pub(super) enum Fault {
    Unanswered(Unanswered),
    /// Nothing ran: the slot is at this host and port, or is on its way there.
    Moved {
        host: String,
        port: u16,
        asking: bool,
    },
    /// Nothing ran: the slot is on the move, and the script's keys may be on both sides.
    Straddling,
}

/// A script that the server would not run.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Refusal(String);

/// These come before the script's first write.
const CODES_BEFORE_ANY_WRITE: [&str; 11] = [
    "OOM",
    "READONLY",
    "LOADING",
    "BUSY",
    "MISCONF",
    "MASTERDOWN",
    "CLUSTERDOWN",
    "NOREPLICAS",
    "NOPERM",
    "NOAUTH",
    "CROSSSLOT",
];

impl Job {
    /// Jobs with the same number share a script.
    fn script(&self) -> u128 {
        match self.delivery {
            Delivery::With(Grouping::Any) => 0,
            Delivery::With(Grouping::SameTag) => wire::tag_of(self.group.checks[0].key) as u128,
            Delivery::With(Grouping::SameKey) | Delivery::Asking => {
                u128::from_le_bytes(self.group.checks[0].key.0)
            }
        }
    }
}

pub(super) struct BatchSender {
    duration: Histogram,
    size: Histogram,
}

impl BatchSender {
    pub fn new() -> Self {
        Self {
            duration: histogram!("weir_redis_duration_seconds"),
            size: histogram!("weir_redis_batch_size"),
        }
    }

    /// An error means that the server cannot count just now.
    pub async fn send(
        &self,
        redis: &Redis,
        mut server: MultiplexedConnection,
        jobs: Vec<Job>,
    ) -> Result<()> {
        let started = Instant::now();
        self.size.record(jobs.len() as f64);
        let mut scripts = into_scripts(jobs);
        let mut refusal = None;
        for form in [Form::Hash, Form::Full] {
            if scripts.is_empty() {
                break;
            }
            let mut pipeline = Pipeline::with_capacity(scripts.len());
            for jobs in &scripts {
                if jobs[0].delivery == Delivery::Asking {
                    pipeline.cmd("ASKING");
                }
                pipeline.add_command(wire::command(redis, form, jobs));
            }
            let mut replies = server
                .send_packed_commands(&pipeline, 0, pipeline.len())
                .await?
                .into_iter();
            for jobs in std::mem::take(&mut scripts) {
                match replies.nth(usize::from(jobs[0].delivery == Delivery::Asking)) {
                    Some(Value::ServerError(error)) if error.code() == "NOSCRIPT" => {
                        scripts.push(jobs)
                    }
                    Some(Value::ServerError(error)) => {
                        refusal = refuse(jobs, &error, redis).err().or(refusal)
                    }
                    reply => refusal = answer(jobs, reply).err().or(refusal),
                }
            }
        }
        self.duration.record(started.elapsed());
        refusal.map_or(Ok(()), Err)
    }
}

fn into_scripts(jobs: Vec<Job>) -> Vec<Vec<Job>> {
    if jobs
        .iter()
        .all(|job| job.delivery == Delivery::With(Grouping::Any))
    {
        return vec![jobs];
    }
    let mut scripts = indexmap::IndexMap::<_, Vec<_>, foldhash::fast::RandomState>::default();
    for job in jobs {
        scripts
            .entry((job.script(), job.delivery == Delivery::Asking))
            .or_default()
            .push(job);
    }
    scripts.into_values().collect()
}

fn answer(jobs: Vec<Job>, value: Option<Value>) -> Result<()> {
    let checks: Vec<_> = jobs.iter().flat_map(|job| &*job.group.checks).collect();
    let parsed = match &value {
        Some(Value::Array(parts)) => reply::parse(parts, &checks),
        _ => None,
    };
    let reply = parsed.ok_or_else(|| anyhow!("the script's reply is malformed"))?;
    if reply.damaged > 0 {
        counter!("weir_corrupt_counters_total").increment(reply.damaged.into());
        static DAMAGE: Throttle = Throttle::new();
        if DAMAGE.is_due() {
            tracing::warn!(
                counters = reply.damaged,
                "corrupt counters in Redis were reset"
            );
        }
    }
    let mut replies = reply.replies.into_iter();
    for job in jobs {
        let own = replies.by_ref().take(job.group.checks.len()).collect();
        let _ = job.reply.send(Ok(own));
    }
    Ok(())
}

fn refuse(jobs: Vec<Job>, error: &ServerError, redis: &Redis) -> Result<()> {
    let (code, details) = (error.code(), error.details().unwrap_or_default());
    let target = details
        .split_once(' ')
        .and_then(|(_slot, address)| address.rsplit_once(':'))
        .and_then(|(host, port)| Some((host.to_owned(), port.parse().ok()?)));
    let mut keys = jobs
        .iter()
        .flat_map(|job| &*job.group.checks)
        .map(|check| check.key);
    let has_one_key = keys.all(|key| key == jobs[0].group.checks[0].key);
    // Redis 6 wraps the error of a script's command in one of its own.
    let is_cause = |cause: &&str| code == *cause || details.contains(&format!(" -{cause} "));
    let fault = match (code, target) {
        ("TRYAGAIN", _) => Fault::Straddling,
        // Redis 6 says so as soon as one of the keys has left.
        ("ASK", _) if !has_one_key => Fault::Straddling,
        ("MOVED" | "ASK", Some((host, port))) => Fault::Moved {
            host,
            port,
            asking: code == "ASK",
        },
        _ if CODES_BEFORE_ANY_WRITE.iter().any(is_cause) => Fault::Unanswered(Unanswered::NotRun),
        // A proxy's time-out, for one, says nothing of what its server did.
        _ => Fault::Unanswered(Unanswered::InDoubt),
    };
    for job in jobs {
        let _ = job.reply.send(Err(fault.clone()));
    }
    let refusal = Refusal(format!("{code} {details}"));
    match fault {
        // The server's other slots are unharmed.
        Fault::Unanswered(_) if is_unserved_slot(code, details) => {
            redis.health.note_refusal(&refusal);
            redis.refresh_wanted.notify_one();
            Ok(())
        }
        Fault::Unanswered(_) => Err(refusal.into()),
        _ => Ok(()),
    }
}

pub(super) fn is_unserved_slot(code: &str, details: &str) -> bool {
    code == "CLUSTERDOWN" && details.contains("not served")
}
