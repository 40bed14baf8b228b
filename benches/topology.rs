//! Benchmark: reading a node from each source, growth with the input, and refusing what is too large.

use topobind_testkit::{common, nvml, sysfs};
#[path = "common/mod.rs"]
mod report;
#[path = "../tests/topology/samples.rs"]
mod samples;

use std::ffi::{CString, c_char, c_int, c_void};
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use report::{best, row, row_under, section, show};
use rustix::time::{ClockId, clock_gettime};
use topobind_node::topology::read::archive;
use topobind_node::topology::{self, Facts, Topology, live};

fn read(bytes: &[u8]) -> Topology {
    archive::read(bytes).and_then(Facts::resolve).unwrap()
}

/// The time that libhwloc takes to load a file, or this machine, with its I/O devices.
#[allow(unsafe_code)]
fn hwloc(file: Option<&Path>) -> Option<Duration> {
    type Handle = *mut c_void;
    const KEEP_IMPORTANT: c_int = 3;
    let file = file.map(|file| CString::new(file.to_str().unwrap()).unwrap());
    // SAFETY: the types are those of hwloc.h in version 2, and each topology is destroyed once.
    unsafe {
        let library = libloading::Library::new("libhwloc.so.15").ok()?;
        let init = library
            .get::<unsafe extern "C" fn(*mut Handle) -> c_int>("hwloc_topology_init")
            .ok()?;
        let set_xml = library
            .get::<unsafe extern "C" fn(Handle, *const c_char) -> c_int>("hwloc_topology_set_xml")
            .ok()?;
        let keep = library
            .get::<unsafe extern "C" fn(Handle, c_int) -> c_int>(
                "hwloc_topology_set_io_types_filter",
            )
            .ok()?;
        let load =
            library.get::<unsafe extern "C" fn(Handle) -> c_int>("hwloc_topology_load").ok()?;
        let destroy = library.get::<unsafe extern "C" fn(Handle)>("hwloc_topology_destroy").ok()?;
        // While one topology lives, hwloc keeps its plugins loaded, so that is not timed.
        let mut keeper = std::ptr::null_mut();
        init(&mut keeper);
        let mut loaded = true;
        let time = best(20, || {
            let mut topology = std::ptr::null_mut();
            init(&mut topology);
            loaded &= file.as_ref().is_none_or(|file| set_xml(topology, file.as_ptr()) == 0);
            keep(topology, KEEP_IMPORTANT);
            loaded &= load(topology) == 0;
            destroy(topology);
        });
        destroy(keeper);
        loaded.then_some(time)
    }
}

fn beside_hwloc(case: &str, ours: Duration, file: Option<&Path>) {
    let peer = hwloc(file).map_or(String::new(), |time| format!("libhwloc: {}", show(time)));
    row(case, &show(ours), &peer, None);
}

fn sources(directory: &Path) {
    section("Topology: reading a source");
    beside_hwloc("this machine", best(20, || live::discover(Path::new("/")).unwrap()), None);
    let trees = [
        ("MI250X", sysfs::mi250x(&directory.join("mi250x"), 2)),
        ("MI300A in 24 partitions", sysfs::mi300a(&directory.join("mi300a"), 6)),
        ("MI300X in 64 partitions", sysfs::mi300x(&directory.join("mi300x"), 8, 8)),
    ];
    for (case, tree) in trees {
        row(
            &format!("synthetic sysfs, {case}"),
            &show(best(20, || live::discover(tree.root()).unwrap())),
            "",
            None,
        );
    }
    let Some(machines) = report::corpus("machines") else { return };
    for file in ["hwloc/tioga-mi250x.xml", "hwloc/tuolumne-mi300a-cpx.xml"] {
        let path = machines.join(file);
        beside_hwloc(file, best(20, || topology::load(&[&path]).unwrap()), Some(&path));
    }
    for file in [
        "nccl/mi250-16gcd.xml",
        "smi/nvidia-dgx1-v100.txt",
        "smi/amdsmi-mi300x-spx.txt",
        "kfd/mi300x-cpx-63.tar.gz",
    ] {
        let bytes = fs::read(machines.join(file)).unwrap();
        row(file, &show(best(20, || read(&bytes))), "", None);
    }
}

