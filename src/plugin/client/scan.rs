//! Finds the bindings among a client's arguments, and never those of the user's program.
//!
//! It follows `getopt_long`. Past a word that may be either an option's value or the program,
//! it looks no further.

use crate::plugin::binding::{Form, OPTION};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Client {
    Srun,
    Sbatch,
    Salloc,
}

impl Client {
    pub fn name(self) -> &'static str {
        match self {
            Self::Srun => "srun",
            Self::Sbatch => "sbatch",
            Self::Salloc => "salloc",
        }
    }

    fn prefix(self) -> &'static str {
        match self {
            Self::Srun => "SLURM_",
            Self::Sbatch => "SBATCH_",
            Self::Salloc => "SALLOC_",
        }
    }

    /// The form of the binding in a variable, if this client takes one from it.
    pub fn form_of_variable(self, name: &str) -> Option<Form> {
        let (kind, suffix) = name.strip_prefix(self.prefix())?.split_once("_BIND")?;
        let per_group = suffix.starts_with("_HET_GROUP_") || suffix.starts_with("_PACK_GROUP_");
        match kind {
            _ if !suffix.is_empty() && !per_group => None,
            "GPU" => Some(Form::Gpu),
            "TRES" => Some(Form::Tres),
            _ => None,
        }
    }

    /// The variables that bind a het component, in the order in which the client reads them.
    pub fn variables(self, group: usize) -> Vec<(Form, String)> {
        let names = |(form, kind)| {
            let name = format!("{}{kind}_BIND", self.prefix());
            [(form, name.clone()), (form, format!("{name}_HET_GROUP_{group}"))]
        };
        [(Form::Gpu, "GPU"), (Form::Tres, "TRES")].into_iter().flat_map(names).collect()
    }
}

/// What follows an option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takes {
    Nothing,
    /// A value, in the same word or the next.
    Value,
    /// Perhaps a value, in the same word.
    AttachedValue,
}

/// The options that are known. Others may exist.
pub struct Options {
    /// As for `getopt`.
    short: String,
    long: Vec<(String, Takes)>,
}

impl Options {
    pub fn new(short: &str, long: Vec<(String, Takes)>) -> Self {
        Self { short: short.trim_start_matches('+').to_owned(), long }
    }

    /// For when the client's own table cannot be had: the usual options that take a value in every
    /// client that has them. Flags need no entry, since a word after one ends the scan anyway.
    pub fn common() -> Self {
        let long = "account acctg-freq array begin chdir clusters comment constraint core-spec cores-per-socket \
                    cpu-bind cpu-freq cpus-per-gpu cpus-per-task deadline dependency distribution epilog error \
                    exclude export gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket gpus-per-task gres \
                    gres-flags het-group hint input job-name jobid licenses mail-type mail-user mem mem-bind \
                    mem-per-cpu mem-per-gpu mincpus mpi network nodelist nodes ntasks ntasks-per-core \
                    ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode output partition prefer priority \
                    prolog qos reservation segment signal sockets-per-node switches task-epilog task-prolog \
                    threads-per-core time time-min tmp tres-bind tres-per-task wrap";
        let mut long: Vec<_> =
            long.split_whitespace().map(|name| (name.to_owned(), Takes::Value)).collect();
        long.push((OPTION.to_owned(), Takes::AttachedValue));
        Self::new("A:a:B:b:C:c:D:d:e:G:i:J:L:M:m:N:n:o:p:q:S:t:w:x:", long)
    }

    /// The option of this name, or the only one that it abbreviates.
    fn long(&self, name: &str) -> Option<(&str, Takes)> {
        let mut longer = self.long.iter().filter(|(full, _)| full.starts_with(name));
        let exact = self.long.iter().find(|(full, _)| full == name);
        let (full, takes) = exact.or_else(|| longer.next().filter(|_| longer.next().is_none()))?;
        Some((full, *takes))
    }

    /// Whether a word of short options takes the next word as its value. `None` if not known.
    fn short_takes_next(&self, letters: &str) -> Option<bool> {
        for (at, letter) in letters.char_indices() {
            let (_, marks) = self.short.split_once(letter).filter(|_| letter != ':')?;
            if marks.starts_with(':') {
                return Some(!marks.starts_with("::") && at + letter.len_utf8() == letters.len());
            }
        }
        Some(false)
    }
}

/// The value of a `--gpu-bind` or `--tres-bind`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    pub form: Form,
    pub word: usize,
    /// Where in the word the value starts.
    pub start: usize,
    pub component: usize,
}

