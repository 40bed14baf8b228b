//! Input past each stated limit, and the command that must refuse it. The benchmark times these.
#![allow(dead_code, reason = "the tests and the benchmark each use a part")]

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::common::{PROGRAM, Run, built};

const MIB: usize = 1 << 20;

/// A command, what it reads, and the words of its refusal.
pub struct Case {
    pub name: String,
    args: String,
    /// Fills the working directory.
    prepare: Box<dyn Fn(&Path)>,
    words: &'static str,
    code: i32,
    /// Whether it takes too long without optimisation, so that it runs the command that `make` ships.
    pub heavy: bool,
}

impl Case {
    /// `args` are separated by blanks.
    pub fn new(name: &str, args: &str, words: &'static str) -> Self {
        let (name, args) = (name.to_owned(), args.to_owned());
        Self { name, args, prepare: Box::new(|_| ()), words, code: 2, heavy: false }
    }

    /// Adds a file to the working directory.
    pub fn file<T: AsRef<[u8]>>(
        self,
        name: &'static str,
        content: impl Fn() -> T + 'static,
    ) -> Self {
        self.with(move |directory| fs::write(directory.join(name), content()).unwrap())
    }

    /// Adds the file `input`, which is also the standard input.
    pub fn input<T: AsRef<[u8]>>(self, content: impl Fn() -> T + 'static) -> Self {
        self.file("input", content)
    }

    pub fn with(mut self, more: impl Fn(&Path) + 'static) -> Self {
        let earlier = self.prepare;
        self.prepare = Box::new(move |directory| {
            earlier(directory);
            more(directory);
        });
        self
    }

    fn heavy(self) -> Self {
        Self { heavy: true, ..self }
    }

    /// The doctor reports a bad plugstack.conf as a finding, with status 1.
    fn finding(self) -> Self {
        Self { code: 1, ..self }
    }

    /// Writes the files. Each call of the result runs the command within 500 MB of address space,
    /// and asserts that it refuses.
    pub fn ready(&self) -> impl Fn() + '_ {
        let directory = tempfile::tempdir().unwrap();
        (self.prepare)(directory.path());
        move || {
            let mut command = Command::new("sh");
            let script = "[ ! -f input ] || exec <input; ulimit -v 488281 && exec \"$@\"";
            let program = if self.heavy { built("topobind") } else { PROGRAM.into() };
            command.args(["-c", script, "sh"]).arg(program);
            command.args(self.args.split(' ')).current_dir(&directory);
            let run = Run::of(command.env("SLURM_CONF", directory.path().join("input")), "");
            let said = if self.code == 2 { &run.stderr } else { &run.stdout };
            let refused = run.code == Some(self.code) && said.contains(self.words);
            let (name, code) = (&self.name, run.code);
            assert!(refused, "{name}: status {code:?}, {:.600}{:.600}", run.stderr, run.stdout);
        }
    }
}

/// The texts for the numbers below `count`, joined.
pub fn many(count: usize, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect()
}

pub fn maps() -> Vec<Case> {
    let unpack = |name, map: &str, words| Case::new(name, &format!("map unpack {map}"), words);
    let pack = |name, words| Case::new(name, "map pack input", words);
    let by_node = |name, words| Case::new(name, "map pack --by-node input", words);
    let hosts = |name, list: &str, words| {
        Case::new(name, &format!("map hostfile (vector,0) {list}"), words)
    };
    let (ranks, nodes, blocks) = ("100000000 ranks", "2097152 nodes", "8388608 blocks");
    let apart = |count| many(count, |at| format!("{} ", at % 3 * 2));
    vec![
        unpack("ranks", "(vector,(0,1,100000001))", ranks),
        unpack("nodes", "(vector,2097152)", nodes),
        unpack("blocks", "(vector,[0,2]x4194305)", blocks),
        unpack("nesting", &format!("(vector,{}0", "[".repeat(9)), "at most 8 deep"),
        Case::new("size", "map pack /dev/zero", "128 MiB"),
        pack("listed ranks", ranks).input(|| "a*100000000 b"),
        pack("listed blocks", blocks).input(move || apart((1 << 23) + 1)).heavy(),
        pack("listed hosts", nodes).input(|| many((1 << 21) + 1, |at| format!("n{at}\n"))).heavy(),
        pack("labelled hosts", nodes)
            .input(|| many((1 << 21) + 1, |at| format!("{at}: n{at}\n")))
            .heavy(),
        pack("hosts in many lists", "2097152").input(|| "a[1-2000000] b[1-2000000]").heavy(),
        pack("labelled lines", "8388608 entries")
            .input(|| many((1 << 23) + 1, |at| format!("{at}: {}\n", at % 3 * 2)))
            .heavy(),
        by_node("ranks by node", ranks).input(|| "0-100000000"),
        by_node("nodes by node", nodes).input(|| ";".repeat(1 << 21) + "0"),
        hosts("names in a host list", "n[0-2097152]", "2097152 names"),
        hosts("names in two host lists", "a[1-2000000],b[1-2000000]", "2097152 names").heavy(),
        hosts("bytes in a host list", &format!("{}[1-999999]", "n".repeat(70)), "64 MiB"),
        hosts("brackets in a host name", &"n[1]".repeat(9), "8 pairs of brackets"),
    ]
}

