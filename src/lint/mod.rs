//! `weir check --envoy`: do an Envoy config and the rules fit together, and can a client get round them?

mod authz;
mod inputs;
mod istio;
mod leases;
mod message;
mod module;
mod origin;
mod reach;
mod routes;
mod service;
mod spellings;
mod survey;
mod template;

use std::collections::HashSet;

use self::message::Message;
use self::origin::Position;
use self::reach::Reach;
use self::routes::{Call, Route};
use self::survey::{Filter, Listener, Survey};
use self::template::Template;
use crate::finding::{self, Finding, Id};
use crate::problem::{Location, Problem, Problems};
use crate::rules::{Domain, Rule, Rules};
use crate::yaml::{Tree, manifest};

/// A descriptor that a route sends, and the rules that it can match.
struct Sent<'a> {
    template: Template<'a>,
    domain: &'a Domain,
    rules: std::rc::Rc<[&'a Rule]>,
}

/// All that one filter sends for one route.
struct CallSite<'a> {
    listener: &'a Listener<'a>,
    filter: &'a Filter<'a>,
    route: &'a Route<'a>,
    call: &'a Call<'a>,
    sent: Vec<Sent<'a>>,
}

struct Linter<'a> {
    survey: &'a Survey<'a>,
    rules: &'a Rules,
    /// Weir sends X-RateLimit headers.
    sends_headers: bool,
    reach: Reach<'a>,
    /// The `rate_limits` lists that Envoy reads, or passes over only for a more specific one.
    heeded: HashSet<Message<'a>>,
    findings: Vec<Finding>,
}

/// The files, by name and content, are read as one config.
pub fn check(
    files: &[(String, Vec<u8>)],
    rules: &Rules,
    sends_headers: bool,
) -> Result<Vec<Finding>, Problems> {
    let trees = parse(files)?;
    let survey = Survey::of(&trees);
    let mut linter = Linter {
        survey: &survey,
        rules,
        sends_headers,
        reach: Reach::new(rules),
        heeded: HashSet::new(),
        findings: Vec::new(),
    };
    let mut calls_weir = !survey.network_filters.is_empty();
    for filter in &survey.network_filters {
        linter.check_network_filter(*filter);
    }
    for listener in &survey.listeners {
        calls_weir |= linter.check_listener(listener);
    }
    if let Some((name, _)) = files.first().filter(|_| !calls_weir) {
        let location = Problem::in_file(name, "").location;
        let message = "there is no rate limit filter, no ext_authz filter with a v3 `typed_config`, and no module of Weir's";
        return Ok(vec![Id::NoFilter.error(location, message)]);
    }
    for listener in &survey.listeners {
        linter
            .findings
            .extend(routes::unheeded(listener, &linter.heeded));
    }
    for patch in &survey.patches {
        linter
            .findings
            .extend(istio::patches_nothing(*patch).or(istio::misplaced_filter(*patch)));
    }
    linter.findings.extend(linter.reach.findings());
    Ok(finding::sorted(linter.findings))
}

/// With the configs that their manifests hold.
fn parse(files: &[(String, Vec<u8>)]) -> Result<Vec<Tree>, Problems> {
    let (mut trees, mut problems) = (Vec::new(), Vec::new());
    for (name, bytes) in files {
        let tree = match Tree::parse(name, bytes) {
            Ok(tree) => tree,
            Err(problem) => {
                problems.push(problem);
                continue;
            }
        };
        let manifests = tree
            .documents()
            .filter(|document| manifest::kind(*document).is_some());
        for held in manifests.flat_map(manifest::held_files) {
            match held.parse() {
                Ok(inner) => trees.push(inner),
                Err(problem) if held.contains("type.googleapis.com/envoy") => {
                    problems.push(problem)
                }
                Err(_) => {}
            }
        }
        trees.push(tree);
    }
    if problems.is_empty() {
        Ok(trees)
    } else {
        Err(Problems::sorted(problems))
    }
}

