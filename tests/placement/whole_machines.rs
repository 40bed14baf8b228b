//! Machines as sites have them: several networks, devices that are no adapters, NUMA nodes without
//! memory, slow cores, and virtual machines.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};
use tempfile::TempDir;
use topobind::gpu_bind::{Plan, Step};
use topobind::topology;
use topobind_testkit::sysfs::{Pci, Sysfs, on_switch};

use crate::command::{column, run};
use crate::machines::{plan_step, unbound, with_tasks};

const INFINIBAND: (&str, u32) = ("InfiniBand", 400);

struct Node(Sysfs, TempDir);

impl Node {
    /// With 8 cores in each NUMA node, and for each GPU the switch that it hangs on. Switch N is in
    /// NUMA node N.
    fn new(numa: u32, threads: u32, switches: &[u8]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let node = Self(Sysfs::host(dir.path(), 1, numa, 8 * numa, threads), dir);
        for (gpu, switch) in (0..).zip(switches) {
            let port = switches[..gpu as usize].iter().filter(|it| *it == switch).count() as u8;
            node.gpu(&on_switch(*switch, port), u32::from(*switch), gpu);
        }
        node
    }

    fn gpu(&self, path: &str, numa: u32, minor: u32) {
        self.0.pci(&Pci {
            path,
            class: 0x03_0200,
            vendor: 0x10de,
            device: 0x2330,
            numa,
            speed: 32,
        });
        let bus = path.rsplit(':').nth(1).unwrap();
        self.0.nvidia_gpu(u8::from_str_radix(bus, 16).unwrap(), minor, "NVIDIA H100 80GB HBM3");
    }

    fn adapter(&self, (switch, port): (u8, u8), name: &str, link: (&str, u32)) {
        self.0.rdma(&on_switch(switch, port), switch.into(), name, link);
    }

    fn bridge(&self, place: (u8, u8), name: &str, link: (&str, u32)) {
        self.adapter(place, name, link);
        self.0.write(
            format!("sys/devices/{}/vpd", on_switch(place.0, place.1)),
            "PN x V3 SMDL=SW_MNG",
        );
    }

    fn planned(&self, options: &str, field: &str) -> Value {
        column(run(&format!("plan --topology {} --json {options}", self.1.path().display())), field)
    }

    fn ports(&self, tasks: usize) -> Value {
        let lists = self.planned(&format!("-n{tasks} --bind topo:for=mpi"), "env");
        lists.as_array().unwrap().iter().map(|env| env["UCX_NET_DEVICES"].clone()).collect()
    }

    fn plan(&self, request: &str, step: impl FnOnce(Step) -> Step) -> Plan {
        let node = topology::load(&[self.1.path()]).unwrap();
        plan_step(
            &node,
            request,
            &step(
                Step::whole_node(&node)
                    .cpus(node.cores().iter().flat_map(|core| core.iter()).collect()),
            ),
        )
    }
}

#[test]
fn a_nearer_port_of_another_network_is_passed_over() {
    let node = Node::new(2, 1, &[0, 1]);
    node.adapter((0, 4), "rocep7s0", ("Ethernet", 25));
    node.adapter((1, 4), "ibp39s0", ("InfiniBand", 200));
    assert_eq!(node.ports(2), json!(["ibp39s0:1", "ibp39s0:1"]));

    let node = Node::new(2, 1, &[0, 0, 1, 1]);
    node.adapter((0, 4), "mlx5_0", INFINIBAND);
    node.adapter((0, 5), "mlx5_1", ("Ethernet", 400));
    node.adapter((1, 4), "mlx5_2", INFINIBAND);
    assert_eq!(node.ports(4), json!(["mlx5_0:1", "mlx5_0:1", "mlx5_2:1", "mlx5_2:1"]));
}

