//! The site's settings: the words after the plugin's path in plugstack.conf.

use std::path::{Path, PathBuf};
use std::time::Duration;

use topobind_node::drain::Limit;
use topobind_node::syntax::quoted;
use topobind_node::sys::{store, trust};
use topobind_node::topology::{Topology, Vendor};
use topobind_node::verdict::{DEFAULT_FLOOR, Policy};

use crate::gpu_bind::{Preset, Request};

/// The keys that have no bearing on the check, and those that have.
const BINDING_KEYS: [&str; 12] = [
    "view", "env", "cpus", "weights", "for", "cores", "mem", "nic", "omp", "default", "rewrite",
    "pmix",
];
const CHECK_KEYS: [&str; 16] = [
    "topology",
    "state",
    "program",
    "prolog",
    "epilog",
    "deadline",
    "floor",
    "baseline",
    "fail",
    "warn",
    "ignore",
    "max-drained",
    "drain",
    "backend",
    "faults",
    "prometheus",
];

/// It is known to be no slip in another key, so it must not switch draining off as a slip does.
const RETIRED: &str = "pmix-version=";
const LONGEST_DEADLINE: f64 = 3600.0;

/// The values of `backend=`.
pub fn backends() -> Vec<&'static str> {
    let runtimes = Vendor::ALL.map(|vendor| vendor.info().runtime.backend);
    [&["auto", "host"][..], &runtimes, &["sim"]].concat()
}

/// What the prolog does before a job with GPUs, or the epilog after it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CheckMode {
    #[default]
    Off,
    /// Check, and log the verdict.
    Report,
    /// Check, and on a failure drain the node and keep the job off it.
    Drain,
}

/// The steps for which the ranks' locality is published to PMIx.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PmixMode {
    Off,
    #[default]
    Topo,
    All,
}

/// The settings of one line of plugstack.conf.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The keys that a user's request leaves out.
    pub defaults: Request,
    /// The request of each GPU step for which nobody chose a binding.
    pub default: Option<Request>,
    /// Whether the clients take a bare `topo`, by rewriting their arguments and variables.
    pub rewrite: bool,
    pub pmix: PmixMode,
    /// The sources that describe the node. With none, it is discovered.
    pub topology: Vec<PathBuf>,
    pub state: PathBuf,
    /// The command.
    pub program: PathBuf,
    pub prolog: CheckMode,
    pub epilog: CheckMode,
    pub deadline: Option<Duration>,
    /// In percent. With none, slowness only warns.
    pub floor: Option<f64>,
    /// What sound nodes of the cluster do.
    pub baseline: Option<PathBuf>,
    pub policy: Policy,
    pub max_drained: Limit,
    /// Whether anything of topobind may drain a node or refuse a job.
    pub drain: bool,
    pub backend: Option<String>,
    pub faults: Option<PathBuf>,
    pub prometheus: Option<PathBuf>,
    /// Whether a word that may be meant for the check was left out as bad. The check may then not be
    /// the one that the site meant to drain by.
    pub has_bad_word: bool,
}

