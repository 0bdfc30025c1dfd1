//! `weir check --envoy`: do an Envoy config and the rules fit together?

mod actions;
mod traps;

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use self::actions::Template;
use crate::rules::yaml::{self, Node};
use crate::rules::{Location, Problem, Problems, Rule, Rules};
use crate::server::HeaderStyle;

/// An HTTP connection manager, or a whole document that only patches one.
struct Listener<'a> {
    manager: Option<&'a Node<'a>>,
    filters: Vec<&'a Node<'a>>,
    templates: Vec<Template<'a>>,
}

struct Checker<'r> {
    rules: &'r Rules,
    headers: HeaderStyle,
    file: String,
    problems: Vec<Problem>,
    domains_in_use: BTreeSet<String>,
    reached: HashSet<usize>,
}

pub fn check(paths: &[PathBuf], rules: &Rules, headers: HeaderStyle) -> Vec<Problem> {
    let (problems, domains_in_use, reached) = Default::default();
    let mut checker = Checker {
        rules,
        headers,
        file: String::new(),
        problems,
        domains_in_use,
        reached,
    };
    for path in paths {
        checker.file = path.display().to_string();
        if let Err(error) = checker.check_file(path) {
            checker.report(error.line, error.message);
        }
    }
    checker.report_unreached();
    Problems::sorted(checker.problems).0
}

fn has_type(node: &Node, ending: &str) -> bool {
    node.get("@type")
        .and_then(Node::text)
        .is_some_and(|name| name.ends_with(ending))
}

/// The outermost maps under `node` that are wanted.
fn find<'a>(node: &'a Node<'a>, is_wanted: &impl Fn(&Node) -> bool) -> Vec<&'a Node<'a>> {
    if is_wanted(node) {
        return vec![node];
    }
    node.children()
        .flat_map(|child| find(child, is_wanted))
        .collect()
}

impl<'a> Listener<'a> {
    fn new(scope: &'a [Node<'a>], manager: Option<&'a Node<'a>>) -> Self {
        let is_filter = |node: &Node| has_type(node, ".http.ratelimit.v3.RateLimit");
        let filters = scope
            .iter()
            .flat_map(|node| find(node, &is_filter))
            .collect();
        Self {
            manager,
            filters,
            templates: scope.iter().flat_map(actions::templates).collect(),
        }
    }
}

impl<'r> Checker<'r> {
    fn report(&mut self, line: u32, message: impl Into<String>) {
        self.problems.push(Problem {
            location: Location {
                file: self.file.as_str().into(),
                line,
            },
            message: message.into(),
        });
    }

    fn check_file(&mut self, path: &Path) -> Result<(), yaml::Error> {
        let bytes = yaml::read(path).map_err(|error| yaml::Error {
            line: 0,
            message: format!("cannot read it: {error}"),
        })?;
        let text = yaml::decode(&bytes)?;
        let documents = yaml::parse(&text)?;
        let everywhere = |is_wanted: fn(&Node) -> bool| {
            documents
                .iter()
                .flat_map(|document| find(document, &is_wanted))
                .collect::<Vec<_>>()
        };
        let managers = everywhere(|node| node.get("http_filters").is_some());
        let mut listeners: Vec<_> = managers
            .iter()
            .map(|manager| Listener::new(std::slice::from_ref(manager), Some(manager)))
            .collect();
        if managers.is_empty() {
            listeners.push(Listener::new(&documents, None));
        }
        let authz = everywhere(|node| has_type(node, ".http.ext_authz.v3.ExtAuthz"));
        let has_rate_limit = listeners
            .iter()
            .any(|listener| !listener.filters.is_empty());
        match authz.first() {
            // Beside a rate limit filter, it may be some other service's.
            Some(filter) if !has_rate_limit && self.rules.authz_domains.is_empty() => {
                self.report(
                    filter.line,
                    "no domain has an `authz` block, so Weir would refuse every request",
                );
            }
            Some(filter) => self.check_authz(
                filter,
                &everywhere(|node| node.get("context_extensions").is_some()),
            ),
            None if !has_rate_limit => {
                self.report(0, "it has no rate limit filter and no ext_authz filter")
            }
            None => {}
        }
        for listener in listeners
            .iter()
            .filter(|listener| !listener.filters.is_empty())
        {
            self.check_listener(listener);
        }
        Ok(())
    }

