//! What `check --json` prints and `compare` reads.

use serde::{Deserialize, Serialize};
use topobind_node::topology::{GpuIndex, PciAddress};
pub use topobind_node::verdict::Kind;
use topobind_node::verdict::{Summary, Verdict, one_line};

use super::subject::Subject;

/// The most characters of a text in a report, so that its line stays within what `srun` keeps whole.
pub(super) const TEXT_LIMIT: usize = 280;

/// A whole check.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub summary: Summary,
    /// When it ended, in seconds since 1970.
    pub time: u64,
    pub seconds: f64,
    pub backend: Option<String>,
    /// How many GPUs the node has, tested or not.
    pub node_gpus: usize,
    /// Those that were to be tested.
    #[serde(skip)]
    pub gpus: Vec<GpuEntry>,
    #[serde(skip)]
    pub ports: Vec<PortEntry>,
    #[serde(skip)]
    pub transfers: Vec<TransferEntry>,
    #[serde(skip)]
    pub loopback: Vec<LoopbackEntry>,
    #[serde(skip)]
    pub findings: Vec<Finding>,
    /// What was not tested, and why.
    #[serde(skip)]
    pub untested: Vec<String>,
    /// What is worth knowing and changes no verdict.
    #[serde(skip)]
    pub notes: Vec<String>,
    /// What went wrong beside the test, such as damaged state.
    #[serde(skip)]
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuEntry {
    pub index: GpuIndex,
    pub pci: Option<PciAddress>,
    pub uuid: Option<String>,
    pub model: Option<String>,
    /// Its PCIe link under load, such as `16 GT/s x16`.
    pub pcie: Option<String>,
    /// How many of its NVLinks are up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nvlinks: Option<u32>,
}

#[derive(Clone, Debug, Serialize)]
pub struct TransferEntry {
    pub src: String,
    pub exe: String,
    pub dst: String,
    pub round: usize,
    /// The best of its runs. `None` if none ended well.
    pub gbps: Option<f64>,
    /// `None` if its speed is not judged.
    pub expected: Option<f64>,
    pub runs: usize,
    /// Whether it is between two GPUs that only PCIe joins. Such a copy shares its path with others.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub over_pcie: bool,
    #[serde(skip)]
    pub link: Subject,
    /// It as a line of a config for `topobind sweep`.
    #[serde(skip)]
    pub replay: String,
}

/// A network port that is up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortEntry {
    pub name: String,
    pub mbits: Option<u32>,
}

/// An adapter that was to write to itself.
#[derive(Clone, Debug, Serialize)]
pub struct LoopbackEntry {
    pub name: String,
    /// The GPU whose memory it used.
    pub gpu: Option<GpuIndex>,
    /// In the slower direction. `None` unless the right data arrived.
    pub gbps: Option<f64>,
}

impl LoopbackEntry {
    /// What it did, if that went well.
    pub fn verified(&self) -> Option<String> {
        let memory = self.gpu.map_or("host memory".to_owned(), |gpu| format!("GPU {gpu}"));
        Some(format!(
            "{} loops verified data to and from {memory} at {} GB/s",
            self.name,
            rate(self.gbps?)
        ))
    }
}

/// One thing that is wrong.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub kind: Kind,
    /// Its finer name, such as `xid:63`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub code: String,
    /// `gpus` and `part` in JSON.
    #[serde(flatten, serialize_with = "subject_fields")]
    pub subject: Subject,
    /// `Warn` or `Fail`.
    pub verdict: Verdict,
    /// The share of the expected rate that is left.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<f64>,
    /// For an error from before the check: the last job that held the GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<u32>,
    pub text: String,
    #[serde(skip)]
    pub origin: Origin,
    /// Whether it drains the node whatever the limit.
    #[serde(skip)]
    pub is_damage: bool,
}

/// How a finding is known, and so what ends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// Each look at its part shows it anew.
    Reading,
    /// Only a test that moves data shows it.
    Transfer,
    /// It has this number in the node's record.
    Event(u32),
    /// The record has it, for as long as the count rises.
    Rate,
}

