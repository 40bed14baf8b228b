//! The options of `topobind sweep`, many of which TransferBench's variables also set.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::value_parser;
use topobind_gpu::sweep::config::{
    MOST_AT_ONCE, MOST_BLOCKS, MOST_THREADS, executor_kind, memory_kind,
};
use topobind_gpu::sweep::{BackendKind, ExecutorKind, Fault, MemoryKind, Options, Setup, Size};
use topobind_node::idset::IdSet;
use topobind_node::syntax::SyntaxError;

use crate::node::NodeArgs;

const RUNNING: &str = "Running";
const DEVICES: &str = "Devices of a preset";
const SWEEPS: &str = "The presets sweep and rsweep";
const PAIRS: &str = "The presets p2p, a2a and links";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Preset {
    /// Every subset of the candidate transfers, smallest first
    Sweep,
    /// Random subsets of the candidates
    Rsweep,
    /// Each pair of devices alone, as a matrix
    P2p,
    /// Every GPU to every other, all at once
    A2a,
    /// Each direct link and host link once each way, in rounds
    Links,
}

#[derive(clap::Args)]
pub struct Args {
    /// A TransferBench config file, or `-` for standard input
    #[arg(conflicts_with = "preset")]
    pub config: Option<PathBuf>,

    /// The tests to run, instead of a config file's
    #[arg(long, value_name = "NAME", default_value = "sweep")]
    pub preset: Preset,

    /// Print the candidate transfers, and run nothing
    #[arg(long, conflicts_with = "explain")]
    pub list: bool,

    /// Print the rounds with their streams, waits and buffers, and run nothing
    #[arg(long)]
    pub explain: bool,

    /// Write JSON
    #[arg(long)]
    pub json: bool,

    /// Write CSV, a row for each transfer
    #[arg(long, env = "OUTPUT_TO_CSV", value_parser = BoolishValueParser::new())]
    pub csv: bool,

    /// Give the time of every iteration too
    #[arg(long, env = "SHOW_ITERATIONS", value_parser = BoolishValueParser::new())]
    pub show_iterations: bool,

    /// Write each round to this config file before it runs
    #[arg(long, value_name = "FILE", env = "SWEEP_FILE")]
    pub replay: Option<PathBuf>,

    #[command(flatten)]
    pub node: NodeArgs,

    /// What runs the transfers: auto, host, hip, cuda or sim
    #[arg(long, value_name = "NAME", default_value = "auto", value_parser = brief::<BackendKind>)]
    #[arg(help_heading = RUNNING)]
    pub backend: BackendKind,

    /// With `--backend sim`: slow:A-B:FACTOR, slow:A:FACTOR, corrupt:A-B, hang:A, missing:A, busy:A,
    /// slow:iN:FACTOR, corrupt:iN,
    /// noise:FRACTION, jitter:FRACTION or pause:FRACTION
    #[arg(long = "fault", value_name = "FAULT", value_parser = brief::<Fault>)]
    #[arg(help_heading = RUNNING)]
    pub faults: Vec<Fault>,

    /// Fixes random subsets, random sizes and simulated noise [default: from the clock]
    #[arg(long, value_name = "N", env = "SWEEP_SEED", help_heading = RUNNING)]
    pub seed: Option<u64>,

    /// The size of a transfer that gives none, in powers of 1,024
    #[arg(long, visible_alias = "size", value_name = "SIZE", default_value = "64M")]
    #[arg(value_parser = some_bytes, help_heading = RUNNING)]
    pub bytes: Size,

    /// Iterations that are verified but not timed
    #[arg(long, value_name = "N", env = "NUM_WARMUPS", default_value = "3", help_heading = RUNNING)]
    pub warmups: u32,

    /// Timed iterations; a negative number is seconds instead
    #[arg(long, value_name = "N", env = "NUM_ITERATIONS", default_value = "10")]
    #[arg(allow_negative_numbers = true, value_parser = iterations, help_heading = RUNNING)]
    iterations: i32,

    /// How often the copy is done within an iteration
    #[arg(long, value_name = "N", env = "NUM_SUBITERATIONS", default_value = "1")]
    #[arg(value_parser = value_parser!(u32).range(1..=10_000), help_heading = RUNNING)]
    subiterations: u32,

