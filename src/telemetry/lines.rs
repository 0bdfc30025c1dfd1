//! Lines for a file or pipe that may stall. A thread of their own writes them, so no call waits.

use std::io::{BufWriter, Write};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, SyncSender, TrySendError, channel, sync_channel};
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::background;

#[derive(Clone)]
pub struct LineQueue {
    queue: SyncSender<Message>,
    /// The name of the metric for lines that are lost.
    dropped: &'static str,
    /// For lines. One message may have many.
    room: Arc<Semaphore>,
}

enum Message {
    Lines(Vec<u8>, OwnedSemaphorePermit),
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
        Self {
            queue,
            dropped,
            room: Semaphore::new(capacity).into(),
        }
    }

    /// One line, or several that belong together. Never blocks.
    pub fn push(&self, lines: Vec<u8>) {
        let count = count(&lines);
        let room = self.room.clone().try_acquire_many_owned(count as u32);
        if !room.is_ok_and(|room| self.queue.try_send(Message::Lines(lines, room)).is_ok()) {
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
                Message::Lines(lines, _room) => {
                    if output.write_all(&lines).is_err() {
                        metrics::counter!(dropped).increment(count(&lines));
                    }
                }
                Message::Flush(done) => drop((output.flush(), done.send(()))),
            }
        }
        // What fails stays in the buffer, and is tried again.
        let _ = output.flush();
    }
}
