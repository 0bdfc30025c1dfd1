//! The ext_authz filter, whose descriptors Weir builds itself.

use super::message::Message;
use super::survey::{Filter, Listener};
use super::{Linter, routes, service};
use crate::finding::Id;
use crate::rules::Domain;

const NO_AUTHZ: &str = "no domain has an `authz` block, so Weir would refuse every request";

impl<'a> Linter<'a> {
    /// Returns whether the listener has one that calls Weir.
    pub(super) fn check_authz(&mut self, listener: &'a Listener<'a>) -> bool {
        let cluster = |filter: &Filter<'a>| filter.config.find("cluster_name").first()?.as_text();
        let limiter = listener
            .filters
            .iter()
            .find(|filter| filter.is_rate_limit());
        let is_weirs = |filter: &&Filter<'a>| {
            filter.kind.ends_with(".http.ext_authz.v3.ExtAuthz")
                && filter.config.has("grpc_service")
                && limiter.is_none_or(|limiter| cluster(limiter) == cluster(filter))
        };
        let Some(filter) = listener.filters.iter().find(is_weirs) else {
            return false;
        };
        if self.rules.authz_domains.is_empty() {
            // Beside rate limit filters, it is some other service's.
            let mut filters = self
                .survey
                .listeners
                .iter()
                .flat_map(|listener| &listener.filters);
            if filters.any(Filter::is_rate_limit) {
                return false;
            }
            self.findings
                .push(Id::UnknownDomain.error(filter.config.location(), NO_AUTHZ));
            return true;
        }
        self.findings.extend(service::check_cluster(
            self.survey,
            filter.config.get("grpc_service"),
        ));
        self.findings
            .extend(service::check_ext_authz(filter.config));
        if listener.unseen_routes.is_some() {
            return true;
        }
        for route in &listener.routes {
            self.check_authz_route(filter, route);
        }
        true
    }

    fn check_authz_route(&mut self, filter: &Filter, route: &routes::Route) {
        let (is_off, configs) = route.configs(filter);
        if is_off {
            return;
        }
        let named = configs
            .iter()
            .find_map(|config| config.path(&["check_settings", "context_extensions", "domain"]));
        let Some(domain) = self.follow_authz(named, filter, route) else {
            return;
        };
        if domain
            .authz
            .as_ref()
            .is_some_and(|authz| authz.takes_leases)
        {
            let message = format!(
                "ext_authz cannot return the leases of {:?}, so Weir would refuse every request",
                domain.name
            );
            self.findings
                .push(Id::LeaseNotReturned.error(filter.config.location(), message));
        }
    }

    /// For a route of a filter whose descriptors Weir builds, and the domain that it names, if any.
    pub(super) fn follow_authz(
        &mut self,
        named: Option<Message>,
        filter: &Filter,
        route: &routes::Route,
    ) -> Option<&'a Domain> {
        let name = match (named, &self.rules.authz_domains[..]) {
            (Some(name), _) => name.as_text().unwrap_or_default(),
            (None, [only]) => only,
            (None, []) => {
                self.findings
                    .push(Id::UnknownDomain.error(filter.config.location(), NO_AUTHZ));
                return None;
            }
            (None, _) => {
                let message = "several domains have `authz`, so each route must name its `domain`, for ext_authz as a context extension";
                self.findings
                    .push(Id::UnknownDomain.error(route.route?.location(), message));
                return None;
            }
        };
        let domain = self
            .rules
            .domain(name.as_bytes())
            .filter(|domain| domain.authz.is_some());
        match domain {
            Some(domain) => self.reach.follow_authz(domain),
            None => {
                let message = format!("the rules have no domain {name:?} with an `authz` block");
                self.findings.push(
                    Id::UnknownDomain.error(named.unwrap_or(filter.config).location(), message),
                );
            }
        }
        domain
    }
}
