//! Values by address range, where a new range covers the older ones as `mmap` does.

use std::ops::Range;

/// Keeps an insertion from moving more than this many entries.
const MAX_BLOCK_LEN: usize = if cfg!(test) { 4 } else { 256 };

/// Sorted ranges that do not overlap, each with a value. Neighbours are never merged.
///
/// The entries lie in sorted blocks. A lookup is a binary search, which is cheaper than the descent
/// of a `BTreeMap`, and a file with a million mappings still loads quickly.
#[derive(Clone, Debug)]
pub struct AddressMap<A, V> {
    /// No block is empty.
    blocks: Vec<Vec<(Range<A>, V)>>,
}

impl<A, V> Default for AddressMap<A, V> {
    fn default() -> Self {
        Self { blocks: Vec::new() }
    }
}

impl<A: Copy + Ord, V> AddressMap<A, V> {
    /// Puts `range` over whatever lies there. What sticks out on either side keeps its value.
    pub fn insert(&mut self, range: Range<A>, value: V)
    where
        V: Clone,
    {
        let Range { start, end } = range;
        if start >= end {
            return;
        }
        if self.blocks.is_empty() {
            return self.blocks.push(vec![(range, value)]);
        }
        // Join the blocks that the range touches, so that one splice does the rest.
        let index = self.block_of(start);
        let touched = self.blocks[index + 1..].partition_point(|block| block[0].0.start < end);
        let joined: Vec<_> = self.blocks.drain(index + 1..=index + touched).flatten().collect();
        let block = &mut self.blocks[index];
        block.extend(joined);

        let first = block.partition_point(|(old, _)| old.end <= start);
        let after = block.partition_point(|(old, _)| old.start < end);
        let covered = &block[first..after];
        let rest = |range: Range<A>, value: &V| (!range.is_empty()).then(|| (range, value.clone()));
        let below = covered.first().and_then(|(old, value)| rest(old.start..start, value));
        let above = covered.last().and_then(|(old, value)| rest(end..old.end, value));
        block.splice(first..after, [below, Some((range, value)), above].into_iter().flatten());

        while let block = &mut self.blocks[index]
            && block.len() > MAX_BLOCK_LEN
        {
            let upper = block.split_off(block.len() - MAX_BLOCK_LEN / 2);
            block.shrink_to_fit();
            self.blocks.insert(index + 1, upper);
        }
    }

    /// The last block that starts at or below `at`, or else the first.
    #[inline]
    fn block_of(&self, at: A) -> usize {
        self.blocks
            .get(1..)
            .map_or(0, |later| later.partition_point(|block| block[0].0.start <= at))
    }

    /// The block for `at`, and how many of its entries end at or below `at`.
    #[inline]
    fn position(&self, at: A) -> (usize, usize) {
        let index = self.block_of(at);
        let block = self.blocks.get(index).map_or(&[][..], Vec::as_slice);
        (index, block.partition_point(|(range, _)| range.end <= at))
    }

    #[inline]
    pub fn get(&self, at: A) -> Option<(&Range<A>, &V)> {
        let (block, entry) = self.position(at);
        let (range, value) = self.blocks.get(block)?.get(entry)?;
        (range.start <= at).then_some((range, value))
    }

    #[inline]
    pub fn get_mut(&mut self, at: A) -> Option<(&Range<A>, &mut V)> {
        let (block, entry) = self.position(at);
        let (range, value) = self.blocks.get_mut(block)?.get_mut(entry)?;
        (range.start <= at).then_some((range, value))
    }

    /// All entries, from the lowest address up.
    pub fn iter(&self) -> impl Iterator<Item = (&Range<A>, &V)> + Clone {
        self.blocks.iter().flatten().map(|(range, value)| (range, value))
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.blocks.iter_mut().flatten().map(|(_, value)| value)
    }

    /// The entries that lie wholly below `at`, nearest first.
    pub fn before(&self, at: A) -> impl Iterator<Item = (&Range<A>, &V)> {
        let (block, entry) = self.position(at);
        let nearest = self.blocks.get(block).map_or(&[][..], |block| &block[..entry]);
        let entries = self.blocks[..block].iter().flatten().chain(nearest);
        entries.rev().map(|(range, value)| (range, value))
    }

    /// The entries that lie wholly above `at`, nearest first.
    pub fn after(&self, at: A) -> impl Iterator<Item = (&Range<A>, &V)> {
        let entries = self.blocks[self.block_of(at)..].iter().flatten();
        entries.map(|(range, value)| (range, value)).skip_while(move |(range, _)| range.start <= at)
    }
}

/// Later ranges cover earlier ones.
impl<A: Copy + Ord, V: Clone> FromIterator<(Range<A>, V)> for AddressMap<A, V> {
    fn from_iter<I: IntoIterator<Item = (Range<A>, V)>>(entries: I) -> Self {
        let mut map = Self::default();
        for (range, value) in entries {
            map.insert(range, value);
        }
        map
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDRESSES: usize = 96;

    /// The runs of equal values in a model that has a slot for each address.
    fn runs(model: &[Option<u32>]) -> Vec<(Range<usize>, u32)> {
        let mut start = 0;
        let run = |run: &[Option<u32>]| {
            start += run.len();
            Some((start - run.len()..start, run[0]?))
        };
        model.chunk_by(|left, right| left == right).filter_map(run).collect()
    }

    fn owned((range, value): (&Range<usize>, &u32)) -> (Range<usize>, u32) {
        (range.clone(), *value)
    }

    #[test]
    fn it_agrees_with_a_model_that_has_a_slot_for_each_address() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..20 {
            let (mut map, mut model) = (AddressMap::default(), [None; ADDRESSES]);
            for value in 0..80 {
                let expected = runs(&model);
                assert_eq!(Vec::from_iter(map.iter().map(owned)), expected);
                assert!(map.blocks.iter().all(|block| (1..=MAX_BLOCK_LEN).contains(&block.len())));
                for at in 0..=ADDRESSES {
                    let entries = expected.iter().cloned();
                    let holder = entries.clone().find(|(range, _)| range.contains(&at));
                    assert_eq!(map.get(at).map(owned), holder);
                    assert_eq!(map.get_mut(at).map(|(range, value)| owned((range, value))), holder);
                    let below = entries.clone().rev().filter(|(range, _)| range.end <= at);
                    assert!(map.before(at).map(owned).eq(below));
                    let above = entries.filter(|(range, _)| range.start > at);
                    assert!(map.after(at).map(owned).eq(above));
                }
                let longest = if random.u8(..10) == 0 { ADDRESSES } else { 5 };
                let start = random.usize(..ADDRESSES);
                let end = (start + random.usize(..longest)).min(ADDRESSES);
                map.insert(start..end, value);
                model[start..end].fill(Some(value));
            }
        }
    }

    #[test]
    fn equal_neighbours_stay_apart_and_a_reversed_range_is_ignored() {
        let reversed = Range { start: 6, end: 2 };
        let mut map = AddressMap::from_iter([(0..4, 7), (4..8, 7), (reversed, 9)]);
        for value in map.values_mut() {
            *value += 1;
        }
        assert_eq!(Vec::from_iter(map.iter().map(owned)), [(0..4, 8), (4..8, 8)]);
    }
}
