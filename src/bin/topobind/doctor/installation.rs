//! Finds what would go wrong with an installation, from the files that slurmd will read next.

mod files;
mod gpus;
mod gres;
mod plugstack;
mod pmix;
mod slurm;

use std::fmt::Display;
use std::path::Path;

use serde::Serialize;
use topobind::config::{CheckMode, Config};
use topobind_node::slurm::conf::SlurmConf;
use topobind_node::slurm::plugstack::Stack;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Ok,
    /// It works, but not as well as it could.
    Warning,
    /// It will not work, or is not safe.
    Error,
}

/// What a finding is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Topic {
    Release,
    Plugstack,
    Program,
    State,
    Topology,
    Gres,
    Runtime,
    Prolog,
    Pmix,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub topic: Topic,
    pub message: String,
    /// What to do. Only a finding that is ok has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn ok(&mut self, topic: Topic, message: impl Display) {
        self.0.push(Finding {
            severity: Severity::Ok,
            topic,
            message: message.to_string(),
            fix: None,
        });
    }

    fn warn(&mut self, topic: Topic, message: impl Display, fix: impl Display) {
        let (message, fix) = (message.to_string(), Some(fix.to_string()));
        self.0.push(Finding { severity: Severity::Warning, topic, message, fix });
    }

    fn error(&mut self, topic: Topic, message: impl Display, fix: impl Display) {
        let (message, fix) = (message.to_string(), Some(fix.to_string()));
        self.0.push(Finding { severity: Severity::Error, topic, message, fix });
    }

    /// Says `message` unless something has been found on the topic.
    fn ok_if_silent(&mut self, topic: Topic, message: impl Display) {
        if self.0.iter().all(|finding| finding.topic != topic) {
            self.ok(topic, message);
        }
    }
}

/// Examines one node's installation. `candidate` stands in for the plugstack.conf in force.
pub fn examine(conf: &SlurmConf, node: &str, candidate: Option<&Path>) -> Vec<Finding> {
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
    findings.0
}
