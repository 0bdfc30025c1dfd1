//! A TCP proxy on loopback that delays, holds or loses what passes through it.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::process::listener;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Link {
    #[default]
    Open,
    /// Every connection is closed, and new ones too.
    Refusing,
    /// Nothing gets through, and nobody is told.
    Cut,
    /// The next reply to a batch that charges something is dropped, with its connection.
    LosingReply,
    /// That reply is this late.
    DelayingReply(Duration),
}

pub struct Proxy {
    pub port: u16,
    link: watch::Sender<Link>,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    pub fn to(target: u16) -> Self {
        let (listener, port) = listener();
        let link = watch::Sender::default();
        let state = link.clone();
        let task = tokio::spawn(async move {
            let mut tasks = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                tasks.spawn(carry(client, target, state.clone()));
            }
        });
        Self {
            port,
            link,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn set(&self, link: Link) {
        self.link.send_replace(link);
    }
}

async fn carry(client: TcpStream, target: u16, link: watch::Sender<Link>) -> Option<()> {
    let server = TcpStream::connect(("127.0.0.1", target)).await.ok()?;
    let ((from_client, to_client), (from_server, to_server)) =
        (client.into_split(), server.into_split());
    let mut changes = link.subscribe();
    tokio::select! {
        biased;
        _ = changes.wait_for(|link| *link == Link::Refusing) => None,
        _ = pump(from_client, to_server, &link) => None,
        _ = pump(from_server, to_client, &link) => None,
    }
}

async fn pump(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    link: &watch::Sender<Link>,
) -> Option<()> {
    let mut buffer = vec![0; 65536];
    loop {
        let length = from
            .read(&mut buffer)
            .await
            .ok()
            .filter(|length| *length > 0)?;
        let is_charge = is_charge(&buffer[..length]);
        let state = *link.borrow();
        match state {
            Link::Cut => std::future::pending().await,
            Link::LosingReply if is_charge => {
                link.send_replace(Link::Open);
                return None;
            }
            Link::DelayingReply(delay) if is_charge => {
                link.send_replace(Link::Open);
                tokio::time::sleep(delay).await;
            }
            _ => {}
        }
        to.write_all(&buffer[..length]).await.ok()?;
    }
}

/// Whether these hold the script's reply, and its first check was charged.
fn is_charge(bytes: &[u8]) -> bool {
    (0..bytes.len()).any(|start| {
        // An array that starts with the readings of one check.
        let [
            b'*',
            _,
            b'\r',
            b'\n',
            b'$',
            b'4',
            b'0',
            b'\r',
            b'\n',
            readings @ ..,
        ] = &bytes[start..]
        else {
            return false;
        };
        f64::from_le_bytes(readings[16..24].try_into().unwrap()) as u64 & 12 != 0
    })
}
