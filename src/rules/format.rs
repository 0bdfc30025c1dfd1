//! A rule file as it is written. The doc comments are what editors show, through the JSON Schema.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::de::{Error, IgnoredAny};
use serde::{Deserialize, Deserializer};

use super::Form;
use crate::model::{FailurePolicy, Unit};
use crate::yaml::{Field, Json, List, OneOrMore, Positive, Span};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "document", default)]
pub struct Document<'a> {
    /// The domain that Envoy's filter sends. Required.
    #[serde(borrow)]
    pub domain: Field<&'a str>,
    /// The rules for a descriptor's first entry.
    pub descriptors: List<Descriptor<'a>>,
    /// What to do while Redis does not answer. Default: local.
    pub on_store_failure: Field<FailurePolicy>,
    /// For each descriptor key, the form in which its values are matched and counted.
    pub normalize: Field<Forms<'a>>,
    /// By name, capacities that the counters of several rules share fairly.
    pub pools: Field<Pools<'a>>,
    /// Changes to named limits, and blocks, for the descriptors that have certain entries.
    pub overrides: List<Override<'a>>,
    /// For ext_authz: who is calling, and which descriptors to build.
    pub authz: Field<Authz<'a>>,
    /// A note for people.
    #[serde(rename = "name")]
    #[schemars(with = "Option<String>")]
    pub _name: IgnoredAny,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "descriptor", default)]
pub struct Descriptor<'a> {
    /// The entry's key. Required.
    #[serde(borrow)]
    pub key: Field<&'a str>,
    /// An exact value, or a glob with `*`. With none, each value has its own counter.
    pub value: Field<&'a str>,
    /// A regular expression for the whole value, or a list of them.
    pub regex: Field<OneOrMore<&'a str>>,
    /// A network that holds the value, or a list of them.
    pub cidr: Field<OneOrMore<&'a str>>,
    /// The limit for descriptors that end here.
    pub rate_limit: Field<Box<Limit<'a>>>,
    /// Several limits, all of which must hold.
    pub rate_limits: List<Limit<'a>>,
    /// Refuse descriptors that end here, with 401.
    pub reject: Field<Rejection>,
    /// The rules for the next entry.
    pub descriptors: List<Descriptor<'a>>,
    /// All values that match the glob, regex or cidr share one counter.
    pub share_threshold: Field<bool>,
    /// The value is no secret: logs and pages may show it.
    pub log_value: Field<bool>,
    /// One metric series for each value of this entry.
    pub value_to_metric: Field<bool>,
    /// Returned in dynamic metadata when the rule passes.
    pub metadata: Field<Box<Json>>,
    /// A note for people.
    #[serde(rename = "name")]
    #[schemars(with = "Option<String>")]
    pub _name: IgnoredAny,
    /// Count and report, but never deny.
    pub shadow_mode: Field<bool>,
    /// Deny only when every quota_mode limit of the call is over.
    pub quota_mode: Field<bool>,
    /// One metric series for each whole descriptor.
    pub detailed_metric: Field<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "limit", default)]
