//! Our declarations against the vendors' headers, and the embedded kernels against their source.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;
use topobind_gpu::driver::gpu::Flavor;
use topobind_gpu::driver::gpu::api::{CONSTANTS, Declaration, HSA_DECLARATIONS, declarations};
use topobind_gpu::driver::verbs::api as verbs;

use crate::common::{self, Run};
use crate::{sdk, sweep};

/// These came after ROCm 5.2, which Debian 12 has. They are checked where the header has them.
const NEWER: [&str; 2] = ["hipHostMallocUncached", "hipDeviceMallocUncached"];

/// A C condition on a type `T`, which holds if it is passed as this Rust type is.
fn passed_like(rust: &str) -> String {
    let class =
        |class, size| format!("__builtin_classify_type((T)0) == {class} && sizeof(T) == {size}");
    let pointer_to = |size| format!("{} && sizeof(*(T)0) == {size}", class(5, 8));

    match rust.replace(' ', "").as_str() {
        "c_int" | "c_uint" => class(1, 4),
        "u8" => class(1, 1),
        "usize" | "u64" => class(1, 8),
        name if name.starts_with("*mutibv_") => {
            format!("__builtin_types_compatible_p(T, struct {} *)", &name[4..])
        }
        "Handle" | "*constc_void" => class(5, 8),
        "Address" => format!("({}) || ({})", class(5, 8), class(1, 8)),
        "*mutc_char" | "*constc_char" => pointer_to(1),
        "*mutc_int" => pointer_to(4) + " && __builtin_classify_type(*(T)0) == 1",
        "*mutf32" => pointer_to(4) + " && __builtin_classify_type(*(T)0) == 8",
        "*mutusize" | "*mutAddress" | "*mutHandle" | "*mut*mutc_void" => pointer_to(8),
        "*mut[u8;16]" => pointer_to(16),
        other => panic!("no rule for {other}"),
    }
}

/// C source that includes a header, and gathers assertions about it.
struct Assertions {
    directory: TempDir,
    source: String,
    prototypes: String,
}

impl Assertions {
    fn about(header: &Path) -> Self {
        let source = format!("#define __HIP_PLATFORM_AMD__\n#include \"{}\"\n", header.display());
        let mut this =
            Self { directory: TempDir::new().unwrap(), source, prototypes: String::new() };
        this.compile().exits(0);
        this.prototypes = fs::read_to_string(this.directory.path().join("prototypes")).unwrap();
        this
    }

    fn compile(&self) -> Run {
        let mut gcc = Command::new("gcc");
        gcc.args(["-w", "-fsyntax-only", "-xc", "-", "-aux-info"]);
        Run::of(gcc.arg(self.directory.path().join("prototypes")), &self.source)
    }

    fn holds(&mut self, condition: &str, otherwise: &str) {
        writeln!(self.source, "_Static_assert({condition}, \"{otherwise}\");").unwrap();
    }

    /// A header may rename a function to its next version, while the library exports both.
    fn function(&mut self, name: &str, parameters: &[&str]) {
        let declared = |name: &str| {
            [' ', '*']
                .iter()
                .find_map(|before| self.prototypes.split_once(&format!("{before}{name} (")))
        };

        let found = declared(name).or_else(|| declared(&format!("{name}_v2")));
        let list = found.unwrap_or_else(|| panic!("no {name}")).1.split_once(");").unwrap().0;
        let types: Vec<String> =
            list.split(", ").filter(|it| *it != "void").map(str::to_owned).collect();
        assert_eq!(types.len(), parameters.len(), "{name}{types:?}");
        for (c, rust) in types.iter().zip(parameters) {
            self.holds(&passed_like(rust).replace('T', c), &format!("{name}: {c} is no {rust}"));
        }
    }
}

/// Compiles assertions that the header declares these functions, and our constants, as we do.
fn compare<'a>(
    flavor: Flavor,
    header: &Path,
    functions: impl Iterator<Item = &'a Declaration>,
) -> Run {
    let mut c = Assertions::about(header);
    for function in functions.filter(|function| !function.names[flavor as usize].is_empty()) {
        c.function(function.names[flavor as usize], function.parameters);
    }
    for (value, names) in CONSTANTS.iter().filter(|(_, names)| !names[flavor as usize].is_empty()) {
        let name = names[flavor as usize];
        if NEWER.contains(&name) {
            writeln!(c.source, "#ifndef {name}\n#define {name} {value}\n#endif").unwrap();
        }
        c.holds(&format!("{name} == {value}"), name);
    }
    let namer = match flavor {
        Flavor::Hip => "_Generic(hipGetErrorName, const char *(*)(hipError_t): 1)",
        Flavor::Cuda => "_Generic(cuGetErrorName, CUresult (*)(CUresult, const char **): 1)",
    };
    c.holds(namer, "the function that names errors");
    c.compile()
}

/// The prefixes of CUDA 12 and 13.
fn toolkits() -> Vec<PathBuf> {
    ["cuda-12", "cuda-13"].into_iter().filter_map(sdk::prefix).collect()
}

