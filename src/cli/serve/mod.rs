//! `weir serve`: configure, bind, run, wait for a signal, drain.

pub(super) mod options;
mod parts;
mod sources;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::field::display;

pub use self::options::ServeOptions;
use super::compat::StatsPages;
use crate::background;
use crate::counters::Counters;
use crate::limiter::Limiter;
use crate::net::{Address, Listener};
use crate::server::{
    Budget, Grpc, Guard, Http, JsonApi, Readiness, StandardServices, Workers, admin_router,
    serve_http,
};
use crate::source::LiveRules;
use crate::telemetry::{Prometheus, logs};

/// For the last words to Redis, the audit log and the trace collector.
const SHUTDOWN_FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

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
    let limiter = tokio::select! {
        limiter = assemble(&options) => limiter?,
        _ = &mut stop => return Ok(()),
    };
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
        prometheus: prometheus.clone(),
    };
    let sites = bind_sites(&options, http, &stats_pages, &budget)?;
    let workers = start_workers(&options, &limiter, &readiness, &draining, budget)?;
    let upkeep = background::spawn("upkeep of counters", limiter.clone().run_upkeep());
    background::spawn(
        "upkeep of top keys",
        limiter.observer.clone().keep_forgetting(),
    );
    background::spawn("upkeep of metrics", prometheus.upkeep());
    if let Some(statsd) = options.compat.statsd.take() {
        background::spawn("statsd", statsd.keep_sending(move || stats_pages.stats()));
    }

    readiness.set(true).await;
    let address_of = |name| {
        let site = sites.iter().find(|site| site.name == name)?;
        Some(display(site.listener.address()))
    };
    tracing::info!(grpc = %grpc.address(), http = address_of("http"), admin = address_of("admin"), "serving");
    let mut serving = Vec::new();
    for site in sites {
        let port = serve_http(site.listener, site.router, draining.clone());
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
    upkeep.abort();
    let flushed = async { tokio::join!(limiter.leave(), limiter.observer.flush()) };
    let _ = timeout(SHUTDOWN_FLUSH_TIMEOUT, flushed).await;
    if let keys @ 1.. = limiter.counters().backlog().keys {
        tracing::warn!(keys, "stopping with hits that Redis has not heard of");
    }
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

/// Loads the rules and looks for Redis.
async fn assemble(options: &ServeOptions) -> Result<Arc<Limiter>> {
    let observer = Arc::new(options.observer()?);
    let backends = options.redis()?;
    let rules = LiveRules::new(observer.clone(), options.rule_defaults());
    sources::follow_rules(options, &rules).await?;
    if backends.is_empty() {
        tracing::warn!(
            "counting in memory: counts are per process, and start again with it. Replicas need --redis"
        );
    }
    let counters = Counters::start(options.counters()?, backends).await;
    counters.agree_on_secret().await;
    counters.load_overrides().await;
    Ok(Limiter::new(rules, observer, counters, options.limiter()))
}

fn bind(address: &Address, max_connections: usize) -> Result<Listener> {
    Listener::bind(address, max_connections).with_context(|| format!("cannot listen on {address}"))
}

/// An HTTP port.
struct Site {
    name: &'static str,
    listener: Listener,
    router: axum::Router,
}

fn bind_sites(
    options: &ServeOptions,
    http: Http,
    stats_pages: &StatsPages,
    budget: &Arc<Budget>,
) -> Result<Vec<Site>> {
    let (ports, compat, limiter) = (&options.ports, &options.compat, http.limiter.clone());
    let json = JsonApi {
        is_on: ports.http_json || ports.http.is_local(),
        limiter: limiter.clone(),
        style: options.answer_style(),
        budget: budget.clone(),
    };
    let mut sites = vec![("http", ports.http.clone(), http.router(json))];
    let default_admin = (!compat.as_ratelimit).then(|| Address::Tcp(([127, 0, 0, 1], 6070).into()));
    if let Some(address) = ports.admin.clone().or(default_admin) {
        let guard = Guard::new(
            &address,
            ports.admin_token.as_deref(),
            ports.admin_read_token.as_deref(),
        )?;
        sites.push((
            "admin",
            address,
            admin_router(limiter, guard, budget.clone()),
        ));
    }
    let open = |(name, address, router)| {
        let listener = bind(&address, budget.http_connections())?;
        anyhow::Ok(Site {
            name,
            listener,
            router,
        })
    };
    let mut sites = sites.into_iter().map(open).collect::<Result<Vec<_>>>()?;

    // envoyproxy/ratelimit serves on without these.
    let pages = || stats_pages.clone();
    let debug = compat
        .debug
        .clone()
        .map(|address| ("debug", address, pages().debug_router()));
    let metrics = compat
        .metrics
        .clone()
        .map(|(address, path)| ("metrics", address, pages().metrics_router(&path)));
    for site in debug.into_iter().chain(metrics) {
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
