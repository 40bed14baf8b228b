//! Lets the nodes of a step agree on something through `srun`, since Slurm gives a plugin no way to.
//!
//! `srun` keeps the first value that is offered for each key, and answers every datagram with it.
//! So of a thousand nodes with the same advice one prints it, and all learn where rank 0 runs.
//! Only tasks ask, as their user, and only when they have a need. None depends on an answer.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::time::Duration;

/// `PORT/TOKEN`. The token keeps other steps and users out.
pub(super) const VARIABLE: &str = "SLURM_TOPOBIND_SRUN";

const DATAGRAM_BYTES: usize = 512;
const MOST_KEYS: usize = 64;
/// A task waits for so long before it asks again, and after the last it gives up.
const WAITS_IN_MILLISECONDS: [u64; 3] = [100, 300, 600];

/// The end in `srun`.
pub(super) struct Listener {
    socket: UdpSocket,
    token: String,
}

impl Listener {
    /// Also gives the value of [`VARIABLE`].
    pub(super) fn bind() -> std::io::Result<(Self, String)> {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        let token = format!("{:016x}", RandomState::new().hash_one(0));
        let variable = format!("{}/{token}", socket.local_addr()?.port());
        Ok((Self { socket, token }, variable))
    }

    /// Answers `TOKEN KEY VALUE` with the key's first value that was not empty, for ever.
    pub(super) fn serve(self) {
        let mut values: BTreeMap<String, String> = BTreeMap::new();
        let mut buffer = [0; DATAGRAM_BYTES];
        loop {
            let (length, sender) = match self.socket.recv_from(&mut buffer) {
                Ok(received) => received,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(_) => return,
            };
            let text = String::from_utf8_lossy(&buffer[..length]);
            let [token, key, offer] = text.splitn(3, ' ').collect::<Vec<_>>()[..] else { continue };
            if token != self.token {
                continue;
            }
            if !offer.is_empty() && values.len() < MOST_KEYS {
                values.entry(key.to_owned()).or_insert_with(|| offer.to_owned());
            }
            let _ = self.socket.send_to(values.get(key).map_or(&[], String::as_bytes), sender);
        }
    }
}

/// The end in a task.
pub(super) struct Srun<'a> {
    address: SocketAddrV4,
    token: &'a str,
}

impl<'a> Srun<'a> {
    /// From [`VARIABLE`] and the address at which Slurm reaches `srun`.
    pub(super) fn at(host: &str, variable: &'a str) -> Option<Self> {
        let (port, token) = variable.split_once('/')?;
        Some(Self { address: SocketAddrV4::new(host.parse().ok()?, port.parse().ok()?), token })
    }

    /// Offers a value, unless it is empty, and gives the key's first. `None` if `srun` is silent,
    /// as it is behind a firewall.
    pub(super) fn exchange(&self, key: &str, offer: &str) -> Option<String> {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).ok()?;
        socket.connect(self.address).ok()?;
        let mut buffer = [0; DATAGRAM_BYTES];
        WAITS_IN_MILLISECONDS.into_iter().find_map(|wait| {
            socket.set_read_timeout(Some(Duration::from_millis(wait))).ok()?;
            socket.send(format!("{} {key} {offer}", self.token).as_bytes()).ok()?;
            let length = socket.recv(&mut buffer).ok()?;
            Some(String::from_utf8_lossy(&buffer[..length]).into_owned())
        })
    }
}
