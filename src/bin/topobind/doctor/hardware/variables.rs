//! The visible-device variables as a task gets them, and what the runtime then shows a child.

use topobind_node::topology::GpuIndex;
use topobind_node::topology::visibility::{self, Assignment, is_mig};

use super::{Node, REPORT_IT, runtime};
use crate::doctor::findings::{Findings, Topic};

/// A list of GPUs, and what it is called in a finding.
struct Case {
    title: String,
    gpus: Vec<GpuIndex>,
    names: Vec<String>,
}

/// Tells whether every list showed the right GPUs.
pub(super) fn examine(node: &Node<'_>, findings: &mut Findings) -> bool {
    let (cases, mut all_work) = (cases(node), true);
    let filters = node.vendor.info().runtime.filters;
    for &variable in filters.iter().flat_map(|filter| filter.variables) {
        let mut passed = Vec::new();
        for case in &cases {
            let named: Vec<_> =
                case.names.iter().map(|name| (node.vendor, name.as_str())).collect();
            let variables = visibility::show(&named, &[node.vendor], Some(variable));
            let listed = runtime::list(node, &variables);
            let is_broken = listed.is_err();
            match listed.map_or_else(Some, |listed| runtime::difference(node, &case.gpus, &listed))
            {
                None => passed.push(case.title.as_str()),
                Some(cause) => {
                    all_work = false;
                    findings.error(
                        Topic::Variables,
                        format!("{}: {cause}", text(&variables)),
                        REPORT_IT,
                    );
                }
            }
            // A runtime that hangs would take the whole deadline for each of the others too.
            if is_broken {
                break;
            }
        }
        if !passed.is_empty() {
            findings.ok(Topic::Variables, format!("{variable} works: {}", passed.join(", ")));
        }
    }
    all_work
}

/// Those that are set, as a shell would take them.
fn text(variables: &[Assignment]) -> String {
    let set =
        variables.iter().filter_map(|(name, value)| Some(format!("{name}={}", value.as_ref()?)));
    set.collect::<Vec<_>>().join(" ")
}

fn cases(node: &Node<'_>) -> Vec<Case> {
    let mut cases = Vec::new();
    let mut add = |title: String, gpus: &[GpuIndex], name: &dyn Fn(GpuIndex) -> Option<String>| {
        let names: Option<Vec<String>> = gpus.iter().map(|gpu| name(*gpu)).collect();
        cases.extend(names.map(|names| Case { title, gpus: gpus.to_vec(), names }));
    };
    let usual = |gpu| Some(node.visible.name(gpu));
    if node.topology.gpus().iter().any(is_mig) {
        // Older drivers show a process one instance, and nothing beside it.
        node.gpus.iter().for_each(|gpu| add(format!("GPU {gpu} by UUID"), &[*gpu], &usual));
    } else {
        for (title, gpus) in selections(&node.gpus) {
            add(format!("{title} by ordinal"), &gpus, &usual);
            add(format!("{title} by UUID"), &gpus, &|gpu| {
                node.visible.own_uuid(node.topology.gpu(gpu))
            });
        }
    }
    add("no GPU".to_owned(), &[], &usual);
    cases
}

/// A rotation, which unlike a reversal differs from its inverse, and every second GPU from the last.
fn selections(gpus: &[GpuIndex]) -> Vec<(&'static str, Vec<GpuIndex>)> {
    match gpus {
        [] | [_] => vec![("one GPU", gpus.to_vec())],
        [first, rest @ ..] => vec![
            ("reordered", [rest, &[*first]].concat()),
            ("narrowed", gpus.iter().rev().step_by(2).copied().collect()),
        ],
    }
}
