//! Slurm's release, and its settings that bear on the prolog.

use std::process::{Command, Stdio};
use std::time::Duration;

use topobind::config::{CheckMode, Config};
use topobind_gpu::check::settings::doubtful_settings;
use topobind_node::deadlines::DEFAULT_DEADLINE;
use topobind_node::deadlines::OVERRUN;
use topobind_node::slurm::conf::{PrologLimit, SlurmConf};
use topobind_node::slurm::release::{KNOWN, Release};
use topobind_node::sys::child::{self, Outcome};

use super::{Findings, Topic};

const PATIENCE: Duration = Duration::from_secs(10);

fn run(conf: &SlurmConf, program: &str, argument: &str) -> Option<Outcome> {
    let mut command = Command::new(program);
    command.arg(argument).env("SLURM_CONF", conf.path()).stdin(Stdio::null());
    child::run(&mut command, PATIENCE).ok()
}

/// `listed` says that the plugstack.conf in force has the plugin, so that `srun` can try to load it.
pub(super) fn release(conf: &SlurmConf, listed: bool, findings: &mut Findings) -> Option<Release> {
    // The installed slurmd, and not the running one, is what the next restart starts.
    let version =
        |program| Release::of_version(&String::from_utf8_lossy(&run(conf, program, "-V")?.stdout));
    let Some(release) = ["slurmd", "sinfo", "/usr/sbin/slurmd"].into_iter().find_map(version)
    else {
        findings.warn(Topic::Release, "found neither slurmd nor sinfo", "put Slurm on the PATH");
        return None;
    };
    let help = listed.then(|| run(conf, "srun", "--help")).flatten();
    let loads =
        help.as_ref().map(|help| String::from_utf8_lossy(&help.stdout).contains("--gpu-topo"));
    let unknown = format!(
        "Slurm {release} is not among the known releases, {} to {}",
        KNOWN[0],
        KNOWN[KNOWN.len() - 1]
    );
    match (KNOWN.contains(&release), loads) {
        (true, Some(false)) => {
            let said = help.map(|help| String::from_utf8_lossy(&help.stderr).into_owned()).unwrap_or_default();
            let cause = said.lines().next().unwrap_or("it says nothing");
            findings.error(Topic::Release, format!("srun {release} does not load the plugin: {cause}"), "install topobind anew");
        }
        (true, _) => findings.ok(Topic::Release, format!("Slurm {release} is known")),
        (false, Some(false)) => findings.error(
            Topic::Release,
            format!("{unknown}, and its srun does not load the plugin"),
            "install a topobind that knows it, or take its line out of plugstack.conf before the restart",
        ),
        (false, _) => findings.warn(
            Topic::Release,
            format!("{unknown}, so the plugin lays out no grid across nodes"),
            "install a topobind that knows it; until then, try srun --gpu-bind=verbose,topo on one node",
        ),
    }
    Some(release)
}

/// The clients of an unknown release cannot be asked what the user chose, and read no settings.
pub(super) fn client_settings(release: Option<Release>, config: &Config, findings: &mut Findings) {
    let Some(release) = release.filter(|release| !KNOWN.contains(release)) else { return };
    for (key, is_set) in [("default=", config.default.is_some()), ("rewrite=off", !config.rewrite)]
    {
        if is_set {
            let message = format!("{key} has no effect on Slurm {release}, which is not known");
            findings.warn(Topic::Plugstack, message, "install a topobind that knows it");
        }
    }
}

pub(super) fn prolog(conf: &SlurmConf, config: &Config, findings: &mut Findings) {
    if !config.checks() {
        return findings.ok_if_silent(Topic::Prolog, "the check is off");
    }
    if let Some((obstacle, cure)) = conf.prolog_obstacle() {
        return findings.error(Topic::Prolog, obstacle, cure);
    }
    for (doubt, cure) in doubtful_settings(config.floor, config.deadline) {
        findings.warn(Topic::Prolog, doubt, cure);
    }
    let longest = config.deadline.unwrap_or(DEFAULT_DEADLINE) + OVERRUN;
    if config.epilog != CheckMode::Off
        && let Some(time) = conf.epilog_limit().filter(|time| longest >= *time)
    {
        let message =
            format!("the epilog may take {longest:?}, and after {time:?} Slurm drains the node");
        findings.error(Topic::Prolog, message, "lower deadline=, or raise the epilog's timeout");
    }
    if config.prolog != CheckMode::Off {
        before_jobs(conf, config, longest, findings);
    }
    if config.simulated() {
        findings.warn(
            Topic::Prolog,
            "the check is simulated and tests no GPU",
            "remove backend=sim when the fire drill is over",
        );
    }
    findings.ok_if_silent(
        Topic::Prolog,
        format!("the check takes at most {longest:?}, within Slurm's limits"),
    );
}

fn before_jobs(conf: &SlurmConf, config: &Config, longest: Duration, findings: &mut Findings) {
    if let Some(PrologLimit { time, effect, cure }) = conf.prolog_limit()
        && longest >= time
    {
        let message = format!("the prolog may take {longest:?}, and after {time:?} {effect}");
        findings.error(Topic::Prolog, message, format!("lower deadline=, or {cure}"));
    }
    if !conf.prolog_runs_at_allocation() {
        let message = "without PrologFlags=Alloc, a job that fails the check on one node still starts on \
                       the others, and each of its nodes must ask the controller for its GPUs";
        findings.warn(Topic::Prolog, message, "set PrologFlags=Alloc in slurm.conf");
    }
    if config.prolog == CheckMode::Drain
        && !conf.lists("SchedulerParameters", "nohold_on_prolog_fail")
    {
        let message =
            "a batch job that fails the check is requeued and held until someone releases it";
        findings.warn(
            Topic::Prolog,
            message,
            "add nohold_on_prolog_fail to SchedulerParameters in slurm.conf",
        );
    }
}
