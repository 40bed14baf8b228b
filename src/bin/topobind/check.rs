//! `topobind check`.

mod args;
mod text;

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

pub use args::{Args, bytes, percent, seconds};
use topobind_gpu::check::publish;
use topobind_gpu::check::records::results::Results;
use topobind_gpu::check::report::Report;
use topobind_gpu::check::run::scope::{Allocation, Trigger};
use topobind_gpu::check::run::worker::{self, Launcher};
use topobind_gpu::check::run::{BaselineUse, Check, CheckRun, Described, Monitor};
use topobind_gpu::check::settings::doubtful_settings;
use topobind_gpu::sweep::BackendKind;
use topobind_node::deadlines::DEFAULT_DEADLINE;
use topobind_node::drain::{self, Change, Fate};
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
    if args.site || args.site_if_any && site::config().is_ok() {
        args.follow_site(&node)?;
    }
    args.spare_other_files()?;
    let store = Store::new(args.state.as_deref().unwrap_or(Path::new(store::DEFAULT_DIR)));
    let mut check = settings(&args, node, &store)?;
    let fate = drain::fate(&store, &check.node, || site::node_status(&check.node).ok());
    if let Some(Fate::Resumed(accepted)) = &fate {
        check.accepted.clone_from(accepted);
    }
    let mut monitor = Monitor::new(&check);
    let (topology, described) = match args.node.sources().is_empty().then(|| monitor.discover()) {
        None => (named(&args, &check)?, Described::ByFiles),
        Some(Ok(topology)) => (topology, Described::ByDriver),
        Some(Err(cause)) => (Topology::default(), Described::Not(cause)),
    };
    args.agree_with(&check.setup, &topology)?;
    let gpus = (!matches!(described, Described::Not(_))).then(|| topology.gpus().len());
    let check_run = CheckRun::run(monitor, &check, &topology, described);
    if matches!(fate, Some(Fate::Resumed(_))) && check.writable {
        drain::forget(&store, &check.node, began);
    }
    let report = Report { warnings: output::take_warnings(), ..check_run.report() };
    let verdict = report.summary.verdict;

    // The verdict goes out first, so that nothing which follows can keep it from the prolog.
    let printed = match args.json {
        true => output::line(report.to_json()?),
        false => output::stream(|out| text::show(&report, args.verbose, out)),
    };
    let may_resume = !args.no_resume && check_run.is_fit_to_resume();
    let change = tell_slurm(&args, &check, &store, &report, may_resume.then_some(began));
    publish::syslog(&report, check.job);
    let node = publish::Circumstances {
        is_drained: fate == Some(Fate::Stands) && change != Some(Change::Resumed),
        is_periodic: matches!(check.trigger, Trigger::Periodic(_)),
        gpus,
    };
    record(&args, &check, &report, &check_run, node);
    if args.as_prolog {
        let is_refused = verdict == Verdict::Fail && !matches!(change, Some(Change::Spared(_)));
        return Ok(if is_refused { Exit::Bad } else { Exit::Done });
    }

    if let Err(failure) = printed {
        let exit = if verdict == Verdict::Fail { Exit::Bad } else { failure.exit };
        return Err(Failure { exit, ..failure });
    }
    let late = output::take_warnings();
    if args.json && args.gres.is_some() && !late.is_empty() {
        // The verdict is out, and stands.
        output::json(&Warnings::of(late)).ok();
    }
    match verdict {
        Verdict::Pass if args.save_baseline => save_baseline(&check_run, &check),
        Verdict::Warn if args.force => save_baseline(&check_run, &check),
        _ if args.save_baseline => Err(no_baseline(verdict, args.force)),
        Verdict::Pass | Verdict::Warn => Ok(Exit::Done),
        Verdict::Fail => Ok(Exit::Bad),
        Verdict::Untested => Ok(Exit::Untested),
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
        for (doubt, cure) in doubtful_settings(args.floor(), args.deadline) {
            log::warn!("{doubt}; {cure}");
        }
    }
    // Trying out the simulator leaves nothing behind in the node's own directory.
    let keeps_state =
        !simulated || args.state.is_some() || args.drain.is_some() || args.save_baseline;
    let directory = keeps_state
        .then(|| store.check_owner().and_then(|()| state::directory(store, simulated)))
        .transpose();
    let directory =
        directory.inspect_err(|error| log::warn!("no state is used, as {error}")).ok().flatten();
    let writable = directory.as_ref().is_some_and(Store::writable);
    let (is_root, shown) = (rustix::process::geteuid().is_root(), store.dir().display());
    let needs = [
        ("--drain", args.drain.is_some() && !is_root),
        ("--save-baseline", args.save_baseline),
        ("--clear", args.clear),
    ];
    if let Some((option, _)) = needs.iter().find(|(_, needs)| *needs && !writable) {
        return Err(Failure::usage(format!("{option} is for a user who can write {shown}")));
    } else if directory.is_some() && !writable && (is_root || args.gres.is_some()) {
        log::warn!(
            "cannot write {shown}, so wrong data and accepted errors are forgotten; name another with state="
        );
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
        floor: args.floor().map(|percent| percent / 100.0),
        fleet_baseline: args.baseline.clone(),
        policy: args.policy()?,
        accepted: BTreeSet::new(),
        clear: args.clear,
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
    if args.drain.is_some() && !args.as_prolog {
        let controller = Controller::on_path(node, SlurmConf::find().as_deref());
        return Ok(Trigger::Periodic(controller.map_err(Failure::untested)?));
    }
    let Some(gres) = args.gres.clone() else { return Ok(Trigger::Command) };
    let held = Allocation { job: args.job, gres, multi_node: args.multi_node };
    Ok(if args.epilog { Trigger::Epilog(held) } else { Trigger::Prolog(held) })
}

