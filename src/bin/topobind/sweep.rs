//! `topobind sweep`.

mod args;
mod preview;
mod report;
mod session;
mod work;

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;
use std::{env, fs};

pub use args::Args;
use args::Preset;
use topobind_gpu::driver::gpu::exit_at_once;
use topobind_gpu::sweep::config::Entry;
use topobind_gpu::sweep::{self, BackendKind, Fault, Opened, Runner, Transfer, Unusable};
use topobind_node::topology::visibility::{Device, Visibility};
use topobind_node::topology::{GpuIndex, Topology};
use work::Work;

use crate::failure::{Exit, Failure};

/// TransferBench's variables that tune a kernel or a runtime which we do not have.
const WITHOUT_EFFECT: [&str; 4] = ["BLOCK_BYTES", "GFX_UNROLL", "USE_SINGLE_STREAM", "USE_HSA_DMA"];

pub fn run(args: Args) -> Result<Exit, Failure> {
    let node = args.node.load()?;
    check_options(&args, &node)?;
    // Few enough digits for any JSON reader, and to type again.
    let clock = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u32;
    let seed = args.seed.unwrap_or_else(|| clock().into());

    let work = match Work::read(&args, &node)? {
        Some(config) => config,
        None => Work::preset(&args, &node, &work::preset_gpus(&args, &node)?)?,
    };
    if !args.list && !args.explain {
        return measure(&args, &node, work, seed);
    }
    let empty = work.transfers().next().is_none();
    if args.list {
        preview::list(&args, &work)
    } else {
        preview::explain(&args, work, &node, seed)
    }?;
    if empty { Err(nothing_to_test(&args)) } else { Ok(Exit::Done) }
}

fn check_options(args: &Args, node: &Topology) -> Result<(), Failure> {
    if !args.faults.is_empty() && args.backend != BackendKind::Sim {
        return Err(Failure::usage("--fault needs --backend sim"));
    }
    work::require_gpus(node, args.faults.iter().flat_map(|fault| fault.gpus()), "--fault")?;
    let identity = |path: &Path| {
        let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
        fs::metadata(path).ok().filter(fs::Metadata::is_file).map(|file| (file.dev(), file.ino()))
    };
    let mut inputs = args.config.iter().chain(args.node.sources());
    let replay = args.replay.as_deref().and_then(identity);
    if let Some(input) = inputs.find(|input| replay.is_some() && identity(input) == replay) {
        let name = crate::input::name(input);
        return Err(Failure::usage(format!(
            "--replay (SWEEP_FILE) would overwrite {name}, which is being read"
        )));
    }
    for name in WITHOUT_EFFECT.into_iter().filter(|name| env::var_os(name).is_some()) {
        log::warn!("TransferBench's {name} has no effect here");
    }
    Ok(())
}

fn nothing_to_test(args: &Args) -> Failure {
    Failure::untested(match args.chosen_preset() {
        None => "nothing to test: the config file has no test",
        Some(Preset::Sweep | Preset::Rsweep) => {
            "nothing to test: these settings leave too few candidates on this node"
        }
        Some(_) => "nothing to test: this preset needs more GPUs than can be used here",
    })
}

