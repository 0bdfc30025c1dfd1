//! Weir's dynamic module, which builds descriptors as ext_authz does.

use super::Linter;
use super::message::Message;
use super::origin::{Origin, Position};
use super::survey::{Filter, Listener};
use crate::finding::Id;

fn is_weirs(filter: &&Filter) -> bool {
    let module = filter.config.get("dynamic_module_config");
    let names = module
        .into_iter()
        .flat_map(|module| [module.find("name"), module.find("filename")].concat());
    filter.kind.ends_with(".DynamicModuleFilter")
        && names
            .chain(filter.config.get("filter_name"))
            .any(|name| name.as_text().is_some_and(|name| name.contains("weir")))
}

/// Of the filter, or of a route.
fn settings(config: Message) -> Option<Message> {
    config.path(&["filter_config", "value"])
}

impl<'a> Linter<'a> {
    /// Returns whether the listener has it.
    pub(super) fn check_module(&mut self, listener: &'a Listener<'a>) -> bool {
        let filters: Vec<_> = listener.filters.iter().filter(is_weirs).collect();
        for filter in &filters {
            let forged = listener.forged_address();
            self.findings.extend(
                forged.map(|message| Id::ForgedAddress.error(filter.config.location(), message)),
            );
            for route in &listener.routes {
                self.check_module_route(Position {
                    listener,
                    filter,
                    route,
                });
            }
        }
        !filters.is_empty()
    }

    fn check_module_route(&mut self, position: Position) {
        let Position { filter, route, .. } = position;
        let (is_off, configs) = route.configs(filter);
        if is_off {
            return;
        }
        let own = settings(filter.config);
        let levels = || {
            configs
                .first()
                .copied()
                .and_then(settings)
                .into_iter()
                .chain(own)
        };
        if let Some(text) = levels().find(|settings| settings.as_text().is_some()) {
            let message = "the module's config is checked only where it is a Struct";
            return self
                .findings
                .push(Id::Unchecked.note(text.location(), message));
        }
        self.follow_authz(
            levels().find_map(|settings| settings.get("domain")),
            filter,
            route,
        );

        for name in ["account_header", "plan_header"] {
            if let Some(field) = own.and_then(|own| own.get(name))
                && let Some(header) = field.as_text()
                && position.origin(header) == Origin::Client
            {
                self.findings
                    .push(Id::ForgedIdentity.error(field.location(), Origin::why_forged(header)));
            }
        }
    }
}
