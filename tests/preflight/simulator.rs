//! A simulated cluster for the rounds of `preflight`. Nothing in it is measured.

use std::collections::{BTreeSet, HashMap};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use topobind_gpu::preflight::Error;
use topobind_gpu::preflight::messages::{
    Host, Link, Medium, News, Order, Port, Pull, STEP_NODES, Sample,
};
use topobind_gpu::preflight::report::Report;
use topobind_gpu::preflight::survey::{self, Agents};

pub const PORT_GBPS: f64 = 48.0;
/// Each rate is off by up to this share.
const NOISE: f64 = 0.08;

/// A node, a rail, and 0 for sending or 1 for receiving.
pub type Way = (usize, usize, usize);

pub struct Network {
    pub hosts: Vec<Host>,
    leaves: usize,
    /// What a leaf's uplink carries on each rail, each way.
    pub uplink: f64,
    /// The share of the transfers that are 2 to 10 times slower.
    pub stalls: f64,
    /// The share of its rate that a port keeps, and by its leaf that of an uplink.
    pub slow_ports: HashMap<Way, f64>,
    pub slow_uplinks: HashMap<Way, f64>,
    pub corrupt: BTreeSet<Way>,
    /// Uplinks that lose the transfers of every fourth node.
    pub holes: BTreeSet<Way>,
    /// Nodes that fall silent, and in which exchange.
    pub dying: HashMap<usize, usize>,
    exchanges: usize,
    /// What `srun` would deliver, in both directions.
    pub bytes: usize,
    random: TestRng,
}

pub fn number(name: &str) -> usize {
    name.trim_start_matches(|c: char| !c.is_ascii_digit())
        .split(':')
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

impl Network {
    /// Node N is on leaf N modulo `leaves`. With no leaves Slurm knows no switch.
    pub fn new(nodes: usize, rails: usize, leaves: usize, seed: u64) -> Self {
        let port = |rail| Port {
            name: format!("mlx_{rail}:1"),
            medium: Medium::Infiniband,
            mbits: Some(400_000),
            trouble: None,
            link: Link::Present,
        };
        let host = |node: usize| Host {
            name: format!("n{node}"),
            model: String::new(),
            switches: node
                .checked_rem(leaves)
                .map_or(Vec::new(), |leaf| vec![format!("leaf{leaf}"), "spine".into()]),
            address: SocketAddr::from((Ipv4Addr::from(10 << 24 | node as u32), 40_000)),
            no_rdma: None,
            memlock: None,
            ports: (0..rails).map(port).collect(),
        };
        let random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4));
        let (slow_ports, slow_uplinks, corrupt, holes, dying) = Default::default();
        let (hosts, leaves) = ((0..nodes).map(host).collect(), leaves.max(1));
        Self {
            hosts,
            leaves,
            uplink: f64::INFINITY,
            stalls: 0.005,
            slow_ports,
            slow_uplinks,
            corrupt,
            holes,
            dying,
            exchanges: 0,
            bytes: 0,
            random,
        }
    }

    pub fn unit(&mut self) -> f64 {
        self.random.next_u64() as f64 / u64::MAX as f64
    }

    /// Halves up to this share of the ports, one way or both.
    pub fn halve(&mut self, share: f64) {
        let (nodes, rails) = (self.hosts.len(), self.hosts[0].ports.len());
        for _ in 0..((nodes * rails) as f64 * share) as usize {
            let [node, rail, ways] =
                [nodes, rails, 3].map(|count| (self.unit() * count as f64) as usize % count);
            for way in (0..2).filter(|way| ways != *way) {
                self.slow_ports.insert((node, rail, way), 0.5);
            }
        }
    }

    pub fn run(&mut self) -> Report {
        let hosts = self.hosts.clone();
        for host in &hosts {
            let news =
                host.ports.iter().cloned().map(News::Port).chain([News::Ready(host.clone())]);
            self.bytes += news.map(|news| news.line(&host.name).len()).sum::<usize>();
        }
        Report::new(
            &hosts,
            survey::run(&hosts, None, &[], self, &mut drop).unwrap(),
            Duration::ZERO,
        )
    }
}

/// The directions of ports that a report blames by name.
pub fn blamed(report: &Report) -> BTreeSet<Way> {
    let mut ways = BTreeSet::new();
    for finding in &report.findings {
        if let (Some(node), Some(port), Some(direction)) =
            (&finding.node, &finding.port, finding.direction)
        {
            let own = (0..2).filter(|way| direction != ["receive", "send"][*way]);
            ways.extend(own.map(|way| (number(node), number(port), way)));
        }
    }
    ways
}

impl Agents for Network {
    fn transfer(
        &mut self,
        pulls: Vec<(&Host, Vec<Pull>)>,
    ) -> Result<HashMap<usize, Sample>, Error> {
        self.exchanges += 1;
        let listeners = self.hosts.len().min(STEP_NODES);
        let mut flows = Vec::new();
        for (host, pulls) in pulls {
            let sender = |pull: &Pull| match pull.2 {
                SocketAddr::V4(address) => (address.ip().to_bits() & 0xff_ffff) as usize,
                SocketAddr::V6(_) => unreachable!(),
            };
            flows.extend(pulls.iter().map(|pull| {
                (pull.0, [(sender(pull), pull.3, 0), (number(&host.name), pull.1, 1)])
            }));
            self.bytes +=
                listeners * Order::Pull(Duration::from_millis(150), pulls).line(&host.name).len();
        }
        let leaves = self.leaves;
        let uplinks = |ends: &[Way; 2]| {
            let both = ends.map(|(node, rail, way)| (node % leaves, rail, way));
            both.into_iter().filter(move |_| both[0].0 != both[1].0)
        };
        let (mut crowds, mut used) = (HashMap::new(), std::collections::HashSet::new());
        for (_, ends) in &flows {
            uplinks(ends).for_each(|uplink| *crowds.entry(uplink).or_insert(0.0) += 1.0);
            assert!(
                ends[0].1 == ends[1].1 && ends.iter().all(|end| used.insert((end.0, end.1))),
                "a port has two partners"
            );
        }
        let mut samples = HashMap::new();
        for (id, ends) in flows {
            let is_dead =
                ends.map(|end| self.dying.get(&end.0).is_some_and(|at| *at <= self.exchanges));
            let ports = ends.iter().map(|end| PORT_GBPS * self.slow_ports.get(end).unwrap_or(&1.0));
            let shares = uplinks(&ends)
                .map(|it| self.uplink * self.slow_uplinks.get(&it).unwrap_or(&1.0) / crowds[&it]);
            let gbps = ports.chain(shares).fold(f64::INFINITY, f64::min)
                * (1.0 + NOISE * (2.0 * self.unit() - 1.0));
            let is_lost = (ends[0].0 / leaves).is_multiple_of(4)
                && uplinks(&ends).any(|it| self.holes.contains(&it));
            let sample = match () {
                () if is_dead[1] => continue,
                () if is_dead[0] || gbps == 0.0 || is_lost => {
                    Sample::Failed("transport retry counter exceeded".into())
                }
                () if ends.iter().any(|end| self.corrupt.contains(end)) => {
                    Sample::Corrupt("at byte 4".into())
                }
                () if self.unit() < self.stalls => Sample::Rate(gbps / (2.0 + 8.0 * self.unit())),
                () => Sample::Rate(gbps),
            };
            self.bytes +=
                News::Received(id, sample.clone()).line(&self.hosts[ends[1].0].name).len();
            samples.insert(id, sample);
        }
        Ok(samples)
    }
}
