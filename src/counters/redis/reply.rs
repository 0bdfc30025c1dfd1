//! What the script answers. `lua/batch.lua` is the other end.

use bytes::Buf;

use super::wire::WIDE;
use crate::algorithm::{Hit, level_as_hit};
use crate::model::{Algorithm, Charge, Check, Limit, Millis, Reading, Standing};

const CREATED: u64 = 16;
const MISSED: u64 = 32;
const IN_USE: u64 = 64;

/// The answer to one check.
#[derive(Clone, Debug)]
pub struct Reply {
    pub reading: Reading,
    pub shown: Shown,
}

/// What comes with a reading, of the counter itself.
#[derive(Clone, Debug)]
pub enum Shown {
    /// A 64th of it at most is used, and the reading says all that matters.
    Nothing,
    /// It comes with a later check of the same batch.
    Later,
    Counter(Box<Snapshot>),
}

/// A counter as its batch left it.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// The hits that would rebuild it, oldest first.
    pub hits: Vec<Hit>,
    /// For a bucket: all the hits that its key has had, drained or not.
    pub running_total: u32,
    pub watched_until: Millis,
    pub blocked_until: Millis,
}

pub(super) struct BatchReply {
    /// How many counters were garbage, and have been started again.
    pub damaged: u32,
    pub replies: Vec<Reply>,
}

/// `None` if it is not a whole reply to these checks.
pub(super) fn parse(mut bytes: &[u8], checks: &[&Check]) -> Option<BatchReply> {
    let at = bytes.try_get_f64_le().ok()? as Millis;
    let damaged = bytes.try_get_f64_le().ok()? as u32;
    let mut replies = Vec::with_capacity(checks.len());
    for mut numbers in bytes.split_off(..24 * checks.len())?.chunks_exact(24) {
        let flags = numbers.get_f64_le() as u64;
        let reading = Reading {
            standing: match flags & 3 {
                0 => Standing::Fits,
                1 => Standing::Over,
                _ => Standing::Blocked,
            },
            charge: match flags & 12 {
                0 => Charge::Nothing,
                4 => Charge::IfAdmitted,
                _ => Charge::Regardless,
            },
            created: flags & CREATED != 0,
            missed: flags & MISSED != 0,
            remaining: (flags >> 8) as u32,
            reset: numbers.get_f64_le() as Millis,
            wait: numbers.get_f64_le() as Millis,
            at,
        };
        let shown = if flags & IN_USE != 0 {
            Shown::Later
        } else {
            Shown::Nothing
        };
        replies.push(Reply { reading, shown });
    }
    while !bytes.is_empty() {
        let index = usize::from(bytes.try_get_u16_le().ok()?);
        let snapshot = snapshot(&mut bytes, &checks.get(index)?.limit, at)?;
        replies[index].shown = Shown::Counter(Box::new(snapshot));
    }
    Some(BatchReply { damaged, replies })
}

fn snapshot(bytes: &mut &[u8], limit: &Limit, now: Millis) -> Option<Snapshot> {
    let mut head = bytes.split_off(..8 + 3 * WIDE + 8)?;
    let (level, time) = (head.get_f64_le(), head.get_uint_le(WIDE));
    let (watched_until, blocked_until) = (head.get_uint_le(WIDE), head.get_uint_le(WIDE));
    let fresh = head.get_u32_le();
    let log = bytes.split_off(..head.get_u32_le() as usize)?;

    let mut hits = match limit.algorithm {
        Algorithm::SlidingWindow => sliding_log(log, limit, time, Hit::new(fresh.into(), now)),
        Algorithm::FixedWindow => vec![Hit::new(level as u64, now)],
        Algorithm::TokenBucket { .. } | Algorithm::LeakyBucket { .. } => {
            vec![level_as_hit(limit, level, now)]
        }
        Algorithm::Concurrency => log.chunks_exact(2 * WIDE).map(lease).collect(),
    };
    hits.retain(|hit| hit.cost > 0);
    // Only damage puts one in the future.
    for hit in &mut hits {
        hit.at = hit.at.min(now);
    }
    let running_total = if limit.is_bucket() { fresh } else { 0 };
    Some(Snapshot {
        hits,
        running_total,
        watched_until,
        blocked_until,
    })
}

/// A stamp is the low bytes of a time that is not after `latest`, as few as span the window.
fn sliding_log(log: &[u8], limit: &Limit, latest: Millis, fresh: Hit) -> Vec<Hit> {
    let width = (2..WIDE)
        .find(|width| 1 << (8 * width) >= limit.window.millis())
        .unwrap_or(WIDE);
    let mut hits = Vec::with_capacity(log.len() / (width + 4) + 1);
    for mut entry in log.chunks_exact(width + 4) {
        let age = latest.wrapping_sub(entry.get_uint_le(width)) % (1 << (8 * width));
        hits.push(Hit::new(
            entry.get_u32_le().into(),
            latest.saturating_sub(age),
        ));
    }
    hits.push(fresh);
    hits
}

fn lease(mut entry: &[u8]) -> Hit {
    Hit {
        cost: 1,
        at: entry.get_uint_le(WIDE),
        lease: entry.get_uint_le(WIDE),
    }
}