    /// How far into its buffers a transfer starts
    #[arg(long, value_name = "SIZE", env = "BYTE_OFFSET", default_value = "0")]
    #[arg(value_parser = brief::<Size>, help_heading = RUNNING)]
    byte_offset: Size,

    /// Threads in a kernel's block
    #[arg(long, value_name = "N", env = "GFX_BLOCK_SIZE", default_value = "256")]
    #[arg(value_parser = value_parser!(u32).range(1..=1024), help_heading = RUNNING)]
    block_size: u32,

    /// The most to allocate on one GPU or NUMA node [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = some_bytes, help_heading = RUNNING)]
    memory_cap: Option<Size>,

    /// Work that makes no progress for this long is hung
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = some_seconds)]
    #[arg(help_heading = RUNNING)]
    stall: Duration,

    /// Go on after a failure; the exit status is still 1
    #[arg(long, env = "CONTINUE_ON_ERROR", value_parser = BoolishValueParser::new())]
    #[arg(help_heading = RUNNING)]
    pub continue_on_error: bool,

    /// Stop after this many rounds; 0 is no limit
    #[arg(long, value_name = "N", env = "SWEEP_TEST_LIMIT", help_heading = RUNNING)]
    pub test_limit: Option<u64>,

    /// Stop after this long; 0 is no limit [default: 60 for sweep and rsweep, if no limit is given]
    #[arg(long, value_name = "SECONDS", env = "SWEEP_TIME_LIMIT", value_parser = seconds)]
    #[arg(help_heading = RUNNING)]
    pub time_limit: Option<Duration>,

    /// Use only these GPUs, by node-wide index
    #[arg(long, value_name = "LIST", value_parser = brief::<IdSet>, conflicts_with = "config")]
    #[arg(help_heading = DEVICES)]
    pub gpus: Option<IdSet>,

    /// Use only the first N GPUs
    #[arg(long, value_name = "N", env = "NUM_GPU_DEVICES", help_heading = DEVICES)]
    pub gpu_devices: Option<usize>,

    /// Use only the first N NUMA nodes
    #[arg(long, value_name = "N", env = "NUM_CPU_DEVICES", help_heading = DEVICES)]
    pub cpu_devices: Option<usize>,

    /// Thread blocks of a kernel; 0 fills the GPU [default: 4 in sweeps, 8 in a2a, else 0]
    #[arg(long, value_name = "N", env = "NUM_GPU_SE")]
    #[arg(value_parser = value_parser!(u32).range(..=i64::from(MOST_BLOCKS)))]
    #[arg(help_heading = DEVICES)]
    pub gpu_workers: Option<u32>,

    /// Threads of a CPU executor; 0 is up to 8 [default: 4 in sweeps, else 0]
    #[arg(long, value_name = "N", env = "NUM_CPU_SE")]
    #[arg(value_parser = value_parser!(u32).range(..=i64::from(MOST_THREADS)))]
    #[arg(help_heading = DEVICES)]
    pub cpu_workers: Option<u32>,

    /// The kinds of source memory
    #[arg(long, value_name = "LETTERS", env = "SWEEP_SRC", default_value = "CG")]
    #[arg(value_parser = memories, help_heading = SWEEPS)]
    pub src: Kinds<Option<MemoryKind>>,

    /// The kinds of executor
    #[arg(long, value_name = "LETTERS", env = "SWEEP_EXE", default_value = "CDG")]
    #[arg(value_parser = executors, help_heading = SWEEPS)]
    pub exe: Kinds<ExecutorKind>,

    /// The kinds of destination memory
    #[arg(long, value_name = "LETTERS", env = "SWEEP_DST", default_value = "CG")]
    #[arg(value_parser = memories, help_heading = SWEEPS)]
    pub dst: Kinds<Option<MemoryKind>>,

    /// The fewest transfers at once
    #[arg(long, value_name = "N", env = "SWEEP_MIN", default_value = "1")]
    #[arg(value_parser = value_parser!(u16).range(1..=MOST_AT_ONCE as i64), help_heading = SWEEPS)]
    pub min: u16,

    /// The most transfers at once; 0 is the limit of 256
    #[arg(long, value_name = "N", env = "SWEEP_MAX", default_value = "24")]
    #[arg(value_parser = value_parser!(u16).range(..=MOST_AT_ONCE as i64), help_heading = SWEEPS)]
    pub max: u16,

    /// Keep only transfers that cross at least this many XGMI links or NVLinks, and nothing else
    #[arg(long, value_name = "HOPS", env = "SWEEP_XGMI_MIN", default_value = "0")]
    #[arg(help_heading = SWEEPS)]
    pub xgmi_min: u32,

    /// Keep only transfers that cross at most this many, and nothing else; -1 is no bound
    #[arg(long, value_name = "HOPS", env = "SWEEP_XGMI_MAX", default_value = "-1")]
    #[arg(allow_negative_numbers = true, help_heading = SWEEPS)]
    pub xgmi_max: i32,

    /// Give each transfer a random size, up to --bytes
    #[arg(long, env = "SWEEP_RAND_BYTES", value_parser = BoolishValueParser::new())]
    #[arg(help_heading = SWEEPS)]
    pub rand_bytes: bool,

    /// Copy between GPUs by copy engines instead of kernels
    #[arg(long, env = "USE_GPU_DMA", value_parser = BoolishValueParser::new())]
    #[arg(help_heading = PAIRS)]
    pub dma: bool,

    /// p2p and a2a: the receiver reads, instead of the sender writing
    #[arg(long, env = "USE_REMOTE_READ", value_parser = BoolishValueParser::new())]
    #[arg(help_heading = PAIRS)]
    pub remote_read: bool,

    /// p2p: both directions of a pair at once
    #[arg(long, help_heading = PAIRS)]
    pub both_ways: bool,

    /// a2a: also the pairs with no direct link
    #[arg(long, help_heading = PAIRS)]
    pub all_pairs: bool,

    /// links: leave out the links to the host
    #[arg(long, help_heading = PAIRS)]
    pub no_host: bool,
}

