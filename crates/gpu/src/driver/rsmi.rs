//! The order in which ROCm SMI lists AMD's GPUs, which is Slurm's under `AutoDetect=rsmi`.

use std::path::PathBuf;

use libloading::Library;
use topobind_node::topology::Vendor;

/// Why ROCm SMI gave no list.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("librocm_smi64.so is neither where ldconfig finds it nor in /opt/rocm/lib")]
    NoLibrary,
    #[error("librocm_smi64.so lacks a function: {0}")]
    Symbol(#[from] libloading::Error),
    #[error("{call} failed with status {status}")]
    Call { call: &'static str, status: u32 },
}

fn check(call: &'static str, status: u32) -> Result<(), Error> {
    if status == 0 { Ok(()) } else { Err(Error::Call { call, status }) }
}

/// Each GPU's render node. This talks to the driver and may hang, so it belongs in a child.
pub fn device_files() -> Result<Vec<PathBuf>, Error> {
    let amd = Vendor::Amd.info();
    // SAFETY: loading runs the library's constructors, which is what it is made for.
    let library =
        amd.management.libraries.iter().find_map(|name| unsafe { Library::new(*name) }.ok());
    // Its destructors run when the process ends.
    let library = Box::leak(Box::new(library.ok_or(Error::NoLibrary)?));
    // SAFETY: the signatures are those of rocm_smi.h, and each pointer is to a live local.
    unsafe {
        let init = library.get::<unsafe extern "C" fn(u64) -> u32>("rsmi_init")?;
        let devices =
            library.get::<unsafe extern "C" fn(*mut u32) -> u32>("rsmi_num_monitor_devices")?;
        let render_minor = library
            .get::<unsafe extern "C" fn(u32, *mut u32) -> u32>("rsmi_dev_drm_render_minor_get")?;

        check("rsmi_init", init(0))?;
        let mut count = 0;
        check("rsmi_num_monitor_devices", devices(&mut count))?;
        let mut files = Vec::new();
        for index in 0..count {
            let mut minor = 0;
            check("rsmi_dev_drm_render_minor_get", render_minor(index, &mut minor))?;
            files.push(amd.driver.device_file(minor));
        }
        Ok(files)
    }
}
