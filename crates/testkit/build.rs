//! Tells the crate where cargo puts the command, which cargo itself tells only the root package's tests.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let out = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("set by cargo"));
    let build = out.ancestors().find(|dir| dir.ends_with("build")).expect("cargo's layout");
    println!("cargo::rustc-env=PROGRAM={}", build.with_file_name("topobind").display());
}
