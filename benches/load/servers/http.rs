//! Just enough HTTP to ask a server how it is.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

pub fn get(address: SocketAddr, path: &str) -> Result<String> {
    ask(address, "GET", path, "")
}

pub fn post(address: SocketAddr, path: &str, json: &str) -> Result<String> {
    ask(address, "POST", path, json)
}

/// HTTP/1.0 ends the body by closing the connection, so this needs no client library.
fn ask(address: SocketAddr, method: &str, path: &str, json: &str) -> Result<String> {
    let mut socket = TcpStream::connect(address)?;
    socket.set_read_timeout(Some(Duration::from_secs(5)))?;
    let headers = format!(
        "Host: {address}\r\nContent-Type: application/json\r\nContent-Length: {}",
        json.len()
    );
    socket.write_all(format!("{method} {path} HTTP/1.0\r\n{headers}\r\n\r\n{json}").as_bytes())?;
    let mut response = String::new();
    socket.read_to_string(&mut response)?;
    let (head, body) = response.split_once("\r\n\r\n").context("no HTTP answer")?;
    ensure!(
        head.split(' ').nth(1) == Some("200"),
        "{method} {path}: {head}\n{body}"
    );
    Ok(body.into())
}
