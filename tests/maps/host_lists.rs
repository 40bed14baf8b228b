//! Slurm's host lists, against `scontrol show hostnames`.

use std::process::Command;

use proptest::prelude::*;
use topobind_node::slurm::hostlist::expand;

use crate::common::Run;

#[test]
fn lists_expand_as_scontrol_shows_them() {
    let conf = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&conf, "ClusterName=test\nSlurmctldHost=localhost\n").unwrap();
    for list in [
        "n1",
        "n[1-3,7],m[01-04]x[1-2]",
        "n[8-010],n[08-101],n[001-3],n[1,02,3]",
        "a b,c,,a,",
        "[1-3]",
        "n[1-2][3-4]",
        "a[1-2]b[3-4]c[5-6]",
        "a[1-2]b[3,5]c[5-6]d[09-10]",
        "x1000c[0-1]s[0-7]b0n[0-1],login.example.org",
        "/dev/dri/renderD[128-135]",
    ] {
        let mut scontrol = Command::new("scontrol");
        scontrol.env("SLURM_CONF", conf.path()).args(["show", "hostnames", list]);
        let shown = Run::of(&mut scontrol, "").exits(0).stdout;
        assert_eq!(expand(list).unwrap(), Vec::from_iter(shown.lines()), "{list}");
    }
}

#[test]
fn text_may_follow_the_last_brackets() {
    assert_eq!(expand("n[1-2]-ib\r\n").unwrap(), ["n1-ib", "n2-ib"]);
}

#[test]
fn a_bad_or_oversized_list_is_refused_at_the_place() {
    let long_names = format!("{}[1-1000000]", "n".repeat(100));
    for (list, column, cause) in [
        ("n[3-1]", 3, "backwards"),
        ("n[]", 3, "expected a number"),
        ("n[1-2", 6, "\"]\""),
        ("n1]", 3, "has no \"[\""),
        ("n[1[2]]", 4, "\"]\""),
        ("n[99999999999999999999]", 3, "too large"),
        ("a,n[0-18446744073709551615]", 3, "limit of 2097152 names"),
        ("n[1-2000]m[1-2000]", 1, "limit of 2097152 names"),
        (&long_names, 1, "64 MiB"),
        (&"n[1]".repeat(9), 34, "at most 8 pairs"),
    ] {
        let error = expand(list).unwrap_err();
        assert!(error.column() == column && error.message().contains(cause), "{error}");
    }
}

proptest! {
    #[test]
    fn odd_lists_never_panic(list in r"([né, \[\]-]|[0-9]n|\[[0-9]{1,2}(-[0-9])?\]){0,8}") {
        if let Ok(names) = expand(&list) {
            prop_assert!(names.iter().all(|name| !name.is_empty() && !name.contains(['[', ']', ','])));
        }
    }
}
