//! Finds, in one pass over a value, the few patterns that can match it.

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;

#[derive(Debug)]
pub(super) struct LiteralIndex {
    searcher: AhoCorasick,
    /// For each of its literals, the patterns that need it.
    needing: Vec<Vec<usize>>,
    /// The patterns that need none.
    always: Vec<usize>,
}

impl LiteralIndex {
    /// Takes, for each pattern, the texts that its matches hold, in either ASCII case.
    pub fn new(mut literals: Vec<Vec<Vec<u8>>>) -> Option<Self> {
        for own in &mut literals {
            own.retain(|literal| !literal.is_empty());
        }
        let mut uses: HashMap<&[u8], usize> = HashMap::default();
        for literal in literals.iter().flatten() {
            *uses.entry(literal).or_default() += 1;
        }
        let mut needing: IndexMap<&[u8], Vec<usize>> = IndexMap::new();
        let mut always = Vec::new();
        for (pattern, own) in literals.iter().enumerate() {
            let rarity =
                |literal: &&Vec<u8>| (std::cmp::Reverse(uses[&literal[..]]), literal.len());
            match own.iter().max_by_key(rarity) {
                Some(rarest) => needing.entry(rarest).or_default().push(pattern),
                None => always.push(pattern),
            }
        }
        let searcher = AhoCorasick::builder()
            .ascii_case_insensitive(true)
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(needing.keys())
            .ok()?;
        let needing = needing.into_values().collect();
        Some(Self {
            searcher,
            needing,
            always,
        })
    }

    /// In order.
    pub fn candidates(&self, value: &[u8]) -> Vec<usize> {
        let mut candidates = self.always.clone();
        let mut seen = HashSet::default();
        for found in self.searcher.find_overlapping_iter(value) {
            if seen.insert(found.pattern()) {
                candidates.extend(&self.needing[found.pattern()]);
            }
        }
        candidates.sort_unstable();
        candidates
    }
}
