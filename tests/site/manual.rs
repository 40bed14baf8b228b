//! The commands that the README and the manual show.
//!
//! In a `console` block, each `$` line is run, and what follows it must be the output, where `...`
//! stands for any text. A page's blocks run in order in one shell, beside a real Slurm cluster of
//! three simulated MI250X nodes; `./app` there prints its rank and GPUs.
//! An `sh` block needs a GPU or a site's files: its syntax and its `topobind` options are checked.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use topobind_testkit::manual::{blocks, transcript};

use crate::cluster::Setup;
use crate::common::{self, Run, topobind};

const SEPARATOR: &str = "--- next command ---";
/// A node that is still completing a job would send the next one elsewhere.
const SETTLE: &str = "while squeue -h -t COMPLETING | grep -q .; do sleep 0.1; done";

fn pages() -> Vec<PathBuf> {
    let docs =
        std::fs::read_dir(common::source("docs")).unwrap().map(|entry| entry.unwrap().path());
    let mut pages: Vec<PathBuf> = docs.filter(|path| path.extension().unwrap() == "md").collect();
    pages.push(common::source("README.md"));
    pages
}

fn shows(shown: &str, real: &str) -> bool {
    let tidy = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let parts: Vec<String> = shown.split("...").map(tidy).collect();
    let real = tidy(real);
    let [first, middle @ .., last] = parts.as_slice() else { return parts[0] == real };
    let after_middle = middle.iter().try_fold(real.strip_prefix(first.as_str()), |rest, part| {
        Some(rest?.split_once(part.as_str()).map(|(_, rest)| rest))
    });
    after_middle.flatten().is_some_and(|rest| rest.ends_with(last.as_str()))
}

#[test]
fn only_an_ellipsis_may_stand_for_other_output() {
    assert!(shows("a  b\n...\ne\n", "a b\nc\nd\ne") && shows("a ... c ...", "a b c"));
    assert!(!shows("a\n", "a\nb") && !shows("a ... c", "a b") && !shows("... x ... c", "a b c"));
}

#[test]
fn every_command_prints_what_the_manual_shows() {
    let cluster = Setup::plugin("topology=mi250x").nodes(3).env("ANY_NUMA", "1").start();
    let app =
        "#!/bin/sh\necho \"rank $SLURM_PROCID: ROCR_VISIBLE_DEVICES=$ROCR_VISIBLE_DEVICES\"\n";
    std::fs::set_permissions(cluster.write("app", app), std::fs::Permissions::from_mode(0o755))
        .unwrap();
    let (mut commands, mut wrong) = (0, Vec::new());
    for page in pages() {
        let steps: Vec<_> =
            blocks(&page, "console").iter().flat_map(|block| transcript(block)).collect();
        let script: String = steps
            .iter()
            .map(|(command, _)| format!("{command}\n{SETTLE}\necho '{SEPARATOR}'\n"))
            .collect();
        let run = cluster.sh(&format!(
            "exec 2>&1; export TOPOBIND_SYSLOG=off; cd $(mktemp -d -p $PWD); cp ../app .\n{script}"
        ));
        let outputs: Vec<&str> = run.stdout.split(SEPARATOR).collect();
        assert_eq!(outputs.len(), steps.len() + 1, "{}: {}", page.display(), run.stdout);
        for ((command, shown), real) in steps.iter().zip(outputs) {
            if !shows(shown, real) {
                wrong.push(format!(
                    "{}:\n$ {command}\n{shown}--- but it prints:{real}",
                    page.display()
                ));
            }
        }
        commands += steps.len();
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert!(commands > 30);
}

#[test]
fn commands_that_need_a_site_are_valid_shell_with_real_options() {
    let makefile = std::fs::read_to_string(common::source("Makefile")).unwrap();
    let targets = makefile.split(".PHONY:").nth(1).unwrap().split("\n\n").next().unwrap();
    let mut checked = 0;
    for block in pages().iter().flat_map(|page| blocks(page, "sh")) {
        Run::of(Command::new("bash").arg("-n"), &block).exits(0);
        let joined = block.replace("\\\n", " ");
        for command in
            joined.lines().flat_map(|line| line.split('#').next().unwrap().split(['|', ';', '&']))
        {
            let words: Vec<&str> = command.split_whitespace().collect();
            let after = |name: &str| {
                words
                    .iter()
                    .position(|word| word.rsplit('/').next() == Some(name))
                    .map(|at| &words[at + 1..])
            };
            if let Some([target, ..]) = after("make") {
                assert!(targets.split_whitespace().any(|known| known == *target), "{command}");
            }
            let Some([subcommand, rest @ ..]) = after("topobind") else { continue };
            let verb = rest.first().filter(|_| *subcommand == "map");
            let help =
                topobind([subcommand].into_iter().chain(verb).chain(&["--help"])).exits(0).stdout;
            for option in rest.iter().filter(|word| word.starts_with("--")) {
                assert!(help.contains(option.split('=').next().unwrap()), "{option} in {command}");
            }
            checked += 1;
        }
    }
    assert!(checked > 10);
}

#[test]
fn every_link_between_pages_leads_somewhere() {
    for page in pages() {
        let text = std::fs::read_to_string(&page).unwrap();
        let targets = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for target in targets.filter(|target| !target.contains("://")) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let linked = std::fs::read_to_string(&file)
                .unwrap_or_else(|error| panic!("{target} in {page:?}: {error}"));
            let slug = |heading: &str| {
                let kept = heading
                    .trim_start_matches('#')
                    .trim()
                    .chars()
                    .filter(|c| c.is_alphanumeric() || " -_".contains(*c));
                kept.collect::<String>().to_lowercase().replace(' ', "-")
            };
            let has_anchor =
                linked.lines().any(|line| line.starts_with('#') && slug(line) == anchor);
            assert!(anchor.is_empty() || has_anchor, "{target} in {page:?}");
        }
    }
}
