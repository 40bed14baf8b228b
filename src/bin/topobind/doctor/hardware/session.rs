//! A worker that has opened some GPUs for the sweep, and is replaced when it breaks.

use topobind_gpu::check::run::worker::Worker;
use topobind_gpu::sweep::{Device, Error, Measurement, Options, Outcome, Transfer, Unusable};
use topobind_node::topology::GpuIndex;

use super::{Node, end};

/// Why a round gave no measurements.
pub(super) enum Trouble {
    /// Another process has a GPU, its memory or the CPUs.
    Busy(String),
    Failed(String),
}

pub(super) struct Session<'a> {
    pub node: &'a Node<'a>,
    pub gpus: Vec<GpuIndex>,
    /// Whether the runtime is shown only these GPUs. It finds them by their addresses either way.
    narrowed: bool,
    block_size: Option<u32>,
    worker: Option<Worker>,
    /// What the sweep has said of its way of working on these GPUs.
    pub notes: Vec<String>,
}

impl<'a> Session<'a> {
    pub(super) fn new(node: &'a Node<'a>, gpus: &[GpuIndex], narrowed: bool) -> Self {
        let (gpus, notes) = (gpus.to_vec(), Vec::new());
        Self { node, gpus, narrowed, block_size: None, worker: None, notes }
    }

    /// Has later kernels run in blocks of so many threads.
    pub(super) fn set_block_size(&mut self, threads: u32) {
        self.block_size = Some(threads);
        self.close();
    }

    /// The next round starts a new worker.
    pub(super) fn close(&mut self) {
        self.worker.take().and_then(Worker::finish);
    }

    fn open(&self) -> Result<Worker, Trouble> {
        let Node { settings, topology, visible, .. } = self.node;
        let variables = visible.only(self.narrowed.then_some(&self.gpus[..]));
        let mut worker = settings.start(&variables).map_err(Trouble::Failed)?;
        let cannot = |cause: &dyn std::fmt::Display| format!("it cannot be opened: {cause}");
        match worker.open_sweep(topology, &self.gpus, self.block_size).as_deref() {
            Ok([]) => Ok(worker),
            Ok([(_, why), ..]) => {
                worker.finish();
                Err(match why {
                    Unusable::Busy(_) => Trouble::Busy(why.to_string()),
                    _ => Trouble::Failed(cannot(why)),
                })
            }
            Err(stop) => Err(Trouble::Failed(cannot(&settings.give_up(worker, stop.clone())))),
        }
    }

    /// Runs transfers together, and gives a measurement for each.
    pub(super) fn run(
        &mut self,
        round: &[Transfer],
        options: Options,
    ) -> Result<Vec<Measurement>, Trouble> {
        let mut worker = self.worker.take().map_or_else(|| self.open(), Ok)?;
        let result = match worker.measure(round, options) {
            Ok(result) => result,
            Err(stop) => {
                let round: Vec<String> = round.iter().map(Transfer::to_string).collect();
                let cause = self.node.settings.give_up(worker, stop);
                return Err(Trouble::Failed(format!("{}: {cause}", round.join(" "))));
            }
        };
        (self.worker, self.notes) = (Some(worker), result.notes);
        let measurements = result.measurements.map_err(Trouble::Busy)?;
        // After an uncorrectable error, as after a hang, a runtime does no more work.
        let is_fatal = |it: &Measurement| matches!(it.outcome, Outcome::Failed(Error::Hardware(_)));
        if result.stuck || measurements.iter().any(is_fatal) {
            let at_fault = measurements
                .iter()
                .find(|it| is_fatal(it) || matches!(it.outcome, Outcome::Hung(_)));
            let Measurement { transfer, outcome } = at_fault.unwrap_or(&measurements[0]);
            let left = self.worker.take().map(end).unwrap_or_default();
            let cause = format!("{transfer}: {outcome}{left}");
            return Err(match outcome {
                // The host's threads got no time, which says nothing of a GPU.
                Outcome::Hung(Device::Numa(_)) => Trouble::Busy(cause),
                _ => Trouble::Failed(cause),
            });
        }
        Ok(measurements)
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.close();
    }
}
