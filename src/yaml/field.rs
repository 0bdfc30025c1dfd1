//! The parts of a struct that is read from a file. Each keeps its line, and a bad one is reported
//! and read as having no value, so that one pass finds every problem.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;

/// The reader knows this struct and the next two by their names.
#[derive(Clone, Copy, Deserialize)]
pub struct Field<T> {
    /// Where it is absent, that of its map.
    pub line: u32,
    presence: Presence,
    #[serde(default = "Option::default")]
    pub value: Option<T>,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(inline, bound = "T: JsonSchema")]
pub struct OneOrMore<T>(#[schemars(schema_with = "one_or_more::<T>")] pub Vec<Field<T>>);

/// Any map, with its numbers and flags as such.
#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct Json(pub serde_json::Map<String, serde_json::Value>);

pub type List<T> = Field<Vec<Field<T>>>;

#[derive(Clone, Copy, Deserialize, PartialEq)]
pub(super) enum Presence {
    Absent,
    Null,
    /// As generated files write a field that is not set.
    Empty,
    Given,
}

impl<T> Field<T> {
    /// It has a value, or else a problem has been reported.
    pub fn is_given(&self) -> bool {
        self.presence == Presence::Given
    }

    pub fn is_absent(&self) -> bool {
        self.presence == Presence::Absent
    }

    /// It is written, with nothing after it.
    pub fn is_null(&self) -> bool {
        self.presence == Presence::Null
    }

    /// It is written, with nothing or an empty text after it.
    pub fn is_blank(&self) -> bool {
        matches!(self.presence, Presence::Null | Presence::Empty)
    }

    /// Its line, if it is given.
    pub fn given_at(&self) -> Option<u32> {
        self.is_given().then_some(self.line)
    }
}

impl Field<bool> {
    pub fn is_true(&self) -> bool {
        self.value == Some(true)
    }
}

impl<T> List<T> {
    /// Those that could be read, each with its line.
    pub fn items(&self) -> impl Iterator<Item = (u32, &T)> {
        let items = self.value.iter().flatten();
        items.filter_map(|item| Some((item.line, item.value.as_ref()?)))
    }
}

impl<T> Default for Field<T> {
    fn default() -> Self {
        None.into()
    }
}

/// For a source that has no lines.
impl<T> From<Option<T>> for Field<T> {
    fn from(value: Option<T>) -> Self {
        let presence = match value {
            Some(_) => Presence::Given,
            None => Presence::Absent,
        };
        Self {
            line: 0,
            presence,
            value,
        }
    }
}

impl<T: JsonSchema> JsonSchema for Field<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        format!("Field_{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        Option::<T>::json_schema(generator)
    }
}

fn one_or_more<T: JsonSchema>(generator: &mut SchemaGenerator) -> Schema {
    let one = generator.subschema_for::<T>();
    json_schema!({"anyOf": [one, {"type": "array", "items": one}]})
}
