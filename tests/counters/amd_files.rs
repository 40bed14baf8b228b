//! AMD's own definitions and pass files, and the grouping that rocprof's manual prints.

use std::path::Path;

use serde_json::{Value, json};

use crate::common::{Run, corpus};
use crate::{counters_in, metrics_by_pass};

const ROCPROFILER: &str = "rocprofiler/metrics.xml";
const SDK_XML: &str = "rocprofiler-sdk/basic_counters.xml rocprofiler-sdk/derived_counters.xml";
const SDK_YAML: &str = "rocprofiler-sdk/counter_defs.yaml";
/// The directories of pass files, and the architecture of each.
const WORKLOADS: [(&str, &str); 2] = [("MI200", "gfx90a"), ("MI300X_A1", "gfx942")];

#[track_caller]
fn report(directory: &Path, defs: &str, arch: &str, args: &[&str], stdin: &str) -> Value {
    let mut command = counters_in(directory);
    command.arg("--defs").args(defs.split(' ')).args(["--json", "--arch", arch]).args(args);
    Run::of(&mut command, stdin).exits(0).json()
}

fn cases(directory: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(directory.join("cases.json")).unwrap()).unwrap()
}

/// The name and text of each pass file of a workload.
fn pass_files(directory: &Path, workload: &str) -> Vec<(String, String)> {
    let entries = std::fs::read_dir(directory.join("rocprofiler-compute").join(workload)).unwrap();
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    let read = |path: &Path| {
        (path.file_name().unwrap().display().to_string(), std::fs::read_to_string(path).unwrap())
    };
    paths.iter().map(|path| read(path)).collect()
}

#[test]
fn the_manuals_metrics_are_grouped_as_it_prints_them() {
    let Some(directory) = corpus("counters") else { return };
    let case = &cases(&directory)["published_grouping"];
    let names: Vec<&str> =
        case["input"].as_array().unwrap().iter().map(|name| name.as_str().unwrap()).collect();
    // The manual's GPU is a gfx803.
    for arch in [case["arch"].as_str().unwrap(), "gfx803"] {
        assert_eq!(
            json!(metrics_by_pass(&report(&directory, ROCPROFILER, arch, &names, ""))),
            case["groups"]
        );
    }
}

#[test]
fn all_derived_metrics_take_as_few_passes_as_the_lower_bound() {
    let Some(directory) = corpus("counters") else { return };
    for (arch, metrics, passes) in [("gfx90a", 153, 11), ("gfx942", 146, 10)] {
        let report = report(&directory, ROCPROFILER, arch, &["--preset", "derived"], "");
        let groups = metrics_by_pass(&report);
        assert_eq!(
            (groups.concat().len(), groups.len(), &report["lower_bound"]),
            (metrics, passes, &json!(passes))
        );
    }
}

#[test]
fn each_real_pass_file_fits_one_pass() {
    let Some(directory) = corpus("counters") else { return };
    let mut files = 0;
    for (workload, arch) in WORKLOADS {
        for (name, text) in pass_files(&directory, workload) {
            let report = report(&directory, ROCPROFILER, arch, &["--input", "-"], &text);
            let mut groups = metrics_by_pass(&report);
            let mut wanted =
                Vec::from_iter(text.lines().next().unwrap().split_whitespace().skip(1));
            wanted.sort_unstable();
            wanted.dedup();
            groups[0].sort_unstable();
            assert_eq!(groups, [wanted], "{workload}/{name}");
            assert_eq!(report["filters"], json!({"gpu": "", "range": "", "kernel": ""}));
            files += 1;
        }
    }
    assert_eq!(files, 49);
}

#[test]
fn the_pass_files_together_repack_to_the_lower_bound() {
    let Some(directory) = corpus("counters") else { return };
    for (workload, arch) in WORKLOADS {
        let main_files = pass_files(&directory, workload)
            .into_iter()
            .filter(|(name, _)| name.starts_with("pmc_perf"));
        let text: String = main_files.map(|(_, text)| text + "\n").collect();
        let report = report(&directory, ROCPROFILER, arch, &["--input", "-"], &text);
        let (groups, expected) = (
            metrics_by_pass(&report),
            &cases(&directory)["first_fit_results"]["names_in_pmc_perf_files"][workload],
        );
        assert_eq!(
            json!([groups.concat().len(), groups.len(), report["lower_bound"]]),
            json!([expected["names"], expected["passes"], expected["lower_bound"]])
        );
    }
}

#[test]
fn the_default_capacities_are_those_of_aqlprofile() {
    let Some(directory) = corpus("counters") else { return };
    for (block, capacity) in cases(&directory)["block_capacity"]["aqlprofile"].as_object().unwrap()
    {
        let events: Vec<String> = (0..9).map(|event| format!("{block}[0]:{event}")).collect();
        let report = report(&directory, ROCPROFILER, "gfx90a", &[&events.join(",")], "");
        assert_eq!(report["passes"][0]["counters"], json!({block: capacity}));
    }
}

#[test]
fn every_format_gives_every_architecture_its_derived_metrics() {
    let Some(directory) = corpus("counters") else { return };
    for defs in [ROCPROFILER, SDK_XML, SDK_YAML] {
        let paths: Vec<_> = defs.split(' ').map(|file| directory.join(file)).collect();
        let library = topobind_counters::Library::load(&paths).unwrap();
        assert!(library.architectures().len() > 15);
        for arch in library.architectures() {
            let catalog = library.catalog(&arch).unwrap();
            let (names, lacking) = topobind_counters::presets::derived(&catalog);
            let blocks = topobind_counters::Blocks::of(&catalog);
            let plan = topobind_counters::plan(&catalog, &blocks, &names).unwrap();
            assert_eq!(
                plan.passes.iter().map(|pass| pass.metrics.len()).sum::<usize>(),
                names.len()
            );
            assert!(names.len() > lacking.len(), "{defs} {arch}: {lacking:?}");
        }
    }
}

#[test]
fn the_transfer_preset_has_the_credit_stalls_in_every_format() {
    let Some(directory) = corpus("counters") else { return };
    for (defs, arch, port) in [
        (ROCPROFILER, "gfx90a", "EA"),
        (SDK_XML, "gfx90a", "EA"),
        (SDK_YAML, "gfx90a", "EA"),
        (SDK_YAML, "gfx942", "EA0"),
    ] {
        let metrics =
            metrics_by_pass(&report(&directory, defs, arch, &["--preset", "transfer"], ""))
                .concat();
        let stalls = ["RD", "WR"].map(|way| {
            ["IO", "GMI", "DRAM"].map(|path| format!("TCC_{port}_{way}REQ_{path}_CREDIT_STALL_sum"))
        });
        for name in stalls.concat().into_iter().chain(["FETCH_SIZE".into(), "WRITE_SIZE".into()]) {
            assert!(metrics.contains(&name), "{defs} {arch}: no {name}");
        }
    }
}
