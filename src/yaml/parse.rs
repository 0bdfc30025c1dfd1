//! Builds a `Tree` with serde_yaml, which knows nothing of lines, `<<` or limits of size.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use foldhash::HashSet;
use serde::de::{self, DeserializeSeed, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor};

use super::repair::{MARK, repair};
use super::tree::{Item, Kind, Tree};
use super::{Location, MAX_BYTES, Problem};

const MAX_DEPTH: u32 = 64;
/// With its aliases expanded, a file may have this many values, and three more for each of its bytes.
const ALLOWANCE: usize = 500_000;

/// A line, and what is wrong with it.
type Fault = (u32, String);
/// From a line of the text to that of the file that holds it.
type OuterLine<'a> = &'a dyn Fn(u32) -> u32;

pub(super) fn parse(file: Arc<str>, bytes: &[u8], outer_line: OuterLine) -> Result<Tree, Problem> {
    let tree = decode(bytes).and_then(|text| {
        let text = repair(text);
        refuse_deep_brackets(&text, outer_line)?;
        let Builder {
            extra,
            mut items,
            open: mut roots,
            ..
        } = Builder::new(&text, outer_line).build()?;
        for item in items.iter_mut().chain(&mut roots) {
            item.line = outer_line(item.line);
        }
        Ok(Tree {
            file: file.clone(),
            text: [&*text, &extra].concat(),
            items,
            roots,
        })
    });
    tree.map_err(|(line, message)| Problem {
        location: Location {
            file,
            line: outer_line(line),
        },
        message,
    })
}

