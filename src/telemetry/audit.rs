//! The audit log: one JSON object on each line, written by a thread of its own.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;

use super::lines::LineQueue;

const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);
/// Lines that may wait for a slow disk or reader. Past it they are dropped, and counted.
const QUEUE: usize = 16_384;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum AuditScope {
    /// Descriptors that were denied, or would be but for shadow mode
    Denials,
    /// Every descriptor
    All,
}

pub struct Audit {
    pub scope: AuditScope,
    lines: LineQueue,
}

#[derive(Serialize)]
struct Line<'a, T> {
    time: String,
    event: &'a str,
    #[serde(flatten)]
    fields: T,
}

impl Audit {
    /// `-` is standard output.
    pub fn open(path: &Path, scope: AuditScope) -> io::Result<Self> {
        if path == "-" {
            return Ok(Self::to(io::stdout(), scope));
        }
        Ok(Self::to(
            File::options()
                .create(true)
                .append(true)
                .mode(0o640)
                .open(path)?,
            scope,
        ))
    }

    fn to(output: impl Write + Send + 'static, scope: AuditScope) -> Self {
        let lines = LineQueue::start("audit log", output, QUEUE, "weir_audit_dropped_total");
        Self { scope, lines }
    }

    /// Never blocks.
    pub fn write(&self, event: &str, fields: impl Serialize) {
        let time = format!("{:.3}", jiff::Timestamp::now());
        let mut line = serde_json::to_vec(&Line {
            time,
            event,
            fields,
        })
        .unwrap_or_default();
        line.push(b'\n');
        self.lines.push(line);
    }

    pub async fn flush(&self) {
        let lines = self.lines.clone();
        let _ = tokio::task::spawn_blocking(move || lines.flush(FLUSH_TIMEOUT)).await;
    }
}
