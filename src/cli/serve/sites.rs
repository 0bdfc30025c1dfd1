//! The HTTP ports, and what each serves.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::ServeOptions;
use crate::cli::compat::StatsPages;
use crate::net::{Address, Listener};
use crate::server::{Budget, Guard, Http, JsonApi, admin_router};

pub struct Site {
    pub name: &'static str,
    pub address: Address,
    pub router: axum::Router,
}

impl ServeOptions {
    /// `None` if there is no admin port.
    pub fn admin_guard(&self) -> Result<Option<(Address, Guard)>> {
        let ports = &self.ports;
        let default =
            (!self.compat.as_ratelimit).then(|| Address::Tcp(([127, 0, 0, 1], 6070).into()));
        let Some(address) = ports.admin.clone().or(default) else {
            return Ok(None);
        };
        let (token, read_token) = (&ports.admin_token, &ports.admin_read_token);
        let guard = Guard::new(&address, token.as_deref(), read_token.as_deref())?;
        Ok(Some((address, guard)))
    }

    pub fn sites(&self, http: Http, budget: &Arc<Budget>) -> Result<Vec<Site>> {
        let limiter = http.limiter.clone();
        let json = JsonApi {
            is_on: self.ports.http_json || self.ports.http.is_local(),
            limiter: limiter.clone(),
            style: self.answer_style(),
            budget: budget.clone(),
        };
        let mut sites = vec![Site {
            name: "http",
            address: self.ports.http.clone(),
            router: http.router(json),
        }];
        if let Some((address, guard)) = self.admin_guard()? {
            sites.push(Site {
                name: "admin",
                address,
                router: admin_router(limiter, guard, budget.clone()),
            });
        }
        Ok(sites)
    }

    /// envoyproxy/ratelimit's.
    pub(super) fn compat_sites(&self, pages: &StatsPages) -> Vec<Site> {
        let debug = self.compat.debug.clone().map(|address| Site {
            name: "debug",
            address,
            router: pages.clone().debug_router(),
        });
        let metrics = self.compat.metrics.clone().map(|(address, path)| Site {
            name: "metrics",
            address,
            router: pages.clone().metrics_router(&path),
        });
        debug.into_iter().chain(metrics).collect()
    }
}

pub fn bind(address: &Address, max_connections: usize) -> Result<Listener> {
    Listener::bind(address, max_connections).with_context(|| format!("cannot listen on {address}"))
}
