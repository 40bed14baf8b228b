//! An output never takes the place of a file that someone else wrote.

use std::fs;
use std::process::Command;

use crate::common::{PROGRAM, Run};

#[test]
fn only_an_earlier_output_is_replaced() {
    let check = "check --topology mi250x --backend sim";
    let sweep = "sweep --topology mi250x --backend sim --preset p2p";
    for (command, option) in [(check, "--replay"), (check, "--prometheus"), (sweep, "--replay")] {
        let dir = tempfile::tempdir().unwrap();
        let run = |file: &str| {
            let mut program = Command::new(PROGRAM);
            program.args(command.split(' ')).args([option, file]).env("TOPOBIND_SYSLOG", "off");
            Run::of(program.current_dir(&dir), "")
        };
        let (theirs, beside) = (dir.path().join("theirs"), dir.path().join("ours.new"));
        for file in [&theirs, &beside] {
            fs::write(file, "# topobind config\n1 4 (G0->G0->G1)\n").unwrap();
        }
        run("theirs").says("theirs holds something else");
        for _ in 0..2 {
            assert!(!run("ours").exits(0).stderr.contains("something else"));
        }
        assert!(fs::read_to_string(dir.path().join("ours")).unwrap().contains("topobind"));
        for file in [&theirs, &beside] {
            assert_eq!(
                fs::read_to_string(file).unwrap(),
                "# topobind config\n1 4 (G0->G0->G1)\n",
                "{command} {option}"
            );
        }
    }
}

#[test]
fn the_plan_of_a_million_ranks_is_printed_without_being_held() {
    let script = "set -o pipefail; ulimit -v 250000; \
                  $0 plan --topology mi250x -c8 --map '(vector,(0,131072,8))' | wc -l";
    let run = Run::of(Command::new("bash").args(["-c", script, PROGRAM]), "").exits(0);
    assert_eq!(run.stdout.trim().parse(), Ok((1 << 20) + 1));
}
