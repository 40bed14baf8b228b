//! What sets a node apart from its like.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Serialize;
use topobind_node::topology::{GpuIndex, PciAddress};
use topobind_node::verdict::Verdict;

use super::medians::usual_ports;
use super::{Fleet, Hardware, Node};
use crate::check::report::{Finding, Kind, rate, rounded};
use crate::check::subject::{Subject, blame};

/// The most findings that are listed for one node.
const FINDING_LIMIT: usize = 16;

/// The result of `topobind compare`.
#[derive(Debug, Serialize)]
pub struct Comparison {
    pub version: u32,
    /// Whether any report was.
    pub simulated: bool,
    pub reports: usize,
    /// The nodes that stand out, or whose own check did not pass.
    pub odd: Vec<OddNode>,
    /// The nodes that share no measured transfer with another of their kind.
    pub uncompared: Vec<String>,
    /// The nodes that were expected and sent no report.
    pub silent: Vec<String>,
    /// Those whose newest report is too old to count.
    pub outdated: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct OddNode {
    pub node: String,
    /// That of its own check.
    pub verdict: Verdict,
    pub reason: String,
    /// What is wrong with the node as a whole, rather than with a part.
    pub whole: Option<String>,
    pub findings: Vec<Finding>,
}

impl OddNode {
    /// Whether it differs from its like.
    pub fn stands_out(&self) -> bool {
        self.whole.is_some() || !self.findings.is_empty()
    }
}

/// The median of sorted rates, with one that is equal to `own` left out.
fn median_of_others(sorted: &[f32], own: f32) -> Option<f64> {
    let place = sorted.partition_point(|rate| *rate < own);
    let count = sorted.len().checked_sub(1).filter(|count| *count > 0)?;
    let at = |index: usize| f64::from(sorted[index + usize::from(index >= place)]);
    Some((at((count - 1) / 2) + at(count / 2)) / 2.0)
}

/// A measured rate, that of the like nodes, and whether it is between GPUs that only PCIe joins.
#[derive(Clone, Copy)]
struct Rates(f64, f64, bool);

impl Rates {
    fn share(self) -> f64 {
        self.0 / self.1
    }
}

/// Nodes that tested the same GPUs of the same hardware run the same transfers.
type Plan = (usize, Vec<GpuIndex>);

/// What is usual in the fleet.
struct FleetStatistics<'a> {
    fleet: &'a Fleet,
    /// The sorted rates of each series.
    rates: Vec<Vec<f32>>,
    /// The series that most nodes of a plan have.
    transfers: HashMap<Plan, Vec<u32>>,
    /// The most common number of GPUs of each model, by the hardware without that number.
    gpu_counts: HashMap<Hardware, usize>,
    /// What is usual on each kind of hardware.
    kinds: BTreeMap<usize, Usual>,
}

struct Usual {
    nodes: usize,
    /// How many GPUs most of the nodes have tested.
    tested: usize,
    ports: BTreeMap<u32, Option<u32>>,
}

impl Node {
    fn plan(&self) -> Plan {
        (self.hardware, self.gpus.iter().map(|gpu| gpu.index).collect())
    }

    fn pci(&self, gpu: GpuIndex) -> Option<PciAddress> {
        self.gpus[self.gpus.binary_search_by_key(&gpu, |gpu| gpu.index).ok()?].pci
    }

    /// Whether its list of transfers says which links it has.
    fn lists_its_links(&self) -> bool {
        matches!(self.verdict, Verdict::Pass | Verdict::Warn) && !self.gpus.is_empty()
    }
}

