//! From a request to a plan: the GPUs, cores, memory and network adapter of each task of a node,
//! and the environment that says so.
//!
//! [`plan`] divides a step's GPUs among all its tasks on the node at once. Each criterion only
//! breaks the ties of those above it:
//!
//! 1. The least mean pair cost in the worst task. Every plan within 15% of that least value ties.
//! 2. The least total pair cost within tasks.
//! 3. The least total distance from each GPU to its task's CPUs.
//! 4. The least total cost between consecutive ranks.
//! 5. Partitions from the GPUs that have the fewest free, then the lowest indices.
//!
//! Under a grid, two criteria come between 2 and 3, and take the place of 4: the least time on the
//! slowest pair that the grid's traffic uses, and then the least total time.
//!
//! Under `cores=` or `cpus=near` it then deals out the step's CPUs: the fewest NUMA nodes in the
//! widest task, then the fewest tasks that span nodes, then the least distance.
//!
//! The work is limited by counted steps, so the same input always gives the same plan.
//!
//! ```
//! use topobind::gpu_bind::{self, Rank, Step};
//! use topobind::topology;
//!
//! let node = topology::load(&["mi250x"])?;
//! let step = Step::whole_node(&node)
//!     .task(Rank(0), "0-15".parse()?)
//!     .task(Rank(1), "48-63".parse()?);
//! let plan = gpu_bind::plan(&node, &"topo:gpus=2".parse()?, &step)?;
//! assert_eq!(plan.tasks[0].env["ROCR_VISIBLE_DEVICES"].as_deref(), Some("4,5"));
//! assert_eq!(plan.tasks[1].env["ROCR_VISIBLE_DEVICES"].as_deref(), Some("0,1"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod adapters;
mod advice;
mod cores;
mod environment;
mod frameworks;
mod inherited;
mod keys;
mod locality;
mod plan;
mod precedence;
mod problem;
mod request;
mod solver;
mod split;
mod step;
mod task;
mod tensor_groups;
mod transport;
mod work;
mod workers;

#[doc(inline)]
pub use crate::pmix_map::grid::{GridError, Shape};
pub use adapters::list_allows;
pub use advice::{core_count, is_remote, is_split, numa_nodes};
#[cfg(feature = "spank")]
pub(crate) use frameworks::variables_alone;
pub use frameworks::{LOOPBACK, last_port, port_of_step};
pub use inherited::TORCH_VARIABLES;
pub(crate) use inherited::{left_by_outer_step, may_add};
pub use keys::{Cores, Cpus, Env, Memory, Nic, Omp, Preset, View, Weights};
pub use plan::{Plan, PlanError, index_order, plan};
#[doc(hidden)]
pub use precedence::LauncherOptions;
pub use request::{Request, RequestError};
pub use step::{Rank, Step};
pub use task::{SlowestLink, TaskPlan};
