//! The report of a check that has run.

use topobind_node::topology::Topology;
use topobind_node::verdict::one_line;

use super::CheckRun;
use crate::check::evidence::Trial;
use crate::check::report::{GpuEntry, LoopbackEntry, PortEntry, Report, TransferEntry, rounded};
use crate::sweep::{self, ExecutorKind};

impl CheckRun<'_> {
    pub fn report(&self) -> Report {
        let topology = self.criteria.topology;
        let short = |text: &Option<String>| text.as_ref().map(|text| one_line(text, 80));
        let gpus = self.scope.gpus.iter().map(|gpu| topology.gpu(*gpu)).map(|gpu| GpuEntry {
            index: gpu.index,
            pci: gpu.pci,
            uuid: short(&gpu.uuid),
            model: short(&gpu.model),
            pcie: self.evidence.pcie.get(&gpu.index).map(ToString::to_string),
            nvlinks: self.evidence.before.gpus.get(&gpu.index).and_then(|reading| reading.nvlinks),
        });
        let trials = self.evidence.trials.iter().zip(&self.judgement.expected);
        Report {
            backend: Some(self.backend.name().to_owned()),
            node_gpus: topology.gpus().len(),
            gpus: gpus.collect(),
            ports: (self.evidence.before.ports.iter().filter(|port| port.up))
                .map(|port| PortEntry { name: one_line(&port.name, 80), mbits: port.mbits })
                .collect(),
            transfers: trials
                .map(|(trial, expected)| entry(topology, trial, expected.map(|x| x.gbps)))
                .collect(),
            loopback: (self.evidence.loopback.iter())
                .map(|it| LoopbackEntry {
                    name: one_line(&it.name, 80),
                    gpu: it.gpu,
                    gbps: it.gbps().map(rounded),
                })
                .collect(),
            ..self.check.report(&self.judgement, &self.evidence)
        }
    }
}

fn entry(topology: &Topology, trial: &Trial, expected: Option<f64>) -> TransferEntry {
    let mut transfer = trial.transfer.clone();
    if trial.executor == ExecutorKind::Dma.letter() {
        transfer.executor.kind = ExecutorKind::Dma;
    }
    TransferEntry {
        src: transfer.source_text(),
        exe: transfer.executor.to_string(),
        dst: transfer.destination_text(),
        round: trial.round,
        gbps: if trial.trouble.is_none() { trial.best().map(rounded) } else { None },
        expected: expected.map(rounded),
        runs: trial.together.len() + trial.alone.len() + usize::from(trial.trouble.is_some()),
        over_pcie: trial.route.is_over_pcie(topology),
        link: trial.route.link(),
        replay: sweep::config::line(&[transfer]),
    }
}