/// Drains or resumes the node, where the options ask for it. A check that may resume it gives the
/// time at which it began.
fn tell_slurm(
    args: &Args,
    check: &Check,
    store: &Store,
    report: &Report,
    began: Option<Duration>,
) -> Option<Change> {
    let (summary, until) = (&report.summary, Instant::now() + controller::PATIENCE);
    let (what, change) = match (summary.verdict, &check.trigger, began) {
        _ if args.drain.is_none() && !args.as_prolog => return None,
        (Verdict::Fail, ..) if !args.may_drain() => {
            ("drain", Ok(Some(Change::Spared("draining is off".to_owned()))))
        }
        (Verdict::Fail, ..) => {
            let controller = Controller::on_path(&check.node, SlurmConf::find().as_deref());
            let site = drain::Site { store, limit: args.max_drained.unwrap_or_default() };
            let refused = check.job.filter(|_| args.as_prolog);
            ("drain", site.drain(controller.as_ref(), summary, refused, until).map(Some))
        }
        (_, Trigger::Periodic(controller), Some(began)) => {
            ("resume", drain::resume(controller, store, summary, began, until))
        }
        _ => return None,
    };
    let change =
        change.inspect_err(|error| log::warn!("cannot {what} the node: {error}")).ok().flatten();
    change.inspect(|change| log::info!("{change}"))
}

/// Stores the results and writes the files asked for. One that cannot be written must not hide the
/// verdict behind another exit status.
fn record(
    args: &Args,
    check: &Check,
    report: &Report,
    check_run: &CheckRun<'_>,
    node: publish::Circumstances,
) {
    let warn = |path: &Path, written: io::Result<()>| {
        written.unwrap_or_else(|error| log::warn!("cannot write {}: {error}", path.display()));
    };
    check_run.remember();
    let look = check_run.look();
    // Under the records' lock, so that of checks at once the last to write has all results.
    check.revise(None, |results: &mut Results| {
        let before = results.findings.clone();
        results.record(report, &look);
        // An epilog has no rates, so the last test's stay unless it has something to say.
        if let Some(path) =
            args.prometheus.as_ref().filter(|_| !args.epilog || results.findings != before)
        {
            let spared = output::spare_unless_ours("prometheus", path, &["# HELP topobind_"]);
            let write = |()| {
                store::replace_file(path, publish::prometheus(report, results, node).as_bytes())
            };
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