/// The least of ten runs. On a busy machine the clock would count against the longer input.
fn processor_time<T>(work: impl Fn() -> T) -> Duration {
    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let once = |_| {
        let start = now();
        std::hint::black_box(work());
        now() - start
    };
    (0..10).map(once).min().unwrap()
}

fn growth() {
    section("Topology: processor time a byte, small input and large");
    let smi =
        |gpus| samples::nvidia_smi(gpus, |_, _| "NV18".into(), |_| ["0-7".into(), "0".into()]);
    let rocm = |gpus| samples::table(&samples::gpu_names(gpus), " ", |_, _| "50000-50000".into());
    let snapshot = |gpus| serde_json::to_string(&read(smi(gpus).as_bytes())).unwrap();
    let xml = |size: usize| {
        format!(
            "<topology><object>{}</object></topology>",
            "<object type='L2Cache'/>".repeat(size * size)
        )
    };
    let talk =
        |size: usize| "\u{1b}[1m$\u{1b}[0m some other command\r\n".repeat(size * size) + &smi(2);
    let inputs: [(&str, &dyn Fn(usize) -> String); 5] = [
        ("nvidia-smi", &smi),
        ("rocm-smi", &rocm),
        ("snapshot", &snapshot),
        ("hwloc XML", &xml),
        ("terminal log", &talk),
    ];
    for (case, input) in inputs {
        let [small, large] = [64, 256].map(|size| {
            let text = input(size);
            processor_time(|| read(text.as_bytes())).as_secs_f64() * 1e9 / text.len() as f64
        });
        let ours = format!("{small:.1} ns, and {large:.1} ns at 16 times the size");
        row(case, &ours, "", Some(("at most twice as much", large < 2.0 * small)));
    }
}

/// Each refusal in a process of its own, within a cap on its memory.
fn refusals(directory: &Path) {
    section("Topology: refusing input past a limit, within 500 MB of address space");
    let file = directory.join("input");
    let refuse = |case: &str| {
        let time = best(3, || {
            let mut command = Command::new("sh");
            command.args([
                "-c",
                "ulimit -v 488281 && exec \"$@\"",
                "sh",
                report::PROGRAM,
                "topo",
                "--topology",
            ]);
            common::Run::of(command.arg(&file), "").exits(2)
        });
        row(case, &show(time), "", None);
    };
    for (case, input, _) in samples::past_limits() {
        fs::write(&file, input).unwrap();
        refuse(case);
    }
    for (case, bytes) in [
        ("archive: large members", samples::archive_past_limit(1 << 20)),
        ("archive: empty members", samples::archive_past_limit(0)),
    ] {
        fs::write(&file, bytes).unwrap();
        refuse(case);
    }
}

/// Every rank reads the node for itself, so a partitioned node must not be slow to read.
fn exec_on_partitions(directory: &Path) {
    section("`topobind exec --bind topo:for=mpi`: time added to a rank's start");
    let tree = sysfs::mi300x(&directory.join("partitioned"), 8, 8);
    let mut exec = Command::new(report::PROGRAM);
    exec.args(["exec", "--bind", "topo:for=mpi", "--sysroot"])
        .arg(tree.root())
        .args(["--", "/bin/true"]);
    exec.env("OMPI_COMM_WORLD_LOCAL_RANK", "1").env("OMPI_COMM_WORLD_LOCAL_SIZE", "64");
    let [with, without] = [exec, Command::new("/bin/true")].map(|mut command| {
        report::times(301, || assert!(command.output().unwrap().status.success()))[150]
    });
    let added = with.saturating_sub(without);
    row_under("64 partitions read from sysfs, 64 ranks", added, "", Duration::from_millis(10));
}

fn main() {
    let directory = tempfile::tempdir().unwrap();

    sources(directory.path());
    exec_on_partitions(directory.path());
    growth();
    refusals(directory.path());
}
