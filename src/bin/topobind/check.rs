//! `topobind check`.

mod args;
mod text;

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

pub use args::{Args, bytes, percent, seconds};
use topobind_gpu::check::publish;
use topobind_gpu::check::records::results::Results;
use topobind_gpu::check::report::Report;
use topobind_gpu::check::run::scope::{Allocation, Trigger};
use topobind_gpu::check::run::worker::{self, Launcher};
use topobind_gpu::check::run::{BaselineUse, Check, CheckRun, Monitor};
use topobind_gpu::check::settings::doubtful_settings;
use topobind_gpu::sweep::BackendKind;
use topobind_node::deadlines::DEFAULT_DEADLINE;
use topobind_node::drain;
use topobind_node::slurm::conf::SlurmConf;
use topobind_node::slurm::controller::{self, Controller};
use topobind_node::state;
use topobind_node::sys::store::{self, Store};
use topobind_node::topology::Topology;
use topobind_node::verdict::{Verdict, Warnings};

use crate::failure::{Exit, Failure};
use crate::{output, site};

pub fn run(mut args: Args) -> Result<Exit, Failure> {
    if args.worker {
        worker::serve(|| args.node.load().map_err(|failure| failure.message))?;
        return Ok(Exit::Done);
    }
    let (began, node) = (state::now(), site::node_name(args.name.as_deref())?);
    if args.site {
        args.follow_site(&node)?;
    }
    args.spare_other_files()?;
    let store = Store::new(args.state.as_deref().unwrap_or(Path::new(store::DEFAULT_DIR)));
    let check = settings(&args, node, &store)?;
    let (mut monitor, discovered) = (Monitor::new(&check), args.node.sources().is_empty());
    let topology = if discovered { monitor.discover() } else { Ok(named(&args, &check)?) };
    if let Ok(topology) = &topology {
        args.agree_with(&check.setup, topology)?;
    }
    let check_run =
        topology.as_ref().map(|topology| CheckRun::run(monitor, &check, topology, discovered));
    let mut report =
        check_run.as_ref().map_or_else(|cause| check.untested((*cause).clone()), CheckRun::report);
    let (check_run, verdict) = (check_run.ok(), report.summary.verdict);
    report.warnings = output::take_warnings();

    // The verdict goes out first, so that nothing which follows can keep it from the prolog.
    let printed = match args.json {
        true => output::line(report.to_json()?),
        false => output::stream(|out| text::show(&report, args.verbose, out)),
    };
    let mut is_delivered = printed.is_ok() && !(args.leave_errors && verdict == Verdict::Fail);
    if let Trigger::Periodic(controller) = &check.trigger {
        let may_resume = !args.no_resume && check_run.as_ref().is_some_and(CheckRun::whole_node);
        is_delivered &= tell_slurm(controller, &store, &report, may_resume.then_some(began));
    } else if check.writable {
        drain::hold(&store, &check.node, &report.summary, Instant::now() + controller::PATIENCE);
    }
    publish::syslog(&report, check.job);
    record(&args, &check, &report, check_run.as_ref());
    check_run.iter().filter(|_| is_delivered).for_each(CheckRun::settle);

    if let Err(failure) = printed {
        let exit = if verdict == Verdict::Fail { Exit::Bad } else { failure.exit };
        return Err(Failure { exit, ..failure });
    }
    let late = output::take_warnings();
    if args.json && args.gres.is_some() && !late.is_empty() {
        // The verdict is out, and stands.
        output::json(&Warnings::of(late)).ok();
    }
    match (verdict, check_run.filter(|_| args.save_baseline)) {
        (Verdict::Pass, Some(healthy)) => save_baseline(&healthy, &check),
        (Verdict::Warn, Some(accepted)) if args.force => save_baseline(&accepted, &check),
        (verdict, _) if args.save_baseline => Err(no_baseline(verdict, args.force)),
        (Verdict::Pass | Verdict::Warn, _) => Ok(Exit::Done),
        (Verdict::Fail, _) => Ok(Exit::Bad),
        (Verdict::Untested, _) => Ok(Exit::Untested),
    }
}

/// The node of `--topology`. Its GPUs are put in this node's order, as the plugin puts them, unless a
/// user is only trying out the simulator.
fn named(args: &Args, check: &Check) -> Result<Topology, Failure> {
    if check.simulated() && matches!(check.trigger, Trigger::Command) {
        return args.node.load();
    }
    let (node, _) = args.node.load_running()?;
    node.notes().iter().for_each(|note| log::warn!("{note}"));
    Ok(node)
}

