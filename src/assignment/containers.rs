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

/// The usual options of the runtime that take no value, and all such letters.
const LONG_FLAGS: [&str; 12] = [
    "nv",
    "rocm",
    "nvccli",
    "cleanenv",
    "contain",
    "containall",
    "compat",
    "oci",
    "no-home",
    "fakeroot",
    "userns",
    "writable-tmpfs",
];
const SHORT_FLAGS: [char; 9] = ['e', 'C', 'c', 'f', 'i', 'n', 'p', 'u', 'w'];

fn is_true(value: &str) -> bool {
    !["", "0", "f", "false"].contains(&value.to_lowercase().as_str())
}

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

/// Apptainer's or Singularity's own words in a command. They end at the image or just after it, since
/// a word after an option may be that option's value.
fn options(command: &[String]) -> &[String] {
    let is_runtime =
        command.first().is_some_and(|it| ["apptainer", "singularity"].contains(&file_name(it)));
    let may_take_value = |word: &String| match word.strip_prefix("--") {
        Some(long) => !long.contains('=') && !LONG_FLAGS.contains(&long),
        None => {
            word.strip_prefix('-').is_some_and(|it| it.trim_start_matches(SHORT_FLAGS).len() == 1)
        }
    };
    let is_operand = |two: &[String]| !two[1].starts_with('-') && !may_take_value(&two[0]);
    let verb =
        command.iter().position(|word| ["exec", "run", "shell", "test"].contains(&word.as_str()));
    let words = verb.filter(|_| is_runtime).map_or(&[][..], |verb| &command[verb..]);
    &words[..words.windows(2).position(is_operand).map_or(words.len(), |at| at + 1)]
}

/// Whether a command starts such a runtime in one of these modes, given by their options and letters.
fn has_mode(
    command: &[String],
    var: &dyn Fn(&str) -> Option<String>,
    modes: &[&str],
    letters: &[char],
) -> bool {
    let is_flag = |word: &String| match word.strip_prefix("--") {
        Some(long) => {
            let (name, value) = long.split_once('=').unwrap_or((long, "true"));
            modes.contains(&name) && is_true(value)
        }
        None => word.strip_prefix('-').is_some_and(|cluster| {
            cluster
                .chars()
                .take_while(|it| SHORT_FLAGS.contains(it))
                .any(|it| letters.contains(&it))
        }),
    };
    let is_set = |mode: &&str| {
        let values =
            ["APPTAINER", "SINGULARITY"].map(|it| var(&format!("{it}_{}", mode.to_uppercase())));
        values.iter().flatten().any(|value| is_true(value))
    };
    command.first().is_some_and(|program| !prefixes(program).is_empty())
        && (options(command).iter().any(is_flag) || modes.iter().any(is_set))
}

/// Whether a command starts a container without the variables that it was given.
pub fn clears_environment(command: &[String], var: &dyn Fn(&str) -> Option<String>) -> bool {
    command.first().is_some_and(|it| ["podman", "podman-hpc", "docker"].contains(&file_name(it)))
        || has_mode(command, var, &["cleanenv", "containall", "compat", "oci"], &['e', 'C'])
}

/// For one of several tasks on a node: a line if its command keeps them from sharing memory.
pub fn isolation(command: &[String], var: &dyn Fn(&str) -> Option<String>) -> Option<&'static str> {
    let binds =
        ["APPTAINER_BIND", "APPTAINER_BINDPATH", "SINGULARITY_BIND"].into_iter().filter_map(var);
    let mut lists = options(command).iter().map(|word| word.replace("-B", "")).chain(binds);
    let has_dev = lists.any(|list| list.split([',', ':', '=']).any(|path| path == "/dev"));
    (has_mode(command, var, &["contain", "containall", "compat"], &['c', 'C']) && !has_dev).then_some(
        "each rank's container has a /dev/shm of its own, so NCCL and RCCL use no NVLink or XGMI between \
         them; use --cleanenv in place of --containall, or add -B /dev",
    )
}

impl Assignment {
    /// Lists the variables that a container needs.
    ///
    /// Where the task's own command is Apptainer with a clean environment, it also gets copies that
    /// Apptainer passes on. Any other gets none, since they would override what a wrapper, a task prolog
    /// or the image sets.
    pub(super) fn pass_into_container(
        &mut self,
        command: &[String],
        var: &dyn Fn(&str) -> Option<String>,
    ) {
        let program = command.first().filter(|_| clears_environment(command, var));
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
                let copies = program
                    .iter()
                    .flat_map(|it| prefixes(it))
                    .map(|prefix| format!("{prefix}{name}"));
                self.variables.extend(copies.map(|copy| (copy, Some(value.clone()))));
            }
        }
    }
}
