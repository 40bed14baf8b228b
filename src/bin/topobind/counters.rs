//! `topobind counters`: profiler metrics in passes for rocprof.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::Serialize;
use serde_json::json;
use topobind_counters::rocprof_input::{self, Input};
use topobind_counters::{self as counters, Blocks, Catalog, Error, Kind, Library, Passes, presets};
use topobind_node::syntax::quoted;

use crate::failure::{Exit, Failure};
use crate::node::NodeArgs;
use crate::output::{self, Table};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").args(["metrics", "input", "preset", "list"]).multiple(true).required(true))]
pub struct Args {
    /// Metrics and counters, such as FETCH_SIZE or 'TCC_HIT[0]'. With --list, parts of names to look for
    #[arg(value_name = "METRIC")]
    metrics: Vec<String>,
    /// Also take the metrics of a rocprof input file, and keep its filters. - is standard input
    #[arg(short, long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// Also take a ready-made set of metrics
    #[arg(long, value_enum)]
    preset: Option<Preset>,
    /// Show the metrics instead
    #[arg(long, conflicts_with_all = ["input", "preset"])]
    list: bool,
    /// The definitions: rocprofiler's or its SDK's files, or a directory. Default: those of the ROCm installation
    #[arg(long, value_name = "FILE", num_args = 1..)]
    defs: Vec<PathBuf>,
    /// The GPU's architecture, such as gfx90a. Default: that of the node's AMD GPUs
    #[arg(long)]
    arch: Option<String>,
    /// The counters in each instance of a block, such as SPI=2
    #[arg(long, value_name = "BLOCK=N", value_delimiter = ',', value_parser = block_setting)]
    capacity: Vec<(String, u32)>,
    /// The instances of a block, such as TCC=128
    #[arg(long, value_name = "BLOCK=N", value_delimiter = ',', value_parser = block_setting)]
    instances: Vec<(String, u32)>,
    /// Write JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    node: NodeArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Preset {
    /// What explains a slow copy: the data moved, and the stalls on PCIe, XGMI and memory
    Transfer,
    /// Every derived metric
    Derived,
}

fn block_setting(text: &str) -> Result<(String, u32), String> {
    let most = counters::MAX_INSTANCES;
    let (block, number) = text.split_once('=').unwrap_or_default();
    let number = number.trim().parse().ok().filter(|number| (1..=most).contains(number));
    let number = number
        .ok_or_else(|| format!("expected a block and a number from 1 to {most}, such as SPI=2"))?;
    Ok((block.trim().to_ascii_uppercase(), number))
}

pub fn run(args: Args) -> Result<Exit, Failure> {
    let arch = args.arch.clone().map_or_else(|| arch_of(&args.node), Ok)?;
    let catalog = if args.defs.is_empty() {
        installed(&arch)?
    } else {
        Library::load(&args.defs)?.catalog(&arch)?
    };
    if args.list {
        return list(&catalog, &args.metrics, args.json).map(|()| Exit::Done);
    }
    let mut blocks = Blocks::of(&catalog);
    args.capacity.iter().try_for_each(|(block, counters)| blocks.set_capacity(block, *counters))?;
    args.instances.iter().try_for_each(|(block, count)| blocks.set_instances(block, *count))?;
    let request = request(&args, &catalog)?;
    let passes = counters::plan(&catalog, &blocks, &request.metrics)?;
    if let Some(name) = passes.unindexed.first() {
        log::warn!(
            "{name} has many instances: the first rocprof takes only one, as in {name}[0], or a sum"
        );
    }
    print(&catalog, &passes, &request, args.json).map(|()| Exit::Done)
}

/// The one architecture of the node's AMD GPUs.
fn arch_of(node: &NodeArgs) -> Result<String, Failure> {
    let node = node.load()?;
    let profiled = node.gpus().iter().filter(|gpu| gpu.vendor.info().profiler == "rocprof");
    let archs: BTreeSet<&str> = profiled.filter_map(|gpu| gpu.arch.as_deref()).collect();
    match Vec::from_iter(archs)[..] {
        [arch] => Ok(arch.to_owned()),
        [] => Err(Failure::usage(
            "the node has no AMD GPU of a known architecture: give --arch, such as gfx90a",
        )),
        ref several => Err(Failure::usage(format!(
            "the node has {}: choose one with --arch",
            several.join(" and ")
        ))),
    }
}

