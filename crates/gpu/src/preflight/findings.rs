//! What the searches have blamed, in words.

use topobind_node::verdict::Verdict;

use super::messages::{Host, Sample, Transport};
use super::report::{Finding, Kind};
use super::search::{Blame, Shortfall};
use super::survey::{Searched, Survey};

/// Below this share of a like rail's rate, a whole rail is slow.
const SLOW_RAIL: f64 = 0.6;

pub(super) fn add(hosts: &[Host], rails: &[Searched<'_>], survey: &mut Survey) {
    for searched @ Searched { rail, search, .. } in rails {
        survey
            .findings
            .extend(search.blames().into_iter().map(|blame| finding(hosts, searched, blame)));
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
        if let Some(across) = search.thin_uplinks() {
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
            Finding::new(kind, Verdict::Fail, text).on(&host(port).name).at(name(port), ways)
        }
        Blame::Uplink { leaf, ways, shortfall } => {
            let text = format!("its uplink {} {}", verb(ways), shortfall.words("leaves").1);
            Finding {
                switch: Some(leaves[leaf].to_owned()),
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
                port: Some(rail.name.clone()),
                ..Finding::new(Kind::Unclear, Verdict::Fail, text)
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
            // A firewall or a wrong address does this to sound nodes.
            let verdict = if kind == Kind::Corrupt { Verdict::Fail } else { Verdict::Untested };
            Finding::new(kind, verdict, format!("every node receives {words}"))
                .at(&rail.name, [true; 2])
        }
    }
}
