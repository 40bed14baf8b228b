//! The faults that the simulator can be given.

use std::fmt;
use std::str::FromStr;

use nom::Parser;
use nom::branch::alt;
use nom::bytes::complete::tag_no_case;
use nom::character::complete::{char, u16 as index};
use nom::combinator::all_consuming;
use nom::number::complete::double;
use nom::sequence::{preceded, separated_pair};
use topobind_node::syntax::{SyntaxError, quoted};
use topobind_node::topology::GpuIndex;

const FORMS: &str = "slow:A-B:FACTOR, slow:A:FACTOR, corrupt:A-B, hang:A, missing:A, busy:A, \
                     slow:iN:FACTOR, corrupt:iN, noise:FRACTION, jitter:FRACTION, pause:FRACTION";
/// Factors outside this range would make times that overflow or vanish.
const FACTORS: std::ops::RangeInclusive<f64> = 1e-6..=1e3;

/// A fault. One on a link holds in both directions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The link keeps this share of its rate.
    SlowLink(GpuIndex, GpuIndex, f64),
    /// So do all links of the GPU, that to the host too.
    SlowGpu(GpuIndex, f64),
    /// One bit flips in each copy over the link.
    Corrupt(GpuIndex, GpuIndex),
    /// The same two for all that an adapter reads and writes.
    SlowAdapter(u32, f64),
    CorruptAdapter(u32),
    /// No work on the GPU or its memory ever ends.
    Hang(GpuIndex),
    Missing(GpuIndex),
    Busy(GpuIndex),
    /// Every copy's rate is off by up to this share, either way.
    Noise(f64),
    /// This share of the copies takes 2 to 10 times as long.
    Jitter(f64),
    /// After this share of its polls the process is paused for 1 to 60 simulated seconds.
    Pause(f64),
}

impl Fault {
    /// The GPUs that it names.
    pub fn gpus(self) -> Vec<GpuIndex> {
        match self {
            Self::SlowLink(a, b, _) | Self::Corrupt(a, b) => vec![a, b],
            Self::SlowGpu(a, _) | Self::Hang(a) | Self::Missing(a) | Self::Busy(a) => vec![a],
            Self::Noise(_) | Self::Jitter(_) | Self::Pause(_) => Vec::new(),
            Self::SlowAdapter(..) | Self::CorruptAdapter(_) => Vec::new(),
        }
    }

    fn flaw(self) -> Option<&'static str> {
        match self {
            Self::SlowLink(a, b, _) | Self::Corrupt(a, b) if a == b => {
                Some("a link joins two different GPUs")
            }
            Self::SlowLink(.., factor)
            | Self::SlowGpu(_, factor)
            | Self::SlowAdapter(_, factor)
                if !FACTORS.contains(&factor) =>
            {
                Some("the factor is the share of the rate that is left, from 0.000001 to 1000")
            }
            Self::Noise(share) | Self::Jitter(share) | Self::Pause(share)
                if !(0.0..1.0).contains(&share) =>
            {
                Some("it takes a fraction, at least 0 and below 1")
            }
            _ => None,
        }
    }
}

fn fault(input: &str) -> nom::IResult<&str, Fault> {
    let gpu = || index.map(|number| GpuIndex(number.into()));
    let link = || separated_pair(gpu(), char('-'), gpu());
    let factor = || preceded(char(':'), double);
    all_consuming(alt((
        preceded(tag_no_case("slow:"), (link(), factor()))
            .map(|((a, b), by)| Fault::SlowLink(a, b, by)),
        preceded(tag_no_case("slow:"), (gpu(), factor())).map(|(a, by)| Fault::SlowGpu(a, by)),
        preceded(tag_no_case("corrupt:"), link()).map(|(a, b)| Fault::Corrupt(a, b)),
        preceded(tag_no_case("slow:i"), (index, factor()))
            .map(|(at, by)| Fault::SlowAdapter(at.into(), by)),
        preceded(tag_no_case("corrupt:i"), index).map(|at| Fault::CorruptAdapter(at.into())),
        preceded(tag_no_case("hang:"), gpu()).map(Fault::Hang),
        preceded(tag_no_case("missing:"), gpu()).map(Fault::Missing),
        preceded(tag_no_case("busy:"), gpu()).map(Fault::Busy),
        preceded(tag_no_case("noise:"), double).map(Fault::Noise),
        preceded(tag_no_case("jitter:"), double).map(Fault::Jitter),
        preceded(tag_no_case("pause:"), double).map(Fault::Pause),
    )))
    .parse(input)
}

impl FromStr for Fault {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let refuse =
            |why: &str| SyntaxError::new(text, 0, format!("bad fault {}: {why}", quoted(text)));
        let parsed =
            Some(text.trim()).filter(|text| text.is_ascii()).and_then(|text| fault(text).ok());
        let (_, fault) = parsed.ok_or_else(|| refuse(&format!("expected one of {FORMS}")))?;
        fault.flaw().map_or(Ok(fault), |flaw| Err(refuse(flaw)))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SlowLink(a, b, factor) => write!(f, "slow:{a}-{b}:{factor}"),
            Self::SlowGpu(a, factor) => write!(f, "slow:{a}:{factor}"),
            Self::Corrupt(a, b) => write!(f, "corrupt:{a}-{b}"),
            Self::SlowAdapter(index, factor) => write!(f, "slow:i{index}:{factor}"),
            Self::CorruptAdapter(index) => write!(f, "corrupt:i{index}"),
            Self::Hang(a) => write!(f, "hang:{a}"),
            Self::Missing(a) => write!(f, "missing:{a}"),
            Self::Busy(a) => write!(f, "busy:{a}"),
            Self::Noise(share) => write!(f, "noise:{share}"),
            Self::Jitter(share) => write!(f, "jitter:{share}"),
            Self::Pause(share) => write!(f, "pause:{share}"),
        }
    }
}
