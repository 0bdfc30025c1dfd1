//! Notices changes to rule files. What counts is their content, read through the configured
//! paths: that covers every way to swap a file, and mounts that send no events. Events only make
//! it quicker, and tell when a writer has not finished.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{Config, Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::Mutex;

use super::files::{Contents, real_path};
use super::listing::is_rule_file;
use super::{Bundle, Files, SourceHandle};
use crate::rules::Problems;

const POLL: Duration = Duration::from_secs(1);
/// The first part of a file is often valid YAML, so a change must stand still for this long.
const SETTLE: Duration = Duration::from_millis(250);
/// A writer that has been silent for this long is taken to have finished.
const WRITER_TIMEOUT: Duration = Duration::from_secs(30);

/// Files that have been written to and not yet closed.
type OpenFiles = Arc<Mutex<HashMap<PathBuf, Instant>>>;

/// Watches for as long as it is kept.
pub struct FileWatch {
    wake: SyncSender<()>,
    signals: Arc<Signals>,
}

#[derive(Default)]
struct Signals {
    reload: AtomicBool,
    stop: AtomicBool,
}

impl FileWatch {
    /// Delivers the files as they are now, which must be good, and then each later state.
    pub fn start(
        mut files: Files,
        handle: SourceHandle,
        may_be_absent: bool,
    ) -> Result<Self, Problems> {
        let (wake, woken) = sync_channel(1);
        let (signals, open) = (Arc::<Signals>::default(), OpenFiles::default());
        let events = listen(wake.clone(), open.clone());
        let contents = files.read();
        let delivered = contents.digest();
        let mut watcher = Poller {
            events,
            folders: HashSet::new(),
            open,
            woken,
            signals: signals.clone(),
            delivered,
        };
        watcher.watch_folders(&files, &contents);
        if may_be_absent && files.are_absent() {
            let folders: Vec<_> = files.paths.iter().map(|given| &given.path).collect();
            tracing::warn!(?folders, "there are no rule files yet");
            if files.are_empty() {
                handle.deliver(Vec::new())?;
            }
        } else {
            handle.deliver(bundle(&mut files, contents))?;
        }
        crate::background::spawn_thread("rule files", move || watcher.run(files, &handle));
        Ok(Self { wake, signals })
    }

    /// Delivers the files again, changed or not.
    pub fn reload(&self) {
        self.signals.reload.store(true, Ordering::SeqCst);
        let _ = self.wake.try_send(());
    }
}

impl Drop for FileWatch {
    fn drop(&mut self) {
        self.signals.stop.store(true, Ordering::SeqCst);
    }
}

fn bundle(files: &mut Files, contents: Contents) -> Vec<Bundle> {
    vec![Bundle::new("files", files.parse(contents))]
}

fn listen(wake: SyncSender<()>, open: OpenFiles) -> Option<RecommendedWatcher> {
    let on_event = move |event: notify::Result<Event>| {
        let Ok(Event { kind, paths, .. }) = event else {
            return;
        };
        for path in paths
            .into_iter()
            .filter(|path| is_rule_file(path) || path.ends_with("..data"))
        {
            match kind {
                // Only Linux reports the close.
                EventKind::Modify(ModifyKind::Data(_)) if cfg!(target_os = "linux") => {
                    open.lock().insert(path, Instant::now())
                }
                EventKind::Access(AccessKind::Close(AccessMode::Write))
                | EventKind::Modify(ModifyKind::Name(_))
                | EventKind::Remove(_) => open.lock().remove(&path),
                _ => None,
            };
            let _ = wake.try_send(());
        }
    };
    let config =
        Config::default().with_event_kinds(EventKindMask::CORE | EventKindMask::ACCESS_CLOSE);
    RecommendedWatcher::new(on_event, config)
        .inspect_err(|error| tracing::debug!(%error, "no file events"))
        .ok()
}

struct Poller {
    events: Option<RecommendedWatcher>,
    folders: HashSet<PathBuf>,
    open: OpenFiles,
    woken: Receiver<()>,
    signals: Arc<Signals>,
    delivered: [u8; 32],
}

impl Poller {
    fn run(mut self, mut files: Files, handle: &SourceHandle) {
        while !self.signals.stop.load(Ordering::SeqCst) {
            let _ = self.woken.recv_timeout(POLL);
            let forced = self.signals.reload.swap(false, Ordering::SeqCst);
            let mut contents = files.read();
            if contents.digest() == self.delivered && !forced {
                continue;
            }
            loop {
                thread::sleep(SETTLE);
                let earlier = std::mem::replace(&mut contents, files.read());
                if earlier == contents && !self.is_being_written(&contents) {
                    break;
                }
            }
            self.watch_folders(&files, &contents);
            if std::mem::replace(&mut self.delivered, contents.digest()) != self.delivered || forced
            {
                let _ = handle.deliver_and_report(bundle(&mut files, contents));
            }
        }
    }

    fn is_being_written(&self, contents: &Contents) -> bool {
        let mut open = self.open.lock();
        open.retain(|_, written| written.elapsed() < WRITER_TIMEOUT);
        !open.is_empty() && contents.real_paths().any(|path| open.contains_key(&path))
    }

    /// Folders and not files, since a rename or a swapped link ends a file's watch.
    fn watch_folders(&mut self, files: &Files, contents: &Contents) {
        let Some(events) = &mut self.events else {
            return;
        };
        let given = files
            .paths
            .iter()
            .map(|given| real_path(&given.path))
            .filter(|path| path.is_dir());
        let folders: HashSet<_> = contents
            .real_paths()
            .filter_map(|path| Some(path.parent()?.to_owned()))
            .chain(given)
            .collect();
        for gone in self.folders.difference(&folders) {
            let _ = events.unwatch(gone);
        }
        for folder in &folders {
            let _ = events.watch(folder, RecursiveMode::NonRecursive);
        }
        self.folders = folders;
    }
}
