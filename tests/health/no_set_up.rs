//! With no baseline and no setting, a node that is plainly broken fails, and a sound one does not.

use std::fs;

use topobind_gpu::check::judge::criteria::Criteria;
use topobind_gpu::check::probe::Sample;
use topobind_gpu::check::subject::Route;
use topobind_node::topology::GpuIndex;

use crate::machines::{Amd, Nvidia};
use crate::support::{Node, examine, machine_of, outcome, reason, simulator, summary, texts};
use crate::sysfs::{self, DGX_H100_BUSES, Pci};

fn declare_gpus(node: &Node, count: usize) {
    node.write("slurm.conf", node.read("slurm.conf") + &format!("NodeName=n1 Gres=gpu:{count}\n"));
}

/// The driver has not taken GPU 7 of a DGX H100.
fn without_last_gpu() -> Nvidia {
    let node = Nvidia::dgx_h100();
    fs::remove_dir_all(node.tree.root().join("proc/driver/nvidia/gpus/0000:df:00.0")).unwrap();
    node.nvml.set(7, "omitted", 1);
    node
}

#[test]
fn a_gpu_that_is_on_the_bus_without_its_driver_fails_every_job() {
    let node = without_last_gpu();
    for options in ["--gpus 0", "--job 5 --gres 0-1", "--job 5 --gres 0-7 --epilog"] {
        let run = node.check(options);
        assert_eq!(outcome(&run), "fail missing[]", "{options}");
        assert!(reason(&run).contains("0000:df:00.0"), "{run:?}");
    }
    declare_gpus(&node.node, 7);
    assert_eq!(outcome(&node.check("--gpus 0")), "pass");
}

#[test]
fn slurms_count_misses_a_gpu_that_has_left_the_bus() {
    let node = without_last_gpu();
    fs::remove_file(node.tree.root().join("sys/bus/pci/devices/0000:df:00.0")).unwrap();
    assert_eq!(outcome(&node.check("--gpus 0")), "pass");
    declare_gpus(&node.node, 8);
    for options in ["--gpus 0", "--job 5 --gres 0-1"] {
        assert!(reason(&node.check(options).exits(1)).contains("it has 7, and Slurm hands out 8"));
    }
}

#[test]
fn a_node_that_has_lost_all_its_gpus_fails_once_it_has_had_time_to_start() {
    let node = Node::new();
    let tree = sysfs::Sysfs::host(&node.path("root"), 1, 1, 4, 1);
    tree.nic(&sysfs::on_root_port(0, 0, 1), 0x8086, 0, "net", "eth0");
    declare_gpus(&node, 8);
    for (uptime, expected) in [(60, "untested"), (900, "fail missing[]")] {
        tree.write("proc/uptime", format!("{uptime}.0 0.0"));
        assert_eq!(outcome(&node.check("--json --sysroot root --job 5 --gres 0-7")), expected);
    }
}

#[test]
fn amds_runtime_on_three_of_slurms_four_gpus_fails() {
    let Some(node) = Amd::cards(3) else { return };
    declare_gpus(&node.node, 4);
    assert_eq!(outcome(&node.check("--job 5 --gres 0-3")), "fail missing[]");
}

#[test]
fn a_link_below_half_fails_unless_the_floor_is_off() {
    for (options, expected) in [("0.3", "fail"), ("0.6", "warn"), ("0.3 --floor off", "warn")] {
        let run = Node::new().sim(&format!("mi250x --fault slow:0-1:{options}"));
        assert_eq!(outcome(&run), format!("{expected} slow[0,1]"));
    }
}

/// A check of a simulated MI300X node in which the rates of some runs are multiplied.
fn with_rates(mut factor: impl FnMut(Route) -> f64) -> String {
    let machine = machine_of("mi300x");
    let (_, judgement) =
        examine(simulator(&machine, &[], 0), &Criteria::new(&machine), |routes, round| {
            for (route, (sample, _)) in routes.iter().zip(&mut round.samples) {
                if let Sample::Rate(gbps) = sample {
                    *gbps *= factor(*route);
                }
            }
            Ok(())
        });
    summary(&judgement)
}

#[test]
fn one_reading_that_is_too_high_sets_no_standard() {
    for high in [Route::ToHost(GpuIndex(2)), Route::Peer(GpuIndex(0), GpuIndex(1))] {
        let mut once = Some(3.0);
        assert_eq!(with_rates(|route| once.take_if(|_| route == high).unwrap_or(1.0)), "pass");
    }
}

#[test]
fn links_that_all_work_only_one_way_fail() {
    let found =
        with_rates(|route| if matches!(route, Route::Peer(a, b) if a < b) { 0.1 } else { 1.0 });
    assert!(found.starts_with("fail slow"), "{found}");
}

#[test]
fn pcie_is_held_against_what_both_ends_support() {
    let at_width = |gpus: &[usize], lanes: u32, port_lanes: u32| {
        let node = Nvidia::dgx_h100();
        for bus in gpus.iter().map(|gpu| DGX_H100_BUSES[*gpu]) {
            let device = format!("sys/devices/{}", sysfs::on_root_port(0, bus - 3, bus));
            node.tree.write(format!("{device}/current_link_width"), lanes);
            node.tree.write(format!("{device}/../max_link_width"), port_lanes);
            node.tree.write(format!("{device}/../max_link_speed"), "32.0 GT/s PCIe");
        }
        outcome(&node.check("--gpus 0,1"))
    };
    assert_eq!(at_width(&[1], 1, 16), "fail link[1]");
    assert_eq!(at_width(&[0, 1], 1, 16), "fail link[0] link[1]");
    assert_eq!(at_width(&[1], 8, 16), "warn link[1]");
    assert_eq!(at_width(&[1], 4, 4), "pass");
}

