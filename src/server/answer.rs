//! What the end client is told, through either of Envoy's APIs. Headers hold only numbers and
//! fixed text, but for a limit's name, which the rules have made safe.

use std::io::Write;

use bytes::Bytes;
use prost_types::value::Kind;
use prost_types::{ListValue, Struct};
use serde_json::Value;

use crate::model::{Algorithm, Clock, Decision, Lease, Refusal, Usage, Verdict, whole_seconds};
use crate::proto::core::HeaderValue;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum HeaderStyle {
    /// X-RateLimit-Limit, -Remaining and -Reset
    XRatelimit,
    /// RateLimit and RateLimit-Policy
    Ietf,
    /// Only Retry-After
    None,
}

#[derive(Clone, Debug)]
pub struct AnswerStyle {
    pub headers: HeaderStyle,
    /// Names for the limit, what remains, and the seconds until the reset. They take the place of `headers`.
    pub header_names: Option<[http::HeaderName; 3]>,
    pub has_body: bool,
    /// Dynamic metadata repeats the request.
    pub echoes: bool,
}

impl AnswerStyle {
    pub(super) fn body(&self, refusal: &Refusal) -> Bytes {
        if self.has_body {
            body(refusal)
        } else {
            Bytes::new()
        }
    }
}

pub(super) fn header(name: &'static str, value: impl Into<Bytes>) -> HeaderValue {
    HeaderValue {
        key: Bytes::from_static(name.as_bytes()),
        value: value.into(),
        raw_value: Bytes::new(),
    }
}

fn number(name: &'static str, value: impl itoa::Integer) -> HeaderValue {
    header(
        name,
        Bytes::copy_from_slice(itoa::Buffer::new().format(value).as_bytes()),
    )
}

fn retry_seconds(refusal: &Refusal) -> Option<u64> {
    Some(whole_seconds(refusal.retry_after?).max(1))
}

pub(super) fn headers(decision: &Decision, style: &AnswerStyle) -> Vec<HeaderValue> {
    let mut headers = Vec::with_capacity(5);
    match (&decision.headline, style.headers) {
        (Some(usage), _) if let Some(names) = &style.header_names => {
            let values = [
                usage.limit.capacity().into(),
                usage.remaining.into(),
                whole_seconds(usage.reset),
            ];
            let named = |(name, value): (&http::HeaderName, u64)| HeaderValue {
                key: name.to_string().into(),
                ..number("", value)
            };
            headers.extend(names.iter().zip(values).map(named));
        }
        (Some(usage), HeaderStyle::XRatelimit) => headers.extend([
            number("x-ratelimit-limit", usage.limit.capacity()),
            number("x-ratelimit-remaining", usage.remaining),
            number(
                "x-ratelimit-reset",
                whole_seconds(Clock::wall() + usage.reset),
            ),
        ]),
        (Some(usage), HeaderStyle::Ietf) => headers.extend(ietf(usage)),
        (None, _) | (_, HeaderStyle::None) => {}
    }
    if let Some(seconds) = decision.denial().and_then(retry_seconds) {
        headers.push(number("retry-after", seconds));
    }
    headers
}

fn ietf(
    Usage {
        limit,
        name,
        remaining,
        reset,
    }: &Usage,
) -> [HeaderValue; 2] {
    let name = name
        .as_deref()
        .unwrap_or("default")
        .replace(|character: char| !character.is_ascii(), "_");
    let span = match limit.algorithm {
        Algorithm::Concurrency => r#"qu="concurrent-requests""#.to_owned(),
        _ => format!("w={}", whole_seconds(limit.window.millis())),
    };
    [
        header(
            "ratelimit-policy",
            format!(r#""{name}";q={};{span}"#, limit.amount),
        ),
        header(
            "ratelimit",
            format!(r#""{name}";r={remaining};t={}"#, whole_seconds(*reset)),
        ),
    ]
}

fn body(refusal: &Refusal) -> Bytes {
    match refusal.verdict {
        Verdict::OverLimit | Verdict::Blocked => {
            let Some(seconds) = retry_seconds(refusal) else {
                return r#"{"error":"Rate limit exceeded"}"#.into();
            };
            let mut body = Vec::with_capacity(64);
            let _ = write!(body, r#"{{"error":"Rate limit exceeded","retry_after":{seconds}}}"#);
            body.into()
        }
        Verdict::TooLarge => {
            r#"{"error":"The cost of this request exceeds the limit, so it can never be admitted."}"#.into()
        }
        Verdict::Unavailable => r#"{"error":"Service temporarily unavailable. Please try again."}"#.into(),
        Verdict::Unauthenticated => r#"{"error":"Authentication required"}"#.into(),
    }
}

pub(super) fn dynamic_metadata(decision: &Decision) -> Option<Struct> {
    let mut metadata = Struct::default();
    let mut set = |name: &str, kind: Kind| metadata.fields.insert(name.to_owned(), kind.into());
    if let Some(Refusal {
        verdict,
        rule,
        rules_version,
        shadow,
        ..
    }) = &decision.refusal
    {
        // Envoy's mappers look at `verdict` in every local reply, and a shadow rule must not turn a 404 into a 401.
        let would_be_mapped = *shadow && *verdict >= Verdict::Unavailable;
        set(
            "verdict",
            Kind::StringValue(format!(
                "{}{}",
                if would_be_mapped { "shadow_" } else { "" },
                verdict.name()
            )),
        );
        set("rule", Kind::StringValue(rule.to_string()));
        set(
            "rules_version",
            Kind::StringValue(rules_version.to_string()),
        );
        if *shadow {
            set("shadow", Kind::BoolValue(true));
        }
    }
    if let Some(lease) = &decision.lease {
        set(Lease::NAME, Kind::StringValue(lease.token()));
    }
    if !decision.metadata.is_empty() {
        set("metadata", Kind::StructValue(to_struct(&decision.metadata)));
    }
    (!metadata.fields.is_empty()).then_some(metadata)
}

pub(super) fn to_struct(map: &serde_json::Map<String, Value>) -> Struct {
    Struct {
        fields: map
            .iter()
            .map(|(name, value)| (name.clone(), to_value(value)))
            .collect(),
    }
}

fn to_value(value: &Value) -> prost_types::Value {
    prost_types::Value::from(match value {
        Value::Null => Kind::NullValue(0),
        Value::Bool(flag) => Kind::BoolValue(*flag),
        Value::Number(number) => Kind::NumberValue(number.as_f64().unwrap_or_default()),
        Value::String(text) => Kind::StringValue(text.clone()),
        Value::Array(items) => Kind::ListValue(ListValue {
            values: items.iter().map(to_value).collect(),
        }),
        Value::Object(map) => Kind::StructValue(to_struct(map)),
    })
}
