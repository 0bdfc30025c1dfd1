//! Globs, regexes and networks, each kind searched at once however many there are.

use std::collections::BTreeMap;
use std::net::IpAddr;

use foldhash::HashMap;
use ipnet::{IpNet, Ipv4Net};
use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input};
use regex_syntax::hir::{Dot, Hir, Look, Repetition};

/// The most memory that the patterns of one key may compile to.
const MAX_COMPILED_BYTES: usize = 64 << 20;

pub(super) fn check_regex(pattern: &str) -> Result<String, String> {
    regex(pattern).map(|_| pattern.to_owned())
}

/// `.` matches a line handle too, or a client could step round a rule by sending one.
pub(super) fn regex(pattern: &str) -> Result<Hir, String> {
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

pub(super) fn glob(pattern: &str) -> Hir {
    let anything = Hir::repetition(Repetition {
        min: 0,
        max: None,
        greedy: true,
        sub: Hir::dot(Dot::AnyByte).into(),
    });
    let parts = pattern
        .split('*')
        .flat_map(|literal| [anything.clone(), Hir::literal(literal.as_bytes())]);
    Hir::concat(parts.skip(1).collect())
}

/// Patterns for whole values, each leading to a node.
#[derive(Debug)]
pub(super) struct PatternSet {
    regex: Regex,
    nodes: Vec<usize>,
}

impl PatternSet {
    pub fn new(patterns: Vec<(Hir, usize)>) -> Result<Option<Box<Self>>, String> {
        if patterns.is_empty() {
            return Ok(None);
        }
        let whole = |(pattern, node)| {
            (
                Hir::concat(vec![Hir::look(Look::Start), pattern, Hir::look(Look::End)]),
                node,
            )
        };
        let (patterns, nodes): (Vec<_>, Vec<_>) = patterns.into_iter().map(whole).unzip();
        let config = Regex::config()
            .utf8_empty(false)
            .which_captures(regex_automata::nfa::thompson::WhichCaptures::Implicit)
            .nfa_size_limit(Some(MAX_COMPILED_BYTES))
            .hybrid_cache_capacity(MAX_COMPILED_BYTES);
        match Regex::builder()
            .configure(config)
            .build_many_from_hir(&patterns)
        {
            Ok(regex) => Ok(Some(Box::new(Self { regex, nodes }))),
            Err(_) => Err(format!(
                "the globs and regexes here compile to more than {} MiB",
                MAX_COMPILED_BYTES >> 20
            )),
        }
    }

    /// The node of the first pattern that matches. A byte that is not UTF-8 counts as a character.
    pub fn find(&self, value: &[u8]) -> Option<usize> {
        let value = String::from_utf8_lossy(value);
        let found = self
            .regex
            .search_half(&Input::new(&*value).anchored(Anchored::Yes))?;
        Some(self.nodes[found.pattern()])
    }
}

/// An address, or a network as Envoy's `masked_remote_address` sends one. IPv4-mapped counts as IPv4.
pub fn parse_network(text: &str) -> Result<IpNet, String> {
    let text = text.trim();
    let network = text
        .parse::<IpAddr>()
        .map(IpNet::from)
        .or_else(|_| text.parse::<IpNet>());
    let network = network
        .map_err(|_| format!("{text:?} is not a network such as 10.0.0.0/8 or 2001:db8::/32"))?;
    let mapped = match (network.addr().to_canonical(), network) {
        (IpAddr::V4(address), IpNet::V6(_)) => network
            .prefix_len()
            .checked_sub(96)
            .map(|length| (address, length)),
        _ => None,
    };
    Ok(mapped
        .map_or(network, |(address, length)| {
            Ipv4Net::new_assert(address, length).into()
        })
        .trunc())
}

/// Networks, each leading to a node, by the length of their prefix.
#[derive(Debug, Default)]
pub(super) struct NetworkSet(BTreeMap<u8, HashMap<IpNet, usize>>);

impl NetworkSet {
    pub fn insert(&mut self, network: IpNet, node: usize) {
        self.0
            .entry(network.prefix_len())
            .or_default()
            .entry(network)
            .or_insert(node);
    }

    /// The node of the longest prefix that holds the value.
    pub fn find(&self, value: &[u8]) -> Option<usize> {
        if self.0.is_empty() {
            return None;
        }
        let inner = network_in(value)?;
        let mut lengths = self.0.range(..=inner.prefix_len()).rev();
        lengths.find_map(|(&length, networks)| {
            networks
                .get(&IpNet::new_assert(inner.addr(), length).trunc())
                .copied()
        })
    }
}

pub(super) fn network_in(value: &[u8]) -> Option<IpNet> {
    const LONGEST_NETWORK: usize = 49;
    parse_network(
        str::from_utf8(value)
            .ok()
            .filter(|text| text.len() <= LONGEST_NETWORK)?,
    )
    .ok()
}
