//! No input makes Weir hold more than its budget, or stop answering. Memory is judged by how far it
//! grows past that of an idle Weir, which depends on the build.

use std::io::Write;
use std::process::{Command, Stdio};

use bytes::Bytes;
use envoy_types::pb::envoy::service::ratelimit::v3::RateLimitResponse;
use futures_util::future::join_all;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::process::free_port;
use crate::support::weir::*;
use crate::support::{eventually, in_time, per_hour, rules};

const AUTHORIZE: &str = "/envoy.service.auth.v3.Authorization/Check";
const LARGEST: usize = 4 << 20;

async fn assert_grew_less_than(megabytes: u64, weir: &Weir) {
    let idle = Weir::start(&per_hour(1), &[]).await;
    idle.ask("user=ann").await;
    let growth = weir
        .process
        .peak_megabytes()
        .saturating_sub(idle.process.peak_megabytes());
    assert!(growth < megabytes, "{growth} MB");
}

async fn assert_still_serves(weir: &Weir) {
    assert_eq!(weir.get("/ready").await.0, 200);
    let mut client = RawClient::connect(weir.grpc_port).await;
    let answer = client
        .call(RATE_LIMIT, &request("other=a").encode_to_vec(), None)
        .await;
    assert_eq!(decode(answer).await.overall_code, OK);
}

async fn decode(answer: http::Response<h2::RecvStream>) -> RateLimitResponse {
    let frame = answer.into_body().data().await.unwrap().unwrap();
    RateLimitResponse::decode(&frame[5..]).unwrap()
}

/// The rule numbered N has a limit of N + 1.
async fn with_patterns(count: usize, fields: impl Fn(usize) -> String) -> Weir {
    let rule = |number| {
        format!(
            "{}, rate_limit: {{unit: hour, requests_per_unit: {}}}",
            fields(number),
            number + 1
        )
    };
    let descriptors: Vec<_> = (0..count).map(rule).collect();
    Weir::start(
        &rules(&descriptors.iter().map(String::as_str).collect::<Vec<_>>()),
        &[],
    )
    .await
}

#[tokio::test]
async fn many_patterns_and_a_value_made_of_their_words() {
    let value: String = (100..4300)
        .map(|number| format!("word{:04}x/", 100 + number * 7 % 500))
        .collect();
    for selector in [
        "value: '*wordNx*'",
        "regex: '.*wordNx.*'",
        r"regex: '(?i).*\bwordNx\b.*'",
    ] {
        let selector = |number| selector.replace('N', &format!("{number:04}"));
        let weir = with_patterns(600, |number| format!("key: agent, {}", selector(number))).await;
        assert_eq!(weir.limit(&format!("agent=é/{value}")).await, Some(101));
        assert_eq!(weir.limit("agent=word").await, None);
        assert_grew_less_than(24, &weir).await;
    }
}

#[tokio::test]
async fn a_value_that_many_regexes_would_read_in_vain_is_refused() {
    let weir = with_patterns(600, |number| {
        format!("key: agent, regex: '.*word{number:04}.*[0-9]'")
    })
    .await;
    for (words, code) in [(10, OK), (600, OVER_LIMIT)] {
        let value: String = (0..4000)
            .map(|number| format!("word{:04}/", number % words))
            .collect();
        assert_eq!(weir.ask(&format!("agent={value}")).await.overall_code, code);
    }
    assert_eq!(weir.metric("weir_oversized_calls_total").await, 1.0);
}

#[tokio::test]
async fn one_word_boundary_among_many_regexes() {
    let weir = with_patterns(5000, |number| match number {
        4999 => r"key: path, regex: '.*\bbot\b.*'".into(),
        _ => format!("key: path, regex: '/v{number}/[a-z]+'"),
    })
    .await;
    for (path, limit) in [("é/bot", Some(5000)), ("ébot", None), ("/v7/a", Some(8))] {
        assert_eq!(weir.limit(&format!("path={path}")).await, limit, "{path}");
    }
    assert_grew_less_than(40, &weir).await;
}

#[tokio::test]
async fn a_unicode_class_for_each_tenant() {
    let limit = "rate_limit: {unit: hour, requests_per_unit: 7}";
    let tenants: Vec<_> = (0..100)
        .map(|number| format!(r"key: tenant, value: t{number}, descriptors: [{{key: path, regex: '/u{number}/[\w-]{{1,64}}', {limit}}}]"))
        .collect();
    let weir = Weir::start(
        &rules(&tenants.iter().map(String::as_str).collect::<Vec<_>>()),
        &[],
    )
    .await;
    let file = weir.path("config/rules.yaml");
    std::fs::write(
        &file,
        std::fs::read_to_string(&file).unwrap() + "# An edit.\n",
    )
    .unwrap();
    weir.until_metric("weir_reloads_total", 1.0).await;
    for (name, limit) in [
        ("é-字".into(), Some(7)),
        ("é".repeat(64), Some(7)),
        ("é".repeat(65), None),
        ("—".into(), None),
    ] {
        assert_eq!(
            weir.limit(&format!("tenant=t5,path=/u5/{name}")).await,
            limit
        );
    }
    assert_grew_less_than(24, &weir).await;
}

