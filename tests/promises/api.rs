//! Each item that rustdoc showed in a release, used with the types that it had there. If this
//! file compiles, so does a program that was written against a release. Never change a line.
#![allow(dead_code, clippy::all, reason = "it is only compiled, and spells everything out")]

use topobind::{gpu_bind, idset, pmix_map, syntax, topology};

const _: () = {
    fn variant_keep() -> gpu_bind::Cpus { gpu_bind::Cpus::Keep }
    fn variant_near() -> gpu_bind::Cpus { gpu_bind::Cpus::Near }
    fn traits(it: gpu_bind::Cpus) -> impl Clone + Copy + Default + Eq + PartialEq + Send + Sync + std::fmt::Debug { it }
};
const _: () = {
    fn variant_auto() -> gpu_bind::Env { gpu_bind::Env::Auto }
    fn variant_rocr() -> gpu_bind::Env { gpu_bind::Env::Rocr }
    fn variant_hip() -> gpu_bind::Env { gpu_bind::Env::Hip }
    fn variant_cuda() -> gpu_bind::Env { gpu_bind::Env::Cuda }
    fn traits(it: gpu_bind::Env) -> impl Clone + Copy + Default + Eq + PartialEq + Send + Sync + std::fmt::Debug { it }
};
const _: () = {
    fn field_optimal(it: gpu_bind::Plan) -> bool { it.optimal }
    fn field_tasks(it: gpu_bind::Plan) -> Vec<gpu_bind::TaskPlan> { it.tasks }
    fn traits(it: gpu_bind::Plan) -> impl Clone + PartialEq + Send + Sync + serde::Serialize + std::fmt::Debug { it }
};
const _: () = {
    fn variant_too_few_gpus(tasks: usize, each: usize, available: usize) -> gpu_bind::PlanError { gpu_bind::PlanError::TooFewGpus { tasks, each, available } }
    fn variant_no_gpus() -> gpu_bind::PlanError { gpu_bind::PlanError::NoGpus }
    fn variant_too_many_tasks(value0: usize) -> gpu_bind::PlanError { gpu_bind::PlanError::TooManyTasks(value0) }
    fn variant_unknown_gpu(gpu: topology::GpuIndex, count: usize) -> gpu_bind::PlanError { gpu_bind::PlanError::UnknownGpu { gpu, count } }
    fn variant_repeated_gpu(value0: topology::GpuIndex) -> gpu_bind::PlanError { gpu_bind::PlanError::RepeatedGpu(value0) }
    fn variant_required_unavailable(value0: topology::GpuIndex) -> gpu_bind::PlanError { gpu_bind::PlanError::RequiredUnavailable(value0) }
    fn variant_too_many_required(required: usize, taken: usize) -> gpu_bind::PlanError { gpu_bind::PlanError::TooManyRequired { required, taken } }
    fn traits(it: gpu_bind::PlanError) -> impl Clone + Eq + PartialEq + Send + Sync + std::error::Error + std::fmt::Debug + std::fmt::Display { it }
};
const _: () = {
    fn field_0(it: gpu_bind::Rank) -> u32 { it.0 }
    fn literal(it: gpu_bind::Rank) -> gpu_bind::Rank { gpu_bind::Rank { 0: it.0 } }
    fn traits(it: gpu_bind::Rank) -> impl Clone + Copy + Eq + Ord + PartialEq + PartialOrd + Send + Sync + serde::Serialize + std::fmt::Debug + std::fmt::Display + std::hash::Hash { it }
};
const _: () = {
    fn field_gpus(it: gpu_bind::Request) -> Option<usize> { it.gpus }
    fn field_view(it: gpu_bind::Request) -> Option<gpu_bind::View> { it.view }
    fn field_env(it: gpu_bind::Request) -> Option<gpu_bind::Env> { it.env }
    fn field_cpus(it: gpu_bind::Request) -> Option<gpu_bind::Cpus> { it.cpus }
    fn field_weights(it: gpu_bind::Request) -> Option<gpu_bind::Weights> { it.weights }
    fn field_verbose(it: gpu_bind::Request) -> bool { it.verbose }
    fn set(it: &mut gpu_bind::Request, key: &str, value: &str) { let _: Result<(), gpu_bind::RequestError> = gpu_bind::Request::set(it, key, value); }
    fn or(it: &gpu_bind::Request, defaults: &gpu_bind::Request) { let _: gpu_bind::Request = gpu_bind::Request::or(it, defaults); }
    fn traits(it: gpu_bind::Request) -> impl Clone + Default + Eq + PartialEq + Send + Sync + std::fmt::Debug + std::fmt::Display + std::str::FromStr<Err = gpu_bind::RequestError> { it }
};
const _: () = {
    fn traits(it: gpu_bind::RequestError) -> impl Clone + Eq + PartialEq + Send + Sync + std::error::Error + std::fmt::Debug + std::fmt::Display { it }
};
const _: () = {
    fn field_a(it: gpu_bind::SlowestLink) -> topology::GpuIndex { it.a }
    fn field_b(it: gpu_bind::SlowestLink) -> topology::GpuIndex { it.b }
    fn field_kind(it: gpu_bind::SlowestLink) -> topology::LinkKind { it.kind }
    fn field_gbps(it: gpu_bind::SlowestLink) -> f64 { it.gbps }
    fn traits(it: gpu_bind::SlowestLink) -> impl Clone + Copy + PartialEq + Send + Sync + serde::Serialize + std::fmt::Debug { it }
};
const _: () = {
    fn named(gpus: impl IntoIterator<Item = (topology::GpuIndex, impl Into<String>)>) { let _: gpu_bind::Step = gpu_bind::Step::named(gpus); }
    fn with_gpus(topology: &topology::Topology, gpus: impl IntoIterator<Item = topology::GpuIndex>) { let _: gpu_bind::Step = gpu_bind::Step::with_gpus(topology, gpus); }
    fn whole_node(topology: &topology::Topology) { let _: gpu_bind::Step = gpu_bind::Step::whole_node(topology); }
    fn task(it: gpu_bind::Step, rank: gpu_bind::Rank, cpus: idset::IdSet) { let _: gpu_bind::Step = gpu_bind::Step::task(it, rank, cpus); }
    fn tasks(it: gpu_bind::Step, tasks: impl IntoIterator<Item = (gpu_bind::Rank, idset::IdSet)>) { let _: gpu_bind::Step = gpu_bind::Step::tasks(it, tasks); }
    fn require(it: gpu_bind::Step, gpus: impl IntoIterator<Item = topology::GpuIndex>) { let _: gpu_bind::Step = gpu_bind::Step::require(it, gpus); }
    fn job_tasks(it: gpu_bind::Step, count: u32) { let _: gpu_bind::Step = gpu_bind::Step::job_tasks(it, count); }
    fn traits(it: gpu_bind::Step) -> impl Clone + Default + Eq + PartialEq + Send + Sync + std::fmt::Debug { it }
};
const _: () = {
    fn field_rank(it: gpu_bind::TaskPlan) -> gpu_bind::Rank { it.rank }
    fn field_gpus(it: gpu_bind::TaskPlan) -> Vec<topology::GpuIndex> { it.gpus }
    fn field_cpus(it: gpu_bind::TaskPlan) -> idset::IdSet { it.cpus }
    fn field_env(it: gpu_bind::TaskPlan) -> std::collections::BTreeMap<&'static str, Option<String>> { it.env }
    fn field_slowest_link(it: gpu_bind::TaskPlan) -> Option<gpu_bind::SlowestLink> { it.slowest_link }
    fn field_cpu_distance(it: gpu_bind::TaskPlan) -> Option<f64> { it.cpu_distance }
    fn field_remote_gpus(it: gpu_bind::TaskPlan) -> Vec<topology::GpuIndex> { it.remote_gpus }
    fn traits(it: gpu_bind::TaskPlan) -> impl Clone + PartialEq + Send + Sync + serde::Serialize + std::fmt::Debug + std::fmt::Display { it }
};
const _: () = {
    fn variant_own() -> gpu_bind::View { gpu_bind::View::Own }
    fn variant_all() -> gpu_bind::View { gpu_bind::View::All }
    fn traits(it: gpu_bind::View) -> impl Clone + Copy + Default + Eq + PartialEq + Send + Sync + std::fmt::Debug { it }
};
const _: () = {
    fn variant_bandwidth() -> gpu_bind::Weights { gpu_bind::Weights::Bandwidth }
    fn variant_link_type() -> gpu_bind::Weights { gpu_bind::Weights::LinkType }
    fn traits(it: gpu_bind::Weights) -> impl Clone + Copy + Default + Eq + PartialEq + Send + Sync + std::fmt::Debug { it }
};
const _: () = {
    fn plan(topology: &topology::Topology, request: &gpu_bind::Request, step: &gpu_bind::Step) { let _: Result<gpu_bind::Plan, gpu_bind::PlanError> = gpu_bind::plan(topology, request, step); }
};
const _: () = {
    const _: u32 = idset::IdSet::MAX;
    fn new() { let _: idset::IdSet = idset::IdSet::new(); }
    fn from_mask(text: &str) { let _: Result<idset::IdSet, syntax::SyntaxError> = idset::IdSet::from_mask(text); }
    fn insert(it: &mut idset::IdSet, id: u32) { let _: () = idset::IdSet::insert(it, id); }
    fn contains(it: &idset::IdSet, id: u32) { let _: bool = idset::IdSet::contains(it, id); }
    fn len(it: &idset::IdSet) { let _: usize = idset::IdSet::len(it); }
    fn is_empty(it: &idset::IdSet) { let _: bool = idset::IdSet::is_empty(it); }
    fn first(it: &idset::IdSet) { let _: Option<u32> = idset::IdSet::first(it); }
    fn iter(it: &idset::IdSet) { fn is(_: impl Iterator<Item = u32>) {} is(idset::IdSet::iter(it)); }
    fn union(it: &idset::IdSet, other: &idset::IdSet) { let _: idset::IdSet = idset::IdSet::union(it, other); }
    fn intersection(it: &idset::IdSet, other: &idset::IdSet) { let _: idset::IdSet = idset::IdSet::intersection(it, other); }
    fn difference(it: &idset::IdSet, other: &idset::IdSet) { let _: idset::IdSet = idset::IdSet::difference(it, other); }
    fn overlap(it: &idset::IdSet, other: &idset::IdSet) { let _: usize = idset::IdSet::overlap(it, other); }
    fn is_subset(it: &idset::IdSet, other: &idset::IdSet) { let _: bool = idset::IdSet::is_subset(it, other); }
    fn traits(it: idset::IdSet) -> impl Clone + Default + Eq + FromIterator<u32> + Ord + PartialEq + PartialOrd + Send + Sync + serde::Serialize + serde::de::DeserializeOwned + std::fmt::Debug + std::fmt::Display + std::hash::Hash + std::str::FromStr<Err = syntax::SyntaxError> { it }
};
const _: () = {
    fn variant_classic() -> pmix_map::Dialect { pmix_map::Dialect::Classic }
    fn variant_mpich() -> pmix_map::Dialect { pmix_map::Dialect::Mpich }
    fn variant_flux() -> pmix_map::Dialect { pmix_map::Dialect::Flux }
    fn traits(it: pmix_map::Dialect) -> impl Clone + Copy + Eq + PartialEq + Send + Sync + std::fmt::Debug + std::hash::Hash { it }
};
const _: () = {
    fn variant_empty() -> pmix_map::LayoutError { pmix_map::LayoutError::Empty }
    fn variant_too_many_tasks() -> pmix_map::LayoutError { pmix_map::LayoutError::TooManyTasks }
    fn variant_too_many_nodes() -> pmix_map::LayoutError { pmix_map::LayoutError::TooManyNodes }
    fn variant_too_many_blocks() -> pmix_map::LayoutError { pmix_map::LayoutError::TooManyBlocks }
    fn variant_empty_plane() -> pmix_map::LayoutError { pmix_map::LayoutError::EmptyPlane }
    fn variant_unordered(node: u32, rank: u32) -> pmix_map::LayoutError { pmix_map::LayoutError::Unordered { node, rank } }
    fn variant_repeated(node: u32, rank: u32) -> pmix_map::LayoutError { pmix_map::LayoutError::Repeated { node, rank } }
    fn variant_gap(node: u32, rank: u32, tasks: u32) -> pmix_map::LayoutError { pmix_map::LayoutError::Gap { node, rank, tasks } }
    fn traits(it: pmix_map::LayoutError) -> impl Clone + Eq + PartialEq + Send + Sync + std::error::Error + std::fmt::Debug + std::fmt::Display { it }
};
const _: () = {
    const _: usize = pmix_map::MAX_BLOCKS;
};
const _: () = {
    const _: usize = pmix_map::MAX_NESTING;
};
const _: () = {
    const _: u32 = pmix_map::MAX_NODES;
};
const _: () = {
    const _: u32 = pmix_map::MAX_TASKS;
};
const _: () = {
    const _: usize = pmix_map::MAX_TEXT;
};
const _: () = {
    fn block(counts: &[u32]) { let _: Result<pmix_map::ProcessMap, pmix_map::LayoutError> = pmix_map::ProcessMap::block(counts); }
    fn cyclic(counts: &[u32]) { let _: Result<pmix_map::ProcessMap, pmix_map::LayoutError> = pmix_map::ProcessMap::cyclic(counts); }
    fn plane(counts: &[u32], size: u32) { let _: Result<pmix_map::ProcessMap, pmix_map::LayoutError> = pmix_map::ProcessMap::plane(counts, size); }
    fn from_rank_lists(lists: &[impl AsRef<[u32]>]) { let _: Result<pmix_map::ProcessMap, pmix_map::LayoutError> = pmix_map::ProcessMap::from_rank_lists(lists); }
    fn to_rank_lists(it: &pmix_map::ProcessMap) { let _: Vec<Vec<u32>> = pmix_map::ProcessMap::to_rank_lists(it); }
    fn parse(text: &str, tasks: Option<u32>) { let _: Result<Option<pmix_map::ProcessMap>, syntax::SyntaxError> = pmix_map::ProcessMap::parse(text, tasks); }
    fn parse_within(text: &str, tasks: Option<u32>, nodes: u32) { let _: Result<Option<pmix_map::ProcessMap>, syntax::SyntaxError> = pmix_map::ProcessMap::parse_within(text, tasks, nodes); }
    fn parse_exact(text: &str, tasks: u32) { let _: Result<Option<pmix_map::ProcessMap>, syntax::SyntaxError> = pmix_map::ProcessMap::parse_exact(text, tasks); }
    fn display(it: &pmix_map::ProcessMap, dialect: pmix_map::Dialect) { fn is(_: impl std::fmt::Display) {} is(pmix_map::ProcessMap::display(it, dialect)); }
    fn from_nodes(nodes: &[u32]) { let _: Result<pmix_map::ProcessMap, pmix_map::LayoutError> = pmix_map::ProcessMap::from_nodes(nodes); }
    fn tasks(it: &pmix_map::ProcessMap) { let _: u32 = pmix_map::ProcessMap::tasks(it); }
    fn nodes(it: &pmix_map::ProcessMap) { let _: u32 = pmix_map::ProcessMap::nodes(it); }
    fn node_of(it: &pmix_map::ProcessMap, rank: u32) { let _: Option<u32> = pmix_map::ProcessMap::node_of(it, rank); }
    fn local_rank(it: &pmix_map::ProcessMap, rank: u32) { let _: Option<u32> = pmix_map::ProcessMap::local_rank(it, rank); }
    fn ranks_on(it: &pmix_map::ProcessMap, node: u32) { fn is(_: impl Iterator<Item = u32>) {} is(pmix_map::ProcessMap::ranks_on(it, node)); }
    fn iter(it: &pmix_map::ProcessMap) { fn is(_: impl Iterator<Item = u32>) {} is(pmix_map::ProcessMap::iter(it)); }
    fn to_nodes(it: &pmix_map::ProcessMap) { let _: Vec<u32> = pmix_map::ProcessMap::to_nodes(it); }
    fn task_counts(it: &pmix_map::ProcessMap) { let _: Vec<u32> = pmix_map::ProcessMap::task_counts(it); }
    fn first_difference(it: &pmix_map::ProcessMap, other: &pmix_map::ProcessMap) { let _: Option<u32> = pmix_map::ProcessMap::first_difference(it, other); }
    fn traits(it: pmix_map::ProcessMap) -> impl Clone + Eq + PartialEq + Send + Sync + std::fmt::Debug + std::fmt::Display + std::hash::Hash { it }
};
const _: () = {
    fn parse_task_counts(text: &str) { let _: Result<Vec<u32>, syntax::SyntaxError> = pmix_map::parse_task_counts(text); }
};
const _: () = {
    fn message(it: &syntax::SyntaxError) { let _: &str = syntax::SyntaxError::message(it); }
    fn line(it: &syntax::SyntaxError) { let _: usize = syntax::SyntaxError::line(it); }
    fn column(it: &syntax::SyntaxError) { let _: usize = syntax::SyntaxError::column(it); }
    fn traits(it: syntax::SyntaxError) -> impl Clone + Eq + PartialEq + Send + Sync + std::error::Error + std::fmt::Debug + std::fmt::Display { it }
};
const _: () = {
    const _: &[&str] = topology::BUILTIN_NAMES;
};
const _: () = {
    fn syntax(it: &topology::Error) { let _: Option<&syntax::SyntaxError> = topology::Error::syntax(it); }
    fn traits(it: topology::Error) -> impl Clone + From<syntax::SyntaxError> + Send + Sync + std::error::Error + std::fmt::Debug + std::fmt::Display { it }
};
const _: () = {
    fn field_index(it: topology::Gpu) -> topology::GpuIndex { it.index }
    fn field_vendor(it: topology::Gpu) -> topology::Vendor { it.vendor }
    fn field_pci(it: topology::Gpu) -> Option<topology::PciAddress> { it.pci }
    fn field_numa(it: topology::Gpu) -> Option<u32> { it.numa }
    fn field_cpus(it: topology::Gpu) -> idset::IdSet { it.cpus }
    fn field_device(it: topology::Gpu) -> Option<std::path::PathBuf> { it.device }
    fn field_uuid(it: topology::Gpu) -> Option<String> { it.uuid }
    fn field_model(it: topology::Gpu) -> Option<String> { it.model }
    fn field_arch(it: topology::Gpu) -> Option<String> { it.arch }
    fn field_nic(it: topology::Gpu) -> Option<String> { it.nic }
    fn field_host_gbps(it: topology::Gpu) -> Option<f64> { it.host_gbps }
    fn field_hidden(it: topology::Gpu) -> bool { it.hidden }
    fn traits(it: topology::Gpu) -> impl Clone + PartialEq + Send + Sync + std::fmt::Debug { it }
};
const _: () = {
    fn field_0(it: topology::GpuIndex) -> usize { it.0 }
    fn literal(it: topology::GpuIndex) -> topology::GpuIndex { topology::GpuIndex { 0: it.0 } }
    fn traits(it: topology::GpuIndex) -> impl Clone + Copy + Eq + Ord + PartialEq + PartialOrd + Send + Sync + serde::Serialize + serde::de::DeserializeOwned + std::fmt::Debug + std::fmt::Display + std::hash::Hash { it }
};
const _: () = {
    fn field_kind(it: topology::Link) -> topology::LinkKind { it.kind }
    fn field_direct(it: topology::Link) -> bool { it.direct }
    fn field_gbps(it: topology::Link) -> f64 { it.gbps }
    fn field_width(it: topology::Link) -> Option<u32> { it.width }
    fn traits(it: topology::Link) -> impl Clone + Copy + PartialEq + Send + Sync + std::fmt::Debug { it }
};
const _: () = {
    fn variant_package() -> topology::LinkKind { topology::LinkKind::Package }
    fn variant_xgmi() -> topology::LinkKind { topology::LinkKind::Xgmi }
    fn variant_nvlink() -> topology::LinkKind { topology::LinkKind::Nvlink }
    fn variant_nvswitch() -> topology::LinkKind { topology::LinkKind::Nvswitch }
    fn variant_pcie() -> topology::LinkKind { topology::LinkKind::Pcie }
    fn variant_unknown() -> topology::LinkKind { topology::LinkKind::Unknown }
    fn traits(it: topology::LinkKind) -> impl Clone + Copy + Eq + Ord + PartialEq + PartialOrd + Send + Sync + serde::Serialize + serde::de::DeserializeOwned + std::fmt::Debug + std::hash::Hash { it }
};
const _: () = {
    fn field_id(it: topology::NumaNode) -> u32 { it.id }
    fn field_cpus(it: topology::NumaNode) -> idset::IdSet { it.cpus }
    fn field_socket(it: topology::NumaNode) -> Option<u32> { it.socket }
    fn traits(it: topology::NumaNode) -> impl Clone + Eq + PartialEq + Send + Sync + std::fmt::Debug { it }
};
const _: () = {
    fn traits(it: topology::PciAddress) -> impl Clone + Copy + Eq + Ord + PartialEq + PartialOrd + Send + Sync + serde::Serialize + serde::de::DeserializeOwned + std::fmt::Debug + std::fmt::Display + std::hash::Hash + std::str::FromStr<Err = syntax::SyntaxError> { it }
};
const _: () = {
    fn builtin(name: &str) { let _: Option<topology::Topology> = topology::Topology::builtin(name); }
    fn gpus(it: &topology::Topology) { let _: &[topology::Gpu] = topology::Topology::gpus(it); }
    fn gpu(it: &topology::Topology, index: topology::GpuIndex) { let _: &topology::Gpu = topology::Topology::gpu(it, index); }
    fn numa(it: &topology::Topology) { let _: &[topology::NumaNode] = topology::Topology::numa(it); }
    fn cores(it: &topology::Topology) { let _: &[idset::IdSet] = topology::Topology::cores(it); }
    fn link(it: &topology::Topology, a: topology::GpuIndex, b: topology::GpuIndex) { let _: &topology::Link = topology::Topology::link(it, a, b); }
    fn same_package(it: &topology::Topology, a: topology::GpuIndex, b: topology::GpuIndex) { let _: bool = topology::Topology::same_package(it, a, b); }
    fn notes(it: &topology::Topology) { let _: &[String] = topology::Topology::notes(it); }
    fn weaken(it: &mut topology::Topology, a: topology::GpuIndex, b: topology::GpuIndex, share: f64) { let _: () = topology::Topology::weaken(it, a, b, share); }
    fn from_bytes(bytes: &[u8]) { let _: Result<topology::Topology, topology::Error> = topology::Topology::from_bytes(bytes); }
    fn traits(it: topology::Topology) -> impl Clone + PartialEq + Send + Sync + serde::Serialize + serde::de::DeserializeOwned + std::fmt::Debug { it }
};
const _: () = {
    fn variant_amd() -> topology::Vendor { topology::Vendor::Amd }
    fn variant_nvidia() -> topology::Vendor { topology::Vendor::Nvidia }
    fn traits(it: topology::Vendor) -> impl Clone + Copy + Eq + PartialEq + Send + Sync + serde::Serialize + serde::de::DeserializeOwned + std::fmt::Debug + std::hash::Hash { it }
};
const _: () = {
    fn load(sources: &[impl AsRef<std::path::Path>]) { let _: Result<topology::Topology, topology::Error> = topology::load(sources); }
};
const _: () = {
    fn from_syntax_error(it: syntax::SyntaxError) -> topology::Error { it.into() }
};