impl Config {
    /// The settings for the plugin at `library`, and a line for each word that was left out as bad.
    ///
    /// No word is fatal: a slip in this file must not stop every `srun` of the cluster.
    pub fn parse(
        library: &Path,
        words: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> (Self, Vec<String>) {
        let mut config = Self {
            defaults: Request::default(),
            default: None,
            rewrite: true,
            pmix: PmixMode::default(),
            topology: Vec::new(),
            state: store::DEFAULT_DIR.into(),
            program: PathBuf::new(),
            prolog: CheckMode::Off,
            epilog: CheckMode::Off,
            deadline: None,
            floor: Some(DEFAULT_FLOOR),
            baseline: None,
            policy: Policy::default(),
            max_drained: Limit::default(),
            drain: true,
            backend: None,
            faults: None,
            prometheus: None,
            has_bad_word: false,
        };
        let words = words.into_iter().filter(|word| !word.as_ref().trim().is_empty());
        let (retired, words): (Vec<_>, Vec<_>) =
            words.partition(|word| word.as_ref().trim().to_ascii_lowercase().starts_with(RETIRED));
        let mut problems = Vec::new();
        for word in words.iter().map(|word| word.as_ref().trim()) {
            if let Err(problem) = config.set(word) {
                config.has_bad_word |= !is_for_binding(word);
                problems.push(problem);
            }
        }
        for (key, mode) in [("prolog", &mut config.prolog), ("epilog", &mut config.epilog)] {
            if *mode == CheckMode::Drain && config.has_bad_word {
                *mode = CheckMode::Report;
                problems.push(format!("{key}=drain only reports until that is mended"));
            }
        }
        problems.extend(retired.first().map(|_| format!("{RETIRED} has no effect; remove it")));
        if config.program.as_os_str().is_empty() {
            config.program = installed_program(library);
        }
        (config, problems)
    }

    /// Refuses a description of the node that someone else could change, since root acts on it.
    pub fn check_sources(&self) -> Result<(), String> {
        let mut files = self.topology.iter().filter(|source| source.is_absolute());
        files
            .try_for_each(|file| trust::check(file))
            .map_err(|error| format!("topology= is refused: {error}"))
    }

    /// The file of a fire drill on this node. Removing the file ends the drill.
    pub fn fault_file(&self, node: &str) -> Option<PathBuf> {
        let pattern = self.faults.as_ref()?;
        let file = pattern.to_str().map_or(pattern.clone(), |text| text.replace("%n", node).into());
        file.exists().then_some(file)
    }

    /// Whether the health check runs before or after jobs.
    pub fn checks(&self) -> bool {
        self.prolog != CheckMode::Off || self.epilog != CheckMode::Off
    }

    /// Whether the health check runs on the simulator, so that its findings count in placement.
    pub fn simulated(&self) -> bool {
        self.backend.as_deref() == Some("sim")
    }

    fn set(&mut self, word: &str) -> Result<(), String> {
        let (key, value) = word.split_once('=').unwrap_or((word, ""));
        let key = key.to_ascii_lowercase();
        // Slurm splits the line at blanks and leaves quotes in.
        let value = value.trim_matches(['"', '\'']);
        let bad = |legal: &str| format!("bad value {} for {key} ({legal})", quoted(value));
        let path = |text: &str| {
            let path = PathBuf::from(text);
            if path.is_absolute() { Ok(path) } else { Err(bad("an absolute path")) }
        };
        let number = |unit: char, most: f64| {
            let number = value.trim_end_matches(unit).parse::<f64>().ok();
            let number = number.filter(|number| *number > 0.0 && *number <= most);
            number.ok_or_else(|| bad(&format!("a number above 0, at most {most}")))
        };
        match key.as_str() {
            "view" | "env" | "cpus" | "weights" | "for" | "cores" | "mem" | "nic" | "omp" => {
                let mut defaults = self.defaults.clone();
                defaults.set(&key, value).map_err(|error| error.to_string())?;
                self.defaults = for_any_job(defaults)?;
            }
            "default" => self.default = Some(read_default(value)?),
            "rewrite" | "drain" => {
                let switch = if key == "drain" { &mut self.drain } else { &mut self.rewrite };
                *switch = choice(value, &[("on", true), ("off", false)]).map_err(|it| bad(&it))?
            }
            "pmix" => {
                let modes =
                    [("topo", PmixMode::Topo), ("all", PmixMode::All), ("off", PmixMode::Off)];
                self.pmix = choice(value, &modes).map_err(|values| bad(&values))?;
            }
            "topology" => {
                // A relative path would be looked up from a directory of Slurm's or of the job's.
                let source = |text: &str| match Topology::builtin(text) {
                    Some(_) => Ok(text.into()),
                    None => path(text).map_err(|_| bad("built-in machines or absolute paths")),
                };
                self.topology = value.split(',').map(source).collect::<Result<_, _>>()?;
            }
            "state" => self.state = path(value)?,
            "program" => self.program = path(value)?,
            "faults" => self.faults = Some(path(value)?),
            "prometheus" => self.prometheus = Some(path(value)?),
            "prolog" | "epilog" => {
                use CheckMode::{Drain, Off, Report};
                let modes = [("off", Off), ("report", Report), ("drain", Drain)];
                let hook = if key == "prolog" { &mut self.prolog } else { &mut self.epilog };
                *hook = choice(value, &modes).map_err(|values| bad(&values))?;
            }
            "deadline" => {
                self.deadline = Some(Duration::from_secs_f64(number('s', LONGEST_DEADLINE)?))
            }
            "floor" if value.eq_ignore_ascii_case("off") => self.floor = None,
            "floor" => self.floor = Some(number('%', 100.0)?),
            "baseline" => self.baseline = Some(path(value)?),
            "max-drained" => {
                self.max_drained = value.parse().map_err(|legal: String| bad(&legal))?
            }
            "backend" => {
                let name = backends().into_iter().find(|name| name.eq_ignore_ascii_case(value));
                let name =
                    name.ok_or_else(|| bad(&format!("values: {}", backends().join(", "))))?;
                self.backend = Some(name.to_owned());
            }
            _ => {
                let keys = [&BINDING_KEYS[..], &CHECK_KEYS].concat().join(", ");
                let unknown = || format!("unknown key {} (keys: {keys})", quoted(&key));
                let (_, verdict) =
                    Policy::KEYS.into_iter().find(|it| it.0 == key).ok_or_else(unknown)?;
                self.policy.add(verdict, value).map_err(|fault| format!("{key}: {fault}"))?;
            }
        }
        Ok(())
    }
}

/// Whether a bad word is plainly meant for the binding: its key is one of those, or one slip away
/// from one and far from all of the check's.
fn is_for_binding(word: &str) -> bool {
    let (key, value) = word.split_once('=').unwrap_or((word, ""));
    let key = key.to_ascii_lowercase();
    let distance =
        |keys: &[&str]| keys.iter().map(|known| strsim::damerau_levenshtein(known, &key)).min();
    // A blank that was left out hides a second key in the value.
    let hides_one = CHECK_KEYS.iter().any(|known| value.contains(&format!("{known}=")));
    let is_near = || distance(&BINDING_KEYS) <= Some(1) && distance(&CHECK_KEYS) > Some(2);
    !hides_one && key.len() < 16 && (BINDING_KEYS.contains(&key.as_str()) || is_near())
}

/// The choice that a word names, or the legal words.
fn choice<T: Copy>(word: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
    found.map(|(_, choice)| *choice).ok_or_else(|| {
        format!("values: {}", choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", "))
    })
}

