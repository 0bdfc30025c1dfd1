//! The globs and regexes of one key. One automaton for them all can take time and memory without
//! bound on a value that a client chooses, so each has its own, and an index says which to try.

mod alphabet;
mod glob;
mod index;
mod regex;

use regex_syntax::hir::Hir;

use self::alphabet::{Alphabet, Translations};
use self::glob::Glob;
use self::index::LiteralIndex;
use self::regex::Regex;
pub(super) use self::regex::{check as check_regex, in_lower_case, parse as parse_regex};

/// The most memory that the patterns of one key may compile to.
const MAX_COMPILED_BYTES: usize = 256 << 20;
/// Regexes that do not match may read this much, and the value so many times over: about 2 ms.
const MAX_READ_BYTES: usize = 512 << 10;
const MAX_READS: usize = 16;
/// So few are quicker to try than to look up.
const FEW: usize = 4;

/// The value is long, and has the fixed text of many regexes that it does not match.
#[derive(Debug)]
pub struct TooCostly;

pub(super) enum Pattern {
    Glob(Vec<u8>),
    Regex(Hir),
}

#[derive(Debug)]
enum Compiled {
    Glob(Glob),
    Regex(Box<Regex>),
}

/// Patterns for whole values, each leading to a node.
#[derive(Debug)]
pub(super) struct PatternSet {
    patterns: Vec<(Compiled, usize)>,
    alphabet: Alphabet,
    index: Option<Box<LiteralIndex>>,
}

impl PatternSet {
    pub fn new(written: Vec<(Pattern, usize)>) -> Result<Option<Box<Self>>, String> {
        if written.is_empty() {
            return Ok(None);
        }
        let too_large = || {
            let mebibytes = MAX_COMPILED_BYTES >> 20;
            format!("the globs and regexes here compile to more than {mebibytes} MiB")
        };
        let alphabet = Alphabet::new(written.iter().filter_map(|(pattern, _)| match pattern {
            Pattern::Regex(hir) => Some(hir),
            Pattern::Glob(_) => None,
        }));
        let mut room = MAX_COMPILED_BYTES;
        let mut patterns = Vec::with_capacity(written.len());
        let mut literals = Vec::with_capacity(written.len());
        for (pattern, node) in written {
            let compiled = match pattern {
                Pattern::Glob(text) => {
                    let glob = Glob::new(&text);
                    literals.push(glob.literals());
                    Compiled::Glob(glob)
                }
                Pattern::Regex(hir) => {
                    let regex = Regex::new(&hir, &alphabet, room).ok_or_else(too_large)?;
                    room = room.checked_sub(regex.bytes()).ok_or_else(too_large)?;
                    literals.push(regex::literals(&hir));
                    Compiled::Regex(regex.into())
                }
            };
            patterns.push((compiled, node));
        }
        let mut index = None;
        if patterns.len() > FEW {
            index = Some(LiteralIndex::new(literals).ok_or_else(too_large)?.into());
        }
        Ok(Some(Box::new(Self {
            patterns,
            alphabet,
            index,
        })))
    }

    /// The node of the first pattern that matches. A byte that is not UTF-8 counts as a character.
    pub fn find(&self, value: &[u8]) -> Result<Option<usize>, TooCostly> {
        match &self.index {
            Some(index) => self.try_each(index.candidates(value), value),
            None => self.try_each(0..self.patterns.len(), value),
        }
    }

    fn try_each(
        &self,
        candidates: impl IntoIterator<Item = usize>,
        value: &[u8],
    ) -> Result<Option<usize>, TooCostly> {
        let translations = Translations::new(&self.alphabet, value);
        let mut may_read = MAX_READ_BYTES + MAX_READS * value.len();
        for position in candidates {
            let (pattern, node) = &self.patterns[position];
            let (is_match, read) = match pattern {
                Compiled::Glob(glob) => (glob.matches(value), 0),
                Compiled::Regex(regex) => regex.matches(&translations),
            };
            if is_match {
                return Ok(Some(*node));
            }
            may_read = may_read.checked_sub(read).ok_or(TooCostly)?;
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};
    use regex_automata::meta::Regex as PlainRegex;

    use super::*;

    const TEXTS: &[&str] = &[
        "a", "A", "k", "K", "_", "-", " ", "é", "É", "ж", "字", "—", "٣", "7", "\n",
    ];
    const SYNTAX: &[&str] = &[
        r"\w",
        r"\W",
        r"\d",
        r"\b",
        r"\B",
        r"(?-u:\b)",
        r"\b{start}",
        r"\b{end-half}",
        ".",
        ".*",
        r"\w*",
        "[^é]",
        "[а-я]",
        r"\p{Lu}?",
        "(?i)",
        "(?i:ak)",
        "(a|é)",
        "(ak)+",
        "(ak)?",
        "(?m:$)",
    ];

    fn join(random: &mut SmallRng, kinds: &[&[&'static str]]) -> String {
        let length = random.random_range(0..4);
        (0..length)
            .map(|_| *kinds.choose(random).unwrap().choose(random).unwrap())
            .collect()
    }

    /// Each pattern, and a regex for the same values.
    fn any_pattern(random: &mut SmallRng) -> (Pattern, String) {
        if random.random_bool(0.3) {
            let glob = join(random, &[TEXTS, &["*"]]);
            return (Pattern::Glob(glob.clone().into()), glob.replace('*', ".*"));
        }
        let regex = join(random, &[TEXTS, SYNTAX, SYNTAX]);
        (Pattern::Regex(parse_regex(&regex).unwrap()), regex)
    }

    #[test]
    fn a_set_finds_what_plain_regexes_find_one_by_one() {
        let random = &mut SmallRng::seed_from_u64(0);
        let mut matches = 0;
        for _ in 0..400 {
            let size = random.random_range(1..12);
            let (patterns, texts): (Vec<_>, Vec<_>) =
                (0..size).map(|_| any_pattern(random)).unzip();
            let set = PatternSet::new(patterns.into_iter().zip(0..).collect());
            let set = set.unwrap().unwrap();
            let whole = |text: &String| PlainRegex::new(&format!("(?s)^(?:{text})$")).unwrap();
            let plain: Vec<_> = texts.iter().map(whole).collect();
            for _ in 0..300 {
                let value = join(random, &[TEXTS, &["a", "k", "é"]]);
                let first = plain.iter().position(|regex| regex.is_match(&value));
                assert_eq!(
                    set.find(value.as_bytes()).unwrap(),
                    first,
                    "{value:?} in {texts:?}"
                );
                matches += usize::from(first.is_some());
            }
        }
        assert!(matches > 20_000, "{matches}");
    }
}
