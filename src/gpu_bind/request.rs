//! What a user asks for: the text after `--gpu-bind=`.

use std::fmt;
use std::str::FromStr;

use nom::Parser;
use nom::branch::alt;
use nom::bytes::complete::tag_no_case;
use nom::character::complete::char;
use nom::combinator::{eof, opt, rest};
use nom::sequence::preceded;
use topobind_node::syntax::quoted;

use super::keys::{Choice, Cores, Cpus, Env, Memory, Nic, Omp, Preset, View, Weights};
use super::precedence::Resolved;
use crate::pmix_map::grid::{Degrees, Grid, GridError, MAX_RANKS, Shape};

const KEYS: &str = "gpus, view, env, cpus, weights, verbose, for, cores, mem, nic, omp, grid, traffic, \
                    tp, cp, ep, pp";
/// The longest request that is read, in bytes.
const MAX_LENGTH: usize = 1024;
/// The largest value of the key `gpus`.
const MAX_GPUS: usize = 1024;
/// The largest value of the key `cores`: the most CPUs that Linux supports.
const MAX_CORES: usize = 8192;

/// A request for a binding. A key that is `None` was not given, and takes its default.
///
/// ```
/// use topobind::gpu_bind::{Request, View};
///
/// let request: Request = "verbose,none,topo:gpus=2:view=all".parse()?;
/// assert_eq!((request.gpus, request.view), (Some(2), Some(View::All)));
/// assert_eq!(request.to_string(), "verbose,topo:gpus=2:view=all");
/// # Ok::<(), topobind::gpu_bind::RequestError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// The key `for`. It stands for other keys, which override it where they are given.
    pub preset: Option<Preset>,
    /// GPUs a task. By default all of the step's are shared out evenly.
    pub gpus: Option<usize>,
    /// Which GPUs a task sees.
    pub view: Option<View>,
    /// Which variable carries the list.
    pub env: Option<Env>,
    /// What becomes of the tasks' CPUs.
    pub cpus: Option<Cpus>,
    /// How many cores a task gets. With it, [`Self::cpus`] has no effect.
    pub cores: Option<Cores>,
    /// The memory policy.
    pub mem: Option<Memory>,
    /// Whether each task is told its network adapter.
    pub nic: Option<Nic>,
    /// Whether OpenMP is told how many threads to start.
    pub omp: Option<Omp>,
    /// The degree of tensor parallelism. Like the next three, it stands for a grid.
    pub tp: Option<u32>,
    /// The degree of context parallelism.
    pub cp: Option<u32>,
    /// The degree of expert parallelism.
    pub ep: Option<u32>,
    /// The degree of pipeline parallelism.
    pub pp: Option<u32>,
    /// The grid that the job's ranks form. It stands for `cores=auto` too.
    pub grid: Option<Shape>,
    /// The relative bytes along each of the grid's dimensions. By default they are all 1, but
    /// under a framework's preset and for degrees of parallelism each dimension outweighs all before it.
    pub traffic: Option<Shape>,
    /// What a pair of GPUs costs.
    pub weights: Option<Weights>,
    /// Whether each task reports its binding.
    pub verbose: bool,
    pub(super) resolved: Resolved,
}

/// A request that cannot be read. It displays as one line that lists what is legal.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{fault} ({legal})")]
pub struct RequestError {
    fault: String,
    legal: String,
}

