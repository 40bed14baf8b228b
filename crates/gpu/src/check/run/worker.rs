//! The child processes that touch the hardware, and the lines by which they report as they go.
//!
//! Each source of evidence has its own, and another drives the GPUs, so that one which crashes or
//! hangs takes no other's evidence with it.

mod steps;
mod supervisor;

use std::io::{self, BufRead, Write};

use serde::{Deserialize, Serialize};
pub use steps::Measured;
pub use supervisor::{Launcher, Worker};
use topobind_node::topology::{GpuIndex, Topology};

use super::loopback;
use super::recorder::Recorder;
use super::sensors::{SensorConfig, Sensors};
use super::tester::{Activity, Tester};
use crate::check::probe::{Probe, ProbeConfig, Stop};
use crate::check::subject::Route;

/// A GPU runtime may write to stdout too, so our lines are marked.
const ACTIVITY: &str = "topobind-activity ";
const REPLY: &str = "topobind-reply ";

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Discover,
    Watch(SensorConfig),
    Read,
    Pcie(Vec<GpuIndex>),

    Lock(Box<ProbeConfig>),
    Open(Vec<GpuIndex>),
    SelfTest,
    Run(Vec<Route>),
    Loopback(loopback::Plan),

    Step(steps::Step),
}

/// One write, on a line of its own whatever was written before.
fn say(mark: &str, value: &impl Serialize) -> io::Result<()> {
    let line = format!("\n{mark}{}\n", serde_json::to_string(value)?);
    let mut out = io::stdout().lock();
    out.write_all(line.as_bytes()).and_then(|()| out.flush())
}

fn announce(activity: Activity) {
    say(ACTIVITY, &activity).ok();
}

fn reply(answer: Result<impl Serialize, Stop>) -> io::Result<()> {
    match answer {
        Ok(value) => say(REPLY, &value),
        Err(Stop::Broken(cause)) => Err(io::Error::other(cause)),
        Err(stop) => Err(io::Error::other(format!("{stop:?}"))),
    }
}

/// Answers requests on stdin until it closes. `discover` reads the running node.
pub fn serve(discover: impl Fn() -> Result<Topology, String>) -> io::Result<()> {
    // Nothing else would end a worker that spins in a driver after its supervisor is killed.
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    let (mut sensors, mut tester, mut runner) = (None, None, None);
    let recorder = &mut Recorder::default();
    for line in io::stdin().lock().lines() {
        match (serde_json::from_str(&line?)?, &mut sensors, &mut tester) {
            (Request::Discover, ..) => {
                reply(discover().map_err(Stop::Broken))?;
            }
            (Request::Watch(config), sensors, _) => {
                say(REPLY, &sensors.insert(Sensors::new(config, recorder)).read(recorder))?;
            }
            (Request::Read, Some(sensors), _) => say(REPLY, &sensors.read(recorder))?,
            (Request::Pcie(gpus), Some(sensors), _) => {
                let links =
                    gpus.into_iter().filter_map(|gpu| Some((gpu, sensors.pcie(gpu, recorder)?)));
                say(REPLY, &links.collect::<Vec<_>>())?;
            }
            (Request::Lock(config), _, tester) => {
                reply(tester.insert(Tester::new(*config, announce)).lock())?;
            }
            (Request::Open(gpus), _, Some(tester)) => reply(tester.open(&gpus))?,
            (Request::SelfTest, _, Some(tester)) => reply(tester.self_test())?,
            (Request::Run(routes), _, Some(tester)) => reply(tester.run(&routes))?,
            (Request::Loopback(plan), _, Some(tester)) => reply(tester.loopback(&plan))?,
            (Request::Step(step), ..) => steps::answer(step, &mut runner)?,
            _ => return Err(io::Error::other("a request came out of turn")),
        }
    }
    Ok(())
}
