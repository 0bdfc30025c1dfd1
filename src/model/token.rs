//! A lease as text. `weir1.` has only slots, in a form that every release reads. `weir2.` has
//! reservations before them.

use std::num::NonZeroU8;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use bytes::{Buf, BufMut};

use super::{
    Algorithm, Calendar, CounterKey, Lease, Limit, Millis, Reservation, SettlementTerms,
    StatusPattern, Window, Zone,
};

const SLOTS_ONLY: &str = "weir1.";
const WITH_RESERVATIONS: &str = "weir2.";
const NUMBER_BYTES: usize = 6;
const COUNT_BYTES: usize = 7;
/// A signature has the shape of one more slot, with this window.
const SIGNATURE_MARK: Millis = 1;

pub(super) fn write(lease: &Lease) -> String {
    let mut bytes = contents(lease);
    if let Some(signature) = &lease.signature {
        bytes.put_slice(signature);
        bytes.put_uint(SIGNATURE_MARK, NUMBER_BYTES);
    }
    let prefix = if lease.reservations.is_empty() {
        SLOTS_ONLY
    } else {
        WITH_RESERVATIONS
    };
    let mut token = String::with_capacity(prefix.len() + bytes.len() * 4 / 3 + 1);
    token.push_str(prefix);
    BASE64_URL_SAFE_NO_PAD.encode_string(bytes, &mut token);
    token
}

/// All that is signed.
pub(super) fn contents(lease: &Lease) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(128);
    bytes.put_uint(lease.id, NUMBER_BYTES);
    if !lease.reservations.is_empty() {
        bytes.put_uint(lease.granted_at, NUMBER_BYTES);
        bytes.put_u16(lease.reservations.len() as u16);
    }
    for reservation in &lease.reservations {
        put_reservation(&mut bytes, reservation);
    }
    for (key, window) in &lease.slots {
        bytes.put_slice(&key.0);
        bytes.put_uint(window.millis(), NUMBER_BYTES);
    }
    bytes
}

pub(super) fn read(token: &[u8]) -> Option<Lease> {
    let (prefix, text) = token.split_at_checked(SLOTS_ONLY.len())?;
    let has_reservations = prefix == WITH_RESERVATIONS.as_bytes();
    if !has_reservations && prefix != SLOTS_ONLY.as_bytes() {
        return None;
    }
    let bytes = &mut &BASE64_URL_SAFE_NO_PAD.decode(text).ok()?[..];
    let mut lease = Lease {
        id: take_number(bytes)?,
        ..Lease::default()
    };
    if has_reservations {
        lease.granted_at = take_number(bytes)?;
        for _ in 0..bytes.try_get_u16().ok()? {
            lease.reservations.push(take_reservation(bytes)?);
        }
    }
    while !bytes.is_empty() {
        lease
            .slots
            .push((take_key(bytes)?, Window::from_millis(take_number(bytes)?)?));
    }
    let signature = lease
        .slots
        .pop_if(|(_, window)| window.millis() == SIGNATURE_MARK);
    lease.signature = signature.map(|(bytes, _)| bytes.0);
    Some(lease)
}

fn put_reservation(bytes: &mut Vec<u8>, reservation: &Reservation) {
    let Reservation {
        key, limit, terms, ..
    } = reservation;
    bytes.put_slice(&key.0);
    bytes.put_slice(&[
        limit.algorithm.code(),
        limit.window.months(),
        limit.eventual.into(),
        reservation.is_unconfirmed.into(),
    ]);
    for time in [limit.window.millis(), limit.max_delay(), reservation.at] {
        bytes.put_uint(time, NUMBER_BYTES);
    }
    for count in [
        reservation.cost,
        limit.amount,
        limit.capacity(),
        reservation.used,
    ] {
        bytes.put_uint(count, COUNT_BYTES);
    }
    bytes.put_u32(terms.weight.unwrap_or(0));
    let zone = limit.calendar.time_zone.map_or("", Zone::name);
    bytes.put_slice(&[
        limit.calendar.reset_day.map_or(0, NonZeroU8::get),
        zone.len() as u8,
    ]);
    bytes.put_slice(zone.as_bytes());
    for statuses in [&terms.refund_on, &terms.reset_on] {
        bytes.put_u16(statuses.len() as u16);
        for status in statuses {
            bytes.put_u16(status.0);
        }
    }
}

fn take_reservation(bytes: &mut &[u8]) -> Option<Reservation> {
    let key = take_key(bytes)?;
    let [code, months, eventual, is_unconfirmed] = bytes.try_get_u32().ok()?.to_be_bytes();
    let [window, max_delay, at] = [(); 3].map(|()| take_number(bytes));
    let [cost, amount, burst, used] = [(); 4].map(|()| bytes.try_get_uint(COUNT_BYTES).ok());
    let weight = bytes.try_get_u32().ok();
    let [reset_day, zone_length] = bytes.try_get_u16().ok()?.to_be_bytes();
    let zone = str::from_utf8(bytes.split_off(..zone_length.into())?).ok()?;
    let calendar = Calendar {
        time_zone: Some(zone)
            .filter(|name| !name.is_empty())
            .and_then(|name| name.parse().ok()),
        reset_day: NonZeroU8::new(reset_day),
    };
    let algorithms = [
        Algorithm::SlidingWindow,
        Algorithm::FixedWindow,
        Algorithm::TokenBucket {
            burst: burst? as u32,
        },
        Algorithm::LeakyBucket {
            max_delay: max_delay?,
        },
    ];
    let algorithm = algorithms
        .into_iter()
        .find(|algorithm| algorithm.code() == code)?;
    let window = Window::from_parts(window?, months)?;
    Some(Reservation {
        key,
        limit: Limit {
            calendar,
            eventual: eventual != 0,
            ..Limit::new(algorithm, amount?, window)
        },
        terms: SettlementTerms {
            weight: Some(weight?).filter(|weight| *weight > 0),
            refund_on: take_statuses(bytes)?,
            reset_on: take_statuses(bytes)?,
        },
        cost: cost?,
        at: at?,
        used: used?,
        is_unconfirmed: is_unconfirmed != 0,
    })
}

fn take_statuses(bytes: &mut &[u8]) -> Option<Vec<StatusPattern>> {
    let count = bytes.try_get_u16().ok()?;
    (0..count)
        .map(|_| bytes.try_get_u16().ok().map(StatusPattern))
        .collect()
}

fn take_key(bytes: &mut &[u8]) -> Option<CounterKey> {
    Some(CounterKey(bytes.try_get_u128().ok()?.to_be_bytes()))
}

fn take_number(bytes: &mut &[u8]) -> Option<u64> {
    bytes.try_get_uint(NUMBER_BYTES).ok()
}
