//! Tables that lost a separator, or that stand in a log or among other text.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use topobind_node::topology::{LinkKind, Topology};

use crate::samples::{self, nvidia_smi};
use crate::smi::expand;
use crate::{assert_notes, each, merged, rated, read, refused};

const TABLE: &str = "\
\tGPU0\tGPU1\tNIC0\tNIC1\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID
GPU0\t X \tNV12\tPXB\tSYS\t0-31,64-95\t0\t\tN/A
GPU1\tNV12\t X \tSYS\tPXB\t32-63,96-127\t1\t\tN/A
NIC0\tPXB\tSYS\t X \tSYS
NIC1\tSYS\tPXB\tSYS\t X

NIC Legend:

  NIC0: mlx5_2
  NIC1: mlx5_7
";

fn places(node: &Topology) -> String {
    each(node, |gpu| {
        Some(format!("{}/{}", gpu.numa.map_or("-".into(), |id| id.to_string()), gpu.cpus))
    })
}

#[track_caller]
fn assert_is_the_table(text: &str) {
    let node = read(text);
    assert_eq!(places(&node), "0/0-31,64-95 1/32-63,96-127", "{text}");
    assert_eq!(each(&node, |gpu| gpu.nic.clone()), "mlx5_2 mlx5_7", "{text}");
    assert_eq!(rated(&node, 0, 1), (LinkKind::Nvlink, 300.0), "{text}");
    assert_notes(&node, &[]);
}

fn with_prefix(text: &str, prefix: &str) -> String {
    let line = |(at, line)| format!("{}{line}\n", prefix.replace('#', &format!("{at:02}")));
    text.lines().enumerate().map(line).collect()
}

/// A table's tabs as Markdown's bars.
fn markdown(text: &str) -> String {
    let line = |line: &str| {
        let mut cells = Vec::from_iter(line.split('\t'));
        if cells.len() == 1 {
            return format!("{line}\n");
        }
        // The tool puts two tabs before its last column.
        if text.contains("GPU NUMA ID") && line.starts_with("GPU") {
            cells.remove(cells.len() - 2);
        }
        let rule = if line.starts_with('\t') { "|---|:-:|\n" } else { "" };
        format!("| {} |\n{rule}", cells.join(" | "))
    };
    text.lines().map(line).collect()
}

#[test]
fn cells_that_ran_together_are_parted() {
    for form in [TABLE.to_owned(), expand(TABLE)] {
        for (left, right) in [
            ("NIC0", "NIC1"),
            ("GPU1", "NIC0"),
            ("NIC1", "CPU"),
            ("Affinity", "GPU"),
            ("PXB", "SYS"),
            ("NV12", "X"),
            ("GPU1", "NV12"),
            ("SYS", "0-31"),
            ("0", "N/A"),
            ("1", "N/A"),
            ("64-95", "0"),
        ] {
            let ends = form.match_indices(left).map(|(at, _)| form.split_at(at + left.len()));
            let mut glued = ends.filter_map(|(before, after)| {
                let after = after.strip_prefix([' ', '\t'])?.trim_start_matches([' ', '\t']);
                after.starts_with(right).then(|| format!("{before}{after}"))
            });
            assert_is_the_table(&glued.next().unwrap());
        }
    }
}

#[test]
fn a_cell_with_two_readings_is_refused_by_name() {
    let glued = "\tGPU0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\nGPU0\t X \t0-31,64-950\t\tN/A\n";
    for form in [glued.to_owned(), expand(glued)] {
        refused(form, Some(2), "\"0-31,64-950\" may be CPUs or NUMA nodes, or both run together");
    }
    let everywhere = TABLE.replace("95\t0", "950").replace("127\t1", "1271");
    refused(everywhere, Some(2), "\"0-31,64-950\" may be");
}

#[test]
fn the_other_direction_tells_where_a_count_of_nvlinks_ends() {
    let clean = nvidia_smi(2, |_, _| "NV12".into(), |_| ["0-23".into(), "0".into()]);
    let node = read(clean.replacen("NV12\t0-23", "NV120-23", 1));
    assert_eq!((&*places(&node), rated(&node, 0, 1).1), ("0/0-23 0/0-23", 300.0));
}

#[test]
fn amd_smis_full_columns_are_parted() {
    let node = read(samples::amd_smi_partitions());
    assert_eq!(
        each(&node, |gpu| Some(gpu.pci?.to_string()[5..].to_owned())),
        ["05:00.0"; 3].join(" ") + " " + &["15:00.0"; 3].join(" ")
    );
    assert_eq!(
        (rated(&node, 0, 2), rated(&node, 2, 3)),
        ((LinkKind::Package, 2000.0), (LinkKind::Xgmi, 50.0))
    );
}

#[test]
fn a_prefix_on_every_line_changes_nothing() {
    for prefix in ["WARN 2031-07-04T09:15:#.250Z ", " 3: ", "gpu07: ", "(worker_0 pid=41#) ", "// "]
    {
        assert_is_the_table(&with_prefix(TABLE, prefix));
        for clean in [samples::amd_smi(), samples::rocm_smi_topo()] {
            assert_eq!(read(with_prefix(&clean, prefix)), read(&clean));
        }
    }
}

