//! From a `RateLimitConfig` resource to the document that a file would give.

use envoy_types::pb::google::protobuf::Any;
use envoy_types::pb::ratelimit::config::ratelimit::v3::{
    RateLimitConfig, RateLimitDescriptor, RateLimitPolicy, RateLimitUnit,
};
use prost::{Message, Name};

use crate::model::{Algorithm, Unit};
use crate::proto::json::from_struct;
use crate::rules::format::{Descriptor, Document, Limit, Replaced};
use crate::rules::{RuleFile, printable};
use crate::yaml::{Field, Json, List};

pub(super) fn rule_file(resource: &Any, default_algorithm: Algorithm) -> RuleFile {
    if resource.type_url != RateLimitConfig::type_url() {
        let (kind, wanted) = (&resource.type_url, RateLimitConfig::full_name());
        return RuleFile::unreadable(
            "xds",
            format!("a resource is a {kind:?} and not a {wanted}"),
        );
    }
    let config = match RateLimitConfig::decode(&resource.value[..]) {
        Ok(config) => config,
        Err(error) => return RuleFile::unreadable("xds", error.to_string()),
    };
    let document = Document {
        domain: text(&config.domain),
        descriptors: list(&config.descriptors, descriptor),
        ..Document::default()
    };
    let name = format!("xds:{}", printable(config.name.as_bytes()));
    RuleFile::from_document(&name, &resource.value, &document, default_algorithm)
}

fn descriptor(sent: &RateLimitDescriptor) -> Descriptor<'_> {
    let metadata = sent.metadata.as_ref();
    Descriptor {
        key: text(&sent.key),
        value: text(&sent.value),
        rate_limit: sent.rate_limit.as_ref().map(limit).map(Box::new).into(),
        descriptors: list(&sent.descriptors, descriptor),
        shadow_mode: Some(sent.shadow_mode).into(),
        quota_mode: Some(sent.quota_mode).into(),
        detailed_metric: Some(sent.detailed_metric).into(),
        metadata: metadata
            .map(|fields| Json(from_struct(fields)).into())
            .into(),
        ..Descriptor::default()
    }
}

fn limit(sent: &RateLimitPolicy) -> Limit<'_> {
    let unit = match sent.unit() {
        RateLimitUnit::Unknown => None,
        RateLimitUnit::Second => Some(Unit::Second),
        RateLimitUnit::Minute => Some(Unit::Minute),
        RateLimitUnit::Hour => Some(Unit::Hour),
        RateLimitUnit::Day => Some(Unit::Day),
        RateLimitUnit::Week => Some(Unit::Week),
        RateLimitUnit::Month => Some(Unit::Month),
        RateLimitUnit::Year => Some(Unit::Year),
    };
    Limit {
        requests_per_unit: Some(sent.requests_per_unit).into(),
        unit: unit.into(),
        unlimited: Some(sent.unlimited).into(),
        name: text(&sent.name),
        replaces: list(&sent.replaces, |replaced| Replaced {
            name: text(&replaced.name),
        }),
        ..Limit::default()
    }
}

/// Protobuf cannot tell an empty text from none.
fn text(text: &str) -> Field<&str> {
    (!text.is_empty()).then_some(text).into()
}

fn list<'a, S, T>(sent: &'a [S], read: impl Fn(&'a S) -> T) -> List<T> {
    Some(sent.iter().map(|item| Some(read(item)).into()).collect()).into()
}
