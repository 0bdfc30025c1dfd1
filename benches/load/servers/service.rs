//! A rate limit service, started with its default settings.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::process::{Process, free_addresses};
use super::rules::{self, Limit};
use crate::generator::Traffic;

#[derive(Clone, Copy)]
pub enum Program<'a> {
    Weir(&'a Path),
    Limitador(&'a Path),
}

impl Program<'_> {
    pub fn name(self) -> &'static str {
        match self {
            Self::Weir(_) => "Weir",
            Self::Limitador(_) => "Limitador",
        }
    }
}

pub struct Service {
    pub process: Process,
    pub grpc: String,
    http: SocketAddr,
    is_weir: bool,
}

impl Service {
    /// Without a Redis URL, the service counts in memory.
    pub fn start(program: Program, limit: Limit, traffic: &Traffic, redis: Option<&str>) -> Result<Self> {
        let [grpc, http, admin] = free_addresses()?;
        let folder = tempfile::tempdir()?;
        // Apart from the log, so that a service that watches the rules' folder is not disturbed.
        let rules_folder = folder.path().join("rules");
        fs::create_dir(&rules_folder)?;
        let rules = rules_folder.join("rules.yaml");

        let (command, ready_path) = match program {
            Program::Weir(binary) => {
                fs::write(&rules, rules::weir(limit, traffic))?;
                let mut command = Command::new(binary);
                command.args(["serve", "--rules"]).arg(&rules);
                command.arg(format!("--grpc={grpc}"));
                command.arg(format!("--http={http}"));
                command.arg(format!("--admin={admin}"));
                command.args(redis.map(|url| format!("--redis={url}")));
                (command, "/ready")
            }
            Program::Limitador(binary) => {
                fs::write(&rules, rules::limitador(limit, traffic))?;
                let mut command = Command::new(binary);
                command.arg(format!("--rls-ip={}", grpc.ip()));
                command.arg(format!("--rls-port={}", grpc.port()));
                command.arg(format!("--http-ip={}", http.ip()));
                command.arg(format!("--http-port={}", http.port()));
                command.arg(&rules);
                command.args(redis.map_or(vec!["memory"], |url| vec!["redis", url]));
                (command, "/status")
            }
        };
        let is_weir = matches!(program, Program::Weir(_));

        let mut process = Process::spawn(command, folder)?;
        process.wait_until("become ready", || get(http, ready_path).is_ok() && TcpStream::connect(grpc).is_ok())?;
        // Weir is ready even while Redis is down, and would decide the first calls without it.
        if is_weir && redis.is_some() {
            process.wait_until("reach Redis", || Metrics::scrape(http).is_ok_and(|metrics| metrics.store_up))?;
        }
        Ok(Self { process, grpc: grpc.to_string(), http, is_weir })
    }

    /// Only Weir has these.
    pub fn metrics(&self) -> Result<Option<Metrics>> {
        self.is_weir.then(|| Metrics::scrape(self.http)).transpose()
    }
}

pub struct Metrics {
    pub store_up: bool,
    /// Decisions made by the store.
    pub exact: u64,
    /// Decisions made by the failure policy instead.
    pub fallbacks: u64,
}

impl Metrics {
    fn scrape(http: SocketAddr) -> Result<Self> {
        let page = get(http, "/metrics")?;
        let total = |name: &str, labels: &str| {
            let series = page.lines().filter_map(|line| line.rsplit_once(' '));
            series
                .filter(|(series, _)| series.starts_with(name) && series.contains(labels))
                .filter_map(|(_, value)| value.parse::<f64>().ok())
                .sum::<f64>() as u64
        };
        let decisions = |outcome| total("weir_decisions_total", &format!("outcome=\"{outcome}"));
        Ok(Self {
            store_up: total("weir_store_up", "") > 0,
            exact: decisions("allowed") + decisions("denied"),
            fallbacks: decisions("local_") + decisions("failed_"),
        })
    }
}

/// HTTP/1.0 ends the body by closing the connection, so this needs no client library.
fn get(address: SocketAddr, path: &str) -> Result<String> {
    let mut socket = TcpStream::connect(address)?;
    socket.set_read_timeout(Some(Duration::from_secs(5)))?;
    socket.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes())?;
    let mut response = String::new();
    socket.read_to_string(&mut response)?;
    let (head, body) = response.split_once("\r\n\r\n").context("no HTTP answer")?;
    ensure!(head.split(' ').nth(1) == Some("200"), "GET {path}: {head}");
    Ok(body.into())
}
