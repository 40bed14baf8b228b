//! In `srun`, `sbatch` and `salloc`: gets `topo` past Slurm's parser, refuses a bad request, and
//! sends a good one to the nodes.

pub mod directive;
mod grid;
mod layout;
mod options;
mod rank_zero;
pub mod scan;

use std::fmt::Display;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use grid::StepGrid;
use options::{Choice, Given};
use scan::{Client, Options};
use topobind_node::topology::visibility::{self, own_variable};

use super::binding::{Binding, Form};
use super::daemons;
use super::ffi::client as host;
use super::ffi::{Call, Context};
use super::node::ranks::{PMI2_MAP, PMIX_MAP};
use super::request_variable::{self, Component, GPU_TOTAL, Origin, RANK_ZERO};
use crate::assignment::{containers, leftovers};
use crate::config::Config;
use crate::gpu_bind::{Cpus, Request, View};

/// Where Slurm keeps `--gpu-topo` for the commands inside an allocation.
const INHERITED_OPTION: &str = "_SLURM_SPANK_OPTION_topobind_gpu_topo";
/// Set in a job whose user chose `per_task:N`. From 23.11 Slurm exports that binding in the same
/// words whether it was chosen or only implied by `--gpus-per-task`.
const CHOSEN: &str = "SLURM_TOPOBIND_CHOSEN";

/// What is learnt while Slurm parses one component after another.
#[derive(Default)]
struct State {
    /// The site's `default=`.
    default: Option<Request>,
    /// Its keys for those that a request leaves out.
    site_keys: Request,
    scan: scan::Scan,
    /// Whether a variable held a bare `topo`, which no job exports.
    variable_asks: bool,
    /// Whether the environment came with [`CHOSEN`].
    job_chose: bool,
    /// Whether it came with [`INHERITED_OPTION`].
    job_has_option: bool,
    /// The value of `--gpu-topo`, which Slurm keeps for all later components.
    option: Option<String>,
    /// Whether it was given for the component being parsed.
    option_is_fresh: bool,
    sent: Vec<Component>,
    /// For each component whose tasks must be told where the ranks run, the user's own `MASTER_ADDR`.
    given_addresses: Vec<Option<String>>,
    grid: Option<StepGrid>,
}

fn state() -> MutexGuard<'static, State> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Ends the client with one line. Failing the hook would add two of Slurm's, and would be ignored
/// where the plugin is listed as `optional`.
fn refuse(cause: impl Display) -> ! {
    log::error!("{cause}");
    let status = std::env::var("SLURM_EXIT_ERROR").ok().and_then(|status| status.parse().ok());
    std::process::exit(status.filter(|status| *status != 0).unwrap_or(1))
}

/// Other programs load plugins as allocators too, `scrun` for one, and have other arguments.
fn which(context: Context) -> Option<Client> {
    if context == Context::Srun {
        return Some(Client::Srun);
    }
    let program = std::env::current_exe().ok()?;
    let name = program.file_name()?.to_str()?;
    [Client::Sbatch, Client::Salloc].into_iter().find(|client| name.contains(client.name()))
}

