//! The real binary, and a client built from Envoy's own protos.

use std::fs;
use std::ops::Deref;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};

use bytes::Bytes;
use envoy_types::pb::envoy::extensions::common::ratelimit::v3::RateLimitDescriptor;
use envoy_types::pb::envoy::extensions::common::ratelimit::v3::rate_limit_descriptor::Entry;
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_service_client::RateLimitServiceClient;
use envoy_types::pb::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use hyper_util::rt::TokioIo;
use nix::sys::signal::{SIGKILL, kill};
use nix::unistd::Pid;
use tempfile::TempDir;
use tonic::transport::{Channel, Endpoint};
use weir::{Address, TlsFiles};

use super::eventually;
use super::process::{Process, free_port};

pub const RATE_LIMIT: &str = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
pub const SECRET: &str = "a secret for the tests";
/// Of `hunter2`, with that secret.
pub const FINGERPRINT: &str = "#4757ca4275f8";
pub const OK: i32 = 1;
pub const OVER_LIMIT: i32 = 2;

pub struct Weir {
    pub process: Process,
    pub grpc_port: u16,
    pub channel: Channel,
    pub operator: Operator,
    command: Command,
}

/// What an operator has of a running Weir, be it a sidecar or a module.
pub struct Operator {
    pub folder: TempDir,
    pub http_port: u16,
    pub admin_port: u16,
}

impl Deref for Weir {
    type Target = Operator;

    fn deref(&self) -> &Operator {
        &self.operator
    }
}

pub fn command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weir"));
    command.env_clear().stdin(Stdio::null());
    command
}

/// The exit code, and both streams.
pub fn run(command: &mut Command) -> (i32, String) {
    let child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    // A server that should have refused to start would run for ever.
    let (pid, (_has_ended, ended)) = (Pid::from_raw(child.id() as i32), mpsc::channel::<()>());
    std::thread::spawn(move || {
        if ended.recv_timeout(super::LONGEST_WAIT) == Err(RecvTimeoutError::Timeout) {
            let _ = kill(pid, SIGKILL);
        }
    });
    let Output {
        status,
        stdout,
        stderr,
    } = child.wait_with_output().unwrap();
    (
        status.code().expect("it ends by itself"),
        String::from_utf8([stdout, stderr].concat()).unwrap(),
    )
}

/// Runs a command in a new folder with these files in it.
pub fn run_with(files: &[(&str, &str)], args: &str) -> (i32, String) {
    let folder = folder_with(files);
    run(command().current_dir(&folder).args(args.split(' ')))
}

/// Descriptors are separated by spaces.
pub fn request(descriptors: &str) -> RateLimitRequest {
    let entry = |text: &str| {
        text.split_once('=').map(|(key, value)| Entry {
            key: key.into(),
            value: value.into(),
        })
    };
    let descriptor = |text: &str| RateLimitDescriptor {
        entries: text.split(',').filter_map(entry).collect(),
        ..Default::default()
    };
    RateLimitRequest {
        domain: "api".into(),
        descriptors: descriptors.split(' ').map(descriptor).collect(),
        hits_addend: 0,
    }
}

pub fn channel(address: Address, tls: Option<TlsFiles>) -> Channel {
    let connect = move |_| {
        let (address, tls) = (address.clone(), tls.clone());
        async move {
            let stream = address.connect().await?;
            let stream = if let Some(tls) = tls {
                tls.secure(stream, &["localhost"], &[]).await?
            } else {
                stream
            };
            anyhow::Ok(TokioIo::new(stream))
        }
    };
    Endpoint::from_static("http://weir").connect_with_connector_lazy(tower::service_fn(connect))
}

/// Bare HTTP/2, for what a gRPC client would not do.
pub struct RawClient(h2::client::SendRequest<Bytes>);

impl RawClient {
    pub async fn connect(port: u16) -> Self {
        let (client, connection) = h2::client::handshake(loopback(port).connect().await.unwrap())
            .await
            .unwrap();
        tokio::spawn(connection);
        Self(client)
    }

    /// Starts a call, and leaves it unfinished.
    pub async fn open(
        &mut self,
        path: &str,
        timeout: Option<&str>,
    ) -> (h2::client::ResponseFuture, h2::SendStream<Bytes>) {
        let head = timeout.iter().fold(
            http::Request::post(format!("http://weir{path}")),
            |head, time| head.header("grpc-timeout", *time),
        );
        std::future::poll_fn(|context| self.0.poll_ready(context))
            .await
            .unwrap();
        self.0.send_request(head.body(()).unwrap(), false).unwrap()
    }

    /// The timeout is only sent, and not enforced.
    pub async fn call(
        &mut self,
        path: &str,
        message: &[u8],
        timeout: Option<&str>,
    ) -> http::Response<h2::RecvStream> {
        let (answer, mut body) = self.open(path, timeout).await;
        body.send_data(
            [&[0][..], &(message.len() as u32).to_be_bytes(), message]
                .concat()
                .into(),
            true,
        )
        .unwrap();
        tokio::time::timeout(super::rig::PATIENT, answer)
            .await
            .unwrap()
            .unwrap()
    }
}

