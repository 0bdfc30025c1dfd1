//! Rules from a real etcd.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nix::sys::signal::Signal;

use crate::support::certs::Certs;
use crate::support::etcd::etcd_cluster;
use crate::support::proxy::{Link, Proxy};
use crate::support::weir::{Weir, command, http, run};
use crate::support::{eventually, per_hour, rules};

fn tenant(name: &str, amount: u32) -> String {
    rules(&[&format!(
        "key: user, value: {name}, rate_limit: {{unit: hour, requests_per_unit: {amount}}}"
    )])
}

async fn until_limit(weir: &Weir, name: &str, amount: u32) {
    eventually(&format!("{name}'s limit is {amount}"), async || {
        weir.limit(&format!("user={name}")).await == Some(amount)
    })
    .await;
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn a_bad_document_keeps_its_last_good_form_and_blocks_nobody() {
    let etcd = &etcd_cluster(1, None).await[0];
    etcd.put("/weir/b", &tenant("b", 10)).await;
    etcd.put("/weir/never-good", "domain: [").await;
    etcd.put("/weir0-other-prefix", &tenant("c", 99)).await;
    let url = format!("etcd://127.0.0.1:{}/weir/", etcd.port);
    let weir = Weir::start(&per_hour(1), &["--rules", "config", "--rules", &url]).await;
    assert_eq!(
        (weir.limit("user=b").await, weir.limit("user=c").await),
        (Some(10), Some(1))
    );

    etcd.put("/weir/b", &tenant("b", 20).replace("hour", "huor"))
        .await;
    // It sorts first, and clashes with a rule that is in force.
    etcd.put("/weir/a", &tenant("b", 77)).await;
    std::fs::write(weir.path("config/rules.yaml"), "broken: [").unwrap();
    eventually("the file is refused", async || {
        weir.process.output().contains("config/rules.yaml")
    })
    .await;
    etcd.put("/weir/c", &tenant("c", 30)).await;
    until_limit(&weir, "c", 30).await;
    assert_eq!(
        (
            weir.limit("user=b").await,
            weir.limit("user=x").await,
            weir.metric("weir_rules_stale").await
        ),
        (Some(10), Some(1), 1.0)
    );
    for place in [
        "etcd:/weir/b:3: unknown unit",
        "etcd:/weir/a:3: `user=b` already has a rule",
        "etcd:/weir/never-good:",
    ] {
        weir.process.until_logged(place).await;
    }

    etcd.ctl(&["del", "/weir/b"]).await;
    until_limit(&weir, "b", 77).await;
    etcd.ctl(&["del", "--prefix", "/weir/"]).await;
    until_limit(&weir, "c", 1).await;
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn changes_made_and_compacted_while_disconnected_are_not_lost() {
    let etcd = &etcd_cluster(1, None).await[0];
    etcd.put("weir/gone", &tenant("gone", 10)).await;
    let proxy = Proxy::to(etcd.port);
    let weir = Weir::start(
        &per_hour(1),
        &[
            "--rules",
            &format!("config;etcd://127.0.0.1:{}?prefix=weir/", proxy.port),
        ],
    )
    .await;
    proxy.set(Link::Refusing);
    eventually("Weir notices", async || {
        weir.process.output().contains("cannot follow etcd")
    })
    .await;
    etcd.ctl(&["del", "weir/gone"]).await;
    etcd.put("weir/new", &tenant("new", 20)).await;
    etcd.ctl(&["compact", "--physical", "4"]).await;
    assert_eq!(weir.limit("user=gone").await, Some(10));

    proxy.set(Link::Open);
    until_limit(&weir, "new", 20).await;
    assert_eq!(weir.limit("user=gone").await, Some(1));
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn a_lost_member_is_left_for_another() {
    let members = etcd_cluster(3, None).await;
    members[0].put("/weir/a", &tenant("a", 10)).await;
    let hosts: Vec<_> = members
        .iter()
        .map(|member| format!("127.0.0.1:{}", member.port))
        .collect();
    let weir = Weir::start(
        "",
        &["--rules", &format!("etcd://{}/weir", hosts.join(","))],
    )
    .await;
    // Frozen and not killed, so that Weir's connection gives no sign.
    members[0].process.signal(Signal::SIGSTOP);
    members[1].put("/weir/a", &tenant("a", 20)).await;
    until_limit(&weir, "a", 20).await;
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn tls_and_a_user_who_may_only_read_the_prefix() {
    let certs = Certs::new();
    let etcd = &mut etcd_cluster(1, Some(&certs)).await[0];
    let setup = [
        "user add root:root",
        "user grant-role root root",
        "role add reader",
        "role grant-permission reader --prefix read /weir/",
    ];
    for command in setup.into_iter().chain([
        "user add weir:s3cr@t",
        "user grant-role weir reader",
        "auth enable",
    ]) {
        etcd.ctl(&command.split(' ').collect::<Vec<_>>()).await;
    }
    etcd.client_args.push("--user=root:root".into());
    let [ca, cert, key] = ["ca.pem", "client.pem", "client.key"].map(|file| certs.path(file));
    let start = async |password: &str| {
        let url = format!("etcds://weir:{password}@127.0.0.1:{}/weir/", etcd.port);
        let tls = [
            "--rules-ca",
            &ca,
            "--rules-cert",
            &cert,
            "--rules-key",
            &key,
        ];
        Weir::start(
            "",
            &[
                &[
                    "--rules",
                    &url,
                    "--start-without-rules",
                    "--log-level",
                    "debug",
                ],
                &tls[..],
            ]
            .concat(),
        )
        .await
    };
    let (mut weir, mut stranger) = (start("s3cr%40t").await, start("s3cr-wrong").await);
    etcd.put("/weir/a", &tenant("a", 10)).await;
    until_limit(&weir, "a", 10).await;
    eventually("the wrong password is reported", async || {
        stranger.process.output().contains("authentication failed")
    })
    .await;
    assert!(
        !(weir.process.last_output().await + &stranger.process.last_output().await)
            .contains("s3cr")
    );
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn only_bad_rules_or_none_stop_the_start() {
    let etcd = &etcd_cluster(1, None).await[0];
    etcd.put("/weir/a", &tenant("a", 10).replace("hour", "huor"))
        .await;
    for (prefix, cause) in [("weir", "unknown unit"), ("wier", "has no rules")] {
        let (code, output) = run(command().args([
            "--rules",
            &format!("etcd://127.0.0.1:{}/{prefix}/", etcd.port),
        ]));
        assert!(
            code == 1 && output.lines().last().unwrap().contains(cause),
            "{output}"
        );
    }
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn a_login_may_come_before_authentication_and_the_rules_may_outgrow_one_message() {
    let etcd = &etcd_cluster(1, None).await[0];
    let padding = format!("#{}\n", "x".repeat(1_400_000));
    let api = format!("http://127.0.0.1:{}/v3/kv/put", etcd.port);
    // Small ones first, so that the pages grow before they must shrink.
    for number in 0..180 {
        let padding = if number < 80 { "" } else { &padding };
        let [key, value] = [
            format!("/weir/{number:03}"),
            tenant(&number.to_string(), 7) + padding,
        ];
        let body = format!(
            r#"{{"key": "{}", "value": "{}"}}"#,
            STANDARD.encode(key),
            STANDARD.encode(value)
        );
        assert_eq!(
            http().post(&api).body(body).send().await.unwrap().status(),
            200
        );
    }
    let url = format!("etcd://weir:secret@127.0.0.1:{}/weir/", etcd.port);
    let weir = Weir::start("", &["--rules", &url]).await;
    assert_eq!(
        [weir.limit("user=0").await, weir.limit("user=179").await],
        [Some(7); 2]
    );
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn to_delete_a_key_that_another_needs_holds_up_no_other() {
    let etcd = &etcd_cluster(1, None).await[0];
    etcd.put(
        "/weir/pool",
        "domain: api\npools: {all: {unit: hour, requests_per_unit: 100}}",
    )
    .await;
    etcd.put(
        "/weir/member",
        &rules(&["key: tenant, rate_limit: {pool: all}"]),
    )
    .await;
    etcd.put("/weir/a", &tenant("a", 10)).await;
    let url = format!("etcd://127.0.0.1:{}/weir/", etcd.port);
    let weir = Weir::start(&per_hour(1), &["--rules", "config", "--rules", &url]).await;

    etcd.ctl(&["del", "/weir/pool"]).await;
    weir.until_metric("weir_rules_stale", 1.0).await;
    etcd.put("/weir/b", &tenant("b", 20)).await;
    until_limit(&weir, "b", 20).await;
    etcd.ctl(&["del", "/weir/a"]).await;
    until_limit(&weir, "a", 1).await;
    assert!(weir.limit("tenant=t").await.is_some());

    etcd.ctl(&["del", "/weir/member"]).await;
    weir.until_metric("weir_rules_stale", 0.0).await;
    assert_eq!(weir.limit("tenant=t").await, None);
}
