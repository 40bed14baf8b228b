//! What the searches have blamed, in words.

use std::collections::BTreeSet;

use topobind_node::slurm::hostlist;
use topobind_node::verdict::Verdict;

use super::messages::{Host, Sample, Transport};
use super::report::{Finding, Kind};
use super::search::{Blame, Shortfall};
use super::survey::{Searched, Survey};

/// Below this share of a like rail's rate, a whole rail is slow.
const SLOW_RAIL: f64 = 0.6;
/// No uplink is built to carry less than this share of one port.
const CHOKED: f64 = 0.25;

pub(super) fn add(hosts: &[Host], rails: &[Searched<'_>], survey: &mut Survey) {
    for searched @ Searched { rail, search, .. } in rails {
        let blames = search.blames();
        let is_in_doubt = blames.iter().any(|it| matches!(it, Blame::PortOrThinUplinks(..)));
        let thin_uplinks = search.thin_uplinks().filter(|_| !is_in_doubt);
        survey.findings.extend(blames.into_iter().map(|blame| finding(hosts, searched, blame)));
        let like =
            rails.iter().filter(|other| other.rail.class == rail.class && rail.class.1.is_some());
        let (own, best) =
            (search.usual(), like.map(|other| other.search.usual()).fold(0.0, f64::max));
        if own > 0.0 && own < SLOW_RAIL * best {
            let text =
                format!("carries {} GB/s on all nodes, and like ports {}", rate(own), rate(best));
            survey
                .findings
                .push(Finding::new(Kind::Slow, Verdict::Warn, text).at(&rail.name, [true; 2]));
        }
        if let Some(across) = thin_uplinks.filter(|across| *across < CHOKED * own) {
            let text = format!(
                "all leaves send each other only {} GB/s, and one port {}",
                rate(across),
                rate(own)
            );
            let switches = searched.leaves.iter().map(|leaf| (*leaf).to_owned()).collect();
            survey.findings.push(
                Finding { switches, ..Finding::new(Kind::Uplink, Verdict::Warn, text) }
                    .at(&rail.name, [true; 2]),
            );
        } else if let Some(across) = thin_uplinks {
            let (name, across, own) = (&rail.name, rate(across), rate(own));
            survey.notes.push(format!(
                "on {name} all leaves alike send each other only {across} GB/s, and one port {own}"
            ));
        }
        if rail.members.len() == 2 {
            let note = "with two nodes, a port that is slow both ways has no like to show it";
            survey
                .notes
                .extend((!survey.notes.iter().any(|known| known == note)).then(|| note.to_owned()));
        }
    }
    let unloaded =
        rails.iter().flat_map(|it| it.search.unloaded_leaves().map(|leaf| it.leaves[leaf]));
    let unloaded = Vec::from_iter(BTreeSet::from_iter(unloaded));
    if !unloaded.is_empty() {
        survey.notes.push(format!(
            "not tested under load: the uplinks of {}",
            hostlist::compress(&unloaded)
        ));
    }
    if rails.is_empty() && survey.findings.is_empty() {
        let cause = hosts
            .iter()
            .find_map(|host| host.no_rdma.as_deref())
            .filter(|_| survey.transport == Transport::Rdma);
        let text = format!(
            "found no port to test over {}: {}",
            survey.transport,
            cause.unwrap_or("the nodes have none of one name that is up")
        );
        survey.findings.push(Finding::new(Kind::Untested, Verdict::Untested, text));
    }
}

/// In GB/s, to three figures.
pub(super) fn rate(gbps: f64) -> String {
    let decimals = if gbps > 0.0 { (2.0 - gbps.log10().floor()).clamp(0.0, 6.0) } else { 0.0 };
    format!("{gbps:.0$}", decimals as usize)
}

impl Shortfall {
    /// Its kind, and the words for it after a verb such as `sends`.
    fn words(&self, like: &str) -> (Kind, String) {
        match &self.trouble {
            Some(Sample::Corrupt(place)) => (Kind::Corrupt, format!("wrong data ({place})")),
            Some(Sample::Failed(cause)) => (Kind::Down, format!("nothing ({cause})")),
            _ => (
                Kind::Slow,
                format!("{} GB/s, and like {like} {}", rate(self.gbps), rate(self.usual)),
            ),
        }
    }
}

fn verb(ways: [bool; 2]) -> &'static str {
    match ways {
        [true, false] => "sends",
        [false, true] => "receives",
        _ => "sends and receives",
    }
}

