//! Real PyTorch, Accelerate, Lightning, JAX, torchrun, Open MPI and MPICH, on the test cluster.
//!
//! The frameworks are their CPU builds, and all traffic stays on loopback or in network namespaces. They take a while to
//! install, so `make test` leaves them to `make test-deployment`.

use topobind_testkit::{cluster, common};

mod containers;
mod launchers;
mod mpi;
mod presets;
mod recipes;
mod shaped;

use std::process::Command;
use std::sync::{LazyLock, Mutex};

use cluster::Cluster;
use common::Run;

/// Keeps every library on loopback, and stops those that would look for a cloud or call home.
const OFFLINE: &str = "GLOO_SOCKET_IFNAME=lo TP_SOCKET_IFNAME=lo GRPC_DNS_RESOLVER=native \
    HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1 TPU_SKIP_MDS_QUERY=1 \
    JAX_PLATFORMS=cpu OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=1";

static PROGRAMS: LazyLock<String> = LazyLock::new(|| {
    let mut install = Command::new(common::source("scripts/install-frameworks"));
    Run::of(&mut install, "").exits(0).stdout.trim().to_owned()
});

/// The compiler's flags for a library that pkg-config knows.
fn flags_of(library: &str) -> Vec<String> {
    let flags = Run::of(Command::new("pkg-config").args(["--cflags", "--libs", library]), "");
    flags.exits(0).stdout.replace("-I", "-isystem").split_whitespace().map(str::to_owned).collect()
}

/// Runs a script with the frameworks' `python` and this directory's programs at hand.
#[track_caller]
fn with_python(cluster: &Cluster, script: &str) -> Run {
    // The ranks meet at a port that follows from the job's id, and each cluster counts its jobs from 1.
    static PORTS: Mutex<()> = Mutex::new(());
    let _turn = PORTS.lock();
    let programs = common::source("tests/frameworks/programs");
    let start =
        format!("cp {}/*.py .; export PATH={}:$PATH {OFFLINE}", programs.display(), *PROGRAMS);
    cluster.sh(&format!("{start}\n{script}"))
}

/// What the ranks printed after the word "result", sorted.
#[track_caller]
fn results(run: Run) -> Vec<String> {
    let run = run.exits(0);
    let own = run.stdout.lines().filter_map(|line| line.strip_prefix("result "));
    let mut lines: Vec<String> = own.map(str::to_owned).collect();
    lines.sort();
    lines
}