/// UTF-8, unless a byte order mark says otherwise.
fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Fault> {
    if bytes.len() > MAX_BYTES {
        let message = format!("the file is larger than {} MiB", MAX_BYTES >> 20);
        return Err((0, message));
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    let bad = text
        .find('\0')
        .or_else(|| malformed.then(|| text.find(char::REPLACEMENT_CHARACTER))?);
    match bad {
        Some(at) => Err((
            text[..at].split('\n').count() as u32,
            "this is not UTF-8 text: save the file as UTF-8".into(),
        )),
        None => Ok(text),
    }
}

/// The parser takes quadratic time on these. They may be in strings, so it is asked about the start alone.
fn refuse_deep_brackets(text: &str, outer_line: OuterLine) -> Result<(), Fault> {
    let mut depth = 0u32;
    let suspect = text.bytes().position(|byte| {
        match byte {
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth > 32 * MAX_DEPTH
    });
    match suspect.map(|end| Builder::new(&text[..end], outer_line).build()) {
        Some(Err(fault)) if fault.1 == too_deep() => Err(fault),
        _ => Ok(()),
    }
}

fn too_deep() -> String {
    format!("this is nested more than {MAX_DEPTH} deep")
}

fn too_many() -> String {
    format!("aliases expand to too much: over {ALLOWANCE} values, plus 3 for each byte")
}

struct Builder<'t> {
    source: &'t str,
    outer_line: OuterLine<'t>,
    line_starts: Vec<u32>,
    /// The end of the last scalar that the parser lent. Other values have no position of their own.
    position: usize,
    extra: String,
    items: Vec<Item>,
    /// The children of the lists and maps that are still open.
    open: Vec<Item>,
    depth: u32,
    allowance: usize,
    refusal: Option<String>,
}

impl<'t> Builder<'t> {
    fn new(source: &'t str, outer_line: OuterLine<'t>) -> Self {
        let bytes = source.as_bytes();
        let ends = memchr::memchr2_iter(b'\n', b'\r', bytes);
        let ends = ends.filter(|end| !bytes[*end..].starts_with(b"\r\n"));
        Self {
            source,
            outer_line,
            line_starts: ends.map(|end| end as u32 + 1).collect(),
            position: 0,
            extra: String::new(),
            items: Vec::new(),
            open: Vec::new(),
            depth: 0,
            allowance: ALLOWANCE + 3 * source.len(),
            refusal: None,
        }
    }

    fn build(mut self) -> Result<Self, Fault> {
        for document in serde_yaml::Deserializer::from_str(self.source) {
            if let Err(error) = (&mut self).deserialize(document) {
                return Err(self.explain(&error));
            }
        }
        Ok(self)
    }

    fn line_at(&self, offset: usize) -> u32 {
        let before = |start: &u32| *start as usize <= offset;
        self.line_starts.partition_point(before) as u32 + 1
    }

    fn explain(&mut self, error: &serde_yaml::Error) -> Fault {
        let offset = error.location().map_or(self.position, |at| at.index());
        let (line, cause) = (self.line_at(offset), error.to_string());
        if let Some(refusal) = self.refusal.take() {
            return (line, refusal);
        }
        if cause.starts_with("repetition limit") {
            return (line, too_many());
        }
        let next_line = self.line_starts.get(line as usize - 1);
        let seen = &self.source[..next_line.map_or(self.source.len(), |start| *start as usize)];
        let hint = if cause.contains("anchor") || cause.contains("alias") {
            ": put a value that starts with `*` or `&` in quotes".into()
        } else if let Some(at) = seen.find('\u{A0}') {
            // Web pages put these in, and they look like spaces.
            let line = (self.outer_line)(self.line_at(at));
            format!(" (line {line} has a no-break space, which YAML does not take for a space)")
        } else if seen.contains("{{") {
            ": if it is a template, check what `helm template` makes of it".into()
        } else if self.source.as_bytes().get(offset) == Some(&b'\t') {
            ": indent with spaces, and not tabs".into()
        } else {
            String::new()
        };
        let cause = cause.split(" at line ").next().unwrap_or_default();
        (line, format!("this is not valid YAML: {cause}{hint}"))
    }

    fn refuse<E: de::Error>(&mut self, message: impl Into<String>) -> Result<(), E> {
        self.refusal = Some(message.into());
        Err(E::custom(""))
    }

    fn push<E: de::Error>(&mut self, item: Item, weight: usize) -> Result<(), E> {
        match self.allowance.checked_sub(weight) {
            Some(left) if self.extra.len() < 2 * MAX_BYTES => self.allowance = left,
            _ => return self.refuse(too_many()),
        }
        self.open.push(item);
        Ok(())
    }

    fn scalar<E: de::Error>(&mut self, kind: Kind, start: usize, len: usize) -> Result<(), E> {
        let item = Item {
            kind,
            line: self.line_at(self.position),
            start: start as u32,
            len: len as u32,
        };
        self.push(item, 1 + len / 32)
    }

    /// For a scalar that is no slice of the source.
    fn copy<E: de::Error>(&mut self, kind: Kind, text: &str) -> Result<(), E> {
        let before = self.extra.len();
        self.extra.extend(text.split(MARK));
        self.scalar(kind, self.source.len() + before, self.extra.len() - before)
    }

    fn text(&self, item: &Item) -> &str {
        let range = item.range();
        match (item.kind, range.start.checked_sub(self.source.len())) {
            (Kind::List | Kind::Map, _) => "",
            (_, Some(start)) => &self.extra[start..][..range.len()],
            (_, None) => &self.source[range],
        }
    }

    /// `read_child` gives false at the end.
    fn collection<E: de::Error>(
        &mut self,
        kind: Kind,
        mut read_child: impl FnMut(&mut Self) -> Result<bool, E>,
    ) -> Result<(), E> {
        if self.depth > MAX_DEPTH {
            return self.refuse(too_deep());
        }
        let (first, start_line) = (self.open.len(), self.line_at(self.position));
        self.depth += 1;
        while read_child(self)? {}
        self.depth -= 1;
        let line = self.open.get(first).map_or(start_line, |child| child.line);
        if kind == Kind::Map {
            self.merge(first)?;
        }
        let item = Item {
            kind,
            line,
            start: self.items.len() as u32,
            len: (self.open.len() - first) as u32,
        };
        self.items.extend(self.open.drain(first..));
        self.push(item, 1)
    }

    /// Applies `<<`: a map's own fields win, then those of the first that is merged.
    fn merge<E: de::Error>(&mut self, first: usize) -> Result<(), E> {
        let is_merge = |[key, _]: &&[Item; 2]| key.kind == Kind::Plain && self.text(key) == "<<";
        let pairs = self.open[first..].as_chunks().0;
        if !pairs.iter().any(|pair| is_merge(&pair)) {
            return Ok(());
        }
        let (merges, mut fields): (Vec<&[Item; 2]>, Vec<&[Item; 2]>) =
            pairs.iter().partition(is_merge);
        let mut names: HashSet<_> = fields.iter().map(|[key, _]| self.text(key)).collect();
        for [_, merged] in merges {
            let sources = match merged.kind {
                Kind::List => &self.items[merged.range()],
                _ => std::slice::from_ref(merged),
            };
            if sources.iter().any(|source| source.kind != Kind::Map) {
                return self.refuse("`<<` can only merge maps");
            }
            for source in sources {
                let inherited = self.items[source.range()].as_chunks().0.iter();
                fields.extend(inherited.filter(|[key, _]| names.insert(self.text(key))));
            }
        }
        let fields: Vec<Item> = fields.into_iter().flatten().copied().collect();
        self.open.splice(first.., fields);
        Ok(())
    }
}

impl<'t> DeserializeSeed<'t> for &mut Builder<'t> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'t>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

/// After `repair`, a scalar comes as a number or a flag only if it is spelt as Rust would spell it.
impl<'t> Visitor<'t> for &mut Builder<'t> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_borrowed_str<E: de::Error>(self, text: &'t str) -> Result<(), E> {
        let start = text.as_ptr().addr() - self.source.as_ptr().addr();
        self.position = start + text.len();
        let is_quoted = self.source[..start].ends_with(['"', '\'']);
        let kind = if is_quoted { Kind::Quoted } else { Kind::Plain };
        if text.contains(MARK) {
            self.copy(kind, text)
        } else {
            self.scalar(kind, start, text.len())
        }
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        let after_key = self.source[self.position..].trim_start_matches(['"', '\'', ':', ' ']);
        let is_literal = after_key.starts_with('|');
        self.copy(
            if is_literal {
                Kind::Literal
            } else {
                Kind::Quoted
            },
            text,
        )
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<(), E> {
        self.copy(Kind::Plain, itoa::Buffer::new().format(number))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<(), E> {
        self.copy(Kind::Plain, itoa::Buffer::new().format(number))
    }

    fn visit_bool<E: de::Error>(self, flag: bool) -> Result<(), E> {
        self.copy(Kind::Plain, if flag { "true" } else { "false" })
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        self.scalar(Kind::Null, 0, 0)
    }

    fn visit_none<E: de::Error>(self) -> Result<(), E> {
        self.visit_unit()
    }

    fn visit_seq<A: SeqAccess<'t>>(self, mut list: A) -> Result<(), A::Error> {
        self.collection(Kind::List, |builder| {
            Ok(list.next_element_seed(builder)?.is_some())
        })
    }

    fn visit_map<A: MapAccess<'t>>(self, mut map: A) -> Result<(), A::Error> {
        self.collection(Kind::Map, |builder| {
            match map.next_key_seed(&mut *builder)? {
                Some(()) => map.next_value_seed(builder).map(|()| true),
                None => Ok(false),
            }
        })
    }

    /// A value with a tag, such as Envoy's `!ignore`.
    fn visit_enum<A: EnumAccess<'t>>(self, tagged: A) -> Result<(), A::Error> {
        let (de::IgnoredAny, value) = tagged.variant()?;
        value.newtype_variant_seed(&mut *self)?;
        match self.open.last().map(|item| item.kind) {
            Some(Kind::Null) => self.refuse("put a value that starts with `!` in quotes"),
            _ => Ok(()),
        }
    }
}
