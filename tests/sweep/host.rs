//! Real host memory: the pattern, the loops, and the faults that verifying must catch.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use proptest::prelude::*;
use tempfile::TempDir;
use topobind_gpu::driver::host::{self, HostBuffer, portable};
use topobind_gpu::sweep::backend::{Allocation, Backend, Completion, Host, Operation};
use topobind_gpu::sweep::config::{self, Entry};
use topobind_gpu::sweep::{
    BackendKind, Device, Error, Memory, Mismatch, Options, Outcome, Pattern, Runner, Transfer,
};
use topobind_node::topology::Topology;

use crate::{common, machine};

#[test]
fn every_bit_of_the_pattern_changes_with_the_offset_and_with_the_key() {
    let by_offset = (0..4096).map(|index| Pattern::new(1).word(index));
    let by_high_offset = (0..4096).map(|index| Pattern::new(1).word(index << 32));
    let by_key = (0..4096).map(|key| Pattern::new(key).word(0));
    let by_source = (0..4096).map(|term| Pattern::new(1).term(term).word(0));
    for words in [
        by_offset.collect::<Vec<u32>>(),
        by_high_offset.collect(),
        by_key.collect(),
        by_source.collect(),
    ] {
        assert_eq!(words.iter().collect::<BTreeSet<_>>().len(), 4096);
        for bit in 0..32 {
            // Six standard deviations about half.
            let ones = words.iter().filter(|word| *word >> bit & 1 == 1).count();
            assert!((1856..2240).contains(&ones), "bit {bit} is set in {ones}");
        }
    }
}

type Loops = fn(&[&[u32]], &mut [&mut [u32]], Pattern, u64) -> Option<Mismatch>;

proptest! {
    /// The start may lie just below 2^32 words, where the pattern's salt changes.
    #[test]
    fn both_sets_of_loops_fill_sum_and_find_the_first_wrong_word(
        (key, words, skip, sources) in (any::<u64>(), 1..700_usize, 0..17_usize, 1..4_u32),
        first in prop_oneof![Just(0), (1_u64 << 32) - 700..1 << 32],
        (place, bit, broadcast) in (any::<prop::sample::Index>(), 0..32_u32, any::<bool>()),
    ) {
        for execute in [host::execute as Loops, portable::execute] {
            let buffer = || HostBuffer::new(4 * (skip + words + 1) as u64).unwrap();
            let range = skip..skip + words;
            let sum = Pattern { terms: sources, ..Pattern::new(key) };
            let mut inputs: Vec<HostBuffer> = (0..sources).map(|_| buffer()).collect();
            for (term, input) in (0..).zip(&mut inputs) {
                execute(&[], &mut [&mut input[range.clone()]], sum.term(term), first);
            }
            let inputs: Vec<&[u32]> = inputs.iter().map(|input| &input[range.clone()]).collect();
            prop_assert_eq!(execute(&inputs, &mut [], sum, first), None);

            let (mut a, mut b) = (buffer(), buffer());
            execute(&inputs, &mut [&mut a[range.clone()], &mut b[range.clone()]][..1 + usize::from(broadcast)], sum, first);
            let mut expected = vec![0; skip];
            expected.extend((first..).take(words).map(|index| sum.word(index)).chain([0]));
            prop_assert_eq!(&a[..], &expected[..]);
            prop_assert!(!broadcast || b[..] == expected[..]);

            let (at, mut wrong) = (place.index(words), inputs[0].to_vec());
            wrong[words - 1] ^= 1_u32 << bit;
            wrong[at] = inputs[0][at] ^ 1_u32 << bit;
            let mismatch = Mismatch { offset: 4 * (first + at as u64), expected: inputs[0][at], found: wrong[at] };
            prop_assert_eq!(execute(&[&wrong], &mut [], sum.term(0), first), Some(mismatch));
        }
    }
}

/// Turns a timed copy, of which it is told the number, into the operations that really run.
type Sabotage = Box<dyn FnMut(usize, Operation) -> Vec<Operation>>;

/// The real host back end, with some copies gone wrong.
struct Saboteur {
    host: Host,
    sabotage: Sabotage,
    copies: usize,
}

/// The id of an operation that the runner does not know of.
const EXTRA: usize = usize::MAX;

impl Backend for Saboteur {
    fn kind(&self) -> BackendKind {
        self.host.kind()
    }

