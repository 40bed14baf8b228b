//! What the options of one het component say about its GPUs, and who said it.

use std::ffi::CStr;

use topobind_node::topology::visibility::own_variable;

use super::scan::{Client, Scan};
use crate::gpu_bind::{Request, RequestError};
use crate::plugin::binding::{self, Binding, Form, LIFTED};
use crate::plugin::ffi::client::{self as host, Parsed};

/// The binding that somebody chose.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a command has only a few")]
pub(super) enum Choice {
    /// Slurm may still imply one.
    Nobody,
    None,
    Topo(Request),
    /// One of Slurm's own.
    Slurms,
}

impl From<Binding> for Choice {
    fn from(binding: Binding) -> Self {
        match binding {
            Binding::Absent | Binding::Lifted => Self::Nobody,
            Binding::None => Self::None,
            Binding::Topo(request) => Self::Topo(request),
            Binding::PerTask(_) | Binding::Other => Self::Slurms,
        }
    }
}

pub(super) struct Given {
    /// The component's number in the het job or step.
    pub group: u32,
    pub choice: Choice,
    /// Whether the binding is among this command's arguments.
    pub typed: bool,
    /// Whether the choice is `per_task:N`.
    pub chose_per_task: bool,
    /// The GPUs that each task sees under a binding that Slurm implies.
    pub implied: Option<usize>,
    /// `--gpus-per-task`.
    pub per_task: Option<usize>,
    /// `--gres=none`.
    pub declines_gpus: bool,
    /// What the user has said of the tasks' CPUs, without the words for verbosity.
    cpu_bind: Vec<String>,
    /// `None` on an unknown release of Slurm.
    parsed: Option<Parsed>,
}

impl Given {
    /// The options that Slurm has just parsed, of the component at this place in the command.
    /// `job_chose` says whether an inherited `per_task:N` is its user's choice.
    pub(super) fn read(
        client: Client,
        scan: &Scan,
        place: usize,
        job_chose: bool,
    ) -> Result<Self, RequestError> {
        let words = host::arguments();
        let typed = scan.bindings.iter().rfind(|found| found.component == place);
        let typed = typed.map(|found| found.form.read(&words[found.word][found.start..]));
        let mut given = Self {
            group: place as u32,
            choice: Choice::Nobody,
            typed: typed.as_ref().is_some_and(|binding| *binding != Ok(Binding::Absent)),
            chose_per_task: false,
            implied: None,
            per_task: None,
            declines_gpus: false,
            cpu_bind: cpu_binding(scan, place),
            parsed: None,
        };
        let Some(parsed) = Parsed::find() else {
            // By Slurm's rule the last one counts, and arguments come after variables.
            let is_implied =
                |it: &Result<Binding, _>| !job_chose && matches!(it, Ok(Binding::PerTask(_)));
            let variables = client.variables(place).into_iter().rev();
            let mut inherited =
                variables.filter_map(|(form, name)| Some(form.read(&own_variable(&name)?)));
            given.chose_per_task = matches!(typed, Some(Ok(Binding::PerTask(_))));
            let binding = typed.or_else(|| inherited.find(|it| !is_implied(it)));
            given.choice = binding.unwrap_or(Ok(Binding::Absent))?.into();
            let typed = scan.gpus_per_task.iter().rfind(|it| it.0 == place).map(|it| it.1.clone());
            let of_gpus =
                typed.or_else(|| own_variable("SLURM_GPUS_PER_TASK")).map(|it| (Form::Gpu, it));
            given.per_task = (of_gpus
                .or_else(|| Some((Form::Tres, own_variable("SLURM_TRES_PER_TASK")?))))
            .and_then(|(form, text)| binding::gpus_per_task(form, &text));
            return Ok(given);
        };

        given.group = parsed.get(c"het-group").and_then(|group| group.parse().ok()).unwrap_or(0);
        given.per_task = either(&parsed, c"tres-per-task", c"gpus-per-task")
            .and_then(|(form, text)| binding::gpus_per_task(form, &text));
        given.declines_gpus = parsed.get(c"gres").is_some_and(|it| it.eq_ignore_ascii_case("none"));

        let read = |binding: Option<(Form, String)>| match binding {
            Some((form, text)) => form.read(&text),
            None => Ok(Binding::Absent),
        };
        let in_force = either(&parsed, c"tres-bind", c"gpu-bind");
        let shares_gpus =
            [c"ntasks-per-gpu", c"ntasks-per-tres"].iter().any(|it| parsed.is_set(it));
        let one_each = (shares_gpus && in_force.is_none()).then_some(1);
        let inherits =
            client == Client::Srun && !given.typed && own_variable("SLURM_JOB_ID").is_some();
        let chose_tres = parsed.is_set(c"tres-bind") && (job_chose || !inherits);
        given.choice = match read(in_force)? {
            Binding::Absent => {
                given.implied = one_each.or(given.per_task);
                Choice::Nobody
            }
            Binding::PerTask(_) if chose_tres => {
                given.chose_per_task = true;
                Choice::Slurms
            }
            // A job's implied binding overwrites `SLURM_GPU_BIND`, which this option still holds.
            Binding::PerTask(count) => {
                let chosen = read(parsed.get(c"gpu-bind").map(|text| (Form::Gpu, text)))?;
                given.chose_per_task = matches!(chosen, Binding::PerTask(_));
                given.implied = Some(count);
                match chosen {
                    Binding::None => Choice::Slurms,
                    chosen => chosen.into(),
                }
            }
            binding => binding.into(),
        };
        given.parsed = Some(parsed);
        Ok(given)
    }

