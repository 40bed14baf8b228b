//! Reading Slurm's files and what `scontrol` prints.

use std::fs;

use proptest::prelude::*;
use topobind_node::slurm::conf::{ConfFile, GresGpus, SlurmConf};
use topobind_node::slurm::controller::{NodeStatus, gpus_of_job};

use crate::support::{Node, mutated};

const MAIN: &str = "NodeName=DEFAULT Gres=gpu:b:1,gpu:a:2,shard:8\nNodeName=n[1-2]\nNodeName=n3 Gres=gpu:1\nNodeName=cpu Gres=nic\n";
const GRES: &str = "AutoDetect=NVML\nNodeName=n[1,3] AutoDetect=off\n\
    Name=gpu Type=a File=/dev/g[0-2]\nName=shard Count=8 File=/dev/g0\n\
    NodeName=n[1-2] Name=GPU Type=B MultipleFiles=/dev/g3,/dev/cap[4-5]\n";

fn load(node: &Node, text: impl AsRef<[u8]>) -> Result<SlurmConf, String> {
    node.write("slurm.conf", text);
    SlurmConf::load(&node.path("slurm.conf")).map_err(|error| error.to_string())
}

#[test]
fn keys_comments_quotes_and_continued_lines_are_read_as_slurm_does() {
    let text = "\u{feff}# PrologFlags=X11\r\n prologflags = Contain,\\\r\nalloc # why\r\nMessageTimeout=5\r\n\
        MESSAGETIMEOUT=30 RebootProgram=\"/bin/x -r\" MailDomain=a\\#b\nPartitionName=p MessageTimeout=1\n";
    let conf = load(&Node::new(), text).unwrap();
    assert!(conf.lists("PrologFlags", "Alloc") && !conf.lists("PrologFlags", "X11"));
    let values =
        ["MessageTimeout", "RebootProgram", "MailDomain", "Prolog"].map(|key| conf.get(key));
    assert_eq!(values, [Some("30"), Some("/bin/x -r"), Some("a#b"), None]);
}

#[test]
fn included_files_stand_in_their_place_and_a_pattern_is_skipped() {
    let node = Node::new();
    fs::create_dir(node.path("conf.d")).unwrap();
    node.write("lumi.conf", "A=2 B=2\ninclude conf.d/1.conf\ninclude conf.d/*.conf\n");
    node.write("conf.d/1.conf", "C=1");
    node.write("conf.d/2.conf", "C=2");
    let conf = load(&node, "ClusterName=LUMI A=1\nInclude %c.conf\nB=3\n").unwrap();
    assert_eq!(["A", "B", "C"].map(|key| conf.get(key).unwrap()), ["2", "3", "1"]);
    assert_eq!(conf.skipped_includes(), [node.path("conf.d/*.conf")]);
}

#[test]
fn devices_are_constrained_only_with_both_settings() {
    for (plugin, cgroup_conf, expected) in [
        ("task/affinity,task/cgroup", Some("ConstrainDevices=Yes"), true),
        ("cgroup", Some("constraindevices=true"), true),
        ("task/affinity", Some("ConstrainDevices=yes"), false),
        ("task/cgroup", Some("ConstrainDevices=no"), false),
        ("task/cgroup", None, false),
    ] {
        let node = Node::new();
        cgroup_conf.into_iter().for_each(|text| node.write("cgroup.conf", text));
        assert_eq!(
            load(&node, format!("TaskPlugin={plugin}")).unwrap().constrains_devices().unwrap(),
            expected
        );
    }
}

#[test]
fn a_nodes_gpus_come_in_the_order_of_its_types() {
    let of = |node| {
        let gpus =
            GresGpus::of(node, &ConfFile::parse(MAIN).unwrap(), &ConfFile::parse(GRES).unwrap())
                .unwrap();
        (
            format!("{:?}", gpus.files).replace(['"', ' '], "").replace("/dev/", ""),
            gpus.count,
            gpus.autodetect,
            gpus.shared,
        )
    };
    assert_eq!(of("n1"), ("[[g3,cap4,cap5],[g0],[g1]]".into(), Some(3), None, true));
    assert_eq!(of("n2").2.as_deref(), Some("nvml"));
    assert_eq!(of("n3"), ("[[g0]]".into(), Some(1), None, false));
    assert_eq!((of("cpu").1, of("dynamic").1), (Some(0), None));
}

