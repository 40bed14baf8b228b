//! Finding and reading the definition files, and choosing an architecture's part of them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use topobind_node::syntax::{decode, read_limited};

use super::{Catalog, Definition, Error, MAX_BYTES, MAX_DEPTH, MAX_FILES, Section, tags, yaml};

/// The directories of a ROCm installation that hold definitions, and the directory itself.
const DIRECTORIES: [&str; 4] = ["", "lib/rocprofiler", "rocprofiler/lib", "share/rocprofiler-sdk"];
/// The files that make a whole set of definitions: rocprof's first, then rocprofv3's.
const SETS: [&[&str]; 3] =
    [&["metrics.xml"], &["counter_defs.yaml"], &["basic_counters.xml", "derived_counters.xml"]];

fn sets_in(root: &Path) -> impl Iterator<Item = Vec<PathBuf>> {
    let sets = DIRECTORIES.into_iter().flat_map(move |directory| {
        SETS.map(|files| Vec::from_iter(files.iter().map(|file| root.join(directory).join(file))))
    });
    sets.filter(|files| files.iter().all(|file| file.is_file()))
}

/// Each set of definitions on this machine, in the order in which to try them.
///
/// The first of the profilers' own variables that is set decides. Without one: `/opt/rocm`, then
/// `/opt/rocm-VERSION` from the newest down, then a distribution's packages in `/usr`.
pub fn installed() -> Vec<Vec<PathBuf>> {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(path) = variable("ROCP_METRICS").or_else(|| variable("ROCPROFILER_METRICS_PATH")) {
        return vec![vec![path]];
    }
    let roots = variable("ROCM_PATH").map_or_else(usual_roots, |root| vec![root]);
    roots.iter().flat_map(|root| sets_in(root)).collect()
}

fn usual_roots() -> Vec<PathBuf> {
    let version = |path: PathBuf| {
        let digits = path.file_name()?.to_str()?.strip_prefix("rocm-")?.split(['.', '-']);
        Some((Vec::from_iter(digits.map_while(|number| number.parse::<u32>().ok())), path))
    };
    let in_opt = std::fs::read_dir("/opt").into_iter().flatten().flatten();
    let versions: BTreeSet<_> = in_opt.filter_map(|entry| version(entry.path())).collect();
    let newest_first = versions.into_iter().rev().map(|(_, path)| path);
    [PathBuf::from("/opt/rocm")]
        .into_iter()
        .chain(newest_first)
        .chain([PathBuf::from("/usr")])
        .collect()
}

/// The sections of one named file and all that it includes, by name.
type Unit = HashMap<String, Vec<Section>>;

/// The definitions of every architecture, from some files.
#[derive(Debug, Default)]
pub struct Library {
    units: Vec<Unit>,
    files: usize,
    bytes: usize,
}

impl Library {
    /// Reads files of any format, or the set that a directory holds. A later definition of a name wins.
    pub fn load(paths: &[impl AsRef<Path>]) -> Result<Self, Error> {
        let mut library = Self::default();
        for path in paths.iter().map(AsRef::as_ref) {
            let no_definitions = || Error::NoDefinitions(path.to_owned());
            let files = if path.is_dir() {
                sets_in(path).next().ok_or_else(no_definitions)?
            } else {
                vec![path.to_owned()]
            };
            for file in files {
                let mut unit = Unit::new();
                library.read(&file, &mut Vec::new(), &mut unit)?;
                if unit.is_empty() {
                    return Err(no_definitions());
                }
                library.units.push(unit);
            }
        }
        Ok(library)
    }

