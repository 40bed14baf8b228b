//! `topobind compare`.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use encoding_rs_io::DecodeReaderBytesBuilder;
use topobind_gpu::check::compare::{CompareError, Comparison, Contents, Fleet};
use topobind_node::slurm::hostlist;
use topobind_node::state;
use topobind_node::sys::store;
use topobind_node::verdict::Verdict;

use crate::failure::{Exit, Failure};
use crate::{check, input, output};

/// The most bytes of reports in one comparison.
const SIZE_LIMIT: u64 = 1 << 30;

#[derive(clap::Args)]
#[command(after_help = "Example:
  srun -N 64 --ntasks-per-node=1 --gpus-per-node=8 topobind check --json | topobind compare -")]
pub struct Args {
    /// Files with one report or many; `-` for standard input
    #[arg(value_name = "REPORT", required = true)]
    reports: Vec<PathBuf>,
    /// A link stands out below this share of the same link on like nodes
    #[arg(long, value_name = "PERCENT", default_value = "75", value_parser = check::percent)]
    threshold: f64,
    /// Name those of these nodes that sent no report, such as gpu[001-512] or $SLURM_JOB_NODELIST
    #[arg(long, value_name = "HOSTLIST")]
    expect: Option<String>,
    /// Name the nodes whose report is older, such as 90s, 30min or 2d, and leave those out
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    max_age: Option<Duration>,
    /// Write the medians of each kind of node, for baseline= in plugstack.conf
    #[arg(long, value_name = "FILE")]
    save_baseline: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Exit, Failure> {
    let expected = args.expect.as_deref().map(hostlist::expand).transpose()?.unwrap_or_default();
    if let Some(path) = &args.save_baseline {
        output::spare_unless_ours("--save-baseline", path, &["{\n  \"version\": 1,\n  \"kinds\""])?;
    }
    let mut fleet = Fleet::default();
    let mut bytes_left = SIZE_LIMIT;
    let (mut gaps, mut reports) = (Vec::new(), 0);
    for path in &args.reports {
        let name = input::name(path);
        let contents = read(path, &mut fleet, &mut bytes_left)
            .map_err(|error| Failure::usage(format!("{name}: {error}")))?;
        reports += contents.whole;
        if contents == Contents::default() {
            gaps.push(format!("{name} holds no report"));
        }
        for (line, node) in contents.cut {
            let whose = node.map(|node| format!(" of {node}")).unwrap_or_default();
            gaps.push(format!(
                "{name}: line {line}: the report{whose} that starts here is cut off"
            ));
        }
    }
    if reports == 0 && expected.is_empty() {
        return Err(Failure::usage(&gaps[0]));
    }
    gaps.iter().for_each(|gap| log::warn!("{gap}"));

    let silent = expected.into_iter().filter(|node| !fleet.has(node)).collect();
    let oldest = args.max_age.map_or(0, |age| state::now().saturating_sub(age).as_secs());
    let mut outdated = fleet.remove_older(oldest);
    outdated.sort();
    let comparison = Comparison { silent, outdated, ..fleet.compare(args.threshold / 100.0) };
    if let Some(path) = &args.save_baseline {
        save_baseline(&fleet, path)?;
    }
    let printed = if args.json {
        output::json(&comparison)
    } else {
        output::stream(|out| show(&comparison, out))
    };
    let any = |verdict| comparison.odd.iter().any(|node| node.verdict == verdict);
    let none_compared = comparison.uncompared.len() == comparison.reports;
    let lacks_one = !comparison.silent.is_empty() || !comparison.outdated.is_empty();
    if any(Verdict::Fail) || lacks_one || comparison.odd.iter().any(|node| node.stands_out()) {
        return printed
            .map(|()| Exit::Bad)
            .map_err(|failure| Failure { exit: Exit::Bad, ..failure });
    }
    printed?;
    Ok(if any(Verdict::Untested) || none_compared || !gaps.is_empty() {
        Exit::Untested
    } else {
        Exit::Done
    })
}

fn save_baseline(fleet: &Fleet, path: &Path) -> Result<(), Failure> {
    let baseline = fleet.baseline();
    if baseline.kinds.is_empty() {
        return Err(Failure::untested(
            "the baseline is not saved, since no node has passed its own check",
        ));
    }
    for kind in baseline.kinds.iter().filter(|kind| kind.nodes < 3) {
        let (count, model) = (kind.node_gpus, kind.model.as_deref().unwrap_or("GPUs"));
        log::warn!(
            "the baseline for {count} of {model} rests on only {} of those nodes",
            kind.nodes
        );
    }
    let text = serde_json::to_string_pretty(&baseline)? + "\n";
    store::replace_file(path, text.as_bytes())
        .map_err(|error| Failure::usage(format!("cannot write {}: {error}", path.display())))
}

fn read(path: &Path, fleet: &mut Fleet, bytes_left: &mut u64) -> Result<Contents, CompareError> {
    let too_large = || io::Error::other("the reports are larger than the limit of 1 GiB in all");
    let source: Box<dyn Read> = if path == Path::new("-") {
        Box::new(io::stdin().lock())
    } else {
        let file = File::open(path)?;
        if file.metadata()?.len() > *bytes_left {
            return Err(too_large().into());
        }
        Box::new(file)
    };
    let mut source = source.take(*bytes_left + 1);
    let text =
        DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(&mut source);
    let count = fleet.read(BufReader::with_capacity(1 << 16, text));
    *bytes_left = source.limit().checked_sub(1).ok_or_else(too_large)?;
    count
}

fn show(comparison: &Comparison, out: &mut dyn io::Write) -> io::Result<()> {
    for odd in &comparison.odd {
        if odd.verdict != Verdict::Pass {
            writeln!(out, "{}: its own check: {}: {}", odd.node, odd.verdict, odd.reason)?;
        }
        for text in odd.whole.iter().chain(odd.findings.iter().map(|finding| &finding.text)) {
            writeln!(out, "{}: {text}", odd.node)?;
        }
    }
    comparison.silent.iter().try_for_each(|node| writeln!(out, "{node}: no report"))?;
    comparison
        .outdated
        .iter()
        .try_for_each(|node| writeln!(out, "{node}: its report is too old"))?;
    for node in &comparison.uncompared {
        writeln!(out, "{node}: nothing to compare with")?;
    }
    let mark = if comparison.simulated { "simulated: " } else { "" };
    let count = comparison.odd.iter().filter(|node| node.stands_out()).count();
    writeln!(out, "{mark}nodes that stand out: {count} of {}", comparison.reports)
}
