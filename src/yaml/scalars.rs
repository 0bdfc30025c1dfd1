//! Numbers and spans of time, as people write them. An error follows the field's name.

use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::model::{Millis, parse_span};

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "u32")]
#[schemars(inline, with = "NonZeroU32")]
pub struct Positive(pub u32);

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "&str")]
#[schemars(inline, with = "String", extend("pattern" = "^[0-9]", "examples" = ["30s"]))]
pub struct Span(pub Millis);

impl TryFrom<u32> for Positive {
    type Error = &'static str;

    fn try_from(count: u32) -> Result<Self, Self::Error> {
        Ok(Self(
            NonZeroU32::new(count).ok_or("must be at least 1")?.get(),
        ))
    }
}

impl TryFrom<&str> for Span {
    type Error = String;

    fn try_from(text: &str) -> Result<Self, String> {
        let span = parse_span(text)?;
        if !span.subsec_nanos().is_multiple_of(1_000_000) {
            return Err("must be whole milliseconds".into());
        }
        Ok(Self(span.as_millis() as Millis))
    }
}

/// `most` must be a number that a double holds exactly.
pub(super) fn count(text: &str, most: u64) -> Result<u64, String> {
    let digits = text.trim().replace('_', "");
    // `1e+06` is how Helm writes a million, but `1.000` may be one or a thousand.
    let is_ambiguous = digits.ends_with(".000");
    let count = match digits.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).ok(),
        None => digits
            .parse()
            .ok()
            .filter(|&number: &f64| number == number as u64 as f64 && !is_ambiguous)
            .map(|number| number as u64),
    };
    let count = count.filter(|count| *count <= most);
    count.ok_or_else(|| {
        format!("must be a whole number from 0 to {most}, in digits alone, not {text:?}")
    })
}
