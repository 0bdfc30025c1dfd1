use std::io::{self, IsTerminal, Write, stderr};
use std::time::Duration;

use tracing::{Level, Metadata};
use tracing_subscriber::filter::{Targets, dynamic_filter_fn};
use tracing_subscriber::prelude::*;

use super::lines::LineQueue;
use crate::throttle::Throttle;

/// Lines that may wait for a slow reader of standard error.
const QUEUE: usize = 256;
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Keep it until the process ends: to drop it writes the last lines.
pub struct Logs(LineQueue);

impl Logs {
    /// As any command would print it, but with no wait for a reader.
    pub fn print_error(&self, error: &anyhow::Error) {
        self.0.push(format!("{error:#}\n").into());
    }

    pub fn flush(&self) {
        self.0.flush(FLUSH_TIMEOUT);
    }
}

impl Drop for Logs {
    fn drop(&mut self) {
        self.flush();
    }
}

/// It is given one whole line at a time.
struct Writer(LineQueue);

impl Write for Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.push(line.to_vec());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Libraries stay at warnings: their debug lines are slow, and quote headers and commands.
pub fn install(level: Level, format: Format) -> Logs {
    let is_terminal = stderr().is_terminal();
    let queue = LineQueue::start("log", stderr(), QUEUE, "weir_log_dropped_total");
    let filter = Targets::new()
        .with_target("weir", level)
        .with_default(level.min(Level::WARN));
    let for_writers = queue.clone();
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(move || Writer(for_writers.clone()))
        .with_target(false);
    let lines = match format {
        Format::Text => lines.with_ansi(is_terminal).boxed(),
        Format::Json => lines.json().flatten_event(true).boxed(),
    };
    let throttled = lines.with_filter(dynamic_filter_fn(|line, _| is_due(line)));
    tracing_subscriber::registry()
        .with(throttled)
        .with(filter)
        .init();

    // The usual hook writes to standard error itself, and could block there for good.
    let for_panics = queue.clone();
    std::panic::set_hook(Box::new(move |panic| {
        tracing::error!("{panic}");
        for_panics.flush(FLUSH_TIMEOUT);
    }));
    Logs(queue)
}

/// Weir's own lines are throttled where they are written.
fn is_due(line: &Metadata) -> bool {
    static LIBRARIES: Throttle = Throttle::new();
    line.target().starts_with("weir") || line.is_event() && LIBRARIES.is_due()
}