pub fn loopback(port: u16) -> Address {
    Address::Tcp(([127, 0, 0, 1], port).into())
}

pub fn http() -> reqwest::Client {
    reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .redirect(reqwest::redirect::Policy::none())
        .build()
        .unwrap()
}

pub fn post_json(client: &reqwest::Client, port: u16) -> reqwest::RequestBuilder {
    client.post(format!("http://127.0.0.1:{port}/json"))
}

pub async fn get(port: u16, path: &str) -> (u16, String) {
    let response = http()
        .get(format!("http://127.0.0.1:{port}{path}"))
        .send()
        .await
        .unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

/// A new folder with these files in it.
pub fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    folder
}

pub fn check_rules(rules: &str) -> (i32, String) {
    run_with(&[("config/a.yaml", rules)], "check")
}

impl Weir {
    /// The rules are in `config/rules.yaml` of its folder.
    pub async fn start(rules: &str, args: &[&str]) -> Self {
        Self::start_in(folder_with(&[("config/rules.yaml", rules)]), args).await
    }

    pub async fn start_in(folder: TempDir, args: &[&str]) -> Self {
        let mut command = command();
        command.arg("serve").args(args);
        Self::launch(folder, command, [free_port(), free_port(), free_port()]).await
    }

    /// Settings go in the environment, so that arguments override them.
    pub async fn launch(
        folder: TempDir,
        mut command: Command,
        [grpc_port, http_port, admin_port]: [u16; 3],
    ) -> Self {
        for (name, port) in [
            ("WEIR_GRPC", grpc_port),
            ("WEIR_HTTP", http_port),
            ("WEIR_ADMIN", admin_port),
        ] {
            command.env(name, format!("127.0.0.1:{port}"));
        }
        command
            .current_dir(&folder)
            .env("WEIR_STORE_TIMEOUT", "30s")
            .env("WEIR_WORKERS", "2");
        let mut process = Process::start(&mut command);
        process.wait_for_output("serving").await;
        Self {
            process,
            grpc_port,
            operator: Operator {
                folder,
                http_port,
                admin_port,
            },
            channel: channel(loopback(grpc_port), None),
            command,
        }
    }

    pub async fn start_again(&mut self) {
        self.process = Process::start(&mut self.command);
        self.process.wait_for_output("serving").await;
    }

    pub fn client(&self) -> RateLimitServiceClient<Channel> {
        RateLimitServiceClient::new(self.channel.clone())
    }

    pub async fn ask(&self, descriptors: &str) -> RateLimitResponse {
        self.client()
            .should_rate_limit(request(descriptors))
            .await
            .unwrap()
            .into_inner()
    }

    /// The limit that applies to a descriptor.
    pub async fn limit(&self, descriptor: &str) -> Option<u32> {
        self.ask(descriptor).await.statuses[0]
            .current_limit
            .as_ref()
            .map(|limit| limit.requests_per_unit)
    }
}

impl Operator {
    pub fn path(&self, path: &str) -> PathBuf {
        self.folder.path().join(path)
    }

    pub async fn get(&self, path: &str) -> (u16, String) {
        get(self.http_port, path).await
    }

    /// Runs one of Weir's commands against this one.
    pub fn run(&self, args: &[&str]) -> (i32, String) {
        run(command()
            .current_dir(&self.folder)
            .env("WEIR_ADMIN", format!("127.0.0.1:{}", self.admin_port))
            .args(args))
    }

    /// What is left of a descriptor's first limit.
    pub async fn left(&self, domain: &str, descriptor: &str) -> u64 {
        let usage = http().post(format!("http://127.0.0.1:{}/api/usage", self.admin_port));
        let asked = serde_json::json!({"domain": domain, "descriptor": descriptor});
        let answer: serde_json::Value = usage
            .json(&asked)
            .send()
            .await
            .unwrap()
            .json()
            .await
            .unwrap();
        answer["limits"][0]["remaining"].as_u64().unwrap()
    }

    pub async fn until_left(&self, domain: &str, descriptor: &str, left: u64) {
        let what = format!(
            "{descriptor} has {left} left, and not {}",
            self.left(domain, descriptor).await
        );
        eventually(&what, async || self.left(domain, descriptor).await == left).await;
    }

    /// The sum of the series whose lines hold every word of `selector`, the first being the name.
    pub async fn metric(&self, selector: &str) -> f64 {
        let (page, name) = (
            self.get("/metrics").await.1,
            selector.split(' ').next().unwrap(),
        );
        let series = page
            .lines()
            .filter(|line| line.split(['{', ' ']).next() == Some(name));
        let chosen = series.filter(|line| selector.split(' ').all(|word| line.contains(word)));
        let values: Vec<f64> = chosen
            .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
            .collect();
        assert!(
            !values.is_empty(),
            "no series matches {selector} in\n{page}"
        );
        values.iter().sum()
    }

    pub async fn until_metric(&self, selector: &str, value: f64) {
        eventually(&format!("{selector} is {value}"), async || {
            self.metric(selector).await == value
        })
        .await;
    }
}
