//! A connection between two agents, and the short messages that they exchange on it.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// TCP asks a second time after a second.
const TO_CONNECT: Duration = Duration::from_millis(1200);
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

/// What a receiver says first.
#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    pub token: u128,
    /// The sender's.
    pub port: usize,
    pub duration: Duration,
}

pub(super) struct Peer(TcpStream);

impl Peer {
    pub(super) fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(Self(stream))
    }

    /// Connects from any address, or from this one.
    pub(super) fn connect(from: Option<IpAddr>, to: SocketAddr) -> io::Result<Self> {
        let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        from.map_or(Ok(()), |address| net::bind(&socket, &SocketAddr::new(address, 0)))?;
        sockopt::set_socket_timeout(&socket, Timeout::Send, Some(TO_CONNECT))?;
        match net::connect(&socket, &to) {
            Err(Errno::INPROGRESS) => Err(io::Error::other("no answer to a connection")),
            connected => connected.map_err(Into::into).and_then(|()| Self::new(socket.into())),
        }
    }

    pub(super) fn stream(&mut self) -> &mut TcpStream {
        &mut self.0
    }

    /// A message is its length in two bytes, and then JSON.
    pub(super) fn say(&mut self, message: &impl Serialize) -> io::Result<()> {
        let text = serde_json::to_vec(message)?;
        let length = u16::try_from(text.len()).map_err(io::Error::other)?;
        self.0.write_all(&[&length.to_be_bytes()[..], &text].concat())
    }

    /// A stranger who sends a byte now and then gets no more time than one who sends nothing.
    pub(super) fn hear<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let until = Instant::now() + self.0.read_timeout()?.unwrap_or(PATIENCE);
        let mut take = |count: usize| {
            let (mut bytes, mut filled) = (vec![0; count], 0);
            while filled < count {
                match self.0.read(&mut bytes[filled..])? {
                    0 => return Err(io::Error::other("the other end has closed the connection")),
                    read if filled + read < count && Instant::now() > until => {
                        return Err(io::ErrorKind::TimedOut.into());
                    }
                    read => filled += read,
                }
            }
            Ok(bytes)
        };
        let length = take(2)?;
        Ok(serde_json::from_slice(&take(u16::from_be_bytes([length[0], length[1]]).into())?)?)
    }
}
