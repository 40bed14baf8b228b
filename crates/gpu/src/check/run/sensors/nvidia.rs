//! What NVML says of a GPU's health.

use std::collections::BTreeMap;
use std::path::Path;

use topobind_node::topology::{PciAddress, vendor};
use topobind_node::verdict::Kind;

use super::holders;
use crate::check::reading::{Fault, NVML_ECC, PcieLink, Reading, Severity};
use crate::check::run::recorder::Recorder;
use crate::driver::nvml::{self, ComputeMode, Device, Ecc, Fabric, FarEnd, Repairs};

/// Passes on only the error by which any call says that the GPU is lost.
fn unless_lost<T>(result: nvml::Result<T>) -> nvml::Result<Option<T>> {
    match result {
        Err(error) if error.is_lost() => Err(error),
        result => Ok(result.ok()),
    }
}

pub(super) fn read(
    root: &Path,
    device: Device<'_>,
    with_peers: bool,
    reading: &mut Reading,
    recorder: &mut Recorder,
) -> nvml::Result<()> {
    let mut count = |name, call: &dyn Fn() -> nvml::Result<u64>| {
        unless_lost(recorder.nvml(name, call, |count| Some(count.to_string())))
    };
    let uncorrected = count("uncorrected ECC errors", &|| device.ecc_errors(Ecc::Uncorrected))?;
    reading.uncorrectable(NVML_ECC, uncorrected);
    reading
        .corrected(NVML_ECC, count("corrected ECC errors", &|| device.ecc_errors(Ecc::Corrected))?);
    reading.corrected("PCIe replay", count("PCIe replays", &|| device.pcie_replays())?);
    reading.lifetime_ecc =
        count("uncorrected ECC errors in its life", &|| device.lifetime_ecc_errors())?;
    let processes = recorder.nvml(
        "compute processes",
        || device.compute_processes(),
        |it| Some(it.len().to_string()),
    );
    let processes = unless_lost(processes)?.unwrap_or_default();
    reading.in_use = !processes.is_empty();
    reading.holders = holders::of_jobs(root, processes);
    let show = |link: &nvml::PcieLink| Some(format!("Gen{} x{}", link.generation, link.width));
    let widest = unless_lost(recorder.nvml("widest PCIe link", || device.pcie_max_link(), show))?;
    reading.pcie_capacity = widest.and_then(|it| PcieLink::of_generation(it.generation, it.width));
    let show = |mode: &ComputeMode| Some(format!("{mode:?}").to_lowercase());
    let mode = unless_lost(recorder.nvml("compute mode", || device.compute_mode(), show))?;
    reading.exclusive = mode == Some(ComputeMode::Exclusive);
    read_conditions(device, reading, recorder)?;
    read_nvlinks(device, with_peers, reading, recorder)
}

fn read_conditions(
    device: Device<'_>,
    reading: &mut Reading,
    recorder: &mut Recorder,
) -> nvml::Result<()> {
    let mut condition = |(kind, code), severity, text: &str| {
        reading.conditions.push(Fault::new(kind, code, severity, text))
    };
    let show = |repairs: &Option<Repairs>| {
        let state = match (*repairs)? {
            Repairs { failed: true, .. } => "one has failed",
            Repairs { pending: true, .. } => "one is pending",
            _ => "none pending or failed",
        };
        Some(state.to_owned())
    };
    let repairs = recorder.nvml("memory repairs", || device.repairs(), show);
    if let Some(Repairs { failed, pending }) = unless_lost(repairs)?.flatten() {
        if failed {
            condition(
                (Kind::Errors, "remap-failed"),
                Severity::Damage,
                "could not remap a row of bad memory",
            );
        }
        if pending {
            condition(
                (Kind::Errors, "remap-pending"),
                Severity::Warn,
                "needs a reset to replace bad memory",
            );
        }
    }
    let show = |number: &Option<u64>| Some(vendor::recovery_action((*number)?).1.to_owned());
    let action = unless_lost(recorder.nvml("recovery action", || device.recovery_action(), show))?;
    if let Some((impact, text)) =
        action.flatten().filter(|number| *number > 0).map(vendor::recovery_action)
    {
        condition((Kind::Errors, "recovery"), impact.into(), text);
    }
    let show = |cause: &Option<&str>| Some(cause.unwrap_or("none").to_owned());
    if let Some(cause) =
        unless_lost(recorder.nvml("slowdown", || device.slowdown(), show))?.flatten()
    {
        condition((Kind::Throttled, ""), Severity::Warn, &format!("is slowed down by {cause}"));
    }
    let show = |fabric: &Fabric| match fabric {
        Fabric::Ready => Some("ready, or not needed".to_owned()),
        Fabric::Waiting => Some("waiting for the fabric manager".to_owned()),
        Fabric::Failed(error) => Some(error.to_string()),
    };
    match unless_lost(recorder.nvml("NVSwitch fabric", || device.fabric(), show))? {
        Some(Fabric::Waiting) => reading.awaits_fabric = true,
        Some(Fabric::Failed(error)) => {
            condition(
                (Kind::Unusable, "fabric"),
                Severity::Fail,
                &format!("is not in the NVSwitch fabric: {error}"),
            );
        }
        Some(Fabric::Ready) | None => {}
    }
    Ok(())
}

fn read_nvlinks(
    device: Device<'_>,
    with_peers: bool,
    reading: &mut Reading,
    recorder: &mut Recorder,
) -> nvml::Result<()> {
    let links =
        recorder.nvml("NVLinks up", || device.nvlinks(), |it| Some(it.up.len().to_string()));
    let Some(links) = unless_lost(links)? else { return Ok(()) };
    reading.nvlinks = Some(links.up.len() as u32);
    let total = |counts: &Vec<(u32, u64)>| {
        Some(counts.iter().map(|(_, count)| *count).reduce(u64::saturating_add)?.to_string())
    };
    for (link, count) in recorder.nvml("NVLink errors", || device.nvlink_errors(&links), total)? {
        reading.corrected(format!("NVLink {link}"), Some(count));
    }
    if with_peers {
        let mut peers: BTreeMap<PciAddress, u32> = BTreeMap::new();
        let show = |ends: &Vec<FarEnd>| {
            let known = ends.iter().filter(|end| !matches!(end, FarEnd::Unknown(_))).count();
            (known > 0).then(|| format!("{known} of {} known", ends.len()))
        };
        for end in recorder.nvml("far ends of NVLinks", || Ok(device.far_ends(&links)), show)? {
            match end {
                FarEnd::Gpu(address) => {
                    let Ok(address) = address.parse() else { return Ok(()) };
                    *peers.entry(address).or_default() += 1;
                }
                FarEnd::Unknown(_) => return Ok(()),
                FarEnd::Switch | FarEnd::Cpu => {}
            }
        }
        reading.nvlinks_to = Some(peers.into_iter().collect());
    }
    Ok(())
}
