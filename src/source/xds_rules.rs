//! From a `RateLimitConfig` resource to the document that a file would give.

use std::sync::Arc;

use envoy_types::pb::envoy::service::discovery::v3::Resource;
use envoy_types::pb::google::protobuf::Any;
use envoy_types::pb::ratelimit::config::ratelimit::v3::{
    RateLimitConfig, RateLimitDescriptor, RateLimitPolicy, RateLimitUnit,
};
use foldhash::HashMap;
use prost::{Message, Name};

use crate::model::{Unit, printable};
use crate::proto::json::from_struct;
use crate::rules::format::{Descriptor, Document, Limit, Replaced};
use crate::rules::{Defaults, RuleFile};
use crate::yaml::{Field, Json, List};

/// Those of one response. Each that came in a wrapper, as one with a TTL does, has its name.
#[derive(Clone, Default)]
pub(super) struct Resources(Vec<(Option<String>, Arc<RuleFile>)>);

impl Resources {
    /// Returns false for a response that only renews TTLs, which may leave out resources that have none.
    pub fn update(&mut self, sent: Vec<Any>, defaults: Defaults) -> bool {
        let read = |resource: &Any| Arc::new(rule_file(resource, defaults));
        let known = std::mem::take(&mut self.0).into_iter();
        let known: HashMap<_, _> = known
            .filter_map(|(name, file)| Some((name?, file)))
            .collect();
        let mut has_news = sent.is_empty();
        for any in sent {
            let wrapper =
                (any.type_url == Resource::type_url()).then(|| Resource::decode(&any.value[..]));
            let (name, resource) = match wrapper {
                Some(Ok(Resource { name, resource, .. })) => (Some(name), resource),
                _ => (None, Some(any)),
            };
            has_news |= resource.is_some();
            let renewed = || known.get(name.as_ref()?).cloned();
            let rule_file = resource.as_ref().map(read).or_else(renewed);
            self.0.extend(rule_file.map(|rule_file| (name, rule_file)));
        }
        has_news
    }

    pub fn rule_files(&self) -> impl Iterator<Item = Arc<RuleFile>> {
        self.0.iter().map(|(_, rule_file)| rule_file.clone())
    }
}

fn rule_file(resource: &Any, defaults: Defaults) -> RuleFile {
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
    RuleFile::from_document(&name, &resource.value, &document, defaults)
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
        requests_per_unit: Some(sent.requests_per_unit.into()).into(),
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
