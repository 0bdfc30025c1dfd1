//! The choices for one entry of a descriptor.

use foldhash::HashMap;

use super::networks::NetworkSet;
use super::patterns::{Pattern, PatternSet, TooCostly, in_lower_case, parse_regex};
use super::{Form, Forms, Node, Selector, resolved_path};
use crate::model::Entry;

#[derive(Debug, Default)]
pub struct Level {
    /// As written.
    pub nodes: Box<[Node]>,
    keys: HashMap<Box<[u8]>, Values>,
    /// envoyproxy/ratelimit matches a `*` in a key against `<key>_<value>`.
    key_globs: Option<Box<PatternSet>>,
}

/// The choices for one key, as indexes of `Level::nodes`.
#[derive(Debug, Default)]
struct Values {
    form: Form,
    exact: HashMap<Box<[u8]>, usize>,
    /// Some exact values differ only in spelling, and `exact` has those as written too.
    has_clashes: bool,
    patterns: Option<Box<PatternSet>>,
    networks: NetworkSet,
    any: Option<usize>,
}

/// Two nodes whose values have one normal form, the earlier first.
pub(super) type Clash = (usize, usize);

impl Level {
    pub(super) fn new(nodes: Box<[Node]>, forms: &Forms) -> Result<(Self, Vec<Clash>), String> {
        let mut by_key: HashMap<&str, (Values, Vec<_>)> = HashMap::default();
        let (mut key_globs, mut clashes) = (Vec::new(), Vec::new());
        for (index, Node { key, selector, .. }) in nodes.iter().enumerate() {
            let (values, patterns) = by_key.entry(key).or_default();
            let form = forms.of(key.as_bytes());
            values.form = form;
            match selector {
                Selector::Any => values.any = Some(index),
                Selector::Exact(value) => clashes.extend(values.add_exact(value, index, &nodes)),
                Selector::Glob(glob) => {
                    let glob = form.apply_to_glob(glob);
                    // Its own text is an exact value too, as it is in envoyproxy/ratelimit.
                    if glob.contains(&b'*') {
                        let earlier = *values.exact.entry(glob[..].into()).or_insert(index);
                        clashes.extend((earlier != index).then_some((earlier, index)));
                    }
                    patterns.push((Pattern::Glob(glob), index));
                }
                Selector::Regex(regexes) => {
                    for regex in regexes.iter() {
                        let mut hir = parse_regex(regex)?;
                        if form.ignores_case() {
                            hir = in_lower_case(&hir);
                        }
                        patterns.push((Pattern::Regex(hir), index));
                    }
                }
                Selector::Cidr(networks) => {
                    for network in networks.iter() {
                        values.networks.insert(*network, index);
                    }
                }
            }
            key_globs.extend(key_glob(key, selector).map(|glob| (glob, index)));
        }
        let mut keys = HashMap::default();
        for (key, (mut values, patterns)) in by_key {
            values.patterns = PatternSet::new(patterns)?;
            keys.insert(key.as_bytes().into(), values);
        }
        let key_globs = PatternSet::new(key_globs)?;
        Ok((
            Self {
                nodes,
                keys,
                key_globs,
            },
            clashes,
        ))
    }

    /// Visits every node here and below, parents first. A node's path ends with itself.
    pub fn walk<'r>(&'r self, visit: &mut impl FnMut(&[&'r Node], &'r Node)) {
        self.walk_below(&mut Vec::new(), visit);
    }

    fn walk_below<'r>(
        &'r self,
        path: &mut Vec<&'r Node>,
        visit: &mut impl FnMut(&[&'r Node], &'r Node),
    ) {
        for node in &self.nodes {
            path.push(node);
            visit(path, node);
            if let Some(children) = &node.children {
                children.walk_below(path, visit);
            }
            path.pop();
        }
    }

    /// The node for any value of the key.
    pub fn bare(&self, key: &[u8]) -> Option<&Node> {
        Some(&self.nodes[self.keys.get(key)?.any?])
    }

    pub(super) fn has_key(&self, key: &str) -> bool {
        self.keys.contains_key(key.as_bytes())
    }

    /// For an entry that is in its normal form.
    pub fn find(&self, entry: &Entry) -> Option<&Node> {
        self.find_sent(entry, &entry.value).ok()?
    }

    /// The exact value, then the first pattern or network as written, then the bare key. `sent` is
    /// the value before it was normalised.
    pub fn find_sent(
        &self,
        Entry { key, value }: &Entry,
        sent: &[u8],
    ) -> Result<Option<&Node>, TooCostly> {
        let values = self.keys.get(&key[..]);
        if let Some(exact) = values.and_then(|values| values.find_exact(value, sent)) {
            return Ok(Some(&self.nodes[exact]));
        }
        let (mut pattern, mut network, mut key_glob) = (None, None, None);
        if let Some(values) = values {
            pattern = values.find_pattern(value)?;
            network = values.networks.find(sent);
        }
        if let Some(globs) = &self.key_globs {
            key_glob = globs.find(&[key, &b"_"[..], value].concat())?;
        }
        let first = [pattern, network, key_glob].into_iter().flatten().min();
        Ok(first
            .or_else(|| values?.any)
            .map(|index| &self.nodes[index]))
    }
}

fn key_glob(key: &str, selector: &Selector) -> Option<Pattern> {
    match selector {
        _ if !key.contains('*') => None,
        Selector::Any => Some(Pattern::Glob(key.into())),
        Selector::Exact(value) | Selector::Glob(value) => {
            Some(Pattern::Glob(format!("{key}_{value}").into()))
        }
        Selector::Regex(_) | Selector::Cidr(_) => None,
    }
}

impl Values {
    fn add_exact(&mut self, value: &str, index: usize, nodes: &[Node]) -> Option<Clash> {
        let normal = self.form.apply(value.as_bytes());
        let earlier = *self.exact.entry(normal.into()).or_insert(index);
        let (Selector::Exact(other), true) = (&nodes[earlier].selector, earlier != index) else {
            return None;
        };
        self.has_clashes = true;
        self.exact.entry(other.as_bytes().into()).or_insert(earlier);
        self.exact.insert(value.as_bytes().into(), index);
        Some((earlier, index))
    }

    fn find_exact(&self, value: &[u8], sent: &[u8]) -> Option<usize> {
        if self.has_clashes
            && let Some(index) = self.exact.get(&resolved_path(sent)[..])
        {
            return Some(*index);
        }
        self.exact.get(value).copied()
    }

    fn find_pattern(&self, value: &[u8]) -> Result<Option<usize>, TooCostly> {
        let Some(patterns) = &self.patterns else {
            return Ok(None);
        };
        let found = patterns.find(value)?;
        if self.form != Form::Path {
            return Ok(found);
        }
        // `/api/*` matches `/api/`, which is a spelling of `/api`.
        let as_folder = patterns.find(&[value, b"/"].concat())?;
        Ok(found.into_iter().chain(as_folder).min())
    }
}
