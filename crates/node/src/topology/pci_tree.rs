//! What follows from the places of a source's devices in the PCI tree.

use super::adapters::Adapter;
use super::facts::Facts;
use super::pcie::{Distance, Place};

impl Facts {
    /// Finishes a source that has a PCI tree: tidies the GPUs' places, and adds the adapters with
    /// their distance to each GPU.
    pub(super) fn settle_pci_tree(&mut self, adapters: Vec<(Adapter, Place)>) {
        self.drop_on_card_switches(&adapters);
        for (mut adapter, place) in adapters {
            let distances = self.gpus.iter().map(|facts| {
                let gpu = (Some(facts.place.as_ref()?), facts.gpu.numa);
                Some(Distance::between(gpu, (Some(&place), adapter.numa)))
            });
            adapter.distances = distances.collect();
            // NCCL lists each port of an adapter on its own.
            match self.adapters.iter_mut().find(|known| known.name == adapter.name) {
                Some(known) => known.fill(adapter),
                None => self.adapters.push(adapter),
            }
        }
    }

    /// A GPU's own switch is no hop between cards.
    fn drop_on_card_switches(&mut self, adapters: &[(Adapter, Place)]) {
        let gpus = self.gpus.iter().filter_map(|facts| Some((facts.gpu.pci, facts.place.clone()?)));
        let devices: Vec<_> =
            gpus.chain(adapters.iter().map(|(_, place)| (None, place.clone()))).collect();
        for facts in self.gpus.iter_mut().filter(|facts| facts.gpu.vendor.info().has_on_card_switch)
        {
            let Some(place) = &mut facts.place else { continue };
            let Some(last) = place.switches.last() else { continue };
            let shared = devices
                .iter()
                .any(|(pci, other)| *pci != facts.gpu.pci && other.switches.contains(last));
            if !shared {
                place.switches.pop();
            }
        }
    }
}
