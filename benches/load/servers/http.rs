//! Just enough HTTP to ask a server how it is, and to stand behind a proxy.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;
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

/// An app that answers 200 to every request without a body. It listens until the benchmark exits.
pub fn start_app() -> io::Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let address = listener.local_addr()?;
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            thread::spawn(move || answer(&client));
        }
    });
    Ok(address)
}

fn answer(mut client: &TcpStream) -> io::Result<()> {
    client.set_nodelay(true)?;
    for line in BufReader::new(client).lines() {
        if line?.is_empty() {
            client.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nOK")?;
        }
    }
    Ok(())
}