/// Before Slurm parses anything: clears what an outer step left, and turns `topo` into `none,topo`
/// in the variables and arguments.
pub fn start(context: Context, config: Config) {
    let Some(client) = which(context) else { return };
    let mut state = state();
    (state.default, state.site_keys) = (config.default, config.defaults);
    state.job_has_option = own_variable(INHERITED_OPTION).is_some();
    state.job_chose = own_variable(CHOSEN).is_some();
    host::set_var(CHOSEN, None);
    // The command of `salloc` runs here, where the outer task's GPUs are still its own.
    if client != Client::Salloc && leftovers::are_in(&own_variable) {
        leftovers::vendors(&own_variable).iter().for_each(|name| host::set_var(name, None));
        for (name, value) in leftovers::ours(&own_variable) {
            host::set_var(name, value.as_deref());
        }
    }

    let accepted = |form: Form, text: &str| match config.rewrite {
        true => form.rewrite(text).unwrap_or_else(|error| refuse(error)),
        false => None,
    };
    for (name, value) in std::env::vars_os() {
        let (Some(name), Some(value)) = (name.to_str(), value.to_str()) else { continue };
        let Some(form) = client.form_of_variable(name) else { continue };
        state.variable_asks |= form.is_bare_topo(value);
        if form.read(value) == Ok(Binding::Lifted) {
            host::set_var(name, None);
        } else if let Some(text) = accepted(form, value) {
            host::set_var(name, Some(&text));
        }
    }

    // Where the parsed options are out of reach, a job's implied binding must not get into them.
    let is_implied = |text: String| matches!(Form::Tres.read(&text), Ok(Binding::PerTask(_)));
    let overrules = own_variable("SLURM_TRES_BIND").is_some_and(is_implied) && !state.job_chose;
    if client == Client::Srun && state.variable_asks && overrules && super::ffi::release().is_none()
    {
        host::set_var("SLURM_TRES_BIND", None);
    }

    let words = host::arguments();
    let options = host::option_table().unwrap_or_else(Options::common);
    state.scan = scan::scan(client, &options, &words);
    for found in &state.scan.bindings {
        let (flag, value) = words[found.word].split_at(found.start);
        if let Some(text) = accepted(found.form, value) {
            host::set_argument(found.word, &format!("{flag}{text}"));
        } else if found.form.is_bare_topo(value) {
            refuse("this site does not rewrite arguments; write none,topo in place of topo");
        }
    }
    if client == Client::Sbatch {
        let script = state.scan.operand.map_or("/dev/stdin", |word| &words[word]);
        directive::advice_for(script.as_ref()).inspect(|advice| log::error!("{advice}"));
    }
}

/// Slurm has come across `--gpu-topo`.
pub fn note_option(value: Option<String>) {
    let mut state = state();
    state.option = Some(value.unwrap_or_default());
    state.option_is_fresh = true;
}

/// After Slurm has parsed a component: checks its request and, in `srun`, adds it to what
/// the nodes get.
pub fn send(context: Context) {
    let Some(client) = which(context) else { return };
    let mut state = state();
    let given = Given::read(client, &state.scan, state.sent.len(), state.job_chose);
    let given = given.unwrap_or_else(|error| refuse(error));
    if given.chose_per_task {
        host::set_var(CHOSEN, Some("1"));
    }
    let (mut request, origin) = state.request(client, &given).unzip();
    state.option_is_fresh = false;
    if client == Client::Srun && request.is_some() {
        given.make_way();
    }
    if client == Client::Srun {
        state.follow_grid(&mut request, &given);
        state.note_need_for_rank_zero(request.as_ref(), &given);
    }
    let origin = origin.unwrap_or_default();
    let moves_cpus = |it: &Request| it.cores.is_some() || it.cpus == Some(Cpus::Near);
    let has_own_key = origin != Origin::Default && request.as_ref().is_some_and(moves_cpus);
    let (group, per_task, cpu_bind) = (given.group, given.per_task, given.binds_cpus(has_own_key));
    state.sent.push(Component { group, per_task, request, origin, cpu_bind });

    if client == Client::Srun {
        state.export(&given);
    }
}

/// When `srun` is about to launch the step. In a het step the call is about one of the components.
pub fn launch(call: &Call) {
    let (mut state, tasks, nodes) = (state(), call.component_tasks(), call.nodes());
    // Jobs may have come to rely on the variables of a preset that the site applies.
    let default = state.default.as_ref().map(|default| default.or(&state.site_keys));
    if state.sent.iter().any(|it| it.request.is_some())
        || default.is_some_and(|it| it.preset.is_some())
    {
        super::warn_if_release_is_unknown();
    }
    if state.grid.as_ref().is_some_and(|grid| !grid.confirm(tasks, nodes)) {
        state.sent.iter_mut().for_each(|component| grid::remove_from(&mut component.request));
        host::set_var(request_variable::VARIABLE, Some(&request_variable::encode(&state.sent)));
    }
    if (nodes != Some(1) || state.sent.len() > 1) && !state.given_addresses.is_empty() {
        rank_zero::send(call, &state.sent, &state.given_addresses);
    }
}

