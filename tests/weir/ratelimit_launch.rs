//! Whatever starts envoyproxy/ratelimit starts Weir, with the same rules.

use crate::support::process::{free_port, listener};
use crate::support::ratelimit::{launch, ratelimit, set, start, start_in};
use crate::support::redis::{RedisServer, cluster};
use crate::support::weir::*;
use crate::support::xds::{XdsServer, per_user_config};
use crate::support::{eventually, per_hour, per_user, rules};

fn for_key(key: &str) -> String {
    rules(&[&format!(
        "key: {key}, rate_limit: {{unit: hour, requests_per_unit: 7}}"
    )])
}

/// As the image's entry point, with its variables.
fn image(args: &[&str]) -> std::process::Command {
    let mut image = command();
    image.args(args).env("WEIR_RULES", "/etc/weir");
    image
}

#[tokio::test]
async fn a_container_with_no_command_goes_by_its_environment() {
    let files = [
        ("data/ratelimit/config/a", &*per_hour(1)),
        ("config/b.yaml", &per_hour(2)),
    ];
    let variables =
        "RUNTIME_ROOT=data RUNTIME_SUBDIRECTORY=ratelimit USE_STATSD=false LOG_LEVEL=info";
    for args in [
        &[][..],
        &[
            "-x",
            "--token=hunter2",
            "hunter2",
            "--shadow",
            "--workers",
            "1",
        ],
    ] {
        let weir = launch(folder_with(&files), image(args), variables).await;
        assert_eq!(weir.limit("user=ann").await, Some(1));
        assert_eq!(
            weir.ask("user=ann").await.overall_code == OK,
            !args.is_empty()
        );
        let output = weir.process.output();
        assert_eq!(
            output.contains("does not know -x --token\n"),
            !args.is_empty(),
            "{output}"
        );
        assert!(!output.contains("hunter2"));

        let mut health = image(&["health"]);
        set(&mut health, &format!("{variables} PORT={}", weir.http_port));
        assert_eq!(run(&mut health).0, 0);
    }
    for (args, variables) in [
        (&[][..], "REDIS_URL=redis:6379".to_owned()),
        (&["serve"], variables.to_owned()),
        (
            &[],
            format!("{variables} WEIR_REDIS=redis://127.0.0.1:{}", free_port()),
        ),
    ] {
        let weir = launch(
            folder_with(&files),
            image(args),
            &format!("{variables} WEIR_RULES=config"),
        )
        .await;
        assert_eq!(weir.limit("user=ann").await, Some(2), "{variables}");
    }
}

#[tokio::test]
async fn settings_that_it_ignores_or_takes_in_any_form_stop_nothing() {
    let (_taken, port) = listener();
    for variables in [
        "LOG_FORMAT=logfmt GRPC_MAX_CONNECTION_AGE=2562047h47m16.8s",
        "LOG_FORMAT=JSON GRPC_MAX_CONNECTION_AGE=-1s",
        "GRPC_MAX_CONNECTION_AGE=0 STATS_FLUSH_INTERVAL=0",
        "GRPC_MAX_CONNECTION_AGE=1.5h TRACING_EXPORTER_PROTOCOL=http/protobuf",
        "REDIS_URL=127.0.0.1:1 REDIS_TLS=true REDIS_TLS_CLIENT_CERT=absent.pem",
        &format!("DEBUG_PORT={port} USE_PROMETHEUS=true PROMETHEUS_ADDR=127.0.0.1:{port}"),
    ] {
        let weir = start(Some(&per_hour(1)), variables).await;
        assert_eq!(weir.limit("user=ann").await, Some(1), "{variables}");
    }
}

#[tokio::test]
async fn an_amount_that_was_left_out_is_0_with_a_warning() {
    let rules = per_user("unit: hour");
    let weir = start(Some(&rules), "").await;
    assert_eq!(weir.ask("user=ann").await.overall_code, OVER_LIMIT);
    weir.process
        .until_logged("rules:3: note: this limit has no `requests_per_unit`")
        .await;
    let check = |args| run_with(&[("config/a.yaml", &rules)], args).0;
    assert_eq!([check("check"), check("check --all-files")], [1, 0]);
}

