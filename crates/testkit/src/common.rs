//! What all integration tests share.

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// The built command.
pub const PROGRAM: &str = env!("PROGRAM");

/// A path in the source tree.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(path)
}

/// Cargo's build directory.
pub fn target_dir() -> &'static Path {
    Path::new(PROGRAM).ancestors().nth(2).unwrap()
}

/// Where tests keep what they build. Another release of Debian has another C library, and its tests
/// may run at the same time.
pub fn scratch_dir() -> PathBuf {
    let release = std::fs::read_to_string("/etc/debian_version").unwrap_or_default();
    let directory = target_dir().join("tmp").join(release.trim().replace('/', "-"));
    std::fs::create_dir_all(&directory).unwrap();
    directory
}

/// A file that `make` builds before it runs the tests, so that no test builds it again.
#[track_caller]
pub fn built(name: &str) -> PathBuf {
    let file = target_dir().join("dist").join(name);
    assert!(file.exists(), "{} is missing: run make first", file.display());
    file
}

/// A finished process.
#[derive(Debug)]
pub struct Run {
    /// The exit status; `None` after a signal.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    /// Runs a command to its end, with `stdin` as its input.
    #[track_caller]
    pub fn of(command: &mut Command, stdin: impl AsRef<[u8]>) -> Self {
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let (mut pipe, stdin) = (child.stdin.take().unwrap(), stdin.as_ref());
        let output = std::thread::scope(|scope| {
            // The program may well end without reading everything.
            scope.spawn(move || drop(pipe.write_all(stdin)));
            child.wait_with_output().unwrap()
        });
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// Asserts the exit status.
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that stderr holds some text.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no {text:?} in stderr:\n{}", self.stderr);
        self
    }

    /// Stdout as JSON.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }
}

/// Runs `topobind` with these arguments and no input.
#[track_caller]
pub fn topobind(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Run {
    Run::of(Command::new(PROGRAM).args(args), "")
}

/// The stdout of a program that must succeed.
#[track_caller]
pub fn output(program: &str, arguments: &[&dyn AsRef<OsStr>]) -> String {
    Run::of(Command::new(program).args(arguments).env("LC_ALL", "C"), "").exits(0).stdout
}

/// Writes a line about the running test, past the test runner's capture of output.
fn announce(word: &str, reason: &str) {
    let test = std::thread::current().name().unwrap_or("test").to_owned();
    std::io::stderr().write_all(format!("{word} {test}: {reason}\n").as_bytes()).unwrap();
}

/// Says that the running test is skipped for something that this machine lacks. With
/// `TOPOBIND_NO_SKIPS` set, the test fails instead.
#[track_caller]
pub fn skip(reason: &str) {
    assert!(std::env::var_os("TOPOBIND_NO_SKIPS").is_none(), "skipped: {reason}");
    announce("SKIPPED", reason);
}

/// Says that this Slurm does not have what the running test is about. Another release's run covers it.
pub fn not_in_this_slurm(what: &str) {
    announce("NOT IN THIS SLURM", what);
}

/// Whether the tests run as root. If not, says that the running test is skipped.
pub fn root_or_skip() -> bool {
    let root = rustix::process::geteuid().is_root();
    if !root {
        skip("needs root");
    }
    root
}

/// A path in the directory of recorded machines and vectors. Without one, says that the test is skipped,
/// which is never a failure: the directory is no part of the repository.
pub fn corpus(path: &str) -> Option<PathBuf> {
    let directory = std::env::var_os("TOPOBIND_CORPUS").filter(|directory| !directory.is_empty());
    if directory.is_none() {
        announce("SKIPPED", "TOPOBIND_CORPUS is not set");
    }
    directory.map(|directory| Path::new(&directory).join(path))
}

/// Compiles a C file of the source tree to `output`. The flags follow the file.
#[track_caller]
pub fn compile(file: &str, output: &Path, flags: &[&str]) {
    let mut cc = Command::new("cc");
    cc.args(["-O1", "-Wall", "-Wextra", "-Werror", "-o"]).arg(output).arg(source(file)).args(flags);
    Run::of(&mut cc, "").exits(0);
}