impl State {
    /// The request that holds for a component: its binding's, that of `--gpu-topo`, or the site's.
    fn request(&self, client: Client, given: &Given) -> Option<(Request, Origin)> {
        let option = || Some((self.option_request()?, Origin::Option));
        let found = match &given.choice {
            Choice::Topo(request) if self.variable_asks && !given.typed => {
                Some((request.clone(), Origin::Variable))
            }
            Choice::Topo(request) => Some((request.clone(), Origin::Option)),
            Choice::None => option(),
            Choice::Nobody if client == Client::Srun => {
                option().or_else(|| Some((self.default_request(given)?, Origin::Default)))
            }
            Choice::Nobody => option(),
            Choice::Slurms => {
                let conflict = "--gpu-topo needs --gpu-bind=none, or Slurm binds the GPUs itself";
                if self.option_is_fresh && self.scan.has_option {
                    refuse(conflict);
                } else if self.option_is_fresh && !self.job_has_option {
                    log::warn!("{conflict}");
                }
                None
            }
        };
        if given.declines_gpus { None } else { found }
    }

    fn option_request(&self) -> Option<Request> {
        let keys = self.option.clone().or_else(|| own_variable(INHERITED_OPTION))?;
        // Slurm passes on an option without a value as this word.
        let keys = if keys == "(null)" { "" } else { &keys };
        Some(format!("topo:{keys}").parse().unwrap_or_else(|error| refuse(error)))
    }

    /// The site's request, made to show each task as many GPUs as Slurm would.
    fn default_request(&self, given: &Given) -> Option<Request> {
        let mut request = self.default.clone()?;
        // Such a container would see all that Slurm's own binding keeps from it.
        let is_isolated = containers::clears_environment(&self.command(), &own_variable);
        if !given.allows_default() || visibility::has_hip_list(own_variable) || is_isolated {
            return None;
        }
        request.gpus = given.implied;
        request.view = Some(if given.implied.is_some() { View::Own } else { View::All });
        Some(request)
    }

    fn follow_grid(&mut self, request: &mut Option<Request>, given: &Given) {
        let whole = request.as_ref().map(|request| request.or(&self.site_keys));
        let Some(whole) = whole.filter(|it| it.has_grid() && !self.runs_daemon()) else { return };
        let is_typed = match given.choice {
            Choice::Topo(_) => given.typed,
            _ => self.scan.has_option,
        };
        let groups = given.parsed().and_then(|parsed| parsed.get(c"het-group"));
        let is_het = !self.sent.is_empty()
            || host::arguments().iter().any(|word| word == ":")
            || groups.is_some_and(|groups| groups.contains([',', '-']));
        self.grid = StepGrid::new(whole, is_typed, is_het, given);
        if self.grid.is_none() {
            grid::remove_from(request);
        }
    }

    fn note_need_for_rank_zero(&mut self, request: Option<&Request>, given: &Given) {
        let preset = request.and_then(|request| request.or(&self.site_keys).preset);
        let Some(preset) = preset.filter(|it| it.needs_rendezvous() && !self.runs_daemon()) else {
            return;
        };
        self.given_addresses.push(rank_zero::given(given.parsed(), preset));
        let is_het = host::arguments().iter().any(|word| word == ":");
        if let Some(parsed) = given.parsed().filter(|it| is_het || it.get(c"het-group").is_some()) {
            rank_zero::export_late(parsed);
        }
    }

    fn runs_daemon(&self) -> bool {
        self.command().first().is_some_and(|program| daemons::includes(program))
    }

    /// The tasks' program and its arguments.
    fn command(&self) -> Vec<String> {
        self.scan.operand.map_or(Vec::new(), |word| host::arguments().split_off(word))
    }

    fn export(&self, given: &Given) {
        if self.sent.iter().all(|component| component.request.is_none()) {
            host::set_var(request_variable::VARIABLE, None);
            return;
        }
        host::set_var(request_variable::VARIABLE, Some(&request_variable::encode(&self.sent)));
        // An outer step's map would pass for this one's. Slurm sets them anew where they apply.
        host::set_var(PMIX_MAP, None);
        host::set_var(PMI2_MAP, None);
        host::set_var(RANK_ZERO, None);
        let total = given.parsed().filter(|_| self.sent.len() == 1).and_then(|it| it.get(c"gpus"));
        host::set_var(GPU_TOTAL, total.as_deref().and_then(|typed| typed.rsplit(':').next()));
    }
}
