//! Telling a slow link from noise, over many checks in this process.

use topobind_gpu::check::judge::criteria::Criteria;
use topobind_gpu::check::probe::{Sample, Stop};
use topobind_gpu::check::subject::Route;
use topobind_node::topology::{GpuIndex, Topology};

use crate::support::{examine, machine_of, simulator, summary};
use crate::{nvml, sysfs};

fn with_floor(topology: &Topology, floor: f64) -> Criteria<'_> {
    Criteria { floor: Some(floor), ..Criteria::new(topology) }
}

fn simulate(topology: &Topology, faults: &[&str], seed: u64) -> String {
    summary(
        &examine(simulator(topology, faults, seed), &with_floor(topology, 0.6), |_, _| Ok(())).1,
    )
}

#[test]
fn noisy_healthy_runs_all_pass() {
    for (name, runs) in [("mi250x", 200), ("mi300x", 20), ("dgx1", 20), ("dgx-h100", 20)] {
        let machine = machine_of(name);
        for seed in 0..runs {
            assert_eq!(simulate(&machine, &["noise:0.1"], seed), "pass", "{name}, seed {seed}");
        }
    }
}

/// `make bench` has 2,000 runs of each kind.
#[test]
fn slow_copies_and_pauses_fail_no_healthy_node_and_hide_no_slow_link() {
    let disturbed = ["jitter:0.2", "pause:0.02"];
    for name in ["mi250x", "mi300x", "dgx1", "dgx-h100"] {
        let machine = machine_of(name);
        for seed in 0..25 {
            assert_eq!(simulate(&machine, &disturbed, seed), "pass", "{name}, seed {seed}");
            let found = simulate(&machine, &[&disturbed[..], &["slow:0-1:0.5"]].concat(), seed);
            assert_eq!(found, "fail slow[0,1]", "{name}, seed {seed}");
        }
    }
}

#[test]
fn every_single_link_at_half_rate_is_found_and_named() {
    let machines = [
        ("mi250x", sysfs::MI250X_LINKS, 12),
        ("dgx1", nvml::DGX1_LINKS, 16),
        ("mi300x", [[1; 8]; 8], 28),
    ];
    for (name, links, count) in machines {
        let pairs = (0..8).flat_map(|a| (a + 1..8).map(move |b| (a, b)));
        let wired: Vec<(usize, usize)> = pairs.filter(|(a, b)| links[*a][*b] > 0).collect();
        assert_eq!(wired.len(), count);
        for (seed, (a, b)) in (0..).zip(wired) {
            let fault = format!("slow:{a}-{b}:0.5");
            assert_eq!(
                simulate(&machine_of(name), &[&fault], 0),
                format!("fail slow[{a},{b}]"),
                "{name}"
            );
            let noisy = simulate(&machine_of(name), &[&fault, "noise:0.1"], seed);
            assert!(
                noisy.ends_with(&format!(" slow[{a},{b}]")) && noisy.matches('[').count() == 1,
                "{name}: {noisy}"
            );
        }
    }
}

#[test]
fn a_gpu_slow_on_all_its_links_is_one_finding() {
    for name in ["mi250x", "mi300x", "dgx1", "dgx-h100"] {
        for gpu in 0..8 {
            let found = simulate(&machine_of(name), &[&format!("slow:{gpu}:0.5")], 0);
            assert_eq!(found, format!("fail slow[{gpu}]"), "{name}");
        }
    }
}

const WATCHED: Route = Route::Peer(GpuIndex(0), GpuIndex(1));

/// A node whose links all run at 24 GB/s, but for one that gives these rates and then no answer.
/// Its floor is 20 GB/s. Gives the outcome, and how many transfers ran in each run of that link.
fn scripted(rates: &[f64]) -> (String, Vec<usize>) {
    let topology = machine_of("mi300x");
    let mut company = Vec::new();
    let (_, judgement) = examine(
        simulator(&topology, &[], 0),
        &with_floor(&topology, 20.0 / 24.0),
        |routes, round| {
            for (route, (sample, _)) in routes.iter().zip(&mut round.samples) {
                *sample = Sample::Rate(24.0);
                if *route == WATCHED {
                    *sample = Sample::Rate(*rates.get(company.len()).ok_or(Stop::Deadline)?);
                    company.push(routes.len());
                }
            }
            Ok(())
        },
    );
    (summary(&judgement), company)
}

/// <https://github.com/Azure/azurehpc/pull/628>
#[test]
fn a_link_is_slow_only_after_three_tries_alone() {
    assert_eq!(scripted(&[14.0, 24.0, 24.0]), ("pass".into(), vec![9, 1]));
    assert_eq!(scripted(&[12.0, 12.0, 12.0, 24.0]), ("pass".into(), vec![9, 1, 1, 1]));
    assert_eq!(scripted(&[12.0; 9]), ("fail slow[0,1]".into(), vec![9, 1, 1, 1]));
}

#[test]
fn a_hang_is_put_down_to_no_fewer_parts_than_can_be_told() {
    let topology = machine_of("mi300x");
    let stalled = |stalls: fn(Route) -> bool| {
        let (_, judgement) =
            examine(simulator(&topology, &[], 0), &Criteria::new(&topology), |routes, round| {
                for (_, (sample, _)) in
                    routes.iter().zip(&mut round.samples).filter(|(route, _)| stalls(**route))
                {
                    (*sample, round.stuck) = (Sample::Hung(None), true);
                }
                Ok(())
            });
        summary(&judgement)
    };
    assert_eq!(stalled(|route| route == WATCHED), "fail hung[0,1]");
    assert_eq!(stalled(|route| route.link().touches(GpuIndex(3))), "fail hung[3]");

    let silent = |_: &[Route], _: &mut _| Err(Stop::Blocked(vec![GpuIndex(4), GpuIndex(5)]));
    let (_, judgement) = examine(simulator(&topology, &[], 0), &Criteria::new(&topology), silent);
    assert_eq!(summary(&judgement), "fail hung[4] hung[5]");
    assert!(judgement.findings[0].text.ends_with("on it or another of GPU 4-5"));
}

#[test]
fn tries_that_the_deadline_cuts_short_fail_nothing() {
    assert_eq!(scripted(&[12.0; 3]).0, "untested");
}

#[test]
fn without_a_baseline_a_slow_host_link_fails_by_its_like() {
    let topology = machine_of("mi300x");
    let (_, judgement) =
        examine(simulator(&topology, &[], 0), &with_floor(&topology, 0.6), |routes, round| {
            let place = routes.iter().position(|route| *route == Route::ToHost(GpuIndex(2)));
            place.into_iter().for_each(|place| round.samples[place].0 = Sample::Rate(1.0));
            Ok(())
        });
    assert_eq!(summary(&judgement), "fail slow[2]");
    assert!(judgement.findings[0].text.starts_with("host link of "));
}
