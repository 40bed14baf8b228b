//! Symmetry breaking: GPUs that are interchangeable (twin vertices), and sets of them that are.

use crate::gpu_bind::problem::{Matrix, Problem};
use crate::gpu_bind::split::{Kinds, classify};

/// GPUs that differ in nothing, such as the partitions of a package. A search needs only their
/// count.
pub(super) struct Class {
    /// Rising.
    pub members: Vec<usize>,
    pub required: bool,
    /// Classes of one orbit differ only in their counts, as the packages of a full mesh do.
    pub orbit: usize,
    /// The last class of its orbit before it, if all of that one's members are lower.
    pub follows: Option<usize>,
}

/// The classes of a problem: those that are required, then the others, each by their first member.
pub(super) struct Classes {
    pub list: Vec<Class>,
    /// The cost between members of two classes, or between two members of one.
    pub cost: Matrix,
    /// The class of each GPU.
    pub of: Vec<usize>,
}

impl Classes {
    /// GPUs of different colours are never alike. Required ones have colours of their own.
    pub(super) fn new(problem: &Problem, colour: impl Fn(usize) -> usize) -> Self {
        let mut members = twins(&problem.cost, |a, b| colour(a) == colour(b)).members();
        members.sort_by_key(|members| !problem.required[members[0]]);
        let last = |class: usize| members[class][members[class].len() - 1];
        let cost = Matrix::new(members.len(), |a, b| problem.cost.at(members[a][0], last(b)));
        let orbits = twins(&cost, |a, b| {
            colour(members[a][0]) == colour(members[b][0]) && cost.at(a, a) == cost.at(b, b)
        });

        let mut of = vec![0; problem.gpus()];
        let mut list: Vec<Class> = Vec::with_capacity(members.len());
        for (members, orbit) in members.into_iter().zip(orbits.of) {
            members.iter().for_each(|gpu| of[*gpu] = list.len());
            let before = list.iter().rposition(|class| class.orbit == orbit);
            let follows = before.filter(|class| list[*class].members.last() < members.first());
            list.push(Class { required: problem.required[members[0]], members, orbit, follows });
        }
        Self { list, cost, of }
    }

    /// How many members each class has.
    pub(super) fn sizes(&self) -> Vec<usize> {
        self.list.iter().map(|class| class.members.len()).collect()
    }

    /// Whether the classes, one after another, list the GPUs in rising order.
    pub(super) fn are_in_order(&self) -> bool {
        self.of.is_sorted()
    }
}

/// Kinds out the things that are alike and have the same cost to every other.
pub(super) fn twins(cost: &Matrix, alike: impl Fn(usize, usize) -> bool) -> Kinds {
    classify(cost.len(), |a, b| {
        let mut both = cost.row(a).iter().zip(cost.row(b)).enumerate();
        alike(a, b) && both.all(|(other, (x, y))| x == y || other == a || other == b)
    })
}
