//! `\w` holds over 100,000 characters, and each use of it compiles to 20 KB or more. But a set of
//! regexes tells only a few groups of them apart. So one character stands for each group, in the
//! regexes and in the value.

use std::cell::OnceCell;

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};
use regex_syntax::is_word_character;

use super::regex::map_parts;

#[derive(Debug, Default)]
pub(super) struct Alphabet {
    /// In order: the first and last of a run of characters, and the one that stands for them.
    runs: Box<[(char, char, char)]>,
    /// All that are left: ASCII, those that the regexes spell out, and one of each group.
    letters: Box<[ClassUnicodeRange]>,
}

/// How a word character beyond ASCII is written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Words {
    Plain,
    /// Between underscores, so that ASCII's `\b` does the work of Unicode's, which has no fast search.
    Marked,
}

impl Words {
    pub fn for_regex(hir: &Hir) -> Self {
        let looks = hir.properties().look_set();
        if looks.contains_word_unicode() && !looks.contains_word_ascii() {
            Self::Marked
        } else {
            Self::Plain
        }
    }

    fn marks(self, letter: char) -> bool {
        self == Self::Marked && !letter.is_ascii() && is_word_character(letter)
    }

    fn write(self, letter: char, text: &mut String) {
        if self.marks(letter) {
            text.extend(['_', letter, '_']);
        } else {
            text.push(letter);
        }
    }
}

fn range(first: char, last: char) -> ClassUnicode {
    ClassUnicode::new([ClassUnicodeRange::new(first, last)])
}

impl Alphabet {
    pub fn new<'a>(regexes: impl Iterator<Item = &'a Hir>) -> Self {
        let mut regexes = regexes.peekable();
        if regexes.peek().is_none() {
            return Self::default();
        }
        let word = regex_syntax::parse(r"\w").expect("a valid regex");
        let mut letters = vec![ClassUnicodeRange::new('\0', '\x7F')];
        let mut classes = Vec::new();
        for hir in regexes {
            gather(hir, &mut letters, &mut classes);
            if hir.properties().look_set().contains_word_unicode() {
                gather(&word, &mut letters, &mut classes);
            }
        }
        classes.sort_unstable_by_key(|class| class.ranges());
        classes.dedup();

        let mut others = ClassUnicode::new(letters.clone());
        others.negate();
        let mut groups = vec![others];
        for class in classes {
            groups = groups
                .into_iter()
                .flat_map(|group| split(group, class))
                .collect();
        }
        let mut runs = Vec::new();
        for group in &groups {
            let letter = group.ranges()[0].start();
            letters.push(ClassUnicodeRange::new(letter, letter));
            runs.extend(group.iter().map(|run| (run.start(), run.end(), letter)));
        }
        runs.sort_unstable();
        Self {
            runs: runs.into(),
            letters: ClassUnicode::new(letters).ranges().into(),
        }
    }

    /// The regex that matches the translations of the values that this one matches.
    pub fn rewrite(&self, hir: &Hir, words: Words) -> Hir {
        match hir.kind() {
            HirKind::Literal(literal) => {
                Hir::literal(self.translate(&literal.0, words).into_bytes())
            }
            HirKind::Class(Class::Unicode(class)) => self.rewrite_class(class, words),
            HirKind::Look(look) if words == Words::Marked => Hir::look(in_ascii(*look)),
            _ => map_parts(hir, |part| self.rewrite(part, words)),
        }
    }

    fn rewrite_class(&self, class: &ClassUnicode, words: Words) -> Hir {
        let mut plain = ClassUnicode::new(self.letters.iter().copied());
        plain.intersect(class);
        let mut marked = ClassUnicode::empty();
        if words == Words::Marked {
            let letters = plain.iter().flat_map(|run| run.start()..=run.end());
            let to_mark = letters.filter(|letter| words.marks(*letter));
            marked =
                ClassUnicode::new(to_mark.map(|letter| ClassUnicodeRange::new(letter, letter)));
        }
        if marked.ranges().is_empty() {
            return Hir::class(Class::Unicode(plain));
        }
        plain.difference(&marked);
        let [plain, marked, mark] =
            [plain, marked, range('_', '_')].map(|class| Hir::class(Class::Unicode(class)));
        Hir::alternation(vec![plain, Hir::concat(vec![mark.clone(), marked, mark])])
    }

    fn translate(&self, text: &[u8], words: Words) -> String {
        let mut translation = String::with_capacity(text.len());
        for character in String::from_utf8_lossy(text).chars() {
            let next = self.runs.partition_point(|(_, last, _)| *last < character);
            let letter = match self.runs.get(next) {
                Some(&(first, _, letter)) if first <= character => letter,
                _ => character,
            };
            words.write(letter, &mut translation);
        }
        translation
    }
}

fn gather<'a>(
    hir: &'a Hir,
    letters: &mut Vec<ClassUnicodeRange>,
    classes: &mut Vec<&'a ClassUnicode>,
) {
    match hir.kind() {
        HirKind::Literal(literal) => {
            let text = String::from_utf8_lossy(&literal.0);
            let spelled = text.chars().filter(|letter| !letter.is_ascii());
            letters.extend(spelled.map(|letter| ClassUnicodeRange::new(letter, letter)));
        }
        HirKind::Class(Class::Unicode(class)) if !class.is_ascii() => classes.push(class),
        other => {
            for part in other.subs() {
                gather(part, letters, classes);
            }
        }
    }
}

/// The part of a group that is in the class, and the part that is not, where they are not empty.
fn split(group: ClassUnicode, class: &ClassUnicode) -> impl Iterator<Item = ClassUnicode> + use<> {
    let (mut inside, mut outside) = (group.clone(), group);
    inside.intersect(class);
    outside.difference(class);
    [inside, outside]
        .into_iter()
        .filter(|part| !part.ranges().is_empty())
}

fn in_ascii(look: Look) -> Look {
    match look {
        Look::WordUnicode => Look::WordAscii,
        Look::WordUnicodeNegate => Look::WordAsciiNegate,
        Look::WordStartUnicode => Look::WordStartAscii,
        Look::WordEndUnicode => Look::WordEndAscii,
        Look::WordStartHalfUnicode => Look::WordStartHalfAscii,
        Look::WordEndHalfUnicode => Look::WordEndHalfAscii,
        other => other,
    }
}

/// One value in an alphabet, worked out when it is first needed.
pub(super) struct Translations<'a> {
    alphabet: &'a Alphabet,
    value: &'a [u8],
    by_words: [OnceCell<Option<String>>; 2],
}

impl<'a> Translations<'a> {
    pub fn new(alphabet: &'a Alphabet, value: &'a [u8]) -> Self {
        Self {
            alphabet,
            value,
            by_words: Default::default(),
        }
    }

    pub fn with(&self, words: Words) -> &[u8] {
        let translate =
            || (!self.value.is_ascii()).then(|| self.alphabet.translate(self.value, words));
        let translation = self.by_words[words as usize].get_or_init(translate);
        translation.as_ref().map_or(self.value, String::as_bytes)
    }
}
