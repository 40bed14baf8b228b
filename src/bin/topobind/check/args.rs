//! The options of `topobind check`, and what they must agree with.

use std::path::{Path, PathBuf};
use std::time::Duration;

use topobind_gpu::sweep::links::Links;
use topobind_gpu::sweep::{BackendKind, Fault, Setup};
use topobind_node::drain::Limit;
use topobind_node::idset::IdSet;
use topobind_node::topology::{GpuIndex, Link, LinkKind, Topology};
use topobind_node::verdict::{DEFAULT_FLOOR, Policy};

use crate::failure::Failure;
use crate::node::NodeArgs;
use crate::{input, output, site};

const FAULT_FILE_LIMIT: usize = 64 << 10;

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 pass or warn, 1 fail, 2 bad usage or input, 3 untested.")]
pub struct Args {
    #[command(flatten)]
    pub node: NodeArgs,
    /// Take the check's settings from the plugin's line in plugstack.conf, unless they are given here
    #[arg(long)]
    pub site: bool,
    /// Test only these GPUs, by node-wide index [default: all that this process can use]
    #[arg(long, value_name = "LIST")]
    gpus: Option<IdSet>,
    /// End after this many seconds; what is left is untested and goes first next time [default: 12]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub deadline: Option<Duration>,
    /// Fail a link below this share of its expected rate; with `off`, slowness only warns [default: 50]
    #[arg(long, value_name = "PERCENT", value_parser = floor)]
    floor: Option<Floor>,
    /// What sound nodes do, from `compare --save-baseline`. The node's own baseline goes first
    #[arg(long, value_name = "FILE")]
    pub baseline: Option<PathBuf>,
    /// Findings that are to fail, by kind or by a code such as xid:63, with commas
    #[arg(long, value_name = "LIST")]
    fail: Vec<String>,
    /// Findings that are only to warn
    #[arg(long, value_name = "LIST")]
    warn: Vec<String>,
    /// Findings that are not to count
    #[arg(long, value_name = "LIST")]
    ignore: Vec<String>,
    #[arg(skip)]
    site_policy: Policy,
    /// Accept the errors that stand, on all of the node or on --gpus, and move no data
    #[arg(long, conflicts_with_all = ["drain", "save_baseline", "gres", "as_prolog"])]
    pub clear: bool,
    /// The directory of the node's record and baseline [default: /var/lib/topobind]
    #[arg(long, value_name = "DIR")]
    pub state: Option<PathBuf>,
    /// If the node passes, record its rates as those to expect from now on
    #[arg(long, conflicts_with = "drain")]
    pub save_baseline: bool,
    /// Replace the baseline although the node is slower, or has unequal links by design
    #[arg(long, requires = "save_baseline")]
    pub force: bool,
    /// Test the GPUs that no job holds, drain the node if they fail, and resume it if topobind
    /// drained it and all of it passes. With =off, the node is never drained
    #[arg(long, value_name = "on|off", num_args = 0..=1, require_equals = true, default_missing_value = "on")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    pub drain: Option<bool>,
    /// For a script in Slurm's Prolog=: drain as the plugin's prolog does, and exit 1 only if the job
    /// must not run here
    #[arg(long, conflicts_with_all = ["save_baseline", "gres"])]
    pub as_prolog: bool,
    /// Drain no more nodes while topobind has drained so many, but for damage [default: 10%]
    #[arg(long, value_name = "N|P%")]
    pub max_drained: Option<Limit>,
    /// Whether the site has said drain=off.
    #[arg(skip)]
    site_forbids_drain: bool,
    /// Leave it to an administrator to resume the node
    #[arg(long, requires = "drain")]
    pub no_resume: bool,
    /// Slurm's name for this node [default: $SLURMD_NODENAME, or the host's name]
    #[arg(long = "node", value_name = "NAME")]
    pub name: Option<String>,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
    /// Also list every transfer
    #[arg(long, short, conflicts_with = "json")]
    pub verbose: bool,
    /// Write the transfers behind the findings as a config for `topobind sweep`
    #[arg(long, value_name = "FILE")]
    pub replay: Option<PathBuf>,
    /// Write the result for the text file collector of Prometheus's node exporter
    #[arg(long, value_name = "FILE")]
    pub prometheus: Option<PathBuf>,
    /// What runs the transfers: auto, host, hip, cuda or sim [default: auto]
    #[arg(long, value_name = "NAME")]
    backend: Option<BackendKind>,
    /// With sim: slow:A-B:FACTOR, slow:A:FACTOR, corrupt:A-B, hang:A, missing:A, busy:A,
    /// slow:iN:FACTOR, corrupt:iN, noise:FRACTION, jitter:FRACTION or pause:FRACTION
    #[arg(long = "fault", value_name = "FAULT")]
    faults: Vec<Fault>,
    /// With sim: a file with one fault a line
    #[arg(long = "faults", value_name = "FILE")]
    fault_file: Option<PathBuf>,
    /// With sim: fixes the noise
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,

