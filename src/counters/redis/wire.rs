//! The script's keys, and the bytes that are sent to it. `lua/batch.lua` is the other end.

use bytes::BufMut;
use foldhash::fast::RandomState;
use indexmap::IndexSet;
use redis::Cmd;

use super::batch::{Job, Shows};
use super::{Redis, RedisSettings, script};
use crate::model::{Action, Charging, CounterKey, Limit, MAX_COST, Role};

/// Counters are spread over this many hash tags. More would spread a cluster's load more evenly,
/// but a script takes one tag, so they would cut a batch into more scripts.
pub const TAGS: usize = 64;
/// Two characters each, chosen so that their slots are evenly spaced.
const TAG_NAMES: &[u8; 2 * TAGS] =
    b"mmI49iLY8DJ9BlZ5HbkvJBiVYCzWIOxwnCMWlcOwmNrZ9JK7KLztIlm5HAkUJaiu\
    Oik0MI8yLdopNDx1jfIrhFKRikXSygZsLGoSNgmssJBrqji3iHXpyDO1jEIQheKq";

/// Lua's numbers hold six bytes exactly.
pub const WIDE: usize = 6;
const MAX_WIDE: u64 = (1 << 48) - 1;

pub fn tag_of(key: CounterKey) -> usize {
    usize::from(key.0[0] >> 2)
}

/// A key of that tag which no descriptor hashes to.
pub fn spare_key(tag: usize) -> CounterKey {
    CounterKey(((tag as u128) << 122).to_be_bytes())
}

fn tag_name(tag: usize) -> &'static [u8] {
    &TAG_NAMES[2 * tag..][..2]
}

/// A cluster goes by what stands in a key's first braces, and the prefix may have some.
pub fn slot_of(prefix: &str, tag: usize) -> u16 {
    let name = key_name(prefix, spare_key(tag));
    let after_brace = name
        .splitn(2, |byte| *byte == b'{')
        .last()
        .unwrap_or_default();
    let hashed = after_brace
        .split(|byte| *byte == b'}')
        .next()
        .unwrap_or_default();
    crc::Crc::<u16>::new(&crc::CRC_16_XMODEM).checksum(hashed) % 16384
}

/// `<prefix>weir1{<tag>}<rest>`, where 1 is the format's version and the tag stands for the key's
/// first character. With no prefix it is 30 bytes, the most that fits Redis's 32-byte size class.
fn write_key(name: &mut Vec<u8>, prefix: &str, key: CounterKey) {
    for part in [
        prefix.as_bytes(),
        b"weir1{",
        tag_name(tag_of(key)),
        b"}",
        &key.to_text()[1..],
    ] {
        name.extend_from_slice(part);
    }
}

pub fn key_name(prefix: &str, key: CounterKey) -> Vec<u8> {
    let mut name = Vec::new();
    write_key(&mut name, prefix, key);
    name
}

/// A script other than the one that counts. It is short and seldom run, so it goes in full.
pub fn small_script(settings: &RedisSettings, script: &str, key: &[u8], input: &[u8]) -> Cmd {
    let mut command = redis::cmd("EVAL");
    command.arg(script).arg(1).arg(key).arg(input);
    add_virtual_time(&mut command, settings);
    command
}

fn add_virtual_time(command: &mut Cmd, settings: &RedisSettings) {
    if let Some(clock) = &settings.virtual_clock {
        command.arg(clock.now());
    }
}

/// How to name the script: by its hash, or in full for a server that does not have it yet.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Hash,
    Full,
}

/// What many checks of a batch have in common.
#[derive(PartialEq, Eq, Hash)]
struct Order {
    limit: u16,
    action: u8,
    role: u8,
    /// 1 for the last check of a call, and 2 if that call is already denied.
    ending: u8,
    shows: Shows,
    cost: u64,
    detail: u64,
}

