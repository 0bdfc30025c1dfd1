//! A file of tests, as it is written.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::yaml::{Field, List, OneOrMore, Positive, Span};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "test_file", default)]
pub struct TestFile<'a> {
    #[serde(borrow)]
    pub tests: List<Test<'a>>,
    pub rules: Field<OneOrMore<&'a str>>,
    pub domain: Field<&'a str>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "test", default)]
pub struct Test<'a> {
    #[serde(borrow)]
    pub name: Field<&'a str>,
    pub start: Field<&'a str>,
    pub steps: List<Step<'a>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "step", default)]
pub struct Step<'a> {
    #[serde(borrow)]
    pub call: Field<OneOrMore<&'a str>>,
    pub at: Field<Span>,
    pub cost: Field<u64>,
    pub times: Field<Positive>,
    pub every: Field<Span>,
    pub beside: Field<Beside<'a>>,
    pub end: Field<End>,
    pub expect: Field<Expected>,
    pub allowed: Field<u32>,
    pub left: Field<u64>,
    pub retry_after: Field<Span>,
    pub rule: Field<&'a str>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "beside", default)]
pub struct Beside<'a> {
    #[serde(borrow)]
    pub calls: Field<OneOrMore<&'a str>>,
    pub every: Field<Span>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "end", default)]
pub struct End {
    pub status: Field<u32>,
    pub cost: Field<u64>,
    pub calls: Field<Positive>,
}

#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename = "verdict", rename_all = "snake_case")]
pub enum Expected {
    Allowed,
    Denied,
    OverLimit,
    OverShare,
    Blocked,
    TooLarge,
    Unauthenticated,
    Shadow,
    Unmatched,
}
