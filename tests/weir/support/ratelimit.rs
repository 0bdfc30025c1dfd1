//! Weir, started as envoyproxy/ratelimit would be.

use std::process::Command;

use tempfile::TempDir;

use super::process::free_port;
use super::redis::RedisServer;
use super::weir::{Weir, folder_with};

/// What Istio, Contour and Envoy Gateway all set.
const COMMON: &str = "REDIS_SOCKET_TYPE=tcp USE_STATSD=false RUNTIME_ROOT=data RUNTIME_SUBDIRECTORY=ratelimit \
                      RUNTIME_WATCH_ROOT=false RUNTIME_IGNOREDOTFILES=true LOG_LEVEL=debug";

/// Started by a link named `ratelimit`.
pub fn ratelimit(folder: &TempDir, variables: &str) -> Command {
    let link = folder.path().join("ratelimit");
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_weir"), &link).unwrap();
    let mut command = Command::new(link);
    command.env_clear();
    // Nothing listens there.
    set(
        &mut command,
        &format!("{COMMON} REDIS_URL=127.0.0.1:{} {variables}", free_port()),
    );
    command
}

/// Later variables override earlier ones.
pub fn set(command: &mut Command, variables: &str) {
    command.envs(
        variables
            .split_whitespace()
            .filter_map(|pair| pair.split_once('=')),
    );
}

pub async fn start(rules: Option<&str>, variables: &str) -> Weir {
    let files = Vec::from_iter(rules.map(|rules| ("data/ratelimit/config/team/rules", rules)));
    start_in(folder_with(&files), variables).await
}

pub async fn start_in(folder: TempDir, variables: &str) -> Weir {
    let command = ratelimit(&folder, "");
    launch(folder, command, variables).await
}

/// Its debug port is its `admin_port`.
pub async fn launch(folder: TempDir, mut command: Command, variables: &str) -> Weir {
    let [grpc, http, debug] = [free_port(), free_port(), free_port()];
    let hosts = "HOST=127.0.0.1 GRPC_HOST=127.0.0.1 DEBUG_HOST=127.0.0.1";
    set(
        &mut command,
        &format!("{hosts} GRPC_PORT={grpc} PORT={http} DEBUG_PORT={debug} {variables}"),
    );
    let mut weir = Weir::launch(folder, command, [grpc, http, free_port()]).await;
    weir.operator.admin_port = debug;
    weir
}

pub fn redis_url(redis: &RedisServer) -> String {
    format!("REDIS_URL=127.0.0.1:{}", redis.port)
}
