//! `nic=near`: a network port for each GPU of each task, and the variables that name it.

use topobind_node::topology::{
    Adapter, AdapterKind, Candidate, GpuIndex, Port, PortState, Topology,
};

use super::Step;
use super::environment::{Variables, list};
use super::inherited::{CRAY_MAPPING, CRAY_POLICY, CXI_DEVICES, Inherited, UCX_DEVICES};

/// Every task gets Cray MPICH's list of all tasks, so it is left out for more than this.
const MOST_MAPPED_TASKS: usize = 1024;

/// The ports of a node's tasks.
pub(super) struct Ports<'a> {
    adapters: &'a [Adapter],
    /// For each task, in the order of its GPUs.
    chosen: Vec<Vec<Candidate>>,
    cray_mapping: Option<String>,
    /// The note, if a task has no port and the user's list is not to blame.
    pub(super) fault: Option<String>,
}

impl<'a> Ports<'a> {
    /// Gives each GPU of each task the least used of its nearest ports. Whatever cannot be done is
    /// said in `notes`.
    pub(super) fn choose(
        topology: &'a Topology,
        step: &Step,
        tasks: &[&[GpuIndex]],
        notes: &mut Vec<String>,
    ) -> Self {
        let (adapters, inherited) = (topology.adapters(), &step.inherited);
        let mut candidates: Vec<Option<Vec<Candidate>>> = vec![None; topology.gpus().len()];
        for gpu in tasks.iter().copied().flatten() {
            candidates[gpu.0].get_or_insert_with(|| {
                topology.candidate_ports(*gpu, |adapter, port| is_allowed(inherited, adapter, port))
            });
        }
        let candidates_of = |gpu: GpuIndex| candidates[gpu.0].as_deref().unwrap_or_default();

        let mut picks: Vec<Vec<Option<Candidate>>> =
            tasks.iter().map(|gpus| vec![None; gpus.len()]).collect();
        // For each adapter, how many tasks use each of its ports.
        let mut users: Vec<Vec<(u32, usize)>> = vec![Vec::new(); adapters.len()];
        let most = candidates.iter().flatten().map(Vec::len).max().unwrap_or(0);
        // GPUs with the least choice go first, so that the others can make up for them.
        for count in 1..=most {
            for (task, gpus) in tasks.iter().enumerate() {
                for (at, gpu) in gpus.iter().enumerate() {
                    let options = candidates_of(*gpu);
                    let is_partition = at > 0 && topology.same_package(gpus[at - 1], *gpu);
                    if options.len() != count || is_partition {
                        continue;
                    }
                    let usual = topology.gpu(*gpu).nic.as_ref();
                    let price = |option: &&Candidate| {
                        let ports = &users[option.adapter];
                        let of_port = ports.iter().find(|(port, _)| *port == option.port.number);
                        let of_adapter: usize = ports.iter().map(|(_, tasks)| tasks).sum();
                        let is_usual = Some(&adapters[option.adapter].name) == usual;
                        (of_adapter, of_port.map_or(0, |(_, tasks)| *tasks), !is_usual)
                    };
                    let pick = options.iter().min_by_key(price).copied();
                    let same = |other: &Candidate| pick.is_some_and(|pick| is_same(&pick, other));
                    if let Some(pick) = pick
                        && !picks[task].iter().flatten().any(same)
                    {
                        count_user(&mut users[pick.adapter], pick.port.number);
                        picks[task][at] = Some(pick);
                    }
                }
            }
        }

        let chosen: Vec<Vec<Candidate>> =
            picks.into_iter().map(|picks| picks.into_iter().flatten().collect()).collect();
        let mut ports = Self { adapters, chosen, cray_mapping: None, fault: None };
        if ports.chosen.iter().any(Vec::is_empty) {
            let note = format!("no adapter was chosen: {}", why_none(adapters, inherited));
            let has_lost_port = |adapter: &Adapter| {
                let is_down = |port: &&Port| port.state == Some(PortState::Down);
                adapter
                    .ports
                    .iter()
                    .filter(is_down)
                    .any(|port| is_allowed(inherited, adapter, port))
            };
            let has_list = [UCX_DEVICES, CXI_DEVICES].iter().any(|it| inherited.get(it).is_some());
            ports.fault = (!has_list || adapters.iter().any(has_lost_port)).then(|| note.clone());
            notes.push(note);
        }
        let on_slingshot = |own: &Vec<Candidate>| ports.cxi_number(own).is_some();
        if ports.chosen.iter().all(on_slingshot) {
            if inherited.get(CRAY_MAPPING).is_some() {
                notes.push(format!("no adapter was chosen, because {CRAY_MAPPING} is set"));
                ports.chosen.iter_mut().for_each(Vec::clear);
            } else if tasks.len() > MOST_MAPPED_TASKS {
                notes.push(format!("{CRAY_MAPPING} is not set for over {MOST_MAPPED_TASKS} tasks"));
            } else if step.one_of.is_none() {
                ports.cray_mapping = Some(ports.mapping());
            }
        }
        ports
    }

