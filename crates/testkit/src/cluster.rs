//! A real Slurm cluster for one test. The script `cluster/run` makes and removes it.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use topobind_node::idset::IdSet;

use crate::common::{self, PROGRAM, Run};

/// The plugin as `make` ships it. `TOPOBIND_LIBRARY=debug` takes [`debug_library`] in its place,
/// which saves the optimised build while you work on the plugin.
pub fn library() -> PathBuf {
    if std::env::var_os("TOPOBIND_LIBRARY").is_some_and(|which| which == "debug") {
        return debug_library();
    }
    common::built("libtopobind.so")
}

/// The plugin that cargo built with this test. Only it can be made to panic.
pub fn debug_library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libtopobind.so")
}

/// A line for plugstack.conf that loads the plugin, with its state in the cluster's directory.
pub fn plugin_line(keys: &str) -> String {
    line_for(&library(), keys)
}

/// The same for any build of the plugin.
pub fn line_for(library: &Path, keys: &str) -> String {
    format!("required {} program={PROGRAM} state=@DIR@/topobind {keys}", library.display())
}

/// Whether a cluster can constrain devices here. If not, says that the running test is skipped.
pub fn cgroups_or_skip() -> bool {
    let usable = Path::new("/sys/fs/cgroup/devices/devices.allow").exists();
    if !usable {
        common::skip("needs the devices controller of cgroup v1");
    }
    usable && common::root_or_skip()
}

/// The installed Slurm's release as a number: 2205 for 22.05.
pub fn release() -> u32 {
    let mut slurmd = Command::new("slurmd");
    slurmd.arg("-V").env("PATH", search_path()).env("SLURM_CONF", "/dev/null");
    let version = Run::of(&mut slurmd, "").exits(0).stdout;
    let numbers = version.split_whitespace().last().unwrap().split('.');
    numbers.take(2).collect::<String>().parse().unwrap()
}

