//! What the plugin reads from a job: requests, command lines, batch scripts and variables.

use topobind::gpu_bind::Request;
use topobind::plugin::binding::{Binding, Form, gpus_per_task};
use topobind::plugin::client::directive;
use topobind::plugin::client::scan::{Client, Options, scan};
use topobind::plugin::node::ranks::{LayoutHints, LocalRanks};
use topobind::plugin::request_variable;
use topobind_node::topology::visibility::{Device, StepVariables, Visibility};

use super::{MI250X, assert_distinct, assert_one_line, assert_round_trip, text};

/// A request alone, inside one of Slurm's bindings, or as `srun` sends it to the nodes.
pub fn request(input: &[u8]) -> bool {
    let text = text(input);
    let alone = text.parse::<Request>().inspect(assert_round_trip);
    let alone = alone.map_err(|error| assert_one_line(&error.to_string())).is_ok();
    let inside = [Form::Gpu, Form::Tres].map(|form| binding(form, &text));
    let sent = request_variable::decode(&text).inspect(|components| {
        assert_eq!(
            request_variable::decode(&request_variable::encode(components)).as_ref(),
            Some(components)
        );
    });
    alone || inside.contains(&true) || sent.is_some()
}

/// A rewritten binding means the same, and is no longer one that Slurm refuses.
fn binding(form: Form, text: &str) -> bool {
    assert_ne!(gpus_per_task(form, text), Some(0));
    form.is_bare_topo(text);
    match (form.read(text), form.rewrite(text)) {
        (Ok(topo @ Binding::Topo(_)), Ok(Some(rewritten))) => {
            assert_eq!(form.read(&rewritten).unwrap(), topo);
            assert!(!form.is_bare_topo(&rewritten));
            true
        }
        (Ok(Binding::Absent | Binding::None | Binding::Other), Ok(None)) | (Err(_), Err(_)) => {
            false
        }
        disagreeing => panic!("reading and rewriting disagree: {disagreeing:?}"),
    }
}

/// A client's arguments, one a line, or a batch script.
pub fn client_arguments(input: &[u8]) -> bool {
    let text = text(input);
    let words = Vec::from_iter(["srun"].into_iter().chain(text.lines()).map(str::to_owned));
    let mut any = false;
    for client in [Client::Srun, Client::Sbatch, Client::Salloc] {
        let scan = scan(client, &Options::common(), &words);
        assert!(scan.bindings.is_sorted_by(|a, b| a.word < b.word));
        for found in &scan.bindings {
            assert!(scan.operand.is_none_or(|program| found.word < program), "the user's argument");
            let (attached, value) = words[found.word].split_at(found.start);
            let flag = attached.strip_suffix('=').unwrap_or(&words[found.word - 1]);
            let full = if found.form == Form::Gpu { "--gpu-bind" } else { "--tres-bind" };
            assert!(flag.len() > 2 && full.starts_with(flag), "{flag} is taken for {full}");
            any |= binding(found.form, value);
        }
        client.form_of_variable(&text);
    }
    directive::advice(&text).inspect(|advice| assert_one_line(advice)).is_some() || any
}

/// A step's environment as `NAME=VALUE` lines. `HIDDEN` and `UNKNOWN` hold digits: the GPUs that a
/// cgroup hides, and those without a device file.
pub fn step_variables(input: &[u8]) -> bool {
    let text = text(input);
    let var = |name: &str| {
        text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).map(str::to_owned)
    };
    let listed = |name, gpu: usize| var(name).is_some_and(|list| list.contains(&gpu.to_string()));
    let devices: [Device; 8] = std::array::from_fn(|gpu| match gpu {
        _ if listed("HIDDEN", gpu) => Device::Hidden,
        _ if listed("UNKNOWN", gpu) => Device::Unknown,
        _ => Device::Present,
    });

    let seen = Visibility::new(&MI250X, devices.to_vec());
    let gpus = StepVariables::save(var).gpus(&seen, &[]);
    let gpus = gpus.map_err(|cause| assert_one_line(&cause.to_string())).inspect(|gpus| {
        assert_distinct(gpus.iter().map(|(gpu, _)| gpu));
        assert!(gpus.iter().all(|(gpu, _)| devices[gpu.0] != Device::Hidden), "a hidden GPU");
        assert_eq!(gpus.len(), var("SLURM_STEP_GPUS").unwrap().split(',').count());
    });
    let granted = seen.granted(var);
    assert_distinct(&granted);
    assert!(granted.iter().all(|gpu| devices[gpu.0] != Device::Hidden), "a hidden GPU");

    // The second of two nodes, under a block and under a cyclic distribution.
    let mut mapped = false;
    for (ranks, het) in [([2, 3], false), ([1, 3], false), ([2, 3], true)] {
        let place = LocalRanks { ranks: ranks.to_vec(), tasks: 4, node: 1, het };
        if let Some(map) = LayoutHints::save(var).map(&place) {
            let nodes = map.to_nodes();
            let here = nodes[ranks[0] as usize];
            assert!(nodes.len() == 4 && (het || here == 1));
            assert!((0..4).filter(|rank| nodes[*rank as usize] == here).eq(ranks));
            mapped = true;
        }
    }
    gpus.is_ok() || mapped
}
