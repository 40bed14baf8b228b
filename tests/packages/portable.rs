//! The packages' files on glibc 2.28, which is that of RHEL 8, and on Arm under QEMU.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::cluster::Setup;
use crate::common::{self, Run, output};
use crate::{FILES, package};

const ARCHITECTURES: [(&str, &str); 2] = [("x86_64", "amd64"), ("aarch64", "arm64")];

/// An unpacked rpm, beside a real glibc 2.28 of its architecture.
struct Installed {
    root: TempDir,
    architecture: &'static str,
    tools: PathBuf,
}

impl Installed {
    fn new(architecture: &'static str) -> Self {
        let root = TempDir::new().unwrap();
        let mut unpack = Command::new("bash");
        unpack.args(["-ec", "rpm2cpio $0 | cpio -id --quiet"]).arg(package("rpm", architecture));
        Run::of(unpack.current_dir(root.path()), "").exits(0);
        let tools = output(common::source("scripts/install-cross").to_str().unwrap(), &[]);
        Self { root, architecture, tools: tools.trim().into() }
    }

    fn file(&self, at: usize) -> PathBuf {
        self.root.path().join("usr").join(FILES[at])
    }

    /// The words before a program that have that glibc load it, and no library of this machine.
    fn loader(&self) -> String {
        let own = self.tools.join(format!("{}-conda-linux-gnu", self.architecture));
        let is_foreign = self.architecture != std::env::consts::ARCH;
        let emulator =
            if is_foreign { format!("qemu-{}", self.architecture) } else { String::new() };
        let libgcc = output(&self.compiler(), &[&"-print-file-name=libgcc_s.so.1"]);
        let (own, libgcc) = (own.display(), Path::new(&libgcc).parent().unwrap().display());
        format!(
            "{emulator} {own}/sysroot/lib64/ld-2.28.so --inhibit-cache --library-path {own}/sysroot/lib64:{libgcc}"
        )
    }

    fn compiler(&self) -> String {
        format!("{}/bin/{}-conda-linux-gnu-gcc", self.tools.display(), self.architecture)
    }

    fn run(&self, program: &Path, arguments: &str) -> Run {
        let script = format!("{} {} {arguments}", self.loader(), program.display());
        Run::of(Command::new("sh").args(["-c", &script]), "")
    }
}

#[test]
fn no_file_needs_a_symbol_newer_than_glibc_2_28_or_a_path_of_this_machine() {
    for (architecture, debians) in ARCHITECTURES {
        let installed = Installed::new(architecture);
        for file in [0, 1].map(|at| installed.file(at)) {
            let text = output("readelf", &[&"--version-info", &"--dynamic", &file]);
            let minor =
                |rest: &str| rest.split(['.', ' ', ')']).next().unwrap().parse::<u32>().unwrap();
            let newest = text.split("GLIBC_2.").skip(1).map(minor).max().unwrap();
            assert!(newest <= 28 && !text.contains("PATH)"), "{text}");
        }
        let exported = output("readelf", &[&"--dyn-syms", &"--wide", &installed.file(1)]);
        let defined =
            exported.lines().filter(|line| line.contains(" GLOBAL ") && !line.contains(" UND "));
        let names = Vec::from_iter(defined.filter_map(|line| line.split(' ').next_back()));
        let is_slurms =
            |name: &&str| name.starts_with("slurm_spank_") || name.starts_with("plugin_");
        assert!(names.len() == 10 && names.iter().all(is_slurms), "{names:?}");

        let fields = output(
            "dpkg-deb",
            &[&"--field", &package("deb", debians), &"Architecture", &"Depends"],
        );
        assert!(
            fields.starts_with(&format!("Architecture: {debians}\nDepends: libc6 (>= 2.28)")),
            "{fields}"
        );
    }
}

#[test]
fn the_command_plans_maps_and_sweeps_on_glibc_2_28_and_on_arm() {
    for (architecture, _) in ARCHITECTURES {
        let installed = Installed::new(architecture);
        let run = |arguments| installed.run(&installed.file(0), arguments).exits(0);
        let plan = run("plan --topology mi250x -n4 -c16 --json").json();
        assert_eq!(plan["tasks"][0]["gpus"], json!([4, 5]), "{architecture}");
        assert_eq!(
            run("map order --grid 4x4 -N4 --traffic 9x1 --cray").stdout.lines().next(),
            Some("0,4,8,12")
        );

        let config = installed.root.path().join("transfers");
        std::fs::write(&config, "1 2 (C0->C0->C0)\n").unwrap();
        let sweep =
            run(&format!("sweep {} --backend host --bytes 1M --json", config.display())).json();
        assert_eq!(
            (&sweep["simulated"], &sweep["verified"]),
            (&json!(false), &json!(1)),
            "{sweep}"
        );
    }
}

#[test]
fn the_plugin_loads_there_and_gets_the_clients_arguments() {
    for (architecture, _) in ARCHITECTURES {
        let installed = Installed::new(architecture);
        let (host, headers) =
            (installed.root.path().join("srun"), installed.root.path().join("slurm"));
        let own = output(common::source("scripts/slurm-headers").to_str().unwrap(), &[]);
        std::os::unix::fs::symlink(Path::new(own.trim()).join("slurm"), headers).unwrap();
        let source = common::source("tests/packages/srun.c");
        output(
            &installed.compiler(),
            &[&"-rdynamic", &"-I", &installed.root.path(), &source, &"-o", &host, &"-ldl"],
        );
        let run = installed
            .run(&host, &format!("--gpu-bind=topo:gpus=2 {}", installed.file(1).display()));
        assert_eq!(
            run.exits(0).stdout,
            "glibc 2.28, Slurm 24.11, --gpu-topo, --gpu-bind=none,topo:gpus=2\n"
        );
    }
}

/// conda-forge's Slurm is built for an older glibc still.
#[test]
fn a_real_srun_on_glibc_2_28_loads_the_plugin_and_gets_its_binding() {
    let installed = Installed::new(std::env::consts::ARCH);
    let slurm =
        output(common::source("scripts/from-conda").to_str().unwrap(), &[&"slurm", &"slurm=22.05"]);
    let line =
        format!("required {} topology=mi250x state=@DIR@/topobind", installed.file(1).display());
    // It has no MUNGE, and nothing outside can reach this cluster's network.
    let cluster = Setup::plugstack(&line)
        .leaves(1)
        .env("PREPARE", "sed -i s,auth/munge,auth/none, slurm.conf")
        .start();
    // Its plugins are linked to bind at once, also what only the controller has and calls.
    let (slurm, compiler) = (slurm.trim(), installed.compiler());
    let absent = format!(
        "names() {{ nm --dynamic --format=just-symbols \"$@\" | grep -v '[@:]' | sort -u; }}
         comm -23 <(names -u {slurm}/lib/slurm/select_*.so) <(names --defined-only {slurm}/lib/slurm/libslurmfull.so) |
           grep '^[a-z]' | sed 's/.*/char &[64];/' | {compiler} -shared -fPIC -xc - -o absent.so"
    );
    cluster.sh(&absent).exits(0);
    let srun =
        format!("LD_PRELOAD=$PWD/absent.so {} {slurm}/bin/srun --export=NONE", installed.loader());
    let step = "--gpus=8 --gpu-bind=topo:gpus=2 /usr/bin/printenv TOPOBIND_DEVICES";
    assert_eq!(cluster.sh(&format!("{srun} {step}")).exits(0).stdout, "0,1\n");
}
