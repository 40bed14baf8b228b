//! What slurm.conf says about when a SPANK prolog runs, and for how long.

use std::time::Duration;

use super::SlurmConf;

/// Those that imply `Alloc` in every release that has them. `DeferBatch` does so only in newer ones.
const AT_ALLOCATION: [&str; 5] = ["Alloc", "Contain", "X11", "RunInJob", "ForceRequeueOnFail"];

/// How long Slurm lets a prolog run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrologLimit {
    pub time: Duration,
    /// What happens then.
    pub effect: &'static str,
    /// What would give it more.
    pub cure: &'static str,
}

impl SlurmConf {
    /// Whether the prolog runs when the job is allocated, and not with its first step on the node.
    pub fn prolog_runs_at_allocation(&self) -> bool {
        AT_ALLOCATION.iter().any(|flag| self.lists("PrologFlags", flag))
    }

    /// The setting under which Slurm never calls a SPANK plugin's prolog, and what to do about it.
    pub fn prolog_obstacle(&self) -> Option<(&'static str, &'static str)> {
        let key = "PrEpPlugins";
        if self.lists("PrologFlags", "RunInJob") {
            Some((
                "with PrologFlags=RunInJob Slurm runs no SPANK prolog, so no job's GPUs are checked",
                "remove that flag, or set prolog=off and run topobind check from Prolog=",
            ))
        } else if self.get(key).is_some()
            && !self.lists(key, "prep/script")
            && !self.lists(key, "script")
        {
            Some((
                "without prep/script in PrEpPlugins Slurm runs no prolog, so no job's GPUs are checked",
                "add it to that list",
            ))
        } else {
            None
        }
    }

    /// The first limit that a slow prolog would meet.
    pub fn prolog_limit(&self) -> Option<PrologLimit> {
        let drain = |key, cure| {
            Some(PrologLimit { time: self.seconds(key)?, effect: "Slurm drains the node", cure })
        };
        let timeout = drain("PrologTimeout", "raise PrologTimeout")
            .or_else(|| drain("PrologEpilogTimeout", "raise PrologEpilogTimeout"));
        if self.prolog_runs_at_allocation() {
            return timeout;
        }
        let launch = PrologLimit {
            time: 2 * self.seconds("MessageTimeout").unwrap_or(Duration::from_secs(10)),
            effect: "srun gives up (twice MessageTimeout)",
            cure: "set PrologFlags=Alloc",
        };
        timeout.into_iter().chain([launch]).min_by_key(|limit| limit.time)
    }

    /// How long an epilog may take before Slurm drains the node.
    pub fn epilog_limit(&self) -> Option<Duration> {
        self.seconds("EpilogTimeout").or_else(|| self.seconds("PrologEpilogTimeout"))
    }

    fn seconds(&self, key: &str) -> Option<Duration> {
        let seconds: u16 = self.get(key)?.parse().ok()?;
        (seconds > 0).then(|| Duration::from_secs(seconds.into()))
    }
}