    /// From preflight: --site, where the plugin has a line
    #[arg(long, hide = true)]
    pub site_if_any: bool,
    /// From the prolog: the job
    #[arg(long, hide = true)]
    pub job: Option<u32>,
    /// From the prolog: the GRES indices of the job's GPUs
    #[arg(long, hide = true, conflicts_with_all = ["gpus", "drain"])]
    pub gres: Option<IdSet>,
    /// From the prolog: the job may have other nodes
    #[arg(long, hide = true, requires = "gres")]
    pub multi_node: bool,
    /// From the epilog: move no data
    #[arg(long, hide = true, requires = "gres", conflicts_with = "save_baseline")]
    pub epilog: bool,
    /// The size of each transfer, for stand-in runtimes. A baseline holds for one size only
    #[arg(long, hide = true, value_parser = clap::value_parser!(u16).range(1..))]
    pub kibibytes: Option<u16>,
    /// Be the child of a check
    #[arg(long, hide = true)]
    pub worker: bool,
}

fn number(text: &str, unit: char, most: f64) -> Result<f64, String> {
    let number = text.trim().trim_end_matches(unit).parse().ok();
    let number = number.filter(|number| *number > 0.0 && *number <= most);
    number.ok_or_else(|| format!("expected a number above 0, at most {most}"))
}

pub fn percent(text: &str) -> Result<f64, String> {
    number(text, '%', 100.0)
}

#[derive(Clone, Copy)]
struct Floor(Option<f64>);

fn floor(text: &str) -> Result<Floor, String> {
    if text.eq_ignore_ascii_case("off") {
        Ok(Floor(None))
    } else {
        percent(text).map(Some).map(Floor)
    }
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    number(text, 's', 3600.0).map(Duration::from_secs_f64)
}

/// The size of each transfer.
pub fn bytes(kibibytes: Option<u16>) -> u64 {
    kibibytes.map_or(Links::default().bytes, |size| u64::from(size) << 10)
}

fn read_faults(path: &Path) -> Result<Vec<Fault>, Failure> {
    let text = input::text(path, FAULT_FILE_LIMIT)?;
    let lines = text.lines().map(|line| line.split('#').next().unwrap_or_default().trim());
    let parse = |(line, number): (&str, usize)| {
        line.parse::<Fault>().map_err(|error| {
            Failure::usage(format!("{}, line {number}: {}", input::name(path), error.message()))
        })
    };
    lines.zip(1..).filter(|(line, _)| !line.is_empty()).map(parse).collect()
}

impl Args {
    /// For `--site`: fills in what the user left out.
    pub fn follow_site(&mut self, node: &str) -> Result<(), Failure> {
        let (config, problems) = site::config()?;
        self.site_forbids_drain = !config.drain || config.has_bad_word;
        match problems.first() {
            Some(problem) if self.drain.is_some() && config.has_bad_word => {
                return Err(Failure::usage(problem));
            }
            _ => problems.iter().for_each(|problem| log::warn!("{problem}")),
        }
        self.backend = self.backend.or(config.backend.as_deref().map(str::parse).transpose()?);
        if self.backend == Some(BackendKind::Sim) {
            self.fault_file = self.fault_file.take().or(config.fault_file(node));
        }
        config.check_sources().map_err(Failure::usage)?;
        self.node.default_to(config.topology);
        self.state.get_or_insert(config.state);
        self.floor = self.floor.or((!self.force).then_some(Floor(config.floor)));
        self.baseline = self.baseline.take().or(config.baseline);
        self.max_drained.get_or_insert(config.max_drained);
        self.site_policy = config.policy;
        self.deadline = self.deadline.or(config.deadline);
        self.prometheus = self.prometheus.take().or(config.prometheus);
        Ok(())
    }

