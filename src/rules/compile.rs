//! Joins the documents of all files into one `Rules`.

use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use indexmap::IndexMap;
use sha2::{Digest, Sha256};

use super::authz::AuthzPart;
use super::document::{Branch, Document};
use super::pools::{self, PoolsByName};
use super::{
    Authz, Domain, Effect, Form, Forms, Level, Location, Node, Problem, Problems, Rule, RuleFile,
    Rules, Selector, intent,
};
use crate::finding::{self, Finding, Id};
use crate::model::{Role, printable};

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
        notes: Vec::new(),
        forms: Forms::default(),
        pools: PoolsByName::new(),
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
    let notes = finding::sorted(
        rule_files
            .iter()
            .flat_map(|rule_file| rule_file.notes.iter().cloned())
            .chain(intent::replacing_nothing(&compiler.rules))
            .chain(compiler.notes)
            .collect(),
    );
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

struct Compiler {
    rules: Vec<Arc<Rule>>,
    problems: Vec<Problem>,
    notes: Vec<Finding>,
    /// Those of the domain at hand.
    forms: Forms,
    pools: PoolsByName,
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
        let effect = pools::resolve(effect, &self.pools).unwrap_or_else(|message| {
            self.problems.push(Problem {
                location: location.clone(),
                message,
            });
            Arc::default()
        });
        // Shadow limits come last, and trying one must not rename the rule's metrics.
        let is_alone = effect
            .limits
            .iter()
            .skip(1)
            .all(|limit| limit.role == Role::Shadow || limit.is_whole_pool());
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
        let known_problems = self.problems.len();
        let are_files_good = documents
            .iter()
            .all(|(rule_file, _)| rule_file.problems.is_empty());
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
        let authz = AuthzPart::join(authz, &mut self.problems);
        self.forms = self.join_forms(documents, authz.as_ref());
        let written = documents.iter().flat_map(|&(rule_file, document)| {
            document
                .pools
                .iter()
                .map(move |pool| (rule_file.location(pool.line), pool))
        });
        self.pools = pools::join(name, written, are_files_good, &mut self.problems);
        let first_rule = self.rules.len();
        let mut domain = Domain {
            overrides: None,
            named: OnceLock::new(),
            authz: None,
            name: name.clone(),
            on_store_failure: first.map_or(documents[0].1.default_policy, |(policy, _)| policy),
            unmatched: self.stand_in(name, "(unmatched)"),
            overridden: self.stand_in(name, "(override)"),
            root: self.level(name, "", branches.collect()),
            forms: std::mem::take(&mut self.forms),
            pools: std::mem::take(&mut self.pools).into_values().collect(),
        };
        if let Some(mut authz) = authz {
            self.notes.extend(authz.settings.note(&domain));
            self.problems.extend(authz.settings.check(&domain));
            authz.takes_leases = authz.settings.rules_with_leases(&domain).next().is_some();
            domain.authz = Some(authz);
        }
        let mut limits = self.rules[first_rule..]
            .iter()
            .flat_map(|rule| &rule.effect.limits);
        if limits.any(|limit| limit.count_by.is_some()) {
            self.problems.extend(domain.named_limits().problems());
        }
        let overrides = documents.iter().flat_map(|&(rule_file, document)| {
            document
                .overrides
                .iter()
                .map(move |each| (rule_file.location(each.line), each))
        });
        // A limit that was refused would make its overrides look wrong too.
        if are_files_good && self.problems.len() == known_problems {
            domain.overrides = domain.compile_overrides(overrides, &mut self.problems);
        }
        domain
    }

    fn join_forms(&mut self, documents: &[Written<Document>], authz: Option<&Authz>) -> Forms {
        let mut forms = Forms::default();
        for (rule_file, document) in documents {
            for (line, key, form) in &document.forms {
                let earlier = forms.by_key.insert(key.as_bytes().into(), *form);
                if earlier.is_some_and(|earlier| earlier != *form) {
                    self.problems.push(Problem {
                        location: rule_file.location(*line),
                        message: format!(
                            "another document of this domain gives {key:?} another form"
                        ),
                    });
                }
            }
        }
        let builds_paths = authz.is_some_and(|authz| authz.settings.builds_paths());
        if builds_paths && !forms.by_key.contains_key(&b"path"[..]) {
            forms.by_key.insert(b"path"[..].into(), Form::Path);
            forms.implied = Some("path".into());
        }
        forms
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
        match Level::new(nodes, &self.forms) {
            Ok((level, clashes)) => {
                for (earlier, later) in clashes {
                    self.report_clash(alike[earlier][0], alike[later][0]);
                }
                self.notes.extend(intent::dropped_limits(&level));
                level
            }
            Err(message) => {
                let (rule_file, first) = branches[0];
                let location = rule_file.location(first.line);
                self.problems.push(Problem { location, message });
                Level::default()
            }
        }
    }

    /// Rules that never asked for a form go on telling their own spellings apart.
    fn report_clash(
        &mut self,
        (earlier_file, earlier): Written<Branch>,
        (file, later): Written<Branch>,
    ) {
        let (other, place) = (
            format!("{}{}", earlier.key, earlier.selector),
            earlier_file.location(earlier.line),
        );
        if self.forms.implied.as_ref() == Some(&later.key) {
            self.notes.push(Id::NoEffect.note(file.location(later.line), format!(
                "this is another spelling of {other:?} ({place}), so the two may not apply as written: keep one, or set `normalize: {{path: none}}`"
            )));
        } else {
            self.problems.push(Problem {
                location: file.location(later.line),
                message: format!("with `normalize`, this is the same value as {other:?} ({place})"),
            });
        }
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
        if let (Form::Path, Selector::Glob(text)) = (self.forms.of(key.as_bytes()), selector)
            && text.contains([';', '?', '#'])
        {
            self.notes.push(Id::NoEffect.note(
                branches[0].0.location(branches[0].1.line),
                format!(
                    "{key:?} has the form `path`, with no query or parameters, so this matches none"
                ),
            ));
        }
        let shared = match selector {
            _ if any(|branch| branch.share_threshold) => {
                Some(Sha256::digest(selector.to_string())[..].into())
            }
            // As written, so that giving the key a form keeps the usage.
            Selector::Exact(value) if self.forms.of(key.as_bytes()) != Form::None => {
                Some(value.as_bytes().into())
            }
            _ => None,
        };
        Node {
            key: key.clone(),
            selector: selector.clone(),
            shared,
            log_value: any(|branch| branch.log_value),
            value_to_metric: any(|branch| branch.value_to_metric),
            rule,
            children: (!children.is_empty()).then(|| Box::new(self.level(domain, &path, children))),
        }
    }
}
