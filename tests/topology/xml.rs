//! The XML of hwloc, NCCL and RCCL.

use std::process::Command;

use topobind_node::topology::{self, LinkKind};

use crate::common::Run;
use crate::sysfs::MI250X_LINKS;
use crate::{
    assert_notes, assert_same_machine, builtin, each, link, links, merged, pairs, rated, read,
    refused, samples,
};

fn lstopo(args: &[&str]) -> String {
    Run::of(Command::new("lstopo-no-graphics").args(args).args(["--of", "xml", "-"]), "")
        .exits(0)
        .stdout
}

#[test]
fn the_hosts_that_lstopo_writes_are_read_in_both_of_its_formats() {
    for flags in ["0", "1"] {
        let node =
            read(lstopo(&["--input", "pack:2 numa:2 core:3 pu:2", "--export-xml-flags", flags]));
        let numa: Vec<_> = node
            .numa()
            .iter()
            .map(|node| (node.id, node.cpus.to_string(), node.socket.unwrap()))
            .collect();
        let expected = [(0, "0-5", 0), (1, "6-11", 0), (2, "12-17", 1), (3, "18-23", 1)];
        assert_eq!(numa, expected.map(|(id, cpus, socket)| (id, cpus.to_owned(), socket)));
        assert_eq!((node.cores().len(), node.cores()[11].to_string()), (12, "22-23".to_owned()));
    }
}

#[test]
fn sysfs_and_lstopo_agree_on_this_machines_cpus() {
    let cpus = |node: topology::Topology| {
        node.numa()
            .iter()
            .flat_map(|node| node.cpus.iter().map(|cpu| (node.id, cpu)))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        cpus(topology::load(&[] as &[&str]).unwrap()),
        cpus(read(lstopo(&["--disallowed"])))
    );
}

#[test]
fn hwlocs_made_up_rate_is_not_believed_but_an_mi250x_still_has_its_cards() {
    let node = read(samples::flat_hwloc());
    for (a, b) in pairs(8) {
        let expected = if MI250X_LINKS[a][b] == 4 { (200.0, Some(4)) } else { (50.0, None) };
        assert_eq!((link(&node, a, b).gbps, link(&node, a, b).width), expected);
    }
    assert_notes(&node, &["no real XGMI link widths"]);
}

