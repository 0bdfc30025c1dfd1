//! Spans and moments as people write them, and any bytes as they may be shown.

use std::time::Duration;

use jiff::Timestamp;

use super::{Millis, Window, short_hash};

/// An error follows the name of the field or flag.
pub fn parse_span(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    if text.ends_with('M') {
        return Err(format!(
            "is {text}, which may be minutes or months: write `m` or `d`"
        ));
    }
    match humantime::parse_duration(&text.to_lowercase()) {
        Ok(span) if span.as_millis() > Window::LONGEST.into() => {
            Err("must be at most 366 days".into())
        }
        Ok(span) => Ok(span),
        Err(_) => Err(format!(
            "must be a number with a unit, such as 500ms, 30s or 2h, not {text:?}"
        )),
    }
}

/// A time with no offset would mean another moment to each reader.
pub fn parse_time(text: &str) -> Result<Millis, String> {
    let time: Timestamp = text.trim().parse().map_err(|_| {
        format!("{text:?} is not a time with its offset, such as 2027-02-01T00:00:00Z or 2027-02-01T00:00+01:00")
    })?;
    Ok(time.as_millisecond().max(0) as Millis)
}

/// Short, and with nothing that a terminal would act on.
pub fn printable(text: &[u8]) -> String {
    const SHOWN_BYTES: usize = 200;
    let mut shown = String::new();
    for character in String::from_utf8_lossy(&text[..text.len().min(SHOWN_BYTES)]).chars() {
        match character {
            '"' | '\'' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    if text.len() > SHOWN_BYTES {
        format!("{shown}…#{}", short_hash(text))
    } else {
        shown
    }
}