fn subject_fields<S: serde::Serializer>(subject: &Subject, to: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Fields {
        gpus: Vec<GpuIndex>,
        part: &'static str,
    }
    let part = match subject {
        Subject::Gpu(_) => "gpu",
        Subject::Link(..) => "link",
        Subject::HostLink(_) => "host-link",
        Subject::Port(_) => "port",
        Subject::Node => "node",
    };
    Fields { gpus: subject.gpus(), part }.serialize(to)
}

impl Finding {
    pub fn new(kind: Kind, subject: Subject, fails: bool, text: &str) -> Self {
        let verdict = if fails { Verdict::Fail } else { Verdict::Warn };
        let (code, text, origin) = (String::new(), one_line(text, TEXT_LIMIT), Origin::Transfer);
        Self {
            kind,
            code,
            subject,
            verdict,
            share: None,
            job: None,
            text,
            origin,
            is_damage: false,
        }
    }

    pub(crate) fn with_share(self, share: f64) -> Self {
        Self { share: Some(rounded(share)), ..self }
    }
}

/// To three decimals, which is more than a measurement holds.
pub(crate) fn rounded(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}

/// A rate in GB/s without its unit, to the figures that matter.
pub fn rate(gbps: f64) -> String {
    format!("{gbps:.0$}", usize::from(gbps < 20.0) + usize::from(gbps < 1.0))
}

impl Report {
    /// JSON in short lines, each of which names the node.
    ///
    /// `srun` merges the output of its tasks line by line, and cuts lines at 1,024 bytes. In this
    /// form the reports of a whole cluster can share one stream, and `compare` sorts them out.
    pub fn to_json(&self) -> serde_json::Result<String> {
        #[derive(Serialize)]
        struct Text<'a> {
            text: &'a str,
        }
        fn texts(list: &[String]) -> impl Iterator<Item = Text<'_>> {
            list.iter().map(|text| Text { text })
        }
        let mut json = serde_json::to_string(self)?;
        json.pop();
        self.append("findings", &self.findings, &mut json)?;
        self.append("untested", texts(&self.untested), &mut json)?;
        self.append("notes", texts(&self.notes), &mut json)?;
        let warnings: Vec<String> = self.warnings.iter().map(|x| one_line(x, TEXT_LIMIT)).collect();
        self.append("warnings", texts(&warnings), &mut json)?;
        self.append("gpus", &self.gpus, &mut json)?;
        self.append("ports", &self.ports, &mut json)?;
        self.append("loopback", &self.loopback, &mut json)?;
        self.append("transfers", &self.transfers, &mut json)?;
        Ok(json + "}")
    }

    fn append<T: Serialize>(
        &self,
        key: &str,
        items: impl IntoIterator<Item = T>,
        json: &mut String,
    ) -> serde_json::Result<()> {
        #[derive(Serialize)]
        struct Named<'a, T> {
            node: &'a str,
            #[serde(flatten)]
            item: T,
        }
        json.push_str(&format!(",\"{key}\":["));
        for (place, item) in items.into_iter().enumerate() {
            json.push_str(if place == 0 { "\n" } else { ",\n" });
            json.push_str(&serde_json::to_string(&Named { node: &self.summary.node, item })?);
        }
        json.push(']');
        Ok(())
    }

    /// The transfers behind the findings, as a config for `topobind sweep`: each alone, as a test.
    pub fn replay(&self) -> String {
        let Summary { node, verdict, reason, .. } = &self.summary;
        let mut config = format!("# topobind check of {node}: {verdict}: {reason}\n");
        for finding in &self.findings {
            config.push_str(&format!("## {}\n", finding.text));
            let behind = |transfer: &&TransferEntry| match finding.subject {
                Subject::Gpu(gpu) => transfer.link.touches(gpu),
                link => transfer.link == link,
            };
            config.extend(self.transfers.iter().filter(behind).map(|x| format!("{}\n", x.replay)));
        }
        config
    }
}
