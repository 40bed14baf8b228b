//! The task on each node. It lives for as long as its input is open, and serves only peers that know
//! the run's token.

mod gpus;
mod peer;
mod rdma;
mod tcp;

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;
use std::{env, fs, thread};

use peer::{Peer, Request};
use topobind_node::sys::interfaces;
use topobind_node::verdict::one_line;

use super::messages::{
    ALL, Host, Link, Medium, News, Order, Port, Pull, Sample, TEXT_LIMIT, Transport,
};

/// A node that has lost its network hears no end of its input.
const LONGEST_SILENCE: Duration = Duration::from_secs(300);
/// The most connections that are served at once, and the most ports of each transport.
const MOST_CONNECTIONS: usize = 256;
const MOST_PORTS: usize = 64;

enum Way {
    Rdma(Box<rdma::Port>),
    Tcp(IpAddr),
    /// Nobody is told to use it.
    Unusable,
}

struct Agent {
    node: String,
    /// For each port that it has announced.
    ways: Vec<Way>,
    token: OnceLock<u128>,
    connections: AtomicUsize,
}

/// Follows the orders on stdin until that closes. `program` is the command.
pub fn serve(program: &Path, transport: Option<Transport>) -> io::Result<()> {
    let node = env::var("SLURMD_NODENAME").map_err(io::Error::other)?;
    let own = facing_srun()?;
    let any = if own.is_ipv4() {
        IpAddr::from(Ipv4Addr::UNSPECIFIED)
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let listener = TcpListener::bind((any, 0))?;
    let mut host = describe(SocketAddr::new(own, listener.local_addr()?.port()));
    let mut ports = match transport {
        Some(Transport::Tcp) => Vec::new(),
        _ => rdma::open_all(&mut host, transport.is_some()),
    };
    ports.truncate(MOST_PORTS);
    ports.extend(interfaces_like(own).take(MOST_PORTS));
    let (ports, ways): (Vec<Port>, _) = ports.into_iter().unzip();
    let agent: &Agent =
        Box::leak(Box::new(Agent { node, ways, token: OnceLock::new(), connections: 0.into() }));
    ports.into_iter().map(News::Port).chain([News::Ready(host)]).for_each(|news| agent.tell(&news));

    thread::Builder::new()
        .spawn(move || listener.incoming().flatten().for_each(|it| agent.admit(it)))?;
    let (heard, lines) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        io::stdin().lines().map_while(Result::ok).try_for_each(|it| heard.send(it))
    })?;
    let mut check = None;
    while let Ok(line) = lines.recv_timeout(LONGEST_SILENCE) {
        let Some((_, order)) =
            line.split_once(' ').filter(|(to, _)| [ALL, &agent.node].contains(to))
        else {
            continue;
        };
        match serde_json::from_str(order)? {
            Order::Token(token) => _ = agent.token.set(token),
            Order::CheckGpus => {
                check = gpus::Check::start(program, |result| agent.tell(&News::Checked(result)))
            }
            Order::Pull(duration, pulls) => {
                for pull in pulls {
                    let work =
                        move || agent.tell(&News::Received(pull.0, agent.pull(pull, duration)));
                    thread::Builder::new().spawn(work)?;
                }
            }
            Order::Answer => agent.tell(&News::Here),
        }
    }
    drop(check);
    Ok(())
}

