//! The script, its keys, and the bytes that pass to and from it. `lua/batch.lua` is the other end.

use std::sync::LazyLock;

use bytes::{Buf, BufMut};
use foldhash::fast::RandomState;
use indexmap::IndexSet;
use redis::{Cmd, Script};

use super::RedisSettings;
use crate::model::{
    Action, Charge, Check, Clock, CounterKey, Limit, Millis, Reading, Role, Standing,
};

const SCRIPT: &str = concat!(
    include_str!("lua/prelude.lua"),
    include_str!("lua/sliding_window.lua"),
    include_str!("lua/fixed_window.lua"),
    include_str!("lua/bucket.lua"),
    include_str!("lua/concurrency.lua"),
    include_str!("lua/stored.lua"),
    include_str!("lua/counter.lua"),
    include_str!("lua/batch.lua"),
);
static SCRIPT_HASH: LazyLock<String> = LazyLock::new(|| Script::new(SCRIPT).get_hash().to_owned());

/// Counters are spread over this many hash tags. More would spread a cluster's load more evenly,
/// but a script takes one tag, so they would cut a batch into more scripts.
pub const TAGS: usize = 64;
/// Two characters each, chosen so that their slots are evenly spaced.
const TAG_NAMES: &[u8; 2 * TAGS] =
    b"mmI49iLY8DJ9BlZ5HbkvJBiVYCzWIOxwnCMWlcOwmNrZ9JK7KLztIlm5HAkUJaiu\
    Oik0MI8yLdopNDx1jfIrhFKRikXSygZsLGoSNgmssJBrqji3iHXpyDO1jEIQheKq";

/// Lua's numbers hold six bytes exactly.
const WIDE: usize = 6;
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

pub fn slot_of(tag: usize) -> u16 {
    crc::Crc::<u16>::new(&crc::CRC_16_XMODEM).checksum(tag_name(tag)) % 16384
}

/// `<prefix>weir1{<tag>}<rest>`, where 1 is the format's version and the tag stands for the key's
/// first character. With no prefix it is 30 bytes, the most that fits Redis's 32-byte size class.
pub fn write_key(name: &mut Vec<u8>, prefix: &str, key: CounterKey) {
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

/// How to name the script: by its hash, or in full for a server that does not have it yet.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Hash,
    Full,
}

pub fn command<'a>(
    settings: &RedisSettings,
    form: Form,
    calls: impl Iterator<Item = &'a [Check]> + Clone,
) -> Cmd {
    let count: usize = calls.clone().map(<[_]>::len).sum();
    let mut keys = IndexSet::with_capacity_and_hasher(count, RandomState::default());
    let (mut limits, mut orders) = (
        IndexSet::<_, RandomState>::default(),
        IndexSet::<_, RandomState>::default(),
    );
    let mut checks = Vec::with_capacity(count * 12);
    for call in calls {
        for (index, check) in call.iter().enumerate() {
            let (action, cost, operand) = action_code(check.action);
            let limit = limits.insert_full(&check.limit).0 as u16 + 1;
            let order = (
                limit,
                [
                    action,
                    role_code(check.role),
                    u8::from(index + 1 == call.len()),
                ],
                cost,
            );
            checks.put_u16_le(keys.insert_full(check.key).0 as u16 + 1);
            checks.put_u16_le(orders.insert_full(order).0 as u16 + 1);
            checks.put_f64_le(operand as f64);
        }
    }
    let mut input = Vec::with_capacity(4 + limits.len() * 32 + orders.len() * 11 + checks.len());
    input.put_u16_le(limits.len() as u16);
    input.put_u16_le(orders.len() as u16);
    limits.iter().for_each(|limit| put_limit(&mut input, limit));
    for (limit, codes, cost) in orders {
        input.put_u16_le(limit);
        input.put_slice(&codes);
        input.put_uint_le(cost, WIDE);
    }
    input.append(&mut checks);

    let mut command = Cmd::with_capacity(
        keys.len() + 5,
        64 + keys.len() * (settings.prefix.len() + 30) + input.len(),
    );
    match form {
        Form::Hash => command.arg("EVALSHA").arg(&*SCRIPT_HASH),
        Form::Full => command.arg("EVAL").arg(SCRIPT),
    };
    command.arg(keys.len());
    let mut name = Vec::new();
    for key in keys {
        name.clear();
        write_key(&mut name, &settings.prefix, key);
        command.arg(&name);
    }
    command.arg(input);
    if let Clock::Manual(_) = settings.clock {
        command.arg(settings.clock.now());
    }
    command
}

fn put_limit(input: &mut Vec<u8>, limit: &Limit) {
    input.put_slice(&[limit.algorithm.code(), limit.window.months()]);
    input.put_u32_le(limit.amount);
    input.put_u32_le(limit.capacity());
    input.put_uint_le(limit.window.millis(), WIDE);
    input.put_uint_le(limit.max_delay(), WIDE);
    input.put_u32_le(limit.penalty.map_or(0, |penalty| penalty.after));
    input.put_uint_le(limit.penalty.map_or(0, |penalty| penalty.block), WIDE);
}

/// The code, the cost and the operand.
fn action_code(action: Action) -> (u8, u64, u64) {
    match action {
        Action::Spend {
            cost,
            always: false,
            lease,
        } => (1, cost, lease),
        Action::Spend {
            cost,
            always: true,
            lease,
        } => (2, cost, lease),
        Action::Watch => (3, 1, 0),
        Action::Peek => (4, 1, 0),
        Action::Refund { cost, at } => (5, cost, at.unwrap_or(MAX_WIDE)),
        Action::Record { cost, age } => (6, cost, age),
        Action::Release { lease } => (7, 0, lease),
        Action::Reset => (8, 0, 0),
    }
}

fn role_code(role: Role) -> u8 {
    match role {
        Role::Enforced => 0,
        Role::Quota => 1,
        Role::Shadow => 2,
    }
}

/// Yields one reading for each check, in order.
pub struct Reply<'a> {
    /// How many counters were garbage, and have been started again.
    pub damaged: u32,
    at: Millis,
    readings: &'a [u8],
}

impl<'a> Reply<'a> {
    pub fn parse(mut bytes: &'a [u8], checks: usize) -> Option<Self> {
        (bytes.len() == 8 * (2 + 3 * checks)).then(|| {
            let (at, damaged) = (bytes.get_f64_le() as Millis, bytes.get_f64_le() as u32);
            Self {
                damaged,
                at,
                readings: bytes,
            }
        })
    }
}

impl Iterator for Reply<'_> {
    type Item = Reading;

    fn next(&mut self) -> Option<Reading> {
        let flags = self.readings.try_get_f64_le().ok()? as u64;
        Some(Reading {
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
            created: flags & 16 != 0,
            remaining: (flags >> 8) as u32,
            reset: self.readings.get_f64_le() as Millis,
            wait: self.readings.get_f64_le() as Millis,
            at: self.at,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_64th_of_a_cluster_has_one_tag() {
        assert!((0..TAGS).all(|tag| usize::from(slot_of(tag)) / 256 == tag));
    }
}