impl Request {
    /// Sets one key from its text, as in `set("view", "all")`.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), RequestError> {
        let (key, value) = (key.trim(), value.trim());
        let name = key.to_ascii_lowercase();
        let outcome = match name.as_str() {
            "for" => Preset::read(value).map(|preset| self.preset = Some(preset)),
            "gpus" => read_count(value, MAX_GPUS).map(|count| self.gpus = Some(count)),
            "view" => View::read(value).map(|view| self.view = Some(view)),
            "env" => Env::read(value).map(|env| self.env = Some(env)),
            "cpus" => Cpus::read(value).map(|cpus| self.cpus = Some(cpus)),
            "cores" => read_cores(value).map(|cores| self.cores = Some(cores)),
            "mem" => Memory::read(value).map(|mem| self.mem = Some(mem)),
            "nic" => Nic::read(value).map(|nic| self.nic = Some(nic)),
            "omp" => Omp::read(value).map(|omp| self.omp = Some(omp)),
            "tp" => read_degree(value).map(|degree| self.tp = Some(degree)),
            "cp" => read_degree(value).map(|degree| self.cp = Some(degree)),
            "ep" => read_degree(value).map(|degree| self.ep = Some(degree)),
            "pp" => read_degree(value).map(|degree| self.pp = Some(degree)),
            "grid" => Shape::sides(value).map(|sides| self.grid = Some(sides)),
            "traffic" => Shape::traffic(value).map(|traffic| self.traffic = Some(traffic)),
            "weights" => Weights::read(value).map(|weights| self.weights = Some(weights)),
            "verbose" if value.is_empty() => {
                self.verbose = true;
                Ok(())
            }
            "verbose" => Err("none, write verbose alone".to_owned()),
            _ => {
                return Err(RequestError {
                    fault: format!("unknown key {}", quoted(key)),
                    legal: format!("keys: {KEYS}"),
                });
            }
        };
        outcome.map_err(|values| RequestError {
            fault: match value {
                "" => format!("no value for {name}"),
                _ => format!("bad value {} for {name}", quoted(value)),
            },
            legal: match value.contains(',') {
                true => format!("values: {values}; keys are separated by \":\""),
                false => format!("values: {values}"),
            },
        })
    }

    /// This request, with the keys that it lacks taken from its preset, and then from `defaults`.
    #[must_use]
    pub fn or(&self, defaults: &Self) -> Self {
        self.with_preset_keys().filled_from(defaults).with_preset_keys()
    }

    /// The same request, with the keys that its preset and its grid stand for written out.
    pub(crate) fn with_preset_keys(&self) -> Self {
        let mut implied = self.preset.map(Preset::keys).unwrap_or_default();
        if self.has_grid() {
            implied.cores = Some(Cores::Auto);
        }
        self.filled_from(&implied)
    }

    fn filled_from(&self, other: &Self) -> Self {
        // Both keys say what becomes of the CPUs, so either one overrides both.
        let cpu_keys = if self.cpus.is_some() || self.cores.is_some() { self } else { other };
        Self {
            preset: self.preset.or(other.preset),
            gpus: self.gpus.or(other.gpus),
            // torchrun numbers its workers' GPUs from 0, so two tasks cannot share one list.
            view: self.view.or(other.view).filter(|_| self.preset != Some(Preset::Torchrun)),
            env: self.env.or(other.env),
            cpus: cpu_keys.cpus,
            cores: cpu_keys.cores,
            mem: self.mem.or(other.mem),
            nic: self.nic.or(other.nic),
            omp: self.omp.or(other.omp),
            tp: self.tp.or(other.tp),
            cp: self.cp.or(other.cp),
            ep: self.ep.or(other.ep),
            pp: self.pp.or(other.pp),
            grid: self.grid.or(other.grid),
            traffic: self.traffic.or(other.traffic),
            weights: self.weights.or(other.weights),
            verbose: self.verbose || other.verbose,
            resolved: self.resolved.clone(),
        }
    }

    fn degrees(&self) -> Option<Degrees> {
        let degrees = Degrees { tp: self.tp, cp: self.cp, ep: self.ep, pp: self.pp };
        degrees.given().next().map(|_| degrees)
    }

    fn check_grid(&self) -> Result<(), RequestError> {
        let error = |fault, legal: &str| Err(RequestError { fault, legal: legal.to_owned() });
        let dimensions = self.traffic.map(|traffic| (traffic, traffic.numbers().len()));
        match (self.grid, self.degrees(), dimensions) {
            (Some(_), Some(_), _) => error(
                "tp, cp, ep and pp stand for a grid, so they do not go with grid=".to_owned(),
                "give one or the other",
            ),
            (_, _, None) | (None, Some(_), Some((_, 4))) => Ok(()),
            (Some(sides), _, Some((_, count))) if sides.numbers().len() == count => Ok(()),
            (_, Some(_), Some((traffic, _))) => error(
                format!("traffic={traffic} needs four numbers, for pp, dp, cp and tp"),
                "such as tp=8:pp=4:traffic=1x4x0x20",
            ),
            (_, None, Some((traffic, _))) => error(
                format!("traffic={traffic} needs a grid of as many dimensions"),
                "such as grid=8x8x8:traffic=1x4x20",
            ),
        }
    }

    /// Whether it says that the ranks form a grid.
    #[doc(hidden)]
    pub fn has_grid(&self) -> bool {
        self.grid.is_some() || self.degrees().is_some()
    }

    /// That grid with its traffic, for a job of so many ranks.
    #[doc(hidden)]
    pub fn grid(&self, ranks: u64) -> Option<Result<Grid, GridError>> {
        let grid = match self.grid {
            Some(sides) => {
                let is_training = self.preset.is_some_and(Preset::is_for_training);
                Grid::new(sides, self.traffic.or(is_training.then(|| sides.rising_traffic())))
                    .and_then(|grid| grid.check(ranks).map(|()| grid))
            }
            None => self.degrees()?.grid(ranks, self.traffic),
        };
        Some(
            grid.map(|grid| if self.keeps_ranks_consecutive() { grid.consecutive() } else { grid }),
        )
    }

    /// Whether a layout may only change the order of the nodes.
    pub(crate) fn keeps_ranks_consecutive(&self) -> bool {
        self.preset == Some(Preset::Torchrun) || self.grid.is_none() && self.traffic.is_none()
    }

    #[doc(hidden)]
    pub fn remove_grid(&mut self) {
        (self.grid, self.traffic) = (None, None);
        (self.tp, self.cp, self.ep, self.pp) = (None, None, None, None);
    }

    /// Whether the tasks get other CPUs than they came with.
    pub fn moves_cpus(&self) -> bool {
        let request = self.with_preset_keys();
        request.cores.is_some() || request.cpus == Some(Cpus::Near)
    }
}