/// The address by which this node reaches `srun`. Connecting a UDP socket sends nothing.
fn facing_srun() -> io::Result<IpAddr> {
    let srun = env::var("SLURM_LAUNCH_NODE_IPADDR").map_err(io::Error::other)?;
    let srun = srun.parse::<IpAddr>().map_err(io::Error::other)?.to_canonical();
    let socket = UdpSocket::bind(if srun.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.connect((srun, 1))?;
    Ok(socket.local_addr()?.ip())
}

fn describe(address: SocketAddr) -> Host {
    let variable = |name| env::var(name).unwrap_or_default();
    // The node's own name comes last, and may have dots.
    let pattern = variable("SLURM_TOPOLOGY_ADDR_PATTERN");
    // A place on a ring or a torus, such as ring:position, is no switch.
    let levels = if pattern.contains(':') { 0 } else { pattern.matches('.').count().min(8) };
    let path = variable("SLURM_TOPOLOGY_ADDR");
    let names = path.split('.').take(levels).filter(|name| !name.is_empty());
    let mut switches = Vec::from_iter(names.map(|name| one_line(name, 48)));
    switches.reverse();
    let model =
        one_line(&fs::read_to_string("/sys/class/dmi/id/product_name").unwrap_or_default(), 48);
    Host {
        name: String::new(),
        model,
        switches,
        address,
        no_rdma: None,
        memlock: None,
        ports: Vec::new(),
    }
}

/// The interfaces with an address of the same family. Only hardware is given its speed.
fn interfaces_like(own: IpAddr) -> impl Iterator<Item = (Port, Way)> {
    let mut found = interfaces::addresses();
    found.retain(|(name, address)| address.is_ipv4() == own.is_ipv4() && !name.contains(':'));
    found.sort_by_key(|(name, address)| (name.clone(), *address != own));
    found.dedup_by(|a, b| a.0 == b.0);
    found.into_iter().map(|(name, address)| {
        let files = Path::new("/sys/class/net").join(&name);
        let is_hardware = ["device", "bonding"].iter().any(|file| files.join(file).exists());
        let speed = fs::read_to_string(files.join("speed")).ok().filter(|_| is_hardware);
        let mbits = speed.and_then(|text| text.trim().parse().ok());
        (
            Port { name, medium: Medium::Ip(address), mbits, trouble: None, link: Link::Present },
            Way::Tcp(address),
        )
    })
}

impl Agent {
    /// Whoever no longer listens also closes our input.
    fn tell(&self, news: &News) {
        io::stdout().write_all(news.line(&self.node).as_bytes()).ok();
    }

    fn admit(&'static self, stream: TcpStream) {
        if self.connections.fetch_add(1, Ordering::Relaxed) < MOST_CONNECTIONS {
            let work = move || {
                // The receiver reports whatever goes wrong.
                self.send(stream).ok();
                self.connections.fetch_sub(1, Ordering::Relaxed);
            };
            if thread::Builder::new().spawn(work).is_ok() {
                return;
            }
        }
        self.connections.fetch_sub(1, Ordering::Relaxed);
    }

    fn send(&self, stream: TcpStream) -> io::Result<()> {
        let mut peer = Peer::new(stream)?;
        let Request { token, port, duration } = peer.hear()?;
        match self.ways.get(port).filter(|_| self.token.get() == Some(&token)) {
            Some(Way::Rdma(port)) => port.send(&mut peer, duration),
            Some(Way::Tcp(_)) => tcp::send(peer.stream(), duration),
            Some(Way::Unusable) | None => Ok(()),
        }
    }

    fn pull(&self, Pull(_, own, sender, port): Pull, duration: Duration) -> Sample {
        let ask = |from| {
            let mut peer = Peer::connect(from, sender)?;
            peer.say(&Request {
                token: self.token.get().copied().unwrap_or_default(),
                port,
                duration,
            })?;
            Ok(peer)
        };
        let received = match self.ways.get(own) {
            Some(Way::Rdma(port)) => {
                ask(None).and_then(|mut peer| port.receive(&mut peer, duration))
            }
            Some(Way::Tcp(address)) => {
                ask(Some(*address)).and_then(|mut peer| tcp::receive(peer.stream(), duration))
            }
            Some(Way::Unusable) | None => Err(io::Error::other("it has no such port")),
        };
        received.unwrap_or_else(|error| match error.kind() {
            io::ErrorKind::WouldBlock => Sample::Failed("nothing arrived".to_owned()),
            _ => Sample::Failed(one_line(&error.to_string(), TEXT_LIMIT)),
        })
    }
}