#[test]
fn gpus_without_any_nvlink_fail_only_on_a_board_with_switches_that_are_meant_to_work() {
    let node = Nvidia::dgx_h100();
    (0..8).for_each(|gpu| _ = node.nvml.set(gpu, "links_down", 18));
    let found = || outcome(&node.check("--gpus 0,1"));
    assert_eq!(found(), "pass");
    let path = &sysfs::on_root_port(0, 4, 5);
    node.tree.pci(&Pci {
        path,
        class: 0x06_8000,
        vendor: 0x10de,
        device: 0x22a3,
        numa: 0,
        speed: 8,
    });
    assert_eq!(found(), "fail link[0] link[1]");
    node.uptime(120);
    assert_eq!(found(), "untested");
    node.uptime(9000).tree.write("proc/driver/nvidia/params", "NvLinkDisable: 1");
    assert_eq!(found(), "pass");
}

#[test]
fn an_adapter_on_a_narrowed_pcie_link_is_found() {
    for (lanes, expected) in [(16, "pass"), (8, "pass"), (4, "fail network[]")] {
        let node = Nvidia::dgx1(&[]);
        node.ports_up().tree.write("sys/bus/pci/devices/0000:09:00.0/current_link_width", lanes);
        assert_eq!(node.look(""), expected);
    }
}

#[test]
fn the_bridge_to_the_nvswitches_and_smi_devices_are_not_judged() {
    let node = Nvidia::dgx_h100();
    let path = |port| sysfs::on_switch(7, port);
    for (port, name, gbits) in
        [(0, "mlx5_0", 100), (1, "smi0", 10), (2, "mlx5_4", 400), (3, "mlx5_5", 400)]
    {
        node.tree.rdma(&path(port), 0, name, ("InfiniBand", gbits));
    }
    node.tree.write(format!("sys/devices/{}/vpd", path(0)), "SMDL=SW_MNG");
    for port in 2..4 {
        for it in ["current", "max"] {
            node.tree.write(format!("sys/devices/{}/{it}_link_speed", path(port)), "32.0 GT/s");
        }
    }
    assert_eq!(outcome(&node.check("--save-baseline")), "pass");
    node.tree.write(format!("sys/devices/{}/infiniband/mlx5_0/ports/1/state", path(0)), "1: DOWN");
    assert_eq!(node.look(""), "pass");
}

#[test]
fn a_process_of_a_job_that_has_ended_is_named() {
    let node = Nvidia::dgx1(&[]);
    node.nvml.set(1, "processes", 1);
    node.tree.write("proc/1000/comm", "solver");
    node.tree
        .write("proc/1000/cgroup", "0::/system.slice/slurmstepd.scope/job_41/step_0/user/task_0");
    node.node.write("spool/n1_41.0", "");
    assert_eq!(outcome(&node.check("--gpus 1")), "untested");
    fs::remove_file(node.node.path("spool/n1_41.0")).unwrap();
    let found = texts(&node.check("--gpus 1"), "findings");
    assert!(
        found.contains("(GPU 1) is still held by process 1000 (solver) of job 41, which has ended"),
        "{found}"
    );
    assert_eq!(node.look("--job 41 --fail leftover"), "fail leftover[1]");
}

#[test]
fn on_amd_the_driver_lists_such_a_process() {
    let node = Node::new();
    let tree = sysfs::mi250x(&node.path("root"), 1);
    tree.write(format!("{}/nodes/{}/gpu_id", sysfs::KFD, tree.kfd_id(3)), 5123);
    tree.write("sys/class/kfd/kfd/proc/77/vram_5123", 4096);
    tree.write("proc/77/environ", "HOME=/\0SLURM_JOB_ID=41\0");
    assert_eq!(outcome(&node.sim("mi250x --sysroot root --gres 0-7 --epilog")), "warn leftover[3]");
}

#[test]
fn a_gpu_that_check_after_check_cannot_test_shows_in_status_with_the_cause() {
    let node = Node::new();
    let check = |fault| outcome(&node.sim(&format!("mi250x --prometheus check.prom {fault}")));
    assert_eq!(
        [check(""), check("--fault busy:2"), check("--fault busy:2")],
        ["pass", "untested", "untested"]
    );
    node.status("--state state").exits(0);
    assert_eq!(check("--fault busy:2"), "untested untested[2]");
    assert!(
        node.status("--state state")
            .exits(3)
            .stdout
            .contains("was untested in the last 3 checks: it is busy")
    );
    assert!(node.read("check.prom").contains("topobind_finding{kind=\"untested\",part=\"GPU 2\""));
    assert_eq!(check(""), "pass");
    node.status("--state state").exits(0);
}

#[test]
fn nvlink_may_be_switched_off_through_the_drivers_registry() {
    let node = Nvidia::dgx_h100();
    (0..8).for_each(|gpu| _ = node.nvml.set(gpu, "links_down", 18));
    node.uptime(9000).tree.pci(&sysfs::Pci {
        path: &sysfs::on_root_port(0, 0x02, 0x05),
        class: 0x06_8000,
        vendor: 0x10de,
        device: 0x22a3,
        numa: 0,
        speed: 8,
    });
    for (value, code) in [("0x2", 1), ("0x1", 0)] {
        let line = format!("RegistryDwords: \"RMNvLinkControl={value};Other=1\"");
        node.tree.write("proc/driver/nvidia/params", line);
        node.check("--epilog --gres 0-7").exits(code);
    }
}
