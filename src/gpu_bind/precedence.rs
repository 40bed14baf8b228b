//! Who wins where several say how a task is to be placed. From the strongest to the weakest:
//!
//! 1. The user's option or variable of the launcher, such as `-c` or `--cpu-bind`.
//! 2. The user's key.
//! 3. The user's preset or grid.
//! 4. The site's `default=`.
//! 5. The site's keys.
//!
//! The plugin, `exec` and `plan` all ask here. Variables that steer a library, such as a list of
//! adapters, are the user's word too: see `inherited`.

use super::{Cores, Cpus, Memory, Preset, Request, View};

/// What the launcher's own options and variables say, and the size of the step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LauncherOptions {
    /// `-c`, in CPUs.
    pub cpus_per_task: Option<usize>,
    /// A task's even share of the CPUs that `--cpus-per-gpu` asks for.
    pub cpus_for_gpus: Option<usize>,
    /// `--gpus-per-task`, if the step has so many for each task.
    pub gpus_per_task: Option<usize>,
    /// Whether `--cpu-bind` names a binding.
    pub cpu_bind: bool,
    /// Whether `--mem-bind` does.
    pub mem_bind: bool,
    /// The most tasks on any node of the step.
    pub most_tasks: usize,
    /// How many GPUs a task can select on each node of the step.
    pub fewest_gpus: usize,
}

/// What the planner must know of a request beyond its keys: which of them nobody typed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Resolved {
    /// Whether `cores=auto` only stands in for a number that the user left open or gave with `-c`.
    /// A task then gets no fewer CPUs than it had to itself.
    pub keeps_count: bool,
    /// Whether the user asked for no binding. CPUs that tasks shared then count as theirs in equal parts.
    pub is_default: bool,
    pub cpus_per_task: Option<usize>,
    pub cpu_bind: bool,
    /// Whether `gpus` comes from a preset that the user gave.
    pub preset_limits_gpus: bool,
    /// A line for each key of the user's that an option overrules.
    pub overruled: Vec<String>,
}

impl Request {
    /// Whether `--cpu-bind` keeps the tasks' CPUs.
    #[cfg(feature = "spank")]
    pub(crate) fn yields_to_cpu_bind(&self) -> bool {
        self.resolved.cpu_bind
    }

    /// The request that holds. `self` is the user's or, with `is_default`, the site's `default=`.
    #[doc(hidden)]
    #[must_use]
    pub fn resolve(&self, is_default: bool, site: &Self, options: LauncherOptions) -> Self {
        let no_keys = Self::default();
        let typed = if is_default { &no_keys } else { self };
        let mut request = self.or(site);
        let has_count = matches!(typed.cores, Some(Cores::Each(_)));
        let for_gpus = options.cpus_for_gpus.filter(|count| *count > 0 && !has_count);
        let cpus_per_task = options.cpus_per_task.or(for_gpus);
        let mut resolved = Resolved {
            cpus_per_task,
            cpu_bind: options.cpu_bind,
            is_default,
            ..Resolved::default()
        };

        // `--gpus-per-task` may be inherited from a job of another shape, so a key goes before it.
        request.gpus = self.gpus.or(options.gpus_per_task).or(request.gpus);
        resolved.preset_limits_gpus =
            !is_default && request.gpus.is_some() && self.gpus.or(options.gpus_per_task).is_none();

        resolved.keeps_count =
            typed.cores.is_none() || typed.cores == Some(Cores::Auto) && cpus_per_task.is_some();
        if options.cpu_bind {
            if typed.cores.is_some() || typed.cpus == Some(Cpus::Near) {
                resolved
                    .overruled
                    .push("--cpu-bind decides the CPUs, so they stay as it set them".into());
            }
            (request.cpus, request.cores) = (Some(Cpus::Keep), None);
        }
        if options.mem_bind {
            if typed.mem.is_some_and(|mem| mem != Memory::Keep) {
                resolved
                    .overruled
                    .push("--mem-bind decides the memory policy, so mem= is left out".into());
            }
            request.mem = Some(Memory::Keep);
        }

        // A program that finds `LOCAL_RANK` selects that GPU, whether or not its user expected one.
        let in_view = match request.view {
            Some(View::All) => options.fewest_gpus,
            _ => request.gpus.unwrap_or(1).min(options.fewest_gpus),
        };
        if is_default && request.preset == Some(Preset::Torch) && options.most_tasks > in_view {
            request.preset = None;
        }
        Self { resolved, ..request }
    }
}
