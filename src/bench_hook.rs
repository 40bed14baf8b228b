//! The prolog and the epilog: start `topobind check` on the job's GPUs, hold it to its deadline, and drain.
//!
//! This runs inside a Slurm process, whose crash or delay would drain the node. So all else is the
//! command's work, and whatever goes wrong with the command lets the job run.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use topobind_node::deadlines::DEFAULT_DEADLINE;
use topobind_node::deadlines::OVERRUN;
use topobind_node::drain::{self, Change};
use topobind_node::idset::IdSet;
use topobind_node::slurm::controller::{self, Controller, is_node_name};
use topobind_node::syntax::quoted;
use topobind_node::sys::store::Store;
use topobind_node::sys::{child, trust};
use topobind_node::verdict::SYSLOG_VARIABLE;
use topobind_node::verdict::{Summary, Verdict, Warnings, one_line};

use crate::config::{CheckMode, Config};

/// How long after its deadline the command may take to report.
const COMMAND_GRACE: Duration = Duration::from_millis(800);
/// How long after the deadline the controller may answer. The rest is for killing `scontrol`.
const DRAIN_GRACE: Duration = OVERRUN.saturating_sub(child::GRACE);
const LINE_LIMIT: usize = 400;
const MOST_WARNINGS: usize = 8;

/// What slurmd tells the prolog or the epilog. None of it is the user's text.
#[derive(Clone, Debug, Default)]
pub struct Job {
    pub id: u32,
    /// `SLURM_JOB_GPUS`: the GRES indices of its GPUs on this node.
    pub gpus: Option<String>,
    /// `SLURMD_NODENAME`.
    pub node: Option<String>,
    /// `SLURM_CONF`.
    pub slurm_conf: Option<PathBuf>,
    /// Unless `SLURM_JOB_NUM_NODES` is 1.
    pub multi_node: bool,
}

impl Job {
    /// From the prolog's variables. slurmd sets these itself; the job's all begin with `SPANK_`.
    pub fn from_env(id: u32) -> Self {
        Self {
            id,
            gpus: std::env::var("SLURM_JOB_GPUS").ok(),
            node: std::env::var("SLURMD_NODENAME").ok(),
            slurm_conf: std::env::var_os("SLURM_CONF").map(Into::into),
            multi_node: std::env::var_os("SLURM_JOB_NUM_NODES").is_none_or(|nodes| nodes != "1"),
        }
    }
}

/// What a hook tells Slurm. On a refusal Slurm drains the node, and starts no job there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Run,
    Refuse,
}

