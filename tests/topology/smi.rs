//! The text of nvidia-smi, rocm-smi and amd-smi, as people paste it.

use topobind_node::topology::LinkKind;

use crate::samples::{self, dgx1_cell, dgx1_smi, gpu_names, nvidia_smi, table};
use crate::{assert_notes, builtin, each, link, links, rated, read, refused};

/// Tabs as a terminal shows them.
pub fn expand(text: &str) -> String {
    let line = |line: &str| {
        line.chars().fold(String::new(), |shown, c| match c {
            '\t' => shown.clone() + &" ".repeat(8 - shown.len() % 8),
            _ => shown + c.encode_utf8(&mut [0; 4]),
        })
    };
    text.lines().map(|text| line(text) + "\n").collect()
}

/// The ways in which a text gets changed between a terminal and a file.
fn pastes(clean: &str) -> Vec<(&'static str, Vec<u8>)> {
    let (first, rest) = clean.split_once('\n').unwrap();
    let lines = |change: fn(&str) -> String| clean.lines().map(change).collect::<String>();
    let texts = [
        ("CRLF", clean.replace('\n', "\r\n")),
        ("CR", clean.replace('\n', "\r")),
        ("BOM", format!("\u{feff}{clean}")),
        ("a blank for a tab", clean.replace('\t', " ")),
        ("four blanks for a tab", clean.replace('\t', "    ")),
        ("tab stops", expand(clean)),
        ("no-break spaces", expand(clean).replace(' ', "\u{a0}")),
        ("colours", format!("\u{1b}[4m{first}\u{1b}[0m\n{rest}")),
        ("colours without their escapes", format!("[4m{first}[0m\n{rest}")),
        (
            "prompts",
            format!(
                "\u{1b}]0;title\u{7}\u{1b}[01;32m[me@n1 ~]\u{1b}[00m$ show GPU0 > it\n{clean}[me@n1 ~]$ "
            ),
        ),
        ("a legend", format!("{clean}\nLegend:\n\n  X    = Self\n  NV#  = Some NVLinks\n")),
        ("a code fence", format!("```text\n{clean}```\n")),
        ("trimmed", clean.trim().to_owned()),
        ("indented, with blanks behind", lines(|line| format!("    {line}  \n"))),
        ("double spaced", lines(|line| format!("{line}\n\n"))),
    ];
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    texts
        .into_iter()
        .map(|(how, text)| (how, text.into_bytes()))
        .chain([("UTF-16", utf16)])
        .collect()
}

#[track_caller]
pub fn assert_pasting_changes_nothing(clean: &str) {
    let expected = read(clean);
    for (how, bytes) in pastes(clean) {
        let node = topobind_node::topology::Topology::from_bytes(&bytes)
            .unwrap_or_else(|error| panic!("{how}: {error}"));
        assert!(node == expected, "{how} changes:\n{clean}");
    }
}

#[test]
fn pasting_changes_no_format() {
    samples::all().iter().for_each(|clean| assert_pasting_changes_nothing(clean));
    assert_eq!(
        read(dgx1_smi().lines().map(|line| format!("> {line}\n")).collect::<String>()),
        read(dgx1_smi())
    );
}

#[test]
fn nvidia_smi_gives_the_links_and_cpus_of_a_dgx1() {
    let (node, dgx1) = (read(dgx1_smi()), builtin("dgx1"));
    assert_eq!(links(&node), links(&dgx1));
    let place = |node| each(node, |gpu| Some(format!("{}:{}", gpu.numa?, gpu.cpus)));
    assert_eq!(place(&node), place(&dgx1));
    assert_notes(&node, &[]);
}

#[test]
fn a_switch_is_told_from_a_mesh_by_the_links_that_a_gpu_would_need() {
    let all = |count, cell: &str| {
        rated(&read(nvidia_smi(count, |_, _| cell.into(), |_| Default::default())), 0, 1)
    };
    assert_eq!(all(4, "NV4"), (LinkKind::Nvlink, 100.0));
    assert_eq!(all(4, "NV6"), (LinkKind::Nvlink, 150.0));
    assert_eq!(all(4, "NV12"), (LinkKind::Nvswitch, 300.0));
    assert_eq!(all(16, "NV6"), (LinkKind::Nvswitch, 150.0));
}