    /// In percent. `--force` is for links that are slow by design, however slow.
    pub fn floor(&self) -> Option<f64> {
        self.floor.map_or((!self.force).then_some(DEFAULT_FLOOR), |Floor(percent)| percent)
    }

    pub fn may_drain(&self) -> bool {
        self.drain != Some(false) && !self.site_forbids_drain
    }

    pub fn policy(&self) -> Result<Policy, Failure> {
        let (mut policy, mut typed) = (self.site_policy.clone(), Policy::default());
        for ((key, verdict), lists) in
            Policy::KEYS.into_iter().zip([&self.fail, &self.warn, &self.ignore])
        {
            let add = |list: &String| {
                typed.add_once(verdict, list).and_then(|()| policy.add(verdict, list))
            };
            lists
                .iter()
                .try_for_each(add)
                .map_err(|fault| Failure::usage(format!("--{key}: {fault}")))?;
        }
        Ok(policy)
    }

    pub fn setup(&self) -> Result<Setup, Failure> {
        let kind = self.backend.unwrap_or_default();
        if kind != BackendKind::Sim && (!self.faults.is_empty() || self.fault_file.is_some()) {
            return Err(Failure::usage("faults need --backend sim"));
        }
        let from_file = self.fault_file.as_deref().map(read_faults).transpose()?;
        let faults = [self.faults.clone(), from_file.unwrap_or_default()].concat();
        Ok(Setup { kind, faults, seed: self.seed, ..Setup::default() })
    }

    /// Refuses an output that would take the place of an input, or of a device such as `/dev/null`.
    pub fn spare_other_files(&self) -> Result<(), Failure> {
        let inputs = self.node.sources().iter().chain(&self.fault_file);
        let inputs: Vec<PathBuf> = inputs.filter_map(|path| path.canonicalize().ok()).collect();
        let is_input =
            |path: &&PathBuf| path.canonicalize().is_ok_and(|path| inputs.contains(&path));
        let is_special =
            |path: &&PathBuf| path.symlink_metadata().is_ok_and(|meta| !meta.is_file());
        if let Some(path) = self.replay.iter().chain(&self.prometheus).find(is_input) {
            Err(Failure::usage(format!("{} is an input, and would be overwritten", path.display())))
        } else if let Some(path) = self.prometheus.iter().find(is_special) {
            Err(Failure::usage(format!(
                "--prometheus would replace {}, which is not a plain file",
                path.display()
            )))
        } else {
            let spare =
                |path: &PathBuf| output::spare_unless_ours("--replay", path, &output::REPLAY_MARKS);
            self.replay.iter().try_for_each(spare)
        }
    }

    pub fn gpus(&self) -> Option<Vec<GpuIndex>> {
        Some(self.gpus.as_ref()?.iter().map(|index| GpuIndex(index as usize)).collect())
    }

    /// Refuses a GPU that the node lacks: a drill with such a fault would pass unnoticed.
    pub fn agree_with(&self, setup: &Setup, topology: &Topology) -> Result<(), Failure> {
        let count = topology.gpus().len();
        let listed = self.gpus().into_iter().flatten().map(|gpu| ("--gpus".to_owned(), gpu));
        let faulty = setup.faults.iter().flat_map(|fault| {
            fault.gpus().into_iter().map(move |gpu| (format!("the fault {fault}"), gpu))
        });
        match listed.chain(faulty).find(|(_, gpu)| count > 0 && gpu.0 >= count) {
            Some((what, gpu)) => Err(Failure::usage(format!(
                "{what} names GPU {gpu}, and the node has {count} GPUs"
            ))),
            None if self.gpus.as_ref().is_some_and(IdSet::is_empty) => {
                Err(Failure::usage("--gpus names no GPU"))
            }
            None => {
                setup.faults.iter().for_each(|fault| warn_if_routed(*fault, topology));
                Ok(())
            }
        }
    }
}

/// A drill with a fault on no wire would pass unnoticed too.
fn warn_if_routed(fault: Fault, topology: &Topology) {
    if let [a, b] = fault.gpus()[..]
        && a.max(b).0 < topology.gpus().len()
        && let Link { kind: LinkKind::Xgmi | LinkKind::Nvlink, direct: false, .. } =
            topology.link(a, b)
    {
        log::warn!("the fault {fault} has no effect: no link joins GPUs {a} and {b} directly");
    }
}
