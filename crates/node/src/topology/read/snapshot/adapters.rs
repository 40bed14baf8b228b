//! Network adapters as a snapshot holds them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{at_most, rate};
use crate::idset::IdSet;
use crate::syntax::quoted;
use crate::topology::adapters::{Adapter, AdapterKind, LinkLayer, Port, PortState};
use crate::topology::{Distance, Error, PciAddress, limits};

#[derive(Serialize, Deserialize)]
#[serde(expecting = "a network adapter")]
pub(super) struct AdapterEntry {
    name: String,
    kind: Option<AdapterKind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cxi: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pci: Option<PciAddress>,
    #[serde(skip_serializing_if = "Option::is_none")]
    numa: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    node_guid: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sys_image_guid: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mac: Option<String>,
    #[serde(default, deserialize_with = "rate", skip_serializing_if = "Option::is_none")]
    slot_gbps: Option<f64>,
    #[serde(default, deserialize_with = "at_most::<_, _, { limits::PORTS }>")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ports: Vec<PortEntry>,
    /// The GPUs at each distance.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    gpus: BTreeMap<Distance, IdSet>,
}

#[derive(Serialize, Deserialize)]
#[serde(expecting = "a port")]
struct PortEntry {
    number: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    state: Option<PortState>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mbits: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    link_layer: Option<LinkLayer>,
}

impl AdapterEntry {
    pub(super) fn of(adapter: Adapter) -> Self {
        let mut gpus: BTreeMap<Distance, IdSet> = BTreeMap::new();
        for (gpu, distance) in (0..).zip(adapter.distances) {
            if let Some(distance) = distance {
                gpus.entry(distance).or_default().insert(gpu);
            }
        }
        let entry = |Port { number, state, mbits, link_layer }| PortEntry {
            number,
            state,
            mbits,
            link_layer,
        };
        Self {
            name: adapter.name,
            kind: Some(adapter.kind),
            cxi: adapter.cxi,
            pci: adapter.pci,
            numa: adapter.numa,
            node_guid: adapter.node_guid,
            sys_image_guid: adapter.sys_image_guid,
            mac: adapter.mac,
            slot_gbps: adapter.slot_gbps,
            ports: adapter.ports.into_iter().map(entry).collect(),
            gpus,
        }
    }

    /// The adapter, on a node of so many GPUs.
    pub(super) fn into_adapter(mut self, gpus: usize) -> Result<Adapter, Error> {
        let refuse =
            |why: String| Err(Error::new(format_args!("adapter {}: {why}", quoted(&self.name))));
        let mut distances = vec![None; gpus];
        for (distance, members) in &self.gpus {
            for gpu in members.iter() {
                match distances.get_mut(gpu as usize) {
                    // Whoever deletes a GPU from a snapshot need not edit the adapters too.
                    None => break,
                    Some(Some(_)) => return refuse(format!("GPU {gpu} is at two distances")),
                    Some(unknown) => *unknown = Some(*distance),
                }
            }
        }
        self.ports.sort_by_key(|port| port.number);
        if let Some(pair) = self.ports.windows(2).find(|pair| pair[0].number == pair[1].number) {
            return refuse(format!("port {} is listed twice", pair[0].number));
        }
        let port = |PortEntry { number, state, mbits, link_layer }| Port {
            number,
            state,
            mbits,
            link_layer,
        };
        let by_name = match self.kind {
            Some(kind) => Adapter::new(&self.name, kind),
            None => Adapter::named(&self.name),
        };
        Ok(Adapter {
            cxi: self.cxi.or(by_name.cxi),
            pci: self.pci,
            numa: self.numa,
            node_guid: self.node_guid,
            sys_image_guid: self.sys_image_guid,
            mac: self.mac,
            slot_gbps: self.slot_gbps,
            ports: self.ports.into_iter().map(port).collect(),
            distances,
            ..by_name
        })
    }
}