pub fn placement() -> Vec<Case> {
    let plan =
        |name, args: &str, words| Case::new(name, &format!("plan --topology mi250x {args}"), words);
    vec![
        plan("tasks on a node", "-n 65537", "limit of 65536"),
        plan("tasks", "-n 1048577", "1..=1048576"),
        plan("tasks of a map", "--map (vector,(0,1048577,1))", "at most 1048576"),
        plan(
            "length of a request",
            &format!("-n 1 --bind topo{}", ":view=all".repeat(114)),
            "1024 bytes",
        ),
        plan("GPUs of a task", "-n 1 --bind topo:gpus=1025", "1 to 1024"),
        plan("CPU number", "--task-cpus 0-65536", "65535"),
        plan("CPU mask", &format!("--task-cpus 0x1{}", "0".repeat(1 << 14)), "65536 bits"),
    ]
}

pub fn counters() -> Vec<Case> {
    let with = |name, more: &str, words| {
        Case::new(name, &format!("counters --arch gfx90a {more} --defs input"), words)
    };
    let defs = |name, words| with(name, "M0", words);
    let section =
        |metrics: String| format!("<gfx90a><metric name=T block=TCC event=1/>{metrics}</gfx90a>");
    let formula = move |formula: String| section(format!("<metric name=M0 expr={formula}1/>"));
    vec![
        defs("size", "8 MiB").input(|| " ".repeat(8 * MIB + 1)),
        defs("size with includes", "8 MiB")
            .input(|| "#include \"part\"\n".repeat(2))
            .file("part", move || section("<metric name=A expr=1/>".repeat(350_000)))
            .heavy(),
        defs("files", "64 files").input(|| "#include \"part\"\n".repeat(64)).file("part", || ""),
        defs("YAML values", "500000 values").input(|| "- a\n".repeat(500_001)).heavy(),
        defs("length of a YAML value", "1000000 characters")
            .input(|| format!("[{}]", "a,".repeat(4 * MIB - 1)))
            .heavy(),
        defs("sections", "10000 sections").input(|| "<a/>".repeat(2 * MIB)),
        defs("architectures", "10000 sections")
            .input(|| {
                let key = |key| {
                    format!(
                        "    ? {}\n    : {{block: SQ, event: 1}}\n",
                        many(80_000, |at| format!("{key}{at:x}/"))
                    )
                };
                format!("A:\n  architectures:\n{}", many(14, key))
            })
            .heavy(),
        defs("uses of architectures", "500000 values").input(|| {
            format!(
                "A:\n  architectures:\n    ? {}\n    : {{block: SQ, event: 1}}\n",
                "/".repeat(500_000)
            )
        }),
        defs("YAML aliases", "500000 values").input(|| {
            "a0: &a0 x\n".to_owned()
                + &many(20, |at| format!("a{0}: &a{0} [*a{at}, *a{at}]\n", at + 1))
        }),
        defs("YAML nesting", "limit of 32").input(|| "- ".repeat(4 * MIB)),
        defs("brackets", "limit of 32").input(move || formula("(".repeat(33))),
        defs("derived metrics", "limit of 32").input(move || {
            section(many(33, |at| format!("<metric name=M{at} expr=M{}/>", at + 1)))
        }),
        defs("bases", "limit of 32").input(|| {
            "<gfx90a base=s0/>".to_owned() + &many(34, |at| format!("<s{at} base=s{}/>", at + 1))
        }),
        defs("uses of counters", "1000000 uses")
            .input(move || formula("sum(T,1024)+".repeat(1000))),
        with("metrics", "--input request", "limit of 10000")
            .input(move || formula(String::new()))
            .file("request", || "pmc: T\n".repeat(10_001)),
        with("instances", "T --instances TCC=1025", "1 to 1024"),
    ]
}

