//! Who may spend, what a lease can do, and what a fingerprint gives away.

use base64::prelude::*;
use sha2::{Digest, Sha256};

use crate::support::process::free_port;
use crate::support::redis::RedisServer;
use crate::support::rig::*;
use crate::support::weir::{FINGERPRINT, SECRET, Weir, http, post_json};
use crate::support::{eventually, per_hour, rules};

on_both_stores!(a_forged_lease_damages_no_counter);

fn slots_and_rate() -> String {
    rules(&[
        "key: job, rate_limit: {algorithm: concurrency, max_in_flight: 2, lease: 1h}",
        "key: user, rate_limit: {unit: hour, requests_per_unit: 2}",
    ])
}

async fn a_forged_lease_damages_no_counter(on: On) {
    let rig = Rig::new(on, &slots_and_rate()).await;
    let real = rig.ask("job=a user=ann").await.lease.unwrap();
    assert!(rig.ask("job=a user=ann").await.passed());
    rig.at(MINUTE);

    let real = BASE64_URL_SAFE_NO_PAD
        .decode(&real.token()["weir1.".len()..])
        .unwrap();
    for target in ["user=ann", "job=a"] {
        let counter = &rig.limiter.explain("api", &descriptor(target)).limits[0].counter;
        let key = BASE64_URL_SAFE_NO_PAD.decode(counter).unwrap();
        for (window, id) in [(SECOND, &real[..6]), (HOUR, &[0; 6])] {
            for signature in [&real[28..], &[]] {
                let forged = [id, &key, &window.to_be_bytes()[2..], signature].concat();
                rig.ask(&format!(
                    "lease=weir1.{}",
                    BASE64_URL_SAFE_NO_PAD.encode(forged)
                ))
                .await;
            }
        }
        assert!(!rig.ask(target).await.passed(), "{target}");
        let usage = rig.limiter.usage("api", &descriptor(target)).await.unwrap();
        assert_eq!(usage.limits[0].remaining, Some(0), "{target}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn any_replica_takes_a_lease_back() {
    let first = Rig::new(On::Redis, &slots_and_rate()).await;
    let give_back = async |rig: &Rig, granted: weir::Decision| {
        rig.decide([granted.lease.unwrap().descriptor()]).await;
    };
    // It has never seen the key, but shares the secret.
    let second = first.replica(&slots_and_rate()).await;
    give_back(&second, first.ask("job=a").await).await;
    assert_eq!(first.ask("job=a").await.left(0), 1);

    // It has another secret, but knows the key.
    let own_secret =
        |setup: &mut Setup| setup.counters.secret = weir::SharedSecret::new(Some(SECRET));
    let third = Rig::on_urls(&[first.server().url()], &slots_and_rate(), own_secret).await;
    let granted = first.ask("job=a").await;
    assert!(!third.ask("job=a").await.passed());
    give_back(&third, granted).await;
    assert!(third.ask("job=a").await.passed());
}

fn fingerprint(weir: &Weir) -> String {
    let (_, usage) = weir.run(&["usage", "api", "user=hunter2"]);
    usage[usage.find('#').unwrap()..][..13].to_owned()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn replicas_agree_on_fingerprints_that_nobody_else_can_make() {
    let redis = RedisServer::start().await;
    let start = async |args: &[&str]| Weir::start(&per_hour(1), args).await;
    let on_redis = ["--redis", &redis.url()];
    let (first, second) = (start(&on_redis).await, start(&on_redis).await);
    eventually("they agree", async || {
        fingerprint(&first) == fingerprint(&second)
    })
    .await;
    let shared = fingerprint(&first);
    assert!(!hex::encode(Sha256::digest("hunter2")).contains(&shared[1..]));
    assert_ne!(fingerprint(&start(&[]).await), shared);
    assert!(
        first
            .run(&["explain", "api", "user=hunter2"])
            .1
            .contains("Descriptor  user=hunter2")
    );

    redis.exec("FLUSHALL");
    eventually("Redis has the secret again", async || {
        !redis.run::<Vec<String>>("KEYS *secret").is_empty()
    })
    .await;
    let third = start(&on_redis).await;
    eventually("it is the same", async || fingerprint(&third) == shared).await;
    assert_eq!(
        fingerprint(&start(&[&on_redis[..], &["--secret", SECRET]].concat()).await),
        FINGERPRINT
    );
}

#[tokio::test]
async fn json_is_for_loopback_and_for_no_web_page() {
    let post = async |port: u16, headers: &[(&str, &str)]| {
        let body =
            r#"{"domain": "api", "descriptors": [{"entries": [{"key": "user", "value": "ann"}]}]}"#;
        let mut request = post_json(&http(), port).body(body);
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        request.send().await.unwrap().status().as_u16()
    };
    let weir = Weir::start(&per_hour(1), &[]).await;
    for header in [
        ("origin", "https://evil.example"),
        ("origin", "null"),
        ("sec-fetch-site", "cross-site"),
    ] {
        assert_eq!(post(weir.http_port, &[header]).await, 403);
    }
    assert_eq!(post(weir.http_port, &[]).await, 200);

    for (flags, status) in [(&[][..], 403), (&["--http-json"], 200)] {
        let port = free_port();
        let everywhere = ["--http", &format!("0.0.0.0:{port}")];
        let _weir = Weir::start(&per_hour(1), &[&everywhere, flags].concat()).await;
        assert_eq!(post(port, &[]).await, status);
        assert_eq!(crate::support::weir::get(port, "/metrics").await.0, 200);
    }
}
