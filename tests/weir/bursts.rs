//! The shipped Envoy configs, with their own timeouts, under a burst and with Weir or Redis stalled.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tempfile::TempDir;

use crate::support::envoy::{Envoy, edit, header};
use crate::support::process::repo_text;
use crate::support::redis::RedisServer;
use crate::support::shipped::{ANN, KEY_1, Stack, edge_rules, start_ext_authz};
use crate::support::weir::Weir;

#[derive(Clone, Copy, Debug)]
enum Shipped {
    RateLimit,
    ExtAuthz,
    Sidecar,
}

const ALL: [Shipped; 3] = [Shipped::RateLimit, Shipped::ExtAuthz, Shipped::Sidecar];
const CALLER: &[(&str, &str)] = &[ANN[0], KEY_1[0]];

impl Shipped {
    /// In each, `CALLER` has five logins.
    async fn start(self, change: impl Fn(String) -> String) -> (Stack, TempDir) {
        let (redis, sockets) = (RedisServer::start().await, TempDir::new().unwrap());
        let on_redis = ["--redis", &redis.url()];
        let (envoy, weir) = match self {
            Self::RateLimit => {
                let weir = Weir::start(&repo_text("config/api.yaml"), &on_redis).await;
                let config = change(repo_text("envoy/envoy.yaml"));
                (Envoy::start(&config, weir.grpc_port).await, weir)
            }
            Self::ExtAuthz => {
                let config = change(repo_text("envoy/ext_authz.yaml"));
                start_ext_authz(&config, &edge_rules(&[]), &on_redis).await
            }
            Self::Sidecar => {
                let socket = sockets.path().join("grpc.sock").display().to_string();
                let rules = edit(&repo_text("deploy/kubernetes/rules.yaml"), "2000", "5");
                let own = [
                    "--grpc",
                    &format!("unix:{socket}"),
                    "--workers",
                    "1",
                    "--buffer-budget",
                    "32",
                ];
                let weir = Weir::start(&rules, &[&on_redis[..], &own].concat()).await;
                let config = change(repo_text("deploy/kubernetes/envoy.yaml"));
                (
                    Envoy::start(&edit(&config, "/run/weir/grpc.sock", &socket), 0).await,
                    weir,
                )
            }
        };
        (Stack { envoy, weir, redis }, sockets)
    }
}

fn count(statuses: &[u16], wanted: u16) -> usize {
    statuses.iter().filter(|status| **status == wanted).count()
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn a_burst_of_logins_admits_exactly_five() {
    for shipped in ALL {
        for (connections, streams) in [(1, 1000), (40, 100)] {
            let (Stack { envoy, .. }, _) = &shipped.start(|config| config).await;
            let paths = vec!["/login".to_owned(); streams];
            let bursts = (0..connections).map(|_| envoy.burst(&paths, CALLER));
            let statuses = join_all(bursts).await.concat();
            assert_eq!(
                (count(&statuses, 200), count(&statuses, 429)),
                (5, connections * streams - 5),
                "{shipped:?}, {connections} connections"
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn no_login_slips_through_among_huge_paths() {
    for shipped in ALL {
        let (Stack { envoy, .. }, _) = &shipped.start(|config| config).await;
        let logins = vec!["/login".to_owned(); 30];
        assert_eq!(count(&envoy.burst(&logins, CALLER).await, 200), 5);
        // Past the limit on headers, and just inside it.
        for length in [59_000, 31_000] {
            let huge = vec![format!("/{}", "a".repeat(length)); 100];
            let flood = join_all((0..3).map(|_| envoy.burst(&huge, CALLER)));
            let (_, statuses) = tokio::join!(flood, envoy.burst(&logins, CALLER));
            assert_eq!(
                count(&statuses, 429),
                logins.len(),
                "{shipped:?}: {statuses:?}"
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn requests_get_503_while_weir_is_paused_or_gone() {
    let fails_closed = async |shipped: Shipped| {
        let (mut stack, _sockets) = shipped.start(|config| config).await;
        assert_eq!(stack.envoy.status("/", CALLER).await, 200);
        stack.weir.process.pause();
        assert_eq!(stack.envoy.status("/chat", &[]).await, 503, "{shipped:?}");
        stack.weir.process.kill();
        let response = stack.envoy.get("/", CALLER).await;
        assert_eq!(response.status(), 503, "{shipped:?}");
        assert_eq!(
            header(&response, "retry-after").unwrap(),
            "1",
            "{shipped:?}"
        );
    };
    join_all(ALL.map(fails_closed)).await;
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn one_line_lets_them_pass() {
    let open = |config: String| {
        let config = config.replace("failure_mode_deny: true", "failure_mode_deny: false");
        config.replace("failure_mode_allow: false", "failure_mode_allow: true")
    };
    for shipped in ALL {
        let (mut stack, _sockets) = shipped.start(open).await;
        stack.weir.process.kill();
        assert_eq!(stack.envoy.status("/", &[]).await, 200, "{shipped:?}");
        if let Shipped::ExtAuthz = shipped {
            let response = stack.envoy.get("/", &[("x-weir-account", "victim")]).await;
            assert!(!response.text().await.unwrap().contains("victim"));
        }
    }
}

/// The simulation holds the wait to the millisecond. This shows that the configs ask for it.
#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn a_frozen_redis_does_not_cost_envoys_long_timeout() {
    for shipped in ALL {
        let (stack, _sockets) = shipped.start(|config| config).await;
        assert_eq!(stack.envoy.status("/", CALLER).await, 200);
        stack.redis.process.pause();
        let started = Instant::now();
        assert_eq!(stack.envoy.status("/", CALLER).await, 200);
        assert!(started.elapsed() < Duration::from_secs(3), "{shipped:?}");
    }
}
