//! A value of an Envoy config, in any spelling that Envoy's parser takes.

use std::time::Duration;

use crate::problem::Location;
use crate::yaml::Node;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Message<'a>(pub Node<'a>);

impl<'a> Message<'a> {
    pub fn location(self) -> Location {
        self.0.location()
    }

    /// By its name in snake case. The file may have it in camel case.
    pub fn get(self, name: &str) -> Option<Self> {
        let (_, value) = self
            .fields()
            .rfind(|(written, _)| is_spelling(written, name))?;
        (!value.0.is_null()).then_some(value)
    }

    pub fn has(self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn path(self, names: &[&str]) -> Option<Self> {
        names
            .iter()
            .try_fold(self, |message, name| message.get(name))
    }

    pub fn fields(self) -> impl DoubleEndedIterator<Item = (&'a str, Self)> {
        let fields = self.0.fields();
        fields.map(|(name, value)| (name.text().unwrap_or_default(), Self(value)))
    }

    /// One item may stand for its list.
    pub fn items(self) -> impl Iterator<Item = Self> {
        let one = (!self.0.is_list()).then_some(self.0);
        one.into_iter().chain(self.0.items()).map(Self)
    }

    pub fn list(self, name: &str) -> impl Iterator<Item = Self> + use<'a> {
        self.get(name).into_iter().flat_map(Self::items)
    }

    pub fn children(self) -> impl Iterator<Item = Self> {
        self.0
            .items()
            .map(Self)
            .chain(self.fields().map(|(_, value)| value))
    }

    /// Every value of a field of this name, at any depth.
    pub fn find(self, name: &str) -> Vec<Self> {
        let deeper = self.children().flat_map(|child| child.find(name));
        self.get(name).into_iter().chain(deeper).collect()
    }

    pub fn as_text(self) -> Option<&'a str> {
        self.0.text()
    }

    pub fn text(self, name: &str) -> Option<&'a str> {
        self.get(name)?.as_text().filter(|text| !text.is_empty())
    }

    /// A wrapper may be written as the message that it is.
    fn scalar(self, name: &str) -> Option<Node<'a>> {
        let value = self.get(name)?;
        Some(value.get("value").unwrap_or(value).0)
    }

    pub fn flag(self, name: &str) -> Option<bool> {
        self.scalar(name)?.flag()
    }

    pub fn is_set(self, name: &str) -> bool {
        self.flag(name) == Some(true)
    }

    pub fn number(self, name: &str) -> Option<f64> {
        self.scalar(name)?.text()?.trim().parse().ok()
    }

    /// An enum's value, given its names in the order of their numbers.
    pub fn choice(self, name: &str, names: &[&'static str]) -> &'static str {
        let text = self.text(name).unwrap_or_default();
        let named = names.iter().find(|name| name.eq_ignore_ascii_case(text));
        let numbered = || names.get(self.number(name)? as usize);
        named.or_else(numbered).unwrap_or(&names[0])
    }

    pub fn duration(self, name: &str) -> Option<Duration> {
        let value = self.get(name)?;
        let seconds = match value.as_text() {
            Some(text) => text.strip_suffix('s')?.parse().ok()?,
            None => {
                value.number("seconds").unwrap_or(0.0) + value.number("nanos").unwrap_or(0.0) / 1e9
            }
        };
        Duration::try_from_secs_f64(seconds).ok()
    }

    /// An `Any`'s type and fields, out of its `TypedStruct` if it is in one.
    pub fn unpack(self) -> (&'a str, Self) {
        let kind = self.text("@type").unwrap_or_default();
        if !kind.ends_with(".TypedStruct") {
            return (kind, self);
        }
        (
            self.text("type_url").unwrap_or_default(),
            self.get("value").unwrap_or(self),
        )
    }
}

pub fn is_spelling(written: &str, name: &str) -> bool {
    let letters = |name: &'_ str| {
        name.bytes()
            .filter(|byte| *byte != b'_')
            .map(|byte| byte.to_ascii_lowercase())
            .collect::<smallvec::SmallVec<[u8; 48]>>()
    };
    written == name || written.len() < name.len() && letters(written) == letters(name)
}
