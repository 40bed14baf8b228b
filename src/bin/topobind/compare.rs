//! `topobind compare`.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use topobind_gpu::check::compare::{CompareError, Comparison, Contents, Fleet};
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
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Exit, Failure> {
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
    if reports == 0 {
        return Err(Failure::usage(&gaps[0]));
    }
    gaps.iter().for_each(|gap| log::warn!("{gap}"));

    let comparison = fleet.compare(args.threshold / 100.0);
    let printed = if args.json {
        output::json(&comparison)
    } else {
        output::stream(|out| show(&comparison, out))
    };
    let any = |verdict| comparison.odd.iter().any(|node| node.verdict == verdict);
    let none_compared = comparison.uncompared.len() == comparison.reports;
    if any(Verdict::Fail) || comparison.odd.iter().any(|node| node.stands_out()) {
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
    for node in &comparison.uncompared {
        writeln!(out, "{node}: nothing to compare with")?;
    }
    let mark = if comparison.simulated { "simulated: " } else { "" };
    let count = comparison.odd.iter().filter(|node| node.stands_out()).count();
    writeln!(out, "{mark}nodes that stand out: {count} of {}", comparison.reports)
}