impl<'a> FleetStatistics<'a> {
    fn of(fleet: &'a Fleet) -> Self {
        let mut rates = vec![Vec::new(); fleet.series.values.len()];
        let mut plans: HashMap<Plan, (usize, HashMap<u32, usize>)> = HashMap::new();
        let mut sizes = vec![0; fleet.hardware.values.len()];
        for node in &fleet.nodes {
            sizes[node.hardware] += 1;
            node.rates.iter().for_each(|(series, gbps)| rates[*series as usize].extend(*gbps));
            if node.lists_its_links() {
                let (nodes, seen) = plans.entry(node.plan()).or_default();
                *nodes += 1;
                // Whether GPUs on PCIe have peer access is up to the board.
                let wired = node
                    .rates
                    .iter()
                    .filter(|(series, _)| !fleet.series.values[*series as usize].over_pcie);
                wired.for_each(|(series, _)| *seen.entry(*series).or_default() += 1);
            }
        }
        rates.iter_mut().for_each(|rates| rates.sort_by(f32::total_cmp));
        let transfers = plans.into_iter().map(|(plan, (nodes, seen))| {
            let usual = seen.into_iter().filter(|(_, count)| 2 * count > nodes);
            (plan, usual.map(|(series, _)| series).collect())
        });
        // Rising, so that the most common count is entered last.
        let mut kinds: Vec<_> = sizes.into_iter().zip(&fleet.hardware.values).collect();
        kinds.sort_by_key(|(nodes, hardware)| (*nodes, hardware.gpu_count));
        let gpu_counts = kinds.into_iter().filter_map(|(_, hardware)| {
            Some((Hardware { gpu_count: None, ..hardware.clone() }, hardware.gpu_count?))
        });
        let usual = |(hardware, nodes): (usize, Vec<&Node>)| {
            let mut tested = Vec::from_iter(nodes.iter().map(|node| node.gpus.len()));
            tested.sort_unstable();
            (
                hardware,
                Usual {
                    nodes: nodes.len(),
                    tested: tested[(tested.len() - 1) / 2],
                    ports: usual_ports(&nodes),
                },
            )
        };
        let kinds = Fleet::by_kind(fleet.nodes.iter()).into_iter().map(usual).collect();
        Self {
            fleet,
            rates,
            transfers: transfers.collect(),
            gpu_counts: gpu_counts.collect(),
            kinds,
        }
    }

    fn link(&self, series: u32) -> Subject {
        self.fleet.series.values[series as usize].route.link()
    }

    /// Each link that can be compared, in its worse direction.
    fn links(&self, node: &Node) -> BTreeMap<Subject, Rates> {
        let mut links = BTreeMap::new();
        for (series, own) in node.rates.iter().filter_map(|(series, own)| Some((*series, (*own)?)))
        {
            let usual = median_of_others(&self.rates[series as usize], own);
            if let Some(rates) = usual
                .filter(|usual| *usual > 0.0)
                .map(|x| Rates(own.into(), x, self.fleet.series.values[series as usize].over_pcie))
            {
                let worst = links.entry(self.link(series)).or_insert(rates);
                if rates.share() < worst.share() {
                    *worst = rates;
                }
            }
        }
        links
    }

    /// The links that most of its like have, and the node lacks.
    fn lost(&self, node: &Node, links: &BTreeMap<Subject, Rates>) -> Vec<Finding> {
        let usual = self.transfers.get(&node.plan()).filter(|_| node.lists_its_links());
        let lacks = |series: &&u32| node.rates.binary_search_by_key(*series, |x| x.0).is_err();
        let lost = usual.into_iter().flatten().filter(lacks).map(|series| self.link(*series));
        // A link that the node measured with another executor is there.
        let wired = node.rates.iter().filter(|x| !self.fleet.series.values[x.0 as usize].over_pcie);
        let listed: BTreeSet<Subject> = wired.map(|x| self.link(x.0)).collect();
        let lost: BTreeSet<Subject> = lost.filter(|link| !listed.contains(link)).collect();
        let finding = |(who, _): (Subject, _)| {
            let what = if matches!(who, Subject::Gpu(_)) {
                "lacks links that"
            } else {
                "is absent, which"
            };
            let text = format!("{} {what} like nodes have", who.name(|gpu| node.pci(gpu)));
            Finding::new(Kind::Link, who, false, &text)
        };
        blame(&lost, &links.keys().copied().filter(|link| listed.contains(link)).collect())
            .into_iter()
            .map(finding)
            .collect()
    }

    /// Fewer GPUs than the usual number. Several nodes that are far short of it are of another kind.
    fn short_of_gpus(&self, node: &Node) -> Option<String> {
        let (hardware, kind) =
            (&self.fleet.hardware.values[node.hardware], &self.kinds[&node.hardware]);
        if (1..kind.tested).contains(&node.gpus.len()) {
            return Some(format!(
                "{} GPUs in its report, like nodes {}",
                node.gpus.len(),
                kind.tested
            ));
        }
        let usual = *self.gpu_counts.get(&Hardware { gpu_count: None, ..hardware.clone() })?;
        let least = if kind.nodes > 1 { usual - usual / 4 } else { 0 };
        let count = hardware.gpu_count.filter(|count| (least..usual).contains(count))?;
        Some(format!("{count} GPUs, like nodes {usual}"))
    }