#[test]
fn what_passes_a_limit_or_is_no_setting_is_refused() {
    let node = Node::new();
    node.write("empty", "");
    node.write("large", "#".repeat(5 << 20));
    for (text, cause) in [
        ("A=1\n\nB=2 oops\n".to_owned(), "slurm.conf, line 3: expected Key=value at \"oops\""),
        ("Include slurm.conf\n".to_owned(), "includes nest deeper than 16"),
        ("Include empty\n".repeat(2000), "more than 1024 files"),
        ("Include large\nInclude large\n".to_owned(), "larger than the limit of 8 MiB"),
        ("a=b\n".repeat(500_001), "line 500001: more than the limit of 500000 settings"),
        ("Include /dev/zero\n".to_owned(), "larger than the limit of 8 MiB"),
        ("Include absent\n".to_owned(), "absent: No such file"),
    ] {
        let error = load(&node, text).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    let conf = load(&node, "NodeName=m[1-700000]\n".repeat(50)).unwrap();
    assert!(conf.gpus("n1").unwrap_err().to_string().contains("more than 1000000 names"));
}

const SHOWN: &str = "NodeName=n1 Arch=x86_64\n   Gres=gpu:a:2(S:0,1),gpu:b:4(S:2),nic:9\n   \
    GresUsed=gpu:a:0(IDX:N/A),gpu:b:3(IDX:2,4-5),shard:(null):0(0/4,0/4),nic:1\n   \
    State=MIXED+DRAIN ThreadsPerCore=1\n   Reason=fan [2] [root@2026-01-02T03:04:05]\n          ticket 7\n   Comment=x\n";

#[test]
fn a_nodes_status_is_read_with_types_and_a_reason_of_two_lines() {
    let status = NodeStatus::parse(SHOWN).unwrap();
    assert!(status.is("DRAIN") && !status.is("DOWN"));
    assert_eq!((status.gpu_count, status.gpus_in_use.unwrap().to_string()), (6, "2,4-5".into()));
    assert_eq!(status.reason.as_deref(), Some("fan [2]\nticket 7"));
    for unknown in [SHOWN.replace("(IDX:2,4-5)", ""), SHOWN.replace("0(0/4", "1(1/4")] {
        assert_eq!(NodeStatus::parse(&unknown).unwrap().gpus_in_use, None);
    }
    assert_eq!(NodeStatus::parse("Node n9 not found\n"), None);
}

const JOB: &str = "JobId=7 JobName=x\n   NumNodes=3 NumCPUs=3\n   JOB_GRES=gpu:a:3,gpu:b:3\n     \
    Nodes=n[1,3] CPU_IDs=0 Mem=0 GRES=gpu:a:1(IDX:0),gpu:b:2(IDX:4,6)\n     \
    Nodes=n2 CPU_IDs=0 Mem=0 GRES=gpu:a:1(IDX:2),nic:1\n   Comment=none\n";

#[test]
fn a_jobs_gpus_are_taken_from_the_one_line_that_can_be_its_own() {
    let of = |text: &str, node, known: &str| {
        gpus_of_job(text, node, &known.parse().unwrap()).map(|held| held.to_string())
    };
    assert_eq!(of(JOB, "n3", "4,6").as_deref(), Some("0,4,6"));
    assert_eq!(of(JOB, "n2", "").as_deref(), Some("2"));
    assert_eq!((of(JOB, "n4", ""), of(JOB, "n2", "3")), (None, None));
    // Another task of its array has other GPUs of the node.
    let array = format!("{JOB}\nJobId=8\n     Nodes=n2 CPU_IDs=1 Mem=0 GRES=gpu:a:2(IDX:0-1)\n");
    assert_eq!((of(&array, "n2", "2").as_deref(), of(&array, "n2", "")), (Some("2"), None));
    let shards = JOB.replace("gpu:a:1(IDX:2)", "shard:2(0/4,0/4,2/4)");
    assert_eq!(of(&shards, "n2", "2").as_deref(), Some("2"));
}

proptest! {
    #[test]
    fn a_damaged_job_never_panics(shown in mutated(JOB)) {
        gpus_of_job(&String::from_utf8_lossy(&shown), "n1", &Default::default());
    }

    #[test]
    fn damaged_text_never_panics(main in mutated(MAIN), gres in mutated(GRES), shown in mutated(SHOWN)) {
        let parse = |text: &[u8]| ConfFile::parse(&String::from_utf8_lossy(text));
        if let (Ok(main), Ok(gres)) = (parse(&main), parse(&gres))
            && let Ok(gpus) = GresGpus::of("n1", &main, &gres)
        {
            prop_assert!(gpus.count.is_none_or(|count| gpus.files.len() <= count));
        }
        NodeStatus::parse(&String::from_utf8_lossy(&shown));
    }
}
