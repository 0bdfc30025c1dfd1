//! Lines for a file or pipe that may stall. A thread of their own writes them, so no call waits.

use std::io::{BufWriter, Write};
use std::sync::mpsc::{Receiver, Sender, SyncSender, TrySendError, channel, sync_channel};
use std::time::{Duration, Instant};

use crate::background;

#[derive(Clone)]
pub struct LineQueue {
    queue: SyncSender<Message>,
    /// The name of the metric for lines that are lost.
    dropped: &'static str,
}

enum Message {
    Line(Vec<u8>),
    Flush(Sender<()>),
}

impl LineQueue {
    /// Past `capacity` waiting lines, more are dropped.
    pub fn start(
        name: &'static str,
        output: impl Write + Send + 'static,
        capacity: usize,
        dropped: &'static str,
    ) -> Self {
        let (queue, messages) = sync_channel(capacity);
        background::spawn_thread(name, move || {
            write_lines(&messages, BufWriter::new(output), dropped)
        });
        Self { queue, dropped }
    }

    /// One line, or several that belong together. Never blocks.
    pub fn push(&self, lines: Vec<u8>) {
        let count = count(&lines);
        if self.queue.try_send(Message::Line(lines)).is_err() {
            metrics::counter!(self.dropped).increment(count);
        }
    }

    /// Blocks until the lines so far are written, or for `longest`.
    pub fn flush(&self, longest: Duration) {
        let deadline = Instant::now() + longest;
        let (done, flushed) = channel();
        while let Err(TrySendError::Full(_)) = self.queue.try_send(Message::Flush(done.clone())) {
            if Instant::now() >= deadline {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        let _ = flushed.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    }
}

fn count(lines: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', lines).count().max(1) as u64
}

fn write_lines(messages: &Receiver<Message>, mut output: impl Write, dropped: &'static str) {
    while let Ok(first) = messages.recv() {
        for message in std::iter::once(first).chain(messages.try_iter()) {
            match message {
                Message::Line(line) if output.write_all(&line).is_err() => {
                    metrics::counter!(dropped).increment(count(&line))
                }
                Message::Line(_) => {}
                Message::Flush(done) => drop((output.flush(), done.send(()))),
            }
        }
        // What fails stays in the buffer, and is tried again.
        let _ = output.flush();
    }
}
