//! The filter's config and a route's. Envoy passes a `Struct` as JSON, and a `StringValue` as it is.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use envoy_types::pb::google::protobuf::Struct;
use envoy_types::pb::google::protobuf::value::Kind;
use prost::Message;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use weir::embedded::{Settings, Weir};

use crate::envoy;

const OWN_FIELDS: &[&str] = &[
    "domain",
    "context",
    "cost",
    "account_header",
    "plan_header",
    "settle_header",
    "settle_metadata",
];

pub struct FilterConfig {
    /// There is none while Envoy only validates.
    pub weir: Option<Arc<Weir>>,
    /// For what a route leaves out.
    pub route: RouteConfig,
    /// In lower case, as are all of these names.
    pub account_header: Option<String>,
    pub plan_header: Option<String>,
    pub settle_header: Option<String>,
    pub settle_metadata: Option<MetadataKey>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MetadataKey {
    pub namespace: String,
    pub key: String,
}

pub struct RouteConfig {
    /// With the domain, as ext_authz has it.
    pub context: BTreeMap<String, String>,
    pub cost: Option<u64>,
}

impl FilterConfig {
    pub fn new(text: &[u8]) -> Result<Self> {
        let mut fields = Fields::parse(text)?;
        let mut config = Self {
            weir: None,
            route: RouteConfig::take_from(&mut fields)?,
            account_header: fields.take_header_name("account_header")?,
            plan_header: fields.take_header_name("plan_header")?,
            settle_header: fields.take_header_name("settle_header")?,
            settle_metadata: fields.take("settle_metadata")?,
        };
        ensure!(
            config.plan_header.is_none() || config.account_header.is_some(),
            "`plan_header` needs `account_header`"
        );
        let settings = Settings {
            fields: fields.0,
            other_names: OWN_FIELDS,
            host_threads: envoy::worker_count(),
        };
        if envoy::is_validating() {
            Weir::validate(&settings)?;
        } else {
            config.weir = Some(Weir::start(settings)?);
        }
        Ok(config)
    }
}

impl RouteConfig {
    pub fn new(text: &[u8]) -> Result<Self> {
        let mut fields = Fields::parse(text)?;
        let config = Self::take_from(&mut fields)?;
        if let Some(name) = fields.0.keys().next() {
            bail!("a route's config has `domain`, `context` and `cost`, and no `{name}`");
        }
        Ok(config)
    }

    fn take_from(fields: &mut Fields) -> Result<Self> {
        let mut entries: Map<_, _> = fields.take("context")?.unwrap_or_default();
        entries.extend(fields.0.remove_entry("domain"));
        let mut context = BTreeMap::new();
        for (name, value) in entries {
            let text = match value {
                Value::String(text) => text,
                Value::Number(_) | Value::Bool(_) => value.to_string(),
                _ => bail!("`{name}` needs a text"),
            };
            context.insert(name, text);
        }
        let cost = fields.take("cost")?;
        Ok(Self { context, cost })
    }
}

/// Those that are yet to be read.
struct Fields(Map<String, Value>);

impl Fields {
    fn parse(text: &[u8]) -> Result<Self> {
        // Envoy 1.38 passes a route's Struct as protobuf.
        let as_protobuf = || Struct::decode(text).ok().map(json_object);
        // The error could quote a password.
        let fields: Option<Map<_, _>> = serde_yaml::from_slice(text)
            .ok()
            .or_else(|| as_protobuf().map(Some))
            .context(
                "the config must be a Struct, or a StringValue that holds a map in YAML or JSON",
            )?;
        let fields = fields.into_iter().flatten();
        Ok(Self(
            fields
                .map(|(name, value)| (name.replace('-', "_"), value))
                .collect(),
        ))
    }

    fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.0.remove(name).map(serde_json::from_value);
        value.transpose().with_context(|| format!("`{name}`"))
    }

    fn take_header_name(&mut self, name: &str) -> Result<Option<String>> {
        let header: Option<String> = self.take(name)?;
        Ok(header.map(|header| header.trim().to_ascii_lowercase()))
    }
}

fn json_object(fields: Struct) -> Map<String, Value> {
    let json = |kind| match kind {
        Some(Kind::StringValue(text)) => text.into(),
        Some(Kind::NumberValue(number)) if number.fract() == 0.0 => (number as i64).into(),
        Some(Kind::NumberValue(number)) => number.into(),
        Some(Kind::BoolValue(flag)) => flag.into(),
        Some(Kind::StructValue(fields)) => json_object(fields).into(),
        // No field of a route's takes either.
        Some(Kind::ListValue(_) | Kind::NullValue(_)) | None => Value::Null,
    };
    let fields = fields.fields.into_iter();
    fields
        .map(|(name, value)| (name, json(value.kind)))
        .collect()
}
