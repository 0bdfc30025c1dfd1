//! Joins the documents of all files into one `Rules`.

use std::sync::Arc;

use foldhash::HashMap;
use indexmap::IndexMap;
use sha2::{Digest, Sha256};

use super::authz::AuthzPart;
use super::document::{Branch, Document, RuleFile};
use super::matcher::{Values, printable};
use super::patterns::{self, PatternSet};
use super::{Domain, Effect, Level, Location, Node, Problem, Problems, Rule, Rules, Selector};
use crate::model::Role;

/// Something written in a file.
type Written<'a, T> = (&'a RuleFile, &'a T);

pub fn compile(rule_files: &[Arc<RuleFile>]) -> Result<Rules, Problems> {
    let problems = rule_files
        .iter()
        .flat_map(|rule_file| rule_file.problems.iter().cloned())
        .collect();
    let mut compiler = Compiler {
        rules: Vec::new(),
        problems,
    };
    let unknown_domain = compiler.stand_in(&"(unknown)".into(), "(unmatched)");

    let mut documents: IndexMap<_, Vec<Written<Document>>> = IndexMap::new();
    for rule_file in rule_files {
        for document in &rule_file.documents {
            documents
                .entry(&document.domain)
                .or_default()
                .push((rule_file, document));
        }
    }
    let domains = documents
        .iter()
        .map(|(name, documents)| (name.as_bytes().into(), compiler.domain(name, documents)));
    let domains: HashMap<_, Domain> = domains.collect();
    let authz_domains = domains
        .values()
        .filter(|domain| domain.authz.is_some())
        .map(|domain| domain.name.clone())
        .collect();
    if !compiler.problems.is_empty() {
        return Err(Problems::sorted(compiler.problems));
    }

    let digest = rule_files.iter().fold(Sha256::new(), |digest, rule_file| {
        digest.chain_update(rule_file.digest)
    });
    let notes = Problems::sorted(
        rule_files
            .iter()
            .flat_map(|rule_file| rule_file.notes.iter().cloned())
            .chain(replacing_nothing(&compiler.rules))
            .collect(),
    )
    .0;
    let version = hex::encode(&digest.finalize()[..6]).into();
    documents.sort_unstable_keys();
    let domain_names = documents.keys().map(|name| (*name).clone()).collect();
    Ok(Rules {
        version,
        domain_names,
        all: compiler.rules,
        notes,
        authz_domains,
        domains,
        unknown_domain,
    })
}

fn replacing_nothing(rules: &[Arc<Rule>]) -> Vec<Problem> {
    let named = rules.iter().flat_map(|rule| {
        rule.effect
            .limits
            .iter()
            .filter_map(|limit| Some((&rule.domain, limit.name.as_ref()?)))
    });
    let named: foldhash::HashSet<_> = named.collect();
    let replacing = rules
        .iter()
        .flat_map(|rule| rule.effect.replaces.iter().map(move |name| (rule, name)));
    let note = |(rule, name): (&Arc<Rule>, _)| Problem {
        location: rule.location.clone(),
        message: format!("`replaces` names {name:?}, but no limit has that name"),
    };
    replacing
        .filter(|(rule, name)| !named.contains(&(&rule.domain, name)))
        .map(note)
        .collect()
}

struct Compiler {
    rules: Vec<Arc<Rule>>,
    problems: Vec<Problem>,
}

impl Compiler {
    fn rule(
        &mut self,
        domain: &Arc<str>,
        path: &str,
        location: Location,
        effect: Arc<Effect>,
    ) -> Arc<Rule> {
        let path: Arc<str> = path.into();
        // Shadow limits come last, and trying one must not rename the rule's metrics.
        let is_alone = effect
            .limits
            .iter()
            .skip(1)
            .all(|limit| limit.role == Role::Shadow);
        let name = effect
            .limits
            .first()
            .filter(|_| is_alone)
            .and_then(|limit| limit.name.clone());
        let (id, domain, label) = (
            self.rules.len(),
            domain.clone(),
            name.unwrap_or_else(|| path.clone()),
        );
        let rule = Arc::new(Rule {
            id,
            domain,
            path,
            label,
            location,
            effect,
        });
        self.rules.push(rule.clone());
        rule
    }

    fn stand_in(&mut self, domain: &Arc<str>, label: &str) -> Arc<Rule> {
        self.rule(domain, label, Location::default(), Arc::default())
    }

