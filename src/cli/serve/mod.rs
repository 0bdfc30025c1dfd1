//! `weir serve`: configure, bind, run, wait for a signal, drain.

mod options;
mod parts;
mod rule_server;
mod service;
mod sites;
mod sources;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::field::display;

pub use self::options::ServeOptions;
pub use self::service::{Prepared, Service};
pub use self::sites::{Site, bind};
use self::sources::Sources;
use super::compat::StatsPages;
use crate::background;
use crate::limiter::Limiter;
use crate::net::Listener;
use crate::server::{Budget, Grpc, Http, Readiness, StandardServices, Workers, serve_http};
use crate::telemetry::{Prometheus, logs};

pub fn run(options: ServeOptions) -> Result<ExitCode> {
    let logs = logs::install(options.telemetry.log_level, options.telemetry.log_format);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(serve(options));
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    if let Err(error) = outcome {
        logs.print_error(&error);
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}

async fn serve(mut options: ServeOptions) -> Result<()> {
    for warning in &options.compat.warnings {
        tracing::warn!("{warning}");
    }
    let prometheus = Prometheus::install(options.telemetry.region.clone())?;
    let budget = options.budget()?;
    let mut stop = std::pin::pin!(told_to_stop(options.process.drain_delay)?);
    let service = tokio::select! {
        service = start(&options, &prometheus) => service?,
        _ = &mut stop => return Ok(()),
    };
    let limiter = service.limiter.clone();
    let readiness = Readiness::default();
    let draining = CancellationToken::new();
    let stats_pages = StatsPages {
        limiter: limiter.clone(),
        prometheus: prometheus.clone(),
    };

    let grpc = bind(&options.ports.grpc, budget.grpc_connections())?;
    let http = Http {
        limiter: limiter.clone(),
        readiness: readiness.clone(),
        prometheus,
    };
    let sites = bind_sites(&options, http, &stats_pages, &budget)?;
    let workers = start_workers(&options, &limiter, &readiness, &draining, budget)?;
    if let Some(statsd) = options.compat.statsd.take() {
        background::spawn("statsd", statsd.keep_sending(move || stats_pages.stats()));
    }

    readiness.set(true).await;
    let address_of = |name| {
        let (_, listener) = sites.iter().find(|(site, _)| site.name == name)?;
        Some(display(listener.address()))
    };
    tracing::info!(grpc = %grpc.address(), http = address_of("http"), admin = address_of("admin"), "serving");
    let mut serving = Vec::new();
    for (site, listener) in sites {
        let port = serve_http(listener, site.router, draining.clone());
        serving.push(background::spawn(site.name, port));
    }
    let until_unready = async {
        let delay = stop.await;
        tracing::info!("shutting down");
        readiness.set(false).await;
        sleep(delay).await;
    };
    tokio::select! {
        () = until_unready => {}
        () = workers.accept_from(&grpc) => {}
    }

    drop(grpc);
    draining.cancel();
    let drained = async { tokio::join!(workers.finish(), join_all(serving)) };
    if timeout(options.process.drain_timeout, drained)
        .await
        .is_err()
    {
        tracing::warn!("some connections were still open at --drain-timeout");
    }
    service.stop().await;
    Ok(())
}

/// Yields how long to go on serving. Whoever presses Ctrl-C has no load balancer to wait for.
fn told_to_stop(drain_delay: Duration) -> Result<impl Future<Output = Duration>> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => drain_delay,
            _ = interrupt.recv() => Duration::ZERO,
        }
    })
}

async fn start(options: &ServeOptions, prometheus: &Prometheus) -> Result<Service> {
    let mut hangup = signal(SignalKind::hangup())?;
    let prepared = Prepared::new(options)?;
    let sources = prepared.sources.clone();
    background::spawn("SIGHUP", async move {
        while hangup.recv().await.is_some() {
            sources.reload_files();
        }
    });
    prepared.sources.wait_for_rules(options).await?;
    Ok(prepared.start(options, prometheus).await)
}

fn bind_sites(
    options: &ServeOptions,
    http: Http,
    stats_pages: &StatsPages,
    budget: &Arc<Budget>,
) -> Result<Vec<(Site, Listener)>> {
    let open = |site: Site| {
        bind(&site.address, budget.http_connections()).map(|listener| (site, listener))
    };
    let sites = options.sites(http, budget)?.into_iter();
    let mut sites = sites.map(open).collect::<Result<Vec<_>>>()?;
    // envoyproxy/ratelimit serves on without these.
    for site in options.compat_sites(stats_pages) {
        match open(site) {
            Ok(site) => sites.push(site),
            Err(error) => tracing::error!("{error:#}"),
        }
    }
    Ok(sites)
}

fn start_workers(
    options: &ServeOptions,
    limiter: &Arc<Limiter>,
    readiness: &Readiness,
    draining: &CancellationToken,
    budget: Arc<Budget>,
) -> Result<Workers> {
    let (limiter, draining) = (limiter.clone(), draining.clone());
    let standard = StandardServices::new(readiness)?;
    let style = options.answer_style();
    let max_connection_age = options.ports.max_connection_age;
    let tls = options.grpc_tls()?;
    if let Some(tls) = &tls {
        background::spawn("following the TLS files", tls.clone().follow_files());
    }
    let grpc = move || Grpc {
        limiter: limiter.for_this_thread(),
        standard: standard.clone(),
        tls: tls.clone(),
        style: style.clone(),
        budget: budget.clone(),
        max_connection_age,
        draining: draining.clone(),
    };
    Ok(Workers::start(options.workers(), grpc)?)
}
