//! Typed access to the fields of one YAML map. A bad field is reported and read as absent, so
//! that one pass finds every problem.

use std::cell::RefCell;
use std::sync::Arc;

use super::schema::{self, SHAPES, Shape};
use super::yaml::{Node, Value};
use super::{Location, Problem};
use crate::model::{Algorithm, Millis, Window};

/// Gathers what is wrong with one file, and what is merely worth a note.
pub(super) struct Report {
    pub file: Arc<str>,
    pub default_algorithm: Algorithm,
    pub problems: RefCell<Vec<Problem>>,
    pub notes: RefCell<Vec<Problem>>,
}

impl Report {
    pub fn new(file: &str, default_algorithm: Algorithm) -> Self {
        Self {
            file: file.into(),
            default_algorithm,
            problems: RefCell::default(),
            notes: RefCell::default(),
        }
    }

    pub fn location(&self, line: u32) -> Location {
        Location {
            file: self.file.clone(),
            line,
        }
    }

    pub fn problem<T>(&self, line: u32, message: impl Into<String>) -> Option<T> {
        self.problems.borrow_mut().push(Problem {
            location: self.location(line),
            message: message.into(),
        });
        None
    }

    pub fn fields<'a>(&'a self, node: &'a Node<'a>, shape: &'static Shape) -> Option<Fields<'a>> {
        if !matches!(node.value, Value::Map(_)) {
            return self.problem(
                node.line,
                format!(
                    "this {} needs fields, as in `{}: …`",
                    shape.name, shape.fields[0].name
                ),
            );
        }
        for (key, _) in node.fields() {
            let name = key.text().unwrap_or_default();
            // `x-` fields are a place to define anchors.
            if !shape.has(name) && !name.starts_with("x-") {
                self.problem::<()>(key.line, unknown_field(name, shape));
            }
        }
        Some(Fields {
            report: self,
            node,
            shape,
        })
    }
}

fn unknown_field(name: &str, shape: &Shape) -> String {
    if shape.has("sha256") && name == "key" {
        return "a key is listed by its `sha256`, never itself: `weir keygen` makes both".into();
    }
    if let Some(home) = SHAPES.iter().find(|other| other.has(name)) {
        return format!(
            "`{name}` belongs in the {}, not in the {}: check its indentation",
            home.name, shape.name
        );
    }
    let names = shape.fields.iter().map(|field| field.name);
    match nearest(name, names.clone()) {
        Some(meant) => format!("unknown field {name:?}: did you mean `{meant}`?"),
        None => format!(
            "unknown field {name:?}: the {} has {}",
            shape.name,
            names.collect::<Vec<_>>().join(", ")
        ),
    }
}

/// The name that `typed` is most likely a slip for.
pub fn nearest<'a>(typed: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let start = |text: &str| text.chars().take(100).collect::<String>().to_lowercase();
    let typed = start(typed);
    // Jaro-Winkler is poor at short words, such as `por` for `pro`.
    let score = |name: String| {
        strsim::jaro_winkler(&typed, &name)
            + f64::from(typed.len() > 2 && strsim::osa_distance(&typed, &name) == 1)
    };
    let scored = names.into_iter().map(|name| (score(start(name)), name));
    scored
        .filter(|(score, _)| *score > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(a.1)))
        .map(|(_, name)| name)
}

/// Letter case, `-` for `_` and a plural make no difference.
pub(super) fn choose<T: Copy>(
    what: &str,
    text: &str,
    choices: &[(&'static str, T)],
) -> Result<T, String> {
    let word = text.trim().to_lowercase().replace(['-', ' '], "_");
    for (name, choice) in choices {
        if *name == word || word.strip_suffix('s') == Some(name) {
            return Ok(*choice);
        }
    }
    let names = schema::names(choices);
    let hint = match nearest(&word, names.iter().copied()) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None => format!("choose from {}", names.join(", ")),
    };
    Err(format!("unknown {what} {text:?}: {hint}"))
}

#[derive(Clone, Copy)]
pub(super) struct Fields<'a> {
    pub report: &'a Report,
    pub node: &'a Node<'a>,
    shape: &'static Shape,
}

