//! Headless Chromium, through WebDriver.

use std::process::Command;

use serde_json::{Value, json};

use super::eventually;
use super::process::{Process, free_port};
use super::weir::http;

pub struct Browser {
    session: String,
    _driver: Process,
}

async fn post(url: &str, body: Value) -> Value {
    let answer: Value = http()
        .post(url)
        .json(&body)
        .send()
        .await
        .unwrap()
        .json()
        .await
        .unwrap();
    assert!(answer["value"]["error"].is_null(), "{answer}");
    answer["value"].clone()
}

impl Browser {
    pub async fn open(url: &str) -> Self {
        let port = free_port();
        let mut driver = Process::start(Command::new("chromedriver").arg(format!("--port={port}")));
        driver.wait_for_output("started successfully").await;
        // Over a pipe, the browser ends with its driver. It may look up no name, so it stays on loopback.
        let args = [
            "--headless",
            "--no-sandbox",
            "--disable-dev-shm-usage",
            "--remote-debugging-pipe",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        let wanted =
            json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": args}}}});
        let session = post(&format!("http://127.0.0.1:{port}/session"), wanted).await;
        let session = format!(
            "http://127.0.0.1:{port}/session/{}",
            session["sessionId"].as_str().unwrap()
        );
        post(&format!("{session}/url"), json!({"url": url})).await;
        Self {
            session,
            _driver: driver,
        }
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        post(
            &format!("{}/execute/sync", self.session),
            json!({"script": format!("return {expression}"), "args": []}),
        )
        .await
    }

    async fn act(&self, selector: &str, action: &str, body: Value) {
        let found = post(
            &format!("{}/element", self.session),
            json!({"using": "css selector", "value": selector}),
        )
        .await;
        let id = found
            .as_object()
            .unwrap()
            .values()
            .next()
            .unwrap()
            .as_str()
            .unwrap();
        post(&format!("{}/element/{id}/{action}", self.session), body).await;
    }

    pub async fn click(&self, selector: &str) {
        self.act(selector, "click", json!({})).await;
    }

    pub async fn fill(&self, selector: &str, text: &str) {
        self.act(selector, "clear", json!({})).await;
        self.act(selector, "value", json!({"text": text})).await;
    }

    pub async fn until_text(&self, selector: &str, text: &str) {
        let shown = async || {
            self.evaluate(&format!("document.querySelector('{selector}').innerText"))
                .await
        };
        eventually(&format!("{selector} shows {text:?}"), async || {
            shown().await.as_str().unwrap().contains(text)
        })
        .await;
    }

    pub async fn emulate_phone(&self) {
        let params = json!({"width": 375, "height": 700, "deviceScaleFactor": 2, "mobile": true});
        let command = json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": params});
        post(&format!("{}/goog/cdp/execute", self.session), command).await;
    }

    pub async fn close(self) {
        http().delete(&self.session).send().await.unwrap();
    }
}