fn settings(args: &Args, node: String, store: &Store) -> Result<Check, Failure> {
    let (start, setup) = (Instant::now(), args.setup()?);
    let simulated = setup.kind == BackendKind::Sim;
    if !args.epilog {
        for (doubt, cure) in doubtful_settings(args.floor, args.deadline) {
            log::warn!("{doubt}; {cure}");
        }
    }
    // Trying out the simulator leaves nothing behind in the node's own directory.
    let keeps_state = !simulated || args.state.is_some() || args.drain || args.save_baseline;
    let directory = keeps_state
        .then(|| store.check_owner().and_then(|()| state::directory(store, simulated)))
        .transpose();
    let directory =
        directory.inspect_err(|error| log::warn!("no state is used, as {error}")).ok().flatten();
    let writable = directory.as_ref().is_some_and(Store::writable);
    if (args.drain || args.save_baseline) && !writable {
        let option = if args.drain { "--drain" } else { "--save-baseline" };
        return Err(Failure::usage(format!(
            "{option} is for a user who can write {}",
            store.dir().display()
        )));
    }
    let sysroot = args.node.sysroot();
    Ok(Check {
        trigger: trigger(args, &node)?,
        node,
        job: args.job.or_else(|| std::env::var("SLURM_JOB_ID").ok()?.parse().ok()),
        gpus: args.gpus(),
        bytes: bytes(args.kibibytes),
        // A simulated GPU's address may be that of some real device.
        sysroot: (!simulated || sysroot != Path::new("/")).then(|| sysroot.to_owned()),
        setup,
        store: directory,
        writable,
        baseline: match (args.save_baseline, args.force) {
            (false, _) => BaselineUse::Compare,
            (true, false) => BaselineUse::Extend,
            (true, true) => BaselineUse::Replace,
        },
        floor: args.floor.map(|percent| percent / 100.0),
        start,
        deadline: args.deadline.unwrap_or(DEFAULT_DEADLINE),
        launcher: launcher(sysroot)?,
    })
}

/// How this command starts itself as a worker.
pub fn launcher(sysroot: &Path) -> Result<Launcher, Failure> {
    let mut args = ["check", "--worker", "--sysroot"].map(Into::into).to_vec();
    args.push(sysroot.into());
    Ok(Launcher { program: std::env::current_exe().map_err(Failure::untested)?, args })
}

fn trigger(args: &Args, node: &str) -> Result<Trigger, Failure> {
    if args.drain {
        let controller = Controller::on_path(node, SlurmConf::find().as_deref());
        return Ok(Trigger::Periodic(controller.map_err(Failure::untested)?));
    }
    let Some(gres) = args.gres.clone() else { return Ok(Trigger::Command) };
    let held = Allocation { job: args.job, gres, multi_node: args.multi_node };
    Ok(if args.epilog { Trigger::Epilog(held) } else { Trigger::Prolog(held) })
}

/// Drains or resumes the node, and tells whether Slurm answered. A check that may resume it gives
/// the time at which it began.
fn tell_slurm(
    controller: &Controller,
    store: &Store,
    report: &Report,
    began: Option<Duration>,
) -> bool {
    let (summary, until) = (&report.summary, Instant::now() + controller::PATIENCE);
    let (what, change) = match (summary.verdict, began) {
        (Verdict::Fail, _) => ("drain", drain::drain(controller, store, summary, until).map(Some)),
        (Verdict::Pass, Some(began)) => {
            ("resume", drain::resume(controller, store, summary, began, until))
        }
        _ => return true,
    };
    match &change {
        Ok(change) => change.iter().for_each(|change| log::info!("{change}")),
        Err(error) => log::warn!("cannot {what} the node: {error}"),
    }
    change.is_ok()
}

/// Stores the results and writes the files asked for. One that cannot be written must not hide the
/// verdict behind another exit status.
fn record(args: &Args, check: &Check, report: &Report, check_run: Option<&CheckRun<'_>>) {
    // An epilog that finds nothing has tested nothing, so the last test's results stand.
    if args.epilog && report.summary.verdict == Verdict::Pass {
        return;
    }
    let warn = |path: &Path, written: io::Result<()>| {
        written.unwrap_or_else(|error| log::warn!("cannot write {}: {error}", path.display()));
    };
    check_run.into_iter().for_each(CheckRun::remember);
    let outcomes = check_run.map(CheckRun::outcomes).unwrap_or_default();
    // Under the records' lock, so that of checks at once the last to write has all results.
    check.revise(None, |results: &mut Results| {
        results.record(report, &outcomes);
        if let Some(path) = &args.prometheus {
            let spared = output::spare_unless_ours("prometheus", path, "# HELP topobind_");
            let write =
                |()| store::replace_file(path, publish::prometheus(report, results).as_bytes());
            warn(path, spared.map_err(|failure| io::Error::other(failure.message)).and_then(write));
        }
    });
    if let Some(path) = &args.replay {
        warn(path, std::fs::write(path, report.replay()));
    }
}

fn save_baseline(check_run: &CheckRun<'_>, check: &Check) -> Result<Exit, Failure> {
    let saved = check_run.save_baseline();
    saved.map_err(|error| Failure::untested(format!("the baseline is not saved: {error}")))?;
    log::info!("the {}baseline is saved", if check.simulated() { "simulated " } else { "" });
    Ok(Exit::Done)
}

fn no_baseline(verdict: Verdict, forced: bool) -> Failure {
    let exit = if verdict == Verdict::Untested { Exit::Untested } else { Exit::Bad };
    let hint = if exit == Exit::Bad && !forced {
        "; if it is meant to be as it is, add --force"
    } else {
        ""
    };
    Failure {
        exit,
        message: format!("the baseline is not saved, since the node did not pass{hint}"),
    }
}
