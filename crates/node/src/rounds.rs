//! Packing items into groups under capacities: transfers into rounds, metrics into passes.
//!
//! An item is a set of (resource, token) pairs. A group holds at most a resource's capacity of
//! its tokens, and a token that two items of the group share counts once. So the items of a group
//! share a resource freely by naming the same token, and compete for it by naming different ones.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::Hash;

/// Items divided into groups.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packing {
    /// Each group's items, as indices into the input, in the order in which they went in.
    pub groups: Vec<Vec<usize>>,
    /// No packing has fewer groups: the busiest resource's tokens over its capacity.
    pub lower_bound: usize,
}

/// An item that does not fit even an empty group.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("item {item} needs {needed} of {resource:?}, which holds {capacity}")]
pub struct Oversized<R> {
    /// The item's index in the input.
    pub item: usize,
    pub resource: R,
    pub needed: u64,
    pub capacity: u64,
}

/// Packs items whose tokens each take one unit of their resource.
///
/// The items with the most tokens go first, ties in input order. One group is filled at a time,
/// with every remaining item that still fits. The time is at most the input's size times the groups.
pub fn pack<R, T>(
    items: &[impl AsRef<[(R, T)]>],
    capacity: impl Fn(&R) -> u64,
) -> Result<Packing, Oversized<R>>
where
    R: Clone + Eq + Hash,
    T: Eq + Hash,
{
    pack_weighted(items, capacity, |_, _| 1)
}

/// As [`pack`], where a token takes `weight` units: a buffer its bytes, say.
pub fn pack_weighted<R, T>(
    items: &[impl AsRef<[(R, T)]>],
    capacity: impl Fn(&R) -> u64,
    weight: impl Fn(&R, &T) -> u64,
) -> Result<Packing, Oversized<R>>
where
    R: Clone + Eq + Hash,
    T: Eq + Hash,
{
    let (problem, resources) = Problem::number(items, capacity, weight);
    for (item, tokens) in problem.items.iter().enumerate() {
        for demand in problem.by_resource(tokens) {
            let resource = problem.tokens[demand[0]].resource;
            let (needed, capacity) = (problem.weight(demand), problem.capacities[resource]);
            if needed > capacity {
                let resource = resources[resource].clone();
                return Err(Oversized { item, resource, needed, capacity });
            }
        }
    }
    Ok(Packing { groups: problem.first_fit(), lower_bound: problem.lower_bound() })
}

struct Token {
    resource: usize,
    weight: u64,
}

/// The input with resources and tokens numbered, so that the packing loop hashes nothing.
#[derive(Default)]
struct Problem {
    capacities: Vec<u64>,
    tokens: Vec<Token>,
    /// Each item's distinct tokens, those of one resource side by side.
    items: Vec<Vec<usize>>,
}

impl Problem {
    fn number<'a, R: Eq + Hash, T: Eq + Hash + 'a>(
        items: &'a [impl AsRef<[(R, T)]>],
        capacity: impl Fn(&R) -> u64,
        weight: impl Fn(&R, &T) -> u64,
    ) -> (Self, Vec<&'a R>) {
        let mut problem = Self::default();
        let mut resources = Vec::new();
        let (mut resource_numbers, mut token_numbers) = (HashMap::new(), HashMap::new());
        for item in items {
            let mut numbers = Vec::new();
            for pair @ (resource, token) in item.as_ref() {
                numbers.push(*token_numbers.entry(pair).or_insert_with(|| {
                    let number = *resource_numbers.entry(resource).or_insert_with(|| {
                        problem.capacities.push(capacity(resource));
                        resources.push(resource);
                        resources.len() - 1
                    });
                    let weight = weight(resource, token);
                    problem.tokens.push(Token { resource: number, weight });
                    problem.tokens.len() - 1
                }));
            }
            numbers.sort_unstable_by_key(|&token| (problem.tokens[token].resource, token));
            numbers.dedup();
            problem.items.push(numbers);
        }
        (problem, resources)
    }

    fn by_resource<'a>(&'a self, tokens: &'a [usize]) -> impl Iterator<Item = &'a [usize]> {
        tokens.chunk_by(|&a, &b| self.tokens[a].resource == self.tokens[b].resource)
    }

