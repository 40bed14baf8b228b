//! `topobind check` and `topobind compare`, without a cluster.
#![cfg(feature = "cli")]

use topobind_testkit::{common, cuda, nvml, rocm, sysfs};

mod baselines;
mod compare;
mod counters;
mod coverage;
mod ending;
mod errors;
mod false_alarms;
mod holder;
mod machines;
mod network;
mod operator;
mod outputs;
mod runtimes;
mod scope;
mod slurm_conf;
mod speed;
mod state;
mod support;
mod unusable;
mod verdicts;