    /// `including` holds the files that led to this one.
    fn read(
        &mut self,
        path: &Path,
        including: &mut Vec<PathBuf>,
        unit: &mut Unit,
    ) -> Result<(), Error> {
        // A pipe has no real path, and can include nothing by a relative one.
        let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        if let Some(start) = including.iter().position(|file| *file == real) {
            let names =
                including[start..].iter().chain([&real]).map(|file| file.display().to_string());
            return Err(Error::Cycle { what: "includes", names: names.collect() });
        }
        let bytes = File::open(path).and_then(|file| read_limited(file, MAX_BYTES));
        let bytes = bytes.map_err(|error| Error::Read { path: path.to_owned(), error })?;
        (self.files, self.bytes) = (self.files + 1, self.bytes + bytes.len());
        if self.files > MAX_FILES || self.bytes > MAX_BYTES {
            return Err(Error::TooLarge);
        }
        let text = decode(&bytes);
        let document = if tags::is_tags(&text) { tags::parse(&text) } else { yaml::parse(&text) };
        let document = document.map_err(|error| Error::Syntax { path: path.to_owned(), error })?;
        including.push(real);
        for file in document.includes {
            self.read(&path.with_file_name("").join(file), including, unit)?;
        }
        including.pop();
        for section in document.sections {
            unit.entry(section.name.clone()).or_default().push(section);
        }
        Ok(())
    }

    /// The names that [`catalog`](Self::catalog) takes.
    pub fn architectures(&self) -> Vec<String> {
        let names = self.units.iter().flat_map(Unit::keys);
        let names: BTreeSet<_> =
            names.filter(|name| name.starts_with("gfx") && !name.contains('_')).collect();
        names.into_iter().cloned().collect()
    }

    /// The metrics of an architecture, such as `gfx90a` or `gfx90a:sramecc+:xnack-`.
    pub fn catalog(&self, arch: &str) -> Result<Catalog, Error> {
        let arch = arch.split(':').next().unwrap_or(arch).trim().to_ascii_lowercase();
        // Only the oldest chips go by their family. A newer one has other events than its family.
        let family = match arch.as_str() {
            "gfx801" | "gfx802" | "gfx803" => "gfx8",
            "gfx900" | "gfx902" => "gfx9",
            other => other,
        };
        let is_defined = |name: &&str| self.units.iter().any(|unit| unit.contains_key(*name));
        let name = [arch.as_str(), family].into_iter().find(is_defined);
        let name = name.ok_or_else(|| Error::UnknownArch {
            arch: arch.clone(),
            known: self.architectures(),
        })?;
        let mut walk =
            Walk { units: &self.units, path: Vec::new(), done: HashSet::new(), found: Vec::new() };
        for unit in 0..self.units.len() {
            walk.visit(unit, "global")?;
            walk.visit(unit, name)?;
        }
        Ok(Catalog::new(arch.clone(), walk.found))
    }
}

/// Collects a section's definitions after those of its bases, so that its own come later and win.
struct Walk<'a> {
    units: &'a [Unit],
    path: Vec<(usize, &'a str)>,
    done: HashSet<(usize, &'a str)>,
    found: Vec<Rc<Definition>>,
}

impl<'a> Walk<'a> {
    fn visit(&mut self, unit: usize, name: &'a str) -> Result<(), Error> {
        if let Some(start) = self.path.iter().position(|step| *step == (unit, name)) {
            let names = self.path[start..].iter().map(|step| step.1).chain([name]);
            return Err(Error::Cycle { what: "bases", names: names.map(str::to_owned).collect() });
        }
        if self.path.len() > MAX_DEPTH {
            return Err(Error::TooDeep { what: "bases", from: self.path[0].1.to_owned() });
        }
        let Some(sections) = self.units[unit].get(name).filter(|_| self.done.insert((unit, name)))
        else {
            return Ok(());
        };
        self.path.push((unit, name));
        // AMD's files have sections that are their own base, to no effect.
        for base in sections
            .iter()
            .filter_map(|section| section.base.as_deref())
            .filter(|base| *base != name)
        {
            // The SDK's two files give one section name different bases, so a file's own comes first.
            let home = [unit]
                .into_iter()
                .chain(0..self.units.len())
                .find(|&home| self.units[home].contains_key(base));
            let unknown = || Error::UnknownBase { section: name.to_owned(), base: base.to_owned() };
            self.visit(home.ok_or_else(unknown)?, base)?;
        }
        self.path.pop();
        self.found.extend(sections.iter().flat_map(|section| section.definitions.iter().cloned()));
        Ok(())
    }
}