/// When slurmd starts: says so in its log if Slurm will never call the prolog.
pub fn log_obstacle(config: &Config, slurm_conf: Option<&str>) {
    if !config.checks() {
        return;
    }
    let conf = slurm_conf.map(|path| format!("--slurm-conf={path}"));
    let words: Vec<&str> =
        ["doctor", "--prolog-obstacle"].into_iter().chain(conf.as_deref()).collect();
    // If the command cannot be asked, each prolog will say so.
    let answer = child::ask(&config.program, &words, controller::PATIENCE).unwrap_or_default();
    if !answer.is_empty() {
        log::error!("{}", one_line(&String::from_utf8_lossy(&answer), LINE_LIMIT));
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Hook {
    Prolog,
    Epilog,
}

/// Checks the job's GPUs. Only a failed check under `prolog=drain` refuses the job.
pub fn prolog(config: &Config, job: &Job) -> Admission {
    run(Hook::Prolog, config.prolog, config, job)
}

/// Looks for errors that arose during the job. It refuses only if it could not drain a damaged node.
pub fn epilog(config: &Config, job: &Job) -> Admission {
    run(Hook::Epilog, config.epilog, config, job)
}

fn run(hook: Hook, mode: CheckMode, config: &Config, job: &Job) -> Admission {
    let gpus = job.gpus.as_deref().map(str::trim).unwrap_or_default();
    if mode == CheckMode::Off || gpus.is_empty() || gpus == "NoDevFiles" {
        return Admission::Run;
    }
    let deadline = config.deadline.unwrap_or(DEFAULT_DEADLINE);
    let end = Instant::now() + deadline + DRAIN_GRACE;
    let (when, if_reported) = match hook {
        Hook::Prolog => ("job", "the job runs, as prolog=report"),
        Hook::Epilog => ("after job", "the node stays in service, as epilog=report"),
    };
    let label = format!("{when} {}", job.id);
    let (summary, warnings) = match check(hook, config, job, gpus, deadline) {
        Ok(report) => report,
        Err(cause) => {
            log::warn!("{label}: untested: {}", one_line(&cause, LINE_LIMIT));
            return Admission::Run;
        }
    };
    warnings.iter().for_each(|warning| log::warn!("{label}: {}", one_line(warning, LINE_LIMIT)));
    let line = format!("{label}: {}: {}", summary.verdict, one_line(&summary.reason, LINE_LIMIT));
    match summary.verdict {
        Verdict::Pass => log::info!("{line}"),
        Verdict::Warn | Verdict::Untested => log::warn!("{line}"),
        Verdict::Fail if mode != CheckMode::Drain => log::error!("{line}; {if_reported}"),
        Verdict::Fail if !config.drain => {
            log::error!("{line}; the node stays in service, as drain=off")
        }
        Verdict::Fail => {
            let until = end.min(Instant::now() + controller::PATIENCE);
            let node = job.node.as_deref().unwrap_or_default();
            let store = Store::new(&config.state);
            let controller = Controller::new(node, job.slurm_conf.as_deref(), OsStr::new(""));
            let refused = (hook == Hook::Prolog).then_some(job.id);
            let site = drain::Site { store: &store, limit: config.max_drained };
            match site.drain(controller.as_ref(), &summary, refused, until) {
                Ok(change) => {
                    log::error!("{line}; {change}");
                    if hook == Hook::Prolog && !matches!(change, Change::Spared(_)) {
                        return Admission::Refuse;
                    }
                }
                Err(error) => {
                    log::error!("{line}; Slurm will give its own reason, as {error}");
                    return Admission::Refuse;
                }
            }
        }
    }
    Admission::Run
}

/// Runs the command, for its verdict and warnings. An error says why there is no verdict.
fn check(
    hook: Hook,
    config: &Config,
    job: &Job,
    gpus: &str,
    deadline: Duration,
) -> Result<(Summary, Vec<String>), String> {
    let gres: IdSet = gpus.parse().map_err(|_| format!("SLURM_JOB_GPUS is {}", quoted(gpus)))?;
    let node = job.node.as_deref().unwrap_or_default();
    if !is_node_name(node) {
        return Err(format!("SLURMD_NODENAME is {}", quoted(node)));
    }
    let program = config.program.display();
    trust::check(&config.program).map_err(|error| format!("will not start {program}: {error}"))?;
    config.check_sources()?;
    let mut command = command(config, job, node, &gres, deadline);
    match hook {
        Hook::Prolog => command.args(job.multi_node.then_some("--multi-node")),
        Hook::Epilog => command.arg("--epilog"),
    };
    let outcome = child::run(&mut command, deadline + COMMAND_GRACE)
        .map_err(|error| format!("cannot start {program}: {error}"))?;
    // The report alone counts: a crash can end with any status, but cannot write a verdict.
    let summary =
        serde_json::Deserializer::from_slice(&outcome.stdout).into_iter::<Summary>().next();
    let summary =
        summary.and_then(Result::ok).filter(|summary| summary.version == Summary::VERSION);
    let summary =
        summary.ok_or_else(|| format!("no report from {program}, which {}", outcome.describe()))?;
    Ok((summary, Warnings::texts_in(&outcome.stdout).take(MOST_WARNINGS).collect()))
}

fn command(config: &Config, job: &Job, node: &str, gres: &IdSet, deadline: Duration) -> Command {
    let mut command = child::clean_command(&config.program);
    command.args(["check", "--json"]);
    // The command may need `scontrol`, and cannot know where Slurm is installed.
    let dirs = controller::own_bin_dir().into_iter().chain(std::env::split_paths(child::PATH));
    command.envs(std::env::join_paths(dirs).map(|path| ("PATH", path)));
    let mut option = |name: &str, value: &dyn AsRef<OsStr>| {
        let mut argument = OsString::from(format!("--{name}="));
        argument.push(value);
        command.arg(argument);
    };
    option("job", &job.id.to_string());
    option("gres", &gres.to_string());
    option("node", &node);
    option("state", &config.state);
    option("deadline", &deadline.as_secs_f64().to_string());
    config.topology.iter().for_each(|source| option("topology", source));
    option("floor", &config.floor.map_or("off".to_owned(), |floor| floor.to_string()));
    config.baseline.iter().for_each(|file| option("baseline", file));
    config.policy.words().for_each(|(key, name)| option(key, &name));
    config.backend.iter().for_each(|backend| option("backend", backend));
    config.prometheus.iter().for_each(|file| option("prometheus", file));
    config.fault_file(node).iter().for_each(|file| option("faults", file));
    command.envs(job.slurm_conf.iter().map(|path| ("SLURM_CONF", path)));
    command.envs(std::env::var_os(SYSLOG_VARIABLE).map(|socket| (SYSLOG_VARIABLE, socket)));
    command
}