impl<'a> Fields<'a> {
    pub fn get(&self, name: &str) -> Option<&'a Node<'a>> {
        debug_assert!(self.shape.has(name), "{name} is not in the schema");
        self.node.get(name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// It is written, but with nothing after it.
    pub fn is_blank(&self, name: &str) -> bool {
        self.node
            .fields()
            .iter()
            .any(|(key, value)| key.text() == Some(name) && value.is_null())
    }

    /// The field's line or, if it is absent, the map's.
    fn line(&self, name: &str) -> u32 {
        let field = self
            .node
            .fields()
            .iter()
            .find(|(key, _)| key.text() == Some(name));
        field.map_or(self.node.line, |(key, _)| key.line)
    }

    pub fn problem<T>(&self, name: &str, message: impl Into<String>) -> Option<T> {
        self.report.problem(self.line(name), message)
    }

    pub fn refuse(&self, name: &str, message: impl Into<String>) {
        self.problem::<()>(name, message);
    }

    pub fn note(&self, name: &str, message: impl Into<String>) {
        let note = Problem {
            location: self.report.location(self.line(name)),
            message: message.into(),
        };
        self.report.notes.borrow_mut().push(note);
    }

    /// Reads a field that must be there.
    pub fn need<T>(&self, name: &str, read: impl FnOnce(&Self, &str) -> Option<T>) -> Option<T> {
        if self.get(name).is_none_or(|node| node.text() == Some("")) {
            return self.problem(
                name,
                format!("this {} is missing `{name}`", self.shape.name),
            );
        }
        read(self, name)
    }

    /// An empty text counts as absent.
    pub fn text(&self, name: &str) -> Option<&'a str> {
        self.text_of(name, self.get(name)?)
            .filter(|text| !text.is_empty())
    }

    fn text_of(&self, name: &str, node: &'a Node<'a>) -> Option<&'a str> {
        let hint = "put it in quotes if it starts with `[` or `{`";
        node.text().or_else(|| {
            self.report
                .problem(node.line, format!("`{name}` must be one value: {hint}"))
        })
    }

    /// One text or a list of them, each read by `parse`.
    pub fn each<T>(&self, name: &str, parse: impl Fn(&'a str) -> Result<T, String>) -> Vec<T> {
        let nodes = match self.get(name) {
            Some(Node {
                value: Value::List(items),
                ..
            }) => &items[..],
            one => one.map_or(&[][..], std::slice::from_ref),
        };
        let read = |node: &'a Node<'a>| match parse(self.text_of(name, node)?) {
            Ok(value) => Some(value),
            Err(message) => self.report.problem(node.line, message),
        };
        nodes.iter().filter_map(read).collect()
    }

    pub fn flag(&self, name: &str) -> bool {
        let Some(text) = self.text(name) else {
            return false;
        };
        let flag = self.get(name).and_then(Node::flag);
        flag.or_else(|| {
            self.problem(
                name,
                format!("`{name}` must be true or false, not {text:?}"),
            )
        })
        .unwrap_or(false)
    }

    pub fn count(&self, name: &str) -> Option<u32> {
        let text = self.text(name)?;
        let digits = text.trim().replace('_', "");
        // `1e+06` is how Helm writes a million, but `1.000` may be one or a thousand.
        let ambiguous = digits
            .split_once('.')
            .is_some_and(|(_, decimals)| decimals == "000");
        let count = match digits.strip_prefix("0x") {
            Some(hex) => u32::from_str_radix(hex, 16).ok(),
            None => digits
                .parse()
                .ok()
                .filter(|&n: &f64| n == f64::from(n as u32) && !ambiguous)
                .map(|n| n as u32),
        };
        count.or_else(|| {
            self.problem(
                name,
                format!(
                    "`{name}` must be a whole number from 0 to {}, in digits alone, not {text:?}",
                    u32::MAX
                ),
            )
        })
    }

    pub fn positive(&self, name: &str) -> Option<u32> {
        match self.count(name)? {
            0 => self.problem(name, format!("`{name}` must be at least 1")),
            count => Some(count),
        }
    }

    pub fn duration(&self, name: &str) -> Option<Millis> {
        let text = self.text(name)?.trim();
        if text.ends_with('M') {
            return self.problem(
                name,
                format!("`{name}: {text}` may be minutes or months: write `m` or `d`"),
            );
        }
        match humantime::parse_duration(&text.to_lowercase()) {
            Ok(span) if span.as_millis() > Window::LONGEST.into() => {
                self.problem(name, format!("`{name}` must be at most 366 days"))
            }
            Ok(span) if span.subsec_nanos().is_multiple_of(1_000_000) => {
                Some(span.as_millis() as Millis)
            }
            Ok(_) => self.problem(name, format!("`{name}` must be whole milliseconds")),
            Err(_) => self.problem(
                name,
                format!(
                    "`{name}` must be a number with a unit, such as 500ms, 30s or 2h, not {text:?}"
                ),
            ),
        }
    }

    pub fn window(&self, name: &str) -> Option<Window> {
        Window::from_millis(self.duration(name)?)
            .or_else(|| self.problem(name, format!("`{name}` must be at least 1ms")))
    }

    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&'static str, T)]) -> Option<T> {
        choose(name, self.text(name)?, choices)
            .map_or_else(|message| self.problem(name, message), Some)
    }

    pub fn one(&self, name: &str, shape: &'static Shape) -> Option<Self> {
        self.report.fields(self.get(name)?, shape)
    }

    pub fn many(&self, name: &str, shape: &'static Shape) -> impl Iterator<Item = Self> + use<'a> {
        let node = self.get(name);
        if node.is_some_and(|node| !matches!(node.value, Value::List(_))) {
            self.refuse(
                name,
                format!(
                    "`{name}` must be a list: start each {} with `- `",
                    shape.name
                ),
            );
        }
        let report = self.report;
        node.into_iter()
            .flat_map(Node::items)
            .filter_map(move |item| report.fields(item, shape))
    }
}
