//! Finds what would go wrong with an installation, from the files that slurmd will read next.

mod files;
mod gpus;
mod gres;
mod plugstack;
mod pmix;
mod slurm;

use std::path::Path;

use topobind::config::{CheckMode, Config};
use topobind_node::slurm::conf::SlurmConf;
use topobind_node::slurm::plugstack::Stack;

use super::findings::{Findings, Severity, Topic};

/// Examines one node's installation. `candidate` stands in for the plugstack.conf in force.
pub fn examine(conf: &SlurmConf, node: &str, candidate: Option<&Path>) -> Findings {
    let mut findings = Findings::default();
    let stack = candidate.map_or_else(|| Stack::in_force(conf), Stack::load);
    let entry = plugstack::examine(&stack, conf, &mut findings);
    let release = slurm::release(conf, entry.is_some() && candidate.is_none(), &mut findings);

    if let Some((entry, library)) = entry {
        let (config, problems) = Config::parse(&library, &entry.words);
        for problem in problems {
            findings.error(
                Topic::Plugstack,
                format!("{}: {problem}", entry.place),
                "mend or remove that word",
            );
        }
        if config.prolog == CheckMode::Drain && !entry.required {
            let message = format!(
                "{}: as optional, the plugin cannot keep a job off a node that it drains",
                entry.place
            );
            findings.error(Topic::Plugstack, message, "write required");
        }
        files::examine(conf, &library, &config, &mut findings);
        findings
            .ok_if_silent(Topic::Plugstack, format!("{} loads {}", entry.place, library.display()));
        gpus::examine(conf, node, release, &config, &mut findings);
        slurm::client_settings(release, &config, &mut findings);
        slurm::prolog(conf, &config, &mut findings);
        if files::program_is_usable(&findings) {
            pmix::examine(conf, &config, &mut findings);
        }
    }
    findings
}