    fn check_listener(&mut self, listener: &Listener) {
        let (mut limited, mut rejecting) = (Vec::new(), Vec::new());
        for filter in &listener.filters {
            let Some(named) = filter.get("domain") else {
                self.report(filter.line, "this filter has no `domain`");
                continue;
            };
            let templates: Vec<_> = listener
                .templates
                .iter()
                .filter(|template| template.stage == actions::stage(filter))
                .collect();
            if templates.is_empty() {
                self.report(
                    filter.line,
                    "no `rate_limits` in this file are for this filter's stage, so it never calls Weir",
                );
            }
            for template in templates
                .into_iter()
                .filter(|template| !template.returns_lease())
            {
                let rules = self.follow(template, template.domain.unwrap_or(named));
                if rules.iter().any(|rule| !rule.effect.limits.is_empty()) {
                    limited.push(template);
                }
                if rules.iter().any(|rule| rule.effect.reject.is_some()) {
                    rejecting.push(template);
                }
            }
        }
        for (line, message) in traps::find(listener, &limited, &rejecting, self.headers) {
            self.report(line, message);
        }
        let needs_lease = self
            .rules
            .written()
            .any(|rule| self.reached.contains(&rule.id) && rule.needs_lease());
        if needs_lease && !listener.templates.iter().any(Template::returns_lease) {
            self.report(
                listener.filters[0].line,
                "a limit with `concurrency`, `reserve`, `refund_on` or `reset_on` applies, but no stream-done descriptor returns its `lease`",
            );
        }
    }

    /// Notes and returns the rules that a descriptor can match.
    fn follow(&mut self, template: &Template, named: &Node) -> Vec<&'r Rule> {
        let name = named.text().unwrap_or_default();
        let Some(domain) = self.rules.domain(name.as_bytes()) else {
            self.report(named.line, self.rules.why_no_domain(name));
            return Vec::new();
        };
        self.domains_in_use.insert(name.to_owned());
        let Some(shape) = &template.shape else {
            self.report(
                template.node.line,
                "this descriptor has an action that Weir does not know, so it cannot be checked",
            );
            return Vec::new();
        };
        let rules = domain.reach(shape);
        self.reached.extend(rules.iter().map(|rule| rule.id));
        if rules.is_empty() && template.node.get("limit").is_none() {
            self.report(template.node.line, self.rules.why_unreachable(name, shape));
        }
        rules
    }

    fn check_authz(&mut self, filter: &Node, routes: &[&Node]) {
        let named: Vec<_> = routes
            .iter()
            .filter_map(|route| route.get("context_extensions")?.get("domain"))
            .collect();
        for node in &named {
            let name = node.text().unwrap_or_default();
            if !self
                .rules
                .authz_domains
                .iter()
                .any(|domain| &**domain == name)
            {
                self.report(
                    node.line,
                    format!("the rules have no domain {name:?} with an `authz` block"),
                );
            }
            self.domains_in_use.insert(name.to_owned());
        }
        match &self.rules.authz_domains[..] {
            [only] => {
                self.domains_in_use.insert(only.to_string());
            }
            [_, _, ..] if named.is_empty() => self.report(
                filter.line,
                "several domains have `authz`, so routes need the context extension `domain`",
            ),
            _ => {}
        }
    }

    /// A domain that these files never name may be another Envoy's.
    fn report_unreached(&mut self) {
        for domain in self
            .domains_in_use
            .iter()
            .filter_map(|name| self.rules.domain(name.as_bytes()))
        {
            let Some(authz) = &domain.authz else { continue };
            for shape in authz.settings.shapes() {
                let rules = domain.reach(&shape);
                self.reached.extend(rules.iter().map(|rule| rule.id));
                let problem = || Problem {
                    location: authz.settings.location.clone(),
                    message: self.rules.why_unreachable(&domain.name, &shape),
                };
                self.problems.extend(rules.is_empty().then(problem));
            }
        }
        let unreached = self.rules.written().filter(|rule| {
            self.domains_in_use.contains(&*rule.domain) && !self.reached.contains(&rule.id)
        });
        let problem = |rule: &Rule| Problem {
            location: rule.location.clone(),
            message: format!("no descriptor that Envoy sends can match `{}`", rule.path),
        };
        self.problems.extend(unreached.map(problem));
    }
}
