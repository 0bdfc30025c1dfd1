//! Rule files are YAML 1.2, with every value kept as it is spelt. serde_yaml reads a little less
//! than that, and gets anchors wrong, so these edits come first. None adds or removes a line.

use std::borrow::Cow;
use std::fmt::Write;
use std::sync::LazyLock;

use foldhash::HashMap;
use regex::{Captures, Regex};

/// Before a scalar, it makes that plain text. Unicode keeps it for such uses, and it is taken out again.
pub(super) const MARK: char = '\u{FDD0}';

type Edit = fn(&Captures) -> String;

const EDITS: [(&str, Edit); 6] = [
    // A directive says nothing that matters, and `cat` leaves byte order marks.
    (r"(?mR)^(?:\u{FEFF}|%YAML .*)", |_| String::new()),
    // A document that follows an end marker would need a start marker.
    (r"(?mR)^\.\.\.[ \t]*$", |_| "---".into()),
    // Tabs on a blank line, before a comment, or after a dash.
    (r"(?mR)^(?: *\t[ \t]*(?:#|$)| *-\t)", |found| {
        found[0].replace('\t', " ")
    }),
    // Control characters in a comment.
    (
        r"(?mR)#.*[\x01-\x08\x0B\x0C\x0E-\x1F\x7F-\x9F\u{2028}\u{2029}].*",
        |found| found[0].replace(|character: char| !character.is_ascii_graphic(), " "),
    ),
    // `1.10` and `True` would lose their spelling, and `[::1]` and `[?a]` would not be text.
    (
        r#"([\t\n\r \[{,]|":)([-+]?[0-9]*\.[0-9inIN]|[-+]?[0-9]+[.eExob]|\+[0-9]|-0|[0-9]{19}|-[0-9]{18}|True|TRUE|False|FALSE|::|\?[!-~])"#,
        |found| format!("{}{MARK}{}", &found[1], &found[2]),
    ),
    // `{value:}` has no space after its colon.
    (r#"(?mR)^[^'"\r\n]*[:-] +\{[^'"\r\n]*[a-z]:[,}]"#, |found| {
        found[0].replace(":,", ": ,").replace(":}", ": }")
    }),
];

pub(super) fn repair(mut text: Cow<'_, str>) -> Cow<'_, str> {
    static PATTERNS: LazyLock<[Regex; EDITS.len()]> =
        LazyLock::new(|| EDITS.map(|(pattern, _)| regex(pattern)));
    for (pattern, (_, edit)) in PATTERNS.iter().zip(EDITS) {
        if let Cow::Owned(edited) = pattern.replace_all(&text, edit) {
            text = edited.into();
        }
    }
    rename_anchors(&text).map_or(text, Cow::Owned)
}

/// The parser mixes up anchors that share a name, and refuses names such as `plan.pro`.
fn rename_anchors(text: &str) -> Option<String> {
    static COMMENT_OR_NAME: LazyLock<Regex> = LazyLock::new(|| {
        regex(r"(?mR)(?:^|[ \t])#.*|(?:^|[:-][ \t]|[\[{,])[ \t]*([&*])([^\s\[\]{},]+)")
    });
    text.find('&')?;
    let found: Vec<_> = COMMENT_OR_NAME
        .captures_iter(text)
        .filter_map(|found| Some((found.get(1)?.as_str() == "&", found.get(2)?)))
        .collect();
    let mut names: HashMap<&str, Uses> = HashMap::default();
    for (is_anchor, name) in &found {
        names.entry(name.as_str()).or_default().anchors += usize::from(*is_anchor);
    }
    let is_odd = |character: char| !character.is_ascii_alphanumeric() && !"-_".contains(character);
    names.retain(|name, uses| uses.anchors > usize::from(!name.contains(is_odd)));
    // With no alias anywhere, these may be parts of strings, and do no harm.
    found.iter().find(|(is_anchor, _)| !is_anchor)?;
    let (mut renamed, mut copied) = (String::new(), 0);
    for (is_anchor, name) in found {
        let Some(uses) = names.get_mut(name.as_str()) else {
            continue;
        };
        if is_anchor {
            uses.latest = name.start();
        }
        let _ = write!(
            renamed,
            "{}anchor-at-{}",
            &text[copied..name.start()],
            uses.latest
        );
        copied = name.end();
    }
    (copied > 0).then(|| renamed + &text[copied..])
}

#[derive(Default)]
struct Uses {
    anchors: usize,
    latest: usize,
}

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a valid regex")
}