/// Waits until `done`, and fails after two minutes.
#[track_caller]
pub fn await_that(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(120), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// A cluster that is yet to start. `@DIR@` in its settings stands for the cluster's directory.
pub struct Setup(Command);

impl Setup {
    /// One node, with this content of plugstack.conf.
    pub fn plugstack(content: &str) -> Self {
        let mut command = Command::new(common::source("crates/testkit/cluster/run"));
        command.env_clear().env("PATH", search_path()).env("NODES", "1").env("PLUGSTACK", content);
        command.env("CACHE", common::scratch_dir());
        command.env("LOCKS", common::scratch_dir().with_file_name("ports"));
        Self(command)
    }

    /// One node, with the plugin and these keys for it.
    pub fn plugin(keys: &str) -> Self {
        Self::plugstack(&plugin_line(keys))
    }

    /// A variable for the daemons, or a setting of the script.
    pub fn env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn nodes(self, count: usize) -> Self {
        self.env("NODES", count.to_string())
    }

    /// Each node a host of its own, on a shaped network of so many leaf switches. `./fabric` changes
    /// the rates. Needs root.
    pub fn leaves(self, count: usize) -> Self {
        self.env("LEAVES", count.to_string())
    }

    /// More lines for slurm.conf.
    pub fn conf(self, lines: &str) -> Self {
        self.env("CONF", lines)
    }

    /// The content of gres.conf, in which `@DEV@` stands for the directory of the GPUs' files.
    pub fn gres(self, lines: &str) -> Self {
        self.env("GRES", lines)
    }

    /// GPU files at `/dev/dri`, and `ConstrainDevices=yes`. See [`cgroups_or_skip`].
    pub fn constrained(self) -> Self {
        self.env("CGROUP", "1")
    }

    /// One node that has no line in slurm.conf, and joins with `slurmd -Z`.
    pub fn dynamic(self) -> Self {
        self.env("DYNAMIC", "1")
    }

    /// A tree whose `sys/`, `proc/driver/` and `dev/` slurmd sees at the real paths. Needs root.
    pub fn sysroot(self, tree: &Path) -> Self {
        self.env("SYSROOT", tree)
    }

    #[track_caller]
    pub fn start(mut self) -> Cluster {
        let mut script = self.0.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(script.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let cluster = Cluster { script, dir: line.trim().into() };
        assert!(!line.is_empty(), "the test cluster did not start");
        cluster
    }
}

fn search_path() -> String {
    let built = Path::new(PROGRAM).parent().unwrap().display();
    format!("{built}:{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap())
}

/// A running cluster. It is removed when dropped, and also if the test is killed.
pub struct Cluster {
    script: Child,
    dir: PathBuf,
}

impl Cluster {
    /// The directory that holds slurm.conf and its kin. Commands run in it.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// A program that will talk to this cluster, with nothing of the test's own environment.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--kill-after=5", "180"]).current_dir(&self.dir).env_clear();
        match std::fs::read_to_string(self.dir.join("namespaces")) {
            Ok(owner) => {
                command.args(["nsenter", "--net", "--mount", "--uts", "--target", owner.trim()]);
                command.args(["env", "--chdir"]).arg(&self.dir)
            }
            Err(_) => command.env("LD_PRELOAD", self.dir.join("shim.so")),
        };
        command.arg(program);
        command.env("PATH", search_path()).env("HOME", &self.dir);
        command.env("SLURM_CONF", self.dir.join("slurm.conf"));
        command.env("CLUSTER_MASKS", self.dir.join("masks"));
        command
    }

    /// Runs a shell script. `./probe` is a task that prints what [`Task`] holds.
    #[track_caller]
    pub fn sh(&self, script: &str) -> Run {
        let mut run = Run::of(self.command("bash").args(["-c", script]), "");
        // Timing decides these. srun 26.05 reports the first as it closes its own listening socket,
        // and the others come while the last job's epilog still runs.
        let by_chance = ["Error on accept socket", "queued and waiting", "has been allocated"];
        let lines = run.stderr.split_inclusive('\n');
        run.stderr =
            lines.filter(|line| !by_chance.iter().any(|words| line.contains(words))).collect();
        run
    }

    /// The tasks of `srun OPTIONS ./probe`, which must succeed with no word from the plugin but its
    /// advice on remote tasks.
    #[track_caller]
    pub fn srun(&self, options: &str) -> Vec<Task> {
        self.tasks(&format!("srun {options} ./probe"))
    }

    /// The same for a whole shell script.
    #[track_caller]
    pub fn tasks(&self, script: &str) -> Vec<Task> {
        let run = self.sh(script).exits(0);
        assert_eq!(fault_lines(&run), [""; 0], "{script}");
        Task::all(&run)
    }

    /// Runs `sbatch OPTIONS` on a script and waits for it. Gives the job's output as stdout.
    #[track_caller]
    pub fn batch(&self, options: &str, body: &str) -> Run {
        self.write("job.sh", &format!("#!/bin/bash\n{body}\n"));
        let output = self.write("job.out", "");
        let mut run = self.sh(&format!("sbatch -Q -o job.out {options} job.sh"));
        self.await_idle();
        run.stdout = std::fs::read_to_string(output).unwrap();
        run
    }

    /// Waits until no job is left.
    #[track_caller]
    pub fn await_idle(&self) {
        await_that("all jobs have ended", || self.sh("squeue -h").exits(0).stdout.is_empty());
    }

    /// Waits until only so many jobs are left.
    #[track_caller]
    pub fn await_jobs(&self, count: usize) {
        await_that("jobs have ended", || self.sh("squeue -h").stdout.lines().count() == count);
    }

    /// Writes a file in the cluster's directory.
    pub fn write(&self, name: &str, content: &str) -> PathBuf {
        let path = self.dir.join(name);
        std::fs::write(&path, content).unwrap();
        path
    }

    /// Replaces plugstack.conf. Slurm reads it anew for each command, step and prolog, but runs no
    /// prolog unless the plugin was there when slurmd started.
    pub fn set_plugstack(&self, content: &str) {
        self.write(
            "plugstack.conf",
            &format!("{content}\n").replace("@DIR@", &self.dir.to_string_lossy()),
        );
    }

    /// The nodes' names: `n1`, `n2` and so on, unless devices are constrained.
    pub fn nodes(&self) -> Vec<String> {
        self.sh("sinfo -hN -o %N").exits(0).stdout.lines().map(str::to_owned).collect()
    }

    /// Each node that is drained, draining or down, with the reason.
    pub fn drained(&self) -> BTreeMap<String, String> {
        let run = self.sh("sinfo -hN -t drain,down -o '%N %E'").exits(0);
        let pairs = run.stdout.lines().filter_map(|line| line.split_once(' '));
        pairs.map(|(node, reason)| (node.to_owned(), reason.to_owned())).collect()
    }

    /// A node's slurmd log.
    pub fn log(&self, node: &str) -> String {
        let bytes = std::fs::read(self.dir.join(format!("log/{node}.log"))).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The process id of `slurmctld`, `munged` or a node's slurmd.
    pub fn pid(&self, daemon: &str) -> i32 {
        std::fs::read_to_string(self.dir.join(format!("{daemon}.pid")))
            .unwrap()
            .trim()
            .parse()
            .unwrap()
    }

    /// Slurm's release as a number: 2205 for 22.05.
    pub fn release(&self) -> u32 {
        release()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() && self.dir.exists() {
            let tail = self.command("bash").args(["-c", "tail -n 15 log/*.log"]).output();
            eprintln!(
                "{}",
                String::from_utf8_lossy(&tail.map(|tail| tail.stdout).unwrap_or_default())
            );
        }
        // Waiting closes the script's input first, which tells it to clean up.
        self.script.wait().unwrap();
    }
}

/// The lines of a run's stderr that come from the plugin.
pub fn plugin_lines(run: &Run) -> Vec<&str> {
    run.stderr.lines().filter(|line| line.contains("topobind: ")).collect()
}

/// The same without the advice on remote or split tasks, which depends on the CPUs that Slurm chose.
pub fn fault_lines(run: &Run) -> Vec<&str> {
    let is_advice =
        |line: &str| line.contains(" remote from ") || line.contains(" split over NUMA");
    plugin_lines(run).into_iter().filter(|line| !is_advice(line)).collect()
}

/// What `./probe` found.
#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    pub rank: usize,
    pub cpus: IdSet,
    /// The GPUs whose files under `/dev/dri` it can open.
    pub opens: IdSet,
    /// Its variables that are about GPUs or its place.
    pub env: BTreeMap<String, String>,
}

impl Task {
    /// The tasks in a run's stdout, by rank.
    pub fn all(run: &Run) -> Vec<Self> {
        let lines = run.stdout.lines().filter_map(|line| line.strip_prefix("task\t"));
        let mut tasks: Vec<Self> = lines.map(Self::parse).collect();
        tasks.sort_by_key(|task| task.rank);
        tasks
    }

    fn parse(line: &str) -> Self {
        let fields = line.split('\t').filter_map(|field| field.split_once('='));
        let mut env: BTreeMap<_, _> =
            fields.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        let mut set = |name| env.remove(name).unwrap().parse().unwrap();
        let (cpus, opens) = (set("cpus"), set("opens"));
        Self { rank: env["SLURM_PROCID"].parse().unwrap(), cpus, opens, env }
    }

    pub fn var(&self, name: &str) -> Option<&str> {
        self.env.get(name).map(String::as_str)
    }
}

/// One variable of each task, joined by blanks, with `-` where it is unset.
pub fn column(tasks: &[Task], name: &str) -> String {
    tasks.iter().map(|task| task.var(name).unwrap_or("-")).collect::<Vec<_>>().join(" ")
}
