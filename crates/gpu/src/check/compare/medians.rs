//! What is usual for each kind of node, as `compare --save-baseline` writes it.

use std::collections::BTreeMap;

use topobind_node::topology::GpuIndex;
use topobind_node::verdict::Verdict;

use super::{Fleet, Node, NodeGpu};
use crate::check::records::fleet_baseline::{FleetBaseline, NodeKind, UsualGpu, UsualRate};
use crate::check::report::{PortEntry, rounded};

/// The lower of the middle values, so that one of two nodes does not set a standard for the other.
fn lower_median<T: Copy>(values: impl Iterator<Item = T>, size: impl Fn(&T) -> f64) -> Option<T> {
    let mut values = Vec::from_iter(values);
    values.sort_by(|a, b| size(a).total_cmp(&size(b)));
    values.get(values.len().checked_sub(1)? / 2).copied()
}

fn grouped<K: Ord, V>(pairs: impl Iterator<Item = (K, V)>) -> BTreeMap<K, Vec<V>> {
    let mut groups: BTreeMap<K, Vec<V>> = BTreeMap::new();
    pairs.for_each(|(key, value)| groups.entry(key).or_default().push(value));
    groups
}

/// The ports that are up on most of some nodes, each with its usual rate.
pub(super) fn usual_ports(nodes: &[&Node]) -> BTreeMap<u32, Option<u32>> {
    let lists = || nodes.iter().filter_map(|node| node.ports.as_ref());
    let (count, ports) = (lists().count(), grouped(lists().flatten().copied()).into_iter());
    let rate =
        |rates: Vec<Option<u32>>| lower_median(rates.into_iter().flatten(), |it| f64::from(*it));
    ports
        .filter(|(_, rates)| 2 * rates.len() > count)
        .map(|(name, rates)| (name, rate(rates)))
        .collect()
}

impl Fleet {
    /// The nodes of each kind of hardware.
    pub(super) fn by_kind<'a>(
        nodes: impl Iterator<Item = &'a Node>,
    ) -> BTreeMap<usize, Vec<&'a Node>> {
        grouped(nodes.map(|node| (node.hardware, node)))
    }

    /// The medians of the nodes whose own check found no failure. Those that stand out are outvoted.
    pub fn baseline(&self) -> FleetBaseline {
        let sound = self
            .nodes
            .iter()
            .filter(|node| node.verdict <= Verdict::Warn && !node.rates.is_empty());
        let mut kinds: Vec<NodeKind> = Self::by_kind(sound)
            .into_iter()
            .filter_map(|(at, nodes)| self.kind(at, &nodes))
            .collect();
        kinds.sort_by(|a, b| {
            (&a.model, a.node_gpus, b.nodes).cmp(&(&b.model, b.node_gpus, a.nodes))
        });
        FleetBaseline { version: FleetBaseline::VERSION, kinds }
    }

    fn kind(&self, hardware: usize, nodes: &[&Node]) -> Option<NodeKind> {
        let hardware = &self.hardware.values[hardware];
        let gpu = |(index, gpus): (GpuIndex, Vec<&NodeGpu>)| UsualGpu {
            index,
            nvlinks: lower_median(gpus.iter().filter_map(|gpu| gpu.nvlinks), |count| {
                f64::from(*count)
            }),
            pcie: lower_median(gpus.iter().filter_map(|gpu| gpu.pcie), |link| link.gbps()),
        };
        let rate = |(series, rates): (u32, Vec<Option<f32>>)| {
            let series = Some(self.series.values[series as usize])
                .filter(|it| !it.over_pcie && 2 * rates.len() > nodes.len())?;
            let gbps = rounded(lower_median(rates.into_iter().flatten().map(f64::from), |it| *it)?);
            Some(UsualRate { route: series.route, executor: series.executor?, gbps })
                .filter(|_| gbps > 0.0)
        };
        let port = |(name, mbits): (u32, _)| PortEntry {
            name: self.port_names.values[name as usize].clone(),
            mbits,
        };
        Some(NodeKind {
            model: hardware.model.clone(),
            node_gpus: hardware.gpu_count?,
            simulated: hardware.simulated,
            nodes: nodes.len(),
            gpus: grouped(nodes.iter().flat_map(|node| &node.gpus).map(|gpu| (gpu.index, gpu)))
                .into_iter()
                .map(gpu)
                .collect(),
            rates: grouped(nodes.iter().flat_map(|node| node.rates.iter().copied()))
                .into_iter()
                .filter_map(rate)
                .collect(),
            ports: usual_ports(nodes).into_iter().map(port).collect(),
        })
    }
}