pub fn sweep() -> Vec<Case> {
    let with = |name, args: &str, words| {
        Case::new(name, &format!("sweep --backend sim --topology mi250x {args}"), words)
    };
    let config = |name, words| with(name, "input", words);
    vec![
        with("size", "/dev/zero", "16 MiB"),
        config("comments", "limit of 250000").input(|| "##\n".repeat(250_001)),
        config("word", "limit of 100 bytes").input(|| format!("1 4 {}", "G".repeat(101))),
        config("transfers", "limit of 250000")
            .input(|| "1 4 (G0->G0->G1)\n".repeat(250_001))
            .heavy(),
        config("transfers at once", "limit of 256").input(|| "257 4"),
        config("sources", "limit of 8").input(|| format!("1 4 {} G0 G0", "G0".repeat(9))),
        config("threads", "limit of 1024").input(|| "1 1025 C0 C0 C0"),
        config("thread blocks", "limit of 65535").input(|| "1 65536 G0 G0 G0"),
        config("device number", "0 to 65535").input(|| "1 1 G65536 G0 G0"),
        config("bytes of a transfer", "limit of 1024T").input(|| "-1 G0 G0 G1 4 1025T"),
        Case::new(
            "candidates",
            "sweep --backend sim --list --topology input",
            "2000000 candidates",
        )
        .input(|| {
            let gpu = |at| format!(r#"{{"index":{at},"vendor":"amd"}}"#);
            format!(r#"{{"version":1,"gpus":[{}]}}"#, Vec::from_iter((0..256).map(gpu)).join(","))
        })
        .heavy(),
    ]
}

/// A report of `check --json`, with more fields.
fn report(more: &str) -> String {
    format!("{{\"version\":1,\"node\":\"a\",\"verdict\":\"pass\"{more}}}\n")
}

pub fn health() -> Vec<Case> {
    let check = |name, args: &str, words| {
        Case::new(name, &format!("check --backend sim --topology mi250x --state . {args}"), words)
    };
    let compare = |name, words| Case::new(name, "compare input", words);
    let list =
        |key: &str, items: String| report(&format!(",\"{key}\":[{}]", items.trim_end_matches(',')));
    let transfer = |at| format!(r#"{{"src":"G{}","exe":"G0","dst":"G{}"}},"#, at / 1000, at % 1000);
    vec![
        check("fault file", "--faults /dev/zero", "65536 bytes"),
        check("deadline", "--deadline 1e9", "at most"),
        compare("all reports", "1 GiB").with(|directory| {
            fs::File::create(directory.join("input")).unwrap().set_len((1 << 30) + 1).unwrap();
        }),
        compare("one report", "16 MiB").input(|| report(&" ".repeat(16 * MIB))),
        compare("blanks", "8 MiB without a report").input(|| "\n".repeat(8 * MIB + 1)).heavy(),
        compare("nesting", "limit of 32").input(|| report(&format!(",\"a\":{}", "[".repeat(32)))),
        compare("reports", "100000 reports").input(|| report("").repeat(100_001)),
        compare("GPUs", "1024 GPUs").input(move || list("gpus", "{\"index\":0},".repeat(1025))),
        compare("GPUs in a full report", "1024 GPUs")
            .input(move || list("gpus", "{\"index\":0},".repeat(MIB)))
            .heavy(),
        compare("transfers", "200000 different transfers")
            .input(move || list("transfers", many(201_000, transfer)))
            .heavy(),
        compare("unfinished reports", "100000 reports are unfinished")
            .input(|| many(100_001, |at| format!("{at}: {{\n"))),
        compare("bytes of unfinished reports", "128 MiB")
            .input(|| many(129, |at| format!("{at}: {{{}\n", " ".repeat(MIB))))
            .heavy(),
    ]
}

pub fn site_files() -> Vec<Case> {
    let conf = |name, words| Case::new(name, "doctor --node n1", words);
    let plugstack = |name, words| conf(name, words).input(|| "ClusterName=c\n").finding();
    vec![
        conf("size of slurm.conf", "8 MiB").input(|| "\n".repeat(8 * MIB + 1)),
        conf("size with includes", "8 MiB")
            .input(|| "Include part\n".repeat(2))
            .file("part", || format!("#{}\n", " ".repeat(4 * MIB))),
        conf("settings", "500000 settings").input(|| "a=\n".repeat(8 * MIB / 3)).heavy(),
        conf("settings on a line", "500000 settings").input(|| "a=b ".repeat(500_001)),
        conf("depth of includes", "deeper than 16").input(|| "Include input\n"),
        conf("included files", "1024 files")
            .input(|| "Include part\n".repeat(1024))
            .file("part", || ""),
        plugstack("size of plugstack.conf", "1 MiB")
            .file("plugstack.conf", || "\n".repeat(MIB + 1)),
        plugstack("files of plugstack.conf", "included over and over")
            .file("plugstack.conf", || "include plugstack.conf\n"),
        plugstack("a full plugstack.conf that includes itself", "1 MiB")
            .file("plugstack.conf", || {
                "required a.so\n".repeat(70_000) + "include plugstack.conf\n"
            }),
    ]
}
