//! The rounds over all rails at once. In each, every pair sends one way, and then the other.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;

use super::messages::{Host, Medium, Pull, Sample, Transport};
use super::rails::{self, End, Rail};
use super::report::{Finding, Transfer};
use super::search::{Place, Search};
use super::{Error, findings};
use crate::sweep::median;

/// What moves the data.
pub trait Agents {
    /// Has nodes receive transfers, all at once, and gives how each ended, by its number. Those of a
    /// node that does not answer are left out.
    fn transfer(&mut self, pulls: Vec<(&Host, Vec<Pull>)>)
    -> Result<HashMap<usize, Sample>, Error>;
}

/// What the rounds have shown.
pub struct Survey {
    pub transport: Transport,
    pub rounds: usize,
    pub findings: Vec<Finding>,
    pub notes: Vec<String>,
    pub transfers: Vec<Transfer>,
    /// What a port usually carries, in GB/s.
    pub usual: Option<f64>,
    /// The nodes that took part in a transfer which brought the right data.
    pub reached: BTreeSet<String>,
}

/// A rail, with the names of its leaves by their numbers.
pub(super) struct Searched<'a> {
    pub rail: Rail,
    pub leaves: Vec<&'a str>,
    pub search: Search,
}

impl<'a> Searched<'a> {
    fn new(hosts: &'a [Host], rail: Rail) -> Self {
        let path = |end: &End| {
            [1, 0].map(|level| hosts[end.host].switches.get(level).map_or("", String::as_str))
        };
        let paths = Vec::from_iter(BTreeSet::from_iter(rail.members.iter().map(path)));
        let place = |end: &End| Place {
            leaf: paths.partition_point(|other| *other < path(end)),
            parent: paths.partition_point(|other| other[0] < path(end)[0]),
        };
        let search = Search::new(rail.members.iter().map(place).collect());
        Self { rail, leaves: paths.iter().map(|path| path[1]).collect(), search }
    }
}

/// Where each node is asked for an RDMA transfer. The node of `srun` may know only its loopback address
/// for that, and then gives the one that it has on the others' interface.
fn listeners(hosts: &[Host]) -> Vec<SocketAddr> {
    let remote = hosts.iter().find(|host| !host.address.ip().is_loopback());
    let interface = remote.and_then(|host| {
        host.ports.iter().find(|port| port.medium == Medium::Ip(host.address.ip()))
    });
    let listener = |host: &Host| {
        let like =
            host.ports.iter().position(|port| Some(&port.name) == interface.map(|it| &it.name));
        like.filter(|_| host.address.ip().is_loopback())
            .and_then(|port| on_interface(host, port))
            .unwrap_or(host.address)
    };
    hosts.iter().map(listener).collect()
}

fn on_interface(host: &Host, port: usize) -> Option<SocketAddr> {
    let Medium::Ip(address) = host.ports[port].medium else { return None };
    Some(SocketAddr::new(address, host.address.port()))
}

/// Tests the `named` ports, or else the fastest. `progress` hears of each round.
pub fn run(
    hosts: &[Host],
    transport: Option<Transport>,
    named: &[String],
    agents: &mut dyn Agents,
    progress: &mut dyn FnMut(String),
) -> Result<Survey, Error> {
    let (transport, why_tcp) =
        transport.map_or_else(|| rails::transport(hosts, named), |given| (given, None));
    let notes = Vec::from_iter(why_tcp.map(|cause| format!("this is over TCP, since {cause}")));
    let (findings, transfers, reached) = Default::default();
    let mut survey =
        Survey { transport, rounds: 0, usual: None, findings, notes, transfers, reached };
    let rails = rails::find(hosts, transport, named, &mut survey.findings);
    let mut rails = Vec::from_iter(rails.into_iter().map(|rail| Searched::new(hosts, rail)));
    let (listeners, mut is_gone) = (listeners(hosts), vec![false; hosts.len()]);
    let (mut is_reached, mut numbers) = (vec![false; hosts.len()], 0);
    loop {
        let ends = |Searched { rail, search, .. }: &mut Searched<'_>| {
            Vec::from_iter(
                search.next_round().iter().map(|pair| pair.map(|port| rail.members[port])),
            )
        };
        let by_rail = Vec::from_iter(rails.iter_mut().map(ends));
        let pairs = by_rail.concat();
        if pairs.is_empty() {
            break;
        }
        progress(format!(
            "round {}: {} pairs of ports over {transport}",
            survey.rounds + 1,
            pairs.len()
        ));
        let mut ways = [Vec::new(), Vec::new()];
        for (way, samples) in ways.iter_mut().enumerate() {
            let flows = || pairs.iter().map(|pair| (pair[way], pair[1 - way])).zip(numbers..);
            let mut pulls: BTreeMap<usize, Vec<Pull>> = BTreeMap::new();
            for ((from, to), number) in
                flows().filter(|((from, to), _)| !is_gone[from.host] && !is_gone[to.host])
            {
                let sender =
                    on_interface(&hosts[from.host], from.port).unwrap_or(listeners[from.host]);
                pulls.entry(to.host).or_default().push(Pull(number, to.port, sender, from.port));
            }
            let asked = Vec::from_iter(
                pulls.iter().flat_map(|(host, pulls)| pulls.iter().map(|pull| (*host, pull.0))),
            );
            let mut ended = agents
                .transfer(pulls.into_iter().map(|(host, pulls)| (&hosts[host], pulls)).collect())?;
            asked
                .into_iter()
                .for_each(|(host, number)| is_gone[host] |= !ended.contains_key(&number));
            for ((from, to), number) in flows() {
                let sample = ended.remove(&number);
                if let Some(sample) = &sample {
                    survey.transfers.push(Transfer::new(hosts, [from, to], survey.rounds, sample));
                    [from, to]
                        .iter()
                        .for_each(|end| is_reached[end.host] |= sample.gbps().is_some());
                }
                samples.push(sample);
            }
            numbers += pairs.len();
        }
        let [there, back] = ways;
        let mut both = there.into_iter().zip(back).zip(&pairs).map(|((there, back), pair)| {
            Some([there?, back?]).filter(|_| pair.iter().all(|end| !is_gone[end.host]))
        });
        for (Searched { rail, search, .. }, own) in rails.iter_mut().zip(&by_rail) {
            search.record(&Vec::from_iter(both.by_ref().take(own.len())));
            search.drop_ports(|port| is_gone[rail.members[port].host]);
        }
        survey.rounds += 1;
    }
    survey.reached =
        hosts.iter().zip(is_reached).filter(|it| it.1).map(|it| it.0.name.clone()).collect();
    survey.usual =
        median(rails.iter().map(|it| it.search.usual()).filter(|gbps| *gbps > 0.0).collect());
    findings::add(hosts, &rails, &mut survey);
    Ok(survey)
}