#[test]
fn markdowns_bars_change_nothing() {
    assert_is_the_table(&markdown(TABLE));
    assert_is_the_table(&markdown(TABLE).replace("| GPU", "| **GPU").replace("**GPU N", "GPU N"));
    let empty_cells =
        nvidia_smi(2, |_, _| "SYS".into(), |gpu| [["0-3", ""][gpu].into(), ["", "1"][gpu].into()]);
    assert_eq!(places(&read(markdown(&empty_cells))), "-/0-3 1/");
}

const PEERS: &str = " \tGPU0\tGPU1\t\n GPU0\tX\tOK\t\n GPU1\tOK\tX\t\n";

#[test]
fn other_text_around_a_table_changes_nothing() {
    for other in [
        "{\n  \"gpus\": 2\n}\n",
        "<!-- Describe the bug -->\n<details>\n",
        "It hangs on GPU0 and GPU1\nGPU0 Xid 79\nNIC0: down\n",
        PEERS,
    ] {
        assert_is_the_table(&format!("{other}{TABLE}"));
        assert_is_the_table(&format!("{TABLE}{other}"));
    }
    assert_is_the_table(&TABLE.replace("GPU1\tNV12", "INFO loading the model\nGPU1\tNV12"));
}

#[test]
fn two_hosts_tables_or_a_table_and_a_snapshot_are_refused() {
    let mixed = TABLE.lines().map(|line| format!("n1: {line}\nn2: {line}\n")).collect::<String>();
    refused(mixed, Some(3), "a second table");
    refused(samples::snapshot(2, "") + TABLE, Some(1), "a table of GPUs beside this document");
}

#[test]
fn a_wrapped_row_is_refused_even_where_only_its_affinities_moved() {
    refused(TABLE.replace("\t0-31", "\n0-31"), Some(2), "cut off or wrapped");
    refused(TABLE.replace("\t32-63", "\n32-63"), Some(3), "the last row is cut off or wrapped");
}

fn two_gpus(tails: [[&str; 2]; 2]) -> String {
    nvidia_smi(2, |_, _| "NV4".into(), |gpu| tails[gpu].map(String::from))
}

#[test]
fn a_range_of_numa_nodes_names_none() {
    let node = read(two_gpus([["0-63", "0-3"], ["0-63", "0-3"]]));
    assert_eq!((&*places(&node), node.numa().len()), ("-/0-63 -/0-63", 0));
    assert_notes(&node, &["several NUMA nodes"]);
    assert_eq!(places(&read(two_gpus([["0-7", "0-1"], ["8-15", "2,5"]]))), "-/0-7 -/8-15");
}

#[test]
fn cpu_lists_that_the_tool_cut_short_are_unknown_until_another_source_has_them() {
    for cut in
        [["0,2,4,6,8,10", "1,3,5,7,9,11"], ["0,4,8,12,16", "1,5,9,13,17"], ["0-1,4-5,8-9", "2"]]
    {
        let node = read(two_gpus([[cut[0], "0"], [cut[1], "1"]]));
        assert_eq!(places(&node), "0/ 1/");
        assert_notes(&node, &["cuts long CPU lists", "no CPU lists"]);
    }
    for whole in ["0,2,4,6", "56-111,168-223", "0,2,4,6,8,10,12,14"] {
        assert_eq!(read(two_gpus([[whole, "0"]; 2])).gpus()[0].cpus.to_string(), whole);
    }
    let table = two_gpus([["0,2,4,6,8,10", "0"], ["1,3,5,7,9,11", "1"]]);
    let host =
        r#"<system><cpu numaid="0" affinity="5555"/><cpu numaid="1" affinity="aaaa"/></system>"#;
    let node = merged(&[&table, host]).unwrap();
    assert_eq!(places(&node), "0/0,2,4,6,8,10,12,14 1/1,3,5,7,9,11,13,15");
    assert_notes(&node, &[]);
}

