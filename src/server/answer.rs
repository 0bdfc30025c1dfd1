//! What the end client is told, through any front end. Headers hold only numbers and
//! fixed text, but for a limit's name, which the rules have made safe.

use std::borrow::Cow;
use std::io::Write;

use bytes::Bytes;
use envoy_types::pb::google::protobuf::value::Kind;
use envoy_types::pb::google::protobuf::{Struct, Value};

use crate::model::{
    Algorithm, Clock, Decision, Lease, Outcome, Refusal, Usage, Verdict, whole_seconds,
};
use crate::proto::json::to_struct;

pub(super) const UNAVAILABLE: &str =
    r#"{"error":"Service temporarily unavailable. Please try again."}"#;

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
    /// As envoyproxy/ratelimit's do, answers show what shadow mode lets pass, and are errors until
    /// the rules have arrived.
    pub as_ratelimit: bool,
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

pub type Headers = Vec<Header>;

pub struct Header {
    pub name: Cow<'static, str>,
    pub value: String,
}

pub(super) fn header(name: &'static str, value: impl Into<String>) -> Header {
    Header {
        name: name.into(),
        value: value.into(),
    }
}

fn number(name: &'static str, value: impl itoa::Integer) -> Header {
    header(name, itoa::Buffer::new().format(value))
}

fn retry_seconds(refusal: &Refusal) -> Option<u64> {
    Some(whole_seconds(refusal.retry_after?).max(1))
}

fn headline<'d>(decision: &'d Decision, style: &AnswerStyle) -> Option<&'d Usage> {
    if style.header_names.is_none() || decision.denial().is_some() {
        return decision.headline.as_ref();
    }
    // Those headers are envoyproxy/ratelimit's, and so tell of limits in shadow mode too.
    let statuses = decision.statuses.iter();
    let usages = statuses.filter_map(|status| Some((status.usage.as_ref()?, status.outcome)));
    let tightest =
        usages.min_by_key(|(usage, outcome)| (*outcome < Outcome::Shadow, usage.remaining));
    tightest.map(|(usage, _)| usage)
}

pub(super) fn headers(decision: &Decision, style: &AnswerStyle) -> Headers {
    let mut headers = Headers::with_capacity(6);
    match (headline(decision, style), style.headers) {
        (Some(usage), _) if let Some(names) = &style.header_names => {
            let values = [
                usage.limit.capacity(),
                usage.remaining,
                whole_seconds(usage.reset),
            ];
            let named = |(name, value): (&http::HeaderName, u64)| Header {
                name: name.to_string().into(),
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
) -> [Header; 2] {
    let name = name
        .as_deref()
        .unwrap_or("default")
        .replace(|character: char| !character.is_ascii(), "_");
    // A structured field's integers have 15 digits.
    let [amount, remaining] =
        [limit.amount, *remaining].map(|count| count.min(999_999_999_999_999));
    let span = match limit.algorithm {
        Algorithm::Concurrency => r#"qu="concurrent-requests""#.to_owned(),
        _ => format!("w={}", whole_seconds(limit.window.millis())),
    };
    [
        header("ratelimit-policy", format!(r#""{name}";q={amount};{span}"#)),
        header(
            "ratelimit",
            format!(r#""{name}";r={remaining};t={}"#, whole_seconds(*reset)),
        ),
    ]
}

fn body(refusal: &Refusal) -> Bytes {
    match refusal.verdict {
        Verdict::OverLimit | Verdict::OverShare | Verdict::Blocked => {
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
        Verdict::Unavailable => UNAVAILABLE.into(),
        Verdict::Unauthenticated => r#"{"error":"Authentication required"}"#.into(),
    }
}

pub(super) fn dynamic_metadata(decision: &Decision) -> Option<Struct> {
    let mut metadata = Struct::default();
    let mut set = |name: &str, kind: Kind| {
        metadata
            .fields
            .insert(name.to_owned(), Value { kind: Some(kind) })
    };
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
