//! `weir serve`: configure, bind, run, wait for a signal, drain.

use std::process::ExitCode;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::options::ServeOptions;
use crate::limiter::{Limiter, Shared};
use crate::net::{Address, Listener};
use crate::server::{Grpc, Http, Readiness, StandardServices, Workers, serve_http};
use crate::source::{FileWatch, Files, LiveRules};
use crate::store::Store;
use crate::store::redis::{Redis, RedisStore};
use crate::telemetry::{Prometheus, logs};

const MAX_GRPC_CONNECTIONS: usize = 8192;
const MAX_HTTP_CONNECTIONS: usize = 1024;
/// For the last words to Redis, after the last call.
const FAREWELL: Duration = Duration::from_secs(2);

pub async fn run(options: ServeOptions) -> Result<ExitCode> {
    let process = &options.process;
    logs::install(process.log_level, process.log_format);
    let prometheus = Prometheus::install(process.region.clone())?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let rules = follow_rules(&options)?;
    let (redis, tls) = (options.store.redis()?, options.grpc_tls.load()?);

    let grpc_listener = bind("--grpc", &options.grpc, MAX_GRPC_CONNECTIONS)?;
    let http_listener = bind("--http", &options.http, MAX_HTTP_CONNECTIONS)?;

    let shared = Shared::new(rules, options.limiter());
    let redis = match redis {
        Some(settings) => Some(Redis::start(settings).await),
        None => None,
    };
    if redis.is_none() {
        tracing::warn!("counting in memory: counts are per process, and start again with it. Replicas need --redis");
    }
    let limiter = new_limiter(&shared, &redis);
    let (readiness, draining) = (Readiness::default(), CancellationToken::new());
    let workers = Workers::start(process.workers(), {
        let (redis, tls, draining) = (redis.clone(), tls.clone(), draining.clone());
        let (standard, headers) = (StandardServices::new(&readiness)?, options.headers);
        move || Grpc {
            limiter: new_limiter(&shared, &redis),
            standard: standard.clone(),
            tls: tls.clone(),
            headers,
            draining: draining.clone(),
        }
    })?;
    tokio::spawn(prometheus.upkeep());
    tokio::spawn(limiter.clone().keep_writing_back());
    let roster = tokio::spawn(limiter.clone().keep_counting_replicas());
    if let Some(tls) = tls {
        tokio::spawn(tls.follow_files());
    }

    readiness.set(true).await;
    tracing::info!(grpc = %grpc_listener.address(), http = %http_listener.address(), "serving");
    let http = Http { limiter: limiter.clone(), readiness: readiness.clone(), prometheus, headers: options.headers };
    let http = tokio::spawn(serve_http(http_listener, http.router(), draining.clone()));
    let told_to_stop = async {
        // Whoever presses Ctrl-C has no load balancer to wait for.
        let delay = tokio::select! {
            _ = terminate.recv() => process.drain_delay,
            _ = interrupt.recv() => Duration::ZERO,
        };
        tracing::info!("shutting down");
        readiness.set(false).await;
        sleep(delay).await;
    };
    tokio::select! {
        () = told_to_stop => {}
        () = workers.accept_from(&grpc_listener) => {}
    }

    drop(grpc_listener);
    draining.cancel();
    if timeout(process.drain_timeout, async { tokio::join!(workers.finish(), http) }).await.is_err() {
        tracing::warn!("some connections were still open at --drain-timeout");
    }
    roster.abort();
    let _ = timeout(FAREWELL, async { tokio::join!(limiter.write_back(), limiter.leave_roster()) }).await;
    redis.inspect(|redis| redis.health.close());
    Ok(ExitCode::SUCCESS)
}

fn bind(flag: &str, address: &Address, max_connections: usize) -> Result<Listener> {
    Listener::bind(address, max_connections).with_context(|| format!("cannot listen on {address} ({flag})"))
}

/// On the runtime that will use it.
fn new_limiter(shared: &Arc<Shared>, redis: &Option<Arc<Redis>>) -> Arc<Limiter> {
    let store = match redis {
        Some(redis) => Store::Redis(RedisStore::new(redis.clone())),
        None => Store::Memory(shared.memory.clone()),
    };
    Limiter::new(shared.clone(), store)
}

/// Loads the rules, and keeps them up to date.
fn follow_rules(options: &ServeOptions) -> Result<Arc<LiveRules>> {
    let mut hangup = signal(SignalKind::hangup())?;
    let live = Arc::new(OnceLock::<Arc<LiveRules>>::new());
    let reloading = live.clone();
    let (watch, snapshot) =
        FileWatch::start(Files::new(options.rules.clone()), move |snapshot| drop(reloading.wait().update(0, snapshot)));
    let rules = Arc::new(LiveRules::new(vec![snapshot])?);
    live.get_or_init(|| rules.clone());
    tokio::spawn(async move {
        while hangup.recv().await.is_some() {
            watch.reload();
        }
    });
    Ok(rules)
}
