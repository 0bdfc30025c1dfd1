//! Numbers for people.

use std::time::Duration;

/// With commas between the thousands.
pub fn count(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

pub fn milliseconds(time: Duration) -> String {
    format!("{:.3} ms", time.as_secs_f64() * 1e3)
}

pub fn seconds(time: Duration) -> String {
    format!("{:.2} s", time.as_secs_f64())
}

pub fn out_of(number: u64, most: u32) -> String {
    format!("{} of {}", count(number), count(most.into()))
}

pub fn megabytes(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}

pub fn optional<T>(value: Option<T>, format: impl Fn(T) -> String) -> String {
    value.map_or("–".into(), format)
}
