//! Faults on a shaped network are named rightly, and nothing else is.

use crate::beds::{self, MPI, hosts};
use crate::blamed;
use crate::cluster::Cluster;
use crate::common::Run;

/// Shapes ports, runs a script in a job of all nodes, and gives the ports their rates again.
#[track_caller]
fn with_faults(cluster: &Cluster, faults: &[(&str, &str, &str)], script: &str) -> Run {
    faults.iter().for_each(|(port, rate, _)| {
        _ = cluster.sh(&format!("./fabric shape {port} {rate}")).exits(0)
    });
    cluster.write("script", script);
    let run = cluster.sh(&format!("salloc -Q -N{} --no-kill bash script", cluster.nodes().len()));
    faults.iter().for_each(|(port, _, rate)| {
        _ = cluster.sh(&format!("./fabric shape {port} {rate}")).exits(0)
    });
    run
}

const JSON: &str = "topobind preflight --json";
const PORT: &str = "200mbit";

#[test]
fn each_slow_port_and_uplink_is_named_with_its_direction() {
    let Some(_turn) = beds::turn() else { return };
    let cluster = hosts(12, 3).start();
    let sound = with_faults(&cluster, &[], JSON).exits(0).says("round 1").json();
    assert!(sound["good"] == "n[1-12]" && sound["rounds"].as_u64() <= Some(4), "{sound}");
    assert!(
        sound["transport"] == "tcp"
            && sound["notes"][0].as_str().unwrap().contains("over TCP, since")
    );
    let first = &sound["transfers"][0];
    assert!(
        first["from"] == "n1"
            && first["to"] == "n4"
            && first["round"] == 0
            && first["gbps"].is_f64(),
        "{first}"
    );

    for (faults, expected, good) in [
        (&[("n3/eth0", "100mbit", PORT)][..], "slow n3 send", "n[1-2,4-12]"),
        (&[("to-n4", "20mbit", PORT)], "slow n4 receive", "n[1-3,5-12]"),
        (&[("up1", "150mbit", "2gbit")], "uplink leaf1 send", "n[1-12]"),
        // These two meet in the first round.
        (
            &[("n1/eth0", "50mbit", PORT), ("to-n1", "50mbit", PORT), ("to-n4", "80mbit", PORT)],
            "slow n1 both; slow n4 receive",
            "n[2-3,5-12]",
        ),
        (
            &[("n5/eth0", "50mbit", PORT), ("down2", "100mbit", "2gbit")],
            "slow n5 send; uplink leaf2 receive",
            "n[1-4,6-12]",
        ),
    ] {
        let run = with_faults(&cluster, faults, JSON);
        assert_eq!(
            (blamed(&run).as_str(), run.json()["good"].as_str()),
            (expected, Some(good)),
            "{run:?}"
        );
        assert_eq!(run.exits(1).json()["findings"][0]["port"], "eth0");
    }
    let table =
        with_faults(&cluster, &[("n3/eth0", "20mbit", PORT)], "topobind preflight").exits(1).stdout;
    let row = Vec::from_iter(table.lines().nth(1).unwrap().split_whitespace());
    assert!(
        row[..5] == ["fail", "slow", "n3", "eth0", "sends"]
            && table.contains("11 of 12 nodes are sound"),
        "{table}"
    );
}

#[test]
fn thin_uplinks_are_no_fault_and_hide_none() {
    let Some(_turn) = beds::turn() else { return };
    for uplink in ["300mbit", "100mbit"] {
        let cluster = hosts(8, 2).env("UPLINK", uplink).start();
        assert_eq!(blamed(&with_faults(&cluster, &[], JSON)), "");
        assert_eq!(
            blamed(&with_faults(&cluster, &[("to-n6", "100mbit", PORT)], JSON)),
            "slow n6 receive"
        );
        // With two leaves, nothing shows at whose end it is.
        assert_eq!(
            blamed(&with_faults(&cluster, &[("up0", "20mbit", uplink)], JSON)),
            "unclear [leaf0,leaf1]"
        );
    }
}

#[test]
fn a_dead_port_is_named_whether_or_not_slurm_needs_it() {
    let Some(_turn) = beds::turn() else { return };
    let cluster = hosts(8, 2).env("MANAGEMENT", "1").start();
    let faults = "ip link set to-n2 nomaster; ip link set to-n7 down; sleep 1";
    let run = with_faults(&cluster, &[], &format!("{faults}; {JSON} --ports eth0"));
    assert_eq!(blamed(&run), "down n2 both; down n7 both");

    let cluster = hosts(8, 2).start();
    let run = with_faults(
        &cluster,
        &[],
        &format!("ip link set to-n2 down; {JSON}; ip link set to-n2 up"),
    );
    assert_eq!((blamed(&run), &run.json()["good"]), ("silent n2".to_owned(), &"n[1,3-8]".into()));
}

#[test]
fn the_manuals_two_lines_run_an_mpi_job_away_from_the_faults() {
    let Some(_turn) = beds::turn() else { return };
    let cluster = hosts(12, 3).start();
    beds::build_ring(&cluster);
    let faults = [("to-n4", "20mbit", PORT), ("up1", "50mbit", "2gbit")];
    let job = |count| {
        format!(
            "good=$(topobind preflight --keep {count}) || exit 1; echo $good; {MPI} -w \"$good\" -N{count} -n{count} ./ring 100000"
        )
    };
    for (count, list) in [(7, "n[1,3,6-7,9-10,12]"), (3, "n[1,7,10]")] {
        let run = with_faults(&cluster, &faults, &job(count)).exits(0).says("leaf1");
        assert_eq!((run.stdout.lines().next(), run.stdout.lines().count()), (Some(list), 2));
    }
    with_faults(&cluster, &faults, &job(11))
        .exits(0)
        .says("no 11 sound nodes can do without the slow uplink");
    assert_eq!(with_faults(&cluster, &faults, &job(12)).exits(1).says("11 are sound").stdout, "");
}
