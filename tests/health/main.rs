//! `topobind check` and `topobind compare`, without a cluster.
#![cfg(feature = "cli")]

use topobind_testkit::{cluster, common, cuda, nvml, rocm, sysfs};

mod baselines;
mod compare;
mod counters;
mod coverage;
mod ending;
mod errors;
mod false_alarms;
mod fleet_baseline;
mod holder;
mod loopback;
mod machines;
mod model;
mod narrow_looks;
mod network;
mod no_set_up;
mod operator;
mod outputs;
mod rates;
mod runtimes;
mod scope;
mod slurm_conf;
mod speed;
mod standing;
mod state;
mod support;
mod unusable;
mod verdicts;