/// Asserts that one of NVIDIA's stub libraries exports these functions.
fn assert_exports<'a>(toolkit: &Path, library: &str, functions: impl Iterator<Item = &'a str>) {
    let library = toolkit.join("targets/x86_64-linux/lib/stubs").join(library);
    let symbols = Run::of(Command::new("nm").args(["-D", "-j"]).arg(&library), "").exits(0).stdout;
    let lacking: Vec<&str> =
        functions.filter(|name| symbols.lines().all(|it| it != *name)).collect();
    assert_eq!(lacking, [""; 0], "{}", library.display());
}

/// A header in the system's directory, or below the directory that a variable names.
fn header(variable: &str, name: &str) -> Option<PathBuf> {
    let roots = env::var_os(variable).map(PathBuf::from).into_iter().chain(["/usr".into()]);
    let found = roots.map(|root| root.join("include").join(name)).find(|path| path.exists());
    if found.is_none() {
        common::skip(&format!("no {name}; install it, or set {variable}"));
    }
    found
}

#[test]
fn our_hip_declarations_are_the_headers_and_a_wrong_one_would_show() {
    let Some(header) = header("ROCM_PATH", "hip/hip_runtime_api.h") else { return };
    compare(Flavor::Hip, &header, declarations()).exits(0);
    let wrong = Declaration { names: ["hipMalloc", ""], parameters: &["*mut Address", "c_uint"] };
    compare(Flavor::Hip, &header, [&wrong].into_iter())
        .exits(1)
        .says("hipMalloc: size_t is no c_uint");
}

#[test]
fn our_verbs_declarations_are_the_headers_and_a_wrong_one_would_show() {
    let Some(header) = header("RDMA_CORE_PATH", "infiniband/verbs.h") else { return };
    let mut c = Assertions::about(&header);
    verbs::FUNCTIONS.iter().for_each(|(name, parameters)| c.function(name, parameters));
    verbs::conditions().iter().for_each(|condition| c.holds(condition, condition));
    c.compile().exits(0);
    c.function("ibv_dereg_mr", &["*mut ibv_qp"]);
    c.compile().exits(1).says("is no *mut ibv_qp");
}

#[test]
fn our_declaration_of_rocms_dma_buf_is_the_headers() {
    let Some(rocm) = sdk::prefix("rocm") else { return };
    let mut c = Assertions::about(&rocm.join("include/hsa/hsa_ext_amd.h"));
    HSA_DECLARATIONS.iter().for_each(|it| c.function(it.names[0], it.parameters));
    c.compile().exits(0);
}

#[test]
fn our_cuda_declarations_are_those_of_cuda_12_and_13() {
    for toolkit in toolkits() {
        let header = toolkit.join("targets/x86_64-linux/include/cuda.h");
        compare(Flavor::Cuda, &header, declarations()).exits(0);
        let names = declarations().map(|it| it.names[Flavor::Cuda as usize]);
        assert_exports(&toolkit, "libcuda.so", names.filter(|name| !name.is_empty()));
    }
}

#[test]
fn the_nvml_stand_in_has_the_declarations_of_cuda_12_and_13() {
    for toolkit in toolkits() {
        let header = toolkit.join("targets/x86_64-linux/include/nvml.h");
        let directory = TempDir::new().unwrap();
        let flags = [
            "-fsyntax-only",
            "-Wno-enum-conversion",
            "-D_GNU_SOURCE",
            "-include",
            header.to_str().unwrap(),
        ];
        common::compile(
            "crates/testkit/stand-ins/nvml.c",
            &directory.path().join("unused"),
            &flags,
        );
    }
}

#[test]
fn the_ptx_assembles_for_every_gpu_from_volta_on() {
    let (directory, mut done) = (TempDir::new().unwrap(), BTreeSet::new());
    for toolkit in toolkits().iter().rev() {
        let ptxas = || Command::new(toolkit.join("bin/ptxas"));
        let help = Run::of(ptxas().arg("--help"), "").exits(0).stdout;
        let known =
            help.split('\'').filter_map(|word| word.strip_prefix("sm_")?.parse::<u32>().ok());
        for target in known.filter(|target| *target >= 70 && done.insert(*target)) {
            let mut command = ptxas();
            command.args(["--warning-as-error", &format!("--gpu-name=sm_{target}"), "-o"]);
            command
                .arg(directory.path().join("cubin"))
                .arg(common::source("kernels/built/sm_70.ptx"));
            Run::of(&mut command, "").exits(0);
        }
    }
    assert!(done.is_empty() || [70, 80, 90, 100, 121].iter().all(|target| done.contains(target)));
}

/// Reaching that message also shows that the library exports every function that we look up.
#[test]
fn the_real_hip_runtime_without_a_gpu_says_no_device() {
    let run = sweep("--backend hip --topology mi250x --preset links --list", "").exits(0);
    assert_eq!(run.stderr, "", "listing starts no runtime");
    if Path::new("/dev/kfd").exists() {
        return common::skip("this machine has an AMD GPU");
    }
    let run = sweep("--backend hip", "").exits(3);
    if run.stderr.contains("HIP is not installed") {
        return common::skip("no libamdhip64");
    }
    run.says("HIP finds no device (hipInit gave hipError");
}

#[test]
fn the_embedded_kernels_were_built_from_this_source() {
    let mut check = Command::new("sha256sum");
    check.args(["--check", "built/source.sha256"]).current_dir(common::source("kernels"));
    assert_eq!(Run::of(&mut check, "").code, Some(0), "run `make kernels`");
}
