//! Reads a node into derived structs, leniently, and words what is wrong in the file's own terms.

use std::cell::LazyCell;
use std::fmt;

use schemars::{JsonSchema, Schema};
use serde::de::value::{BorrowedStrDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeSeed, IntoDeserializer, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};

use super::field::Presence;
use super::spelling::{choose, nearest, oddity};
use super::{Field, Node, Report, scalars};
use crate::finding::Id;
use crate::model::Algorithm;

impl Report {
    pub fn read<'a, T: Deserialize<'a> + JsonSchema>(&self, document: Node<'a>) -> Option<T> {
        let context = Context {
            report: self,
            schema: LazyCell::new(|| schemars::schema_for!(T)),
        };
        let reader = Reader::item(&context, "document", document);
        Field::deserialize(reader).ok()?.value
    }
}

#[derive(Debug, thiserror::Error)]
enum Error {
    /// It follows the field's name.
    #[error("{0}")]
    Predicate(String),
    #[error("{0}")]
    Sentence(String),
}

impl de::Error for Error {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::Predicate(message.to_string())
    }
}

struct Context<'r> {
    report: &'r Report,
    /// Says where a misplaced field belongs.
    schema: LazyCell<Schema>,
}

#[derive(Clone, Copy)]
struct Reader<'a, 'c> {
    context: &'c Context<'c>,
    name: &'a str,
    line: u32,
    presence: Presence,
    node: Node<'a>,
    /// Where a list is expected, one value will do.
    takes_one: bool,
}

impl<'a, 'c> Reader<'a, 'c> {
    fn item(context: &'c Context<'c>, name: &'a str, node: Node<'a>) -> Self {
        Self {
            context,
            name,
            line: node.line(),
            presence: Presence::Given,
            node,
            takes_one: false,
        }
    }

    fn field(self, name: &'a str, key: Node<'a>, node: Node<'a>) -> Self {
        let presence = match node.text() {
            None if node.is_null() => Presence::Null,
            Some("") => Presence::Empty,
            // Protobuf's name for a unit that is not set.
            Some(unit) if name == "unit" && unit.eq_ignore_ascii_case("unknown") => Presence::Empty,
            _ => Presence::Given,
        };
        Self {
            line: key.line(),
            presence,
            ..Self::item(self.context, name, node)
        }
    }

    fn text(self) -> Result<&'a str, Error> {
        let hint = "must be one value: put it in quotes if it starts with `[` or `{`";
        self.node.text().ok_or_else(|| de::Error::custom(hint))
    }

    fn refuse_repeat(self, key: Node) {
        let name = key.text().unwrap_or_default();
        let message = format!("{name:?} is set twice: is a `-` or a `---` missing?");
        self.context.report.refuse(key.line(), message);
    }

    fn unknown_field(self, name: &str, holder: &str, names: &[&'static str]) -> String {
        if name == "key" && names.contains(&"sha256") {
            return "a key is listed by its `sha256`, never itself: `weir keygen` makes both"
                .into();
        }
        let root = self.context.schema.as_value();
        let others = root["$defs"].as_object().into_iter().flatten();
        let mut homes = [(root["title"].as_str().unwrap_or_default(), root)]
            .into_iter()
            .chain(others.map(|(title, schema)| (title.as_str(), schema)));
        if let Some((home, _)) = homes.find(|(_, schema)| schema["properties"].get(name).is_some())
        {
            let home = home.replace('_', " ");
            return format!(
                "`{name}` belongs in the {home}, not in the {holder}: check its indentation"
            );
        }
        let hint = match nearest(name, names.iter().copied()) {
            _ if name.contains('\u{A0}') => {
                "it has a no-break space, which YAML does not take for a space".into()
            }
            _ if name.contains('=') => "put a value that has a comma in quotes".into(),
            Some(meant) => format!("did you mean `{meant}`?"),
            None => format!("the {holder} has {}", names.join(", ")),
        };
        format!("unknown field {name:?}: {hint}")
    }
}

