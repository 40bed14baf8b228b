//! Placement: the library's plans, and the subcommands `topo`, `plan`, `exec` and `show`.
#![cfg(feature = "cli")]

use topobind_testkit::common;

mod brute_force;
mod command;
mod cores;
mod environment;
mod exec;
mod grid;
mod machines;
mod near;
mod picture;
mod published;
mod reference;
mod request;
mod scale;
mod show;
mod training;
mod whole_machines;
mod whole_rank;
