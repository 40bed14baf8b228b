//! Network adapters: what each source says of them, and which of them a GPU gets.

use serde_json::{Value, json};
use topobind_node::topology::{
    AdapterKind, Distance, GpuIndex, LinkLayer, PortState, Topology, live,
};

use crate::sysfs::{self, Sysfs};
use crate::{builtin, each, merged, read, refused};

/// A GPU's candidates, as `mlx5_0:1 mlx5_1:1`.
fn candidates(node: &Topology, gpu: usize) -> String {
    let ports = node.candidate_ports(GpuIndex(gpu), |_, _| true).into_iter();
    let name = |at: usize| &node.adapters()[at].name;
    Vec::from_iter(ports.map(|one| format!("{}:{}", name(one.adapter), one.port.number))).join(" ")
}

fn nics(node: &Topology) -> String {
    each(node, |gpu| gpu.nic.clone())
}

/// A snapshot of two GPUs and these adapters.
fn snapshot(adapters: Value) -> String {
    let gpus = [0, 1].map(|index| json!({"index": index, "vendor": "nvidia"}));
    json!({"version": 1, "gpus": gpus, "adapters": adapters}).to_string()
}

fn adapter(name: &str, distance: &str, state: &str, gbits: u32) -> Value {
    let port = json!({"number": 1, "state": state, "mbits": 1000 * gbits});
    json!({"name": name, "ports": [port], "gpus": {distance: "0-1"}})
}

/// Sets port 1 of one of the DGX-1's adapters.
fn set_port(tree: &Sysfs, adapter: usize, state: &str, rate: &str) {
    let bus = sysfs::DGX1_BUSES[2 * adapter] - 1;
    let device = format!("sys/bus/pci/devices/0000:{bus:02x}:00.0/infiniband/mlx5_{adapter}");
    tree.write(format!("{device}/node_guid"), format!("0c42:a103:0000:000{adapter}"));
    for (file, value) in [("state", state), ("rate", rate), ("link_layer", "InfiniBand")] {
        tree.write(format!("{device}/ports/1/{file}"), value);
    }
}

#[test]
fn each_gpu_of_a_dgx_h100_has_an_adapter_on_its_switch() {
    let node = builtin("dgx-h100");
    for (gpu, number) in [0, 3, 4, 5, 6, 9, 10, 11].into_iter().enumerate() {
        assert_eq!(candidates(&node, gpu), format!("mlx5_{number}:1"));
        assert_eq!(node.adapters()[gpu].distance(GpuIndex(gpu)), Some(Distance::Switch));
    }
}

#[test]
fn slingshot_adapters_have_their_cxi_names() {
    let directory = tempfile::tempdir().unwrap();
    sysfs::mi250x(directory.path(), 1);
    for node in [builtin("mi250x"), live::discover(directory.path()).unwrap()] {
        for gpu in 0..8 {
            let [only] = node.candidate_ports(GpuIndex(gpu), |_, _| true)[..] else { panic!() };
            let adapter = &node.adapters()[only.adapter];
            assert_eq!(adapter.kind, AdapterKind::Slingshot);
            assert_eq!(adapter.cxi, Some(format!("cxi{}", gpu / 2)));
        }
    }
}

#[test]
fn a_port_that_is_down_or_much_slower_than_an_equally_near_one_is_never_chosen() {
    let with = |first: Value, second: Value| read(snapshot(json!([first, second])));
    let good = || adapter("mlx5_1", "pix", "active", 200);
    for (other, ports, names) in [
        (adapter("mlx5_0", "pix", "active", 200), "mlx5_0:1 mlx5_1:1", "mlx5_0 mlx5_1"),
        (adapter("mlx5_0", "pix", "down", 400), "mlx5_1:1", "mlx5_1 mlx5_1"),
        (adapter("mlx5_0", "pix", "active", 100), "mlx5_1:1", "mlx5_1 mlx5_1"),
        (adapter("mlx5_0", "sys", "active", 400), "mlx5_1:1", "mlx5_1 mlx5_1"),
        (adapter("eth0", "pix", "active", 400), "mlx5_1:1", "mlx5_1 mlx5_1"),
    ] {
        let node = with(other, good());
        assert_eq!((&*candidates(&node, 0), &*nics(&node)), (ports, names));
    }
    let cut_off = with(adapter("mlx5_0", "pix", "down", 200), adapter("eth0", "pix", "active", 1));
    assert_eq!(nics(&cut_off), "- -");
}

#[test]
fn the_choice_is_made_among_the_allowed_ports() {
    let node = builtin("dgx-h100");
    let allowed = ["mlx5_4", "mlx5_9"];
    let ports = node.candidate_ports(GpuIndex(0), |adapter, _| allowed.contains(&&*adapter.name));
    assert_eq!(Vec::from_iter(ports.iter().map(|port| port.adapter)), [2]);
}

