//! A child process, and what the kernel knows about it.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::time::ClockId;
use nix::unistd::Pid;
use tempfile::TempDir;

pub const PROCESS_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Process {
    command: Command,
    child: Child,
    folder: TempDir,
}

impl Process {
    /// Runs `command` with its output in `folder`, which lasts as long as the process.
    pub fn spawn(mut command: Command, folder: TempDir) -> Result<Self> {
        let log = File::create(log_path(&folder))?;
        command.stdin(Stdio::null());
        command.stdout(log.try_clone()?).stderr(log);
        let child = command
            .spawn()
            .with_context(|| format!("cannot start {}", command.get_program().display()))?;
        Ok(Self {
            command,
            child,
            folder,
        })
    }

    /// Waits until `is_done`, and shows the process's output if that never happens.
    pub fn wait_until(&mut self, goal: &str, is_done: impl Fn() -> bool) -> Result<()> {
        let start = Instant::now();
        while !is_done() {
            if self.child.try_wait()?.is_some() || start.elapsed() > PROCESS_TIMEOUT {
                let program = self.command.get_program().display();
                let output = fs::read_to_string(log_path(&self.folder))?;
                bail!("{program} did not {goal}:\n{output}");
            }
            sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    /// Waits for the process to end, and starts it again.
    pub fn respawn(&mut self) -> Result<()> {
        self.child.wait()?;
        self.child = self.command.spawn()?;
        Ok(())
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(self.pid(), signal)?)
    }

    pub fn resident_bytes(&self) -> Result<u64> {
        self.memory("VmRSS:")
    }

    pub fn peak_resident_bytes(&self) -> Result<u64> {
        self.memory("VmHWM:")
    }

    fn memory(&self, label: &str) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid()))?;
        let line = status.lines().find_map(|line| line.strip_prefix(label));
        let kibibytes = line.context("the process has ended")?;
        Ok(kibibytes.trim_end_matches("kB").trim().parse::<u64>()? * 1024)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // These fail only if the process is already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// With none of the caller's variables, which could change its settings.
pub fn bare_command(binary: &Path) -> Command {
    let mut command = Command::new(binary);
    command
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command
}

fn log_path(folder: &TempDir) -> PathBuf {
    folder.path().join("log")
}

/// User and system time over all threads. The process's clock is exact, where `/proc/PID/stat`
/// counts in steps of 10 ms.
pub fn cpu_time(pid: Pid) -> Option<Duration> {
    let time = ClockId::pid_cpu_clock_id(pid).and_then(ClockId::now);
    time.ok().map(Duration::from)
}

/// Loopback addresses that nothing listens on. All are held at once, so they differ.
pub fn free_addresses<const N: usize>() -> Result<[SocketAddr; N]> {
    let mut addresses = [SocketAddr::from((Ipv4Addr::LOCALHOST, 0)); N];
    let mut held = Vec::new();
    for address in &mut addresses {
        let listener = TcpListener::bind(*address)?;
        *address = listener.local_addr()?;
        held.push(listener);
    }
    Ok(addresses)
}