    /// Whether `--cpu-bind` decides the CPUs. Beside a key that moves them, `none` only keeps Slurm out.
    pub(super) fn binds_cpus(&self, has_own_key: bool) -> bool {
        let is_none = |word: &String| ["no", "none"].contains(&word.as_str());
        !(self.cpu_bind.is_empty() || has_own_key && self.cpu_bind.iter().all(is_none))
    }

    pub(super) fn parsed(&self) -> Option<&Parsed> {
        self.parsed.as_ref()
    }

    /// Whether the site's default may apply. On an unknown release an implied binding cannot be told.
    pub(super) fn allows_default(&self) -> bool {
        self.parsed.as_ref().is_some_and(|parsed| !parsed.is_set(c"accel-bind"))
    }

    /// Keeps Slurm out of the way of `topo`. Under a binding that it only implied, a device cgroup
    /// would lock each task to Slurm's pick.
    pub(super) fn make_way(&self) {
        let Some(parsed) = &self.parsed else { return };
        let may_have_shards = match parsed.get(c"gres") {
            Some(gres) => gres.contains("shard") || gres.contains("mps"),
            // The shell of `salloc` has no variable that tells what its job holds.
            None => {
                let counts = [c"gpus", c"gpus-per-node", c"gpus-per-socket", c"gpus-per-task"];
                counts.iter().all(|it| parsed.get(it).is_none())
                    && !parsed.is_set(c"ntasks-per-gpu")
            }
        };
        // Under `none`, 22.05 crashes tasks that hold shards or MPS. Later releases have `--tres-bind`,
        // which a reset would take the shards' own binding from.
        if may_have_shards && parsed.get(c"tres-bind").is_none() {
            parsed.reset(c"gpu-bind");
        }
        if self.implied.is_none() {
            return;
        }
        match parsed.get(c"tres-bind").and_then(|text| Form::Tres.replace(&text, LIFTED)) {
            Some(text) => parsed.set(c"tres-bind", &text),
            None => parsed.set(c"gpu-bind", LIFTED),
        };
    }
}

/// Slurm keeps only the list of a parsed `--cpu-bind`, so its text is read. The masks that Slurm has
/// exported to an outer task are not the user's word, nor is a mere `verbose`.
fn cpu_binding(scan: &Scan, place: usize) -> Vec<String> {
    let typed =
        scan.cpu_binds.iter().rfind(|(component, _)| *component == place).map(|it| it.1.clone());
    let exported = own_variable("SLURM_CPU_BIND_TYPE")
        .map(|kind| kind + &own_variable("SLURM_CPU_BIND_LIST").unwrap_or_default());
    let is_users = |text: &String| {
        exported.as_ref().is_none_or(|own| text.split_once(',').is_none_or(|it| it.1 != own))
    };
    let is_verbosity = |word: &str| ["", "v", "verbose", "q", "quiet"].contains(&word);
    let text = typed.or_else(|| own_variable("SLURM_CPU_BIND").filter(is_users));
    let text = text.unwrap_or_default().to_ascii_lowercase();
    text.split(',').filter(|word| !is_verbosity(word)).map(str::to_owned).collect()
}

/// Where a release has both options, it folds the GPU one into the TRES one.
fn either(parsed: &Parsed, tres: &CStr, gpu: &CStr) -> Option<(Form, String)> {
    let tres = parsed.get(tres).map(|text| (Form::Tres, text));
    tres.or_else(|| parsed.get(gpu).map(|text| (Form::Gpu, text)))
}
