//! A real Envoy with the module in it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use super::envoy::{App, Envoy, edit, with_ports};
use super::eventually;
use super::process::{free_port, repo_text};
use super::weir::{Operator, folder_with};

/// Each that one build of the module must load in.
pub const ENVOYS: [&str; 3] = ["envoy-1.38", "envoy-1.39", "envoy"];

pub fn library() -> PathBuf {
    let path = Path::new(env!("CARGO_BIN_EXE_weir")).with_file_name("libweir_envoy.so");
    // `cargo test` builds the program again after an edit, but not the module.
    let sources =
        fs::read_to_string(path.with_extension("d")).expect("tests/run.sh builds the module");
    let modified = |path: &Path| fs::metadata(path).and_then(|file| file.modified()).ok();
    let is_newer = |source: &&str| modified(Path::new(source)) > modified(&path);
    assert_eq!(
        sources.split_whitespace().find(is_newer),
        None,
        "tests/run.sh builds the module again"
    );
    path
}

/// The shipped config, for the domain `api`, with these lines added to the filter's config.
pub fn config_with(settings: &[&str]) -> String {
    let lines = [&["domain: api"], settings].concat();
    edit(
        &repo_text("envoy/module.yaml"),
        "domain: edge",
        &lines.join(&format!("\n{:26}", "")),
    )
}

pub struct Setup {
    pub program: &'static str,
    pub config: String,
    pub app: axum::Router,
    /// The listener comes from a file, as it would from a control plane.
    pub has_lds: bool,
    pub args: Vec<String>,
    pub env: Vec<(&'static str, &'static str)>,
    pub weir: Operator,
    pub port: u16,
}

pub struct Module {
    pub envoy: Envoy,
    pub weir: Operator,
    /// With its ports filled in.
    pub config: String,
}

impl Setup {
    /// The rules are in `config/rules.yaml` of its folder.
    pub fn new(rules: &str, settings: &[&str]) -> Self {
        Self {
            program: "envoy",
            config: config_with(settings),
            app: axum::Router::new(),
            has_lds: false,
            args: vec!["--disable-hot-restart".into()],
            env: Vec::new(),
            weir: Operator {
                folder: folder_with(&[("config/rules.yaml", rules)]),
                http_port: free_port(),
                admin_port: free_port(),
            },
            port: free_port(),
        }
    }

    pub fn patient(mut self) -> Self {
        self.config = edit(&self.config, "store_timeout: 50ms", "store_timeout: 30s");
        self
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(self.program);
        command
            .current_dir(&self.weir.folder)
            .env(
                "ENVOY_DYNAMIC_MODULES_SEARCH_PATH",
                library().parent().unwrap(),
            )
            .env("WEIR_HTTP", format!("127.0.0.1:{}", self.weir.http_port))
            .env("WEIR_ADMIN", format!("127.0.0.1:{}", self.weir.admin_port))
            .envs(self.env.iter().copied())
            .args(["--concurrency", "2"])
            .args(&self.args);
        command
    }

    pub async fn start(self) -> Module {
        let (command, app) = (self.command(), App::start(self.app));
        let config = with_ports(&self.config, self.port, &app);
        let mut bootstrap = config.clone();
        if self.has_lds {
            let mut parsed: Value = serde_yaml::from_str(&config).unwrap();
            parsed["static_resources"]["listeners"] = json!([]);
            parsed["node"] = json!({"id": "test", "cluster": "test"});
            let source = json!({"path_config_source": {"path": self.weir.path("lds.json")}});
            parsed["dynamic_resources"] = json!({"lds_config": source});
            bootstrap = parsed.to_string();
            write_listener(&self.weir, &config);
        }
        Module {
            envoy: Envoy::run(command, &bootstrap, self.port, app).await,
            weir: self.weir,
            config,
        }
    }
}

fn write_listener(weir: &Operator, config: &str) {
    let mut config: Value = serde_yaml::from_str(config).unwrap();
    let mut listener = config["static_resources"]["listeners"][0].take();
    listener["@type"] = "type.googleapis.com/envoy.config.listener.v3.Listener".into();
    fs::write(
        weir.path("draft"),
        json!({"resources": [listener]}).to_string(),
    )
    .unwrap();
    fs::rename(weir.path("draft"), weir.path("lds.json")).unwrap();
}

impl Module {
    /// With a long wait for Redis, for a test that would fail if a busy machine made one call local.
    pub async fn patient(rules: &str, settings: &[&str]) -> Self {
        let module = Setup::new(rules, settings).patient().start().await;
        module.until_serving().await;
        module
    }

    pub async fn start(rules: &str, settings: &[&str]) -> Self {
        let module = Setup::new(rules, settings).start().await;
        module.until_serving().await;
        module
    }

    pub async fn until_serving(&self) {
        let is_open = |port| std::net::TcpStream::connect(("127.0.0.1", port)).is_ok();
        let ports = [self.weir.http_port, self.weir.admin_port];
        eventually("Weir's ports are open", async || {
            ports.into_iter().all(is_open)
        })
        .await;
    }

    /// Returns whether Envoy took it.
    pub async fn update_listener(&self, config: &str) -> bool {
        let outcomes = async || {
            let stat = async |name| {
                self.envoy
                    .stat(&format!("listener_manager.lds.{name}"))
                    .await
            };
            (stat("update_success").await, stat("update_rejected").await)
        };
        let before = outcomes().await;
        write_listener(&self.weir, config);
        eventually("Envoy reads the update", async || {
            outcomes().await != before
        })
        .await;
        let is_warming = async |what| {
            self.envoy
                .stat(&format!("listener_manager.total_listeners_{what}"))
                .await
                > 0
        };
        eventually("the listener is in force", async || {
            !is_warming("warming").await
        })
        .await;
        outcomes().await.0 > before.0
    }
}
