//! Memory, adapters and presets.

use serde_json::{Value, json};
use topobind::gpu_bind::{Memory, Plan, Rank, Request, Step};
use topobind_node::topology::Topology;

use crate::command::{column, run};
use crate::machines::{blocks, builtin, cpus, plan, plan_step, unbound, wired, with_tasks};

/// One variable of each task, with `-` where it is not set.
fn variable(plan: &Plan, name: &str) -> String {
    let value = |env: Option<&Option<String>>| env.cloned().flatten().unwrap_or("-".to_owned());
    plan.tasks.iter().map(|task| value(task.env.get(name))).collect::<Vec<_>>().join(" ")
}

fn plan_with(node: &Topology, request: &str, tasks: u32, variables: &[(&str, &str)]) -> Plan {
    let var = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
    let step = with_tasks(Step::whole_node(node), blocks(tasks, 8)).environment(var);
    plan_step(node, request, &step)
}

#[test]
fn presets_stand_for_their_keys_and_keys_beside_them_win() {
    let full = |text: &str, site: &str| {
        text.parse::<Request>().unwrap().or(&site.parse().unwrap()).to_string()
    };
    for (text, site, keys) in [
        ("topo:for=mpi", "topo", "for=mpi:cores=auto:mem=preferred:nic=near"),
        ("topo:for=torch", "topo:view=own", "for=torch:gpus=1:view=all:cores=auto:mem=preferred"),
        ("topo:mem=bind:for=jax:cores=4", "topo", "for=jax:view=all:cores=4:mem=bind"),
        ("topo:for=mpi:cpus=keep:nic=keep", "topo", "for=mpi:cpus=keep:mem=preferred:nic=keep"),
        ("topo:cpus=keep", "topo:cores=auto", "cpus=keep"),
        ("topo:grid=2X4:traffic=1x0", "topo", "cores=auto:grid=2x4:traffic=1x0"),
    ] {
        assert_eq!(full(text, site), format!("topo:{keys}"));
    }
}

#[test]
fn a_bad_value_is_refused_with_the_legal_ones() {
    for (keys, legal) in [
        ("for=tf", "(values: mpi, torch, jax, torchrun)"),
        ("cores=0", "(values: auto, 1 to 8192)"),
        ("mem=local", "(values: keep, preferred, bind)"),
        ("nic=mlx5_0", "(values: keep, near)"),
        ("grid=8x0", "such as 8x8x4"),
        ("grid=65536x65536x2", "1 to 16777216 ranks"),
        ("grid=1x1x1x1x1x1x1x1x1", "up to 8 sides"),
        ("grid=2x2:traffic=0x0", "not all 0"),
        ("grid=2x2:traffic=1x2x3", "needs a grid of as many dimensions"),
        ("traffic=1x2", "needs a grid of as many dimensions"),
    ] {
        let error = format!("topo:{keys}").parse::<Request>().unwrap_err().to_string();
        assert!(error.contains(legal), "{error}");
    }
}

#[test]
fn memory_follows_the_cores() {
    let options = "plan --topology mi250x -n4 --json --bind topo:cores=auto";
    assert_eq!(column(run(&format!("{options}:mem=bind")), "numa"), json!([[3], [1], [0], [2]]));
    assert_eq!(column(run(&format!("{options}:mem=bind")), "memory"), json!(vec!["bind"; 4]));
    assert_eq!(column(run(options), "memory"), json!(vec!["keep"; 4]));

    let unknown = plan(&builtin("mi250x"), "topo:mem=bind", unbound(2));
    assert!(unknown.tasks.iter().all(|task| task.memory == Memory::Keep));
    assert!(matches!(&unknown.notes[..], [note] if note.starts_with("the memory policy stays")));
}

#[test]
fn a_gpus_own_memory_node_stays_usable() {
    let gh200: Topology = serde_json::from_value(json!({
        "version": 1,
        "numa": [
            {"id": 0, "cpus": "0-71"}, {"id": 1, "cpus": "72-143"},
            {"id": 4, "cpus": "", "memory_only": true}, {"id": 12, "cpus": "", "memory_only": true},
        ],
        "gpus": [{"index": 0, "vendor": "nvidia", "numa": 0}, {"index": 1, "vendor": "nvidia", "numa": 1}],
    }))
    .unwrap();
    let nodes = |request| plan(&gh200, request, blocks(2, 72)).tasks[1].memory_nodes.clone();
    assert_eq!(nodes("topo:mem=bind"), [1, 4, 12]);
    assert_eq!(nodes("topo:mem=preferred"), [1]);
}

#[test]
fn each_rank_of_a_dgx_h100_gets_the_adapter_on_its_gpus_switch() {
    let plan = plan(&builtin("dgx-h100"), "topo:for=mpi", vec![cpus("0-223"); 8]);
    assert_eq!(variable(&plan, "TOPOBIND_GPUS"), "0 1 2 3 4 5 6 7");
    let ports = [0, 3, 4, 5, 6, 9, 10, 11].map(|number| format!("mlx5_{number}:1"));
    assert_eq!(variable(&plan, "UCX_NET_DEVICES"), ports.join(" "));
    assert_eq!(variable(&plan, "NCCL_IB_HCA"), ["-"; 8].join(" "));
    assert!(plan.tasks[1].to_string().ends_with("memory preferred on NUMA 0, adapter mlx5_3:1"));
}