fn read_default(text: &str) -> Result<Request, String> {
    let request: Request = text.parse().map_err(|error| format!("default: {error}"))?;
    if request.gpus.is_some() || request.view.is_some() {
        let reason = "it never changes how many GPUs a task sees";
        return Err(format!("default takes neither gpus nor view, since {reason}"));
    }
    if request.has_grid() {
        return Err("default takes no grid, since that is each program's own".to_owned());
    }
    for_any_job(request)
}

fn for_any_job(request: Request) -> Result<Request, String> {
    if request.preset == Some(Preset::Torchrun) {
        return Err(
            "for=torchrun is each job's own: it would join runs that are meant to be apart"
                .to_owned(),
        );
    }
    Ok(request)
}

/// The command that came with the plugin at `library`: beside it in a build directory, or in
/// `PREFIX/bin` for `PREFIX/lib/topobind/topobind.so` and its kin, wherever the prefix is.
fn installed_program(library: &Path) -> PathBuf {
    let library = library.canonicalize().unwrap_or_default();
    let beside = library.with_file_name("topobind");
    let libdirs = library.ancestors().filter(|dir| dir.ends_with("lib") || dir.ends_with("lib64"));
    let in_prefix = libdirs.take(1).map(|libdir| libdir.with_file_name("bin").join("topobind"));
    let mut candidates = std::iter::once(beside).chain(in_prefix);
    let found = candidates.find(|path| path.is_absolute() && path.is_file());
    found.unwrap_or_else(|| "/usr/bin/topobind".into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu_bind::View;

    fn parse(line: &str) -> (Config, Vec<String>) {
        Config::parse(Path::new("/nowhere/topobind.so"), line.split(' '))
    }

    #[test]
    fn every_key_is_read_however_it_is_typed() {
        let (config, problems) = parse(
            "View=all topology=\"mi250x,/etc/links.xml\" state=/s program=/p prolog=Drain \
             deadline=2.5s floor=60% backend=SIM faults=/f prometheus=/m\r",
        );
        assert_eq!(problems, [""; 0]);
        assert_eq!(config.defaults.view, Some(View::All));
        assert_eq!(config.topology, ["mi250x", "/etc/links.xml"].map(PathBuf::from));
        assert_eq!((config.prolog, config.floor), (CheckMode::Drain, Some(60.0)));
        assert_eq!(config.deadline, Some(Duration::from_millis(2500)));
        assert_eq!(config.prometheus, Some("/m".into()));
        assert!(config.simulated());
    }

    #[test]
    fn a_bad_word_is_named_and_the_rest_holds() {
        for (word, cause) in [
            ("veiw=all", "unknown key \"veiw\" (keys: view,"),
            ("state=relative", "an absolute path"),
            ("topology=node.xml", "built-in machines or absolute paths"),
            ("default=closest", "default: cannot read the binding"),
            ("default=topo:view=own", "never changes how many GPUs"),
            ("rewrite=no", "values: on, off"),
            ("floor=nan", "at most 100"),
            ("deadline=-1", "above 0"),
            ("prolog", "values: off, report, drain"),
        ] {
            let (config, problems) = parse(&format!("{word} view=all"));
            assert!(problems.len() == 1 && problems[0].contains(cause), "{problems:?}");
            let has_bad_word =
                !["veiw", "default", "rewrite"].iter().any(|key| word.starts_with(key));
            assert_eq!(config, Config { has_bad_word, ..parse("view=all").0 });
        }
    }

    #[test]
    fn a_line_with_a_bad_word_never_drains() {
        assert_eq!(parse("prolog=drain topolgy=mi250x").0.prolog, CheckMode::Report);
    }

    #[test]
    fn a_retired_key_costs_a_warning_and_the_check_still_drains() {
        let (config, problems) = parse("prolog=drain pmix-version=5.0.8");
        assert_eq!(config.prolog, CheckMode::Drain);
        assert_eq!(problems, ["pmix-version= has no effect; remove it"]);
    }

    #[test]
    fn the_command_is_found_in_the_prefix_of_the_plugin() {
        let prefix = tempfile::tempdir().unwrap();
        let file = |name: &str| {
            let path = prefix.path().canonicalize().unwrap().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(&path, "").unwrap();
            path
        };
        let program = file("bin/topobind");
        for library in ["lib/topobind/topobind.so", "lib64/slurm/topobind.so", "bin/libtopobind.so"]
        {
            assert_eq!(installed_program(&file(library)), program);
        }
    }
}
