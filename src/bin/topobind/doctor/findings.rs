//! What the doctor finds, of an installation or of the hardware.

use std::fmt::{self, Display};

use serde::Serialize;

use crate::failure::Exit;

/// From the least grave to the gravest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Ok,
    /// It works, but not as well as it could.
    Warning,
    /// It could not be tried.
    Untested,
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
    Readings,
    Variables,
    Check,
    Transfers,
    Rates,
    Adapters,
}

impl Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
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

/// It displays as a line for each finding and one for its fix, each with its newline.
#[derive(Default, Serialize)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    fn add(
        &mut self,
        severity: Severity,
        topic: Topic,
        message: impl Display,
        fix: Option<String>,
    ) {
        self.0.push(Finding { severity, topic, message: message.to_string(), fix });
    }

    pub fn ok(&mut self, topic: Topic, message: impl Display) {
        self.add(Severity::Ok, topic, message, None);
    }

    pub fn warn(&mut self, topic: Topic, message: impl Display, fix: impl Display) {
        self.add(Severity::Warning, topic, message, Some(fix.to_string()));
    }

    pub fn untested(&mut self, topic: Topic, message: impl Display, fix: impl Display) {
        self.add(Severity::Untested, topic, message, Some(fix.to_string()));
    }

    pub fn error(&mut self, topic: Topic, message: impl Display, fix: impl Display) {
        self.add(Severity::Error, topic, message, Some(fix.to_string()));
    }

    /// Whether nothing has been found on the topic.
    pub fn is_silent(&self, topic: Topic) -> bool {
        self.0.iter().all(|finding| finding.topic != topic)
    }

    /// Says `message` unless something has been found on the topic.
    pub fn ok_if_silent(&mut self, topic: Topic, message: impl Display) {
        if self.is_silent(topic) {
            self.ok(topic, message);
        }
    }

    pub fn worst(&self) -> Severity {
        self.0.iter().map(|finding| finding.severity).max().unwrap_or(Severity::Ok)
    }

    /// The topics of the gravest findings, each once. None if all are ok.
    pub fn worst_topics(&self) -> Vec<Topic> {
        let (worst, mut topics) = (self.worst(), Vec::new());
        for finding in self.0.iter().filter(|it| it.severity == worst && worst != Severity::Ok) {
            if !topics.contains(&finding.topic) {
                topics.push(finding.topic);
            }
        }
        topics
    }

    pub fn exit(&self) -> Exit {
        match self.worst() {
            Severity::Ok | Severity::Warning => Exit::Done,
            Severity::Untested => Exit::Untested,
            Severity::Error => Exit::Bad,
        }
    }
}

impl Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Finding { severity, topic, message, fix } in &self.0 {
            writeln!(f, "{severity:9}{topic:11}{message}")?;
            fix.iter().try_for_each(|fix| writeln!(f, "{:20}fix: {fix}", ""))?;
        }
        Ok(())
    }
}
