//! GPUs that hang or are gone, and a runtime that does not start.

use std::collections::{BTreeMap, BTreeSet};

use topobind_node::deadlines::STALL;
use topobind_node::topology::visibility::partitions;
use topobind_node::topology::{GpuIndex, PciAddress, Vendor};

use super::{Judge, list};
use crate::check::probe::{Sample, Stop};
use crate::check::reading::{Fault, Severity};
use crate::check::report::Kind;
use crate::check::subject::{Subject, blame};

impl Judge<'_> {
    pub(super) fn hangs(&mut self) {
        let troubles = self.evidence.trials.iter().filter_map(|trial| trial.trouble.as_ref());
        let mut gpus = BTreeSet::new();
        for sample in
            troubles.chain(self.evidence.failed_self_test.iter().map(|(_, sample)| sample))
        {
            if let Sample::Hung(gpu) = sample {
                gpus.extend(*gpu);
            }
        }
        let mut what = format!("hung: no progress for {} s", STALL.as_secs());
        if let Some(Stop::Blocked(driven)) = &self.evidence.stop
            && !self.criteria.other_jobs
        {
            gpus.extend(driven);
            if gpus.len() > 1 {
                what += &format!(", on it or another of GPU {}", list(&gpus));
            }
        }
        // Where the stall is the sender's, the links that stalled with it tell who is at fault.
        let stalled =
            self.evidence.trials.iter().filter(|trial| trial.trouble == Some(Sample::Hung(None)));
        let unexplained = stalled
            .map(|trial| trial.route.link())
            .filter(|link| !gpus.iter().any(|gpu| link.touches(*gpu)));
        let blamed =
            blame(&unexplained.collect(), &BTreeSet::new()).into_iter().map(|(culprit, _)| culprit);
        for culprit in gpus.into_iter().map(Subject::Gpu).chain(blamed) {
            // Another job on the same GPU can keep our work from running.
            if !(self.criteria.other_jobs && self.criteria.is_contended(culprit)) {
                self.find(Kind::Hung, culprit, true, &what);
            }
        }
    }

    pub(super) fn absences(&mut self) {
        let readings = self.evidence.after.gpus.iter().chain(&self.evidence.before.gpus);
        let lost: BTreeMap<_, _> =
            readings.filter_map(|(gpu, it)| Some((*gpu, it.lost.as_ref()?))).collect();
        for gpu in self.evidence.absent.iter().filter(|gpu| !lost.contains_key(gpu)) {
            self.find(
                Kind::Missing,
                Subject::Gpu(*gpu),
                true,
                "is missing: the runtime does not show it",
            );
        }
        for (gpu, error) in lost {
            let fault =
                Fault::new(Kind::Missing, "", Severity::Damage, format!("is missing: {error}"));
            self.find_fault(Subject::Gpu(gpu), &fault);
        }
    }

    /// A GPU that has dropped out is in no topology read since, and the others have new numbers. So it
    /// fails the whole node. The baseline, the PCI tree and Slurm's count remember it.
    pub(super) fn lost_gpus(&mut self) {
        let (criteria, before) = (self.criteria, &self.evidence.before);
        let (topology, board) = (criteria.topology, before.board.as_ref());
        // Without NVIDIA's driver the topology has the GPUs of the PCI tree.
        let has_no_driver = criteria.discovered
            && topology.gpus().iter().all(|gpu| gpu.vendor == Vendor::Nvidia)
            && board.is_some_and(|board| board.gpus > 0 && board.driverless.len() == board.gpus);
        let present = if has_no_driver { 0 } else { topology.gpus().len() };
        let on_bus = board.map(|board| board.gpus);
        let is_absent = |pci: &&PciAddress| {
            has_no_driver || topology.gpus().iter().all(|gpu| gpu.pci != Some(**pci))
        };
        let driverless =
            Vec::from_iter(board.iter().flat_map(|board| &board.driverless).filter(is_absent));
        // NVML omits what a cgroup hides, and the PCI tree does not.
        let is_hidden = criteria.may_be_confined
            && on_bus.is_none_or(|count| count - driverless.len() > present);
        if !(criteria.simulated || criteria.discovered && !is_hidden) {
            return;
        }
        let lacking = criteria.slurm_count.filter(|count| *count > present);
        let is_intended = criteria.slurm_count.is_some() && lacking.is_none();

        let mut lost: Vec<(Severity, String)> = Vec::new();
        for gpu in &criteria.baseline.vanished {
            let name = Subject::Gpu(gpu.index).name(|_| gpu.pci);
            lost.push((Severity::Damage, format!("is missing {name}, which is in its baseline")));
        }
        if lost.is_empty() && !criteria.simulated {
            // A driver that does not load at all may be missing on every node.
            let severity = if present > 0 { Severity::Damage } else { Severity::Fail };
            lost.extend(driverless.iter().map(|pci| {
                (severity, format!("is missing the GPU at {pci}, which has no driver"))
            }));
        }
        if let (true, Some(count)) = (lost.is_empty() && !criteria.simulated, lacking) {
            let is_whole = |gpu: usize| partitions(topology, GpuIndex(gpu)).count() == 1;
            // With twice as many in Slurm's count, the GPUs may only have lost their partitions.
            let is_off_bus = on_bus.is_some_and(|found| found < count && count < 2 * found)
                && (0..present).all(is_whole)
                && present > 0;
            let severity = if is_off_bus { Severity::Damage } else { Severity::Fail };
            lost.push((
                severity,
                format!("is missing GPUs: it has {present}, and Slurm hands out {count}"),
            ));
        }
        for (severity, what) in lost {
            if is_intended && (!criteria.whole_node || criteria.baseline.vanished.is_empty()) {
                self.result.notes.push(format!("the node {what}"));
            } else if before.is_starting() && present == 0 {
                self.too_early(Subject::Node, &what);
            } else {
                self.find_fault(Subject::Node, &Fault::new(Kind::Missing, "", severity, what));
            }
        }
    }

    /// A baseline or the fabric's state shows that it is not just our way of starting the runtime.
    pub(super) fn start_failure(&mut self) {
        let Some(cause) = &self.evidence.start_failure else { return };
        let before = &self.evidence.before;
        if before.is_starting() {
            self.result.notes.push("the node has only just booted".to_owned());
        } else if before.gpus.values().any(|reading| reading.awaits_fabric) {
            let what =
                format!("cannot use its GPUs: {cause}; the fabric manager has not registered them");
            self.find(Kind::Unusable, Subject::Node, true, &what).code = "fabric".to_owned();
        } else if !self.criteria.baseline.packages.is_empty() {
            self.find(
                Kind::Unusable,
                Subject::Node,
                true,
                &format!("can no longer use its GPUs: {cause}"),
            );
        }
    }
}