#[test]
fn a_node_that_has_lost_a_port_keeps_a_way_to_the_fabric_of_its_peers() {
    let node = Node::new(2, 1, &[0, 1]);
    for switch in 0..2 {
        node.adapter((switch, 4), &format!("ib{switch}"), INFINIBAND);
        node.adapter((switch, 5), &format!("roce{switch}"), ("Ethernet", 400));
    }
    let lose = |switch, port, name: &str, state| {
        let adapter = format!("sys/devices/{}/infiniband/{name}", on_switch(switch, port));
        node.0.write(format!("{adapter}/ports/1/state"), state);
    };
    assert_eq!(node.ports(2), json!(["ib0:1", "ib1:1"]));
    lose(0, 4, "ib0", "1: DOWN");
    assert_eq!(node.ports(2), json!([null, null]));
    lose(1, 5, "roce1", "1: DOWN");
    assert_eq!(node.ports(2), json!(["ib1:1", "ib1:1"]));
}

#[test]
fn the_nvswitches_bridge_and_smi_devices_are_no_adapters() {
    let node = Node::new(2, 1, &[0, 1]);
    node.bridge((0, 4), "mlx5_0", INFINIBAND);
    node.adapter((0, 5), "smi0", INFINIBAND);
    node.adapter((1, 4), "mlx5_4", ("Ethernet", 400));
    assert_eq!(node.ports(2), json!(["mlx5_4:1", "mlx5_4:1"]));
}

#[test]
fn a_range_in_the_users_list_stands_for_its_adapters() {
    let node = Node::new(2, 1, &[0, 1]);
    (0..4).for_each(|at| node.adapter((at / 2, 4 + at), &format!("mlx5_{at}"), INFINIBAND));
    for (list, ports) in
        [("mlx5_[1-2]:1", "mlx5_1:1 mlx5_2:1"), ("^mlx5_[0-2]", "mlx5_3:1 mlx5_3:1")]
    {
        let var = |name: &str| (name == "UCX_NET_DEVICES").then(|| list.to_owned());
        let plan = node.plan("topo:nic=near", |step| with_tasks(step, unbound(2)).environment(var));
        let lists = plan.tasks.iter().map(|task| task.env["UCX_NET_DEVICES"].clone().unwrap());
        assert_eq!(Vec::from_iter(lists).join(" "), ports);
    }
}

#[test]
fn a_gpu_with_four_adapters_gets_them_all() {
    let node = Node::new(2, 1, &[0, 1]);
    for (switch, port) in (0..2).flat_map(|switch| (4..8).map(move |port| (switch, port))) {
        node.adapter((switch, port), &format!("efa_{switch}{port}"), ("Unspecified", 100));
    }
    let own = |switch| Vec::from_iter((4..8).map(|port| format!("efa_{switch}{port}:1"))).join(",");
    assert_eq!(node.ports(2), json!([own(0), own(1)]));
}

#[test]
fn a_list_for_ucx_keeps_tcp_and_a_nested_step_starts_from_the_users_own() {
    let node = Node::new(2, 1, &[0, 1]);
    (0..2).for_each(|switch| node.adapter((switch, 4), &format!("mlx5_{switch}"), INFINIBAND));
    let plan = |var: &dyn Fn(&str) -> Option<String>| {
        node.plan("topo:nic=near", |step| {
            with_tasks(step, unbound(2)).interfaces(["eth0", "lo"]).environment(var)
        })
    };
    let lists = |plan: &Plan| {
        Vec::from_iter(plan.tasks.iter().map(|it| it.env["UCX_NET_DEVICES"].clone().unwrap()))
    };
    for (given, expected) in [
        (None, ["mlx5_0:1,eth0,lo", "mlx5_1:1,eth0,lo"]),
        (Some("mlx5_0:1,mlx5_1:1,ib0"), ["mlx5_0:1,ib0", "mlx5_1:1,ib0"]),
        (Some("mlx5_1:1"), ["mlx5_1:1", "mlx5_1:1"]),
    ] {
        let outer = plan(&|name| given.filter(|_| name == "UCX_NET_DEVICES").map(str::to_owned));
        assert_eq!(lists(&outer), expected);
        assert_eq!(lists(&plan(&|name| outer.tasks[0].env.get(name)?.clone())), expected);
    }
}

