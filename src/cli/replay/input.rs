//! Reads each log on a thread of its own, and merges their events by time.

use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::offline::replay::log::{Batch, Event, LineCounts, Log};

#[derive(Default)]
struct Progress {
    lines: AtomicU64,
    bytes: AtomicU64,
}

pub fn each_event(paths: &[PathBuf], mut take: impl FnMut(&mut Event)) -> Result<LineCounts> {
    let progress = Progress::default();
    let sizes = paths.iter().map(|path| {
        path.metadata()
            .ok()
            .filter(|file| file.is_file())
            .map(|file| file.len())
    });
    let mut meter = Meter::new(sizes.sum());
    std::thread::scope(|scope| {
        let (mut readers, mut streams) = (Vec::new(), Vec::new());
        for path in paths {
            let (sender, batches) = sync_channel(2);
            let progress = &progress;
            readers.push(scope.spawn(move || {
                read(path, &sender, progress)
                    .with_context(|| format!("cannot read {}", path.display()))
            }));
            streams.push(batches.into_iter().flatten().peekable());
        }
        for taken in 1u64.. {
            let times = streams
                .iter_mut()
                .enumerate()
                .filter_map(|(index, stream)| Some((stream.peek()?.order(), index)));
            let Some(mut event) = times.min().and_then(|(_, index)| streams[index].next()) else {
                break;
            };
            take(&mut event);
            if taken.is_multiple_of(1024) {
                meter.show(&progress);
            }
        }
        meter.clear();
        let mut total = LineCounts::default();
        for reader in readers {
            let counts = reader
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            total.read += counts.read;
            total.unreadable += counts.unreadable;
            total.without_calls += counts.without_calls;
        }
        Ok(total)
    })
}

fn read(path: &Path, batches: &SyncSender<Batch>, progress: &Progress) -> io::Result<LineCounts> {
    let input: Box<dyn Read> = if path == "-" {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path)?)
    };
    let mut log = Log::new(BufReader::with_capacity(1 << 18, input));
    let mut reported = (0, 0);
    while let Some(batch) = log.next_batch()? {
        progress
            .lines
            .fetch_add(log.counts.read - reported.0, Relaxed);
        progress.bytes.fetch_add(log.bytes - reported.1, Relaxed);
        reported = (log.counts.read, log.bytes);
        if batches.send(batch).is_err() {
            break;
        }
    }
    Ok(log.counts)
}

/// Progress on standard error: one line that is rewritten on a terminal, and else a line now and then.
struct Meter {
    /// Of all the input, unless some is a pipe.
    size: Option<u64>,
    is_terminal: bool,
    shown: Instant,
}

impl Meter {
    fn new(size: Option<u64>) -> Self {
        Self {
            size,
            is_terminal: io::stderr().is_terminal(),
            shown: Instant::now(),
        }
    }

    fn show(&mut self, progress: &Progress) {
        let (pause, end) = if self.is_terminal {
            (200, '\r')
        } else {
            (2000, '\n')
        };
        if self.shown.elapsed() < Duration::from_millis(pause) {
            return;
        }
        self.shown = Instant::now();
        let part = self
            .size
            .map(|size| format!(", {} %", progress.bytes.load(Relaxed) * 100 / size.max(1)));
        let _ = write!(
            io::stderr(),
            "Read {} lines{}{end}",
            progress.lines.load(Relaxed),
            part.unwrap_or_default()
        );
    }

    fn clear(&self) {
        if self.is_terminal {
            let _ = write!(io::stderr(), "{:40}\r", "");
        }
    }
}
