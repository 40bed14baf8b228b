//! Counter definitions in every format, their formulas, and rocprof's input files.

use std::collections::BTreeSet;
use std::io::Write;

use topobind_counters::{Blocks, Library, plan, presets, rocprof_input, tags};

use super::{accepted, assert_distinct, halves, text};

/// Definitions, then perhaps an input file. Without one, each metric is asked for alone.
pub fn definitions(input: &[u8]) -> bool {
    let text = text(input);
    let (definitions, request) = halves(&text);
    let request = request.and_then(|request| accepted(rocprof_input::parse(request)));
    let Some(library) = load(definitions) else { return false };
    let Some(catalog) = accepted(library.catalog("gfx90a")) else { return false };
    let each = catalog.definitions().take(16).map(|metric| vec![metric.name.clone()]);
    let presets = [presets::transfer(&catalog).0, presets::derived(&catalog).0];
    let blocks = Blocks::of(&catalog);
    for names in request.map(|input| input.metrics).into_iter().chain(presets).chain(each) {
        let Some(planned) = accepted(plan(&catalog, &blocks, &names)) else { continue };
        let packed = || planned.passes.iter().flat_map(|pass| pass.metrics.iter().copied());
        assert_distinct(packed());
        assert_eq!(BTreeSet::from_iter(packed()), names.iter().map(String::as_str).collect());
        assert!((1..=planned.passes.len()).contains(&planned.lower_bound));
    }
    true
}

fn load(definitions: &str) -> Option<Library> {
    // An include would open whatever file the input names.
    let document = tags::parse(&super::text(definitions.as_bytes()));
    if document.is_ok_and(|document| !document.includes.is_empty()) {
        return None;
    }
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(definitions.as_bytes()).unwrap();
    accepted(Library::load(&[file.path()]))
}
