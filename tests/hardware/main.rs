//! `topobind doctor --hardware`, on AMD's real runtime and on the stand-ins for CUDA and NVML.
#![cfg(feature = "cli")]

mod amd;
mod command;
mod nodes;
mod nvidia;
mod readings;
