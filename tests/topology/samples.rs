//! Files in each format, generated from the published facts of two machines.
#![allow(dead_code, reason = "the benchmark uses a part")]

use std::fmt::Write;

use crate::nvml::DGX1_LINKS;
use crate::sysfs::{MI250X_GCDS, MI250X_LINKS, MI250X_WEIGHTS};

/// A table with a row and a column for each name, as the SMI tools draw it.
pub fn table(names: &[String], gap: &str, cell: impl Fn(usize, usize) -> String) -> String {
    let mut text = format!("{gap}{}\n", names.join(gap));
    for (row, name) in names.iter().enumerate() {
        let cells: Vec<String> = (0..names.len()).map(|column| cell(row, column)).collect();
        writeln!(text, "{name}{gap}{}", cells.join(gap)).unwrap();
    }
    text
}

pub fn gpu_names(count: usize) -> Vec<String> {
    (0..count).map(|gpu| format!("GPU{gpu}")).collect()
}

/// `nvidia-smi topo -m` of a recent driver. `tail` gives a GPU's CPU and NUMA affinity.
pub fn nvidia_smi(
    count: usize,
    cell: impl Fn(usize, usize) -> String,
    tail: impl Fn(usize) -> [String; 2],
) -> String {
    let mut text =
        format!("\t{}\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\n", gpu_names(count).join("\t"));
    for gpu in 0..count {
        let cells: Vec<String> =
            (0..count).map(|to| if to == gpu { " X ".into() } else { cell(gpu, to) }).collect();
        let [cpus, numa] = tail(gpu);
        writeln!(text, "GPU{gpu}\t{}\t{cpus}\t{numa}\t\tN/A", cells.join("\t")).unwrap();
    }
    text
}

pub fn dgx1_cell(a: usize, b: usize) -> String {
    if DGX1_LINKS[a][b] == 0 { "SYS".into() } else { format!("NV{}", DGX1_LINKS[a][b]) }
}

pub fn dgx1_smi() -> String {
    nvidia_smi(8, dgx1_cell, |gpu| {
        [["0-19,40-59", "20-39,60-79"][gpu / 4].into(), (gpu / 4).to_string()]
    })
}

fn mi250x_rates(a: usize, b: usize) -> String {
    let links = MI250X_LINKS[a][b];
    if a == b { "N/A".into() } else { format!("{}-{}", 50_000 * links.min(1), 50_000 * links) }
}

/// `rocm-smi --showtopo` on an MI250X node.
pub fn rocm_smi_topo() -> String {
    let names = gpu_names(8);
    let mut text = String::from("====== ROCm System Management Interface ======\n");
    let mut section = |title, cell: &dyn Fn(usize, usize) -> String| {
        let table = table(&names, "   ", |a, b| if a == b { "0".into() } else { cell(a, b) });
        writeln!(text, "====== {title} between two GPUs ======\n{table}").unwrap();
    };
    section("Weight", &|a, b| MI250X_WEIGHTS[a][b].to_string());
    section("Hops", &|_, _| "1".into());
    section("Link Type", &|_, _| "XGMI".into());
    text.push_str("====== Numa Nodes ======\n");
    for (gpu, (_, numa)) in MI250X_GCDS.iter().enumerate() {
        writeln!(text, "GPU[{gpu}]\t\t: (Topology) Numa Node: {numa}").unwrap();
        writeln!(text, "GPU[{gpu}]\t\t: (Topology) Numa Affinity: {numa}").unwrap();
    }
    text + "====== End of ROCm SMI Log ======\n"
}

/// `rocm-smi --shownodesbw` on the same node.
pub fn rocm_smi_bandwidth() -> String {
    format!(
        "====== Bandwidth ======\n{}Format: min-max; Units: mps\n",
        table(&gpu_names(8), "  ", mi250x_rates)
    )
}

/// `amd-smi topology` on the same node.
pub fn amd_smi() -> String {
    let names: Vec<String> =
        MI250X_GCDS.iter().map(|(bus, _)| format!("0000:{bus:02x}:00.0")).collect();
    let section = |title, cell: &dyn Fn(usize, usize) -> String| {
        format!("{title} TABLE:\n{}\n", table(&names, " ", cell))
    };
    section("ACCESS", &|_, _| "ENABLED".into())
        + &section("WEIGHT", &|a, b| MI250X_WEIGHTS[a][b].to_string())
        + &section("HOPS", &|a, b| u8::from(a != b).to_string())
        + &section("LINK TYPE", &|a, b| if a == b { "SELF" } else { "XGMI" }.into())
        + &section("NUMA BW", &mi250x_rates)
}