#[test]
fn slingshot_is_named_to_libfabric_and_to_cray_mpich() {
    let node = builtin("mi250x");
    let plan = plan_with(&node, "topo:nic=near", 8, &[]);
    assert_eq!(variable(&plan, "TOPOBIND_GPUS"), "4 5 2 3 6 7 0 1");
    assert_eq!(variable(&plan, "FI_CXI_DEVICE_NAME"), "cxi2 cxi2 cxi1 cxi1 cxi3 cxi3 cxi0 cxi0");
    assert_eq!(variable(&plan, "MPICH_OFI_NIC_POLICY"), ["USER"; 8].join(" "));
    assert_eq!(variable(&plan, "MPICH_OFI_NIC_MAPPING"), ["0:6,7;1:2,3;2:0,1;3:4,5"; 8].join(" "));

    let own = plan_with(&node, "topo:nic=near", 1, &[("MPICH_OFI_NIC_MAPPING", "0:0")]);
    assert_eq!(variable(&own, "MPICH_OFI_NIC_MAPPING"), "-");
    assert_eq!(own.notes, ["no adapter was chosen, because MPICH_OFI_NIC_MAPPING is set"]);
}

/// Four GPUs, all equally near to adapters with these ports.
fn behind_one_switch(ports: &[Value]) -> Topology {
    let adapter = |(at, ports): (usize, &Value)| json!({"name": format!("mlx5_{at}"), "kind": "rdma", "ports": ports, "gpus": {"pix": "0-3"}});
    let gpus = (0..4).map(|index| json!({"index": index, "vendor": "nvidia"}));
    let adapters: Vec<Value> = ports.iter().enumerate().map(adapter).collect();
    let node = json!({"version": 1, "gpus": Vec::from_iter(gpus), "adapters": adapters});
    serde_json::from_value(node).unwrap()
}

#[test]
fn ranks_share_the_ports_that_are_up_fast_and_allowed() {
    let port = |number, state, gbits: u32| json!({"number": number, "state": state, "mbits": 1000 * gbits});
    let node = behind_one_switch(&[
        json!([port(1, "down", 400)]),
        json!([port(1, "active", 25)]),
        json!([port(1, "down", 400), port(2, "active", 400)]),
        json!([port(1, "active", 400)]),
    ]);
    let chosen = |variables| {
        let plan = plan_with(&node, "topo:nic=near", 4, variables);
        (variable(&plan, "UCX_NET_DEVICES"), plan.notes)
    };
    assert_eq!(chosen(&[]), ("mlx5_2:2 mlx5_3:1 mlx5_2:2 mlx5_3:1".to_owned(), vec![]));
    assert_eq!(chosen(&[("UCX_NET_DEVICES", "mlx5_0:1,mlx5_3:1")]).0, ["mlx5_3:1"; 4].join(" "));
    assert_eq!(chosen(&[("UCX_NET_DEVICES", "^mlx5_3")]).0, ["mlx5_2:2"; 4].join(" "));
    // What an outer step chose is no list of the user's.
    let outer = [("UCX_NET_DEVICES", "mlx5_3:1"), ("TOPOBIND_ADDED", "UCX_NET_DEVICES")];
    assert_eq!(chosen(&outer), chosen(&[]));

    let (none, notes) = chosen(&[("UCX_NET_DEVICES", "mlx5_0:1")]);
    assert!(none == "- - - -" && notes[0].contains("UCX_NET_DEVICES names no port that is up"));
    let bare = plan(&wired(2, |_, _| None), "topo:nic=near", unbound(2));
    assert!(matches!(&bare.notes[..], [note] if note.contains("no RDMA or Slingshot adapter")));
}

#[test]
fn torch_and_jax_learn_their_place_in_the_job() {
    let node = builtin("dgx-h100");
    let step = Step::whole_node(&node)
        .tasks([2, 5].map(|rank| (Rank(rank), cpus("0-223"))))
        .job_tasks(6)
        .rendezvous(Some("n1".to_owned()), Some(20_001))
        .environment(|name| (name == "MASTER_PORT").then(|| "1234".to_owned()));
    let torch = plan_step(&node, "topo:for=torch", &step);
    for (name, values) in [
        ("RANK", "2 5"),
        ("LOCAL_RANK", "0 1"),
        ("WORLD_SIZE", "6 6"),
        ("LOCAL_WORLD_SIZE", "2 2"),
        ("MASTER_ADDR", "n1 n1"),
        ("MASTER_PORT", "1234 1234"),
        ("TOPOBIND_DEVICES", "0 1"),
        ("OMP_PLACES", "- -"),
    ] {
        assert_eq!(variable(&torch, name), values, "{name}");
    }
    let jax = plan_step(&node, "topo:for=jax", &step);
    assert_eq!(variable(&jax, "JAX_LOCAL_DEVICE_IDS"), "0,1,2,3 4,5,6,7");
}

#[test]
fn the_picture_names_each_ranks_memory_and_adapter() {
    let svg = run("plan --topology dgx-h100 -n8 --bind topo:for=mpi --format svg").exits(0).stdout;
    assert!(svg.contains(">rank 7, memory preferred on NUMA 1, mlx5_11:1<"), "{svg}");
}
