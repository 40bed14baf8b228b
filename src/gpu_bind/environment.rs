//! The variables that tell a task its GPUs.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use topobind_node::topology::{Gpu, Topology, Vendor};
use topobind_node::topology::{vendor, visibility};

use super::{Env, Request, Step, View};

pub(super) type Variables = BTreeMap<&'static str, Option<String>>;

/// Writes the environments of one step. GPUs are places among the step's.
pub(super) struct Environment<'a> {
    gpus: Vec<(&'a Gpu, &'a str)>,
    vendors: Vec<Vendor>,
    /// The variable that the request asks for.
    variable: Option<&'static str>,
    /// Under `view=all`, what every task sees.
    common: Option<Vec<usize>>,
}

impl<'a> Environment<'a> {
    /// `groups` holds the GPUs of each task, or under `view=all` of those that share none.
    pub(super) fn new(
        topology: &'a Topology,
        request: &Request,
        step: &'a Step,
        groups: &[Vec<usize>],
    ) -> Self {
        let gpus: Vec<_> =
            step.gpus.iter().map(|(gpu, name)| (topology.gpu(*gpu), name.as_str())).collect();
        let mut vendors: Vec<Vendor> = gpus.iter().map(|(gpu, _)| gpu.vendor).collect();
        vendors.dedup();
        let variable = match request.env.unwrap_or_default() {
            Env::Auto => None,
            Env::Rocr => Some(vendor::ROCR),
            Env::Hip => Some(vendor::HIP),
            Env::Cuda => Some(vendor::CUDA),
        };
        // A process uses only the first MIG instance in its list, so each must have its own.
        let has_mig = gpus.iter().any(|(gpu, _)| visibility::is_mig(gpu));
        let common = (request.view == Some(View::All) && !has_mig).then(|| {
            let mut order = groups.concat();
            let unused: Vec<usize> = (0..gpus.len()).filter(|gpu| !order.contains(gpu)).collect();
            order.extend(unused);
            order
        });
        Self { gpus, vendors, variable, common }
    }

    /// The environment of a task with these GPUs.
    pub(super) fn of(&self, own: &[usize]) -> Variables {
        let seen = self.common.as_deref().unwrap_or(own);
        let vendor = |gpu: &usize| self.gpus[*gpu].0.vendor;
        let seen_of = |wanted| seen.iter().filter(move |gpu| vendor(gpu) == wanted);
        let described = || own.iter().map(|gpu| self.gpus[*gpu].0);

        let ordinal = |gpu: &usize| seen_of(vendor(gpu)).take_while(|other| *other != gpu).count();
        let addresses: Option<Vec<_>> = described().map(|gpu| gpu.pci).collect();
        let mut nics: Vec<&str> = Vec::new();
        for nic in described().filter_map(|gpu| gpu.nic.as_deref()) {
            if !nics.contains(&nic) {
                nics.push(nic);
            }
        }
        let mut variables = Variables::from([
            ("TOPOBIND_DEVICES", list(own.iter().map(ordinal))),
            ("TOPOBIND_GPUS", list(described().map(|gpu| gpu.index))),
            ("TOPOBIND_NIC", list(nics)),
            ("TOPOBIND_PCI", addresses.and_then(list)),
        ]);
        let named: Vec<_> = seen.iter().map(|gpu| (vendor(gpu), self.gpus[*gpu].1)).collect();
        variables.extend(visibility::show(&named, &self.vendors, self.variable));
        variables
    }
}

/// Items separated by commas, if there are any.
pub(super) fn list(items: impl IntoIterator<Item = impl Display>) -> Option<String> {
    let mut items = items.into_iter();
    let mut text = items.next()?.to_string();
    // Writing to a string cannot fail.
    items.for_each(|item| _ = write!(text, ",{item}"));
    Some(text)
}
