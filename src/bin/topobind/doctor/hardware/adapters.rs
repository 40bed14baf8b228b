//! The network adapters, as far as topobind uses them: their ports, which is nearest each GPU, and
//! whether they move data.

use topobind_gpu::check::reading::Source;
use topobind_gpu::check::report;
use topobind_gpu::check::run::sensors::SensorConfig;
use topobind_node::topology::{Adapter, GpuIndex, LinkLayer, PortState, Topology};

use super::{REPORT_IT, Report, Settings, names, readings};
use crate::doctor::findings::{Findings, Topic};

pub(super) fn examine(settings: &Settings, topology: &Topology, report: &mut Report) {
    let findings = &mut report.findings;
    let fast: Vec<&Adapter> =
        topology.adapters().iter().filter(|adapter| adapter.is_on_fabric()).collect();
    if fast.is_empty() {
        return findings.ok(Topic::Adapters, "the node has no RDMA or Slingshot adapter");
    }
    fast.iter().for_each(|adapter| ports(adapter, topology, findings));
    let has_none = |nic: &Option<String>| fast.iter().all(|it| Some(&it.name) != nic.as_ref());
    let without = topology.gpus().iter().filter(|gpu| !gpu.hidden && has_none(&gpu.nic));
    let without: Vec<GpuIndex> = without.map(|gpu| gpu.index).collect();
    if !without.is_empty() {
        let message =
            format!("none of these is the nearest working adapter of {}", names(&without));
        findings.warn(Topic::Adapters, message, "bring a port up, if jobs are to use nic=near");
    }

    let config =
        SensorConfig { root: settings.root.clone(), gpus: Vec::new(), source: Source::Adapter };
    match settings.ask(&[], |worker| worker.itemize(config)) {
        Ok((_, items)) => {
            let mut rows = Vec::new();
            let own = items.into_iter().filter(|item| item.source == Source::Adapter);
            own.for_each(|item| readings::add(&mut rows, item));
            readings::judge(&rows, Topic::Adapters, findings);
            report.readings.extend(rows);
        }
        Err(cause) => findings.error(Topic::Adapters, cause, REPORT_IT),
    }
}

pub(super) fn note_loopback(check: &report::Report, findings: &mut Findings) {
    for line in check.loopback.iter().filter_map(|entry| entry.verified()) {
        findings.ok(Topic::Adapters, line);
    }
}

/// With GPUs, the loopback is part of their check.
pub(super) fn loop_back_without_gpus(settings: &Settings, findings: &mut Findings) {
    if !settings.root.join("sys/class/infiniband").exists() {
        return;
    }
    let check = super::check::run(settings);
    note_loopback(&check, findings);
    for finding in check.findings.iter().filter(|it| it.code.starts_with("loopback")) {
        findings.error(Topic::Adapters, &finding.text, "if ib_write_bw works on it, report a bug");
    }
    for note in check.notes.iter().filter(|note| note.contains("loopback")) {
        findings.ok(Topic::Adapters, format!("note: {note}"));
    }
}

fn ports(adapter: &Adapter, topology: &Topology, findings: &mut Findings) {
    let place = adapter.pci.map(|pci| format!(" at {pci}")).unwrap_or_default();
    if adapter.ports.is_empty() {
        let message = format!("sysfs shows no port of {}{place}", adapter.name);
        findings.warn(Topic::Adapters, message, "load its driver, or run this outside a container");
    }
    let near = topology.gpus().iter().filter(|gpu| gpu.nic.as_ref() == Some(&adapter.name));
    let near: Vec<GpuIndex> = near.map(|gpu| gpu.index).collect();
    for port in &adapter.ports {
        let name = format!("{}:{}{place}", adapter.name, port.number);
        match port.state {
            Some(PortState::Active) => {
                let layer = port.link_layer.map(|layer| match layer {
                    LinkLayer::Infiniband => "InfiniBand".to_owned(),
                    LinkLayer::Ethernet => "Ethernet".to_owned(),
                });
                let rate = port.mbits.map(|mbits| format!("{} Gb/s", f64::from(mbits) / 1e3));
                let gpus = (!near.is_empty()).then(|| format!("nearest to {}", names(&near)));
                let facts = [Some(format!("{name} is up")), layer, rate, gpus];
                findings.ok(
                    Topic::Adapters,
                    facts.into_iter().flatten().collect::<Vec<_>>().join(", "),
                );
            }
            Some(PortState::Down) => {
                let fix = "if it should be up, check its cable and the subnet manager";
                findings.warn(Topic::Adapters, format!("{name} is down"), fix);
            }
            None => findings.error(
                Topic::Adapters,
                format!("cannot tell whether {name} is up"),
                REPORT_IT,
            ),
        }
    }
}
