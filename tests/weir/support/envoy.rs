//! A real Envoy, and an app for it to stand in front of.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::http::{HeaderMap, Uri};
use futures_util::future::join_all;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::eventually;
use super::process::{Process, free_port, listener};
use super::weir::{http, loopback};

/// Answers with the request's headers. `/export` waits while `hold` is set, and `/chat?N` says
/// that it used N tokens.
pub struct App {
    pub port: u16,
    pub hold: watch::Sender<bool>,
    exports: Arc<AtomicUsize>,
    _task: AbortOnDropHandle<std::io::Result<()>>,
}

impl App {
    /// `routes` come before the usual answer.
    pub fn start(routes: axum::Router) -> Self {
        let (listener, port) = listener();
        let (hold, exports) = (watch::Sender::new(false), Arc::<AtomicUsize>::default());
        let (mut held, started) = (hold.subscribe(), exports.clone());
        let answer = move |uri: Uri, headers: HeaderMap| async move {
            if uri.path() == "/export" {
                started.fetch_add(1, Ordering::SeqCst);
                let _ = held.wait_for(|held| !held).await;
            }
            let lines = headers
                .iter()
                .map(|(name, value)| format!("{name}: {}\n", value.as_bytes().escape_ascii()));
            (
                [("x-tokens-used", uri.query().unwrap_or("0").to_owned())],
                lines.collect::<String>(),
            )
        };
        let task = tokio::spawn(axum::serve(listener, routes.fallback(answer)).into_future());
        Self {
            port,
            hold,
            exports,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub fn exports(&self) -> usize {
        self.exports.load(Ordering::SeqCst)
    }

    pub async fn until_exports(&self, count: usize) {
        eventually("the exports reach the app", async || {
            self.exports() == count
        })
        .await;
    }
}

pub struct Envoy {
    pub port: u16,
    pub app: App,
    pub admin_port: u16,
    pub process: Process,
    _folder: TempDir,
}

/// Replaces text that must be there.
pub fn edit(config: &str, from: &str, to: &str) -> String {
    assert!(config.contains(from), "the config has no {from:?}");
    config.replace(from, to)
}

/// A shipped config, on loopback at `port` and in front of `app`.
pub fn with_ports(config: &str, port: u16, app: &App) -> String {
    let config = config.replace(r#""::", ipv4_compat: true"#, "0.0.0.0");
    let config = edit(
        &config,
        "0.0.0.0, port_value: 10000}",
        &format!("127.0.0.1, port_value: {port}}}"),
    );
    config.replace("port_value: 3000}", &format!("port_value: {}}}", app.port))
}

impl Envoy {
    /// Runs a shipped config with only its ports changed.
    pub async fn start(config: &str, weir_port: u16) -> Self {
        Self::in_front_of(axum::Router::new(), config, weir_port).await
    }

    pub async fn in_front_of(routes: axum::Router, config: &str, weir_port: u16) -> Self {
        Self::launch("envoy", routes, config, weir_port).await
    }

    pub async fn launch(program: &str, routes: axum::Router, config: &str, weir_port: u16) -> Self {
        let (port, app) = (free_port(), App::start(routes));
        let config = with_ports(config, port, &app)
            .replace("port_value: 8081}", &format!("port_value: {weir_port}}}"));
        let mut command = Command::new(program);
        command.args(["--concurrency", "1", "--disable-hot-restart"]);
        Self::run(command, &config, port, app).await
    }

    /// `config` has a listener on `port`.
    pub async fn run(mut command: Command, config: &str, port: u16, app: App) -> Self {
        let (admin_port, folder) = (free_port(), TempDir::new().unwrap());
        let file = folder.path().join("envoy.yaml");
        std::fs::write(&file, config).unwrap();
        let admin = format!(
            "admin: {{address: {{socket_address: {{address: 127.0.0.1, port_value: {admin_port}}}}}}}"
        );
        let mut process =
            Process::start(command.arg("-c").arg(file).args(["--config-yaml", &admin]));
        process.wait_for_output("starting workers").await;
        eventually("Envoy listens", async || {
            std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
        })
        .await;
        Self {
            port,
            app,
            admin_port,
            process,
            _folder: folder,
        }
    }

    pub fn request(&self, path: &str, headers: &[(&str, &str)]) -> reqwest::RequestBuilder {
        let request = http().get(format!("http://127.0.0.1:{}{path}", self.port));
        headers.iter().fold(request, |request, (name, value)| {
            request.header(*name, *value)
        })
    }

    pub fn post(&self, path: &str) -> reqwest::RequestBuilder {
        http().post(format!("http://127.0.0.1:{}{path}", self.port))
    }

    pub async fn get(&self, path: &str, headers: &[(&str, &str)]) -> reqwest::Response {
        self.request(path, headers).send().await.unwrap()
    }

    pub async fn status(&self, path: &str, headers: &[(&str, &str)]) -> u16 {
        self.get(path, headers).await.status().as_u16()
    }

    /// Sends the path and header lines byte for byte, where a client library would tidy them.
    pub async fn raw_status(&self, path: &str, headers: &[u8]) -> u16 {
        self.raw_call(&format!("GET {path}"), headers).await
    }

    pub async fn raw_call(&self, method_and_path: &str, headers: &[u8]) -> u16 {
        self.raw_call_from(1, method_and_path, headers).await
    }

    /// From 127.0.0.`host`. To the shipped config, any but 1 is another machine.
    pub async fn raw_call_from(&self, host: u8, method_and_path: &str, headers: &[u8]) -> u16 {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, host], 0).into()).unwrap();
        let mut stream = socket
            .connect(([127, 0, 0, 1], self.port).into())
            .await
            .unwrap();
        let line = format!("{method_and_path} HTTP/1.1\r\nhost: app\r\n");
        let request = [line.as_bytes(), headers, b"\r\n"].concat();
        stream.write_all(&request).await.unwrap();
        let mut start = [0; 12];
        stream.read_exact(&mut start).await.unwrap();
        str::from_utf8(&start[9..]).unwrap().parse().unwrap()
    }

    /// Sends a request for each path at once, on one HTTP/2 connection. A stream that is reset gives 0.
    pub async fn burst(&self, paths: &[String], headers: &[(&str, &str)]) -> Vec<u16> {
        let stream = loopback(self.port).connect().await.unwrap();
        let (mut client, connection) = h2::client::handshake(stream).await.unwrap();
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let mut responses = Vec::new();
        for path in paths {
            let mut request = http::Request::get(format!("http://app{path}"));
            for (name, value) in headers {
                request = request.header(*name, *value);
            }
            client = client.ready().await.unwrap();
            responses.push(
                client
                    .send_request(request.body(()).unwrap(), true)
                    .unwrap()
                    .0,
            );
        }
        let status = async |response: h2::client::ResponseFuture| {
            response.await.map_or(0, |head| head.status().as_u16())
        };
        join_all(responses.into_iter().map(status)).await
    }

    /// A counter or gauge. Envoy lists some only once they are used.
    pub async fn stat(&self, name: &str) -> u64 {
        let page = http()
            .get(format!("http://127.0.0.1:{}/stats", self.admin_port))
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap();
        page.lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")?.parse().ok())
            .unwrap_or(0)
    }
}

pub fn header(response: &reqwest::Response, name: &str) -> Option<String> {
    let values: Vec<_> = response
        .headers()
        .get_all(name)
        .iter()
        .map(|value| value.to_str().unwrap())
        .collect();
    (!values.is_empty()).then(|| values.join(", "))
}