impl Preset {
    fn keys(self) -> Request {
        let (cores, mem) = (Some(Cores::Auto), Some(Memory::Preferred));
        let common = Request { cores, mem, ..Request::default() };
        match self {
            Self::Mpi => Request { nic: Some(Nic::Near), ..common },
            Self::Torch => Request { gpus: Some(1), view: Some(View::All), ..common },
            Self::Jax => Request { view: Some(View::All), ..common },
            // Its workers span the NUMA nodes, and each is best served by the one that it runs on.
            Self::Torchrun => Request { mem: Some(Memory::Keep), ..common },
        }
    }
}

fn read_count(text: &str, most: usize) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| (1..=most).contains(count));
    count.ok_or_else(|| format!("1 to {most}"))
}

fn read_degree(text: &str) -> Result<u32, String> {
    read_count(text, MAX_RANKS as usize).map(|degree| degree as u32)
}

fn read_cores(text: &str) -> Result<Cores, String> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(Cores::Auto);
    }
    read_count(text, MAX_CORES).map(Cores::Each).map_err(|counts| format!("auto, {counts}"))
}

/// `[verbose,][none,]topo[:keys]`, as whether it is verbose and the text of the keys.
fn outline(input: &str) -> nom::IResult<&str, (bool, &str)> {
    let word = tag_no_case;
    (opt(word("verbose,")), opt(word("none,")), word("topo"), alt((eof, preceded(char(':'), rest))))
        .map(|(verbose, _, _, keys)| (verbose.is_some(), keys))
        .parse(input)
}

impl FromStr for Request {
    type Err = RequestError;

    /// Reads `[verbose,][none,]topo[:key=value]...`, of at most 1,024 bytes. Of a key that is given
    /// twice, the last value counts.
    fn from_str(text: &str) -> Result<Self, RequestError> {
        let malformed = |fault| RequestError {
            fault,
            legal: "expected [verbose,]topo[:key=value]...".to_owned(),
        };
        if text.len() > MAX_LENGTH {
            return Err(malformed(format!("the binding is longer than {MAX_LENGTH} bytes")));
        }
        let (_, (verbose, keys)) = outline(text.trim())
            .map_err(|_| malformed(format!("cannot read the binding {}", quoted(text))))?;

        let mut request = Self { verbose, ..Self::default() };
        for item in keys.split(':').filter(|item| !item.trim().is_empty()) {
            let (key, value) = item.split_once('=').unwrap_or((item, ""));
            request.set(key, value).map_err(|error| RequestError {
                fault: format!("{} in {}", error.fault, quoted(&format!("topo:{keys}"))),
                ..error
            })?;
        }
        request.check_grid().map(|()| request)
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.verbose { "verbose,topo" } else { "topo" })?;
        let word = |word: Option<&str>| word.map(str::to_owned);
        let keys = [
            ("for", word(self.preset.map(Choice::word))),
            ("gpus", self.gpus.map(|gpus| gpus.to_string())),
            ("view", word(self.view.map(Choice::word))),
            ("env", word(self.env.map(Choice::word))),
            ("cpus", word(self.cpus.map(Choice::word))),
            ("cores", self.cores.map(|cores| cores.to_string())),
            ("mem", word(self.mem.map(Choice::word))),
            ("nic", word(self.nic.map(Choice::word))),
            ("omp", word(self.omp.map(Choice::word))),
            ("tp", self.tp.map(|degree| degree.to_string())),
            ("cp", self.cp.map(|degree| degree.to_string())),
            ("ep", self.ep.map(|degree| degree.to_string())),
            ("pp", self.pp.map(|degree| degree.to_string())),
            ("grid", self.grid.map(|sides| sides.to_string())),
            ("traffic", self.traffic.map(|traffic| traffic.to_string())),
            ("weights", word(self.weights.map(Choice::word))),
        ];
        let mut given = keys.into_iter().filter_map(|(key, value)| Some((key, value?)));
        given.try_for_each(|(key, value)| write!(f, ":{key}={value}"))
    }
}