fn measure(args: &Args, node: &Topology, mut work: Work, seed: u64) -> Result<Exit, Failure> {
    let gpus = match args.chosen_preset() {
        // All of them, since another partition may have to stand for a package.
        Some(_) if work.transfers().any(|transfer| !transfer.gpus().is_empty()) => {
            work::preset_gpus(args, node)?
        }
        _ => {
            work.transfers().flat_map(Transfer::gpus).collect::<BTreeSet<_>>().into_iter().collect()
        }
    };
    let known: Vec<GpuIndex> =
        gpus.iter().copied().filter(|gpu| gpu.0 < node.gpus().len()).collect();
    let Opened { mut runner, ready, unusable, no_runtime, .. } =
        sweep::open(&args.setup(seed), node, &known, &mut ());
    let wants_runtime = !known.is_empty() || args.backend.vendor().is_some();
    if wants_runtime && let Some(message) = no_runtime {
        let is_fault = unusable.iter().any(|(_, why)| matches!(why, Unusable::Hardware(_)));
        return Err(Failure { exit: if is_fault { Exit::Bad } else { Exit::Untested }, message });
    }
    if known.len() < gpus.len() {
        return Err(Failure::untested("the config file uses GPUs, and this node has none"));
    }

    if work.transfers().any(|transfer| transfer.executor.kind.is_adapter()) {
        let names = runner.adapters().map_err(Failure::untested)?;
        let numbered = names.iter().enumerate().map(|(index, name)| format!("I{index} is {name}"));
        log::info!("{}", Vec::from_iter(numbered).join(", "));
    }

    let lost = judge_unusable(args, node, &ready, &unusable);
    if !unusable.is_empty() {
        if args.config.is_some() {
            return Ok(lost);
        }
        work = Work::preset(args, node, &ready)?;
    }
    let result = run_work(args, &mut runner, work, seed).map(|exit| match (exit, lost) {
        (Exit::Bad, _) | (_, Exit::Done) => exit,
        _ => lost,
    });
    let result =
        result.map_err(
            |failure| if lost == Exit::Bad { Failure { exit: lost, ..failure } } else { failure },
        );
    if runner.is_stuck() {
        let exit = result.unwrap_or_else(|failure| {
            log::error!("{}", failure.message);
            failure.exit
        });
        exit_at_once(exit as u8);
    }
    result
}

/// Names the GPUs that could not be opened, and tells what that means for the exit status.
fn judge_unusable(
    args: &Args,
    node: &Topology,
    ready: &[GpuIndex],
    unusable: &[(GpuIndex, Unusable)],
) -> Exit {
    let named = args.config.is_some() || args.gpus.is_some();
    let seen = Visibility::here(node);
    let granted = seen.granted_here();
    // Unless it is told otherwise CUDA counts the fastest GPU first, which no topology tells.
    let is_numbered_otherwise = ready.iter().any(|gpu| !granted.contains(gpu));
    let may_be_hidden = |gpu: &GpuIndex| {
        is_numbered_otherwise || !granted.contains(gpu) || seen.device(*gpu) == Device::Forbidden
    };
    let mut exits = Vec::new();
    for (gpu, why) in unusable {
        let hidden =
            *why == Unusable::Missing && args.backend != BackendKind::Sim && may_be_hidden(gpu);
        match why {
            _ if hidden && !named => continue,
            _ if hidden => {
                log::error!("GPU {gpu} cannot be tested: it is hidden from this process")
            }
            _ => log::error!("GPU {gpu} cannot be tested: {why}"),
        }
        let faulty = !hidden
            && matches!(why, Unusable::Missing | Unusable::Broken(_) | Unusable::Hardware(_));
        exits.push(if faulty { Exit::Bad } else { Exit::Untested });
    }
    if exits.contains(&Exit::Bad) { Exit::Bad } else { exits.pop().unwrap_or(Exit::Done) }
}

fn run_work(args: &Args, runner: &mut Runner, work: Work, seed: u64) -> Result<Exit, Failure> {
    let check = |round: usize, test: &[Transfer]| {
        runner
            .check(test, &args.options())
            .map_err(|no_room| Failure::usage(format!("round {round} {no_room}")))
    };
    work.fixed_tests().enumerate().try_for_each(|(round, test)| check(round, test))?;
    let (entries, total) = work.into_entries(args, seed);
    let mut entries = entries.peekable();
    if total == Some(0) {
        return Err(nothing_to_test(args));
    }
    if let Some(Entry::Test(first)) = entries.peek() {
        check(0, first)?;
    }

    let subsets = matches!(args.chosen_preset(), Some(Preset::Sweep | Preset::Rsweep));
    let noisy = args.faults.iter().any(|fault| matches!(fault, Fault::Noise(_) | Fault::Jitter(_)));
    let random = noisy || subsets && (args.rand_bytes || args.preset == Preset::Rsweep);
    let summary = session::run(args, runner, (Box::new(entries), total), random.then_some(seed))?;
    match (summary.failed, summary.verified) {
        (0, 0) if summary.rounds > 0 || summary.end != report::End::Done => {
            Err(Failure::untested("stopped before anything was measured"))
        }
        (0, _) => Ok(Exit::Done),
        _ => Ok(Exit::Bad),
    }
}