// What release 3e956ff added.
const _: () = {
    fn variant_auto() -> gpu_bind::Cores { gpu_bind::Cores::Auto }
    fn variant_each(value0: usize) -> gpu_bind::Cores { gpu_bind::Cores::Each(value0) }
    fn traits(it: gpu_bind::Cores) -> impl Clone + Copy + Eq + PartialEq + Send + Sync + std::fmt::Debug + std::fmt::Display { it }
};
const _: () = {
    fn variant_keep() -> gpu_bind::Memory { gpu_bind::Memory::Keep }
    fn variant_preferred() -> gpu_bind::Memory { gpu_bind::Memory::Preferred }
    fn variant_bind() -> gpu_bind::Memory { gpu_bind::Memory::Bind }
    fn traits(it: gpu_bind::Memory) -> impl Clone + Copy + Default + Eq + PartialEq + Send + Sync + serde::Serialize + std::fmt::Debug + std::fmt::Display { it }
};
const _: () = {
    fn variant_keep() -> gpu_bind::Nic { gpu_bind::Nic::Keep }
    fn variant_near() -> gpu_bind::Nic { gpu_bind::Nic::Near }
    fn traits(it: gpu_bind::Nic) -> impl Clone + Copy + Default + Eq + PartialEq + Send + Sync + std::fmt::Debug { it }
};
const _: () = {
    fn field_optimal_cores(it: gpu_bind::Plan) -> bool { it.optimal_cores }
    fn field_notes(it: gpu_bind::Plan) -> Vec<String> { it.notes }
    fn field_advice(it: gpu_bind::Plan) -> Option<String> { it.advice }
};
const _: () = {
    fn variant_grid(it: gpu_bind::PlanError) -> bool { matches!(it, gpu_bind::PlanError::Grid(_)) }
};
const _: () = {
    fn variant_mpi() -> gpu_bind::Preset { gpu_bind::Preset::Mpi }
    fn variant_torch() -> gpu_bind::Preset { gpu_bind::Preset::Torch }
    fn variant_jax() -> gpu_bind::Preset { gpu_bind::Preset::Jax }
    fn traits(it: gpu_bind::Preset) -> impl Clone + Copy + Eq + PartialEq + Send + Sync + std::fmt::Debug { it }
};
const _: () = {
    fn field_preset(it: gpu_bind::Request) -> Option<gpu_bind::Preset> { it.preset }
    fn field_cores(it: gpu_bind::Request) -> Option<gpu_bind::Cores> { it.cores }
    fn field_mem(it: gpu_bind::Request) -> Option<gpu_bind::Memory> { it.mem }
    fn field_nic(it: gpu_bind::Request) -> Option<gpu_bind::Nic> { it.nic }
    fn field_grid(it: gpu_bind::Request) -> Option<impl Sized> { it.grid }
    fn field_traffic(it: gpu_bind::Request) -> Option<impl Sized> { it.traffic }
    fn moves_cpus(it: &gpu_bind::Request) { let _: bool = gpu_bind::Request::moves_cpus(it); }
};
const _: () = {
    fn cpus(it: gpu_bind::Step, cpus: idset::IdSet) { let _: gpu_bind::Step = gpu_bind::Step::cpus(it, cpus); }
    fn environment(it: gpu_bind::Step, var: impl Fn(&str) -> Option<String>) { let _: gpu_bind::Step = gpu_bind::Step::environment(it, var); }
    fn rendezvous(it: gpu_bind::Step, address: Option<String>, port: Option<u16>) { let _: gpu_bind::Step = gpu_bind::Step::rendezvous(it, address, port); }
};
const _: () = {
    fn field_numa(it: gpu_bind::TaskPlan) -> Vec<u32> { it.numa }
    fn field_memory(it: gpu_bind::TaskPlan) -> gpu_bind::Memory { it.memory }
    fn field_memory_nodes(it: gpu_bind::TaskPlan) -> Vec<u32> { it.memory_nodes }
    fn field_ports(it: gpu_bind::TaskPlan) -> Vec<String> { it.ports }
};
