//! Finds the listeners, routes and clusters in bootstraps, xDS resources, config dumps and Istio's patches.

use std::collections::HashMap;

use serde_json::Value;

use super::message::{Message, is_spelling};
use super::routes::Route;
use crate::yaml::Tree;

#[derive(Default)]
pub struct Survey<'a> {
    pub listeners: Vec<Listener<'a>>,
    pub network_filters: Vec<Message<'a>>,
    pub clusters: Named<'a>,
    /// A bootstrap with no CDS.
    pub has_all_clusters: bool,
    pub patches: Vec<Message<'a>>,
}

/// An HTTP connection manager, or what Istio's patches add to one.
pub struct Listener<'a> {
    pub manager: Option<Message<'a>>,
    pub filters: Vec<Filter<'a>>,
    pub routes: Vec<Route<'a>>,
    /// What refers to routes that are in none of the files.
    pub unseen_routes: Option<Message<'a>>,
}

pub struct Filter<'a> {
    pub name: &'a str,
    pub kind: &'a str,
    pub config: Message<'a>,
    /// Until a route says otherwise.
    pub is_disabled: bool,
}

#[derive(Default)]
pub struct Named<'a>(HashMap<&'a str, Vec<Message<'a>>>);

#[derive(Default)]
struct Finds<'a> {
    survey: Survey<'a>,
    managers: Vec<Message<'a>>,
    route_tables: Named<'a>,
    extensions: Named<'a>,
    patches: Vec<(Message<'a>, Place)>,
    /// That of the EnvoyFilter that is being visited.
    workload: Option<Value>,
}

/// The workload, context, port and server name that a patch is for, where it says.
#[derive(Clone, PartialEq)]
struct Place([Option<Value>; 4]);

impl Place {
    fn of(patch: Message, workload: Option<Value>) -> Self {
        let at = |path: &[&str]| {
            patch
                .get("match")?
                .path(path)
                .map(|value| value.0.to_json())
        };
        let context = at(&["context"]).filter(|context| context != "ANY");
        Self([
            workload,
            context,
            at(&["listener", "port_number"]),
            at(&["listener", "filter_chain", "sni"]),
        ])
    }

    /// One workload has several labels, so only two values for one label tell workloads apart.
    fn meets(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).all(|pair| match pair {
            (Some(Value::Object(own)), Some(Value::Object(other))) => own
                .iter()
                .all(|(name, value)| other.get(name).is_none_or(|other| other == value)),
            (Some(own), Some(other)) => own == other,
            _ => true,
        })
    }
}

impl Filter<'_> {
    pub fn is_rate_limit(&self) -> bool {
        self.kind.ends_with(".http.ratelimit.v3.RateLimit")
    }
}

impl<'a> Named<'a> {
    fn add(&mut self, resource: Message<'a>) {
        let name = resource.text("name").unwrap_or_default();
        self.0.entry(name).or_default().push(resource);
    }

    /// The files may be of several Envoys, so one in the same file comes first.
    pub fn get(&self, name: Message) -> Option<Message<'a>> {
        let all = self.0.get(name.as_text()?)?;
        let near = all
            .iter()
            .find(|found| found.location().file == name.location().file);
        near.or(all.first()).copied()
    }
}

impl<'a> Survey<'a> {
    pub fn of(trees: &'a [Tree]) -> Self {
        let mut finds = Finds::default();
        for document in trees.iter().flat_map(Tree::documents) {
            finds.visit("", Message(document));
        }
        let mut listeners: Vec<_> = finds
            .managers
            .iter()
            .map(|manager| finds.listener(*manager))
            .collect();
        listeners.extend(finds.patched_listeners());
        Self {
            listeners,
            ..finds.survey
        }
    }
}

impl<'a> Finds<'a> {
    fn visit(&mut self, field: &str, value: Message<'a>) {
        let is_field = |name| is_spelling(field, name);
        let (kind, message) = value.unpack();
        // A dump has the bootstrap's resources a second time, and those that are not in force.
        if kind.ends_with(".BootstrapConfigDump")
            || ["draining_state", "error_state"].into_iter().any(is_field)
        {
            return;
        }
        if let Some(target) = message.text("apply_to").filter(|_| message.has("patch")) {
            return self.visit_patch(target, message);
        }
        if message.has("config_patches") {
            self.workload = message
                .path(&["workload_selector", "labels"])
                .map(|labels| labels.0.to_json());
        }
        self.survey.has_all_clusters |= message.has("static_resources")
            && message.path(&["dynamic_resources", "cds_config"]).is_none();
        if message.has("http_filters") {
            self.managers.push(message);
        } else if kind.ends_with(".network.ratelimit.v3.RateLimit") {
            self.survey.network_filters.push(message);
        } else if message.has("virtual_hosts") {
            self.route_tables.add(message);
        } else if kind.ends_with(".TypedExtensionConfig") {
            self.extensions.add(message);
        } else if kind.ends_with(".cluster.v3.Cluster")
            || is_field("clusters") && message.has("name")
        {
            self.survey.clusters.add(message);
        } else {
            for item in message.0.items() {
                self.visit(field, Message(item));
            }
            for (field, value) in message.fields() {
                self.visit(field, value);
            }
        }
    }