pub struct Limit<'a> {
    /// How many may pass in each unit or window. 0 denies all.
    pub requests_per_unit: Field<u64>,
    /// The window, as one unit of time.
    pub unit: Field<Unit>,
    /// The window, as any span, such as 30s.
    pub window: Field<Span>,
    /// How to count. Default: sliding_window.
    pub algorithm: Field<AlgorithmName>,
    /// In place of an amount: each counter of this rule is a member of that pool.
    pub pool: Field<&'a str>,
    /// pool: each member's share, beside a member of weight 1. Default: 1.
    pub weight: Field<Positive>,
    /// fixed_window: the zone whose midnight starts a period, such as Europe/Berlin. Default: UTC.
    pub time_zone: Field<&'a str>,
    /// fixed_window: the day of the month, or of the week from Monday, that starts a period. Default: 1.
    pub reset_day: Field<Positive>,
    /// Count by the entries with these keys alone, together with other rules' limits of this name.
    pub count_by: Field<OneOrMore<&'a str>>,
    /// token_bucket: the most that may pass at once. Default: requests_per_unit.
    pub burst: Field<Positive>,
    /// leaky_bucket: how long a call may be held for its turn. Default: 0.
    pub max_delay: Field<Span>,
    /// concurrency: how many requests may be under way at once.
    pub max_in_flight: Field<u32>,
    /// concurrency: when a slot that is never released is freed. Default: 60s.
    pub lease: Field<Span>,
    /// What each hit weighs. Default: 1.
    pub cost: Field<Positive>,
    /// The hits to charge a call that states none, until its lease brings the true cost.
    pub reserve: Field<Positive>,
    /// Statuses or classes, such as 5xx, with which a call's charge is given back.
    #[serde(borrow)]
    pub refund_on: Field<OneOrMore<&'a str>>,
    /// Statuses or classes, such as 2xx, with which the counter starts again.
    pub reset_on: Field<OneOrMore<&'a str>>,
    /// Whether denied calls count too. Default: admitted.
    pub charge: Field<Charge>,
    /// Block a key that keeps being denied.
    pub penalty: Field<Box<Penalty>>,
    /// eventual decides in memory, and syncs later. Default: strict.
    pub consistency: Field<Consistency>,
    /// Always allow, and count nothing.
    pub unlimited: Field<bool>,
    /// Shown in answers and metrics, and used by `replaces`.
    pub name: Field<&'a str>,
    /// Limits to leave out of any call that this one applies to.
    pub replaces: List<Replaced<'a>>,
    /// What to do while Redis does not answer. Default: the domain's.
    pub on_store_failure: Field<FailurePolicy>,
    /// Count and report, but never deny.
    pub shadow_mode: Field<bool>,
    /// Deny only when every quota_mode limit of the call is over.
    pub quota_mode: Field<bool>,
    /// One metric series for each whole descriptor.
    pub detailed_metric: Field<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "pool", default)]
pub struct Pool {
    /// How many may pass in each unit or window, for all members together.
    pub requests_per_unit: Field<u64>,
    /// The window, as one unit of time.
    pub unit: Field<Unit>,
    /// The window, as any span, such as 30s.
    pub window: Field<Span>,
    /// sliding_window, which is the default, or concurrency.
    pub algorithm: Field<AlgorithmName>,
    /// concurrency: how many requests may be under way at once, for all members together.
    pub max_in_flight: Field<u32>,
    /// concurrency: when a slot that is never released is freed. Default: 60s.
    pub lease: Field<Span>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "override", default)]
pub struct Override<'a> {
    /// The entries that a descriptor must have, as key=value,key=value. Required.
    #[serde(borrow, rename = "match")]
    pub entries: Field<OneOrMore<&'a str>>,
    /// The name of the limit to change.
    pub limit: Field<&'a str>,
    /// In place of `limit`: deny every call that has such a descriptor.
    pub block: Field<bool>,
    /// The new amount.
    pub requests_per_unit: Field<u64>,
    /// concurrency: the new number of slots.
    pub max_in_flight: Field<u64>,
    /// pool: the new weight.
    pub weight: Field<Positive>,
    /// token_bucket: the new burst.
    pub burst: Field<Positive>,
    /// fixed_window: the zone whose midnight starts a period.
    pub time_zone: Field<&'a str>,
    /// fixed_window: the day that starts a period.
    pub reset_day: Field<Positive>,
    /// When it ends, such as 2027-02-01T00:00:00Z. Default: never.
    pub until: Field<&'a str>,
    /// For the audit log and `weir overrides`.
    pub reason: Field<&'a str>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "penalty", default)]
pub struct Penalty {
    /// How many denials within the limit's window bring a block.
    pub after: Field<Positive>,
    /// How long the block lasts.
    pub block: Field<Span>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "replaced_limit", default)]
pub struct Replaced<'a> {
    /// The limit's name.
    #[serde(borrow)]
    pub name: Field<&'a str>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "authz_block", default)]