/// A table of nvidia-smi for one of some hosts, with 0 to 3 columns of affinities.
fn nvidia_table() -> impl Strategy<Value = String> {
    let hosts = select(vec![
        [["0-47,96-143", "0"], ["48-95,144-191", "1"]],
        [["0-23", "0"], ["24-47", "1"]],
        [["48-63,176-191", "3"], ["112-127,240-255", "7"]],
        [["16-31", "0"], ["0-15", "1"]],
        [["0-71", "0,2-17"], ["72-143", "1,18-33"]],
        [["0-31", "0-1"], ["0-31", "0-1"]],
        [["0-127", "N/A"], ["0-127", "N/A"]],
        [["0-15", ""], ["0-15", ""]],
        [["4-7", "0"], ["", "1"]],
        [["", "2-3"], ["5", "0"]],
        [["2", "10"], ["12,14", "11"]],
        [["0,2,4,6,8,10", "0"], ["1,3,5,7,9,11", "1"]],
    ]);
    let cells =
        prop::collection::vec(select(vec!["NV1", "NV2", "NV12", "NV18", "PIX", "NODE", "SYS"]), 12);
    let nics = select(vec![
        vec![],
        vec!["NIC0", "NIC1"],
        vec!["mlx5_0", "mlx5_10"],
        vec!["ibp3s0", "ibp4s0"],
    ]);
    (1..5usize, nics, 0..4usize, hosts, cells, any::<bool>()).prop_map(
        |(gpus, nics, columns, host, cells, grace)| {
            let titles = ["CPU Affinity", "NUMA Affinity", "GPU NUMA ID"];
            let names = samples::gpu_names(gpus);
            let header = names.iter().map(String::as_str).chain(nics.clone());
            let header = Vec::from_iter(header.chain(titles.into_iter().take(columns)));
            let mut text = format!("\t{}\n", header.join("\t"));
            for (gpu, name) in names.iter().enumerate() {
                let link = |to| if to == gpu { " X " } else { cells[(gpu * to + gpu + to) % 12] };
                let own_node = if grace { format!("\t{}", 2 + 8 * gpu) } else { "\tN/A".into() };
                let [cpus, nodes] = host[gpu * 2 / gpus];
                let row = (0..gpus).map(link).chain(["PXB", "SYS"].into_iter().take(nics.len()));
                let row = row.chain([cpus, nodes, &own_node].into_iter().take(columns));
                text += &format!("{name}\t{}\n", Vec::from_iter(row).join("\t"));
            }
            text + "\nNIC Legend:\n\n  NIC0: mlx5_4\n  NIC1: mlx5_bond_0\n"
        },
    )
}

/// A clean table, and the same as a terminal, an editor or Markdown would have it.
fn table() -> impl Strategy<Value = (String, String)> {
    let amd = select(vec![
        samples::rocm_smi_topo() + &samples::rocm_smi_bandwidth(),
        samples::amd_smi(),
        samples::amd_smi_partitions(),
    ]);
    (prop_oneof![5 => nvidia_table(), 1 => amd], 0..4).prop_map(|(clean, form)| {
        let shown = match form {
            0 => expand(&clean),
            1 => clean.replace('\t', "    "),
            2 => markdown(&clean),
            _ => clean.clone(),
        };
        (clean, shown)
    })
}

/// The text without one of its blanks, tabs, bars and line ends, or without a whole gap.
fn lose_separator(text: &str, which: Index, whole_gap: bool) -> String {
    let is_gap = |c| matches!(c, ' ' | '\t' | '|');
    let separators = Vec::from_iter(text.match_indices(|c| is_gap(c) || c == '\n'));
    let (before, after) = text.split_at(which.get(&separators).0);
    if whole_gap && !after.starts_with('\n') {
        format!("{}{}", before.trim_end_matches(is_gap), after.trim_start_matches(is_gap))
    } else {
        format!("{before}{}", &after[1..])
    }
}

fn talk() -> impl Strategy<Value = String> {
    let words = select(vec![
        "GPU0",
        "GPU1",
        "GPU",
        "X",
        "NV12",
        "SYS",
        "NIC0:",
        "0",
        "0-7",
        "N/A",
        "weight",
        "|",
        "{",
        "}",
        "\"gpus\":",
        "<!--",
        "-->",
        "12:00:01.5",
        "0000:c1:00.0",
        "CPU Affinity",
        "error",
        "\n",
    ]);
    prop_oneof![prop::collection::vec(words, 0..8).prop_map(|words| words.join(" ")), "[ -~]{0,24}"]
}

fn assert_same_or_refused(clean: &str, text: &str) -> Result<(), TestCaseError> {
    match Topology::from_bytes(text.as_bytes()) {
        Ok(node) => {
            let clean = read(clean);
            prop_assert!(node == clean, "{} for {}:\n{text}", places(&node), places(&clean));
        }
        Err(error) => prop_assert!(error.syntax().is_some(), "no place in {error}:\n{text}"),
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: std::env::var("PROPTEST_CASES").map_or(1500, |cases| cases.parse().unwrap()),
        rng_seed: RngSeed::Fixed(16),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_lost_separator_never_gives_another_result(
        (clean, shown) in table(), which: Index, whole_gap: bool,
    ) {
        assert_same_or_refused(&clean, &lose_separator(&shown, which, whole_gap))?;
    }

    #[test]
    fn a_prefix_never_gives_another_result((clean, shown) in table(), prefix in talk()) {
        assert_same_or_refused(&clean, &with_prefix(&shown, &format!("{} ", prefix.replace('\n', ""))))?;
    }

    #[test]
    fn surrounding_text_never_gives_another_result(
        (clean, shown) in table(), before in talk(), after in talk(),
    ) {
        assert_same_or_refused(&clean, &format!("{before}\n{shown}{after}"))?;
    }
}
