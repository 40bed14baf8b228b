//! A node to check, through the command or in this process.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use serde_json::Value;
use tempfile::TempDir;
use topobind_gpu::check::evidence::Evidence;
use topobind_gpu::check::judge::Judgement;
use topobind_gpu::check::judge::criteria::Criteria;
use topobind_gpu::check::probe::{Locked, Opening, Probe, ProbeConfig, Round, Stop};
use topobind_gpu::check::run::procedure::Procedure;
use topobind_gpu::check::run::tester::Tester;
use topobind_gpu::check::subject::Route;
use topobind_node::topology::{GpuIndex, Topology};

use crate::common::{PROGRAM, Run};

/// A directory with all that a check of node `n1` reads and writes: `state`, `slurm.conf`, `spool`.
pub struct Node {
    directory: TempDir,
}

impl Node {
    pub fn new() -> Self {
        let node = Self { directory: TempDir::new().unwrap() };
        fs::create_dir(node.path("spool")).unwrap();
        node.write("slurm.conf", format!("SlurmdSpoolDir={}\n", node.path("spool").display()));
        node
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// A program in the node's directory. It finds stand-in libraries in `lib`.
    pub fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(self.directory.path()).env_clear();
        command
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("LD_LIBRARY_PATH", self.path("lib"));
        command.env("SLURM_CONF", self.path("slurm.conf")).env("SLURMD_NODENAME", "n1");
        command.env("TOPOBIND_SYSLOG", self.path("syslog"));
        command
    }

    /// `topobind check`, with a deadline that a loaded machine meets unless one is given.
    pub fn command(&self, options: &str) -> Command {
        let mut command = self.program(PROGRAM);
        command.args(["check", "--state", "state"]).args(options.split_whitespace());
        command.args((!options.contains("--deadline")).then_some("--deadline=120"));
        command
    }

    #[track_caller]
    pub fn check(&self, options: &str) -> Run {
        Run::of(&mut self.command(options), "")
    }

    #[track_caller]
    pub fn status(&self, options: &str) -> Run {
        Run::of(self.program(PROGRAM).arg("status").args(options.split_whitespace()), "")
    }

    /// A simulated check with `--json`. The options start with the machine.
    #[track_caller]
    pub fn sim(&self, options: &str) -> Run {
        self.check(&format!("--json --backend sim --topology {options}"))
    }

    /// Writes a built-in machine's snapshot, changed by `edit`.
    pub fn snapshot(&self, name: &str, machine: &str, edit: impl FnOnce(&mut Value)) {
        let mut snapshot = serde_json::to_value(machine_of(machine)).unwrap();
        edit(&mut snapshot);
        self.write(name, snapshot.to_string());
    }

    /// The weak links that simulated checks have stored, as `0-1:0.4`.
    pub fn weak_links(&self) -> Vec<String> {
        let Ok(text) = fs::read(self.path("state/simulated/weak-links.json")) else {
            return Vec::new();
        };
        let stored: Value = serde_json::from_slice(&text).unwrap();
        let show = |link: &Value| {
            format!("{}-{}:{}", link["gpus"][0]["index"], link["gpus"][1]["index"], link["share"])
        };
        items(&stored["links"]).map(show).collect()
    }
}

pub fn machine_of(name: &str) -> Topology {
    Topology::builtin(name).unwrap()
}

pub fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().unwrap().iter()
}

/// A report's verdict and findings, as `fail corrupt[0,1]`. The exit status must go with them.
#[track_caller]
pub fn outcome(run: &Run) -> String {
    let report = run.json();
    let verdict = report["verdict"].as_str().unwrap();
    let code = match verdict {
        "pass" | "warn" => 0,
        "fail" => 1,
        _ => 3,
    };
    assert_eq!(run.code, Some(code), "{run:?}");
    let finding =
        |finding: &Value| format!(" {}{}", finding["kind"].as_str().unwrap(), finding["gpus"]);
    verdict.to_owned() + &items(&report["findings"]).map(finding).collect::<String>()
}