/// `amd-smi topology` on two GPUs in three partitions each. Its columns are 13 wide, and a rate
/// within a GPU fills one.
pub fn amd_smi_partitions() -> String {
    let names = Vec::from_iter((0..6).map(|gpu| format!("0000:{}5:00.{}", gpu / 3, gpu % 3)));
    let section = |title, [own, within, between]: [&str; 3]| {
        let mut text = format!("{title} TABLE:\n{:13}{}\n", "", names.join(" "));
        for (a, name) in names.iter().enumerate() {
            let cell =
                |b| if a == b { own } else { [between, within][usize::from(a / 3 == b / 3)] };
            let cells = String::from_iter((0..6).map(|b| format!("{:13}", cell(b))));
            writeln!(text, "{name} {}", cells.trim_end()).unwrap();
        }
        text
    };
    section("WEIGHT", ["0", "13", "41"])
        + &section("NUMA BW", ["N/A", "819200-819200", "0-0"])
        + &section("ATOMICS", ["SELF", "64,32", "64,32"])
}

/// A mask of `count` cores from `first` and their second threads, on a host of 64 cores.
fn mask(first: u32, count: u32, prefix: &str) -> String {
    let cores = (u64::MAX >> (64 - count)) << first;
    let half = format!("{prefix}{:08x},{prefix}{:08x}", cores >> 32, cores & 0xffff_ffff);
    format!("{half},{half}")
}

