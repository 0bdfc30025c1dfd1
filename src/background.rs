//! Work that no caller waits for. Without any one of these tasks Weir would go on answering, but
//! wrongly, so a panic in one ends the process, and its supervisor starts a sound one.

use std::sync::OnceLock;

use tokio::sync::{Mutex, watch};
use tokio::task::{JoinError, JoinHandle};

const EXIT_CODE: i32 = 70;

static PANICS: OnceLock<watch::Sender<()>> = OnceLock::new();

/// For a process that is not Weir's to end. From now on a panic is told here instead, and whoever
/// listens must start the work again.
pub fn supervise() -> watch::Receiver<()> {
    PANICS.get_or_init(Default::default).subscribe()
}

struct PanicGuard(&'static str);

impl Drop for PanicGuard {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        if let Some(panics) = PANICS.get() {
            tracing::error!(
                task = self.0,
                "a background task died, so Weir starts again"
            );
            return panics.send_replace(());
        }
        tracing::error!(task = self.0, "a background task died, so Weir stops");
        // For the thread that writes the log.
        std::thread::sleep(std::time::Duration::from_millis(100));
        std::process::exit(EXIT_CODE);
    }
}

/// Guards each poll and not the whole task, which may also be dropped while something else unwinds.
pub async fn essential<T>(name: &'static str, task: impl Future<Output = T>) -> T {
    let mut task = std::pin::pin!(task);
    std::future::poll_fn(|context| {
        let _guard = PanicGuard(name);
        task.as_mut().poll(context)
    })
    .await
}

pub fn spawn(
    name: &'static str,
    task: impl Future<Output = ()> + Send + 'static,
) -> JoinHandle<()> {
    tokio::spawn(essential(name, task))
}

/// For a page that takes a while to make. They take turns, or each request would start a thread.
pub async fn render<T: Send + 'static>(
    page: impl FnOnce() -> T + Send + 'static,
) -> Result<T, JoinError> {
    static TURN: Mutex<()> = Mutex::const_new(());
    let turn = TURN.lock().await;
    tokio::task::spawn_blocking(move || (page(), turn).0).await
}

pub fn spawn_thread(name: &'static str, work: impl FnOnce() + Send + 'static) {
    let guarded = move || {
        let _guard = PanicGuard(name);
        work();
    };
    let thread = std::thread::Builder::new().name(name.into());
    thread
        .spawn(guarded)
        .expect("the system can start a thread");
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// Runs itself again as the process that is to die.
    #[tokio::test]
    async fn a_task_or_thread_that_panics_ends_the_process() {
        const NAME: &str = "background::tests::a_task_or_thread_that_panics_ends_the_process";
        match std::env::var("WEIR_TEST_PANIC").as_deref() {
            Ok("task") => drop(spawn("test", async { panic!("a fault") })),
            Ok(_) => spawn_thread("test", || panic!("a fault")),
            Err(_) => {
                for kind in ["task", "thread"] {
                    let mut child = Command::new(std::env::current_exe().unwrap());
                    let output = child.arg(NAME).env("WEIR_TEST_PANIC", kind).output();
                    assert_eq!(output.unwrap().status.code(), Some(EXIT_CODE), "{kind}");
                }
                return;
            }
        }
        tokio::time::sleep(std::time::Duration::from_secs(60)).await;
    }
}
