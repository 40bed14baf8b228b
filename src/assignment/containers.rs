//! Getting a task's variables into a container that does not inherit its environment.

use std::path::Path;

use super::{Assignment, SLURM_CPU_VARIABLES};

/// The names of the variables that a container needs, between blanks.
pub const NEEDED: &str = "TOPOBIND_VARIABLES";
/// Under either prefix a variable outlasts `--cleanenv`. Apptainer complains of the second alone, and
/// SingularityCE does not know the first.
const PREFIXES: [&str; 2] = ["APPTAINERENV_", "SINGULARITYENV_"];
/// JAX finds its place in a Slurm step by these.
const FOR_JAX: [&str; 6] = [
    "SLURM_JOB_ID",
    "SLURM_STEP_NODELIST",
    "SLURM_STEP_NUM_NODES",
    "SLURM_NTASKS",
    "SLURM_PROCID",
    "SLURM_LOCALID",
];

fn file_name(program: &str) -> &str {
    Path::new(program).file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// Those that a program reads, if it is such a runtime or an image that starts one.
fn prefixes(program: &str) -> &'static [&'static str] {
    match file_name(program) {
        "apptainer" => &PREFIXES[..1],
        name if name == "singularity" || name.ends_with(".sif") => &PREFIXES,
        _ => &[],
    }
}

/// Whether a command may start a container without the variables that it was given. In doubt it does.
pub fn clears_environment(command: &[String], var: &dyn Fn(&str) -> Option<String>) -> bool {
    let Some((program, words)) = command.split_first() else { return false };
    let modes = ["CLEANENV", "CONTAINALL", "COMPAT", "OCI"];
    let is_flag = |word: &String| match word.strip_prefix("--") {
        Some(long) => {
            modes.contains(&long.split('=').next().unwrap_or(long).to_uppercase().as_str())
        }
        None => word.starts_with('-') && word.contains(['e', 'C']),
    };
    let is_set =
        |mode| ["APPTAINER", "SINGULARITY"].iter().any(|it| var(&format!("{it}_{mode}")).is_some());
    ["podman", "podman-hpc", "docker"].contains(&file_name(program))
        || !prefixes(program).is_empty() && (words.iter().any(is_flag) || modes.iter().any(is_set))
}

impl Assignment {
    /// Lists the variables that a container needs, for a task that starts with the variables `var`.
    ///
    /// Where the task's own program is Apptainer, it also gets copies that Apptainer passes on. Behind
    /// a wrapper it gets none, since they would override whatever the wrapper sets.
    pub fn pass_into_container(&mut self, program: &str, var: &dyn Fn(&str) -> Option<String>) {
        let mut needed = Vec::from_iter(
            (self.variables.iter())
                .filter(|(name, _)| {
                    !SLURM_CPU_VARIABLES.contains(&name.as_str()) && *name != NEEDED
                })
                .filter_map(|(name, value)| Some((name.clone(), value.clone()?))),
        );
        if self.value("JAX_LOCAL_DEVICE_IDS").is_some() {
            needed.extend(FOR_JAX.iter().filter_map(|name| Some((name.to_string(), var(name)?))));
        }
        let names =
            Vec::from_iter(needed.iter().map(|(name, _)| name.as_str()).chain([NEEDED])).join(" ");
        self.variables.insert(NEEDED.to_owned(), Some(names.clone()));
        for (name, value) in needed.into_iter().chain([(NEEDED.to_owned(), names)]) {
            if !PREFIXES.iter().any(|prefix| var(&format!("{prefix}{name}")).is_some()) {
                let copies = prefixes(program).iter().map(|prefix| format!("{prefix}{name}"));
                self.variables.extend(copies.map(|copy| (copy, Some(value.clone()))));
            }
        }
    }
}