/// An RCCL dump of the same node.
pub fn rccl() -> String {
    let mut text = String::from("<system version=\"2\">\n");
    for (gpu, (bus, numa)) in MI250X_GCDS.into_iter().enumerate() {
        if gpu % 2 == 0 {
            writeln!(text, r#"<cpu numaid="{numa}" affinity="{}">"#, mask(16 * numa, 16, ""))
                .unwrap();
        }
        let ids = r#"class="0x038000" vendor="0x1002" device="0x7408" link_speed="16 GT/s" link_width="16""#;
        writeln!(
            text,
            "<pci busid=\"0000:{bus:02x}:00.0\" {ids}>\n<gpu dev=\"{gpu}\" gcn=\"910\">"
        )
        .unwrap();
        for (count, (peer, _)) in
            MI250X_LINKS[gpu].iter().zip(MI250X_GCDS).filter(|(count, _)| **count > 0)
        {
            writeln!(
                text,
                r#"<xgmi target="0000:{peer:02x}:00.0" count="{count}" tclass="0x038000"/>"#
            )
            .unwrap();
        }
        text.push_str(if gpu % 2 == 0 { "</gpu></pci>\n" } else { "</gpu></pci></cpu>\n" });
    }
    text + "</system>\n"
}

/// hwloc 2's XML of the same node. `mbps` fills its XGMI matrix.
pub fn hwloc(mbps: impl Fn(usize, usize) -> u32) -> String {
    let open = |kind: &str, index: u32, first, count| {
        format!(
            "<object type=\"{kind}\" os_index=\"{index}\" cpuset=\"{}\">\n",
            mask(first, count, "0x")
        )
    };
    let mut text = String::from(
        "<?xml version=\"1.0\"?>\n<!DOCTYPE topology SYSTEM \"hwloc2.dtd\">\n<topology version=\"2.0\">\n",
    );
    text += &(open("Machine", 0, 0, 64) + &open("Package", 0, 0, 64));
    for (cache, gpu) in (0..).zip([4, 5, 2, 3, 6, 7, 0, 1]) {
        if cache % 2 == 0 {
            text += &(open("Group", 0, 8 * cache, 16)
                + &open("NUMANode", cache / 2, 8 * cache, 16)
                + "</object>\n");
        }
        text += &open("L3Cache", cache, 8 * cache, 8);
        (8 * cache..8 * cache + 8)
            .for_each(|core| text += &(open("Core", core, core, 1) + "</object>\n"));
        let bus = MI250X_GCDS[gpu].0;
        let pci = format!(
            r#"pci_busid="0000:{bus:02x}:00.0" pci_type="0380 [1002:7408] [1002:0b0c] 00" pci_link_speed="31.507692""#
        );
        writeln!(text, r#"<object type="PCIDev" {pci}><object type="OSDev" gp_index="70{gpu}" name="rsmi{gpu}"/></object>"#).unwrap();
        text += if cache % 2 == 0 { "</object>\n" } else { "</object></object>\n" };
    }
    text += "</object></object>\n<distances2 type=\"OSDev\" nbobjs=\"8\" name=\"XGMIBandwidth\" indexing=\"gp\">\n";
    text += "<indexes>700 701 702 703 704 705 706 707 </indexes>\n";
    for a in 0..8 {
        let row: Vec<String> =
            (0..8).map(|b| if a == b { 1_000_000 } else { mbps(a, b) }.to_string()).collect();
        writeln!(text, "<u64values>{} </u64values>", row.join(" ")).unwrap();
    }
    text + "</distances2>\n</topology>\n"
}

/// As hwloc's ROCm SMI back end writes it: one made-up rate for every pair.
pub fn flat_hwloc() -> String {
    hwloc(|_, _| 100_000)
}

/// A snapshot of `count` GPUs of which nothing else is known.
pub fn snapshot(count: usize, links: &str) -> String {
    let gpus: Vec<String> =
        (0..count).map(|index| format!(r#"{{"index": {index}, "vendor": "amd"}}"#)).collect();
    format!("{{\"version\": 1,\n\"gpus\": [{}],\n\"links\": [{links}]}}\n", gpus.join(", "))
}

/// One of each format.
pub fn all() -> Vec<String> {
    let snapshot =
        serde_json::to_string_pretty(&topobind_node::topology::Topology::builtin("dgx1")).unwrap()
            + "\n";
    vec![
        dgx1_smi(),
        rocm_smi_topo() + &rocm_smi_bandwidth(),
        amd_smi(),
        rccl(),
        flat_hwloc(),
        snapshot,
    ]
}

/// Input just past each limit, with the words that its refusal must hold.
pub fn past_limits() -> Vec<(&'static str, String, &'static str)> {
    let system = |inside: String| format!("<system><cpu numaid=\"0\">{inside}</cpu></system>");
    let machine =
        |inside: String| format!("<topology><object type=\"Machine\">{inside}</object></topology>");
    let many =
        |count: usize, item: &dyn Fn(usize) -> String| (0..count).map(item).collect::<String>();
    let list = |name: &str, item: &str, count| {
        format!(r#"{{"version":1,"{name}":[{}{item}]}}"#, format!("{item},").repeat(count))
    };
    let gpu = |at: usize| format!(r#"<pci busid="{at:04x}:01:00.0" class="0x030200"/>"#);
    let entities = many(30, &|at| format!("<!ENTITY e{} \"&e{at};&e{at};\">", at + 1));
    let matrix = format!(
        r#"<distances2 name="XGMIBandwidth"><indexes>{}</indexes></distances2>"#,
        "1 ".repeat(1025)
    );
    vec![
        ("file size", " ".repeat((16 << 20) + 1), "16 MiB"),
        ("snapshot: GPUs", snapshot(257, ""), "256 entries"),
        ("snapshot: cores", list("cores", "\"65535\"", 2_000_000), "8192 entries"),
        ("snapshot: NUMA nodes", list("numa", r#"{"id":0}"#, 1024), "1024 entries"),
        ("snapshot: links", list("links", r#"{"a":0,"b":1}"#, 65_536), "65536 entries"),
        ("snapshot: nesting", format!("{{\"gpus\":{}", "[".repeat(1_000_000)), "invalid type"),
        ("XML: nesting", system("<pci>".repeat(100_000)), "64 levels"),
        ("XML: elements", system("<a/>".repeat(200_000)), "200000 XML elements"),
        (
            "XML: attributes",
            system(format!("<a {}/>", many(65, &|at| format!("a{at}='' ")))),
            "64 attributes",
        ),
        ("XML: tag size", system(format!("<a b='{}'/>", "0".repeat(16 << 10))), "bytes in a tag"),
        (
            "XML: entities",
            format!("<!DOCTYPE system [{entities}]><system>&e30;</system>"),
            "entities",
        ),
        ("NCCL: GPUs", system(many(257, &gpu)), "256 GPUs"),
        (
            "NCCL: adapters",
            system("<nic><net name='n'/></nic>".repeat(1025)),
            "1024 network adapters",
        ),
        (
            "hwloc: GPUs",
            machine(many(257, &|at| format!("<object type='OSDev' name='rsmi{at}'/>"))),
            "256 GPUs",
        ),
        ("hwloc: cores", machine("<object type='Core' cpuset='0x1'/>".repeat(8193)), "8192 cores"),
        (
            "hwloc: NUMA nodes",
            machine(many(1025, &|at| format!("<object type='NUMANode' os_index='{at}'/>"))),
            "1024 NUMA nodes",
        ),
        ("hwloc: matrix", format!("<topology><object/>{matrix}</topology>"), "1024 rows"),
        (
            "nvidia-smi: GPUs",
            nvidia_smi(257, |_, _| "SYS".into(), |_| Default::default()),
            "256 GPUs",
        ),
        (
            "nvidia-smi: columns",
            format!("GPU0 {}\nGPU0 X\n", "NIC ".repeat(3_000_000)),
            "1024 columns",
        ),
        ("rocm-smi: GPUs", table(&gpu_names(257), " ", |_, _| "XGMI".into()), "256 GPUs"),
        ("rocm-smi: GPU number", "GPU[4000000000] : (Topology) Numa Node: 0".into(), "256 GPUs"),
    ]
}

/// A packed archive whose members, of `size` bytes each, add up to more than 128 MiB.
pub fn archive_past_limit(size: usize) -> Vec<u8> {
    let mut tar = Vec::new();
    while tar.len() < 1 << 20 {
        let mut header = tar::Header::new_gnu();
        header.set_path(format!("topology/nodes/{}/properties", tar.len())).unwrap();
        header.set_size(size as u64);
        header.set_cksum();
        tar.extend(header.as_bytes());
        tar.resize(tar.len() + size, 0);
    }
    // The members of a gzip file are simply joined.
    gzip(&tar).repeat(129)
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut packer, bytes).unwrap();
    packer.finish().unwrap()
}
