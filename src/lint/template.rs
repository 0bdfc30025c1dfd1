//! One item of a `rate_limits` list: the actions that build a descriptor.

use std::sync::LazyLock;

use regex::Regex;

use super::message::{Message, is_spelling};
use crate::model::Lease;
use crate::rules::EntryShape;

pub struct Template<'a> {
    pub item: Message<'a>,
    pub actions: Vec<Action<'a>>,
}

pub struct Action<'a> {
    pub settings: Message<'a>,
    pub input: Input<'a>,
    /// `None` for a kind that Weir does not know.
    pub shape: Option<EntryShape>,
}

/// What an entry's value, or its being there, depends on.
#[derive(Clone, PartialEq)]
pub enum Input<'a> {
    /// Nothing that a client sends.
    Fixed,
    Address,
    /// In lower case.
    Header(String),
    /// Without its query.
    Path,
    Query(&'a str),
    Metadata,
    /// The entry is there if its `headers` match.
    HeaderMatch,
    QueryMatch,
}

const KINDS: [(&str, Option<&str>, Input); 12] = [
    ("source_cluster", Some("source_cluster"), Input::Fixed),
    (
        "destination_cluster",
        Some("destination_cluster"),
        Input::Fixed,
    ),
    ("generic_key", Some("generic_key"), Input::Fixed),
    ("remote_address", Some("remote_address"), Input::Address),
    (
        "masked_remote_address",
        Some("masked_remote_address"),
        Input::Address,
    ),
    (
        "remote_address_match",
        Some("remote_address_match"),
        Input::Fixed,
    ),
    (
        "header_value_match",
        Some("header_match"),
        Input::HeaderMatch,
    ),
    (
        "query_parameter_value_match",
        Some("query_match"),
        Input::QueryMatch,
    ),
    ("metadata", None, Input::Metadata),
    ("dynamic_metadata", None, Input::Metadata),
    ("request_headers", None, Input::Fixed),
    ("query_parameters", None, Input::Fixed),
];

impl<'a> Template<'a> {
    pub fn new(item: Message<'a>) -> Self {
        let actions = item.list("actions").flat_map(Message::fields);
        Self {
            item,
            actions: actions
                .map(|(kind, settings)| Action::new(kind, settings))
                .collect(),
        }
    }

    pub fn of_network_filter(descriptor: Message<'a>) -> Self {
        let action = |entry: Message<'a>| Action {
            settings: entry,
            input: Input::Fixed,
            shape: entry.text("key").map(|key| EntryShape {
                value: literal(entry.text("value")),
                ..EntryShape::any(key)
            }),
        };
        Self {
            item: descriptor,
            actions: descriptor.list("entries").map(action).collect(),
        }
    }

    pub fn shape(&self) -> Option<Vec<EntryShape>> {
        self.actions
            .iter()
            .map(|action| action.shape.clone())
            .collect()
    }

    pub fn is_at_stream_end(&self) -> bool {
        self.item.is_set("apply_on_stream_done")
    }

    pub fn returns_lease(&self) -> bool {
        self.is_at_stream_end()
            && self
                .actions
                .first()
                .is_some_and(|first| first.key() == Lease::NAME)
    }
}

impl<'a> Action<'a> {
    fn new(kind: &str, settings: Message<'a>) -> Self {
        let known = KINDS.iter().find(|(name, ..)| is_spelling(kind, name));
        let (default_key, mut input) = known.map_or((None, Input::Fixed), |(_, key, input)| {
            (*key, input.clone())
        });
        let mut fields = settings;
        let mut name = None;
        if let Some(config) = settings.get("typed_config") {
            // A matcher's input has the extension's name for its key.
            (fields, name) = (config.unpack().1, settings.text("name"));
            input = fields
                .text("text")
                .map_or(Input::Fixed, input_of_expression);
        }
        if let Some(header) = fields.text("header_name") {
            input = header_input(header);
        } else if let Some(parameter) = fields.text("query_parameter_name") {
            input = Input::Query(parameter);
        } else if input == Input::Metadata
            && fields.choice("source", &["DYNAMIC", "ROUTE_ENTRY"]) != "DYNAMIC"
        {
            input = Input::Fixed;
        }
        let key = fields.text("descriptor_key").or(default_key).or(name);
        let shape = key
            .filter(|_| known.is_some() || name.is_some())
            .map(|key| EntryShape {
                key: key.into(),
                value: literal(fields.text("descriptor_value")),
                optional: fields.is_set("skip_if_absent") || fields.is_set("skip_if_error"),
            });
        Self {
            settings: fields,
            input,
            shape,
        }
    }

    pub fn key(&self) -> &str {
        self.shape.as_ref().map_or("", |shape| &shape.key)
    }

    /// Without its input, the entry is left out, and not the whole descriptor.
    pub fn is_optional(&self) -> bool {
        self.shape.as_ref().is_some_and(|shape| shape.optional)
    }

    /// Each of its `headers`, with the name in lower case.
    pub fn matchers(&self) -> impl Iterator<Item = (String, Message<'a>)> + use<'a> {
        let name = |matcher: Message| matcher.text("name").unwrap_or_default().to_lowercase();
        self.settings
            .list("headers")
            .map(move |matcher| (name(matcher), matcher))
    }
}

pub fn has_format(text: &str) -> bool {
    static COMMAND: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"%[A-Z_]{3,}[^%]*%").expect("a valid regex"));
    COMMAND.is_match(text)
}

fn literal(value: Option<&str>) -> Option<String> {
    value.filter(|value| !has_format(value)).map(String::from)
}

fn header_input(name: &str) -> Input<'static> {
    match name.to_lowercase() {
        name if name == "host" => Input::Header(":authority".into()),
        name => Input::Header(name),
    }
}

/// Only one that is a bare attribute. Any other has been thought about.
fn input_of_expression(text: &str) -> Input<'static> {
    let text = text.trim();
    let header = text
        .strip_prefix("request.headers[")
        .and_then(|rest| rest.strip_suffix(']'));
    let header = header
        .map(|name| name.trim_matches(['"', '\'']))
        .filter(|name| !name.contains(['"', '\'']));
    match (text, header) {
        (_, Some(name)) => header_input(name),
        ("request.url_path", _) => Input::Path,
        ("request.path", _) => header_input(":path"),
        ("request.host", _) => header_input(":authority"),
        ("request.useragent", _) => header_input("user-agent"),
        ("request.referer", _) => header_input("referer"),
        _ => Input::Fixed,
    }
}