pub fn command(redis: &Redis, form: Form, jobs: &[Job]) -> Cmd {
    let settings = &redis.settings;
    let count: usize = jobs.iter().map(|job| job.group.checks.len()).sum();
    let mut keys = IndexSet::with_capacity_and_hasher(count, RandomState::default());
    let mut limits = IndexSet::<_, RandomState>::default();
    let mut orders = IndexSet::<_, RandomState>::default();
    let mut checks = Vec::with_capacity(count * 12);
    for job in jobs {
        for (index, check) in job.group.checks.iter().enumerate() {
            let (action, cost, operand) = action_code(check.action);
            let order = Order {
                limit: limits.insert_full(&check.limit).0 as u16 + 1,
                action,
                role: role_code(check.role),
                ending: if index + 1 == job.group.checks.len() {
                    1 + u8::from(job.group.is_denied)
                } else {
                    0
                },
                shows: job.group.shows(index),
                cost,
                detail: detail(check.action),
            };
            checks.put_u16_le(keys.insert_full(check.key).0 as u16 + 1);
            checks.put_u16_le(orders.insert_full(order).0 as u16 + 1);
            checks.put_f64_le(operand as f64);
        }
    }
    let mut input = Vec::with_capacity(4 + limits.len() * 32 + orders.len() * 18 + checks.len());
    input.put_u16_le(limits.len() as u16);
    input.put_u16_le(orders.len() as u16);
    for limit in limits {
        put_limit(&mut input, limit, redis);
    }
    for order in orders {
        input.put_u16_le(order.limit);
        input.put_slice(&[order.action, order.role, order.ending, order.shows as u8]);
        input.put_f64_le(order.cost.min(MAX_COST) as f64);
        input.put_uint_le(order.detail, WIDE);
    }
    input.append(&mut checks);

    let mut command = Cmd::with_capacity(
        keys.len() + 5,
        64 + keys.len() * (settings.prefix.len() + 30) + input.len(),
    );
    match form {
        Form::Hash => command.arg("EVALSHA").arg(&*script::HASH),
        Form::Full => command.arg("EVAL").arg(&*script::TEXT),
    };
    command.arg(keys.len());
    let mut name = Vec::new();
    for key in keys {
        name.clear();
        write_key(&mut name, &settings.prefix, key);
        command.arg(&name);
    }
    command.arg(input);
    add_virtual_time(&mut command, settings);
    command
}

/// Of the time in an entry of a log: as few bytes as span the window.
pub fn stamp_width(limit: &Limit) -> usize {
    (2..WIDE)
        .find(|width| 1 << (8 * width) >= limit.window.millis())
        .unwrap_or(WIDE)
}

fn put_limit(input: &mut Vec<u8>, limit: &Limit, redis: &Redis) {
    input.put_slice(&[
        limit.algorithm.code(),
        limit.is_calendar_quota().into(),
        stamp_width(limit) as u8,
    ]);
    input.put_f64_le(limit.amount as f64);
    input.put_f64_le(limit.capacity() as f64);
    input.put_uint_le(limit.window.millis(), WIDE);
    input.put_uint_le(limit.max_delay(), WIDE);
    input.put_u32_le(limit.penalty.map_or(0, |penalty| penalty.after));
    input.put_uint_le(limit.penalty.map_or(0, |penalty| penalty.block), WIDE);
    if limit.is_calendar_quota() {
        let present = limit.period(redis.time());
        let (before, after) = (
            limit.period(present.start.saturating_sub(1)),
            limit.period(present.end),
        );
        for bound in [before.start, present.start, present.end, after.end] {
            input.put_uint_le(bound, WIDE);
        }
    }
}

/// The code, the cost and the operand.
fn action_code(action: Action) -> (u8, u64, u64) {
    match action {
        Action::Spend {
            cost,
            charging,
            lease,
        } => match charging {
            Charging::Unmarked(kind) => (0, cost, kind.may_be_report.into()),
            Charging::IfAdmitted => (1, cost, lease),
            Charging::Always => (2, cost, lease),
        },
        Action::Watch { room } => (3, room, 0),
        Action::Peek { room } => (4, room, 0),
        Action::Record { cost, at } => (5, cost, at.min(MAX_WIDE)),
        Action::Refund { cost, at } => (6, cost, at.unwrap_or(MAX_WIDE)),
        Action::Release { lease } => (7, 0, lease),
        Action::Reset => (8, 0, 0),
        Action::Report { cost, at, .. } => (9, cost, at),
        Action::Admit { cost, calls, kind } => (
            13,
            cost,
            2 * u64::from(calls) + u64::from(kind.may_be_report),
        ),
        Action::Restore { cost, at, .. } => (10, cost, at),
        Action::Penalize {
            strikes,
            blocked_until,
        } => (11, strikes, blocked_until),
        Action::Occupy { lease } => (12, 0, lease),
    }
}

/// A time, or the weight of a hit.
fn detail(action: Action) -> u64 {
    match action {
        Action::Restore { since, .. } => since,
        Action::Spend {
            charging: Charging::Unmarked(kind),
            ..
        }
        | Action::Admit { kind, .. } => kind.weight.into(),
        Action::Report { weight, .. } => weight.into(),
        _ => 0,
    }
}

fn role_code(role: Role) -> u8 {
    match role {
        Role::Enforced => 0,
        Role::Quota => 1,
        Role::Shadow => 2,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_64th_of_a_cluster_has_one_tag() {
        assert!((0..TAGS).all(|tag| usize::from(slot_of("", tag)) / 256 == tag));
    }
}