#[test]
fn empty_affinity_cells_leave_the_others_in_their_columns() {
    for (cpus, numa, expected) in [
        ("", "", "-/"),
        ("N/A", "N/A", "-/"),
        ("", "3", "3/"),
        ("", "2-3", "-/"),
        ("8-11", "", "1/8-11"),
        ("8-11", "N/A", "1/8-11"),
    ] {
        let clean = nvidia_smi(
            3,
            |_, _| "SYS".into(),
            |gpu| {
                if gpu == 0 {
                    ["0-7".into(), if numa.is_empty() || numa == "N/A" { "" } else { "0" }.into()]
                } else {
                    [cpus.into(), numa.into()]
                }
            },
        );
        let places = each(&read(&clean), |gpu| {
            Some(format!("{}/{}", gpu.numa.map_or("-".into(), |id| id.to_string()), gpu.cpus))
        });
        assert_eq!(places, format!("0/0-7 {expected} {expected}"), "{clean}");
        assert_pasting_changes_nothing(&clean);
    }
}

#[test]
fn on_grace_the_first_of_a_list_of_numa_nodes_is_the_processors() {
    let with = |lists: [&str; 2]| {
        read(nvidia_smi(2, |_, _| "SYS".into(), |gpu| ["".into(), lists[gpu].into()]))
    };
    assert_eq!(each(&with(["0,2-17", "1,18-33"]), |gpu| gpu.numa), "0 1");
    assert_eq!(each(&with(["0-3", "0-3"]), |gpu| gpu.numa), "- -");
}

#[test]
fn with_sys_everywhere_the_numa_column_tells_pairs_apart() {
    let node = read(nvidia_smi(4, |_, _| "SYS".into(), |gpu| ["".into(), (gpu % 2).to_string()]));
    assert_eq!((link(&node, 0, 2).gbps, link(&node, 0, 1).gbps), (11.2, 8.0));
}

#[test]
fn the_nearest_adapter_is_named_from_the_legend() {
    let node = read(
        "GPU0 GPU1 NIC0 NIC1 CPU Affinity\nGPU0 X SYS SYS PXB 0-3\nGPU1 SYS X PIX NODE 4-7\n\
        NIC0 SYS PIX X SYS\nNIC1 PXB NODE SYS X\n\nNIC Legend:\n\n  NIC0: mlx5_4\n  NIC1: mlx5_bond_0\n",
    );
    assert_eq!(each(&node, |gpu| gpu.nic.clone()), "mlx5_bond_0 mlx5_4");
}

/// <https://github.com/NVIDIA/k8s-device-plugin/issues/448>
#[test]
fn an_nvlink_shown_one_way_counts_as_pcie() {
    let cell = |a, b| if (a, b) == (3, 0) { "PHB".into() } else { dgx1_cell(a, b) };
    let node = read(nvidia_smi(8, cell, |_| ["0-7".into(), "0".into()]));
    assert_eq!(
        (rated(&node, 0, 3), rated(&node, 3, 0)),
        ((LinkKind::Pcie, 12.8), (LinkKind::Pcie, 12.8))
    );
    assert_notes(&node, &["worse direction counts: GPUs 0-3"]);
}

#[test]
fn a_table_cut_at_any_byte_is_refused_or_loses_nothing() {
    for clean in [dgx1_smi(), samples::rocm_smi_bandwidth()] {
        let whole = read(&clean);
        for end in 0..clean.len() {
            let node = topobind_node::topology::Topology::from_bytes(&clean.as_bytes()[..end]);
            assert!(node.is_err() || node.is_ok_and(|node| node == whole), "{}", &clean[..end]);
        }
    }
}

