//! One Weir's life, on a thread of its own: start, serve, and start again if a part of it dies.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::future::join_all;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::ports;
use super::worker::{Task, TaskOutput, Worker, Workers};
use crate::authz::HttpRequest;
use crate::background;
use crate::cli::serve::{Prepared, ServeOptions, Service};
use crate::server::{Http, Readiness};
use crate::telemetry::Prometheus;
use crate::telemetry::logs::{self, Logs};
use crate::throttle::Throttle;

/// Requests wait this long for the start, as the shipped configs wait for a sidecar. Then they get 503.
const START_TIMEOUT: Duration = Duration::from_secs(5);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);

/// A process has one of each, so the first settings stand.
static TELEMETRY: OnceLock<(Logs, Prometheus)> = OnceLock::new();

pub fn flush_logs() {
    if let Some((logs, _)) = TELEMETRY.get() {
        logs.flush();
    }
}

pub struct Instance {
    pub stop: CancellationToken,
    options: ServeOptions,
    prometheus: Prometheus,
    /// None until it has started.
    workers: Arc<Workers>,
    is_starting: watch::Sender<bool>,
}

impl Instance {
    pub fn start(options: ServeOptions) -> Result<(Arc<Self>, JoinHandle<()>)> {
        let panics = background::supervise();
        if TELEMETRY.get().is_none() {
            let settings = &options.telemetry;
            let prometheus = Prometheus::install(settings.region.clone())?;
            TELEMETRY.get_or_init(|| {
                (
                    logs::install(settings.log_level, settings.log_format),
                    prometheus,
                )
            });
        }
        options.admin_guard()?;
        let instance = Arc::new(Self {
            stop: CancellationToken::new(),
            options,
            prometheus: TELEMETRY.wait().1.clone(),
            workers: Arc::default(),
            is_starting: watch::Sender::new(true),
        });
        let (report, prepared) = mpsc::channel();
        let supervisor = instance.clone();
        let thread = thread::Builder::new().name("weir".into());
        let thread = thread.spawn(move || supervisor.supervise(&report, panics))?;
        prepared.recv()??;
        Ok((instance, thread))
    }

    pub fn decide(&self, request: &HttpRequest) -> Task {
        if let Some(worker) = Worker::for_client(&self.workers.load(), request.peer) {
            return worker.decide(request);
        }
        let mut is_starting = self.is_starting.subscribe();
        if !*is_starting.borrow() && self.workers.load().is_empty() {
            return Task::unavailable();
        }
        Task::detached(async move {
            let _ = is_starting.wait_for(|is_starting| !is_starting).await;
            TaskOutput::AskAgain
        })
    }

    /// `report` hears whether the first start has found its files good. If not, there is no other.
    fn supervise(&self, report: &mpsc::Sender<Result<()>>, mut panics: watch::Receiver<()>) {
        let mut report = Some(report);
        while !self.stop.is_cancelled() {
            panics.mark_unchanged();
            let live = || {
                let (runtime, prepared) = self.prepare()?;
                report.take().map(|report| report.send(Ok(())));
                let outcome = runtime.block_on(self.run(prepared, &mut panics));
                // A name lookup that hangs must not hold up the exit.
                runtime.shutdown_background();
                outcome
            };
            let outcome = catch_unwind(AssertUnwindSafe(live))
                .unwrap_or_else(|_| Err(anyhow!("it panicked")));
            if let Err(error) = outcome {
                if let Some(report) = report {
                    return drop(report.send(Err(error)));
                }
                self.workers.store(Arc::default());
                self.is_starting.send_replace(false);
                log_failure(&error);
            }
            if !self.stop.is_cancelled() {
                thread::sleep(PAUSE_AFTER_FAILURE);
            }
        }
    }

    fn prepare(&self) -> Result<(Runtime, Prepared)> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let prepared = runtime.block_on(async { Prepared::new(&self.options) })?;
        Ok((runtime, prepared))
    }

    async fn run(&self, prepared: Prepared, panics: &mut watch::Receiver<()>) -> Result<()> {
        let mut ended = std::pin::pin!(self.stop.run_until_cancelled(panics.changed()));
        let service = tokio::select! {
            service = self.start_service(prepared) => service,
            never = self.stop_waiting_in_time() => match never {},
            _ = &mut ended => return Ok(()),
        };
        self.open_ports(&service).await?;
        let stop_workers = CancellationToken::new();
        let stop_on_drop = stop_workers.clone().drop_guard();
        let start = |_| {
            Worker::start(
                &service.limiter,
                self.options.answer_style(),
                Arc::downgrade(&self.workers),
                stop_workers.clone(),
            )
        };
        let (workers, finished): (Vec<_>, Vec<_>) = (0..self.options.workers())
            .map(start)
            .collect::<Result<_>>()?;
        self.workers.store(workers.into());
        self.is_starting.send_replace(false);

        ended.await;
        self.is_starting.send_replace(true);
        self.workers.store(Arc::default());
        drop(stop_on_drop);
        join_all(finished).await;
        service.stop().await;
        Ok(())
    }

    /// A sidecar that gets no rules exits, to be started again. Here, to wait on is the same.
    async fn start_service(&self, prepared: Prepared) -> Service {
        while let Err(error) = prepared.sources.wait_for_rules(&self.options).await {
            log_failure(&error);
            sleep(PAUSE_AFTER_FAILURE).await;
        }
        prepared.start(&self.options, &self.prometheus).await
    }

    async fn stop_waiting_in_time(&self) -> std::convert::Infallible {
        sleep(START_TIMEOUT).await;
        tracing::warn!("Weir is slow to start, and until it has, requests get 503");
        self.is_starting.send_replace(false);
        std::future::pending().await
    }

    async fn open_ports(&self, service: &Service) -> Result<()> {
        let http = Http {
            limiter: service.limiter.clone(),
            readiness: Readiness::default(),
            prometheus: self.prometheus.clone(),
        };
        http.readiness.set(true).await;
        let budget = self.options.budget()?;
        for site in self.options.sites(http, &budget)? {
            background::spawn(
                site.name,
                ports::keep_serving(site, budget.http_connections()),
            );
        }
        Ok(())
    }
}

fn log_failure(error: &anyhow::Error) {
    static FAILURES: Throttle = Throttle::new();
    if FAILURES.is_due() {
        tracing::error!("Weir cannot start yet: {error:#}");
    }
}
