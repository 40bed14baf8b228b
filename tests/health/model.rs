//! Random histories of a node, on real Slurm, against a few lines that state the rule.
//!
//! A look that does not drain leaves the model as it is, unless it meets wrong data. So where every
//! verdict equals the model's, adding or removing such a look changes no later one.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::time::Duration;

use proptest::collection::{btree_set, vec};
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};

use crate::cluster::{Cluster, Setup};
use crate::common::Run;
use crate::machines::Nvidia;

/// Faults befall so many of the node's 8 GPUs.
const GPUS: usize = 3;
type Gpus = BTreeSet<usize>;

#[derive(Clone, Debug)]
enum Step {
    MemoryError(usize),
    FatalXid(usize),
    SwitchError,
    ProgramsFault(usize),
    NeedsReset(usize, bool),
    Corrupts(usize, bool),
    PortIsDown(bool),
    Reboot,
    ReloadDriver,
    Clear(Option<usize>),
    Resume,
    /// A check of all GPUs, killed after so many milliseconds.
    Kill(u64),
    Look(How, Gpus),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum How {
    ByHand,
    Prolog,
    Epilog,
    DrainingProlog,
    BetweenJobs,
}

fn steps() -> impl Strategy<Value = Step> {
    let how = prop::sample::select(vec![
        How::ByHand,
        How::Prolog,
        How::Epilog,
        How::DrainingProlog,
        How::BetweenJobs,
    ]);
    let gpu = || 0..GPUS;
    let rarely = || prop::bool::weighted(0.3);
    prop_oneof![
        2 => gpu().prop_map(Step::MemoryError),
        1 => gpu().prop_map(Step::FatalXid),
        1 => Just(Step::SwitchError),
        1 => gpu().prop_map(Step::ProgramsFault),
        2 => (gpu(), rarely()).prop_map(|(gpu, on)| Step::NeedsReset(gpu, on)),
        2 => (gpu(), rarely()).prop_map(|(gpu, on)| Step::Corrupts(gpu, on)),
        2 => rarely().prop_map(Step::PortIsDown),
        1 => Just(Step::Reboot),
        1 => Just(Step::ReloadDriver),
        2 => prop::option::of(gpu()).prop_map(Step::Clear),
        4 => Just(Step::Resume),
        1 => (0..150u64).prop_map(Step::Kill),
        16 => (how, btree_set(gpu(), 1..=GPUS)).prop_map(|(how, gpus)| Step::Look(how, gpus)),
    ]
}

#[derive(Default)]
struct Model {
    /// Each with its GPU or else the whole node, and whether topobind has drained the node for it.
    events: Vec<(Option<usize>, bool)>,
    needs_reset: Gpus,
    corrupts: Gpus,
    port_is_down: bool,
}

impl Model {
    /// Whether a look fails.
    fn look(&mut self, how: How, gpus: &Gpus) -> bool {
        if how != How::Epilog {
            self.events.extend(self.corrupts.intersection(gpus).map(|gpu| (Some(*gpu), false)));
        }
        let mut fails = self.port_is_down || !self.needs_reset.is_disjoint(gpus);
        for (_, drained) in
            self.events.iter_mut().filter(|it| it.0.is_none_or(|gpu| gpus.contains(&gpu)))
        {
            fails = true;
            *drained |= matches!(how, How::DrainingProlog | How::BetweenJobs);
        }
        fails
    }
}

struct History<'a> {
    cluster: &'a Cluster,
    node: Nvidia,
    model: Model,
    /// Each GPU's memory errors since the driver was loaded, and before.
    counts: [(i64, i64); GPUS],
}