/// The first installed definitions that know the architecture.
fn installed(arch: &str) -> Result<Catalog, Failure> {
    let mut failure = Failure::usage(
        "found no counter definitions of ROCm: set ROCM_PATH, or name the files with --defs",
    );
    for files in counters::installed() {
        match Library::load(&files)?.catalog(arch) {
            Ok(catalog) => {
                files.iter().for_each(|file| log::info!("using {}", file.display()));
                return Ok(catalog);
            }
            Err(error @ Error::UnknownArch { .. }) => failure = error.into(),
            Err(error) => return Err(error.into()),
        }
    }
    Err(failure)
}

/// The metrics of the input file, the preset and the arguments, in that order.
fn request(args: &Args, catalog: &Catalog) -> Result<Input, Failure> {
    let mut request = Input::default();
    if let Some(file) = &args.input {
        let parsed = rocprof_input::parse(&crate::input::text(file, counters::MAX_BYTES)?);
        request = parsed
            .map_err(|error| Failure::usage(format!("{}: {error}", crate::input::name(file))))?;
    }
    if let Some(preset) = args.preset {
        let (found, lacking) = match preset {
            Preset::Transfer => presets::transfer(catalog),
            Preset::Derived => presets::derived(catalog),
        };
        if found.is_empty() {
            return Err(Failure::usage(format!(
                "{} has none of the preset's metrics",
                catalog.arch
            )));
        }
        if !lacking.is_empty() {
            log::warn!(
                "left out what these definitions cannot give on {}: {}",
                catalog.arch,
                lacking.join(" ")
            );
        }
        request.metrics.extend(found);
    }
    request
        .metrics
        .extend(args.metrics.iter().flat_map(|list| rocprof_input::names(list)).map(str::to_owned));
    Ok(request)
}

fn print(catalog: &Catalog, plan: &Passes<'_>, request: &Input, json: bool) -> Result<(), Failure> {
    let Passes { passes, lower_bound, .. } = plan;
    if json {
        // Of a filter given twice, rocprof also takes the last.
        let filters = BTreeMap::from_iter(request.filters.iter().cloned());
        return output::json(&json!({
            "version": 1, "arch": catalog.arch, "passes": passes, "lower_bound": lower_bound, "filters": filters,
        }));
    }
    let lines = passes
        .iter()
        .map(|pass| ("pmc", pass.metrics.join(" ")))
        .chain(request.filters.iter().cloned());
    output::stream(|out| {
        lines
            .into_iter()
            .try_for_each(|(key, value)| writeln!(out, "{}", format!("{key}: {value}").trim_end()))
    })?;
    let metrics: usize = passes.iter().map(|pass| pass.metrics.len()).sum();
    let (s, es) = (if metrics == 1 { "" } else { "s" }, if passes.len() == 1 { "" } else { "es" });
    log::info!(
        "{metrics} metric{s} of {} in {} pass{es} (lower bound {lower_bound})",
        catalog.arch,
        passes.len()
    );
    Ok(())
}

#[derive(Serialize)]
struct Listed<'a> {
    name: &'a str,
    #[serde(flatten)]
    kind: &'a Kind,
    description: &'a str,
}

fn list(catalog: &Catalog, parts: &[String], json: bool) -> Result<(), Failure> {
    let capitals: Vec<String> = parts.iter().map(|part| part.to_ascii_uppercase()).collect();
    let wanted = |name: &str| {
        capitals.is_empty() || capitals.iter().any(|part| name.to_ascii_uppercase().contains(part))
    };
    let mut listed: Vec<Listed<'_>> = catalog
        .definitions()
        .filter(|metric| wanted(&metric.name))
        .map(|metric| Listed {
            name: &metric.name,
            kind: &metric.kind,
            description: &metric.description,
        })
        .collect();
    listed.sort_by_key(|metric| metric.name);
    if listed.is_empty() && !parts.is_empty() {
        return Err(Failure::usage(format!(
            "{} has no metric with {} in its name",
            catalog.arch,
            quoted(&parts.join(" or "))
        )));
    }
    if json {
        return output::json(&json!({"version": 1, "arch": catalog.arch, "metrics": listed}));
    }
    let mut table = Table::new(["NAME", "BLOCK", "DESCRIPTION"]);
    for Listed { name, kind, description } in listed {
        table.row([
            name,
            if let Kind::Basic { block, .. } = kind { block } else { "derived" },
            description,
        ]);
    }
    output::line(table)
}
