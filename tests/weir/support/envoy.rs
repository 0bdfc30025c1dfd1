//! A real Envoy, and an app for it to stand in front of.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::http::{HeaderMap, Uri};
use tempfile::TempDir;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::eventually;
use super::process::{Process, free_port, listener};
use super::weir::http;

/// Answers with the request's headers. `/export` waits while `hold` is set, and `/chat?N` says
/// that it used N tokens.
pub struct App {
    pub port: u16,
    pub hold: watch::Sender<bool>,
    exports: Arc<AtomicUsize>,
    _task: AbortOnDropHandle<std::io::Result<()>>,
}

impl App {
    pub fn start() -> Self {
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
        let task =
            tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        Self {
            port,
            hold,
            exports,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub async fn until_exports(&self, count: usize) {
        eventually("the exports reach the app", async || {
            self.exports.load(Ordering::SeqCst) == count
        })
        .await;
    }
}

pub struct Envoy {
    pub port: u16,
    pub app: App,
    admin_port: u16,
    _process: Process,
    _folder: TempDir,
}

/// Replaces text that must be there.
pub fn edit(config: &str, from: &str, to: &str) -> String {
    assert!(config.contains(from), "the config has no {from:?}");
    config.replace(from, to)
}

impl Envoy {
    /// Runs a shipped config with only its ports changed, and a timeout that a busy machine can meet.
    pub async fn start(config: &str, weir_port: u16) -> Self {
        let (port, admin_port, app, folder) = (
            free_port(),
            free_port(),
            App::start(),
            TempDir::new().unwrap(),
        );
        let config = edit(
            config,
            "0.0.0.0, port_value: 10000}",
            &format!("127.0.0.1, port_value: {port}}}"),
        );
        let config = config.replace("port_value: 8081}", &format!("port_value: {weir_port}}}"));
        let config = config.replace("port_value: 3000}", &format!("port_value: {}}}", app.port));
        std::fs::write(
            folder.path().join("envoy.yaml"),
            config.replace("timeout: 0.05s", "timeout: 20s"),
        )
        .unwrap();
        let admin = format!(
            "admin: {{address: {{socket_address: {{address: 127.0.0.1, port_value: {admin_port}}}}}}}"
        );
        let mut command = Command::new("envoy");
        command.current_dir(&folder).args([
            "-c",
            "envoy.yaml",
            "--concurrency",
            "1",
            "--disable-hot-restart",
            "--config-yaml",
            &admin,
        ]);
        let mut process = Process::start(&mut command);
        process.wait_for_output("starting workers").await;
        eventually("Envoy listens", async || {
            std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
        })
        .await;
        Self {
            port,
            app,
            admin_port,
            _process: process,
            _folder: folder,
        }
    }

    pub fn request(&self, path: &str, headers: &[(&str, &str)]) -> reqwest::RequestBuilder {
        let request = http().get(format!("http://127.0.0.1:{}{path}", self.port));
        headers.iter().fold(request, |request, (name, value)| {
            request.header(*name, *value)
        })
    }

    pub async fn get(&self, path: &str, headers: &[(&str, &str)]) -> reqwest::Response {
        self.request(path, headers).send().await.unwrap()
    }

    pub async fn status(&self, path: &str, headers: &[(&str, &str)]) -> u16 {
        self.get(path, headers).await.status().as_u16()
    }

    /// Sends the path and header lines byte for byte, where a client library would tidy them.
    pub async fn raw_status(&self, path: &str, headers: &[u8]) -> u16 {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};
        let mut stream = tokio::net::TcpStream::connect(("127.0.0.1", self.port))
            .await
            .unwrap();
        let request = [
            format!("GET {path} HTTP/1.1\r\nhost: app\r\n").as_bytes(),
            headers,
            b"\r\n",
        ]
        .concat();
        stream.write_all(&request).await.unwrap();
        let mut start = [0; 12];
        stream.read_exact(&mut start).await.unwrap();
        str::from_utf8(&start[9..]).unwrap().parse().unwrap()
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