#[tokio::test]
async fn every_file_is_loaded_that_it_would_load() {
    let places = [
        ("inside", "config/a"),
        ("beside", "config.yaml"),
        ("dotted", "config.d/deep/a.yaml"),
        ("hidden", "config/.a.yaml"),
        ("other", "configs/a.yaml"),
    ];
    let files = places.map(|(key, path)| (format!("data/ratelimit/{path}"), for_key(key)));
    let mut files: Vec<_> = files
        .iter()
        .map(|(path, text)| (&**path, &**text))
        .collect();
    files.push(("data/ratelimit/config/.gitkeep", ""));
    for (variables, loaded) in [
        ("", "inside"),
        ("RUNTIME_WATCH_ROOT=true", "inside beside dotted"),
        (
            "RUNTIME_WATCH_ROOT= RUNTIME_IGNOREDOTFILES=",
            "inside beside dotted hidden",
        ),
    ] {
        let weir = start_in(folder_with(&files), variables).await;
        for (key, _) in places {
            let limit = weir.limit(&format!("{key}=a")).await;
            assert_eq!(
                limit.is_some(),
                loaded.contains(key),
                "{key} with {variables}"
            );
        }
    }
    let alone = folder_with(&[("data/ratelimit/config.yaml", &per_hour(1))]);
    let weir = start_in(alone, "RUNTIME_WATCH_ROOT=true").await;
    std::fs::write(weir.path("data/ratelimit/config.yaml"), per_hour(2)).unwrap();
    eventually("the edit is in force", async || {
        weir.limit("user=ann").await == Some(2)
    })
    .await;
}

async fn is_an_error(weir: &Weir) -> bool {
    let call = serde_json::json!({"domain": "api", "descriptors": [{"entries": []}]});
    let post = post_json(&http(), weir.http_port);
    let status = post.json(&call).send().await.unwrap().status();
    let answer = weir.client().should_rate_limit(request("user=ann")).await;
    answer.is_err() && status == 500
}

#[tokio::test]
async fn a_call_is_an_error_until_there_is_a_rule_folder() {
    let weir = start(None, "").await;
    assert!(is_an_error(&weir).await);
    std::fs::create_dir_all(weir.path("data/ratelimit/config")).unwrap();
    std::fs::write(weir.path("data/ratelimit/config/a.yaml"), per_hour(5)).unwrap();
    eventually("the rules arrive", async || !is_an_error(&weir).await).await;
    assert_eq!(weir.limit("user=ann").await, Some(5));

    let empty = start_in(folder_with(&[("data/ratelimit/config/.gitkeep", "")]), "").await;
    assert_eq!(empty.ask("user=ann").await.overall_code, OK);
}