impl<'a> Deserializer<'a> for Reader<'a, '_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.node.is_list() {
            return self.deserialize_seq(visitor);
        }
        if self.node.is_map() {
            return self.deserialize_map(visitor);
        }
        self.deserialize_str(visitor)
    }

    fn deserialize_str<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        let text = self.text()?;
        if let Some(oddity) = oddity(text) {
            let note = format!("`{}` {oddity}", self.name);
            self.context.report.note(Id::OddText, self.line, note);
        }
        visitor.visit_borrowed_str(text)
    }

    fn deserialize_bool<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        let text = self.text()?;
        let wrong = || Error::Predicate(format!("must be true or false, not {text:?}"));
        visitor.visit_bool(self.node.flag().ok_or_else(wrong)?)
    }

    fn deserialize_u32<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_u64(scalars::count(self.text()?, u32::MAX.into()).map_err(Error::Predicate)?)
    }

    fn deserialize_u64<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        let most = Algorithm::FixedWindow.max_amount();
        visitor.visit_u64(scalars::count(self.text()?, most).map_err(Error::Predicate)?)
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        what: &'static str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let name = choose(what, self.text()?, names).map_err(Error::Sentence)?;
        visitor.visit_enum(BorrowedStrDeserializer::new(name))
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        if name == "Json" {
            let read = visitor.visit_newtype_struct(self.node.to_json());
            return read.map_err(|_| de::Error::custom("must be a map"));
        }
        let takes_one = name == "OneOrMore";
        visitor.visit_newtype_struct(Self { takes_one, ..self })
    }

    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        let one = (!self.node.is_list()).then_some(self.node);
        if one.is_some() && !self.takes_one {
            return Err(de::Error::custom(
                "must be a list: start each item with `- `",
            ));
        }
        let items = one.into_iter().chain(self.node.items());
        visitor.visit_seq(SeqDeserializer::new(
            items.map(|node| Self::item(self.context, self.name, node)),
        ))
    }

    fn deserialize_map<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        if !self.node.is_map() {
            return Err(de::Error::custom("must be a map"));
        }
        let mut names = foldhash::HashSet::default();
        let fields = self.node.fields().map(|(key, node)| {
            if !names.insert(key.text()) {
                self.refuse_repeat(key);
            }
            let [key, node] = [key, node].map(|node| Self::item(self.context, self.name, node));
            (
                key,
                Self {
                    line: key.line,
                    ..node
                },
            )
        });
        visitor.visit_map(MapDeserializer::new(fields))
    }

    /// Every field is visited, so that an absent one has its map's line.
    fn deserialize_struct<V: Visitor<'a>>(
        self,
        holder: &'static str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        if holder == "Field" {
            return visitor.visit_seq(FieldParts {
                reader: self,
                visited: 0,
            });
        }
        let in_words = || holder.replace('_', " ");
        if !self.node.is_map() {
            let message = format!("this {} needs fields, as in `{}: …`", in_words(), names[0]);
            return Err(Error::Sentence(message));
        }
        let absent = Self {
            presence: Presence::Absent,
            ..Self::item(self.context, "", self.node)
        };
        let mut fields = vec![absent; names.len()];
        for (key, node) in self.node.fields() {
            let name = key.text().unwrap_or_default();
            match names.iter().position(|known| *known == name) {
                Some(index) if fields[index].presence != Presence::Absent => {
                    self.refuse_repeat(key)
                }
                Some(index) => fields[index] = self.field(name, key, node),
                // A place to define anchors.
                None if name.starts_with("x-") => {}
                None => {
                    let message = self.unknown_field(name, &in_words(), names);
                    self.context.report.refuse(key.line(), message);
                }
            }
        }
        visitor.visit_seq(SeqDeserializer::new(fields.into_iter()))
    }

    forward_to_deserialize_any! {
        <V: Visitor<'a>>
        i8 i16 i32 i64 u8 u16 f32 f64 char string bytes byte_buf unit unit_struct tuple tuple_struct identifier
    }
}

impl<'a> IntoDeserializer<'a, Error> for Reader<'a, '_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// The line, the presence and, unless it is wrong, the value.
struct FieldParts<'a, 'c> {
    reader: Reader<'a, 'c>,
    visited: u8,
}

impl<'a> SeqAccess<'a> for FieldParts<'a, '_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let Reader {
            line,
            presence,
            name,
            context,
            ..
        } = self.reader;
        self.visited += 1;
        match self.visited {
            1 => seed.deserialize(line.into_deserializer()).map(Some),
            2 => seed
                .deserialize((presence as u32).into_deserializer())
                .map(Some),
            _ if presence != Presence::Given => Ok(None),
            _ => Ok(match seed.deserialize(self.reader) {
                Ok(value) => Some(value),
                Err(Error::Sentence(message)) => context.report.none(line, message),
                Err(Error::Predicate(message)) => {
                    context.report.none(line, format!("`{name}` {message}"))
                }
            }),
        }
    }
}
