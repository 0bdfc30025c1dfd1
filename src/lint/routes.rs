//! Which domain and which `rate_limits` a filter uses for a route.

use std::collections::HashSet;

use super::message::Message;
use super::survey::{Filter, Listener};
use super::template::Template;
use crate::finding::{Finding, Id};

/// A part is absent where a patch leaves it to Istio.
#[derive(Clone, Copy)]
pub struct Route<'a> {
    pub table: Option<Message<'a>>,
    pub host: Option<Message<'a>>,
    pub route: Option<Message<'a>>,
    /// One of its weighted clusters.
    pub share: Option<Message<'a>>,
    pub is_unreachable: bool,
}

#[derive(Default)]
pub struct Call<'a> {
    pub domain: Option<Message<'a>>,
    /// With none, there is no call.
    pub lists: Vec<Message<'a>>,
    /// Less specific lists, which give way to those as they are meant to.
    pub overridden: Vec<Message<'a>>,
    /// The lists are a route's or a virtual host's own, so only items of this stage count.
    pub stage: Option<f64>,
    pub is_turned_off: bool,
}

impl<'a> Call<'a> {
    pub fn templates(&self) -> impl Iterator<Item = Template<'a>> {
        let items = self.lists.iter().flat_map(|list| list.items());
        items
            .filter(|item| self.stage.is_none_or(|wanted| wanted == stage(*item)))
            .map(Template::new)
    }
}

fn stage(message: Message) -> f64 {
    message.number("stage").unwrap_or(0.0)
}

