//! `make` as root on a machine that has a Slurm of its own, or no apt.

use std::process::Command;

use crate::common::{self, Run};

/// Runs a script with real apt and dpkg, on a copy of this machine's system directories that ends with
/// it. `own NAME FILE CONFLICT...` installs a stand-in package in place of the conflicting ones.
fn on_a_copy(script: &str) -> Option<Run> {
    let start = r#"
        work=$(mktemp -d); mount -t tmpfs copy $work
        for place in usr etc var/lib/dpkg var/lib/apt var/cache var/log; do
          mkdir -p $work/{upper,work}/$place
          mount -t overlay copy -o lowerdir=/$place,upperdir=$work/upper/$place,workdir=$work/work/$place /$place
        done
        own() {
          dpkg --purge --force-depends "${@:3}" >/dev/null 2>&1
          mkdir -p $work/$1/DEBIAN; install -D /bin/true $work/$1/$2
          printf 'Package: %s\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: a stand-in\nConflicts: %s\n' \
            $1 $3 >$work/$1/DEBIAN/control
          dpkg-deb --build $work/$1 $work/$1.deb >/dev/null; dpkg -i $work/$1.deb >/dev/null
        }
        # What the build would run is not at issue.
        mkdir $work/bin; printf '#!/bin/sh\necho cargo $(readlink $SLURM_INCLUDE_DIR/slurm); exit 7' >$work/bin/cargo
        chmod +x $work/bin/cargo
        build() {
          dpkg --get-selections >$work/before
          PATH=$work/bin:$PATH CARGO_TARGET_DIR=$work/target make --silent || true
          dpkg --get-selections | diff $work/before -
        }"#;
    let mut shell = Command::new("unshare");
    shell
        .args(["--mount", "--net", "bash", "-ec", &format!("{start}\n{script}")])
        .current_dir(common::source(""));
    for name in ["MAKEFLAGS", "MAKELEVEL", "PORTABLE", "SLURM_INCLUDE_DIR"] {
        shell.env_remove(name);
    }
    common::root_or_skip().then(|| Run::of(&mut shell, "").exits(0))
}

#[test]
fn a_sites_own_headers_are_used_and_no_package_is_touched() {
    let Some(run) = on_a_copy("own slurm-smd-dev usr/include/slurm/spank.h libslurm-dev; build")
    else {
        return;
    };
    assert_eq!(run.stdout, "cargo /usr/include/slurm\n");

    let script = "dpkg --purge --force-depends libslurm-dev >/dev/null; install -D /bin/true $work/slurm/bin/srun
                  install -D /dev/null $work/slurm/include/slurm/spank.h; PATH=$work/slurm/bin:$PATH build";
    assert!(on_a_copy(script).unwrap().stdout.ends_with("/slurm/include/slurm\n"));
}

#[test]
fn beside_a_sites_own_slurm_debians_headers_are_not_installed() {
    let script = "own slurm-smd-client usr/bin/srun slurm-client libslurm-dev; build";
    let Some(run) = on_a_copy(script) else { return };
    assert_eq!(run.says("slurm-smd-dev").stdout, "");
}

#[test]
fn without_apt_it_names_what_to_install() {
    let script = "dpkg --purge --force-depends libslurm-dev libclang-dev >/dev/null 2>&1; rm /usr/bin/apt-get; build";
    let Some(run) = on_a_copy(script) else { return };
    assert_eq!(run.says("as RHEL and Rocky name them: clang-devel slurm-devel").stdout, "");
}