#[test]
fn sysfs_gives_ports_and_a_stored_node_follows_them() {
    let directory = tempfile::tempdir().unwrap();
    let tree = sysfs::dgx1(directory.path(), [0, 1, 2, 3, 4, 5, 6, 7]);
    set_port(&tree, 0, "1: DOWN", "10 Gb/sec (4X SDR)");
    (1..4).for_each(|adapter| set_port(&tree, adapter, "4: ACTIVE", "100 Gb/sec (4X EDR)"));
    let mut node = live::discover(tree.root()).unwrap();
    assert_eq!(nics(&node), "mlx5_1 mlx5_1 mlx5_1 mlx5_1 mlx5_2 mlx5_2 mlx5_3 mlx5_3");
    let (adapter, port) = (&node.adapters()[1], node.adapters()[1].ports[0]);
    assert_eq!(adapter.node_guid.as_deref(), Some("0c42:a103:0000:0001"));
    assert_eq!(
        (port.state, port.mbits, port.link_layer),
        (Some(PortState::Active), Some(100_000), Some(LinkLayer::Infiniband))
    );
    assert_eq!(read(serde_json::to_vec(&node).unwrap()), node);

    set_port(&tree, 0, "4: ACTIVE", "100 Gb/sec (4X EDR)");
    set_port(&tree, 3, "2: INIT", "100 Gb/sec (4X EDR)");
    live::refresh_ports(&mut node, tree.root());
    assert_eq!(nics(&node), "mlx5_0 mlx5_0 mlx5_1 mlx5_1 mlx5_2 mlx5_2 mlx5_2 mlx5_2");
}

const TWO_PORTS: &str = r#"<system version="1"><cpu numaid="0" affinity="0f">
    <pci busid="0000:10:00.0" class="0x030200"><gpu dev="0" sm="90"/></pci>
    <pci busid="0000:20:00.0" class="0x020700"><nic>
      <net name="mlx5_2" speed="25000" port="1"/><net name="mlx5_3" speed="400000" port="2"/>
    </nic></pci></cpu></system>"#;

#[test]
fn nccl_gives_the_speed_of_each_port() {
    assert_eq!(candidates(&read(TWO_PORTS), 0), "mlx5_3:2");
}

#[test]
fn hwloc_gives_the_state_of_each_port() {
    let nic = |bus: u32, state: u32| {
        format!(
            r#"<object type="PCIDev" pci_busid="0000:0{bus}:00.0" pci_type="0207 [15b3:1021]">
            <object type="OSDev" name="mlx5_{bus}" osdev_type="3">
            <info name="Port1State" value="{state}"/></object></object>"#
        )
    };
    let node = read(format!(
        r#"<topology><object type="Machine" cpuset="0x3">{}{}
        <object type="PCIDev" pci_busid="0000:09:00.0" pci_type="0302 [10de:2330]"/>
        </object></topology>"#,
        nic(1, 1),
        nic(2, 4)
    ));
    assert_eq!(candidates(&node, 0), "mlx5_2:1");
}

#[test]
fn a_later_source_tells_which_of_a_tables_adapters_is_slow() {
    let table = "GPU0 mlx5_2 mlx5_3 CPU Affinity\nGPU0 X PIX PIX 0-3\n";
    assert_eq!(nics(&read(table)), "mlx5_2");
    let stored = serde_json::to_string(&read(table)).unwrap();
    for first in [table, &stored] {
        let node = merged(&[first, TWO_PORTS]).unwrap();
        assert_eq!((&*nics(&node), node.adapters().len()), ("mlx5_3", 2));
        assert_eq!(node.adapters()[1].distance(GpuIndex(0)), Some(Distance::Switch));
    }
}

#[test]
fn an_adapter_that_a_snapshot_only_names_is_the_gpus_candidate() {
    let node = read(r#"{"version": 1, "gpus": [{"index": 0, "vendor": "amd", "nic": "hsn2"}]}"#);
    assert_eq!(candidates(&node, 0), "hsn2:1");
    assert_eq!(node.adapters()[0].cxi.as_deref(), Some("cxi2"));
}

#[test]
fn a_bad_adapter_in_a_snapshot_is_refused() {
    for (adapters, cause) in [
        (json!([{"name": "a", "gpus": {"pix": "0", "sys": "0"}}]), "GPU 0 is at two distances"),
        (json!([{"name": "a", "ports": [{"number": 1}, {"number": 1}]}]), "port 1 is listed twice"),
        (json!([{"name": "a"}, {"name": "a"}]), "adapter \"a\" is listed twice"),
    ] {
        refused(snapshot(adapters), None, cause);
    }
}

#[test]
fn the_distance_to_a_gpu_that_was_deleted_from_a_snapshot_is_ignored() {
    let node = read(snapshot(json!([{"name": "mlx5_0", "gpus": {"pix": "1-7"}}])));
    assert_eq!(nics(&node), "- mlx5_0");
}