/// An hwloc file of two sockets with these devices each.
fn two_sockets(devices: [String; 2]) -> String {
    let socket = |id: usize| {
        let place = format!(r#"os_index="{id}" cpuset="{:#x}""#, 0xf << (4 * id));
        let node = format!(r#"<object type="NUMANode" {place}/>"#);
        format!(r#"<object type="Package" {place}>{node}{}</object>"#, devices[id])
    };
    format!(
        r#"<topology><object type="Machine" cpuset="0xff">{}{}</object></topology>"#,
        socket(0),
        socket(1)
    )
}

fn device(bus: u8, ids: &str, speed: &str, inside: &str) -> String {
    let place = format!(r#"pci_busid="0000:{bus:02x}:00.0" pci_link_speed="{speed}""#);
    format!(r#"<object type="PCIDev" {place} pci_type="{ids}">{inside}</object>"#)
}

#[test]
fn serial_numbers_tell_the_cards_of_some_gcds_and_a_source_with_widths_wins() {
    let gcd = |number: u8, serial: u32| {
        let inside = format!(
            r#"<object type="OSDev" name="rsmi{number}"><info name="AMDSerial" value="{serial}"/>
            <info name="XGMIHiveID" value="1"/></object>"#
        );
        device(number + 1, "0380 [1002:7408]", "0", &inside)
    };
    let file = two_sockets([gcd(0, 7) + &gcd(1, 8) + &gcd(2, 8), String::new()]);
    assert_eq!(
        Vec::from_iter(links(&read(&file)).iter().map(|link| link.gbps)),
        [50.0, 50.0, 200.0]
    );
    let counted = samples::snapshot(3, r#"{"a": 1, "b": 2, "kind": "xgmi", "width": 3}"#);
    assert_eq!(link(&merged(&[&file, &counted]).unwrap(), 1, 2).gbps, 150.0);
}

#[test]
fn an_idle_links_speed_is_not_its_peak() {
    let cards = |speeds: [&str; 2]| {
        two_sockets([0x10, 0x80].map(|bus| {
            let card = |at: usize| device(bus + at as u8, "0302 [10de:26b9]", speeds[at], "");
            card(0) + &card(1)
        }))
    };
    for speeds in [["31.507692", "4.000000"], ["4.000000"; 2], ["31.507692", "15.753846"]] {
        let node = read(cards(speeds));
        assert_eq!(each(&node, |gpu| gpu.host_gbps), "- - - -");
        assert_eq!([1, 2, 3].map(|b| link(&node, 0, b).gbps), [11.2, 8.0, 8.0]);
        assert_notes(&node, &["idle", "only the PCI tree"]);
    }
    assert_eq!(each(&read(cards(["31.507692"; 2])), |gpu| gpu.host_gbps), "32 32 32 32");
}

#[test]
fn a_consoles_graphics_chip_is_no_gpu() {
    let es1000 = device(1, "0300 [1002:515e]", "0", "");
    assert_eq!(read(two_sockets([es1000, String::new()])).gpus().len(), 0);
    let hint = r#"<pci busid="0000:01:00.0" class="0x030000" vendor="0x1002" device="0x515e"/>"#;
    assert_eq!(read(format!(r#"<system><cpu numaid="0">{hint}</cpu></system>"#)).gpus().len(), 0);

    // An A40 may call itself a VGA controller too.
    let cards = device(2, "0300 [10de:2235]", "0", "") + &device(3, "0302 [10de:20b5]", "0", "");
    let node = read(two_sockets([device(1, "0300 [10de:128b]", "0", ""), cards]));
    assert_eq!(each(&node, |gpu| gpu.model.clone()), "NVIDIA A40 NVIDIA A100");
    assert_notes(&node, &["graphics cards", "only the PCI tree"]);
}

#[test]
fn a_device_id_gives_the_model_and_its_architecture() {
    for (ids, expected) in [
        ("1002:74a8", "AMD Instinct MI308X gfx942"),
        ("1002:74a9", "AMD Instinct MI300X gfx942"),
        ("1002:74b6", "AMD Instinct MI308X gfx942"),
        ("1002:74bd", "AMD Instinct MI300X gfx942"),
        ("1002:75b0", "AMD Instinct MI350X gfx950"),
        ("1002:75b3", "AMD Instinct MI355X gfx950"),
        ("10de:2321", "NVIDIA H100 NVL sm_90"),
        ("10de:233b", "NVIDIA H200 NVL sm_90"),
        ("10de:2348", "NVIDIA GH200 sm_90"),
        ("10de:2235", "NVIDIA A40 sm_86"),
        ("10de:26b9", "NVIDIA L40S sm_89"),
        ("10de:3182", "NVIDIA B300 sm_103"),
        ("10de:31c2", "NVIDIA GB300 sm_103"),
    ] {
        let node = read(two_sockets([device(1, &format!("0302 [{ids}]"), "0", ""), String::new()]));
        let named =
            each(&node, |gpu| Some(format!("{} {}", gpu.model.as_ref()?, gpu.arch.as_ref()?)));
        assert_eq!(named, expected);
    }
}

#[test]
fn a_file_of_hints_without_classes_says_why_it_has_no_gpu() {
    let devices =
        r#"<pci busid="0000:10:1c.0"/><pci busid="0000:10:1d.0"/><pci busid="0000:10:1e.0"/>"#;
    let node = read(format!(r#"<system><cpu numaid="0">{devices}</cpu></system>"#));
    assert_notes(&node, &["no GPU is found, since the file gives no class"]);
}

#[test]
fn nccls_partitions_are_gpus_that_share_an_address_and_its_links() {
    let card = |bus: u32, numbers: [u32; 2]| {
        let part = |part: usize| {
            let link = format!(r#"<nvlink target="0000:0{}:00.0" count="6"/>"#, 3 - bus);
            format!(r#"<gpu dev="{}" sm="100" mlopart="{part}">{link}</gpu>"#, numbers[part])
        };
        format!(r#"<pci busid="0000:0{bus}:00.0">{}{}</pci>"#, part(0), part(1))
    };
    for [first, second] in [[[0, 0], [1, 1]], [[0, 1], [2, 3]]] {
        let cards = card(1, first) + &card(2, second);
        let node = read(format!(r#"<system><cpu numaid="0" affinity="f">{cards}</cpu></system>"#));
        assert_eq!(each(&node, |gpu| Some(gpu.pci?.to_string()[5..7].to_owned())), "01 01 02 02");
        for (a, b) in pairs(4) {
            let expected = if a / 2 == b / 2 {
                (LinkKind::Package, 2000.0)
            } else {
                (LinkKind::Nvlink, 300.0)
            };
            assert_eq!(rated(&node, a, b), expected);
        }
        assert_notes(&node, &[]);
    }
}

#[test]
fn of_a_dump_of_several_hosts_the_first_is_read() {
    let socket = |host: &str, id: u32, cpus: &str| {
        let gpu = format!(r#"<pci busid="000{id}:01:00.0"><gpu dev="{id}" sm="100"/></pci>"#);
        format!(r#"<cpu host_hash="{host}" numaid="{id}" affinity="{cpus}">{gpu}</cpu>"#)
    };
    let sockets = [socket("0xb", 0, "03"), socket("0xa", 0, "0f"), socket("0xb", 1, "0c")];
    let node = read(format!("<system>{}</system>", sockets.concat()));
    assert_eq!(each(&node, |gpu| Some(gpu.cpus.clone())), "0-1 2-3");
    assert_notes(&node, &["several hosts, and only the first"]);
}

#[test]
fn hwlocs_real_rates_are() {
    let node = read(samples::hwloc(|a, b| 50_000 * MI250X_LINKS[a][b]));
    assert_same_machine(&node, &builtin("mi250x"));
    assert_notes(&node, &[]);
}

#[test]
fn rccl_lists_the_wires_and_the_routes_follow() {
    let node = read(samples::rccl());
    assert_eq!(links(&node), links(&builtin("mi250x")));
    assert_eq!(node.gpus()[0].cpus.to_string(), "48-63,112-127");
}

#[test]
fn an_xgmi_link_listed_one_way_counts_as_routed() {
    let node = read(
        samples::rccl().replace(r#"<xgmi target="0000:c6:00.0" count="4" tclass="0x038000"/>"#, ""),
    );
    assert_eq!((link(&node, 1, 0).direct, link(&node, 1, 0).gbps), (false, 45.0));
    assert_notes(&node, &["worse direction counts: GPUs 0-1"]);
}

#[test]
fn nccl_gives_switches_adapters_and_the_runtimes_order() {
    let gpu = |bus: u32, dev: u32, links: u32| {
        let switches =
            format!(r#"<nvlink target="ffff:ff:ff.0" count="{links}" tclass="0x068000"/>"#)
                .repeat(2);
        format!(
            r#"<pci busid="0000:{bus:02x}:00.0" link_speed="32.0 GT/s PCIe" link_width="16"><gpu dev="{dev}" sm="100">{switches}</gpu></pci>"#
        )
    };
    let nic = |bus: u32| {
        format!(
            r#"<pci busid="0000:{bus:02x}:00.0" class="0x020700"><nic><net name="mlx5_{bus}"/></nic></pci>"#
        )
    };
    let switch = |bus: u32, inside: String| {
        format!(r#"<pci busid="0000:{bus:02x}:00.0" class="0x060400">{inside}</pci>"#)
    };
    let (left, right) =
        (switch(1, gpu(2, 2, 9) + &gpu(3, 1, 0) + &nic(4)), switch(5, gpu(6, 0, 8) + &nic(7)));
    let node = read(format!(
        r#"<system version="1"><cpu numaid="0" affinity="ff">{left}{right}</cpu></system>"#
    ));
    assert_eq!(each(&node, |gpu| gpu.pci), "0000:06:00.0 0000:03:00.0 0000:02:00.0");
    assert_eq!(each(&node, |gpu| gpu.nic.clone()), "mlx5_7 mlx5_4 mlx5_4");
    assert_eq!(
        (rated(&node, 0, 2), rated(&node, 1, 2)),
        ((LinkKind::Nvswitch, 800.0), (LinkKind::Pcie, 64.0))
    );
}

#[test]
fn bad_xml_is_refused_at_its_line() {
    let (rccl, hwloc) = (samples::rccl(), samples::flat_hwloc());
    refused(rccl.lines().take(9).collect::<Vec<_>>().join("\n"), Some(9), "cut off");
    refused(
        format!("$ cat topo.xml\n{}", rccl.replacen("0000:c1:00.0", "c1", 1)),
        Some(4),
        "expected a PCI address in busid",
    );
    refused(
        rccl.replacen("count=\"4\"", "count=\"four\"", 1),
        Some(5),
        "expected a number in count",
    );
    refused(rccl.replacen("</gpu>", "</cpu>", 1), Some(8), "malformed XML");
    refused(rccl.replace("dev=\"1\"", "dev=\"0\""), Some(10), "several nodes");
    refused(hwloc.replacen("1000000 ", "", 1), None, "expected 64 numbers");
    refused(hwloc.replace("cpuset=\"0x0", "cpuset=\"0xg"), Some(7), "hexadecimal mask");
    refused("<?xml version=\"1.0\"?>\n<graphs/>", Some(2), "<topology> or NCCL's <system>");
    refused(rccl.repeat(2), None, "a second");
}
