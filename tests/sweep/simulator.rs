//! The runner on the simulator, and each of its faults.

use std::time::Duration;

use proptest::prelude::*;
use topobind_gpu::sweep::links::Links;
use topobind_gpu::sweep::{
    BackendKind, Device, Fault, Measurement, Observer, Opened, Options, Outcome, Setup, Transfer,
    Unusable, open,
};
use topobind_node::topology::GpuIndex;

use crate::{all_gpus, machine};

fn simulate(faults: &[&str], seed: u64) -> Opened {
    let node = machine("mi250x");
    let faults = faults.iter().map(|fault| fault.parse().unwrap()).collect();
    let setup = Setup { kind: BackendKind::Sim, faults, seed, ..Setup::default() };
    open(&setup, &node, &all_gpus(&node), &mut ())
}

fn links_with(faults: &[&str], seed: u64, observer: &mut dyn Observer) -> Vec<Measurement> {
    let Opened { mut runner, ready, .. } = simulate(faults, seed);
    let options = Options { stall: Duration::from_millis(60), ..Options::default() };
    let rounds = Links::default().rounds(&machine("mi250x"), &ready);
    rounds.iter().flat_map(|round| runner.run(round, &options, observer).unwrap()).collect()
}

fn links(faults: &[&str]) -> Vec<Measurement> {
    links_with(faults, 0, &mut ())
}

/// The transfers whose outcome differs from that on a healthy node.
fn changed(faults: &[&str]) -> Vec<(Measurement, f64)> {
    let pairs = links(faults).into_iter().zip(links(&[]));
    pairs
        .filter(|(a, b)| a != b)
        .map(|(now, before)| (now, before.outcome.gbps().unwrap()))
        .collect()
}

fn names(changed: &[(Measurement, f64)]) -> Vec<String> {
    changed.iter().map(|(result, _)| result.transfer.to_string()).collect()
}

#[test]
fn rates_follow_the_topology() {
    let results = links(&[]);
    let gbps = |name: &str| {
        results.iter().find(|r| r.transfer.to_string() == name).unwrap().outcome.gbps().unwrap()
    };
    // Three quarters of four links, and of one, at 50 GB/s each.
    assert!((gbps("(G0->G0->G1)") - 150.0).abs() < 1e-6);
    assert!((gbps("(G0->G0->G2)") - 37.5).abs() < 1e-6);
}

#[test]
fn a_slow_link_is_slow_both_ways_and_alone() {
    let changed = changed(&["slow:1-0:0.4"]);
    assert_eq!(names(&changed), ["(G0->G0->G1)", "(G1->G1->G0)"]);
    for (result, before) in changed {
        assert!((result.outcome.gbps().unwrap() / before - 0.4).abs() < 1e-9);
    }
}

#[test]
fn a_slow_gpu_is_slow_on_its_three_links_and_to_the_host() {
    let changed = changed(&["slow:3:0.5"]);
    assert_eq!(changed.len(), 8);
    assert!(changed.iter().all(|(result, _)| result.transfer.gpus().contains(&GpuIndex(3))));
}

#[test]
fn a_corrupt_link_gives_a_mismatch_of_one_bit() {
    let changed = changed(&["corrupt:0-1"]);
    assert_eq!(names(&changed), ["(G0->G0->G1)", "(G1->G1->G0)"]);
    for (result, _) in changed {
        let Outcome::Corrupt(mismatch) = result.outcome else { panic!("{result:?}") };
        assert_eq!((mismatch.expected ^ mismatch.found).count_ones(), 1);
    }
}

#[derive(Default)]
struct Watcher {
    waiting: Vec<Device>,
    samples: usize,
    iterations: usize,
    rounds: usize,
}

impl Observer for Watcher {
    fn starting(&mut self, _: &[Transfer]) {
        self.rounds += 1;
    }

    fn waiting(&mut self, devices: &[Device]) {
        self.waiting = devices.to_vec();
    }

    fn in_flight(&mut self, _: &[Transfer]) {
        self.samples += 1;
    }

    fn iteration_done(&mut self) {
        self.iterations += 1;
    }
}

#[test]
fn the_observer_hears_of_every_iteration() {
    let mut watcher = Watcher::default();
    links_with(&[], 0, &mut watcher);
    assert!(watcher.rounds >= 4);
    assert_eq!((watcher.samples, watcher.iterations), (4 * watcher.rounds, 4 * watcher.rounds));
}

#[test]
fn a_hang_is_laid_on_the_hung_gpu_alone() {
    let mut watcher = Watcher::default();
    let results = links_with(&["hang:2"], 0, &mut watcher);
    let hung = Device::Gpu(GpuIndex(2));
    assert_eq!(watcher.waiting, [hung]);
    let failures: Vec<_> = results.iter().filter(|result| result.outcome.is_failure()).collect();
    assert!(!failures.is_empty());
    assert!(failures.iter().all(|result| result.outcome == Outcome::Hung(hung)), "{failures:?}");
    assert_eq!(results.last().unwrap().outcome, Outcome::Unfinished);
}

#[test]
fn missing_and_busy_gpus_are_told_apart_and_the_rest_open() {
    let opened = simulate(&["missing:3", "busy:5"], 0);
    assert_eq!(opened.ready, [0, 1, 2, 4, 6, 7].map(GpuIndex));
    assert!(matches!(
        opened.unusable[..],
        [(GpuIndex(3), Unusable::Missing), (GpuIndex(5), Unusable::Busy(_))]
    ));
}

#[test]
fn noise_keeps_within_its_bounds_and_follows_the_seed() {
    let noisy = |seed| links_with(&["noise:0.1"], seed, &mut ());
    assert_eq!(noisy(7), noisy(7));
    assert_ne!(noisy(7), noisy(8));
    let mut shares = Vec::new();
    for (result, calm) in noisy(7).iter().zip(links(&[])) {
        let usual = calm.outcome.timing().unwrap().median().unwrap();
        shares.extend(result.outcome.timing().unwrap().seconds.iter().map(|time| usual / time));
    }
    shares.sort_by(f64::total_cmp);
    assert!((0.9..0.92).contains(&shares[0]) && (1.08..1.1).contains(shares.last().unwrap()));
}

#[test]
fn faults_are_read_as_they_are_written() {
    for text in
        ["slow:0-1:0.4", "slow:2:0.5", "corrupt:0-1", "hang:2", "missing:3", "busy:0", "noise:0.1"]
    {
        assert_eq!(
            format!(" {}\r", text.to_uppercase()).parse::<Fault>().unwrap().to_string(),
            text
        );
    }
    for text in [
        "",
        "slow:0-1",
        "slow:1-1:0.5",
        "slow:0:0",
        "slow:0:nan",
        "noise:1",
        "hang:-1",
        "hang:99999",
    ] {
        assert!(text.parse::<Fault>().is_err(), "{text}");
    }
}

proptest! {
    #[test]
    fn no_fault_text_panics(text in "(slow|corrupt|noise|hang|\\PC{0,6}):[-0-9:.eEinfaé]{0,12}") {
        if let Ok(fault) = text.parse::<Fault>() {
            prop_assert_eq!(fault.to_string().parse::<Fault>(), Ok(fault));
        }
    }
}