    fn weight<'a>(&self, tokens: impl IntoIterator<Item = &'a usize>) -> u64 {
        tokens.into_iter().fold(0, |sum, &token| sum.saturating_add(self.tokens[token].weight))
    }

    fn first_fit(&self) -> Vec<Vec<usize>> {
        let mut waiting: Vec<usize> = (0..self.items.len()).collect();
        waiting.sort_by_key(|&item| Reverse(self.items[item].len()));
        let mut groups = Vec::new();
        let mut free = self.capacities.clone();
        let mut held = vec![false; self.tokens.len()];
        while !waiting.is_empty() {
            let mut group = Vec::new();
            waiting.retain(|&item| {
                let fits = self.by_resource(&self.items[item]).all(|demand| {
                    let new = demand.iter().filter(|&&token| !held[token]);
                    self.weight(new) <= free[self.tokens[demand[0]].resource]
                });
                if fits {
                    group.push(item);
                    for &token in &self.items[item] {
                        if !std::mem::replace(&mut held[token], true) {
                            let Token { resource, weight } = self.tokens[token];
                            free[resource] = free[resource].saturating_sub(weight);
                        }
                    }
                }
                !fits
            });
            for &token in group.iter().flat_map(|&item| &self.items[item]) {
                let resource = self.tokens[token].resource;
                (held[token], free[resource]) = (false, self.capacities[resource]);
            }
            groups.push(group);
        }
        groups
    }

    fn lower_bound(&self) -> usize {
        let mut demands = vec![0u128; self.capacities.len()];
        for token in &self.tokens {
            demands[token.resource] += u128::from(token.weight);
        }
        let groups = |(demand, &capacity): (&u128, &u64)| demand.div_ceil(capacity.max(1).into());
        let busiest = demands.iter().zip(&self.capacities).map(groups).max().unwrap_or(0);
        (busiest as usize).max(usize::from(!self.items.is_empty()))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_largest_item_goes_first_and_ties_keep_their_order() {
        let items = [vec![('a', 1)], vec![('a', 2)], vec![('a', 3), ('b', 1)], vec![('a', 4)]];
        let packing = pack(&items, |_| 2).unwrap();
        assert_eq!(packing, Packing { groups: vec![vec![2, 0], vec![1, 3]], lower_bound: 2 });
    }

    #[test]
    fn a_shared_or_repeated_token_counts_once() {
        let items = [vec![('a', 1), ('a', 1), ('a', 1)], vec![('a', 2), ('a', 1)], vec![]];
        assert_eq!(pack(&items, |_| 2).unwrap().groups, [[1, 0, 2]]);
    }

    #[test]
    fn no_items_make_no_groups() {
        let packing = pack(&[[(0, 0)]; 0], |_| 1).unwrap();
        assert_eq!(packing, Packing { groups: vec![], lower_bound: 0 });
    }

    #[test]
    fn an_item_that_fits_no_group_is_named_with_its_resource() {
        let items = [vec![("TA", 1)], vec![("SQ", 1), ("TA", 1), ("TA", 2), ("TA", 3)]];
        let error = pack(&items, |_| 2).unwrap_err();
        assert_eq!(error.to_string(), "item 1 needs 3 of \"TA\", which holds 2");
    }

    #[test]
    fn weighted_tokens_fill_a_resource_by_their_size() {
        let items = [[("memory", 70)], [("memory", 40)], [("memory", 30)], [("memory", 70)]];
        let packing = pack_weighted(&items, |_| 100, |_, bytes| *bytes).unwrap();
        assert_eq!(packing, Packing { groups: vec![vec![0, 2, 3], vec![1]], lower_bound: 2 });
    }

    proptest! {
        #[test]
        fn groups_are_full_within_capacity_and_hold_each_item_once(
            items in prop::collection::vec(prop::collection::vec((0..4u64, 0..9u8), 0..4), 0..40),
        ) {
            let capacity = |resource: &u64| 3 + resource / 2;
            let fits = |group: &[usize]| {
                let pairs: BTreeSet<_> = group.iter().flat_map(|&item| &items[item]).collect();
                (0..4).all(|r| pairs.iter().filter(|pair| pair.0 == r).count() as u64 <= capacity(&r))
            };
            let Packing { groups, lower_bound } = pack(&items, capacity).unwrap();
            let mut all = groups.concat();
            all.sort_unstable();
            prop_assert_eq!(all, Vec::from_iter(0..items.len()));
            prop_assert!(lower_bound <= groups.len());
            for (number, group) in groups.iter().enumerate() {
                prop_assert!(fits(group));
                for later in groups[number + 1..].concat() {
                    prop_assert!(!fits(&[&group[..], &[later]].concat()));
                }
            }
        }
    }
}