fn rate_limits(holder: Message<'_>) -> Option<Message<'_>> {
    holder
        .get("rate_limits")
        .filter(|list| list.items().next().is_some())
}

/// Out of its `FilterConfig`, if it is in one, with whether that turns the filter off.
fn unwrap(entry: Message<'_>) -> (&str, Option<Message<'_>>, bool) {
    let (kind, config) = entry.unpack();
    if !kind.ends_with(".FilterConfig") {
        return (kind, Some(config), config.is_set("disabled"));
    }
    let inner = config
        .get("config")
        .map(Message::unpack)
        .filter(|(kind, _)| !kind.is_empty());
    (
        inner.map_or("", |(kind, _)| kind),
        inner.map(|(_, config)| config),
        config.is_set("disabled"),
    )
}

impl<'a> Route<'a> {
    pub fn all_in(table: Message<'a>) -> Vec<Self> {
        let mut routes = Vec::new();
        for host in table.list("virtual_hosts") {
            let matched = host
                .get("matcher")
                .into_iter()
                .flat_map(|matcher| matcher.find("typed_config"));
            let matched = matched.map(Message::unpack).flat_map(|(kind, action)| {
                action
                    .list("routes")
                    .chain(kind.ends_with(".Route").then_some(action))
            });
            let mut is_unreachable = false;
            for route in host.list("routes").chain(matched) {
                let shares = route.path(&["route", "weighted_clusters", "clusters"]);
                let shares = shares.into_iter().flat_map(Message::items).map(Some);
                let whole = route
                    .path(&["route", "weighted_clusters"])
                    .is_none()
                    .then_some(None);
                routes.extend(shares.chain(whole).map(|share| Self {
                    table: Some(table),
                    host: Some(host),
                    route: Some(route),
                    share,
                    is_unreachable,
                }));
                let takes_all = |matcher: Message| {
                    matcher.fields().count() == 1 && matcher.text("prefix") == Some("/")
                };
                is_unreachable |= host.has("routes") && route.get("match").is_some_and(takes_all);
            }
        }
        routes
    }

    /// The most specific first.
    fn filter_entries(self) -> impl Iterator<Item = (&'a str, Message<'a>)> {
        let levels = [self.share, self.route, self.host, self.table]
            .into_iter()
            .flatten();
        levels
            .filter_map(|level| level.get("typed_per_filter_config"))
            .flat_map(Message::fields)
    }

    /// Whether the filter is off for this route, and its configs, the most specific first.
    pub fn configs(self, filter: &Filter) -> (bool, Vec<Message<'a>>) {
        let entries = self
            .filter_entries()
            .filter(|(name, _)| *name == filter.name);
        let entries: Vec<_> = entries.map(|(_, entry)| unwrap(entry)).collect();
        let is_off = entries
            .first()
            .map_or(filter.is_disabled, |(.., is_off)| *is_off);
        (
            is_off,
            entries
                .into_iter()
                .filter_map(|(_, config, _)| config)
                .collect(),
        )
    }

    fn forwards(self) -> bool {
        self.route
            .is_none_or(|route| !route.has("direct_response") && !route.has("redirect"))
    }

    fn own_list(self) -> Option<Message<'a>> {
        rate_limits(self.route?.get("route")?)
    }

    pub fn call(self, filter: &Filter<'a>) -> Call<'a> {
        let (is_turned_off, configs) = self.configs(filter);
        let config = configs.first().copied();
        let domain = config
            .filter(|config| config.text("domain").is_some())
            .unwrap_or(filter.config);
        let mut call = Call {
            domain: domain.get("domain"),
            is_turned_off,
            ..Call::default()
        };
        let (own, of_host) = (self.own_list(), self.host.and_then(rate_limits));
        let embedded = configs
            .iter()
            .copied()
            .chain([filter.config])
            .filter_map(rate_limits);
        if !self.forwards() || self.is_unreachable {
            return call;
        }
        if is_turned_off {
            call.overridden = embedded.chain(own).chain(of_host).collect();
            return call;
        }
        call.overridden = embedded.collect();
        if let Some(list) = config
            .and_then(rate_limits)
            .or_else(|| rate_limits(filter.config))
        {
            call.lists.push(list);
            return call;
        }
        let includes = self
            .route
            .and_then(|route| route.get("route"))
            .is_some_and(|action| action.is_set("include_vh_rate_limits"));
        let option = config
            .map(|config| config.choice("vh_rate_limits", &["OVERRIDE", "INCLUDE", "IGNORE"]));
        let takes_host =
            includes || option == Some("INCLUDE") || own.is_none() && option != Some("IGNORE");
        call.is_turned_off = own.is_none() && !takes_host;
        call.overridden.extend(of_host.filter(|_| !takes_host));
        call.stage = Some(stage(filter.config));
        let lists = own.into_iter().chain(of_host.filter(|_| takes_host));
        call.lists = lists
            .filter(|list| list.items().any(|item| stage(item) == stage(filter.config)))
            .collect();
        call
    }

    /// Nothing limits it, and nothing says that this is meant. Envoy's own refusals need no limit.
    pub fn is_unlimited(self, calls: &[Call]) -> bool {
        let status = self
            .route
            .and_then(|route| route.get("direct_response")?.number("status"));
        !self.is_unreachable
            && status < Some(400.0)
            && calls
                .iter()
                .all(|call| call.lists.is_empty() && !call.is_turned_off)
    }
}

pub fn unlimited(routes: &[&Route]) -> Option<Finding> {
    let first = routes.first()?;
    let why = if first.forwards() {
        "no `rate_limits` apply to it"
    } else {
        "Envoy limits no direct response or redirect"
    };
    let others = match routes.len() - 1 {
        0 => String::new(),
        more => format!(", and nor do {more} more"),
    };
    let message = format!("this route never calls Weir{others}: {why}");
    Some(Id::UnlimitedRoute.note(first.route?.location(), message))
}

/// Lists that no filter reads for any route.
pub fn unheeded<'a>(listener: &Listener<'a>, heeded: &HashSet<Message<'a>>) -> Vec<Finding> {
    let mut findings = Vec::new();
    let has_local_filter = listener
        .filters
        .iter()
        .any(|filter| filter.kind.ends_with(".LocalRateLimit"));
    let filters = || {
        listener
            .filters
            .iter()
            .filter(|filter| filter.is_rate_limit())
    };
    for route in &listener.routes {
        let mut report = |list: Option<Message<'a>>, why: &str| {
            let why = if filters().next().is_none() {
                "this listener has no rate limit filter"
            } else if route.is_unreachable {
                "an earlier route takes every request"
            } else if route.forwards() {
                why
            } else {
                "it limits no direct response or redirect"
            };
            if let Some(list) = list.filter(|list| !heeded.contains(list)) {
                let message = format!("Envoy never reads this: {why}");
                findings.push(Id::IgnoredActions.error(list.location(), message));
            }
        };
        for (name, entry) in route.filter_entries() {
            let (kind, config, _) = unwrap(entry);
            if kind.ends_with(".RateLimitPerRoute") {
                let is_misnamed = filters().all(|filter| filter.name != name);
                let domain = config
                    .and_then(|config| config.get("domain"))
                    .filter(|_| is_misnamed);
                report(
                    config.and_then(rate_limits).or(domain),
                    &format!("no rate limit filter is named {name:?}"),
                );
            }
        }
        // That filter reads the others too.
        if has_local_filter {
            continue;
        }
        let why = if filters().any(|filter| route.call(filter).stage.is_some()) {
            "no filter has their `stage`"
        } else {
            "those of RateLimitPerRoute, or of the filter itself, take their place"
        };
        report(route.own_list(), why);
        report(route.host.and_then(rate_limits), why);
    }
    findings.dedup_by(|a, b| a.location == b.location);
    findings
}

pub fn double_charge(filters: &[&Filter], calls: &[Call]) -> Option<Finding> {
    let domain = |call: &Call| call.domain.and_then(Message::as_text).map(String::from);
    for (index, (filter, call)) in filters.iter().zip(calls).enumerate() {
        let repeats = |earlier: &Call| {
            let shares =
                |template: Template| earlier.templates().any(|other| other.item == template.item);
            domain(earlier) == domain(call) && call.templates().any(shares)
        };
        if calls[..index].iter().any(repeats) {
            let message = "an earlier filter sends the same descriptors, so each request is charged twice: give each filter a name and a RateLimitPerRoute of its own";
            return Some(Id::DoubleCharge.error(filter.config.location(), message));
        }
    }
    None
}