    /// The number of a task's first Slingshot adapter.
    fn cxi_number(&self, own: &[Candidate]) -> Option<usize> {
        let name = own.iter().find_map(|it| self.adapters[it.adapter].cxi.as_deref())?;
        name.strip_prefix("cxi")?.parse().ok()
    }

    /// Cray MPICH's `adapter:local ranks;...`. It takes one adapter a rank.
    fn mapping(&self) -> String {
        let numbers: Vec<Option<usize>> =
            self.chosen.iter().map(|own| self.cxi_number(own)).collect();
        let (mut parts, mut next) = (Vec::new(), numbers.iter().flatten().min());
        while let Some(&number) = next {
            let ranks = (0..numbers.len()).filter(|rank| numbers[*rank] == Some(number));
            parts.push(format!("{number}:{}", list(ranks).unwrap_or_default()));
            next = numbers.iter().flatten().filter(|other| **other > number).min();
        }
        parts.join(";")
    }

    /// Sets a task's variables, and gives the names of its ports.
    pub(super) fn apply(&self, task: usize, env: &mut Variables) -> Vec<String> {
        let (mut names, mut ucx, mut cxi) = (Vec::new(), Vec::new(), Vec::new());
        for Candidate { adapter, port, .. } in &self.chosen[task] {
            let adapter = &self.adapters[*adapter];
            if !names.contains(&adapter.name) {
                names.push(adapter.name.clone());
            }
            match &adapter.cxi {
                Some(name) => cxi.push(name.clone()),
                None => ucx.push(format!("{}:{}", adapter.name, port.number)),
            }
        }
        for (variable, items) in
            [("TOPOBIND_NIC", &names), (UCX_DEVICES, &ucx), (CXI_DEVICES, &cxi)]
        {
            if !items.is_empty() {
                env.insert(variable, Some(items.join(",")));
            }
        }
        if let Some(mapping) = &self.cray_mapping {
            env.insert(CRAY_POLICY, Some("USER".to_owned()));
            env.insert(CRAY_MAPPING, Some(mapping.clone()));
        }
        ucx.extend(cxi);
        ucx
    }
}

fn is_same(a: &Candidate, b: &Candidate) -> bool {
    (a.adapter, a.port.number) == (b.adapter, b.port.number)
}

fn count_user(ports: &mut Vec<(u32, usize)>, number: u32) {
    match ports.iter_mut().find(|(port, _)| *port == number) {
        Some((_, tasks)) => *tasks += 1,
        None => ports.push((number, 1)),
    }
}

/// Whether a library can be told to use the port, and the list that it was given leaves it that.
fn is_allowed(inherited: &Inherited, adapter: &Adapter, port: &Port) -> bool {
    let given = match adapter.kind {
        AdapterKind::Rdma => inherited.get(UCX_DEVICES),
        AdapterKind::Slingshot if adapter.cxi.is_some() => inherited.get(CXI_DEVICES),
        _ => return false,
    };
    given.is_none_or(|list| list_allows(list, adapter, port))
}

/// Whether a value of `UCX_NET_DEVICES` or `FI_CXI_DEVICE_NAME` lets a library use a port. UCX
/// also knows `all`, and a leading `^` for all but those listed.
#[doc(hidden)]
pub fn list_allows(list: &str, adapter: &Adapter, port: &Port) -> bool {
    let is_named = |item: &str| {
        let (name, number) = item.split_once(':').map_or((item, None), |(a, b)| (a, Some(b)));
        let known = adapter.cxi.as_deref().unwrap_or(&adapter.name);
        item == "all" || name == known && number.is_none_or(|it| it.parse() == Ok(port.number))
    };
    let excluded = list.trim().strip_prefix('^');
    excluded.unwrap_or(list).split(',').map(str::trim).any(is_named) == excluded.is_none()
}

fn why_none(adapters: &[Adapter], inherited: &Inherited) -> String {
    let has = |kind| adapters.iter().any(|adapter| adapter.kind == kind);
    let lists = [(AdapterKind::Rdma, UCX_DEVICES), (AdapterKind::Slingshot, CXI_DEVICES)];
    match lists.into_iter().find(|(kind, _)| has(*kind)) {
        None => "the topology has no RDMA or Slingshot adapter; nic=keep asks for none".to_owned(),
        Some((_, name)) if inherited.get(name).is_some() => {
            format!("{name} names no port that is up here; correct it, or unset it")
        }
        Some(_) => "no port whose place is known is up; tell an administrator".to_owned(),
    }
}
