//! A file's documents, with each value's line and spelling.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{Location, Problem, parse};

/// Flat, since it shares memory with the parser's events, which take 120 bytes for each value.
#[derive(Debug)]
pub struct Tree {
    pub file: Arc<str>,
    /// The source, and after it the scalars that are no slice of it.
    pub(super) text: String,
    /// The children of each list and map, side by side. A map's are its keys and values in turn.
    pub(super) items: Vec<Item>,
    pub(super) roots: Vec<Item>,
}

/// A range of the tree's text, or of its items.
#[derive(Clone, Copy, Debug)]
pub(super) struct Item {
    pub kind: Kind,
    pub line: u32,
    pub start: u32,
    pub len: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Null,
    Plain,
    Quoted,
    /// After `|`, so its lines are those of the file.
    Literal,
    List,
    Map,
}

#[derive(Clone, Copy)]
pub struct Node<'a> {
    tree: &'a Tree,
    item: &'a Item,
}

impl Item {
    pub fn range(&self) -> std::ops::Range<usize> {
        self.start as usize..self.start as usize + self.len as usize
    }
}

impl Tree {
    pub fn parse(file: &str, bytes: &[u8]) -> Result<Self, Problem> {
        parse::parse(file.into(), bytes, &|line| line)
    }

    /// Less the empty ones.
    pub fn documents(&self) -> impl Iterator<Item = Node<'_>> {
        let documents = self.roots.iter().map(|item| Node { tree: self, item });
        documents.filter(|document| !document.is_null())
    }
}

impl PartialEq for Node<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.item, other.item)
    }
}

impl Eq for Node<'_> {}

impl Hash for Node<'_> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        std::ptr::hash(self.item, hasher);
    }
}

impl<'a> Node<'a> {
    pub fn line(self) -> u32 {
        self.item.line
    }

    pub fn location(self) -> Location {
        Location {
            file: self.tree.file.clone(),
            line: self.line(),
        }
    }

    pub fn is_null(self) -> bool {
        self.item.kind == Kind::Null
    }

    pub fn is_list(self) -> bool {
        self.item.kind == Kind::List
    }

    pub fn is_map(self) -> bool {
        self.item.kind == Kind::Map
    }

    pub fn text(self) -> Option<&'a str> {
        let is_text = matches!(self.item.kind, Kind::Plain | Kind::Quoted | Kind::Literal);
        is_text.then(|| &self.tree.text[self.item.range()])
    }

    pub fn flag(self) -> Option<bool> {
        match self.text()?.trim().to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "y" => Some(true),
            "false" | "no" | "off" | "n" => Some(false),
            _ => None,
        }
    }

    fn children_if(self, kind: Kind) -> &'a [Item] {
        if self.item.kind == kind {
            &self.tree.items[self.item.range()]
        } else {
            &[]
        }
    }

    /// A list's items. Anything else has none.
    pub fn items(self) -> impl ExactSizeIterator<Item = Self> + Clone {
        let items = self.children_if(Kind::List).iter();
        items.map(move |item| Self { item, ..self })
    }

    /// A map's keys and values. Anything else has none.
    pub fn fields(self) -> impl DoubleEndedIterator<Item = (Self, Self)> + Clone {
        let pairs = self.children_if(Kind::Map).as_chunks().0.iter();
        pairs.map(move |[key, item]| (Self { item: key, ..self }, Self { item, ..self }))
    }

    /// A field that is set to null counts as absent.
    pub fn get(self, name: &str) -> Option<Self> {
        let (_, value) = self.fields().rfind(|(key, _)| key.text() == Some(name))?;
        (!value.is_null()).then_some(value)
    }

    /// Parses a file that is kept in this scalar. Its lines are given as those of the outer file.
    pub fn parse_within(self, bytes: &[u8]) -> Result<Tree, Problem> {
        let Item { kind, line, .. } = *self.item;
        let outer = |inner| {
            if kind == Kind::Literal {
                line + inner
            } else {
                line
            }
        };
        parse::parse(self.tree.file.clone(), bytes, &outer)
    }

    pub fn to_json(self) -> serde_json::Value {
        let text = self.text().unwrap_or_default();
        match self.item.kind {
            Kind::Null => serde_json::Value::Null,
            Kind::Plain if let Ok(number) = text.parse::<serde_json::Number>() => number.into(),
            // `NO` may be a country.
            Kind::Plain if let Ok(flag) = text.to_ascii_lowercase().parse::<bool>() => flag.into(),
            Kind::Plain | Kind::Quoted | Kind::Literal => text.into(),
            Kind::List => self.items().map(Self::to_json).collect(),
            Kind::Map => self
                .fields()
                .map(|(key, value)| (key.text().unwrap_or("null"), value.to_json()))
                .collect(),
        }
    }
}
