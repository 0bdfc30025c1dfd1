//! YAML as a tree that keeps each value's line and spelling. A serde deserializer would stop at
//! the first problem, and would lose either `007` or `<<`.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::rc::Rc;

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

pub const MAX_BYTES: usize = 128 << 20;
const MAX_DEPTH: u32 = 64;
/// Aliases may add this many values to a file, and two more for each of its bytes.
const ALIAS_ALLOWANCE: usize = 500_000;

#[derive(Clone, Debug)]
pub struct Node<'a> {
    pub line: u32,
    height: u32,
    pub value: Value<'a>,
}

#[derive(Clone, Debug)]
pub enum Value<'a> {
    Null,
    Plain(Cow<'a, str>),
    Quoted(Cow<'a, str>),
    List(Rc<[Node<'a>]>),
    Map(Rc<[(Node<'a>, Node<'a>)]>),
}

#[derive(Debug)]
pub struct Error {
    pub line: u32,
    pub message: String,
}

fn fail<T>(line: u32, message: impl Into<String>) -> Result<T, Error> {
    Err(Error {
        line,
        message: message.into(),
    })
}

impl<'a> Node<'a> {
    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Plain(text) | Value::Quoted(text) => Some(text),
            _ => None,
        }
    }

    /// A list's items. Anything else has none.
    pub fn items(&self) -> &[Self] {
        if let Value::List(items) = &self.value {
            items
        } else {
            &[]
        }
    }

    /// A map's names and values. Anything else has none.
    pub fn fields(&self) -> &[(Self, Self)] {
        if let Value::Map(fields) = &self.value {
            fields
        } else {
            &[]
        }
    }

    /// A list's items, or a map's values.
    pub fn children(&self) -> impl Iterator<Item = &Self> {
        self.items()
            .iter()
            .chain(self.fields().iter().map(|(_, value)| value))
    }

    /// A field that is set to null counts as absent.
    pub fn get(&self, name: &str) -> Option<&Self> {
        let (_, value) = self
            .fields()
            .iter()
            .find(|(key, _)| key.text() == Some(name))?;
        (!value.is_null()).then_some(value)
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    pub fn flag(&self) -> Option<bool> {
        match self.text()?.trim().to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "y" => Some(true),
            "false" | "no" | "off" | "n" => Some(false),
            _ => None,
        }
    }

    pub fn to_json(&self) -> serde_json::Value {
        match &self.value {
            Value::Null => serde_json::Value::Null,
            Value::Quoted(text) => text.as_ref().into(),
            Value::Plain(text) => match (text.parse::<serde_json::Number>(), self.flag()) {
                (Ok(number), _) => number.into(),
                (_, Some(flag)) => flag.into(),
                _ => text.as_ref().into(),
            },
            Value::List(items) => items.iter().map(Self::to_json).collect(),
            Value::Map(fields) => fields
                .iter()
                .map(|(key, value)| (key.text().unwrap_or("null"), value.to_json()))
                .collect(),
        }
    }
}

/// Stops one byte past the limit, which is enough for `decode` to refuse the file.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(MAX_BYTES as u64 + 1)
        .read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// A file's text. UTF-8, unless a byte order mark says otherwise.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Error> {
    if bytes.len() > MAX_BYTES {
        return fail(
            0,
            format!("the file is larger than {} MiB", MAX_BYTES >> 20),
        );
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    // The parser takes a NUL for the end of the file, and would drop the rest in silence.
    let bad = text
        .find('\0')
        .or_else(|| malformed.then(|| text.find(char::REPLACEMENT_CHARACTER))?);
    match bad {
        Some(at) => fail(
            text[..at].split('\n').count() as u32,
            "this is not UTF-8 text: save the file as UTF-8",
        ),
        None => Ok(text),
    }
}

/// The documents of a text, less the empty ones.
pub fn parse(text: &str) -> Result<Vec<Node<'_>>, Error> {
    read_documents(text).map_err(|mut error| {
        // Web pages put these in, and they look like spaces.
        if let Some(line) = text
            .lines()
            .take(error.line as usize)
            .position(|line| line.contains('\u{A0}'))
        {
            error.message += &format!(
                " (line {} has a no-break space, which YAML does not take for a space)",
                line + 1
            );
        }
        error
    })
}

fn read_documents(text: &str) -> Result<Vec<Node<'_>>, Error> {
    let mut reader = Reader {
        parser: Parser::new_from_str(text),
        anchors: HashMap::new(),
        values: 0,
        allowance: ALIAS_ALLOWANCE + 2 * text.len(),
    };
    let mut documents = Vec::new();
    loop {
        match reader.event()?.0 {
            Event::StreamEnd => return Ok(documents),
            Event::DocumentStart(_) => {
                documents.extend(reader.node(0)?.filter(|node| !node.is_null()))
            }
            _ => {}
        }
    }
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    /// Each with the number of values that it stands for.
    anchors: HashMap<usize, (Node<'a>, usize)>,
    values: usize,
    allowance: usize,
}

