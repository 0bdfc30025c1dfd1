//! Builds a `Tree` with serde_yaml, which knows nothing of lines, `<<` or limits of size.

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, LazyLock};

use foldhash::{HashMap, HashSet};
use regex::Regex;
use serde::de::{self, DeserializeSeed, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor};

use super::repair::{self, ALIAS, BLANK, repair, restore};
use super::tree::{Item, Kind, Tree};
use super::{Location, MAX_BYTES, Problem};

const MAX_DEPTH: u32 = 64;
/// Aliases may add this many values to a file, and two more for each of its bytes.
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

struct Anchored {
    item: Item,
    values: usize,
    height: u32,
}

struct Builder<'t> {
    source: &'t str,
    outer_line: OuterLine<'t>,
    line_starts: Vec<u32>,
    /// The end of the last scalar that could be placed. Numbers, flags and nulls take its line.
    position: usize,
    extra: String,
    items: Vec<Item>,
    /// The children of the lists and maps that are still open.
    open: Vec<Item>,
    anchors: HashMap<String, Anchored>,
    depth: u32,
    /// Since the innermost anchor that is open.
    deepest: u32,
    /// So far, with aliases expanded. A long text counts as several.
    values: usize,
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
            anchors: HashMap::default(),
            depth: 0,
            deepest: 0,
            values: 0,
            allowance: ALLOWANCE + 2 * source.len(),
            refusal: None,
        }
    }

    fn build(mut self) -> Result<Self, Fault> {
        for document in serde_yaml::Deserializer::from_str(self.source) {
            self.anchors.clear();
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
        let next_line = self.line_starts.get(line as usize - 1);
        let seen = &self.source[..next_line.map_or(self.source.len(), |start| *start as usize)];
        let hint = if let Some(at) = seen.find('\u{A0}') {
            // Web pages put these in, and they look like spaces.
            let line = (self.outer_line)(self.line_at(at));
            format!(" (line {line} has a no-break space, which YAML does not take for a space)")
        } else if seen.contains("{{") {
            ": if it is a template, check what `helm template` makes of it".into()
        } else if self.source.as_bytes().get(offset) == Some(&b'\t') {
            ": indent with spaces, and not tabs".into()
        } else if cause.contains("quoted scalar") {
            ", in the quotes that open here".into()
        } else if cause.contains("unexpected ':'") || cause.contains("anchor") {
            ": put the value in quotes".into()
        } else {
            String::new()
        };
        // The error has the start of what was being read only in its words.
        let start = cause
            .split_once("while scanning")
            .and_then(|(_, what)| what.split(" line ").nth(1));
        let start = start.and_then(|place| place.split(' ').next()?.parse().ok());
        let cause = cause.split(" at line ").next().unwrap_or_default();
        (
            start.unwrap_or(line),
            format!("this is not valid YAML: {cause}{hint}"),
        )
    }

    fn refuse<E: de::Error>(&mut self, message: impl Into<String>) -> Result<(), E> {
        self.refusal = Some(message.into());
        Err(E::custom(""))
    }

    fn push<E>(&mut self, item: Item, values: usize) -> Result<(), E> {
        self.values += values;
        self.open.push(item);
        Ok(())
    }

    fn scalar<E>(&mut self, kind: Kind, start: usize, len: usize) -> Result<(), E> {
        let item = Item {
            kind,
            line: self.line_at(self.position),
            start: start as u32,
            len: len as u32,
        };
        self.push(item, 1 + len / 32)
    }

    /// For a scalar that is no slice of the source.
    fn copy<E>(&mut self, kind: Kind, text: &str) -> Result<(), E> {
        let start = self.source.len() + self.extra.len();
        self.extra += text;
        self.scalar(kind, start, text.len())
    }

    fn alias<E: de::Error>(&mut self, name: &str) -> Result<(), E> {
        let Some(&Anchored {
            item,
            values,
            height,
        }) = self.anchors.get(name)
        else {
            return self.refuse(
                "no anchor has this name: put a value that starts with `*` or `&` in quotes",
            );
        };
        self.deepest = self.deepest.max(self.depth + height);
        if self.depth + height > MAX_DEPTH + 1 {
            return self.refuse(too_deep());
        }
        let Some(allowance) = self.allowance.checked_sub(values) else {
            return self.refuse(format!(
                "aliases expand to too much: over {ALLOWANCE} values, plus 2 for each byte"
            ));
        };
        self.allowance = allowance;
        let line = self.line_at(self.position);
        self.push(Item { line, ..item }, values)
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
        self.deepest = self.deepest.max(self.depth);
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
        match (restore(text), kind) {
            (Cow::Borrowed(same), _) if same.len() == text.len() => {
                self.scalar(kind, start, text.len())
            }
            (written, Kind::Plain) if text.starts_with(ALIAS) => self.alias(&written[1..]),
            (_, Kind::Plain) if text == BLANK => self.visit_unit(),
            (written, _) => self.copy(kind, &written),
        }
    }

    /// One with escapes or several lines is not lent, so it is looked for after the last that was.
    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        static START: LazyLock<Regex> = LazyLock::new(|| {
            repair::regex(
                r#"\A['"]?(?:[-:,!\[\]{}\s[:word:]]|#.*$)*(?:\||"(?s:[^"\\]|\\.)*"|'(?:[^']|'')*')"#,
            )
        });
        let rest = &self.source[self.position..];
        let found = START.find(rest).map_or("", |found| found.as_str());
        self.position += found.len();
        let kind = if found.ends_with('|') {
            Kind::Literal
        } else {
            Kind::Quoted
        };
        self.copy(kind, &restore(text))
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

    /// A value with an anchor, or with a tag such as Envoy's `!ignore`.
    fn visit_enum<A: EnumAccess<'t>>(self, tagged: A) -> Result<(), A::Error> {
        let (tag, value) = tagged.variant::<String>()?;
        let (values, deepest) = (
            self.values,
            std::mem::replace(&mut self.deepest, self.depth),
        );
        value.newtype_variant_seed(&mut *self)?;
        let anchored = Anchored {
            item: self.open[self.open.len() - 1],
            values: self.values - values,
            height: self.deepest - self.depth,
        };
        self.deepest = self.deepest.max(deepest);
        match repair::anchor(&tag) {
            Some(name) => drop(self.anchors.insert(name, anchored)),
            None if anchored.item.kind == Kind::Null && !tag.starts_with("weir-") => {
                return self.refuse("put a value that starts with `!` in quotes");
            }
            None => {}
        }
        Ok(())
    }
}