    fn visit_patch(&mut self, target: &str, patch: Message<'a>) {
        let Some(value) = patch.path(&["patch", "value"]) else {
            return;
        };
        let is_added = patch
            .path(&["patch", "operation"])
            .and_then(Message::as_text)
            == Some("ADD");
        match target {
            "CLUSTER" if is_added => self.survey.clusters.add(value),
            "EXTENSION_CONFIG" => self.extensions.add(value),
            "HTTP_FILTER" | "VIRTUAL_HOST" | "HTTP_ROUTE" | "ROUTE_CONFIGURATION" => {
                self.survey.patches.push(patch);
                self.patches
                    .push((patch, Place::of(patch, self.workload.clone())));
            }
            _ => self.visit("", value),
        }
    }

    fn filter(&self, written: Message<'a>) -> Option<Filter<'a>> {
        let discovered = || {
            self.extensions
                .get(written.get("name")?)?
                .get("typed_config")
        };
        let (kind, config) = written.get("typed_config").or_else(discovered)?.unpack();
        Some(Filter {
            name: written.text("name").unwrap_or_default(),
            kind,
            config,
            is_disabled: written.is_set("disabled"),
        })
    }

    fn listener(&self, manager: Message<'a>) -> Listener<'a> {
        let mut tables = Vec::from_iter(manager.get("route_config"));
        let mut unseen_routes = manager.path(&["scoped_routes", "scoped_rds"]);
        let scopes = manager.get("scoped_routes");
        tables.extend(
            scopes
                .iter()
                .flat_map(|scopes| scopes.find("route_configuration")),
        );
        let scoped_names = scopes
            .iter()
            .flat_map(|scopes| scopes.find("route_configuration_name"));
        for name in scoped_names.chain(manager.path(&["rds", "route_config_name"])) {
            match self.route_tables.get(name) {
                Some(table) => tables.push(table),
                None => unseen_routes = Some(name),
            }
        }
        Listener {
            manager: Some(manager),
            filters: manager
                .list("http_filters")
                .filter_map(|filter| self.filter(filter))
                .collect(),
            unseen_routes: unseen_routes
                .or_else(|| tables.iter().find_map(|table| table.get("vhds"))),
            routes: tables.into_iter().flat_map(Route::all_in).collect(),
        }
    }

    /// One for each place that a filter is added to. Istio's own routes have no limits.
    fn patched_listeners(&self) -> Vec<Listener<'a>> {
        let mut places: Vec<Place> = Vec::new();
        for (patch, place) in &self.patches {
            if patch.text("apply_to") == Some("HTTP_FILTER") && !places.contains(place) {
                places.push(place.clone());
            }
        }
        // Where a patch is for another place, its lists are found to be read by no filter.
        let strays = self.patches.iter().map(|(_, place)| place);
        let strays: Vec<_> = strays
            .filter(|place| !places.iter().any(|known| known.meets(place)))
            .cloned()
            .collect();
        places
            .iter()
            .chain(&strays)
            .map(|place| self.patched_listener(place))
            .collect()
    }

    fn patched_listener(&self, place: &Place) -> Listener<'a> {
        let values = |target: &'static str| {
            let is_here = move |(patch, own): &&(Message, Place)| {
                patch.text("apply_to") == Some(target) && own.meets(place)
            };
            let patches = self.patches.iter().filter(is_here);
            patches.filter_map(|(patch, _)| patch.path(&["patch", "value"]))
        };
        let table = values("ROUTE_CONFIGURATION").next();
        let mut hosts: Vec<_> = values("VIRTUAL_HOST").map(Some).collect();
        if hosts.is_empty() {
            hosts.push(None);
        }
        let mut routes = Vec::new();
        for host in hosts {
            let own = values("HTTP_ROUTE").chain(host.iter().flat_map(|host| host.list("routes")));
            routes.extend(own.map(Some).chain([None]).map(|route| Route {
                table,
                host,
                route,
                share: None,
                is_unreachable: false,
            }));
        }
        Listener {
            manager: None,
            filters: values("HTTP_FILTER")
                .filter_map(|filter| self.filter(filter))
                .collect(),
            routes,
            unseen_routes: None,
        }
    }
}