impl<'a> Reader<'a> {
    fn event(&mut self) -> Result<(Event<'a>, u32), Error> {
        match self.parser.next_event().transpose() {
            Ok(Some((event, span))) => Ok((event, span.start.line() as u32)),
            Ok(None) => Ok((Event::StreamEnd, 0)),
            Err(error) => {
                let hint = if error.info().contains("anchor") {
                    ": put a value that starts with `*` or `&` in quotes"
                } else {
                    ""
                };
                fail(
                    error.marker().line() as u32,
                    format!("this is not valid YAML: {}{hint}", error.info()),
                )
            }
        }
    }

    /// The next value, or `None` at the end of its parent.
    fn node(&mut self, depth: u32) -> Result<Option<Node<'a>>, Error> {
        let (event, line) = self.event()?;
        let too_deep = || fail(line, format!("this is nested more than {MAX_DEPTH} deep"));
        if depth > MAX_DEPTH {
            return too_deep();
        }
        let values_before = self.values;
        self.values += 1;
        let (value, height, anchor) = match event {
            Event::Scalar(text, _, _, Some(tag))
                if text.is_empty() && !tag.is_yaml_core_schema() =>
            {
                return fail(line, "put a value that starts with `!` in quotes");
            }
            Event::Scalar(text, style, anchor, _) => {
                self.values += text.len() / 32;
                (scalar(text, style), 0, anchor)
            }
            Event::SequenceStart(anchor, _) => {
                let (items, height) = self.children(depth)?;
                (Value::List(items.into()), height, anchor)
            }
            Event::MappingStart(anchor, _) => {
                let (items, height) = self.children(depth)?;
                (map(items)?, height, anchor)
            }
            Event::Alias(anchor) => {
                let node = self.expand(anchor, line)?;
                return if depth + node.height > MAX_DEPTH {
                    too_deep()
                } else {
                    Ok(Some(node))
                };
            }
            _ => return Ok(None),
        };
        let node = Node {
            line,
            height,
            value,
        };
        if anchor != 0 {
            self.anchors
                .insert(anchor, (node.clone(), self.values - values_before));
        }
        Ok(Some(node))
    }

    fn children(&mut self, depth: u32) -> Result<(Vec<Node<'a>>, u32), Error> {
        let children: Vec<_> =
            std::iter::from_fn(|| self.node(depth + 1).transpose()).collect::<Result<_, _>>()?;
        let height = children
            .iter()
            .map(|child| child.height + 1)
            .max()
            .unwrap_or(0);
        Ok((children, height))
    }

    fn expand(&mut self, anchor: usize, line: u32) -> Result<Node<'a>, Error> {
        let Some((node, values)) = self.anchors.get(&anchor) else {
            return fail(line, "this alias refers to a value that contains it");
        };
        self.values += values;
        let Some(allowance) = self.allowance.checked_sub(*values) else {
            return fail(
                line,
                format!(
                    "aliases expand to too much: over {ALIAS_ALLOWANCE} values, plus 2 for each byte"
                ),
            );
        };
        self.allowance = allowance;
        Ok(Node {
            line,
            ..node.clone()
        })
    }
}

fn scalar(text: Cow<'_, str>, style: ScalarStyle) -> Value<'_> {
    match (style, text.as_ref()) {
        (ScalarStyle::Plain, "" | "~" | "null" | "Null" | "NULL") => Value::Null,
        (ScalarStyle::Plain, _) => Value::Plain(text),
        _ => Value::Quoted(text),
    }
}

/// Pairs up keys and values, and applies `<<`: a map's own fields win, then the first merged.
fn map(items: Vec<Node<'_>>) -> Result<Value<'_>, Error> {
    let is_merge = |key: &Node| matches!(&key.value, Value::Plain(name) if name == "<<");
    let mut names =
        HashSet::with_capacity_and_hasher(items.len() / 2, foldhash::fast::RandomState::default());
    let mut fields = Vec::with_capacity(items.len() / 2);
    let pairs = items.as_chunks().0;
    for [key, value] in pairs.iter().filter(|[key, _]| !is_merge(key)) {
        if !names.insert(key.text()) {
            return fail(
                key.line,
                format!(
                    "{:?} is set twice: is a `-` or a `---` missing?",
                    key.text().unwrap_or("")
                ),
            );
        }
        fields.push((key.clone(), value.clone()));
    }
    for [_, merged] in pairs.iter().filter(|[key, _]| is_merge(key)) {
        let sources = if let Value::List(items) = &merged.value {
            items
        } else {
            std::slice::from_ref(merged)
        };
        for source in sources {
            let Value::Map(inherited) = &source.value else {
                return fail(source.line, "`<<` can only merge maps");
            };
            fields.extend(
                inherited
                    .iter()
                    .filter(|(key, _)| names.insert(key.text()))
                    .cloned(),
            );
        }
    }
    Ok(Value::Map(fields.into()))
}