fn finding(hosts: &[Host], Searched { rail, leaves, .. }: &Searched<'_>, blame: Blame) -> Finding {
    let host = |port: usize| &hosts[rail.members[port].host];
    let name = |port: usize| &host(port).ports[rail.members[port].port].name;
    match blame {
        Blame::Port { port, ways, is_alone, shortfall } => {
            let (kind, words) = shortfall.words("ports");
            let doubt = host(port).switches.first().filter(|_| is_alone);
            let doubt = doubt.map(|leaf| {
                format!("; it may be the uplink of {leaf}, as no other node there was tested")
            });
            let text = format!("{} {words}{}", verb(ways), doubt.unwrap_or_default());
            // A node of another model may be slower by design.
            let is_unlike = kind == Kind::Slow && host(port).model != rail.class.0;
            let verdict = if is_unlike { Verdict::Warn } else { Verdict::Fail };
            Finding::new(kind, verdict, text).on(&host(port).name).at(name(port), ways)
        }
        Blame::Uplink { leaf, ways, shortfall } => {
            let text = format!("its uplink {} {}", verb(ways), shortfall.words("leaves").1);
            Finding {
                switch: Some(leaves[leaf].to_owned()),
                cuts_off: shortfall.trouble.is_some(),
                ..Finding::new(Kind::Uplink, Verdict::Fail, text)
            }
            .at(&rail.name, ways)
        }
        Blame::EitherPort(ends, shortfall) => {
            let [from, to] = ends.map(|port| host(port).name.clone());
            let text = format!(
                "{from} sends {to} {}; nothing shows which is at fault",
                shortfall.words("ports").1
            );
            Finding {
                nodes: vec![from, to],
                port: Some(rail.name.clone()),
                ..Finding::new(Kind::Unclear, Verdict::Fail, text)
            }
        }
        Blame::EitherUplink(ends, shortfall) => {
            let [from, to] = ends.map(|leaf| leaves[leaf].to_owned());
            let text = format!(
                "{from} sends {to} {}; nothing shows whose uplink is at fault",
                shortfall.words("leaves").1
            );
            Finding {
                switches: vec![from, to],
                cuts_off: shortfall.trouble.is_some(),
                port: Some(rail.name.clone()),
                ..Finding::new(Kind::Unclear, Verdict::Fail, text)
            }
        }
        Blame::PortOrThinUplinks(port, shortfall) => {
            let text = format!(
                "{} is alone on its leaf and sends and receives {}; that is its port, or the uplinks are so thin",
                host(port).name,
                shortfall.words("ports").1
            );
            Finding {
                nodes: vec![host(port).name.clone()],
                port: Some(rail.name.clone()),
                ..Finding::new(Kind::Unclear, Verdict::Warn, text)
            }
        }
        Blame::Untested(port) => {
            let finding = Finding::new(
                Kind::Untested,
                Verdict::Untested,
                "has had no partner that works".to_owned(),
            );
            finding.on(&host(port).name).at(name(port), [true; 2])
        }
        Blame::Everything(sample) => {
            let (kind, words) =
                Shortfall { gbps: 0.0, usual: 0.0, trouble: Some(sample) }.words("");
            // A firewall or a wrong address does this to sound nodes. Of two, one dead port does.
            let is_fault = kind == Kind::Corrupt || rail.members.len() == 2;
            let verdict = if is_fault { Verdict::Fail } else { Verdict::Untested };
            let nodes = (0..rail.members.len()).map(|port| host(port).name.clone()).collect();
            Finding { nodes, ..Finding::new(kind, verdict, format!("every node receives {words}")) }
                .at(&rail.name, [true; 2])
        }
    }
}
