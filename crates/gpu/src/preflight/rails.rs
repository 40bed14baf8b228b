//! Which ports are tested against each other: those of one name, on nodes of one model.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use topobind_node::verdict::Verdict;

use super::messages::{Host, Link, Medium, Port, Transport};
use super::report::{Finding, Kind};
use crate::sweep::median;

/// A port, by its node's place among the hosts and its own among that node's ports.
#[derive(Clone, Copy, Debug)]
pub(super) struct End {
    pub host: usize,
    pub port: usize,
}

pub(super) struct Rail {
    pub name: String,
    /// Rails should be as fast as each other if this is equal: the nodes' model, and the ports' rate.
    pub class: (String, Option<u32>),
    pub members: Vec<End>,
}

fn is_rdma(port: &Port) -> bool {
    !matches!(port.medium, Medium::Ip(_))
}

/// RDMA if most nodes have it, or else TCP and the cause.
pub(super) fn transport(hosts: &[Host], named: &[String]) -> (Transport, Option<String>) {
    // A fabric that has failed must not pass for one that is not there.
    let works = |port: &Port| {
        is_rdma(port) && port.trouble.is_none()
            || port.medium == Medium::Infiniband && port.link != Link::Never
    };
    let has_rdma = |host: &&Host| host.memlock.is_some() || host.ports.iter().any(works);
    let names_interface = |port: &Port| !is_rdma(port) && named.contains(&port.name);
    if hosts.iter().flat_map(|host| &host.ports).any(names_interface) {
        (Transport::Tcp, None)
    } else if 2 * hosts.iter().filter(has_rdma).count() >= hosts.len() {
        (Transport::Rdma, None)
    } else {
        let cause = hosts.iter().find_map(|host| host.no_rdma.clone());
        (Transport::Tcp, Some(cause.unwrap_or_else(|| "no RDMA port is up".to_owned())))
    }
}

/// The rails, of the `named` ports if there are any. Ports that cannot take part become findings.
pub(super) fn find(
    hosts: &[Host],
    transport: Transport,
    named: &[String],
    findings: &mut Vec<Finding>,
) -> Vec<Rail> {
    let mut models: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
    for (at, host) in hosts.iter().enumerate() {
        match host.memlock.as_ref().filter(|_| transport == Transport::Rdma) {
            Some(cause) => findings
                .push(Finding::new(Kind::Memlock, Verdict::Fail, cause.clone()).on(&host.name)),
            None => models.entry(&host.model).or_default().push(at),
        }
    }
    // A node that has no like joins the most.
    let mut groups = Vec::from_iter(models.into_values());
    groups.sort_by_key(|group| Reverse(group.len()));
    let lone = groups
        .split_off(groups.iter().filter(|group| group.len() > 1).count().max(1).min(groups.len()));
    groups.iter_mut().take(1).for_each(|most| most.extend(lone.iter().flatten()));

    let is_wanted = |port: &Port| {
        let is_named =
            |name: &String| *name == port.name || port.name.split(':').next() == Some(name);
        is_rdma(port) == (transport == Transport::Rdma)
            && (named.is_empty() || named.iter().any(is_named))
    };
    let of_group = |nodes: &Vec<usize>| {
        let group = Group { hosts, nodes, is_wanted: &is_wanted };
        let usual = group.usual_ports();
        let chosen = if named.is_empty() { group.fastest(usual) } else { usual };
        group.rails(&chosen, findings)
    };
    groups.iter().flat_map(of_group).collect()
}

/// Nodes of one model.
struct Group<'a> {
    hosts: &'a [Host],
    nodes: &'a [usize],
    is_wanted: &'a dyn Fn(&Port) -> bool,
}

/// A port that works on at least half of a group's nodes.
struct Usual<'a> {
    example: &'a Port,
    mbits: Option<u32>,
    nodes: usize,
    /// On how many of them it leads to `srun`.
    facing_srun: usize,
}

