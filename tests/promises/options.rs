//! The command's options, from its help, and the keys of plugstack.conf.

use std::path::Path;
use std::process::Command;

use topobind::config::Config;

use crate::common::Run;
use crate::{Facts, assert_kept, program};

/// The entries of a command's short help, each with its wrapped lines joined, under their headings.
fn entries(command: &[String]) -> Vec<(String, String)> {
    let mut help = Command::new(program());
    let help = Run::of(help.args(command).arg("-h").env_clear(), "").exits(0).stdout;
    let (mut heading, mut entries) = (String::new(), Vec::<(String, String)>::new());
    for line in help.lines() {
        let indent = line.len() - line.trim_start().len();
        match (indent, entries.last_mut()) {
            (0, _) => heading = line.to_owned(),
            (8.., Some((_, entry))) => *entry += &format!(" {}", line.trim()),
            _ => entries.push((heading.clone(), line.trim().to_owned())),
        }
    }
    entries
}

/// An option's spellings, whether it takes a value, its legal values and its variable.
fn facts_of_option(entry: &str) -> Vec<String> {
    let is_usage = |word: &&str| word.starts_with(['-', '<']) || word.starts_with("[<");
    let usage: Vec<&str> =
        entry.split([' ', ',']).filter(|it| !it.is_empty()).take_while(is_usage).collect();
    let value = if usage.iter().any(|word| word.starts_with('<')) { " VALUE" } else { "" };
    let names: Vec<&str> = usage
        .into_iter()
        .filter(|word| word.starts_with('-'))
        .filter_map(|word| word.split('[').next())
        .collect();
    let mut facts: Vec<String> = names.iter().map(|name| format!("{name}{value}")).collect();
    for label in ["possible values", "env", "alias"] {
        let Some((_, rest)) = entry.split_once(&format!("[{label}: ")) else { continue };
        let items = rest.split(']').next().unwrap().split(", ");
        facts.extend(items.map(|item| format!("{} has {item}", names.last().unwrap())));
    }
    facts
}

fn gather(command: &[String], facts: &mut Facts) {
    for (heading, entry) in entries(command) {
        let first = entry.split(' ').next().unwrap().to_owned();
        if heading == "Commands:" && first != "help" {
            gather(&[command, &[first]].concat(), facts);
        } else if first.starts_with('-') {
            let prefix = format!("topobind {}", command.join(" "));
            facts
                .extend(facts_of_option(&entry).iter().map(|it| format!("{} {it}", prefix.trim())));
        }
    }
}

#[test]
fn every_released_option_is_there_with_its_values_and_variable() {
    let mut facts = Facts::new();
    gather(&[], &mut facts);
    assert_kept("options.txt", &facts);
}

#[test]
fn every_released_word_of_plugstack_conf_is_accepted() {
    let words = "view=own view=all env=auto env=rocr env=hip env=cuda cpus=keep cpus=near \
                 weights=bandwidth weights=link-type topology=mi250x topology=dgx1,/etc/links.xml \
                 state=/var/lib/x program=/usr/bin/x prolog=off prolog=report prolog=drain \
                 deadline=12 deadline=7.5s floor=60 floor=60% backend=auto backend=host backend=hip \
                 backend=cuda backend=sim prometheus=/run/x.prom faults=/etc/drill.%n \
                 for=mpi for=torch for=jax cores=auto cores=7 mem=keep mem=preferred mem=bind \
                 nic=keep nic=near default=topo default=topo:for=mpi:mem=keep rewrite=on rewrite=off \
                 pmix=topo pmix=all pmix=off epilog=off epilog=report epilog=drain";
    for word in words.split(' ') {
        assert_eq!(Config::parse(Path::new("/nowhere/topobind.so"), [word]).1, [""; 0], "{word}");
    }
}
