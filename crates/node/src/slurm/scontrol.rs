//! Running `scontrol`, never for long.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Instant;

use crate::sys::child::{self, Outcome};

/// Why the controller gave no answer.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct ControllerError(pub(super) String);

/// The program, and the variables that lead it to the controller.
#[derive(Clone, Debug)]
pub struct Scontrol {
    program: PathBuf,
    variables: Vec<(&'static str, OsString)>,
}

/// The `bin` of the running program's prefix. In a prolog that is Slurm's.
pub fn own_bin_dir() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.ancestors().nth(2)?.join("bin"))
}

impl Scontrol {
    /// Finds it on the search path given, else beside the running program, which in a prolog is
    /// Slurm's own, else in the system's directories.
    pub(super) fn find(slurm_conf: Option<&Path>, path: &OsStr) -> Result<Self, ControllerError> {
        let system = ["/usr/local/bin", "/usr/bin"].map(PathBuf::from);
        let dirs = std::env::split_paths(path).chain(own_bin_dir()).chain(system);
        let mut files = dirs.filter(|dir| dir.is_absolute()).map(|dir| dir.join("scontrol"));
        let missing = || ControllerError("scontrol is not on the PATH".to_owned());
        let slurm_conf = slurm_conf.and_then(|path| std::path::absolute(path).ok());
        Ok(Self {
            program: files.find(|file| file.is_file()).ok_or_else(missing)?,
            variables: Vec::from_iter(slurm_conf.map(|path| ("SLURM_CONF", path.into()))),
        })
    }

    /// The same with this process's `PATH`.
    pub fn on_path(slurm_conf: Option<&Path>) -> Result<Self, ControllerError> {
        Self::find(slurm_conf, &std::env::var_os("PATH").unwrap_or_default())
    }

    /// The `squeue` beside it.
    pub(super) fn squeue(&self) -> Self {
        Self { program: self.program.with_file_name("squeue"), ..self.clone() }
    }

    /// The numbers of Slurm's version, such as 23, 2 and 7.
    pub fn version(&self, until: Instant) -> Result<Vec<u32>, ControllerError> {
        let text = self.ask(&["--version"], until)?;
        let numbers = text.split_whitespace().last().unwrap_or_default().split(['.', '-']);
        Ok(numbers.map_while(|number| number.parse().ok()).collect())
    }

    /// The one that belongs to the running client of Slurm, and reaches the same controller.
    pub fn of_client() -> Result<Self, ControllerError> {
        Self::with_own_variables(OsStr::new(""))
    }

    /// The one that the user's shell would run.
    pub fn of_user() -> Result<Self, ControllerError> {
        Self::with_own_variables(&std::env::var_os("PATH").unwrap_or_default())
    }

    fn with_own_variables(path: &OsStr) -> Result<Self, ControllerError> {
        let slurm_conf = std::env::var_os("SLURM_CONF").map(PathBuf::from);
        let mut scontrol = Self::find(slurm_conf.as_deref(), path)?;
        for name in ["SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET", "LD_LIBRARY_PATH"] {
            scontrol.variables.extend(std::env::var_os(name).map(|value| (name, value)));
        }
        Ok(scontrol)
    }

    /// What it prints, if it succeeds.
    pub(super) fn ask(&self, args: &[&str], until: Instant) -> Result<String, ControllerError> {
        self.ask_if(args, until, Outcome::succeeded)
    }

    /// The same for a command whose exit status does not tell an answer from a failure.
    pub(super) fn ask_if(
        &self,
        args: &[&str],
        until: Instant,
        is_answer: impl Fn(&Outcome) -> bool,
    ) -> Result<String, ControllerError> {
        let mut command = child::clean_command(&self.program);
        command.args(args).envs(self.variables.iter().cloned());
        match child::run(&mut command, until.saturating_duration_since(Instant::now())) {
            Ok(outcome) if is_answer(&outcome) => {
                Ok(String::from_utf8_lossy(&outcome.stdout).into())
            }
            Ok(outcome) => Err(ControllerError(format!("scontrol {}", outcome.describe()))),
            Err(error) => Err(ControllerError(format!("cannot start scontrol: {error}"))),
        }
    }
}

/// The value of the first word `KEY=value` in what it has printed.
pub(super) fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}
