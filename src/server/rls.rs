//! Envoy's RateLimitService.

use std::borrow::Cow;

use bytes::Bytes;
use envoy_types::pb::google::protobuf::Struct;
use serde_json::{Map, json};

use super::answer::{self, AnswerStyle, Header};
use super::budget::{Claim, OverBudget, SMALL_CALL};
use crate::model::{
    Decision, Descriptor, Entry, Hits, Outcome, Request, Status, Unit, Usage, Window, whole_seconds,
};
use crate::proto::core::HeaderValue;
use crate::proto::descriptor::rate_limit_descriptor::RateLimitOverride;
use crate::proto::descriptor::{RateLimitDescriptor, Unit as WireUnit};
use crate::proto::json::to_struct;
use crate::proto::rls::rate_limit_response::{Code, DescriptorStatus, RateLimit};
use crate::proto::rls::{RateLimitRequest, RateLimitResponse};

pub const SERVICE: &str = "envoy.service.ratelimit.v3.RateLimitService";
pub const PATH: &str = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
pub const REQUEST: &str = "envoy.service.ratelimit.v3.RateLimitRequest";
pub const NO_RULES_YET: &str = "no rate limit configuration loaded";

const UNITS: [(Unit, WireUnit); 7] = [
    (Unit::Second, WireUnit::Second),
    (Unit::Minute, WireUnit::Minute),
    (Unit::Hour, WireUnit::Hour),
    (Unit::Day, WireUnit::Day),
    (Unit::Week, WireUnit::Week),
    (Unit::Month, WireUnit::Month),
    (Unit::Year, WireUnit::Year),
];

/// Fills in the domain and descriptors. Envoy never sends what this refuses, whatever its client does.
pub fn read(message: RateLimitRequest, request: &mut Request) -> Result<(), &'static str> {
    if message.domain.is_empty() {
        return Err("the domain must not be empty");
    }
    if message.descriptors.is_empty() {
        return Err("the list of descriptors must not be empty");
    }
    // Envoy sends 0 for an ordinary request.
    let hits = Some(message.hits_addend.into()).filter(|hits| *hits > 0);
    request.domain = message.domain;
    request.hits_addend = message.hits_addend;
    request.descriptors = message
        .descriptors
        .into_iter()
        .map(|wire| descriptor(wire, hits))
        .collect();
    Ok(())
}

/// Reserves about what deciding the request will take, unless that is little.
pub fn reserve_for(request: &Request, claim: &mut Claim) -> Result<(), OverBudget> {
    const FOR_A_DESCRIPTOR: usize = 768;
    let entries = request
        .descriptors
        .iter()
        .map(|descriptor| descriptor.entries.len());
    let bytes =
        request.descriptors.len() * FOR_A_DESCRIPTOR + entries.sum::<usize>() * size_of::<Entry>();
    if bytes > SMALL_CALL {
        claim.grow(bytes)?;
    }
    Ok(())
}

fn descriptor(wire: RateLimitDescriptor, request_hits: Option<u64>) -> Descriptor {
    let hits = match (wire.hits_addend, request_hits) {
        (own, _) if wire.is_negative_hits => Hits::Refund(own.or(request_hits).unwrap_or(1)),
        (Some(own), _) => Hits::Spend(own),
        (None, Some(hits)) => Hits::Inherited(hits),
        (None, None) => Hits::Unstated,
    };
    Descriptor {
        entries: wire
            .entries
            .into_iter()
            .map(|entry| Entry {
                key: entry.key,
                value: entry.value,
            })
            .collect(),
        hits,
        limit: wire.limit.and_then(own_limit),
    }
}

/// One with no usable window is ignored, and the rules apply.
fn own_limit(wire: RateLimitOverride) -> Option<(u32, Window)> {
    let (unit, _) = UNITS.into_iter().find(|(_, unit)| *unit == wire.unit())?;
    let window = match wire.unit_multiplier {
        None | Some(0 | 1) => unit.into(),
        Some(times) => Window::from_millis(unit.millis().saturating_mul(times.into()))?,
    };
    Some((wire.requests_per_unit, window))
}

