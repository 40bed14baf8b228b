//! Passes for random metrics, recounted counter by counter.

use std::collections::{BTreeMap, BTreeSet};

use proptest::collection::vec;
use proptest::prelude::*;
use topobind_counters::{Blocks, Error, Library, plan};

use crate::Site;
use crate::made_up::{self, BLOCKS};

/// A block, an instance and an event.
type Counter = (&'static str, u32, usize);

/// A term of a formula and the counters that it needs. An earlier metric's are added later.
#[derive(Clone, Debug)]
enum Term {
    Counters(String, Vec<Counter>),
    Earlier(prop::sample::Index),
}

fn any_term() -> impl Strategy<Value = Term> {
    let counters = (prop::sample::select(&BLOCKS[..]), 0..10usize, 0..4u8, 0..32u32).prop_map(
        |((block, _, all), event, form, n)| {
            let (name, n) = (format!("{block}_{event}"), n % all);
            let (text, instances) = match form {
                0 => (format!("{name}[{n}]"), n..n + 1),
                1 => (format!("max({name},{})", n + 1), 0..n + 1),
                2 => (format!("reduce({name}*2,sum)"), 0..all),
                _ => (name, 0..all),
            };
            Term::Counters(text, instances.map(|instance| (block, instance, event)).collect())
        },
    );
    prop_oneof![4 => counters, 1 => any::<prop::sample::Index>().prop_map(Term::Earlier)]
}

/// The formula and the counters of the metrics `M0`, `M1` and so on.
fn metrics(terms: Vec<Vec<Term>>) -> Vec<(String, BTreeSet<Counter>)> {
    let mut metrics: Vec<(String, BTreeSet<Counter>)> = Vec::new();
    for terms in terms {
        let (mut formula, mut counters) = ("CU_NUM".to_owned(), BTreeSet::new());
        for term in terms {
            match term {
                Term::Counters(text, own) => {
                    formula += &format!("+{text}");
                    counters.extend(own);
                }
                Term::Earlier(which) if !metrics.is_empty() => {
                    let earlier = which.index(metrics.len());
                    formula += &format!("/M{earlier}");
                    counters.extend(&metrics[earlier].1);
                }
                Term::Earlier(_) => {}
            }
        }
        metrics.push((formula, counters));
    }
    metrics
}

fn fits(counters: &BTreeSet<Counter>) -> bool {
    let mut used = BTreeMap::new();
    counters
        .iter()
        .for_each(|&(block, instance, _)| *used.entry((block, instance)).or_insert(0) += 1);
    used.into_iter()
        .all(|((block, _), used)| BLOCKS.iter().any(|known| known.0 == block && used <= known.1))
}

proptest! {
    #[test]
    fn no_pass_exceeds_a_capacity_and_no_metric_is_split_or_lost(terms in vec(vec(any_term(), 1..4), 1..30)) {
        let metrics = metrics(terms);
        let names: Vec<String> = (0..metrics.len()).map(|number| format!("M{number}")).collect();
        let site = Site::with_metrics(&Vec::from_iter(names.iter().zip(&metrics).map(|(name, metric)| (name.as_str(), metric.0.as_str()))));
        let catalog = Library::load(&[site.path("metrics.xml")]).unwrap().catalog("gfx90a").unwrap();
        let blocks = Blocks::of(&catalog);
        let counters = |name: &str| &metrics[name[1..].parse::<usize>().unwrap()].1;

        let (mut wanted, oversized): (Vec<&str>, Vec<&str>) = names.iter().map(String::as_str).partition(|name| fits(counters(name)));
        for name in oversized {
            let refused = matches!(plan(&catalog, &blocks, &[name]), Err(Error::Oversized { .. }));
            prop_assert!(refused);
        }
        let twice = wanted.repeat(2);
        let result = plan(&catalog, &blocks, &twice).unwrap();
        for pass in &result.passes {
            prop_assert!(fits(&pass.metrics.iter().flat_map(|name| counters(name)).copied().collect()));
        }
        let mut packed: Vec<&str> = result.passes.iter().flat_map(|pass| pass.metrics.clone()).collect();
        packed.sort_unstable();
        wanted.sort_unstable();
        prop_assert_eq!(packed, wanted);
        prop_assert!(result.lower_bound <= result.passes.len());
    }
}

#[test]
fn metrics_that_add_up_the_counter_before_them_get_a_pass_each() {
    let sum = "<metric name=\"SQ_ACCUM_PREV_HIRES\" block=SQ event=99 descr=\"Sum.\"></metric>\n";
    let latency =
        |n| made_up::derived(&format!("Latency{n}"), &format!("SQ_{n}*0+SQ_ACCUM_PREV_HIRES"));
    let text =
        format!("<gfx90a>\n{}{sum}{}{}</gfx90a>", made_up::counters(4), latency(0), latency(1));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let catalog = Library::load(&[file.path()]).unwrap().catalog("gfx90a").unwrap();
    let found = plan(&catalog, &Blocks::of(&catalog), &["Latency0", "Latency1", "SQ_2"]).unwrap();
    let metrics = Vec::from_iter(found.passes.iter().map(|pass| pass.metrics.join(" ")));
    assert_eq!(metrics, ["Latency0 SQ_2", "Latency1"]);
    assert_eq!(found.passes[0].counters, BTreeMap::from([("SQ", 3)]));
}