impl Args {
    pub fn options(&self) -> Options {
        Options {
            warmups: self.warmups,
            iterations: self.iterations.max(1).unsigned_abs(),
            duration: Duration::from_secs(self.iterations.min(0).unsigned_abs().into()),
            repeats: self.subiterations,
            offset: self.byte_offset.0,
            stall: self.stall,
            memory_cap: self.memory_cap.map_or(u64::MAX, |cap| cap.0),
        }
    }

    pub fn setup(&self, seed: u64) -> Setup {
        Setup {
            also_listed: Vec::new(),
            kind: self.backend,
            faults: self.faults.clone(),
            seed,
            block_size: Some(self.block_size),
        }
    }

    /// The preset, unless a config file takes its place.
    pub fn chosen_preset(&self) -> Option<Preset> {
        self.config.is_none().then_some(self.preset)
    }
}

/// What a string of letters names.
#[derive(Clone)]
pub struct Kinds<T>(pub Vec<T>);

fn kinds<T>(text: &str, kind: fn(char) -> Result<T, String>) -> Result<Kinds<T>, String> {
    let letters = text.chars().filter(|c| !c.is_whitespace() && *c != ',');
    let kinds = letters.map(kind).collect::<Result<Vec<T>, String>>()?;
    if kinds.is_empty() { Err("expected at least one letter".to_owned()) } else { Ok(Kinds(kinds)) }
}

fn memories(text: &str) -> Result<Kinds<Option<MemoryKind>>, String> {
    kinds(text, memory_kind)
}

fn executors(text: &str) -> Result<Kinds<ExecutorKind>, String> {
    kinds(text, |letter| match executor_kind(letter)? {
        kind if kind.is_adapter() => {
            Err(format!("executor {letter} (a NIC) is only for config files"))
        }
        kind => Ok(kind),
    })
}

/// Parses with the cause alone as the error, since clap quotes the value.
fn brief<T: std::str::FromStr<Err = SyntaxError>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: SyntaxError| error.message().to_owned())
}

fn some_bytes(text: &str) -> Result<Size, String> {
    Some(brief::<Size>(text)?)
        .filter(|size| size.0 > 0)
        .ok_or("expected at least 4 bytes".to_owned())
}

fn iterations(text: &str) -> Result<i32, &'static str> {
    let count = text.trim().parse().ok().filter(|count| *count != 0 && *count <= 1_000_000);
    count.ok_or("expected 1 to 1000000 iterations, or a negative number of seconds")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time =
        text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.ok_or("expected a number of seconds")
}

fn some_seconds(text: &str) -> Result<Duration, &'static str> {
    Some(seconds(text)?).filter(|time| !time.is_zero()).ok_or("expected more than 0 seconds")
}
