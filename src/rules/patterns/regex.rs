use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson::pikevm::PikeVM;
use regex_automata::nfa::thompson::{NFA, WhichCaptures};
use regex_automata::util::pool::Pool;
use regex_automata::{Anchored, Input};
use regex_syntax::hir::{Class, Hir, HirKind, Look, Repetition};

use super::alphabet::{Alphabet, Translations, Words};
use crate::rules::normalize::lower_case;

/// What a regex may keep, on each thread, of the states that values have led it through.
const CACHE_BYTES: usize = 64 << 10;

pub fn check(pattern: &str) -> Result<String, String> {
    parse(pattern).map(|_| pattern.to_owned())
}

/// `.` matches a line break too, or a client could step round a rule by sending one.
pub fn parse(pattern: &str) -> Result<Hir, String> {
    regex_syntax::ParserBuilder::new()
        .dot_matches_new_line(true)
        .build()
        .parse(pattern)
        .map_err(|error| {
            let cause = match &error {
                regex_syntax::Error::Parse(error) => error.kind().to_string(),
                regex_syntax::Error::Translate(error) => error.kind().to_string(),
                error => error.to_string(),
            };
            format!("{pattern:?} is not a valid regex: {cause}")
        })
}

/// The regex that matches, in lower case, whatever this one matches.
pub fn in_lower_case(hir: &Hir) -> Hir {
    match hir.kind() {
        HirKind::Literal(literal) => Hir::literal(lower_case(literal.0.to_vec())),
        HirKind::Class(class) => {
            let mut class = class.clone();
            class.case_fold_simple();
            Hir::class(class)
        }
        _ => map_parts(hir, in_lower_case),
    }
}

/// The same regex, with each of its direct parts changed, and without a group's name.
pub(super) fn map_parts(hir: &Hir, change: impl Fn(&Hir) -> Hir) -> Hir {
    match hir.kind() {
        HirKind::Repetition(repetition) => Hir::repetition(Repetition {
            sub: change(&repetition.sub).into(),
            ..*repetition
        }),
        HirKind::Capture(capture) => change(&capture.sub),
        HirKind::Concat(parts) => Hir::concat(parts.iter().map(change).collect()),
        HirKind::Alternation(choices) => Hir::alternation(choices.iter().map(change).collect()),
        HirKind::Empty | HirKind::Look(_) | HirKind::Literal(_) | HirKind::Class(_) => hir.clone(),
    }
}

/// A yes or no needs only this one engine, at a third of the memory of a full regex.
#[derive(Debug)]
pub(super) struct Regex {
    dfa: DFA,
    /// One for each thread that has used it.
    caches: Pool<Option<Box<Cache>>>,
    words: Words,
}

impl Regex {
    /// `None` if it would take more than `room` bytes.
    pub fn new(hir: &Hir, alphabet: &Alphabet, room: usize) -> Option<Self> {
        let words = Words::for_regex(hir);
        let rewritten = alphabet.rewrite(hir, words);
        let whole = Hir::concat(vec![
            Hir::look(Look::Start),
            rewritten,
            Hir::look(Look::End),
        ]);
        let compiling = NFA::config()
            .utf8(false)
            .which_captures(WhichCaptures::None)
            .nfa_size_limit(Some(room));
        let nfa = NFA::compiler()
            .configure(compiling)
            .build_from_hir(&whole)
            .ok()?;
        let searching = DFA::config()
            .cache_capacity(CACHE_BYTES)
            .skip_cache_capacity_check(true)
            .unicode_word_boundary(true);
        Some(Self {
            dfa: DFA::builder()
                .configure(searching)
                .build_from_nfa(nfa)
                .ok()?,
            caches: Pool::new(|| None),
            words,
        })
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.dfa.get_nfa().memory_usage()
    }

    /// And how many bytes it read to tell.
    pub fn matches(&self, value: &Translations) -> (bool, usize) {
        let input = Input::new(value.with(self.words)).anchored(Anchored::Yes);
        let mut cache = self.caches.get();
        let cache = cache.get_or_insert_with(|| self.dfa.create_cache().into());
        let (read_before, clears) = (cache.search_total_len(), cache.clear_count());
        match self.dfa.try_search_fwd(cache, &input) {
            Ok(found) if cache.clear_count() == clears => {
                (found.is_some(), cache.search_total_len() - read_before)
            }
            Ok(found) => (found.is_some(), input.haystack().len()),
            // It has both ASCII's and Unicode's `\b`, and the value is not ASCII.
            Err(_) => {
                let engine = PikeVM::new_from_nfa(self.dfa.get_nfa().clone());
                let search =
                    |engine: PikeVM| engine.is_match(&mut engine.create_cache(), input.clone());
                (engine.is_ok_and(search), input.haystack().len())
            }
        }
    }
}

/// Texts that every match holds, in either ASCII case.
pub(super) fn literals(hir: &Hir) -> Vec<Vec<u8>> {
    let mut literals = vec![Vec::new()];
    gather_literals(hir, &mut literals);
    literals
}

/// Goes on with the last literal for as long as the text is known.
fn gather_literals(hir: &Hir, literals: &mut Vec<Vec<u8>>) {
    let last = literals.last_mut().expect("starts with one");
    match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => {}
        HirKind::Literal(literal) => last.extend(&literal.0),
        HirKind::Class(class) if let Some(letter) = letter_of(class) => last.push(letter),
        HirKind::Capture(capture) => gather_literals(&capture.sub, literals),
        HirKind::Concat(parts) => {
            for part in parts {
                gather_literals(part, literals);
            }
        }
        HirKind::Repetition(repetition) if repetition.min > 0 => {
            gather_literals(&repetition.sub, literals);
            literals.push(Vec::new());
        }
        HirKind::Class(_) | HirKind::Repetition(_) | HirKind::Alternation(_) => {
            literals.push(Vec::new())
        }
    }
}

/// For a class such as `[Aa]`, which is what `(?i)` makes of a letter.
fn letter_of(class: &Class) -> Option<u8> {
    let Class::Unicode(class) = class else {
        return None;
    };
    let [upper, lower] = class.ranges() else {
        return None;
    };
    let is_pair =
        upper.len() == 1 && lower.len() == 1 && upper.start().eq_ignore_ascii_case(&lower.start());
    is_pair.then_some(lower.start() as u8)
}