    /// The ports that are up on most of its like, and down or slower on this node.
    fn ports(&self, node: &Node, threshold: f64) -> Vec<Finding> {
        let Some(own) = &node.ports else { return Vec::new() };
        let finding = |(name, usual): (&u32, &Option<u32>)| {
            let what = match own.iter().find(|(other, _)| other == name) {
                None => "is not up, as it is on like nodes".to_owned(),
                Some((_, mbits)) => {
                    let (own, usual) = (f64::from((*mbits)?) / 1e3, f64::from((*usual)?) / 1e3);
                    (own < threshold * usual).then(|| format!("{own} Gb/s, like nodes {usual}"))?
                }
            };
            let text = format!("port {} {what}", self.fleet.port_names.values[*name as usize]);
            Some(Finding::new(Kind::Network, Subject::Node, false, &text))
        };
        self.kinds[&node.hardware].ports.iter().filter_map(finding).collect()
    }

    fn examine(&self, node: &Node, links: &BTreeMap<Subject, Rates>, threshold: f64) -> OddNode {
        // Copies over PCIe share their paths, and so vary more.
        let is_slow = |it: Rates| it.share() < if it.2 { threshold * threshold } else { threshold };
        let (slow, mut well): (BTreeSet<Subject>, _) =
            links.keys().partition(|link| is_slow(links[link]));
        well.retain(|link| !links[link].2);
        let mut whole = self.short_of_gpus(node);
        let mut findings = self.lost(node, links);
        // Copies that go another way for want of a link are slow for that cause.
        let is_explained = |link: &Subject| {
            findings.iter().any(|it| matches!(it.subject, Subject::Gpu(gpu) if link.touches(gpu)))
        };
        let slow: BTreeSet<Subject> =
            slow.into_iter().filter(|link| !links[link].2 || !is_explained(link)).collect();
        findings.extend(self.ports(node, threshold));
        if well.is_empty() && slow.len() > 2 {
            let best =
                slow.iter().map(|link| links[link]).map(|rates| rates.share()).fold(0.0, f64::max);
            whole =
                Some(format!("every link at {:.0}% or less of like nodes", 100.0 * rounded(best)));
        } else {
            for (who, explained) in blame(&slow, &well) {
                let rates = explained.iter().map(|link| links[link]);
                let Some(worst) = rates.min_by(|a, b| a.share().total_cmp(&b.share())) else {
                    continue;
                };
                let all =
                    if matches!(who, Subject::Gpu(_)) { " slow on all links, worst" } else { "" };
                let name = who.name(|gpu| node.pci(gpu));
                let text =
                    format!("{name}{all} {} GB/s, like nodes {}", rate(worst.0), rate(worst.1));
                findings
                    .push(Finding::new(Kind::Slow, who, false, &text).with_share(worst.share()));
            }
        }
        if findings.len() > FINDING_LIMIT {
            whole.get_or_insert(format!(
                "{} findings, of which {FINDING_LIMIT} follow",
                findings.len()
            ));
            findings.truncate(FINDING_LIMIT);
        }
        findings.shrink_to_fit();
        let (name, reason) = (node.name.clone(), node.reason.clone());
        OddNode { node: name, verdict: node.verdict, reason, whole, findings }
    }
}

impl Fleet {
    /// A link stands out below `threshold` times the median of the same link on the other nodes.
    pub fn compare(&self, threshold: f64) -> Comparison {
        let statistics = FleetStatistics::of(self);
        let (mut odd, mut uncompared) = (Vec::new(), Vec::new());
        for node in &self.nodes {
            let links = statistics.links(node);
            if links.is_empty() {
                uncompared.push(node.name.clone());
            }
            let examined = statistics.examine(node, &links, threshold);
            if examined.stands_out() || examined.verdict != Verdict::Pass {
                odd.push(examined);
            }
        }
        // Reports arrive in any order.
        odd.sort_by(|a, b| a.node.cmp(&b.node));
        uncompared.sort();
        let simulated = self.hardware.values.iter().any(|hardware| hardware.simulated);
        Comparison {
            version: 1,
            simulated,
            reports: self.nodes.len(),
            odd,
            uncompared,
            silent: Vec::new(),
            outdated: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::median_of_others;

    proptest! {
        #[test]
        fn the_median_of_the_others_equals_that_of_a_list_without_ours(
            mut rates in prop::collection::vec(1..9u8, 2..12),
            place: prop::sample::Index,
        ) {
            rates.sort();
            let sorted: Vec<f32> = rates.iter().map(|rate| f32::from(*rate)).collect();
            let own = rates.remove(place.index(rates.len()));
            let middle = f64::from(rates[(rates.len() - 1) / 2] + rates[rates.len() / 2]) / 2.0;
            prop_assert_eq!(median_of_others(&sorted, own.into()), Some(middle));
        }
    }
}