#[track_caller]
pub fn reason(run: &Run) -> String {
    run.json()["reason"].as_str().unwrap().to_owned()
}

/// The texts of one of a report's lists, a line each.
#[track_caller]
pub fn texts(run: &Run, list: &str) -> String {
    items(&run.json()[list]).map(|item| format!("{}\n", item["text"].as_str().unwrap())).collect()
}

#[track_caller]
pub fn await_some<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// The simulator, on all GPUs of a node.
pub fn simulator(topology: &Topology, faults: &[&str], seed: u64) -> ProbeConfig {
    ProbeConfig {
        partitions: Vec::new(),
        topology: topology.clone(),
        gpus: topology.gpus().iter().map(|gpu| gpu.index).collect(),
        backend: "sim".to_owned(),
        faults: faults.iter().map(ToString::to_string).collect(),
        seed,
        bytes: Procedure::default().bytes,
        sysroot: None,
        locks: None,
    }
}

/// A probe whose rounds a test can watch and change.
struct Tapped<P, F>(P, F);

impl<P: Probe, F: FnMut(&[Route], &mut Round) -> Result<(), Stop>> Probe for Tapped<P, F> {
    fn lock(&mut self) -> Result<Locked, Stop> {
        self.0.lock()
    }

    fn open(&mut self, gpus: &[GpuIndex]) -> Result<Opening, Stop> {
        self.0.open(gpus)
    }

    fn self_test(&mut self) -> Result<Round, Stop> {
        self.0.self_test()
    }

    fn run(&mut self, routes: &[Route]) -> Result<Round, Stop> {
        let mut round = self.0.run(routes)?;
        self.1(routes, &mut round).map(|()| round)
    }
}

/// A check in this process. `tap` is called after each round.
pub fn examine(
    config: ProbeConfig,
    criteria: &Criteria<'_>,
    tap: impl FnMut(&[Route], &mut Round) -> Result<(), Stop>,
) -> (Evidence, Judgement) {
    examine_by(&Procedure::default(), config, criteria, tap)
}

pub fn examine_by(
    procedure: &Procedure,
    config: ProbeConfig,
    criteria: &Criteria<'_>,
    tap: impl FnMut(&[Route], &mut Round) -> Result<(), Stop>,
) -> (Evidence, Judgement) {
    let (gpus, mut evidence) = (config.gpus.clone(), Evidence::default());
    let mut probe = Tapped(Tester::new(config, drop), tap);
    let opening = probe.open(&gpus).unwrap();
    evidence.gather(&mut probe, opening, criteria, procedure);
    let judgement = Judgement::of(criteria, &evidence);
    (evidence, judgement)
}

/// The same form as [`outcome`].
pub fn summary(judgement: &Judgement) -> String {
    let finding = |finding: &topobind_gpu::check::report::Finding| {
        format!(" {}{}", finding.kind, serde_json::json!(finding.subject.gpus()))
    };
    judgement.verdict().to_string() + &judgement.findings.iter().map(finding).collect::<String>()
}

/// The sample with a few parts cut out, doubled or overwritten.
pub fn mutated(sample: &str) -> impl Strategy<Value = Vec<u8>> + use<> {
    let sample = sample.as_bytes().to_vec();
    let byte = prop_oneof![any::<u8>(), prop::sample::select(b"\"\\{}[]()=,:#\n -9".to_vec())];
    prop::collection::vec((any::<prop::sample::Index>(), 0..40usize, 0..3u8, byte), 1..6).prop_map(
        move |edits| {
            let mut text = sample.clone();
            for (place, length, how, byte) in edits {
                let from = place.index(text.len() + 1);
                let part = from..text.len().min(from + length);
                match how {
                    0 => drop(text.drain(part)),
                    1 => drop(text.splice(from..from, text[part].to_vec())),
                    _ => drop(text.splice(from..text.len().min(from + 1), [byte])),
                }
            }
            text
        },
    )
}
