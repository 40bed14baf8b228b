//! `nic=near`: the network ports of each task, and the variables that name them.

mod dealing;

use topobind_node::topology::{
    Adapter, AdapterKind, Candidate, GpuIndex, Port, PortState, Topology,
};

use super::Step;
use super::environment::{Variables, list};
use super::inherited::{
    CRAY_MAPPING, CRAY_MPICH, CRAY_POLICY, CXI_DEVICES, Inherited, MAPPED, SLURM_MPI, UCX_DEVICES,
};

/// Every task gets Cray MPICH's list of all tasks, so it is left out for more than this.
const MOST_MAPPED_TASKS: usize = 1024;
/// UCX aborts on a longer list.
const MOST_UCX_DEVICES: usize = 64;

/// The ports of a node's tasks.
pub(super) struct Ports<'a> {
    adapters: &'a [Adapter],
    /// For each task, in the order of its GPUs.
    chosen: Vec<Vec<Candidate>>,
    /// What UCX could use beside the RDMA ports.
    other_devices: Vec<String>,
    cray_mapping: Option<String>,
    /// Whether libfabric's list of Slingshot adapters is narrowed to each task's.
    narrows_cxi: bool,
    /// The note, if a task has no port and the user's list is not to blame.
    pub(super) fault: Option<String>,
}

impl<'a> Ports<'a> {
    /// Gives each task the ports of its GPUs. Whatever cannot be done is said in `notes`.
    pub(super) fn choose(
        topology: &'a Topology,
        step: &Step,
        tasks: &[&[GpuIndex]],
        notes: &mut Vec<String>,
    ) -> Self {
        let (adapters, inherited) = (topology.adapters(), &step.inherited);
        let network = topology.job_network(|adapter, port| is_allowed(inherited, adapter, port));
        let mut ports = Self {
            adapters,
            chosen: dealing::deal(topology, &network, tasks),
            other_devices: other_devices(adapters, step),
            cray_mapping: None,
            narrows_cxi: true,
            fault: None,
        };
        if ports.chosen.iter().any(Vec::is_empty) {
            let cause = if network.is_in_doubt {
                "with the ports that are down, another fabric would be the best".to_owned()
            } else {
                why_none(adapters, inherited)
            };
            let note = format!("no adapter was chosen: {cause}");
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
            ports.tell_cray_mpich(step, notes);
        }
        ports
    }

    /// Cray MPICH numbers the adapters that libfabric shows it, so its mapping holds only while
    /// libfabric's list is whole. Where the user has cut that list, narrowing it further is enough.
    fn tell_cray_mpich(&mut self, step: &Step, notes: &mut Vec<String>) {
        let is_set = |name: &str| step.inherited.get(name).is_some();
        if let Some(name) = [CRAY_MAPPING, CRAY_POLICY].into_iter().find(|name| is_set(name)) {
            notes.push(format!("no adapter was chosen, because {name} is set"));
            self.chosen.iter_mut().for_each(Vec::clear);
        } else if self.chosen.len() > MOST_MAPPED_TASKS {
            notes.push(format!("{CRAY_MAPPING} is not set for over {MOST_MAPPED_TASKS} tasks"));
        } else if step.one_of.is_none() && !is_set(CXI_DEVICES) {
            self.cray_mapping = Some(self.mapping());
            self.narrows_cxi =
                !is_set(CRAY_MPICH) && step.inherited.get(SLURM_MPI) != Some("cray_shasta");
        }
    }

    /// The lowest number among a task's Slingshot adapters, which is also libfabric's first choice.
    fn cxi_number(&self, own: &[Candidate]) -> Option<usize> {
        let names = own.iter().filter_map(|it| self.adapters[it.adapter].cxi.as_deref());
        names.filter_map(|name| name.strip_prefix("cxi")?.parse().ok()).min()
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
        let devices = ucx.iter().chain(&self.other_devices).take(MOST_UCX_DEVICES);
        for (variable, value) in [
            ("TOPOBIND_NIC", list(&names)),
            (UCX_DEVICES, list(devices).filter(|_| !ucx.is_empty())),
            (CXI_DEVICES, list(&cxi).filter(|_| self.narrows_cxi)),
        ] {
            if value.is_some() {
                env.insert(variable, value);
            }
        }
        if let Some(mapping) = &self.cray_mapping {
            env.insert(CRAY_POLICY, Some(MAPPED.to_owned()));
            env.insert(CRAY_MAPPING, Some(mapping.clone()));
        }
        ucx.extend(cxi);
        ucx
    }
}

/// What the user's list, or else the node, offers UCX beside the ports that the topology knows.
fn other_devices(adapters: &[Adapter], step: &Step) -> Vec<String> {
    let given = step.inherited.get(UCX_DEVICES).unwrap_or("all");
    let (items, excludes) = items(given);
    if excludes || items.clone().any(|item| item == "all") {
        let is_left = |name: &&String| !excludes || !items.clone().any(|item| matches(item, name));
        return step.interfaces.iter().filter(is_left).cloned().collect();
    }
    let is_port = |item: &str| {
        let is_named = |it: &Adapter| matches(item.split(':').next().unwrap_or(item), &it.name);
        adapters.iter().any(|it| it.kind != AdapterKind::Other && it.cxi.is_none() && is_named(it))
    };
    // No device has a semicolon in its name, and the record of the lists is divided at one.
    let is_other = |item: &&str| !item.is_empty() && !item.contains(';') && !is_port(item);
    items.filter(is_other).map(str::to_owned).collect()
}

/// The items of a list, and whether it stands for all devices but these.
fn items(list: &str) -> (impl Iterator<Item = &str> + Clone, bool) {
    let excluded = list.trim().strip_prefix('^');
    (excluded.unwrap_or(list).split(',').map(str::trim), excluded.is_some())
}

/// Whether an item is the name, or has it in a range such as `mlx5_[0-3]`, which UCX knows from 1.22.
fn matches(item: &str, name: &str) -> bool {
    let in_range = || {
        let (prefix, rest) = item.split_once('[')?;
        let (range, suffix) = rest.split_once(']')?;
        let (first, last) = range.split_once('-')?;
        let number: u32 = name.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok()?;
        Some((first.parse().ok()?..=last.parse().ok()?).contains(&number))
    };
    in_range().unwrap_or(item == name)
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
        item == "all"
            || matches(name, known) && number.is_none_or(|it| it.parse() == Ok(port.number))
    };
    let (mut items, excludes) = items(list);
    items.any(is_named) != excludes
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
