//! The admin port: its commands, its guard, and its page in a real browser.

use serde_json::{Value, json};

use crate::support::browser::Browser;
use crate::support::redis::RedisServer;
use crate::support::weir::*;
use crate::support::{eventually, per_hour, per_user, rules};

fn open_and_secret() -> String {
    let limit = "rate_limit: {unit: hour, requests_per_unit: 2}";
    rules(&[
        &format!("key: user, log_value: true, {limit}"),
        &format!("key: token, {limit}"),
    ])
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn usage_spends_nothing_and_a_reset_reaches_every_replica() {
    let (redis, rules) = (
        RedisServer::start().await,
        per_user("unit: hour, requests_per_unit: 1, penalty: {after: 1, block: 1h}"),
    );
    let (weir, other) = (
        Weir::start(&rules, &["--redis", &redis.url()]).await,
        Weir::start(&rules, &["--redis", &redis.url()]).await,
    );
    let left = |action| {
        serde_json::from_str::<Value>(&weir.run(&[action, "api", "user=ann", "--json"]).1).unwrap()
            ["limits"][0]["remaining"]
            .clone()
    };
    assert_eq!([left("usage"), left("usage")], [1, 1]);
    assert_eq!(
        [
            other.ask("user=ann").await.overall_code,
            other.ask("user=ann").await.overall_code
        ],
        [OK, OVER_LIMIT]
    );
    let table = weir.run(&["usage", "api", "user=ann"]).1;
    assert!(
        table.contains("LEFT") && table.contains(&redis.counters()[0][9..]),
        "{table}"
    );

    assert_eq!([left("usage"), left("reset")], [0, 1]);
    eventually("the other replica lets her in", async || {
        other.ask("user=ann").await.overall_code == OK
    })
    .await;
    let (code, output) = weir.run(&["reset", "api", "usr=ann"]);
    assert!(
        code == 1 && output.contains("did you mean \"user\"?"),
        "{output}"
    );
}

#[tokio::test]
async fn top_ranks_keys_and_shows_only_values_that_may_be_shown() {
    let weir = Weir::start(&open_and_secret(), &["--secret", SECRET]).await;
    for (descriptor, calls) in [
        ("user=\x1b[2Jann", 5),
        ("token=hunter2", 4),
        ("user=bob", 1),
        ("typo=hunter2", 2),
    ] {
        for _ in 0..calls {
            weir.ask(descriptor).await;
        }
    }
    let top: Value = serde_json::from_str(&weir.run(&["top", "--json"]).1).unwrap();
    let ranking = |name: &str| {
        json!(
            top[name]
                .as_array()
                .unwrap()
                .iter()
                .map(|key| json!([key["descriptor"], key["count"]]))
                .collect::<Vec<_>>()
        )
    };
    assert_eq!(
        ranking("most_denied"),
        json!([
            ["user=\\u{1b}[2Jann", 3],
            [format!("token={FINGERPRINT}"), 2]
        ])
    );
    assert_eq!(
        (&ranking("most_active")[2], ranking("unmatched")),
        (
            &json!(["user=bob", 1]),
            json!([[format!("typo={FINGERPRINT}"), 2]])
        )
    );
    let table = weir.run(&["top"]).1;
    assert!(
        table.starts_with("DENIED  DOMAIN  RULE   DESCRIPTOR ")
            && table.contains("\n3       api     user   user=")
            && !table.contains('\x1b'),
        "{table}"
    );
}

#[tokio::test]
async fn cross_site_and_foreign_host_requests_are_refused() {
    let weir = Weir::start(&per_hour(1), &[]).await;
    let own = format!("http://127.0.0.1:{}", weir.admin_port);
    let cases = [
        (("origin", own.as_str()), 200),
        (("host", "localhost:9999"), 200),
        (("host", "evil.example"), 403),
        (("host", "127.0.0.1.evil.example"), 403),
        (("origin", "http://evil.example"), 403),
        (("origin", "null"), 403),
        (("sec-fetch-site", "same-site"), 403),
        (("content-type", "text/plain"), 415),
    ];
    for ((name, value), status) in cases {
        let request = http()
            .post(format!("{own}/api/reset"))
            .header(name, value)
            .json(&json!({"domain": "api", "descriptor": "user=a"}));
        assert_eq!(
            request.send().await.unwrap().status(),
            status,
            "{name}: {value}"
        );
    }
}

#[tokio::test]
async fn beyond_loopback_there_must_be_a_token() {
    let folder = folder_with(&[("config/a.yaml", &per_hour(1))]);
    let (code, output) = run(command().current_dir(&folder).args([
        "--grpc",
        "127.0.0.1:0",
        "--admin",
        "0.0.0.0:0",
        "--admin-token",
        " ",
    ]));
    assert!(
        code == 1 && output.contains("needs --admin-token"),
        "{output}"
    );

    let weir = Weir::start(&per_hour(1), &["--admin-token", "t0ken"]).await;
    assert_eq!(
        [
            weir.run(&["top"]).0,
            weir.run(&["top", "--admin-token", "wrong"]).0,
            weir.run(&["top", "--admin-token", "t0ken"]).0
        ],
        [1, 1, 0]
    );
    let page = || http().get(format!("http://127.0.0.1:{}/", weir.admin_port));
    assert!(
        page()
            .send()
            .await
            .unwrap()
            .headers()
            .contains_key("www-authenticate")
    );
    assert_eq!(
        page()
            .basic_auth("anyone", Some("t0ken"))
            .send()
            .await
            .unwrap()
            .status(),
        200
    );
}

#[tokio::test]
#[ignore = "needs chromium and redis-server"]
async fn the_status_page_works_in_a_browser() {
    let mut redis = RedisServer::start().await;
    let weir = Weir::start(&open_and_secret(), &["--redis", &redis.url()]).await;
    let browser = Browser::open(&format!("http://127.0.0.1:{}/", weir.admin_port)).await;
    browser.until_text("#store", "is up").await;
    browser.until_text("#rules", "2 per hour").await;

    let hostile = "user=<img/src=x/onerror=document.title='pwned'>";
    for descriptor in [hostile, hostile, hostile, "token=hunter2", "typo=hunter2"] {
        weir.ask(descriptor).await;
    }
    browser.until_text("#unmatched", "typo=#").await;
    browser.until_text("#most_denied", hostile).await;
    let is_drawn = "document.querySelector('canvas').getContext('2d').getImageData(0, 0, 480, 48).data.some((byte) => byte)";
    assert_eq!(
        browser
            .evaluate(&format!(
                "[document.title, document.images.length, document.body.innerText.includes('hunter2'), {is_drawn}]"
            ))
            .await,
        json!(["Weir", 0, false, true])
    );

    browser.fill("#descriptor", hostile).await;
    for (button, text) in [
        ("top", "1 denied by 2 per hour"),
        ("usage", "0 left"),
        ("reset", "2 left"),
        ("explain", "Matches user  (config/rules.yaml:3)"),
    ] {
        browser.click(&format!("button[value={button}]")).await;
        if button == "reset" {
            browser.click("button[value=yes]").await;
        }
        browser.until_text("#answer", text).await;
    }
    assert_eq!(weir.ask(hostile).await.overall_code, OK);
    browser.fill("#descriptor", "usr=ann").await;
    browser.click("button[value=explain]").await;
    browser.until_text("#answer", "did you mean").await;

    std::fs::write(weir.path("config/rules.yaml"), "domian: api").unwrap();
    redis.process.kill();
    browser
        .until_text("#reload", "did you mean `domain`?")
        .await;
    browser.until_text("#store", "is down").await;
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs chromium"]
async fn on_a_phone_the_page_blocks_overrides_and_lifts_once_it_has_asked() {
    let weir = Weir::start(
        &per_user("name: rate, unit: hour, requests_per_unit: 2"),
        &[],
    )
    .await;
    let browser = Browser::open(&format!("http://127.0.0.1:{}/", weir.admin_port)).await;
    browser.emulate_phone().await;
    browser.until_text("#rules", "rate").await;
    for (field, text) in [
        ("descriptor", "user=ann"),
        ("for", "1h"),
        ("reason", "<b>scraping</b>"),
    ] {
        browser.fill(&format!("#{field}"), text).await;
    }
    let press = async |button: &str, question: &str, answer: &str| {
        browser.click(button).await;
        browser.until_text("#question", question).await;
        browser.click(&format!("button[value={answer}]")).await;
    };

    press("button[value=block]", "every call with user=ann", "no").await;
    assert_eq!(weir.ask("user=ann").await.overall_code, OK);
    press("button[value=block]", "every call with user=ann", "yes").await;
    browser.until_text("#overrides", "(<b>scraping</b>)").await;
    assert_eq!(weir.ask("user=ann").await.overall_code, OVER_LIMIT);
    browser.until_text("#most_denied", "(blocked)").await;
    let overflows = "[document.documentElement, ...document.querySelectorAll('section')].some((box) => box.scrollWidth > Math.min(box.clientWidth, 375))";
    assert_eq!(browser.evaluate(overflows).await, false);

    press("button.lift", "Lift the block", "yes").await;
    browser.until_text("#answer", "now not blocked").await;
    browser.click("button[value=override]").await;
    browser.until_text("#answer", "fill in \"limit\"").await;
    browser.fill("#limit", "rate").await;
    browser.fill("#amount", "9").await;
    press("button[value=override]", "Set rate to 9", "yes").await;
    browser
        .until_text("#answer", "was 2 per hour, and is now 9 per hour")
        .await;
    assert_eq!(weir.ask("user=ann").await.statuses[0].limit_remaining, 7);
    browser.close().await;
}

#[tokio::test]
async fn a_read_token_shows_usage_and_changes_nothing() {
    let weir = Weir::start(
        &per_user("name: rate, unit: hour, requests_per_unit: 2"),
        &["--admin-token", "t0ken", "--admin-read-token", "reader"],
    )
    .await;
    weir.ask("user=ann").await;
    let run = |line: &str| {
        weir.run(
            &[
                &line.split(' ').collect::<Vec<_>>()[..],
                &["--admin-token", "reader"],
            ]
            .concat(),
        )
    };
    for line in [
        "reset api user=ann",
        "block api user=ann --for 1h",
        "override api user=ann --limit rate --amount 9 --for 1h",
        "lift api user=ann",
    ] {
        assert_eq!(
            run(line),
            (1, "this token can only read\n".into()),
            "{line}"
        );
    }
    let usage: Value = serde_json::from_str(&run("usage api user=ann --json").1).unwrap();
    let limit = &usage["limits"][0];
    assert_eq!(
        [&limit["capacity"], &limit["used"], &limit["remaining"]],
        [2, 1, 1]
    );

    let (code, output) = run_with(
        &[("config/a.yaml", &per_hour(1))],
        "--grpc 127.0.0.1:0 --admin-read-token reader",
    );
    assert!(
        code == 1 && output.contains("needs an --admin-token"),
        "{output}"
    );
}