pub struct Authz<'a> {
    /// Lists of remote_address, method, host, path, key_id, account, plan, header:NAME, context:NAME.
    #[serde(borrow)]
    pub descriptors: Field<Templates<'a>>,
    /// Identity by API key.
    pub api_keys: Field<ApiKeys<'a>>,
    /// Identity by the claims that Envoy's jwt_authn has verified.
    pub jwt: Field<Jwt<'a>>,
    /// What to do with a caller who has no credential. Default: reject.
    pub anonymous: Field<Anonymous>,
    /// Networks whose X-Forwarded-For is believed.
    pub trusted_proxies: Field<OneOrMore<&'a str>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "api_keys_block", default)]
pub struct ApiKeys<'a> {
    /// The valid keys.
    #[serde(borrow)]
    pub keys: List<ApiKey<'a>>,
    /// Where the key is, besides `Authorization: Bearer`. Default: x-api-key.
    pub header: Field<&'a str>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "key", default)]
pub struct ApiKey<'a> {
    /// The key's SHA-256, in hex. Required.
    #[serde(borrow)]
    pub sha256: Field<&'a str>,
    /// Whose key it is. Required.
    pub account: Field<&'a str>,
    /// The key's name, as `key_id`. Default: the start of its hash.
    pub id: Field<&'a str>,
    /// The account's plan.
    pub plan: Field<&'a str>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "jwt_block", default)]
pub struct Jwt<'a> {
    /// The claim that names the account. Required.
    #[serde(borrow)]
    pub account: Field<&'a str>,
    /// The claim that names the plan.
    pub plan: Field<&'a str>,
    /// As set in jwt_authn. Default: jwt.
    pub payload_in_metadata: Field<&'a str>,
}

#[derive(JsonSchema)]
#[schemars(inline)]
pub struct Forms<'a>(pub BTreeMap<&'a str, Field<Form>>);

#[derive(JsonSchema)]
#[schemars(inline)]
pub struct Pools<'a>(pub BTreeMap<&'a str, Field<Pool>>);

#[derive(JsonSchema)]
#[schemars(inline)]
pub struct Templates<'a>(pub Vec<Vec<Field<Attribute<'a>>>>);

// `header:name` and `header: name` are one space apart, and YAML reads the second as a map.
#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "must have entries such as `path` or `header:NAME`"
)]
#[schemars(inline)]
pub enum Attribute<'a> {
    Text(&'a str),
    Map(#[serde(borrow)] BTreeMap<&'a str, &'a str>),
}

#[derive(Clone, Copy, Deserialize, JsonSchema, PartialEq)]
#[serde(rename = "algorithm", rename_all = "snake_case")]
pub enum AlgorithmName {
    SlidingWindow,
    FixedWindow,
    TokenBucket,
    LeakyBucket,
    Concurrency,
}

#[derive(Deserialize, JsonSchema, PartialEq)]
#[serde(rename = "charge", rename_all = "snake_case")]
pub enum Charge {
    Admitted,
    Always,
}

#[derive(Deserialize, JsonSchema, PartialEq)]
#[serde(rename = "consistency", rename_all = "snake_case")]
pub enum Consistency {
    Strict,
    Eventual,
}

#[derive(Deserialize, JsonSchema, PartialEq)]
#[serde(rename = "anonymous", rename_all = "snake_case")]
pub enum Anonymous {
    Reject,
    Allow,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename = "reject", rename_all = "snake_case")]
pub enum Rejection {
    Unauthenticated,
}

impl<'de: 'a, 'a> Deserialize<'de> for Forms<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let hint = "must give each key its form, as in `{path: path, user: case}`";
        let forms = Deserialize::deserialize(deserializer);
        forms.map(Self).map_err(|_| Error::custom(hint))
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Templates<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Vec::<Vec<_>>::deserialize(deserializer) {
            Ok(lists) if !lists.iter().any(Vec::is_empty) => Ok(Self(lists)),
            _ => Err(Error::custom(
                "must be a list of lists, such as [[remote_address], [plan, account]]",
            )),
        }
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Pools<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let hint = "must give each name its capacity, as in `{backend: {unit: second, requests_per_unit: 1000}}`";
        let pools = Deserialize::deserialize(deserializer);
        pools.map(Self).map_err(|_| Error::custom(hint))
    }
}