    fn free_memory(&self, device: Option<Device>) -> u64 {
        self.host.free_memory(device)
    }

    fn admit(&mut self, transfer: &Transfer) -> Result<(), Error> {
        self.host.admit(transfer)
    }

    fn allocate(&mut self, memory: Memory, bytes: u64) -> Result<Allocation, Error> {
        self.host.allocate(memory, bytes)
    }

    fn release(&mut self, allocation: Allocation) {
        self.host.release(allocation);
    }

    fn issue(&mut self, operation: &Operation, waits: &[usize]) -> Result<(), Error> {
        if !operation.timed {
            return self.host.issue(operation, waits);
        }
        self.copies += 1;
        let operations = (self.sabotage)(self.copies - 1, operation.clone());
        operations.iter().try_for_each(|operation| self.host.issue(operation, waits))
    }

    fn poll(&mut self, patience: Duration) -> Vec<Completion> {
        self.host.poll(patience).into_iter().filter(|(id, _)| *id != EXTRA).collect()
    }
}

/// Runs each line of a config for four iterations, and gives each transfer's mismatch if it has one.
fn mismatches(
    config: &str,
    sabotage: impl FnMut(usize, Operation) -> Vec<Operation> + 'static,
) -> Vec<Option<Mismatch>> {
    let node: Topology = machine("mi300x");
    let saboteur = Saboteur { host: Host::new(&node), sabotage: Box::new(sabotage), copies: 0 };
    let mut runner = Runner::new(Box::new(saboteur), &node);
    let options = Options { stall: Duration::from_secs(60), ..Options::default() };
    let mut found = Vec::new();
    for entry in config::parse(config, 64 << 10, None).unwrap() {
        let Entry::Test(round) = entry else { continue };
        found.extend(runner.run(&round, &options, &mut ()).unwrap().into_iter().map(|result| {
            match result.outcome {
                Outcome::Verified(_) => None,
                Outcome::Corrupt(mismatch) => Some(mismatch),
                other => panic!("{other}"),
            }
        }));
    }
    found
}

const TWO_COPIES: &str = "2 3 (C0->C0->C0) (C0->C0->C0)";

/// Either of two copies may be issued first, so either may be the one that was spoilt.
#[track_caller]
fn the_one(found: &[Option<Mismatch>]) -> Mismatch {
    let ([Some(mismatch), None] | [None, Some(mismatch)]) = *found else { panic!("{found:?}") };
    mismatch
}

#[test]
fn sound_copies_pass() {
    assert_eq!(mismatches(TWO_COPIES, |_, copy| vec![copy]), [None, None]);
}

#[test]
fn one_flipped_bit_is_caught_at_its_offset() {
    const OFFSET: u64 = 50_004;
    let found = mismatches(TWO_COPIES, |number, copy| {
        // A pattern of one word, the flipped one, is found by undoing the mix of an index of 0.
        let stirred = |word: u32| word ^ word >> 16;
        let salt = stirred(copy.pattern.word(OFFSET / 4) ^ 1 << 13).wrapping_mul(0xa5cb_9243);
        let pattern = Pattern::new(u64::from(salt) << 32);
        let flip =
            Operation { sources: Vec::new(), offset: OFFSET, bytes: 4, pattern, ..copy.clone() };
        if number == 5 { vec![Operation { id: EXTRA, ..copy }, flip] } else { vec![copy] }
    });
    let Mismatch { offset, expected, found } = the_one(&found);
    assert_eq!((offset, expected ^ found), (OFFSET, 1 << 13));
}

#[test]
fn a_copy_from_another_transfers_source_is_caught() {
    let mut earlier = Vec::new();
    let found = mismatches(TWO_COPIES, move |number, copy| {
        let sources = std::mem::replace(&mut earlier, copy.sources.clone());
        vec![if number == 1 { Operation { sources, ..copy } } else { copy }]
    });
    assert_eq!(the_one(&found).offset, 0);
}

/// The destination then still holds what the last iteration, or the last round, rightly put there.
#[test]
fn a_skipped_copy_is_caught_in_any_iteration_and_in_reused_memory() {
    for skipped in 0..8 {
        let skip = move |number, copy| {
            vec![if number == skipped { Operation { repeats: 0, ..copy } } else { copy }]
        };
        let found = mismatches("1 1 (C0->C0->C0)\n1 1 (C0->C0->C0)", skip);
        assert_eq!([found[0].is_some(), found[1].is_some()], [skipped < 4, skipped >= 4]);
    }
}

