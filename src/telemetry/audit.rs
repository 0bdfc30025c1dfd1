//! The audit log: one JSON object on each line, written by a thread of its own.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use metrics::Counter;
use serde::Serialize;
use tokio::sync::oneshot;

use crate::background;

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
    queue: SyncSender<Message>,
    dropped: Counter,
}

enum Message {
    Line(Vec<u8>),
    Flush(oneshot::Sender<()>),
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
        let (queue, messages) = sync_channel(QUEUE);
        let dropped = metrics::counter!("weir_audit_dropped_total");
        let failed = dropped.clone();
        background::spawn_thread("audit log", move || {
            write_lines(&messages, BufWriter::new(output), &failed)
        });
        Self {
            scope,
            queue,
            dropped,
        }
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
        if self.queue.try_send(Message::Line(line)).is_err() {
            self.dropped.increment(1);
        }
    }

    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        let queue = self.queue.clone();
        tokio::task::spawn_blocking(move || queue.send(Message::Flush(done)).is_ok());
        let _ = flushed.await;
    }
}

fn write_lines(messages: &Receiver<Message>, mut output: impl Write, dropped: &Counter) {
    while let Ok(first) = messages.recv() {
        for message in std::iter::once(first).chain(messages.try_iter()) {
            match message {
                Message::Line(line) => dropped.increment(output.write_all(&line).is_err().into()),
                Message::Flush(done) => drop((output.flush(), done.send(()))),
            }
        }
        // What fails stays in the buffer, and is tried again.
        let _ = output.flush();
    }
}