impl History<'_> {
    fn command(&self, options: &str) -> std::process::Command {
        let mut command = self.node.command(options);
        command.env("SLURM_CONF", self.cluster.dir().join("slurm.conf"));
        command
    }

    fn set_counts(&mut self, change: impl Fn(usize, (i64, i64)) -> (i64, i64)) {
        for (gpu, counts) in self.counts.iter_mut().enumerate() {
            *counts = change(gpu, *counts);
            self.node.nvml.set(gpu, "ecc_uncorrected", counts.0).set(gpu, "ecc_earlier", counts.1);
        }
    }

    fn take(&mut self, step: &Step) {
        let set =
            |gpus: &mut Gpus, gpu, on| _ = if on { gpus.insert(gpu) } else { gpus.remove(&gpu) };
        match *step {
            Step::MemoryError(gpu) => {
                self.set_counts(|other, (now, earlier)| (now + i64::from(other == gpu), earlier));
                self.node.xid(gpu, "48, An uncorrectable double bit error (DBE) has been detected");
                self.model.events.push((Some(gpu), false));
            }
            Step::FatalXid(gpu) => {
                self.node.xid(gpu, "119, pid=7, name=a, Timeout waiting for RPC from GSP");
                self.model.events.push((Some(gpu), false));
            }
            Step::SwitchError => {
                self.node
                    .log("nvidia-nvswitch0: SXid (PCI:0000:c4:00.0): 22013, Fatal, Link 3 minion");
                self.model.events.push((None, false));
            }
            Step::ProgramsFault(gpu) => _ = self.node.xid(gpu, "31, pid=7, name=a, MMU Fault"),
            Step::NeedsReset(gpu, on) => {
                self.node.nvml.set(gpu, "recovery_action", on.into());
                set(&mut self.model.needs_reset, gpu, on);
            }
            Step::Corrupts(gpu, on) => {
                set(&mut self.model.corrupts, gpu, on);
                self.node
                    .with(&Vec::from_iter(self.model.corrupts.iter().map(|gpu| (*gpu, "ecc"))));
            }
            Step::PortIsDown(on) => {
                self.node.port(1, "state", if on { "2: INIT" } else { "4: ACTIVE" });
                self.model.port_is_down = on;
            }
            Step::Reboot => {
                self.take(&Step::ReloadDriver);
                self.node.reboot();
                self.model.events.clear();
            }
            Step::ReloadDriver => self.set_counts(|_, (now, earlier)| (0, now + earlier)),
            Step::Clear(gpu) => {
                let only = gpu.map(|gpu| format!("--gpus {gpu}")).unwrap_or_default();
                Run::of(&mut self.command(&format!("--clear {only}")), "");
                self.model.events.retain(|event| gpu.is_some() && event.0 != gpu);
            }
            Step::Resume => {
                self.cluster.sh("scontrol update NodeName=n1 State=RESUME");
                self.model.events.retain(|(_, drained)| !drained);
            }
            // Whether it got as far as a bad transfer could not be told.
            Step::Kill(_) if !self.model.corrupts.is_empty() => {}
            Step::Kill(milliseconds) => {
                let mut check = self.command("").stdout(Stdio::null()).spawn().unwrap();
                std::thread::sleep(Duration::from_millis(milliseconds));
                check.kill().and_then(|()| check.wait()).unwrap();
            }
            Step::Look(how, ref gpus) => {
                let list = Vec::from_iter(gpus.iter().map(usize::to_string)).join(",");
                let options = match how {
                    How::ByHand => format!("--gpus {list}"),
                    How::Prolog => format!("--job 9 --gres {list}"),
                    How::Epilog => format!("--job 9 --gres {list} --epilog"),
                    How::DrainingProlog => format!("--as-prolog --gpus {list}"),
                    How::BetweenJobs => format!("--drain --gpus {list}"),
                };
                let run = Run::of(&mut self.command(&options), "");
                let expected = if self.model.look(how, gpus) { "fail" } else { "pass" };
                assert_eq!(run.json()["verdict"], expected, "{step:?}: {run:?}");
                if expected == "fail" {
                    self.node.node.status("--state state").exits(1);
                }
            }
        }
    }
}

#[test]
fn every_look_gives_the_nodes_state() {
    let cluster = Setup::plugstack("").start();
    let default = Config::default();
    let config = Config { cases: default.cases / 16, max_shrink_iters: 30, ..default };
    let outcome = TestRunner::new(config).run(&vec(steps(), 30), |steps| {
        let node = Nvidia::dgx1(&[]);
        node.ports_up().uptime(100_000).check("--gpus 0-2 --save-baseline --force").exits(0);
        let mut history =
            History { cluster: &cluster, node, model: Model::default(), counts: [(0, 0); GPUS] };
        history.take(&Step::Resume);
        steps.iter().for_each(|step| history.take(step));
        Ok(())
    });
    outcome.unwrap();
}
