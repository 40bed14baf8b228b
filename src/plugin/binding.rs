//! Slurm's spellings of a GPU binding, and `topo`'s place in them.
//!
//! Slurm refuses the word `topo`, but compares its own keywords by prefix: it takes `none,topo:...`
//! for `none`, and carries the whole text through allocations, het components and inner steps.

use crate::gpu_bind::{Request, RequestError};

/// The plugin's own option, for a Slurm that no longer lets `none,topo` through.
pub const OPTION: &str = "gpu-topo";

/// What `srun` puts in place of a binding that Slurm only implied, when `topo` takes over. It is
/// not `none,topo`, which a step started from this one would take for its user's choice.
pub const LIFTED: &str = "none,implied";

/// The two forms in which Slurm takes a binding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// `closest`, as for `--gpu-bind`.
    Gpu,
    /// `gres/gpu:closest+gres/nic:closest`, as for `--tres-bind`; before Slurm 23.11, `gpu:closest`.
    Tres,
}

/// How the GPUs of a step are to be bound.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(clippy::large_enum_variant, reason = "a command has only a few")]
pub enum Binding {
    /// Nothing is said about them.
    Absent,
    /// Slurm's `none`.
    None,
    Topo(Request),
    /// [`LIFTED`].
    Lifted,
    /// Slurm's `per_task:N`, in just the spelling that `--gpus-per-task` implies.
    PerTask(usize),
    /// Another of Slurm's own ways.
    Other,
}

impl Form {
    /// The GPU part of a binding, as a slice of it.
    fn gpu_part(self, text: &str) -> Option<&str> {
        match self {
            Self::Gpu => Some(text),
            Self::Tres => text
                .split('+')
                .find_map(|part| part.strip_prefix("gres/").unwrap_or(part).strip_prefix("gpu:")),
        }
    }

    pub fn read(self, text: &str) -> Result<Binding, RequestError> {
        let Some(part) = self.gpu_part(text) else { return Ok(Binding::Absent) };
        let plain = after("verbose,", part.trim()).unwrap_or(part.trim());
        Ok(if after("topo", after("none,", plain).unwrap_or(plain)).is_some() {
            Binding::Topo(part.parse()?)
        } else if plain.eq_ignore_ascii_case("none") {
            Binding::None
        } else if part == LIFTED {
            Binding::Lifted
        } else if let Some(Ok(count)) = part.strip_prefix("per_task:").map(str::parse) {
            Binding::PerTask(count)
        } else {
            Binding::Other
        })
    }

    /// The same binding as Slurm accepts it, if it asks for `topo`.
    pub fn rewrite(self, text: &str) -> Result<Option<String>, RequestError> {
        let Binding::Topo(mut request) = self.read(text)? else { return Ok(None) };
        // As a prefix, `verbose` would make Slurm report the `none` that it takes this for.
        let verbose = if std::mem::take(&mut request.verbose) { ":verbose" } else { "" };
        Ok(self.replace(text, &format!("none,{request}{verbose}")))
    }

    /// The binding with another GPU part, if it has one.
    pub fn replace(self, text: &str, new: &str) -> Option<String> {
        let old = self.gpu_part(text)?;
        let start = old.as_ptr().addr() - text.as_ptr().addr();
        Some(format!("{}{new}{}", &text[..start], &text[start + old.len()..]))
    }

    /// Whether the binding asks for `topo` in a way that Slurm refuses.
    pub fn is_bare_topo(self, text: &str) -> bool {
        self.gpu_part(text)
            .is_some_and(|part| after("topo", after("verbose,", part).unwrap_or(part)).is_some())
    }
}

/// What follows a prefix, which is compared without regard to case, as Slurm does.
fn after<'a>(prefix: &str, text: &'a str) -> Option<&'a str> {
    let (head, rest) = text.split_at_checked(prefix.len())?;
    head.eq_ignore_ascii_case(prefix).then_some(rest)
}

/// The GPUs a task in the value of `--gpus-per-task` (`2`, `a100:1,v100:1`) or, where Slurm has
/// folded it into that, of `--tres-per-task` (`cpu=8,gres/gpu:a100=2`).
pub fn gpus_per_task(form: Form, text: &str) -> Option<usize> {
    let about_gpus = |item: &&str| {
        let name = item.strip_prefix("gres/gpu").or(item.strip_prefix("gres:gpu"));
        form == Form::Gpu || name.is_some_and(|rest| rest.starts_with([':', '=']))
    };
    let mut counts =
        text.split(',').filter(about_gpus).map(|item| item.rsplit([':', '=']).next()?.parse().ok());
    counts.try_fold(0usize, |sum, count| sum.checked_add(count?)).filter(|sum| *sum > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn topo_is_hidden_behind_none_and_all_else_stays() {
        for (form, text, rewritten) in [
            (Form::Gpu, "topo", Some("none,topo")),
            (Form::Gpu, "Verbose,TOPO:gpus=2", Some("none,topo:gpus=2:verbose")),
            (Form::Gpu, "none,topo:verbose", Some("none,topo:verbose")),
            (Form::Gpu, "verbose,closest", None),
            (Form::Gpu, "none", None),
            (
                Form::Tres,
                "gres/nic:closest+gres/gpu:topo+gres/x:none",
                Some("gres/nic:closest+gres/gpu:none,topo+gres/x:none"),
            ),
            (Form::Tres, "gres/nic:topo", None),
        ] {
            assert_eq!(form.rewrite(text).unwrap().as_deref(), rewritten, "{text}");
        }
        assert!(Form::Gpu.rewrite("topology").is_err());
    }

    #[test]
    fn gpus_a_task_are_summed_over_their_types() {
        assert_eq!(gpus_per_task(Form::Gpu, "a100:1,v100:2"), Some(3));
        assert_eq!(gpus_per_task(Form::Tres, "cpu=8,gres/gpu:a100=2,gres/gpumem=9"), Some(2));
        assert_eq!(gpus_per_task(Form::Tres, "cpu=8"), None);
        assert_eq!(gpus_per_task(Form::Gpu, "many"), None);
    }
}
