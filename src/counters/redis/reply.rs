//! What the script answers. `lua/batch.lua` is the other end.

use bytes::Buf;
use redis::Value;

use super::wire::{WIDE, stamp_width};
use crate::algorithm::{Credit, Hit, level_as_hit};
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
    /// It was not asked for, or comes with a later check of the same batch.
    Skipped,
    Counter(Box<Snapshot>),
}

/// A counter as its batch left it.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// The hits that would rebuild it, oldest first.
    pub hits: Vec<Hit>,
    /// For a bucket: all the hits that its key has had, drained or not.
    pub running_total: u32,
    /// For a calendar quota: the total of the period before.
    pub previous: u64,
    pub credit: Option<Credit>,
    pub blocked_until: Millis,
}

pub(super) struct BatchReply {
    /// How many counters were garbage, and have been started again.
    pub damaged: u32,
    pub replies: Vec<Reply>,
}

/// `None` if it is not a whole reply to these checks.
pub(super) fn parse(parts: &[Value], checks: &[&Check]) -> Option<BatchReply> {
    let (readings, snapshots) = parts.split_first()?;
    let mut bytes = bytes_of(readings)?;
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
            reset: flags >> 8,
            remaining: numbers.get_f64_le() as u64,
            wait: numbers.get_f64_le() as Millis,
            at,
        };
        let shown = if flags & IN_USE != 0 {
            Shown::Skipped
        } else {
            Shown::Nothing
        };
        replies.push(Reply { reading, shown });
    }
    for [head, value] in snapshots.as_chunks().0 {
        let mut head = bytes_of(head).filter(|head| head.len() == 2 + 8 + 3 * WIDE + 2 + 12)?;
        let index = usize::from(head.get_u16_le());
        let snapshot = snapshot(head, bytes_of(value)?, &checks.get(index)?.limit, at)?;
        replies[index].shown = Shown::Counter(Box::new(snapshot));
    }
    Some(BatchReply { damaged, replies })
}

fn bytes_of(value: &Value) -> Option<&[u8]> {
    match value {
        Value::BulkString(bytes) => Some(bytes),
        _ => None,
    }
}

fn snapshot(mut head: &[u8], value: &[u8], limit: &Limit, now: Millis) -> Option<Snapshot> {
    let (level, time) = (head.get_f64_le(), head.get_uint_le(WIDE));
    let credit = Credit::from_stored(head.get_uint_le(WIDE), head.get_u16_le());
    let blocked_until = head.get_uint_le(WIDE);
    let fresh = head.get_u32_le();
    // Lua counts from 1.
    let (from, to) = (head.get_u32_le().checked_sub(1)?, head.get_u32_le());
    let log = value.get(from as usize..to as usize)?;

    let mut hits = match limit.algorithm {
        Algorithm::SlidingWindow => sliding_log(log, limit, time, Hit::new(fresh.into(), now)),
        Algorithm::FixedWindow => vec![Hit::new(level as u64, now)],
        Algorithm::TokenBucket { .. } | Algorithm::LeakyBucket { .. } => {
            vec![level_as_hit(limit, level, now)]
        }
        Algorithm::Concurrency => log.chunks_exact(2 * WIDE).map(lease).collect(),
    };
    // Only damage empties one, or puts it in the future.
    hits.retain_mut(|hit| {
        hit.at = hit.at.min(now);
        hit.cost > 0
    });
    let running_total = if limit.is_bucket() { fresh } else { 0 };
    let halves = log
        .chunks_exact(stamp_width(limit) + 4)
        .take(2)
        .filter(|_| limit.is_calendar_quota());
    let half = |entry: &[u8]| u64::from((&entry[entry.len() - 4..]).get_u32_le());
    Some(Snapshot {
        previous: halves.fold(0, |total, entry| total << 32 | half(entry)),
        hits,
        running_total,
        credit,
        blocked_until,
    })
}

/// A stamp is the low bytes of a time that is not after `latest`.
fn sliding_log(log: &[u8], limit: &Limit, latest: Millis, fresh: Hit) -> Vec<Hit> {
    let width = stamp_width(limit);
    let mut hits = Vec::with_capacity(log.len() / (width + 4) + 1);
    for entry in log.chunks_exact(width + 4) {
        // Two reads of a fixed size, of which the first overlaps the count.
        let stamp = (&entry[..]).get_u32_le() as u64 | u64::from(entry[4]) << 32;
        let age = latest.wrapping_sub(stamp) & ((1 << (8 * width)) - 1);
        let count = (&entry[width..]).get_u32_le();
        hits.push(Hit::new(count.into(), latest.saturating_sub(age)));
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