impl<'a> Linter<'a> {
    /// Returns whether it calls Weir.
    fn check_listener(&mut self, listener: &'a Listener<'a>) -> bool {
        // Beside the module, an ext_authz filter is some other service's.
        let has_module = self.check_module(listener);
        let authorizes = has_module || self.check_authz(listener);
        let filters: Vec<_> = listener
            .filters
            .iter()
            .filter(|filter| filter.is_rate_limit())
            .collect();
        if filters.is_empty() && !authorizes {
            return false;
        }
        self.findings
            .extend(listener.manager.and_then(service::burst_limits));
        if let Some(name) = listener
            .unseen_routes
            .filter(|_| has_module || !filters.is_empty())
        {
            let message = "its routes are not in these files: give them, or Envoy's /config_dump, with another --envoy";
            self.findings
                .push(Id::Unchecked.note(name.location(), message));
        }
        let mut callers = HashSet::new();
        let mut unlimited = Vec::new();
        for route in &listener.routes {
            let calls: Vec<_> = filters.iter().map(|filter| route.call(filter)).collect();
            for (filter, call) in filters.iter().zip(&calls) {
                self.heeded
                    .extend(call.lists.iter().chain(&call.overridden));
                if !call.lists.is_empty() {
                    callers.insert(filter.config);
                    self.check_call(listener, filter, route, call);
                }
            }
            self.findings
                .extend(routes::double_charge(&filters, &calls));
            if !authorizes && listener.manager.is_some() && route.is_unlimited(&calls) {
                unlimited.push(route);
            }
        }
        if !callers.is_empty() {
            self.findings.extend(routes::unlimited(&unlimited));
        }
        for filter in filters {
            self.check_filter(filter.config);
            self.findings.extend(service::duplicate_headers(
                filter.config,
                self.sends_headers,
            ));
            if listener.unseen_routes.is_some() {
                self.reach
                    .give_up_on(filter.config.text("domain").unwrap_or_default());
            } else if !callers.contains(&filter.config) {
                let message = "no route in these files has `rate_limits` that this filter reads, so it never calls Weir";
                self.findings
                    .push(Id::NeverCalls.error(filter.config.location(), message));
            }
        }
        true
    }

    fn check_filter(&mut self, config: Message<'a>) {
        let service = config.path(&["rate_limit_service", "grpc_service"]);
        self.findings
            .extend(service::check_cluster(self.survey, service));
        self.findings.extend(service::check_rate_limit(config));
    }

    fn check_network_filter(&mut self, config: Message<'a>) {
        self.check_filter(config);
        let Some(domain) = self.domain(config.get("domain"), config.location()) else {
            return;
        };
        for descriptor in config.list("descriptors") {
            self.reach
                .follow(&Template::of_network_filter(descriptor), domain);
        }
    }

    fn domain(&mut self, name: Option<Message>, holder: Location) -> Option<&'a Domain> {
        let text = name.and_then(Message::as_text).unwrap_or_default();
        let domain = self.rules.domain(text.as_bytes());
        if domain.is_none() {
            let location = name.map_or(holder, Message::location);
            self.findings
                .push(Id::UnknownDomain.error(location, self.rules.why_no_domain(text)));
        }
        domain
    }

    fn check_call(&mut self, listener: &Listener, filter: &Filter, route: &Route, call: &Call<'a>) {
        let Some(domain) = self.domain(call.domain, filter.config.location()) else {
            return;
        };
        let asks = call
            .templates()
            .filter(|template| !template.returns_lease());
        let follow = |template: Template<'a>| Sent {
            rules: self.reach.follow(&template, domain),
            template,
            domain,
        };
        let site = CallSite {
            listener,
            filter,
            route,
            call,
            sent: asks.map(follow).collect(),
        };
        self.findings.extend(inputs::check(&site));
        self.findings.extend(spellings::check(&site));
        self.findings.extend(leases::check(&site));
    }
}

impl CallSite<'_> {
    fn position(&self) -> Position<'_> {
        Position {
            listener: self.listener,
            filter: self.filter,
            route: self.route,
        }
    }

    /// Those that can match a limit.
    fn limited(&self) -> impl Iterator<Item = &Sent<'_>> {
        let has_limit = |sent: &&Sent| sent.rules.iter().any(|rule| !rule.effect.limits.is_empty());
        self.sent.iter().filter(has_limit)
    }
}
