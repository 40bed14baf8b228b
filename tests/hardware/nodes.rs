//! Small nodes to run the doctor on, and what it said of them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;
use topobind_testkit::common::{PROGRAM, Run};
use topobind_testkit::cuda::{self, Cuda};
use topobind_testkit::nvml::Nvml;
use topobind_testkit::sysfs::{self, Pci, Sysfs};

/// The data really moves, so the transfers are small. The deadline is one that a loaded machine meets.
pub fn doctor(command: &mut Command, options: &str) -> Run {
    command.env("SLURM_CONF", "/nonexistent/slurm.conf");
    command.args(["doctor", "--hardware"]).args(options.split_whitespace());
    for (option, usual) in [("--kibibytes", "64"), ("--deadline", "300")] {
        if !options.contains(option) {
            command.args([option, usual]);
        }
    }
    Run::of(command, "")
}

const BUSES: [u8; 3] = [0x1b, 0x43, 0x52];
pub const ADDRESSES: [&str; 3] = ["0000:1b:00.0", "0000:43:00.0", "0000:52:00.0"];

/// Up to three V100 with two NVLinks between each pair.
pub struct Nvidia {
    directory: TempDir,
    pub tree: Sysfs,
    pub nvml: Nvml,
    pub cuda: Cuda,
}

impl Nvidia {
    /// Each GPU has these traits of [`Cuda`], or is `missing` there.
    pub fn new(traits: &[&str]) -> Self {
        let directory = TempDir::new().unwrap();
        let tree = Sysfs::host(&directory.path().join("root"), 1, 1, 4, 1);
        let nvml = Nvml::new(&directory.path().join("lib"));
        let gpus = || BUSES.into_iter().enumerate().take(traits.len());
        for (gpu, bus) in gpus() {
            let path = &sysfs::on_root_port(0, bus - 3, bus);
            let (class, vendor, device) = (0x03_0200, 0x10de, 0x1db1);
            tree.pci(&Pci { path, class, vendor, device, numa: 0, speed: 8 });
            tree.nvidia_gpu(bus, gpu as u32, "Tesla V100-SXM2-16GB");
            nvml.gpu(bus, gpu as u32).set(gpu, "device_id", device.into());
            for (peer, _) in gpus().filter(|(peer, _)| *peer != gpu) {
                nvml.links(gpu, Some(peer), 2);
            }
        }
        tree.write("sys/module/nvidia/version", "550.54.15");
        // Left to itself, the driver counts them from the last.
        let lines = gpus().rev().filter(|(gpu, _)| traits[*gpu] != "missing");
        let line = |(gpu, bus): (usize, u8)| {
            format!("{} {} {}", ADDRESSES[gpu], cuda::uuid(bus), traits[gpu])
        };
        Self { directory, tree, nvml, cuda: Cuda::new(&lines.map(line).collect::<Vec<_>>()) }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Writes a file in a GPU's directory in sysfs.
    pub fn set(&self, gpu: usize, file: &str, text: &str) {
        self.tree.write(format!("sys/bus/pci/devices/{}/{file}", ADDRESSES[gpu]), text);
    }

    /// Puts a shell script on the `PATH`.
    pub fn install(&self, name: &str, script: &str) {
        fs::write(self.path(name), format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// The command, with no Slurm and no other program.
    pub fn command(&self) -> Command {
        let libraries = std::env::join_paths([self.cuda.path(), self.nvml.directory()]).unwrap();
        let mut command = Command::new(PROGRAM);
        command.env_clear().env("LD_LIBRARY_PATH", libraries).env("PATH", self.directory.path());
        command.env("SLURM_CONF", self.path("no-slurm.conf")).current_dir(self.directory.path());
        command
    }

    pub fn run(&self, options: &str) -> Run {
        doctor(&mut self.command(), &format!("--sysroot root {options}"))
    }

    #[track_caller]
    pub fn report(&self) -> Report {
        Report::of(self.run("--json"))
    }
}

/// The output of `--json`.
pub struct Report(pub Value);

impl Report {
    /// The exit status and `ok` must go with the verdict. On a loaded machine the check takes longer
    /// than it may by default, so that warning is left out.
    #[track_caller]
    pub fn of(run: Run) -> Self {
        let mut report = run.json();
        let findings = report["findings"].as_array_mut().unwrap();
        let count = findings.len();
        findings.retain(|it| !it["message"].as_str().unwrap().starts_with("it took "));
        if findings.len() < count && findings.iter().all(|it| it["severity"] == "ok") {
            report["verdict"] = "pass".into();
        }
        let code = match report["verdict"].as_str().unwrap() {
            "pass" | "warn" => 0,
            "fail" => 1,
            _ => 3,
        };
        assert_eq!(report["ok"], code == 0);
        run.exits(code);
        Self(report)
    }

    pub fn list(&self, name: &str) -> &[Value] {
        self.0[name].as_array().unwrap()
    }

    /// Each finding as `SEVERITY TOPIC MESSAGE`.
    fn lines(&self) -> Vec<String> {
        let line = |it: &Value| {
            ["severity", "topic", "message"].map(|key| it[key].as_str().unwrap()).join(" ")
        };
        self.list("findings").iter().map(line).collect()
    }

    /// Asserts the verdict, and the topics of the findings that give it, as in `fail check transfers`.
    #[track_caller]
    pub fn is(&self, expected: &str) -> &Self {
        let verdict = self.0["verdict"].as_str().unwrap();
        let severity = match verdict {
            "fail" => "error",
            "warn" => "warning",
            other => other,
        };
        let mut words = vec![verdict];
        for finding in self.list("findings").iter().filter(|it| it["severity"] == severity) {
            let topic = finding["topic"].as_str().unwrap();
            words.extend((!words.contains(&topic)).then_some(topic));
        }
        assert_eq!(words.join(" "), expected, "{:#?}", self.lines());
        self
    }

    /// Asserts that a finding starts with a severity and a topic, and holds some text.
    #[track_caller]
    pub fn has(&self, start: &str, text: &str) -> &Self {
        let lines = self.lines();
        let found = lines.iter().any(|line| line.starts_with(start) && line.contains(text));
        assert!(found, "no {start:?} with {text:?} in {lines:#?}");
        self
    }

    /// The answers to a reading, as `[0,1] value 7`.
    pub fn reading(&self, name: &str) -> Vec<String> {
        let answer = |row: &Value| {
            let [status, text] =
                ["status", "text"].map(|key| row[key].as_str().unwrap_or_default());
            format!("{} {status} {text}", row["gpus"]).trim().to_owned()
        };
        self.list("readings").iter().filter(|row| row["name"] == name).map(answer).collect()
    }

    /// How many transfers of a group were verified, and how many are not supported.
    #[track_caller]
    pub fn counts(&self, group: &str) -> [u64; 2] {
        ["verified", "unsupported"].map(|key| self.0["transfers"][group][key].as_u64().unwrap())
    }

    /// The rates of our kernel and of the runtime's copy, in whole GB/s.
    #[track_caller]
    pub fn rates(&self, from: &str, to: &str) -> [f64; 2] {
        let row =
            self.list("rates").iter().find(|row| row["from"] == from && row["to"] == to).unwrap();
        ["kernel_gbps", "runtime_gbps"].map(|key| row[key].as_f64().unwrap().round())
    }
}
