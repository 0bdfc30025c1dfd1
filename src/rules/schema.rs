//! Every field of a rule file. The reader and the JSON Schema both work from these tables.

use serde_json::{Map, Value, json};

use super::{Form, Source};
use crate::model::{Algorithm, FailurePolicy, Unit};

pub(super) struct Shape {
    pub name: &'static str,
    pub fields: &'static [Field],
}

pub(super) struct Field {
    pub name: &'static str,
    kind: Kind,
    help: &'static str,
}

enum Kind {
    Text,
    Texts,
    Flag,
    Count,
    Duration,
    Choice(fn() -> Vec<&'static str>),
    One(&'static Shape),
    Many(&'static Shape),
    Attributes,
    Forms,
    Anything,
}

const fn field(name: &'static str, kind: Kind, help: &'static str) -> Field {
    Field { name, kind, help }
}

pub(super) const POLICIES: [(&str, FailurePolicy); 3] = [
    ("local", FailurePolicy::Local),
    ("allow", FailurePolicy::Allow),
    ("deny", FailurePolicy::Deny),
];
pub(super) const ALGORITHMS: [(&str, Algorithm); 5] = [
    ("sliding_window", Algorithm::SlidingWindow),
    ("fixed_window", Algorithm::FixedWindow),
    ("token_bucket", Algorithm::TokenBucket { burst: 0 }),
    ("leaky_bucket", Algorithm::LeakyBucket { max_delay: 0 }),
    ("concurrency", Algorithm::Concurrency),
];
pub(super) const CHARGES: [(&str, bool); 2] = [("admitted", false), ("always", true)];
pub(super) const CONSISTENCIES: [(&str, bool); 2] = [("strict", false), ("eventual", true)];
pub(super) const ANONYMOUS: [(&str, bool); 2] = [("reject", false), ("allow", true)];
pub(super) const ATTRIBUTES: [(&str, Source); 7] = [
    ("remote_address", Source::RemoteAddress),
    ("method", Source::Method),
    ("host", Source::Host),
    ("path", Source::Path),
    ("key_id", Source::KeyId),
    ("account", Source::Account),
    ("plan", Source::Plan),
];
pub(super) const FORMS: [(&str, Form); 4] = [
    ("path", Form::Path),
    ("case", Form::Case),
    ("address", Form::Address),
    ("none", Form::None),
];
pub(super) const REJECTIONS: [(&str, ()); 1] = [("unauthenticated", ())];

pub(super) fn names<T>(choices: &[(&'static str, T)]) -> Vec<&'static str> {
    choices.iter().map(|(name, _)| *name).collect()
}

use Kind::*;

const ON_STORE_FAILURE: Field = field(
    "on_store_failure",
    Choice(|| names(&POLICIES)),
    "What to do while Redis does not answer. Default: local.",
);
const SHADOW_MODE: Field = field("shadow_mode", Flag, "Count and report, but never deny.");
const QUOTA_MODE: Field = field(
    "quota_mode",
    Flag,
    "Deny only when every quota_mode limit of the call is over.",
);
const DETAILED_METRIC: Field = field(
    "detailed_metric",
    Flag,
    "One metric series for each whole descriptor.",
);

#[rustfmt::skip]
pub(super) static DOCUMENT: Shape = Shape { name: "document", fields: &[
    field("domain", Text, "The domain that Envoy's filter sends. Required."),
    field("descriptors", Many(&DESCRIPTOR), "The rules for a descriptor's first entry."),
    ON_STORE_FAILURE,
    field("normalize", Forms, "For each descriptor key, the form in which its values are matched and counted."),
    field("authz", One(&AUTHZ), "For ext_authz: who is calling, and which descriptors to build."),
    field("name", Text, "A note for people."),
]};

#[rustfmt::skip]
pub(super) static DESCRIPTOR: Shape = Shape { name: "descriptor", fields: &[
    field("key", Text, "The entry's key. Required."),
    field("value", Text, "An exact value, or a glob with `*`. With none, each value has its own counter."),
    field("regex", Texts, "A regular expression for the whole value, or a list of them."),
    field("cidr", Texts, "A network that holds the value, or a list of them."),
    field("rate_limit", One(&LIMIT), "The limit for descriptors that end here."),
    field("rate_limits", Many(&LIMIT), "Several limits, all of which must hold."),
    field("reject", Choice(|| names(&REJECTIONS)), "Refuse descriptors that end here, with 401."),
    field("descriptors", Many(&DESCRIPTOR), "The rules for the next entry."),
    field("share_threshold", Flag, "All values that match the glob, regex or cidr share one counter."),
    field("log_value", Flag, "The value is no secret: logs and pages may show it."),
    field("value_to_metric", Flag, "One metric series for each value of this entry."),
    field("metadata", Anything, "Returned in dynamic metadata when the rule passes."),
    field("name", Text, "A note for people."),
    SHADOW_MODE,
    QUOTA_MODE,
    DETAILED_METRIC,
]};

#[rustfmt::skip]
pub(super) static LIMIT: Shape = Shape { name: "limit", fields: &[
    field("requests_per_unit", Count, "How many may pass in each unit or window. 0 denies all."),
    field("unit", Choice(|| names(&Unit::NAMED)), "The window, as one unit of time."),
    field("window", Duration, "The window, as any span, such as 30s."),
    field("algorithm", Choice(|| names(&ALGORITHMS)), "How to count. Default: sliding_window."),
    field("burst", Count, "token_bucket: the most that may pass at once. Default: requests_per_unit."),
    field("max_delay", Duration, "leaky_bucket: how long a call may be held for its turn. Default: 0."),
    field("max_in_flight", Count, "concurrency: how many requests may be under way at once."),
    field("lease", Duration, "concurrency: when a slot that is never released is freed. Default: 60s."),
    field("cost", Count, "What each hit weighs. Default: 1."),
    field("reserve", Count, "The hits to charge a call that states none, until its lease brings the true cost."),
    field("refund_on", Texts, "Statuses or classes, such as 5xx, with which a call's charge is given back."),
    field("reset_on", Texts, "Statuses or classes, such as 2xx, with which the counter starts again."),
    field("charge", Choice(|| names(&CHARGES)), "Whether denied calls count too. Default: admitted."),
    field("penalty", One(&PENALTY), "Block a key that keeps being denied."),
    field("consistency", Choice(|| names(&CONSISTENCIES)), "eventual decides in memory, and syncs later. Default: strict."),
    field("unlimited", Flag, "Always allow, and count nothing."),
    field("name", Text, "Shown in answers and metrics, and used by `replaces`."),
    field("replaces", Many(&REPLACED), "Limits to leave out of any call that this one applies to."),
    ON_STORE_FAILURE,
    SHADOW_MODE,
    QUOTA_MODE,
    DETAILED_METRIC,
]};

#[rustfmt::skip]
pub(super) static PENALTY: Shape = Shape { name: "penalty", fields: &[
    field("after", Count, "How many denials within the limit's window bring a block."),
    field("block", Duration, "How long the block lasts."),
]};

pub(super) static REPLACED: Shape = Shape {
    name: "replaced limit",
    fields: &[field("name", Text, "The limit's name.")],
};

#[rustfmt::skip]
pub(super) static AUTHZ: Shape = Shape { name: "authz block", fields: &[
    field("descriptors", Attributes, "Lists of remote_address, method, host, path, key_id, account, plan, header:NAME, context:NAME."),
    field("api_keys", One(&API_KEYS), "Identity by API key."),
    field("jwt", One(&JWT), "Identity by the claims that Envoy's jwt_authn has verified."),
    field("anonymous", Choice(|| names(&ANONYMOUS)), "What to do with a caller who has no credential. Default: reject."),
    field("trusted_proxies", Texts, "Networks whose X-Forwarded-For is believed."),
]};

#[rustfmt::skip]
pub(super) static API_KEYS: Shape = Shape { name: "api_keys block", fields: &[
    field("keys", Many(&API_KEY), "The valid keys."),
    field("header", Text, "Where the key is, besides `Authorization: Bearer`. Default: x-api-key."),
]};

#[rustfmt::skip]
pub(super) static API_KEY: Shape = Shape { name: "key", fields: &[
    field("sha256", Text, "The key's SHA-256, in hex. Required."),
    field("account", Text, "Whose key it is. Required."),
    field("id", Text, "The key's name, as `key_id`. Default: the start of its hash."),
    field("plan", Text, "The account's plan."),
]};

#[rustfmt::skip]
pub(super) static JWT: Shape = Shape { name: "jwt block", fields: &[
    field("account", Text, "The claim that names the account. Required."),
    field("plan", Text, "The claim that names the plan."),
    field("payload_in_metadata", Text, "As set in jwt_authn. Default: jwt."),
]};

pub(super) static SHAPES: [&Shape; 9] = [
    &DOCUMENT,
    &DESCRIPTOR,
    &LIMIT,
    &PENALTY,
    &REPLACED,
    &AUTHZ,
    &API_KEYS,
    &API_KEY,
    &JWT,
];

/// The JSON Schema of one rule document.
pub fn json_schema() -> Value {
    let definitions: Map<_, _> = SHAPES
        .iter()
        .map(|shape| (shape.id(), shape.json_schema()))
        .collect();
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Weir rules",
        "allOf": [DOCUMENT.reference(), {"required": ["domain"]}],
        "definitions": definitions,
    })
}

impl Shape {
    pub(super) fn has(&self, name: &str) -> bool {
        self.fields.iter().any(|field| field.name == name)
    }

    fn id(&self) -> String {
        self.name.replace(' ', "_")
    }

    fn reference(&self) -> Value {
        json!({"$ref": format!("#/definitions/{}", self.id())})
    }

    fn json_schema(&self) -> Value {
        let properties: Map<_, _> = self
            .fields
            .iter()
            .map(|field| (field.name.into(), field.json_schema()))
            .collect();
        json!({"type": "object", "properties": properties, "patternProperties": {"^x-": {}}, "additionalProperties": false})
    }
}

impl Field {
    fn json_schema(&self) -> Value {
        let text = json!({"type": ["string", "number", "boolean"]});
        let value = match self.kind {
            Text => text,
            Texts => json!({"anyOf": [text, {"type": "array", "items": text}]}),
            Flag => json!({"type": "boolean"}),
            Count => json!({"type": "integer", "minimum": 0, "maximum": u32::MAX}),
            Duration => {
                json!({"anyOf": [{"type": "string", "pattern": "^[0-9]"}, {"const": 0}], "examples": ["30s"]})
            }
            Choice(names) => one_of(&names()),
            Forms => json!({"type": "object", "additionalProperties": one_of(&names(&FORMS))}),
            One(shape) => shape.reference(),
            Many(shape) => json!({"type": "array", "items": shape.reference()}),
            Attributes => {
                json!({"type": "array", "items": {"type": "array", "items": {"type": ["string", "object"]}}})
            }
            Anything => json!({"type": "object"}),
        };
        json!({"description": self.help, "anyOf": [value, {"type": "null"}]})
    }
}

fn one_of(names: &[&str]) -> Value {
    json!({"anyOf": [{"enum": names}, {"pattern": any_case(names), "type": "string"}]})
}

/// JSON Schema has no flag to ignore case.
fn any_case(names: &[&str]) -> String {
    let either = |letter: char| format!("[{letter}{}]", letter.to_ascii_uppercase());
    let names: Vec<String> = names
        .iter()
        .map(|name| name.chars().map(either).collect())
        .collect();
    format!("^({})[sS]?$", names.join("|"))
}