/// A message's field, with a message or text in it.
fn field(number: u8, contents: &[u8]) -> Vec<u8> {
    let mut bytes = vec![number << 3 | 2];
    prost::encode_length_delimiter(contents.len(), &mut bytes).unwrap();
    [&bytes, contents].concat()
}

#[tokio::test]
async fn a_call_of_countless_empty_parts_is_refused_before_it_is_expanded() {
    let weir = Weir::start(&per_hour(1), &[]).await;
    let empty = |number| field(number, &[]).repeat(LARGEST / 2 - 32);
    let mut client = RawClient::connect(weir.grpc_port).await;
    for parts in [empty(2), field(2, &empty(1))] {
        let answer = client
            .call(RATE_LIMIT, &[field(1, b"api"), parts].concat(), None)
            .await;
        assert_eq!(decode(answer).await.overall_code, OVER_LIMIT);
    }
    let (headers, context) = (field(4, &field(2, &empty(3))), empty(10));
    for attributes in [headers, context] {
        client.call(AUTHORIZE, &field(1, &attributes), None).await;
    }
    let empty = "{},".repeat(LARGEST / 3 - 32) + "{}";
    for descriptors in [format!(r#"{{"entries": [{empty}]}}"#), empty] {
        let body = format!(r#"{{"domain": "api", "descriptors": [{descriptors}]}}"#);
        let post = post_json(&http(), weir.http_port).body(body);
        assert_eq!(post.send().await.unwrap().status(), 429);
    }
    assert_eq!(weir.metric("weir_oversized_calls_total").await, 6.0);
    assert_grew_less_than(48, &weir).await;
}

#[tokio::test]
async fn unfinished_bodies_share_one_budget_and_have_a_deadline() {
    let weir = Weir::start(&per_hour(1), &[]).await;
    let start = Bytes::from(
        [
            &[0][..],
            &(LARGEST as u32).to_be_bytes(),
            &vec![0; LARGEST - 1],
        ]
        .concat(),
    );
    let (mut calls, mut clients) = (Vec::new(), Vec::new());
    for _ in 0..10 {
        let mut client = RawClient::connect(weir.grpc_port).await;
        for _ in 0..10 {
            let (answer, mut body) = client.open(RATE_LIMIT, None).await;
            body.send_data(start.clone(), false).unwrap();
            calls.push((answer, body));
        }
        clients.push(client);
    }
    assert_still_serves(&weir).await;
    for (answer, _body) in calls {
        assert_eq!(decode(answer.await.unwrap()).await.overall_code, OVER_LIMIT);
    }
    assert_eq!(weir.metric("weir_shed_calls_total").await, 100.0);
    assert_grew_less_than(64, &weir).await;
    // The budget is whole again.
    let large = format!("user={}", "a".repeat(LARGEST - 100));
    assert_eq!(weir.ask(&large).await.overall_code, OK);
}

#[tokio::test]
async fn so_do_countless_calls_that_never_send_a_body() {
    let weir = Weir::start(&per_hour(1), &["--buffer-budget", "32", "--workers", "1"]).await;
    let mut frames = PREFACE.to_vec();
    for stream in (1..8000_u32).step_by(2) {
        let mut headers = vec![0x83, 0x86, 0x04, RATE_LIMIT.len() as u8];
        headers.extend(RATE_LIMIT.bytes());
        frames.extend([0, 0, headers.len() as u8, 1, 4]);
        frames.extend(stream.to_be_bytes().into_iter().chain(headers));
    }
    // It reads what comes, but never opens its window for more.
    let flood = async |_| {
        let mut stream = open(weir.grpc_port, &frames).await;
        let _ = in_time(stream.read_to_end(&mut Vec::new())).await;
    };
    join_all((0..30).map(flood)).await;
    assert!(weir.metric("weir_shed_calls_total").await > 0.0);
    assert_still_serves(&weir).await;
    assert_grew_less_than(64, &weir).await;
}

#[tokio::test]
async fn scrapes_take_turns() {
    let weir = Weir::start(&per_hour(1), &[]).await;
    let scrapes =
        "GET /metrics HTTP/1.1\r\nhost: a\r\n\r\n".repeat(9) + "GET /metrics HTTP/1.0\r\n\r\n";
    let scrape = async |_| {
        let mut pages = String::new();
        open(weir.http_port, scrapes.as_bytes())
            .await
            .read_to_string(&mut pages)
            .await
            .unwrap();
        assert_eq!(pages.matches("200 OK").count(), 10);
    };
    join_all((0..250).map(scrape)).await;
    assert_grew_less_than(40, &weir).await;
}

#[tokio::test]
async fn an_unfinished_post_has_a_deadline() {
    let weir = Weir::start(&per_hour(1), &[]).await;
    let mut answer = String::new();
    let mut stream = open(weir.http_port, UNFINISHED_POST).await;
    in_time(stream.read_to_string(&mut answer)).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 408"), "{answer}");
}

const UNFINISHED_POST: &[u8] = b"POST /json HTTP/1.1\r\nhost: a\r\ncontent-length: 100\r\n\r\n{";
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

async fn open(port: u16, greeting: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    let _ = stream.write_all(greeting).await;
    stream
}

#[tokio::test]
async fn idle_connections_make_room_for_probes_and_new_calls() {
    const OPEN: usize = 3000;
    let most = rlimit::increase_nofile_limit(u64::MAX).unwrap();
    assert!(most > 2 * OPEN as u64, "this test needs more open files");
    for limit in ["-S -n 1024", "-n 1024"] {
        let mut limited = Command::new("/bin/sh");
        limited.args([
            "-c",
            &format!("ulimit {limit} && exec \"$0\""),
            env!("CARGO_BIN_EXE_weir"),
        ]);
        let folder = folder_with(&[("config/rules.yaml", &per_hour(OPEN as u32))]);
        let weir = Weir::launch(folder, limited, [free_port(), free_port(), free_port()]).await;
        let mut busy = RawClient::connect(weir.grpc_port).await;
        let mut idle = Vec::new();
        for number in 0..OPEN {
            idle.push(open(weir.grpc_port, PREFACE).await);
            if number % 100 == 0 {
                busy.call(RATE_LIMIT, &request("user=ann").encode_to_vec(), None)
                    .await;
                // So that Weir has taken them all, and its queue never overflows.
                idle[number].read_u8().await.unwrap();
            }
        }
        for _ in 0..1030 {
            idle.push(open(weir.http_port, UNFINISHED_POST).await);
        }
        assert_still_serves(&weir).await;
        assert!(weir.metric("weir_evicted_connections_total").await > 1000.0);
        assert_grew_less_than(64, &weir).await;
    }
}

#[tokio::test]
async fn weir_answers_and_stops_while_nobody_reads_its_log() {
    let (_unread, mut log) = std::io::pipe().unwrap();
    let capacity = nix::fcntl::fcntl(&log, nix::fcntl::FcntlArg::F_GETPIPE_SZ).unwrap();
    log.write_all(&vec![b'\n'; capacity as usize]).unwrap();
    let [grpc, http_port, admin] = [(); 3].map(|()| free_port());
    let folder = folder_with(&[("config/rules.yaml", &per_hour(1))]);
    let mut serve = command();
    for (flag, port) in [("--grpc", grpc), ("--http", http_port), ("--admin", admin)] {
        serve.args([flag, &format!("127.0.0.1:{port}")]);
    }
    serve.args(["--drain-delay", "0s"]);
    serve.current_dir(&folder).stdout(Stdio::null()).stderr(log);
    let mut child = tokio::process::Command::from(serve)
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let pid = Pid::from_raw(child.id().unwrap() as i32);
    let scrape = || {
        http()
            .get(format!("http://127.0.0.1:{http_port}/metrics"))
            .send()
    };
    eventually("Weir serves", async || scrape().await.is_ok()).await;

    // Each reset is logged.
    for _ in 0..300 {
        let reset = http().post(format!("http://127.0.0.1:{admin}/api/reset"));
        let user = serde_json::json!({"domain": "api", "descriptor": "user=ann"});
        assert_eq!(reset.json(&user).send().await.unwrap().status(), 200);
    }
    let page = scrape().await.unwrap().text().await.unwrap();
    assert!(page.contains("weir_log_dropped_total") && !page.contains("weir_log_dropped_total 0"));
    let answer = RawClient::connect(grpc)
        .await
        .call(RATE_LIMIT, &request("user=ann").encode_to_vec(), None)
        .await;
    assert_eq!(decode(answer).await.overall_code, OK);
    kill(pid, Signal::SIGTERM).unwrap();
    eventually("Weir stops", async || {
        child
            .try_wait()
            .unwrap()
            .is_some_and(|status| status.success())
    })
    .await;
}
