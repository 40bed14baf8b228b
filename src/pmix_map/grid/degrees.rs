//! The grid of a training job, from its degrees of parallelism.

use super::{Axis, Grid, GridError, MAX_RANKS, Shape};

/// The degrees of tensor, context, expert and pipeline parallelism. Data parallelism is the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Degrees {
    pub tp: Option<u32>,
    pub cp: Option<u32>,
    pub ep: Option<u32>,
    pub pp: Option<u32>,
}

impl Degrees {
    /// Each that is given, with its key.
    pub fn given(self) -> impl Iterator<Item = (&'static str, u32)> {
        let all = [("tp", self.tp), ("cp", self.cp), ("ep", self.ep), ("pp", self.pp)];
        all.into_iter().filter_map(|(key, degree)| Some((key, degree?)))
    }

    /// The grid pp × dp × cp × tp of so many ranks, as Megatron and torchtitan number them.
    ///
    /// Without `traffic` each dimension outweighs all before it, and a node's ranks stay consecutive.
    /// Expert groups are rings within each run of tp × ep ranks, and outweigh data parallelism.
    pub fn grid(self, ranks: u64, traffic: Option<Shape>) -> Result<Grid, GridError> {
        let [tp, cp, ep, pp] = [self.tp, self.cp, self.ep, self.pp].map(|it| it.unwrap_or(1));
        if ranks > u64::from(MAX_RANKS) {
            return Err(GridError::TooManyRanks(ranks));
        }
        for (inner, other) in [(cp, "ep"), (ep, "cp")] {
            let multiple = (u64::from(tp) * u64::from(inner)).saturating_mul(pp.into());
            if ranks == 0 || !ranks.is_multiple_of(multiple) {
                let keys = self.given().filter(|(key, _)| *key != other);
                let keys = Vec::from_iter(keys.map(|(key, degree)| format!("{key}={degree}")));
                return Err(GridError::Degrees { keys: keys.join(":"), multiple, ranks });
            }
        }
        let dp = ranks as u32 / (tp * cp * pp);
        let sides = Shape::of(&[pp, dp, cp, tp]);
        // Of two runs of ranks that start together, the shorter lies within the longer.
        let rising = Shape::of(&[pp, dp, cp.max(ep), cp.min(ep), tp]).rising_traffic();
        let bytes = rising.numbers();
        let (of_cp, of_ep) = if cp < ep { (bytes[3], bytes[2]) } else { (bytes[2], bytes[3]) };
        let usual = Shape::of(&[bytes[0], bytes[1], of_cp, bytes[4]]);
        let mut grid = Grid::new(sides, traffic.or(Some(usual)))?;
        grid.is_consecutive = traffic.is_none() || ep > 1;
        if ep > 1 {
            let heaviest = |it: Shape| it.numbers()[..3].iter().copied().max();
            let bytes = traffic.and_then(heaviest).unwrap_or(of_ep).into();
            grid.axes.push(Axis { side: ep as usize, stride: tp as usize, bytes });
        }
        Ok(grid)
    }
}