#[test]
fn what_is_cut_off_or_ambiguous_is_refused_at_its_line() {
    let clean = dgx1_smi();
    let lines: Vec<&str> = clean.lines().collect();
    refused(lines[..6].join("\n"), Some(6), "cut off before the row of GPU5");
    refused(lines[1..].join("\n"), Some(1), "first line, which names the columns, is missing");
    refused(clean.replace(&format!("{}\n", lines[3]), ""), Some(4), "expected the row of GPU2");
    refused(
        clean.replace("GPU1\tNV1\t X \tNV2", "GPU1\tNV1\t X \nNV2"),
        Some(3),
        "cut off or wrapped",
    );
    refused(clean.replace("GPU1\tNV1", "GPU1\tNV?"), Some(3), "expected NV#, PIX");
    refused(clean.replacen("40-59", "40-", 1), Some(2), "the list is cut off");
    refused(clean.repeat(2), Some(10), "a second table");
    refused(
        "GPU0 GPU1 CPU Affinity NUMA Affinity\nGPU0 X SYS 0-3\nGPU1 SYS X 0-3\n",
        Some(2),
        "may be CPUs or NUMA nodes",
    );
    refused("", None, "empty");
    refused("\nbash: nvidia-smi: command not found\n", Some(2), "nvidia-smi topo -m");

    let topo = samples::rocm_smi_topo();
    refused(
        &topo[..topo.find("GPU[6]").unwrap()],
        Some(47),
        "the tables have 8 GPUs, and these lines 6",
    );
    refused(&topo[topo.find("GPU[2]").unwrap()..], Some(1), "GPU[0] are missing");
    refused(topo.replacen("XGMI", "XGM", 1), Some(26), "expected XGMI or PCIE");
    refused(topo.clone() + &topo.replace("45", "30"), None, "given twice");
}

/// <https://github.com/ROCm/rocm-systems/issues/5763>
#[test]
fn bandwidth_zero_means_routed_although_every_pair_is_one_hop() {
    let expected = links(&builtin("mi250x"));
    let both = read(samples::rocm_smi_topo() + &samples::rocm_smi_bandwidth());
    assert_eq!(each(&both, |gpu| gpu.numa), "3 3 1 1 0 0 2 2");
    for node in [both, read(samples::rocm_smi_bandwidth()), read(samples::amd_smi())] {
        assert_eq!(links(&node), expected);
    }
}

#[test]
fn showtopo_alone_tells_wires_from_routes_and_asks_for_the_widths() {
    let node = read(samples::rocm_smi_topo());
    let direct = |node| links(node).iter().map(|link| link.direct).collect::<Vec<_>>();
    assert_eq!(direct(&node), direct(&builtin("mi250x")));
    assert_notes(&node, &["--shownodesbw", "no CPU lists"]);
}

#[test]
fn pcie_weights_tell_sockets_apart() {
    let weights = table(&gpu_names(4), " ", |a, b| {
        if a == b {
            0
        } else if a / 2 == b / 2 {
            40
        } else {
            72
        }
        .to_string()
    });
    let node = read(format!("== Weight between two GPUs ==\n{weights}"));
    assert_eq!(
        (rated(&node, 0, 1), rated(&node, 0, 2)),
        ((LinkKind::Pcie, 11.2), (LinkKind::Pcie, 8.0))
    );
}

#[test]
fn amd_smi_partitions_share_their_packages_address() {
    let names = ["0000:0c:00.0", "0000:0c:00.1", "0000:22:00.0", "0000:22:00.1"].map(String::from);
    let node = read(
        "WEIGHT TABLE:\n".to_owned()
            + &table(&names, " ", |a, b| if a / 2 == b / 2 { 13 } else { 41 }.to_string()),
    );
    assert_eq!(each(&node, |gpu| gpu.pci), "0000:0c:00.0 0000:0c:00.0 0000:22:00.0 0000:22:00.0");
    assert_eq!(
        (link(&node, 0, 1).kind, link(&node, 1, 2).kind),
        (LinkKind::Package, LinkKind::Xgmi)
    );
}