/// There is no request if it was too large to decode.
pub fn response(
    request: Option<&Request>,
    decision: &Decision,
    style: &AnswerStyle,
) -> RateLimitResponse {
    let mut dynamic_metadata = answer::dynamic_metadata(decision);
    if let Some(request) = request.filter(|_| style.echoes) {
        dynamic_metadata
            .get_or_insert_default()
            .fields
            .extend(echo(request).fields);
    }
    RateLimitResponse {
        overall_code: code(decision.denial().is_some()),
        statuses: decision
            .statuses
            .iter()
            .map(|each| status(each, style))
            .collect(),
        // No content-type: a filter that is not enforced would append it to the app's own.
        response_headers_to_add: answer::headers(decision, style)
            .into_iter()
            .map(header)
            .collect(),
        raw_body: decision
            .denial()
            .map(|refusal| style.body(refusal))
            .unwrap_or_default(),
        dynamic_metadata,
    }
}

fn header(Header { name, value }: Header) -> HeaderValue {
    let key = match name {
        Cow::Borrowed(name) => name.into(),
        Cow::Owned(name) => name.into(),
    };
    HeaderValue {
        key,
        value,
        raw_value: Bytes::new(),
    }
}

/// In envoyproxy/ratelimit's form, which has only the costs and limits that were sent.
fn echo(request: &Request) -> Struct {
    let text = String::from_utf8_lossy;
    let descriptors = request.descriptors.iter().map(|descriptor| {
        let entries = descriptor.entries.iter();
        let entries = entries.map(|entry| format!("{}={}", text(&entry.key), text(&entry.value)));
        let mut echoed = json!({"entries": entries.collect::<Vec<_>>()});
        if let Hits::Spend(hits) | Hits::Refund(hits) = descriptor.hits {
            echoed["hitsAddend"] = hits.into();
        }
        if let Some((amount, window)) = descriptor.limit {
            let unit = window.to_string().to_uppercase();
            echoed["limit"] = match amount {
                0 => format!("unit:{unit}").into(),
                _ => format!("requests_per_unit:{amount} unit:{unit}").into(),
            };
        }
        echoed
    });
    let mut fields = Map::new();
    fields.insert("domain".into(), text(&request.domain).into());
    fields.insert("descriptors".into(), descriptors.collect());
    if request.hits_addend > 0 {
        fields.insert("hitsAddend".into(), request.hits_addend.into());
    }
    to_struct(&fields)
}

/// Envoy's fields have 32 bits.
fn saturated(count: u64) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

fn code(denied: bool) -> i32 {
    (if denied { Code::OverLimit } else { Code::Ok }).into()
}

fn status(status: &Status, style: &AnswerStyle) -> DescriptorStatus {
    let usage = status.usage.as_ref();
    let unlimited = if status.outcome == Outcome::Unlimited {
        u32::MAX
    } else {
        0
    };
    DescriptorStatus {
        code: code(status.outcome.denies() || style.as_ratelimit && status.is_over),
        current_limit: usage.map(current_limit),
        limit_remaining: usage.map_or(unlimited, |usage| saturated(usage.remaining)),
        // Envoy would round down.
        duration_until_reset: usage.map(|usage| prost_types::Duration {
            seconds: whole_seconds(usage.reset) as i64,
            nanos: 0,
        }),
    }
}

fn current_limit(Usage { limit, name, .. }: &Usage) -> RateLimit {
    let span = limit
        .window
        .in_units()
        .filter(|_| limit.algorithm != crate::model::Algorithm::Concurrency);
    let unit = span.and_then(|(unit, _)| UNITS.into_iter().find(|(ours, _)| *ours == unit));
    RateLimit {
        requests_per_unit: saturated(limit.amount),
        unit: unit.map_or(WireUnit::Unknown, |(_, wire)| wire).into(),
        unit_multiplier: span.map(|(_, times)| times).filter(|times| *times > 1),
        name: name.as_deref().unwrap_or_default().to_owned(),
    }
}