impl<'a> Group<'a> {
    fn usual_ports(&self) -> Vec<Usual<'a>> {
        let mut by_name: BTreeMap<(usize, &str), Vec<(&Host, &Port)>> = BTreeMap::new();
        for host in self.nodes.iter().map(|at| &self.hosts[*at]) {
            for port in
                host.ports.iter().filter(|port| (self.is_wanted)(port) && port.trouble.is_none())
            {
                by_name.entry((port.name.len(), &port.name)).or_default().push((host, port));
            }
        }
        let usual = |ports: Vec<(&Host, &'a Port)>| Usual {
            example: ports[0].1,
            mbits: median(ports.iter().filter_map(|(_, port)| port.mbits.map(f64::from)).collect())
                .map(|it| it as u32),
            nodes: ports.len(),
            facing_srun: ports
                .iter()
                .filter(|(host, port)| port.medium == Medium::Ip(host.address.ip()))
                .count(),
        };
        by_name.into_values().map(usual).filter(|it| 2 * it.nodes >= self.nodes.len()).collect()
    }

    /// As for a job's ranks: the fabric with the most bandwidth, without its ports of under half the rate.
    /// Among interfaces of no known speed, the one that Slurm uses.
    fn fastest(&self, mut usual: Vec<Usual<'a>>) -> Vec<Usual<'a>> {
        let total = |medium| -> u64 {
            usual
                .iter()
                .filter(|it| it.example.medium == medium)
                .map(|it| u64::from(it.mbits.unwrap_or(1)))
                .sum()
        };
        let lesser = if total(Medium::Infiniband) >= total(Medium::Roce) {
            Medium::Roce
        } else {
            Medium::Infiniband
        };
        usual.retain(|it| it.example.medium != lesser);
        let is_one_machine = self.nodes.iter().all(|at| self.hosts[*at].address.ip().is_loopback());
        match usual.iter().filter_map(|it| it.mbits).max() {
            _ if usual.iter().all(|it| is_rdma(it.example) && it.mbits.is_none()) => {}
            Some(most) if !is_one_machine || is_rdma(usual[0].example) => {
                usual.retain(|it| it.mbits >= Some(most / 2))
            }
            _ => {
                // The node of srun itself may reach it through the loopback interface.
                let is_loopback = |it: &Usual<'_>| matches!(it.example.medium, Medium::Ip(address) if address.is_loopback());
                usual
                    .sort_by_key(|it| (is_loopback(it) != is_one_machine, Reverse(it.facing_srun)));
                usual.truncate(1);
            }
        }
        usual
    }

    fn rails(&self, chosen: &[Usual<'_>], findings: &mut Vec<Finding>) -> Vec<Rail> {
        let model = &self.hosts[self.nodes[0]].model;
        let rail = |usual: &Usual<'_>| Rail {
            name: usual.example.name.clone(),
            class: (model.clone(), usual.mbits),
            members: Vec::new(),
        };
        let mut rails = Vec::from_iter(chosen.iter().map(rail));
        let mut unused = Vec::new();
        for (at, host) in self.nodes.iter().map(|at| (*at, &self.hosts[*at])) {
            let mut free = BTreeMap::from_iter(
                host.ports.iter().enumerate().filter(|(_, port)| (self.is_wanted)(port)),
            );
            for ((rail, usual), own) in
                rails.iter_mut().zip(chosen).zip(take_ports(&mut free, chosen))
            {
                let (trouble, link) = match own.map(|port| (port, &host.ports[port])) {
                    Some((port, Port { trouble: None, .. })) => {
                        rail.members.push(End { host: at, port });
                        continue;
                    }
                    Some((_, Port { trouble: Some(trouble), link, .. })) => {
                        (trouble.clone(), *link)
                    }
                    None if host.model != *model => continue,
                    None => {
                        let cause = host.no_rdma.as_ref().filter(|_| is_rdma(usual.example));
                        (
                            cause.map_or("is missing or down".to_owned(), |it| {
                                format!("is missing: {it}")
                            }),
                            Link::Never,
                        )
                    }
                };
                // Where only half have it, it may be theirs that is one too many.
                let is_due = 2 * usual.nodes > self.nodes.len() || link != Link::Never;
                findings.push(down(
                    host,
                    &rail.name,
                    trouble,
                    if is_due { Verdict::Fail } else { Verdict::Warn },
                ));
            }
            unused.extend(free.into_values().filter(|port| is_rdma(port)).map(|port| (host, port)));
        }
        findings.extend(down_on_most(&unused, chosen));
        rails
    }
}

fn down(host: &Host, port: &str, trouble: String, verdict: Verdict) -> Finding {
    Finding::new(Kind::Down, verdict, trouble).on(&host.name).at(port, [true; 2])
}

/// Takes a node's port for each rail. Its adapters may be numbered otherwise, so a port of the right
/// kind goes before one that only has the right name.
fn take_ports(free: &mut BTreeMap<usize, &Port>, chosen: &[Usual<'_>]) -> Vec<Option<usize>> {
    let mut taken = vec![None; chosen.len()];
    for (needs_name, needs_kind) in [(true, true), (false, true), (true, false)] {
        for (own, usual) in taken.iter_mut().zip(chosen).filter(|(own, _)| own.is_none()) {
            let fits = |port: &Port| {
                let is_like = (port.medium, port.mbits) == (usual.example.medium, usual.mbits)
                    && port.trouble.is_none();
                (!needs_name || port.name == usual.example.name)
                    && (!needs_kind || is_like && is_rdma(port))
            };
            *own = free.iter().find(|(_, port)| fits(port)).map(|(at, _)| *at);
            own.iter().for_each(|at| _ = free.remove(at));
        }
    }
    taken
}

/// The findings for ports that make no rail, because they do not work on most nodes or on any.
fn down_on_most(unused: &[(&Host, &Port)], chosen: &[Usual<'_>]) -> Vec<Finding> {
    let least = chosen.iter().map(|usual| usual.mbits).min().flatten();
    let (mut once, mut twice) = (BTreeSet::new(), BTreeSet::new());
    for (_, port) in unused.iter().filter(|(_, port)| port.trouble.is_none() && port.mbits >= least)
    {
        twice.extend(once.replace(&port.name));
    }
    let finding = |(host, port): &(&Host, &Port)| {
        let verdict = match (port.link, twice.contains(&port.name) || chosen.is_empty()) {
            (Link::Lost | Link::Present, true) => Verdict::Fail,
            (Link::Present, false) => Verdict::Warn,
            (Link::Never, true) if !chosen.is_empty() => Verdict::Warn,
            _ => return None,
        };
        Some(down(host, &port.name, port.trouble.clone()?, verdict))
    };
    unused.iter().filter_map(finding).collect()
}
