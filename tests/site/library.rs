//! The built library, which every Slurm process loads.

use std::path::Path;
use std::process::Command;

use crate::common::{self, Run};
use crate::{output, release_library};

#[test]
fn it_exports_only_what_slurm_looks_for() {
    let symbols = output(
        "nm",
        &[&"--dynamic", &"--defined-only", &"--format=just-symbols", &release_library()],
    );
    let expected = "plugin_name plugin_type plugin_version slurm_spank_init slurm_spank_init_post_opt \
                    slurm_spank_job_epilog slurm_spank_job_prolog slurm_spank_local_user_init slurm_spank_task_init \
                    slurm_spank_task_post_fork";
    assert_eq!(symbols.split_whitespace().collect::<Vec<_>>().join(" "), expected);
}

#[test]
fn it_needs_only_the_c_runtime_and_is_never_unloaded() {
    let dynamic = output("readelf", &[&"--dynamic", &release_library()]);
    let needed = dynamic.lines().filter(|line| line.contains("(NEEDED)"));
    let needed: Vec<&str> = needed.filter_map(|line| line.split(['[', ']']).nth(1)).collect();
    assert!(needed.contains(&"libc.so.6"));
    let runtime = ["libc.so", "libm.so", "libdl.so", "libpthread.so", "libgcc_s.so", "ld-linux"];
    assert!(
        needed.iter().all(|name| runtime.iter().any(|part| name.starts_with(part))),
        "{needed:?}"
    );
    assert!(dynamic.contains("NODELETE"), "{dynamic}");

    let undefined = output("nm", &[&"--dynamic", &"--undefined-only", &release_library()]);
    assert!(!undefined.contains("slurm") && !undefined.contains("spank"), "{undefined}");
}

#[test]
fn it_has_no_gpu_library_and_no_reader_of_other_tools_output() {
    let bytes = std::fs::read(release_library()).unwrap();
    let text = String::from_utf8_lossy(&bytes);
    for absent in ["hipMemcpy", "cuMemcpy", "nvmlInit", "XGMI or PCIE", "hwloc's <topology>"] {
        assert!(!text.contains(absent), "{absent}");
    }
}

#[test]
fn it_takes_the_version_of_a_known_slurm_and_keeps_its_own_in_any_other_program() {
    let directory = tempfile::tempdir().unwrap();
    let host = directory.path().join("host");
    common::compile("tests/site/host.c", &host, &["-rdynamic", "-ldl"]);
    // The host prints the plugin's version, and that of the header.
    let versions = |api: u32| {
        let run =
            Run::of(Command::new(&host).arg(api.to_string()).arg(release_library()), "").exits(0);
        run.stdout
            .trim()
            .split_once(' ')
            .map(|(plugin, header)| (plugin.to_owned(), header.to_owned()))
            .unwrap()
    };
    // From the META file of each release.
    let known = ["22.05", "23.02", "23.11", "24.05", "24.11", "25.05", "25.11", "26.05", "26.11"];
    for (api, release) in (38..).zip(known) {
        assert_eq!(versions(api).0, format!("{release}.0"));
    }
    for api in [37, 47] {
        let (plugin, header) = versions(api);
        assert_eq!(plugin, header);
    }
}

#[test]
fn unsafe_code_is_allowed_only_at_the_boundaries_to_slurm_drivers_and_the_kernel() {
    assert!(include_str!("../../Cargo.toml").contains("unsafe_code = \"deny\""));
    let root = common::source("");
    let allowing =
        output("grep", &[&"-rl", &"unsafe_code", &root.join("src"), &root.join("crates")]);
    let mut files: Vec<&Path> =
        allowing.lines().map(|file| Path::new(file).strip_prefix(&root).unwrap()).collect();
    files.sort();
    let boundaries = [
        "crates/gpu/src/driver.rs",
        "crates/node/src/sys/fork.rs",
        "crates/node/src/sys/interfaces.rs",
        "crates/node/src/sys/placement.rs",
        "src/plugin/ffi.rs",
    ];
    assert_eq!(files, boundaries.map(Path::new));
}
