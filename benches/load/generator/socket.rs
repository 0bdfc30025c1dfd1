//! Where a service listens, and a non-blocking socket to it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

pub trait Socket: Read + Write + AsFd {}

impl<T: Read + Write + AsFd> Socket for T {}

/// Connects to `HOST:PORT` or `unix:PATH`.
pub fn connect(address: &str) -> std::io::Result<Box<dyn Socket>> {
    if let Some(path) = address.strip_prefix("unix:") {
        let socket = UnixStream::connect(path)?;
        socket.set_nonblocking(true)?;
        return Ok(Box::new(socket));
    }
    let socket = TcpStream::connect(address)?;
    socket.set_nodelay(true)?;
    socket.set_nonblocking(true)?;
    Ok(Box::new(socket))
}
