use std::fs::{self, File};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use super::eventually;

/// Below the range that the system hands out, so nothing takes it before its server does.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> =
        LazyLock::new(|| AtomicU16::new(rand::random_range(12_000..29_000)));
    let ports = std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::SeqCst));
    ports.take(1000).find(is_free).expect("a free port")
}

/// For a cluster node, whose bus is 10,000 above its port.
pub fn free_node_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> =
        LazyLock::new(|| AtomicU16::new(rand::random_range(1100..1800)));
    let ports = std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::SeqCst));
    let are_free = |port: &u16| is_free(port) && is_free(&(port + 10_000));
    ports.take(100).find(are_free).expect("a free port")
}

/// Connecting and not binding, since a child that another test forks would inherit the socket.
fn is_free(port: &u16) -> bool {
    std::net::TcpStream::connect(("127.0.0.1", *port)).is_err()
}

pub fn listener() -> (tokio::net::TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let port = listener.local_addr().unwrap().port();
    (tokio::net::TcpListener::from_std(listener).unwrap(), port)
}

pub fn repo(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn repo_text(path: &str) -> String {
    fs::read_to_string(repo(path)).unwrap()
}

pub fn peak_megabytes(child: &Child) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kilobytes: u64 = line.unwrap().trim_end_matches("kB").trim().parse().unwrap();
    kilobytes / 1000
}

/// Killed when dropped. A failing test prints its output.
pub struct Process {
    child: Child,
    name: String,
    output: NamedTempFile,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let output = NamedTempFile::new().unwrap();
        let sink = || File::options().append(true).open(output.path()).unwrap();
        let name = command.get_program().to_string_lossy().into_owned();
        let child = command
            .stdin(Stdio::null())
            .stdout(sink())
            .stderr(sink())
            .spawn();
        Self {
            child: child.unwrap_or_else(|error| {
                panic!("cannot run {name} (tests/run.sh installs it): {error}")
            }),
            name,
            output,
        }
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path()).unwrap()).into_owned()
    }

    pub async fn wait_for_output(&mut self, text: &str) {
        eventually(&format!("{} prints {text:?}", self.name), async || {
            let has_ended = self.child.try_wait().unwrap().is_some();
            let is_there = self.output().contains(text);
            assert!(
                is_there || !has_ended,
                "{} ended without printing {text:?}",
                self.name
            );
            is_there
        })
        .await;
    }

    /// The log is written a moment after the event.
    pub async fn until_logged(&self, text: &str) {
        let what = format!("{} logs {text:?}", self.name);
        eventually(&what, async || self.output().contains(text)).await;
    }

    /// Stops it, so that its log is whole.
    pub async fn last_output(&mut self) -> String {
        self.signal(Signal::SIGINT);
        self.exit_status().await;
        self.output()
    }

    pub fn peak_megabytes(&self) -> u64 {
        peak_megabytes(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    /// Returns once every thread has stopped.
    pub fn pause(&self) {
        self.signal(Signal::SIGSTOP);
        waitpid(
            Pid::from_raw(self.child.id() as i32),
            Some(WaitPidFlag::WUNTRACED),
        )
        .unwrap();
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub async fn exit_status(&mut self) -> ExitStatus {
        eventually("the process ends", async || {
            self.child.try_wait().unwrap().is_some()
        })
        .await;
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let output = self.output();
            let lines: Vec<_> = output.lines().collect();
            eprintln!(
                "--- {}\n{}",
                self.name,
                lines[lines.len().saturating_sub(25)..].join("\n")
            );
        }
    }
}