    fn domain(&mut self, name: &Arc<str>, documents: &[Written<Document>]) -> Domain {
        let mut policies = documents.iter().filter_map(|(rule_file, document)| {
            Some((
                document.on_store_failure?,
                rule_file.location(document.line),
            ))
        });
        let first = policies.next();
        if let Some((policy, first)) = &first {
            let message = format!("this domain has a different `on_store_failure` at {first}");
            let others = policies.filter(|(other, _)| other != policy);
            self.problems.extend(others.map(|(_, location)| Problem {
                location,
                message: message.clone(),
            }));
        }
        let branches = documents.iter().flat_map(|&(rule_file, document)| {
            document
                .descriptors
                .iter()
                .flatten()
                .map(move |branch| (rule_file, branch))
        });
        let authz = documents
            .iter()
            .filter_map(|(_, document)| document.authz.as_deref());
        let domain = Domain {
            authz: AuthzPart::join(authz, &mut self.problems),
            name: name.clone(),
            on_store_failure: first.map(|(policy, _)| policy).unwrap_or_default(),
            unmatched: self.stand_in(name, "(unmatched)"),
            overridden: self.stand_in(name, "(override)"),
            root: self.level(name, "", branches.collect()),
        };
        self.problems.extend(
            domain
                .authz
                .iter()
                .flat_map(|authz| authz.settings.check(&domain)),
        );
        domain
    }

    /// Branches with the same key and selector, from different documents, become one node.
    fn level(&mut self, domain: &Arc<str>, parent: &str, branches: Vec<Written<Branch>>) -> Level {
        let mut alike: IndexMap<_, smallvec::SmallVec<[_; 1]>, foldhash::fast::RandomState> =
            IndexMap::default();
        for &(rule_file, branch) in &branches {
            alike
                .entry((&branch.key, &branch.selector))
                .or_default()
                .push((rule_file, branch));
        }
        let nodes = alike
            .values()
            .map(|branches| self.node(domain, parent, branches))
            .collect();
        index(nodes).unwrap_or_else(|message| {
            let (rule_file, first) = branches[0];
            self.problems.push(Problem {
                location: rule_file.location(first.line),
                message,
            });
            Level::default()
        })
    }

    fn node(&mut self, domain: &Arc<str>, parent: &str, branches: &[Written<Branch>]) -> Node {
        let Branch { key, selector, .. } = branches[0].1;
        let step = printable(format!("{key}{selector}").as_bytes());
        let path = if parent.is_empty() {
            step
        } else {
            format!("{parent},{step}")
        };

        let mut effects = branches.iter().filter_map(|(rule_file, branch)| {
            Some((branch.effect.clone()?, rule_file.location(branch.line)))
        });
        let rule = effects
            .next()
            .map(|(effect, location)| self.rule(domain, &path, location, effect));
        if let Some(rule) = &rule {
            let repeated = |(_, location)| Problem {
                location,
                message: format!("`{path}` already has a rule, at {}", rule.location),
            };
            self.problems.extend(effects.map(repeated));
        }

        let children = branches.iter().flat_map(|&(rule_file, branch)| {
            branch.children.iter().map(move |child| (rule_file, child))
        });
        let children: Vec<_> = children.collect();
        let any = |flag: fn(&Branch) -> bool| branches.iter().any(|(_, branch)| flag(branch));
        Node {
            key: key.clone(),
            selector: selector.clone(),
            shared: any(|branch| branch.share_threshold)
                .then(|| Sha256::digest(selector.to_string())[..].into()),
            log_value: any(|branch| branch.log_value),
            value_to_metric: any(|branch| branch.value_to_metric),
            rule,
            children: (!children.is_empty()).then(|| Box::new(self.level(domain, &path, children))),
        }
    }
}

fn index(nodes: Box<[Node]>) -> Result<Level, String> {
    let mut keys: HashMap<&str, (Values, Vec<_>)> = HashMap::default();
    let mut key_globs = Vec::new();
    for (index, Node { key, selector, .. }) in nodes.iter().enumerate() {
        let (values, patterns) = keys.entry(key).or_default();
        // A glob's own text is an exact value too, as it is in envoyproxy/ratelimit.
        if let Selector::Exact(value) | Selector::Glob(value) = selector {
            values.exact.insert(value.as_bytes().into(), index);
            key_globs.extend(
                key.contains('*')
                    .then(|| (patterns::glob(&format!("{key}_{value}")), index)),
            );
        }
        match selector {
            Selector::Exact(_) => {}
            Selector::Any => {
                values.any = Some(index);
                key_globs.extend(key.contains('*').then(|| (patterns::glob(key), index)));
            }
            Selector::Glob(glob) => patterns.push((patterns::glob(glob), index)),
            Selector::Regex(regexes) => {
                for regex in regexes.iter() {
                    patterns.push((patterns::regex(regex)?, index));
                }
            }
            Selector::Cidr(networks) => {
                for network in networks.iter() {
                    values.networks.insert(*network, index);
                }
            }
        }
    }
    let keys = keys.into_iter().map(|(key, (values, patterns))| {
        Ok((
            key.as_bytes().into(),
            Values {
                patterns: PatternSet::new(patterns)?,
                ..values
            },
        ))
    });
    Ok(Level {
        keys: keys.collect::<Result<_, String>>()?,
        key_globs: PatternSet::new(key_globs)?,
        nodes,
    })
}
