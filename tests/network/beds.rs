//! The two networks that are real: hosts on shaped switches, and two machines with Soft-RoCE.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use topobind_testkit::cluster::{Cluster, Setup, await_that};
use topobind_testkit::common::{self, Run};

/// Starts `./ring` over TCP on the shaped ports.
pub const MPI: &str = "env OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self OMPI_MCA_btl_tcp_if_include=eth0 \
    OMPI_MCA_osc=^ucx OMPI_MCA_mpi_yield_when_idle=1 srun --mpi=pmix";

/// Rates hold only while one network at a time has the machine. `None` without root.
pub fn turn() -> Option<MutexGuard<'static, ()>> {
    static TURN: Mutex<()> = Mutex::new(());
    common::root_or_skip().then(|| TURN.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Hosts without the plugin.
pub fn hosts(count: usize, leaves: usize) -> Setup {
    Setup::plugstack("").nodes(count).leaves(leaves)
}

pub fn build_ring(cluster: &Cluster) {
    let flags = common::output("pkg-config", &[&"--cflags", &"--libs", &"ompi-c"])
        .replace("-I", "-isystem");
    common::compile(
        "tests/network/ring.c",
        &cluster.dir().join("ring"),
        &Vec::from_iter(flags.split_whitespace()),
    );
}

pub struct Guests {
    script: Child,
    share: PathBuf,
}

impl Guests {
    /// An emulated CPU needs the optimised command, unless `TOPOBIND_LIBRARY=debug` says otherwise.
    pub fn start() -> Self {
        let is_debug = std::env::var_os("TOPOBIND_LIBRARY").is_some_and(|which| which == "debug");
        let program = if is_debug { common::PROGRAM.into() } else { common::built("topobind") };
        let mut command = Command::new(common::source("tests/network/guests"));
        let mut script =
            command.arg(program).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(script.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let guests = Self { script, share: line.trim().into() };
        assert!(!line.is_empty(), "the guests did not start");
        guests
    }

    /// Runs a script on g1, as root.
    #[track_caller]
    pub fn sh(&self, script: &str) -> Run {
        let file = |name: &str| self.share.join("job").with_extension(name);
        fs::write(file("new"), script).and_then(|()| fs::rename(file("new"), file("sh"))).unwrap();
        await_that("the guest has run the script", || file("status").exists());
        let [status, stdout, stderr] =
            ["status", "out", "err"].map(|name| fs::read_to_string(file(name)).unwrap());
        fs::remove_file(file("status")).unwrap();
        Run { code: status.trim().parse().ok(), stdout, stderr }
    }
}

impl Drop for Guests {
    fn drop(&mut self) {
        self.script.wait().unwrap();
    }
}
