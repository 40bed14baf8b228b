//! The published rates of the links between GPUs, for sources that give none.

use super::{Gpu, LinkKind};

/// The rate of one XGMI link or NVLink of this GPU, in GB/s one way. `docs/topology.md` gives the
/// source of each.
pub(super) fn link_gbps(kind: LinkKind, gpu: &Gpu) -> f64 {
    match (kind, gpu.arch.as_deref().unwrap_or_default()) {
        (LinkKind::Xgmi, "gfx940" | "gfx941" | "gfx942") => 64.0,
        (LinkKind::Xgmi, "gfx950") => 76.8,
        (LinkKind::Xgmi, _) => 50.0,
        (_, "sm_60") => 20.0,
        (_, "sm_86") => 14.0,
        (_, "sm_100" | "sm_103" | "sm_107") => 50.0,
        _ => 25.0,
    }
}
