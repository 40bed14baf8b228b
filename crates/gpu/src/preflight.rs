//! `topobind preflight`: tests the nodes of a job, and the network between them.
//!
//! [`run`] starts an [`agent`] on each node through `srun`, whose input and output carry all
//! [`messages`]. Like ports of like nodes make a rail. On each rail a search chooses who sends to whom,
//! round after round, until every port and uplink has either shown its rate or been blamed.

pub mod agent;
mod findings;
pub mod keep;
pub mod messages;
mod rails;
pub mod report;
mod search;
mod steps;
pub mod survey;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use messages::Transport;
use report::{Finding, Kind, Report};
use steps::Steps;
use topobind_node::verdict::Verdict;

/// Why there is no report.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("interrupted")]
    Interrupted,
    #[error("cannot start on the nodes: {0}")]
    NoAnswer(String),
}

pub struct Settings {
    /// The job's id.
    pub job: String,
    /// Slurm's names for the job's nodes.
    pub nodes: Vec<String>,
    /// The command, at a path that every node has.
    pub program: PathBuf,
    pub checks_gpus: bool,
    /// `None` is RDMA where the nodes have it.
    pub transport: Option<Transport>,
    /// The ports or interfaces to test. With none, the fastest are.
    pub ports: Vec<String>,
    /// How long each transfer lasts.
    pub duration: Duration,
    /// Ends the run once it is set.
    pub interrupted: Arc<AtomicBool>,
}

/// `progress` hears what is about to be done.
pub fn run(settings: &Settings, progress: &mut dyn FnMut(String)) -> Result<Report, Error> {
    let start = Instant::now();
    progress(format!("starting on {} nodes", settings.nodes.len()));
    let (mut steps, hosts) = Steps::launch(settings)?;
    let (mut findings, mut notes) = (Vec::new(), Vec::new());
    if settings.checks_gpus {
        progress("checking the GPUs".to_owned());
        let checks = steps.check_gpus()?;
        if checks.is_empty() {
            notes.push("the job has no GPU to check".to_owned());
        }
        for (node, verdict, reason) in checks.into_iter().filter(|it| it.1 != Verdict::Pass) {
            let finding =
                Finding::new(Kind::Gpu, verdict, format!("its check says {verdict}: {reason}"));
            findings.push(finding.on(&settings.nodes[node]));
        }
    }
    let mut survey =
        survey::run(&hosts, settings.transport, &settings.ports, &mut steps, progress)?;
    for (node, cause) in steps.finish()? {
        let name = &settings.nodes[node];
        survey.findings.retain(|finding| finding.node.as_ref() != Some(name));
        findings.push(Finding::new(Kind::Silent, Verdict::Fail, cause).on(name));
    }
    survey.findings.append(&mut findings);
    survey.notes.append(&mut notes);
    Ok(Report::new(&hosts, survey, start.elapsed()))
}