#[tokio::test]
async fn rules_over_xds_are_awaited_and_take_the_default_policy_and_files_beside_them() {
    let mut server = XdsServer::start(None);
    let variables = format!(
        "CONFIG_TYPE=GRPC_XDS_SOTW CONFIG_GRPC_XDS_SERVER_URL=dns:///127.0.0.1:{} FORCE_START_WITHOUT_INITIAL_CONFIG=true
         WEIR_RULES=extra WEIR_ON_STORE_FAILURE=deny",
        server.port
    );
    let own = rules(&[
        "key: file, rate_limit: {unit: hour, requests_per_unit: 3, on_store_failure: local}",
    ]);
    let weir = start_in(folder_with(&[("extra/a.yaml", &own)]), &variables).await;
    let (mut session, _) = server.accept().await;
    assert!(is_an_error(&weir).await);
    assert!(
        session
            .send("1", &[per_user_config(5, 0)])
            .await
            .error_detail
            .is_some()
    );
    assert!(is_an_error(&weir).await);
    session.send("2", &[per_user_config(5, 3)]).await;
    // There is no Redis.
    let denied = weir.ask("user=ann").await;
    assert!(format!("{:?}", denied.dynamic_metadata).contains("unavailable"));
    assert_eq!(
        (
            weir.ask("file=a").await.overall_code,
            weir.limit("file=a").await
        ),
        (OK, Some(3))
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn each_server_may_be_a_url() {
    let redis = RedisServer::with("user rl on >p,w ~* +@all\nuser other on >right ~* +@all").await;
    let at = format!("127.0.0.1:{}", redis.port);
    for (database, user, variables) in [
        (
            3,
            "rl",
            format!("REDIS_URL=redis://{at}?db=3&username=rl&password=p,w"),
        ),
        (4, "rl", format!("REDIS_URL=redis://rl:p%2Cw@{at}/4?db=9")),
        (
            5,
            "other",
            format!("REDIS_URL=redis://rl:wrong@{at}/5 REDIS_AUTH=other:right"),
        ),
    ] {
        let weir = start(Some(&per_hour(1)), &variables).await;
        assert_eq!(weir.ask("user=ann").await.overall_code, OK);
        assert_eq!(
            weir.metric(r#"weir_decisions_total outcome="allowed""#)
                .await,
            1.0
        );
        let clients = redis.run::<String>("CLIENT LIST");
        let is_weirs = |line: &str| {
            line.contains(&format!("db={database} ")) && line.contains(&format!("user={user} "))
        };
        assert!(clients.lines().any(is_weirs), "{clients}");
    }

    let config = format!(
        "requirepass s3cret\nsentinel monitor main 127.0.0.1 {} 1",
        redis.port
    );
    let sentinel = RedisServer::launch("redis-server", &config, &["--sentinel"]).await;
    let variables = format!(
        "REDIS_TYPE=sentinel REDIS_URL=main,redis://:s3cret@127.0.0.1:{},redis://:s3cret@127.0.0.1:{}",
        free_port(),
        sentinel.port
    );
    start(Some(&per_hour(1)), &variables)
        .await
        .ask("user=ann")
        .await;
    assert_eq!(redis.counters().len(), 1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_prefix_may_have_braces_on_a_cluster() {
    let nodes = cluster().await;
    let urls = [0, 1].map(|index| nodes[index].url()).join(",");
    let call: Vec<_> = (0..40).map(|user| format!("user={user}")).collect();
    for (prefix, stored) in [("{team}:", "{team}:"), ("a{b", "a{b"), ("c{}", "c{_}")] {
        let variables = format!("REDIS_TYPE=cluster REDIS_URL={urls} CACHE_KEY_PREFIX={prefix}");
        let weir = start(Some(&per_hour(1)), &variables).await;
        weir.ask(&call.join(" ")).await;
        let keys = nodes[..3].iter().flat_map(RedisServer::counters);
        assert_eq!(
            keys.filter(|key| key.starts_with(stored)).count(),
            40,
            "{prefix}"
        );
    }
    for node in &nodes {
        assert!(!node.run::<String>("INFO errorstats").contains("MOVED"));
    }
}

#[test]
fn a_refusal_names_its_real_cause() {
    for (variables, cause) in [
        ("BACKEND_TYPE=rediss", "\"rediss\" is no backend"),
        (
            "REDIS_TYPE=sentinel REDIS_URL=main",
            "REDIS_URL: it names no server",
        ),
        (
            "GRPC_SERVER_USE_TLS=true",
            "GRPC_SERVER_USE_TLS: it needs GRPC_SERVER_TLS_CERT",
        ),
        (
            "HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED=true",
            "With HEALTHY_WITH",
        ),
        (
            "CONFIG_TYPE=GRPC_XDS_SOTW CONFIG_GRPC_XDS_SERVER_URL=unix:///xds.sock",
            "only over TCP",
        ),
    ] {
        let folder = folder_with(&[]);
        let (code, output) = run(ratelimit(&folder, variables).current_dir(&folder));
        assert!(
            code == 1 && output.contains(cause) && !output.contains("--"),
            "{output}"
        );
    }
}

#[tokio::test]
async fn a_flag_whose_value_ends_in_its_name_is_only_a_flag() {
    let folder = folder_with(&[("etc/ratelimit/a.yaml", &per_hour(7))]);
    let mut command = command();
    command.arg("--rules=etc/ratelimit");
    let weir = Weir::launch(folder, command, [(); 3].map(|()| free_port())).await;
    assert_eq!(weir.limit("user=ann").await, Some(7));
}

#[tokio::test]
async fn a_flag_that_its_variables_overrule_gets_a_warning() {
    let folder = folder_with(&[("data/ratelimit/config/a", &per_hour(1))]);
    let command = image(&["ratelimit", "--redis-prefix", "a", "--shadow"]);
    let variables =
        "RUNTIME_ROOT=data RUNTIME_SUBDIRECTORY=ratelimit USE_STATSD=false LOG_LEVEL=info";
    let weir = launch(folder, command, variables).await;
    assert!(weir.process.output().contains("overrule --redis-prefix\n"));
}