#[test]
fn cray_mpich_keeps_the_users_policy_and_never_hears_two_stories() {
    let node = crate::machines::builtin("mi250x");
    let env = |given: &[(&str, &str)]| {
        let var = |name: &str| given.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
        let step = with_tasks(Step::whole_node(&node), unbound(8)).environment(var);
        plan_step(&node, "topo:nic=near", &step).tasks.remove(7).env
    };
    let names = ["MPICH_OFI_NIC_POLICY", "MPICH_OFI_NIC_MAPPING", "FI_CXI_DEVICE_NAME"];
    let set = |given| names.map(|name| env(given).contains_key(name));
    assert_eq!(set(&[("MPICH_OFI_NIC_POLICY", "NUMA")]), [false; 3]);
    assert_eq!(set(&[("SLURM_MPI_TYPE", "cray_shasta")]), [true, true, false]);
    assert_eq!(set(&[("CRAY_MPICH_VERSION", "8.1.29")]), [true, true, false]);
    assert_eq!(set(&[("FI_CXI_DEVICE_NAME", "cxi0,cxi3")]), [false, false, true]);
}

#[test]
fn cpus_without_memory_get_the_nearest_node_that_has_some() {
    let node = Node::new(4, 1, &[0, 2]);
    node.0.write("sys/devices/system/node/has_memory", "1-2");
    node.0.write("sys/devices/system/node/node0/distance", "10 32 12 32");
    assert_eq!(node.planned("-n2 --bind topo:for=mpi:cores=8", "memory_nodes"), json!([[2], [2]]));
}

#[test]
fn ranks_stay_off_slow_cores_unless_they_ask_for_that_many() {
    let node = Node::new(1, 1, &[0, 0]);
    node.0.write("sys/devices/cpu_core/cpus", "0-3");
    assert_eq!(node.planned("-n2 --bind topo:for=mpi", "cpus"), json!(["0-1", "2-3"]));
    assert_eq!(node.planned("-n2 -c4 --bind topo:for=mpi", "cpus"), json!(["0-3", "4-7"]));
}

