//! Rule files are YAML 1.2, with every value kept as it is spelt. serde_yaml reads a little less
//! than that, and mixes up anchors that share a name, so the text is edited first. No edit adds
//! or removes a line. An edit may land in a string, so it carries what it replaced, for `restore`.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};

/// Around the hex of what was there. Unicode keeps these for such uses, and to the parser they are plain text.
const OPEN: char = '\u{FDD0}';
const CLOSE: char = '\u{FDD1}';
/// An alias is read as a plain scalar that starts with this.
pub(super) const ALIAS: &str = "\u{FDD0}\u{FDD1}*";
/// After a space, it stands for a value that was left out.
pub(super) const BLANK: &str = "\u{FDD2}";
/// An anchor is read as a tag: this, its hex, and a dash.
const TAG: &str = "!weir-";

type Edit = fn(&Captures) -> String;

/// `BEFORE` stands for what may come before a value.
const EDITS: [(&str, Edit); 8] = [
    // A directive says nothing that matters, and `cat` leaves byte order marks.
    (r"^(?:\u{FEFF}|%YAML .*)", |_| String::new()),
    // A document that follows an end marker would need a start marker.
    (r"^\.\.\.(?:[ \t]+#.*|[ \t]*)$", |_| "---".into()),
    // Tabs that are no indentation.
    (r#"^ *(?:\t[ \t]*(?:[#\[{"']|$)|-[ -]*\t[ \t]*)"#, |found| {
        found[0].replace('\t', " ")
    }),
    // `{value:}` has no space after its colon.
    (
        r#"[:-] +\{(?:[^'"\r\n]|"[^"\r\n]*"|'[^'\r\n]*')*[a-z]:[,}]"#,
        |found| {
            found[0]
                .replace(":,", &format!(": {BLANK},"))
                .replace(":}", &format!(": {BLANK}}}"))
        },
    ),
    // Anchors, and the tags that would make a number of a value.
    (
        r#"(BEFORE)((?:!!?\w+ +)?&[^\s\[\]{},'"\\]*[^\s\[\]{},'"\\:](?: +!!?\w+)?|!!\w+)"#,
        |found| format!("{}{TAG}{}-", &found[1], hex::encode(&found[2])),
    ),
    // Aliases. `1.10` and `True` would lose their spelling, and `[::1]` and `[?a]` would not be text.
    (
        r"(BEFORE)(\*|[-+]?[0-9]*\.[0-9inIN]|[-+]?[0-9]+[.eExob]|\+[0-9]|-0|-?[0-9]{18}|True|TRUE|False|FALSE|[:?][^\s\[\]{},])",
        as_text,
    ),
    // A number that is an item of a list would have no line.
    (r"(^ *- +|^ +)([0-9])", as_text),
    // Control characters, and those that the parser takes for the end of a line.
    (
        r"[\x01-\x08\x0B\x0C\x0E-\x1F\x7F-\x9F\u{2028}\u{2029}\u{FFFE}\u{FFFF}]",
        |found| format!("{OPEN}{}{CLOSE}", hex::encode(&found[0])),
    ),
];

fn as_text(found: &Captures) -> String {
    format!("{}{OPEN}{CLOSE}{}", &found[1], &found[2])
}

pub(super) fn repair(mut text: Cow<'_, str>) -> Cow<'_, str> {
    static PATTERNS: LazyLock<[Regex; EDITS.len()]> = LazyLock::new(|| {
        EDITS.map(|(pattern, _)| regex(&pattern.replace("BEFORE", r#"^|[\t \[{,]|":"#)))
    });
    for (pattern, (_, edit)) in PATTERNS.iter().zip(EDITS) {
        if let Cow::Owned(edited) = pattern.replace_all(&text, edit) {
            text = edited.into();
        }
    }
    text
}

/// A scalar as it was written.
pub(super) fn restore(text: &str) -> Cow<'_, str> {
    static CARRIED: LazyLock<Regex> = LazyLock::new(|| {
        regex(&format!(
            " ?{BLANK}|{OPEN}([0-9a-f]*){CLOSE}|{TAG}([0-9a-f]+)-"
        ))
    });
    if text.is_ascii() && !text.contains('!') {
        return text.into();
    }
    CARRIED.replace_all(text, |found: &Captures| {
        let digits = found
            .get(1)
            .or(found.get(2))
            .map_or("", |digits| digits.as_str());
        String::from_utf8(hex::decode(digits).unwrap_or_default()).unwrap_or_default()
    })
}

/// The name of the anchor that a tag, without its `!`, stands for.
pub(super) fn anchor(tag: &str) -> Option<String> {
    let written = restore(&format!("!{tag}")).into_owned();
    Some(
        written
            .split(' ')
            .find_map(|word| word.strip_prefix('&'))?
            .into(),
    )
}

pub(super) fn regex(pattern: &str) -> Regex {
    Regex::new(&format!("(?mR){pattern}")).expect("a valid regex")
}
