//! The file, and the configs that Envoy takes or rejects with it.

use std::fs;
use std::process::Command;

use super::{admitted, per_hour};
use crate::support::envoy::edit;
use crate::support::module::{ENVOYS, Setup, config_with, library};
use crate::support::process::repo_text;
use crate::support::redis::RedisServer;
use crate::support::weir::{run, run_with};

fn validate(setup: &Setup, config: &str) -> (i32, String) {
    run(setup
        .command()
        .args(["--mode", "validate", "-l", "error", "--config-yaml", config]))
}

#[test]
#[ignore = "needs readelf"]
fn it_needs_only_what_each_of_envoys_images_has() {
    let (_, report) = run(Command::new("readelf")
        .args(["--dynamic", "--version-info"])
        .arg(library()));
    let needed = report
        .lines()
        .filter_map(|line| line.split_once("Shared library: ["));
    let needed: Vec<_> = needed.map(|(_, name)| name).collect();
    let is_in_glibc = |name: &&str| {
        ["libc.so", "libm.so", "ld-linux"]
            .iter()
            .any(|known| name.starts_with(known))
    };
    assert!(
        !needed.is_empty() && needed.iter().all(is_in_glibc),
        "{needed:?}"
    );
    // Static thread-local storage would keep a second copy from loading.
    assert!(
        report.contains("NODELETE") && !report.contains("STATIC_TLS"),
        "{report}"
    );
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn a_second_copy_loads_beside_the_first_as_in_an_upgrade() {
    let mut setup = Setup::new(&per_hour(5), &[]);
    setup.has_lds = true;
    let module = setup.start().await;
    assert_eq!(admitted(&module.envoy, 6).await, 5);
    let copy = module.weir.path("libnext.so");
    fs::copy(library(), &copy).unwrap();
    let by_path = format!("{{module: {{local: {{filename: {}}}}},", copy.display());
    assert!(
        module
            .update_listener(&edit(&module.config, "{name: weir_envoy,", &by_path))
            .await
    );
    crate::support::eventually("the copy decides", async || {
        admitted(&module.envoy, 1).await == 1
    })
    .await;
    assert_eq!(admitted(&module.envoy, 6).await, 4);
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn validation_takes_no_port_and_asks_no_server() {
    let redis = RedisServer::start().await;
    let connections = || {
        redis
            .run::<redis::InfoDict>("INFO stats")
            .get::<u64>("total_connections_received")
            .unwrap()
    };
    let mut setup = Setup::new(
        &per_hour(5),
        &[&format!("redis: {}", redis.url()), "audit_log: audit.log"],
    );
    let _taken = std::net::TcpListener::bind(("127.0.0.1", setup.weir.http_port)).unwrap();
    let before = connections();
    for program in ENVOYS {
        setup.program = program;
        let (code, output) = validate(&setup, &setup.config);
        assert!(code == 0 && !output.contains("cannot listen"), "{output}");
    }
    assert_eq!(connections(), before + 1);
    assert!(!setup.weir.path("audit.log").exists());
}

#[test]
#[ignore = "needs envoy"]
fn a_wrong_config_is_rejected_with_its_cause() {
    let setup = Setup::new(&per_hour(5), &[]);
    fs::write(
        setup.weir.path("bad.yaml"),
        per_hour(5).replace("hour", "huor"),
    )
    .unwrap();
    let route = |config: &str| edit(&setup.config, "{cost: 5}", config);
    for (config, cause) in [
        (
            config_with(&["rules: 'etcd://host/weir/'"]),
            "must be HOST:PORT",
        ),
        (
            config_with(&["rules: bad.yaml"]),
            "bad.yaml:5: unknown unit",
        ),
        (config_with(&["rules: [config, missing]"]), "missing"),
        (
            config_with(&["redis: 'http://:hunter2@host'"]),
            "--redis is not a valid URL",
        ),
        (
            config_with(&["sync-interval: soon"]),
            "invalid value 'soon' for '--sync-interval",
        ),
        (
            config_with(&["acount_header: x"]),
            "did you mean `account_header`?",
        ),
        (
            config_with(&["grpc: '127.0.0.1:1'"]),
            "a setting of the sidecar only",
        ),
        (config_with(&["admin: '0.0.0.0:6070'"]), "token"),
        (config_with(&["redis: {host: a}"]), "`redis` needs a text"),
        (route("{cost: -1}"), "`cost`: invalid value"),
        (
            route("{redis: x}"),
            "a route's config has `domain`, `context` and `cost`, and no `redis`",
        ),
    ] {
        let started = run(setup
            .command()
            .args(["-l", "error", "--config-yaml", &config]));
        for (code, output) in [validate(&setup, &config), started] {
            let said = output
                .lines()
                .find(|line| line.contains("Weir: "))
                .unwrap_or_default();
            assert!(
                code == 1 && said.contains(cause) && !said.contains("hunter2"),
                "{cause}: {output}"
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn the_config_may_be_yaml_in_a_string_and_beats_a_variable() {
    let mut setup = Setup::new(&per_hour(2), &[]);
    let (start, end) = (
        setup.config.find("protobuf.Struct").unwrap(),
        setup.config.find("50ms").unwrap(),
    );
    let yaml = serde_json::json!("shadow: false\nmax-counters: 100000");
    let text = format!("protobuf.StringValue\n{:24}value: {yaml}", "");
    setup.config.replace_range(start..end + 4, &text);
    setup.env.push(("WEIR_SHADOW", "true"));
    assert_eq!(admitted(&setup.start().await.envoy, 3).await, 2);
}

#[test]
fn check_finds_what_lets_a_client_choose_who_it_is() {
    let shipped = repo_text("envoy/module.yaml");
    let check = |config: &str| {
        let files = [
            ("config/edge.yaml", &*repo_text("config/edge.yaml")),
            ("envoy.yaml", config),
        ];
        run_with(&files, "check --strict --envoy envoy.yaml")
    };
    assert_eq!(check(&shipped).0, 0);
    let mut with_rds: serde_json::Value = serde_yaml::from_str(&shipped).unwrap();
    let manager = with_rds
        .pointer_mut("/static_resources/listeners/0/filter_chains/0/filters/0/typed_config")
        .unwrap();
    (manager["route_config"], manager["use_remote_address"]) = Default::default();
    manager["rds"] = serde_json::json!({"route_config_name": "elsewhere"});
    let (_, output) = check(&with_rds.to_string());
    assert!(
        output.contains("[unchecked]") && output.contains("[forged-address]"),
        "{output}"
    );

    let others = "- {name: opa, typed_config: {'@type': x.http.ext_authz.v3.ExtAuthz, grpc_service: {envoy_grpc: {cluster_name: opa}}}} #";
    assert_eq!(
        check(&edit(&shipped, "# For JWTs, jwt_authn goes here", others)).0,
        0
    );
    for (from, to, id) in [
        ("- remove: x-weir-account", "", "[forged-identity]"),
        ("use_remote_address: true", "", "[forged-address]"),
        ("domain: edge", "domain: egde", "[unknown-domain]"),
        ("{cost: 5}", "{domain: other}", "[unknown-domain]"),
    ] {
        let (code, output) = check(&edit(&shipped, from, to));
        assert!(
            code == 1 && output.lines().count() == 1 && output.contains(id),
            "{output}"
        );
    }
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn a_routes_config_that_another_module_made_is_not_read() {
    let mut setup = Setup::new(&per_hour(5), &[]);
    let copy = setup.weir.path("libother.so");
    fs::copy(library(), &copy).unwrap();
    let by_path = format!("{{module: {{local: {{filename: {}}}}},", copy.display());
    setup.config = setup.config.replacen("{name: weir_envoy,", &by_path, 1);
    let envoy = &setup.start().await.envoy;
    assert_eq!(
        [
            envoy.status("/search", &[]).await,
            envoy.status("/", &[]).await
        ],
        [503, 200]
    );
}
