//! What was probably meant.

use std::sync::LazyLock;

use regex::Regex;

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
pub(super) fn choose(
    what: &str,
    text: &str,
    names: &[&'static str],
) -> Result<&'static str, String> {
    let word = text.trim().to_lowercase().replace(['-', ' '], "_");
    let is_meant = |name: &&&str| **name == word || word.strip_suffix('s') == Some(name);
    if let Some(name) = names.iter().find(is_meant) {
        return Ok(name);
    }
    let hint = match nearest(&word, names.iter().copied()) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None => format!("choose from {}", names.join(", ")),
    };
    Err(format!("unknown {what} {text:?}: {hint}"))
}

/// Why a text that loads is plainly not what its writer sees or means.
pub(super) fn oddity(text: &str) -> Option<String> {
    static VARIABLE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\$(?:[A-Z][A-Z0-9_]+|\{\w+[^}]*\}|\([A-Z]\w*\))|\{\{.*\}\}")
            .expect("a valid regex")
    });
    if text.contains(['\u{A0}', '\u{2007}', '\u{202F}']) {
        return Some(
            "has a no-break space, which looks like a space but does not match one".into(),
        );
    }
    if text.contains(['\u{AD}', '\u{200B}', '\u{200E}', '\u{2060}', '\u{FEFF}']) {
        return Some("has an invisible character: type it afresh".into());
    }
    // Most files never need the regex, which takes most of a megabyte to compile.
    if !text.contains(['$', '{']) {
        return None;
    }
    let variable = VARIABLE.find(text)?;
    Some(format!(
        "has {:?}, which is taken as it stands: Weir expands no variables",
        variable.as_str()
    ))
}