#[derive(Debug, Default)]
pub struct Scan {
    pub bindings: Vec<Found>,
    /// Each `--cpu-bind`, with its component.
    pub cpu_binds: Vec<(usize, String)>,
    /// Each `--gpus-per-task`, with its component.
    pub gpus_per_task: Vec<(usize, String)>,
    /// Whether `--gpu-topo` is among the options.
    pub has_option: bool,
    /// The word at which the options of the last component end: the program or script.
    pub operand: Option<usize>,
}

impl Scan {
    /// Scans the options from `words[at]` on, and gives the place of the first word that is not
    /// known to be one, or the value of one.
    fn component(
        &mut self,
        options: &Options,
        words: &[String],
        mut at: usize,
        component: usize,
    ) -> usize {
        while let Some(word) = words.get(at).filter(|word| word.starts_with('-') && *word != "-") {
            if word == "--" {
                return at + 1;
            }
            let Some(long) = word.strip_prefix("--") else {
                // If an unknown option has a value in the next word, the scan ends there.
                at += 1 + usize::from(options.short_takes_next(&word[1..]).unwrap_or(false));
                continue;
            };
            let (name, attached) =
                long.split_once('=').map_or((long, false), |(name, _)| (name, true));
            let (full, takes) = options.long(name).unwrap_or(("", Takes::Nothing));
            let next = takes == Takes::Value && !attached;
            let (word, start) = if next { (at + 1, 0) } else { (at, name.len() + "--=".len()) };
            let value = || (component, words[word].get(start..).unwrap_or_default().to_owned());
            match full {
                _ if word == words.len() => {}
                "gpu-bind" => self.bindings.push(Found { form: Form::Gpu, word, start, component }),
                "tres-bind" => {
                    self.bindings.push(Found { form: Form::Tres, word, start, component })
                }
                "cpu-bind" | "cpu_bind" => self.cpu_binds.push(value()),
                "gpus-per-task" => self.gpus_per_task.push(value()),
                OPTION => self.has_option = true,
                _ => {}
            }
            at = word + 1;
        }
        at.min(words.len())
    }
}

/// Scans a client's arguments, its own name first.
pub fn scan(client: Client, options: &Options, words: &[String]) -> Scan {
    let mut scan = Scan::default();
    let mut start = 1;
    for component in 0.. {
        let end = scan.component(options, words, start, component);
        scan.operand = (end < words.len()).then_some(end);
        // Each of srun's components has a program. The others have one, after the last component.
        let reach = if client == Client::Srun { words.len() } else { 1 };
        match words[end..].iter().take(reach).position(|word| word == ":") {
            Some(offset) => start = end + offset + 1,
            None => break,
        }
    }
    scan
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The values found without the client's own table. With it, the tests on real Slurm apply.
    fn values(client: Client, line: &str) -> Vec<String> {
        let words: Vec<String> = line.split(' ').map(str::to_owned).collect();
        let found = scan(client, &Options::common(), &words).bindings;
        found
            .iter()
            .map(|found| format!("{}:{}", found.component, &words[found.word][found.start..]))
            .collect()
    }

    #[test]
    fn the_careful_scan_finds_the_usual_spellings() {
        for line in [
            "srun --gpu-bind=topo app",
            "srun -n 4 -c16 --exclusive -l --gpu-bind topo app",
            "srun --ntasks 4 --unheard-of=1 --gpu-b=topo app --gpu-bind=mine",
            "srun --comment --gpu-bind=no --gpu-bind=topo app",
        ] {
            assert_eq!(values(Client::Srun, line), ["0:topo"], "{line}");
        }
    }

    #[test]
    fn the_careful_scan_never_reaches_the_programs_arguments() {
        for line in [
            "srun app --gpu-bind=topo",
            "srun -l app --gpu-bind=topo",
            "srun --exclusive app --gpu-bind=topo",
            "srun --unheard-of maybe-a-value --gpu-bind=topo",
            "srun -n4 -- --gpu-bind=topo",
            "srun --gpu-topo app --gpu-bind=topo",
            "srun --gpu-bind",
        ] {
            assert_eq!(values(Client::Srun, line), [""; 0], "{line}");
        }
    }

    #[test]
    fn a_colon_starts_a_component_only_where_the_client_says_so() {
        let line = "client --gpu-bind=a : --gpu-bind=b app : --gpu-bind=c";
        assert_eq!(values(Client::Srun, line), ["0:a", "1:b", "2:c"]);
        assert_eq!(values(Client::Salloc, line), ["0:a", "1:b"]);
    }

    proptest! {
        #[test]
        fn any_words_give_places_inside_them(
            words in prop::collection::vec("(-|--|:|=|é|n|gpu-b|gpu-bind|gpu-topo|x){0,4}", 0..8),
        ) {
            for found in scan(Client::Srun, &Options::common(), &words).bindings {
                prop_assert!(words[found.word].is_char_boundary(found.start));
            }
        }
    }
}