#[test]
fn a_copy_that_stops_one_word_short_is_caught() {
    let found =
        mismatches("1 2 (C0->C0->C0)", |_, copy| vec![Operation { bytes: copy.bytes - 4, ..copy }]);
    assert_eq!(found[0].unwrap().offset, (64 << 10) - 4);
}

#[test]
fn memory_is_bound_only_while_it_is_allocated() {
    // The program's own mapping shows the thread's policy. Others may be another test's bound buffers.
    let maps = || fs::read_to_string("/proc/thread-self/numa_maps").unwrap_or_default();
    let policies = || maps().lines().next().unwrap_or_default().to_owned();
    let (during, binding) = host::with_memory_on(0, policies);
    if binding.is_err() || during.is_empty() {
        return common::skip("no memory policies here");
    }
    assert!(during.contains(" bind:0") && !policies().contains(" bind:0"));
    assert!(host::with_memory_on(1023, || ()).1.is_err());
}

#[test]
fn a_streams_thread_is_pinned_to_its_numa_node() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpu = (0..1024).rfind(|&cpu| allowed.is_set(cpu)).unwrap().to_string();
    let snapshot = serde_json::json!({"version": 1, "numa": [{"id": 77, "cpus": cpu}], "gpus": [{"index": 0, "vendor": "amd"}]});
    let node: Topology = serde_json::from_value(snapshot).unwrap();
    let mut runner = Runner::new(Box::new(Host::new(&node)), &node);
    let numa = Device::Numa(77);
    runner
        .run(
            &[Transfer::copy(numa.memory(), numa.executor(), numa.memory(), 64)],
            &Options::default(),
            &mut (),
        )
        .unwrap();

    let statuses = fs::read_dir("/proc/self/task")
        .unwrap()
        .filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok());
    let status = statuses.into_iter().find(|status| status.contains("stream C77/0")).unwrap();
    assert!(status.contains(&format!("Cpus_allowed_list:\t{cpu}\n")), "{status}");
}

#[test]
fn free_memory_is_the_least_of_the_machines_the_nodes_and_the_cgroups() {
    let root = TempDir::new().unwrap();
    let write = |path: &str, text: &str| {
        fs::create_dir_all(root.path().join(Path::new(path).parent().unwrap())).unwrap();
        fs::write(root.path().join(path), text).unwrap();
    };
    let free = |node| host::free_bytes(root.path(), node);
    write("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   900 kB\n");
    write(
        "sys/devices/system/node/node1/meminfo",
        "Node 1 MemFree: 100 kB\nNode 1 Inactive(file): 200 kB\n",
    );
    assert_eq!([free(None), free(Some(1))], [900 << 10, 300 << 10]);

    write("proc/self/cgroup", "0::/job/step\n");
    for (file, text) in [
        ("step/memory.max", "max"),
        ("memory.max", "9000"),
        ("memory.current", "5000"),
        ("memory.stat", "inactive_file 500"),
    ] {
        write(&format!("sys/fs/cgroup/job/{file}"), text);
    }
    assert_eq!(free(None), 4500);

    write("proc/self/cgroup", "4:memory:/job\n3:cpuset:/\n");
    write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "7000\n");
    write("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "1000\n");
    assert_eq!(free(Some(1)), 6000);
}

/// The kernel's NUMA balancing moves only pages whose mapping has no policy of its own.
#[test]
fn a_bound_buffer_keeps_its_node_after_the_first_touch() {
    use topobind_gpu::driver::host::{HostBuffer, with_memory_on};
    let (buffer, binding) = with_memory_on(0, || HostBuffer::new(4 << 20).unwrap());
    if binding.is_err() {
        return crate::common::skip("memory cannot be bound here");
    }
    let maps = std::fs::read_to_string("/proc/thread-self/numa_maps").unwrap();
    let start = |line: &&str| usize::from_str_radix(line.split(' ').next().unwrap(), 16).unwrap();
    let own = maps.lines().rfind(|line| start(line) <= buffer.as_ptr().addr()).unwrap();
    assert_eq!(own.split(' ').nth(1), Some("bind:0"), "{own}");
}
