//! Real verbs, on Soft-RoCE. The two machines take long to start, so one test has all of it.

use crate::beds::{self, Guests};
use crate::blamed;

const ASTRAY: &str = "LD_PRELOAD=/astray.so";

#[test]
fn the_sweep_the_check_and_preflight_move_verified_data_and_find_faults() {
    let Some(_turn) = beds::turn() else { return };
    let guests = Guests::start();
    sweep(&guests);
    loopback(&guests);
    preflight(&guests);
}

fn sweep(guests: &Guests) {
    let sweep = |start: &str, config: &str| {
        guests.sh(&format!("echo '{config}' | {start} topobind sweep --json --warmups 1 --iterations 2 --byte-offset 12 -"))
    };
    let run = sweep("", "-3 (C0->I0.0->C0 1 4) (C0->N->H0 3 300004) (C0->C0->C0 1 1M)")
        .exits(0)
        .says("I0 is rxe0");
    let rows = run.json()["transfers"].as_array().unwrap().clone();
    assert!(
        rows.len() == 3 && rows.iter().all(|row| row["gbps"].is_f64()) && rows[1]["exe"] == "I0.0",
        "{rows:?}"
    );
    let one = "-1 (C0->I0.0->C0 2 64K)";
    sweep(ASTRAY, one).exits(1).says("at byte 0");
    sweep("", "-1 (C0->I0.1->C0 1 4K)").exits(1).says("no adapter 1, only rxe0");
    sweep("IB_GID_INDEX=9", one).exits(1).says("no such address");
    sweep("prlimit --memlock=65536 setpriv --reuid alice", one).says("cannot lock memory");
}

fn loopback(guests: &Guests) {
    let check = "topobind check --json --kibibytes 64";
    let report = guests.sh(check).exits(3).json();
    assert!(
        report["loopback"][0]["name"] == "rxe0" && report["loopback"][0]["gbps"].is_f64(),
        "{report}"
    );
    let report = guests.sh(&format!("{ASTRAY} {check}")).exits(1).json();
    assert!(
        report["findings"][0]["code"] == "loopback-data" && report["damage"] != true,
        "{report}"
    );
    guests.sh(check).exits(1);
    guests.sh(&format!("topobind check --clear; {check}")).exits(3);

    let doctor = guests.sh("topobind doctor --hardware --kibibytes 64").exits(3).stdout;
    assert!(doctor.contains("rxe0 loops verified data to and from host memory"), "{doctor}");
    let hidden = "mount --bind /dev/null $(readlink -f /usr/lib/*/libibverbs.so.1)";
    let report = guests.sh(&format!("unshare --mount sh -c '{hidden}; {check}'")).exits(3).json();
    assert!(
        report["notes"].to_string().contains("libibverbs.so.1 is not installed")
            && report["findings"][0].is_null()
    );
}

fn preflight(guests: &Guests) {
    let job = |before: &str, options: &str| {
        guests.sh(&format!("{before} setpriv --reuid alice --regid alice --init-groups salloc -Q -N2 topobind preflight --json --duration 0.5 {options}"))
    };
    let sound = job("", "").exits(0).json();
    assert!(
        sound["transport"] == "rdma"
            && sound["good"] == "g[1-2]"
            && sound["transfers"][0]["port"] == "rxe0:1",
        "{sound}"
    );
    assert_eq!(job("", "--transport tcp").exits(0).json()["transfers"][0]["port"], "eth0");
    assert_eq!(blamed(&job("prlimit --memlock=65536", "")), "memlock g1; memlock g2");
    assert_eq!(blamed(&job(ASTRAY, "").exits(1)), "corrupt [g1,g2] both");

    // With two nodes, nothing shows at whose end it is.
    guests.sh("tc qdisc change dev eth0 root tbf rate 4mbit burst 16k latency 2s").exits(0);
    assert_eq!(blamed(&job("", "")), "unclear [g1,g2]");
}