#[test]
fn in_a_virtual_machine_nccls_hints_say_where_devices_are() {
    let node = Node::new(2, 1, &[]);
    let flat = |bus: u8| format!("pci0000:00/0000:{bus:02x}:00.0");
    let mut hints = String::new();
    for at in 0..2 {
        let (gpu, adapter) = (1 + at, 6 - at);
        node.gpu(&flat(gpu), 0, at.into());
        node.0.rdma(&flat(adapter), 0, &format!("mlx5_{}", 1 - at), INFINIBAND);
        for bus in [gpu, adapter] {
            node.0.write(format!("sys/devices/{}/numa_node", flat(bus)), -1);
            node.0.write(format!("sys/devices/{}/local_cpulist", flat(bus)), "0-15");
        }
        hints += &format!(
            r#"<cpu numaid="{}"><pci busid="ffff:ff:0{gpu}.0" class="0x060400">
               <pci busid="0000:0{gpu}:00.0" class="0x030200"/><pci busid="0000:0{adapter}:00.0" class="0x020700"/>
               </pci></cpu>"#,
            1 - at
        );
    }
    node.0.write("hints.xml", format!(r#"<system version="1">{hints}</system>"#));
    let (tree, hints) = (node.1.path().display(), node.1.path().join("hints.xml"));
    let hints = hints.display();
    for sources in [format!("{tree} --topology {hints}"), format!("{hints} --topology {tree}")] {
        let plan = run(&format!("plan --topology {sources} -n2 --bind topo:for=mpi --json")).json();
        let place = |task: &Value| {
            format!("{} {} {}", task["gpus"], task["cpus"], task["env"]["UCX_NET_DEVICES"])
        };
        let places = BTreeSet::from_iter(plan["tasks"].as_array().unwrap().iter().map(place));
        assert_eq!(Vec::from_iter(places), [r#"[0] "8-15" "mlx5_1:1""#, r#"[1] "0-7" "mlx5_0:1""#]);
    }
}

#[test]
fn pasted_tables_of_todays_machines_give_whole_cores_and_their_memory() {
    let planned = |cells: [&str; 2], field| {
        let row = |gpu: usize| {
            let links = (0..4).map(|other| if other == gpu { " X " } else { "NV18" });
            format!("GPU{gpu}\t{}\t{}\n", Vec::from_iter(links).join("\t"), cells[gpu / 2])
        };
        let header = "\tGPU0\tGPU1\tGPU2\tGPU3\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\n";
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, header.to_owned() + &String::from_iter((0..4).map(row))).unwrap();
        column(
            run(&format!(
                "plan --topology {} -n4 --bind topo:for=mpi --json",
                file.path().display()
            )),
            field,
        )
    };
    let with_threads = ["0-15,32-47\t0\t\tN/A", "16-31,48-63\t1\t\tN/A"];
    assert_eq!(
        planned(with_threads, "cpus"),
        json!(["0-7,32-39", "8-15,40-47", "16-23,48-55", "24-31,56-63"])
    );
    let grace = ["0-71\t0,3-9,11-17\t\t2", "72-143\t1,19-25,27-33\t\t18"];
    assert_eq!(planned(grace, "memory_nodes"), json!([[0], [0], [1], [1]]));
}

#[test]
fn intels_matrix_is_refused_by_name() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let matrix = "         GPU 0/0  GPU 1/0  CPU Affinity\nGPU 0/0  S        XL8      0-7\nGPU 1/0  XL8      S        0-7\n";
    std::fs::write(&file, matrix).unwrap();
    run(&format!("topo --topology {}", file.path().display()))
        .exits(2)
        .says("Intel GPUs are not supported");
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Device {
    Up,
    Down,
    Bridge,
    Smi,
}

proptest! {
    #[test]
    fn ports_are_up_real_and_on_one_fabric_and_memory_is_where_there_is_some(
        switches in vec(0..4u8, 1..=4),
        adapters in vec((
            0..4u8,
            select(vec!["InfiniBand", "Ethernet"]),
            select(vec![25u32, 100, 200, 400]),
            select(vec![Device::Up, Device::Up, Device::Up, Device::Down, Device::Bridge, Device::Smi]),
        ), 0..9),
        has_memory in 1..16u32,
        tasks in 1..=8usize,
        policy in select(vec!["preferred", "bind"]),
    ) {
        let node = Node::new(4, 1, &switches);
        let with_memory = Vec::from_iter((0..4).filter(|id| has_memory >> id & 1 == 1));
        let listed = Vec::from_iter(with_memory.iter().map(u32::to_string));
        node.0.write("sys/devices/system/node/has_memory", listed.join(","));
        let name = |at: usize| format!("{}{at}", if adapters[at].3 == Device::Smi { "smi" } else { "mlx5_" });
        for (at, &(switch, layer, gbits, device)) in adapters.iter().enumerate() {
            let place = (switch, 4 + at as u8);
            match device {
                Device::Bridge => node.bridge(place, &name(at), ("InfiniBand", gbits)),
                _ => node.adapter(place, &name(at), (layer, gbits)),
            }
            if device == Device::Down {
                let port = format!("sys/devices/{}/infiniband/{}/ports/1", on_switch(switch, place.1), name(at));
                node.0.write(format!("{port}/state"), "1: DOWN");
            }
        }
        let plan = node.plan(&format!("topo:for=mpi:mem={policy}"), |step| with_tasks(step, unbound(tasks)));

        let working = || adapters.iter().filter(|it| it.3 == Device::Up);
        let total = |layer| working().filter(|it| it.1 == layer).map(|it| it.2).sum::<u32>();
        let best = if total("InfiniBand") >= total("Ethernet") { "InfiniBand" } else { "Ethernet" };
        let is_whole = adapters.iter().all(|it| it.3 != Device::Down);
        for task in &plan.tasks {
            prop_assert!(task.ports.is_empty() == (working().count() == 0) || !is_whole);
            for port in &task.ports {
                let at = (0..adapters.len()).find(|at| *port == format!("{}:1", name(*at))).unwrap();
                prop_assert_eq!((adapters[at].1, adapters[at].3), (best, Device::Up));
            }
            prop_assert!(!task.memory_nodes.is_empty());
            prop_assert!(task.memory_nodes.iter().all(|id| with_memory.contains(id)));
        }
    }
}
